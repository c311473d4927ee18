"""Serves a model on the loopback address and talks to it, with the standard library alone."""

import http.client
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

PATIENCE = 1800  # seconds


class Server:
    def __init__(self, program: Path, model: str, flags: list[str], launcher: Sequence[str] = ()) -> None:
        self.command = [*launcher, str(program), "serve", "-m", model, *flags]

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns once the model is loaded."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 - closed by stop
        self.process = subprocess.Popen([*self.command, "--port", str(self.port)], stdout=self.log, stderr=self.log)
        while not self.ready():
            if self.process.poll() is not None:
                self.fail("ended before it was ready")
            time.sleep(0.02)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()
        self.log.close()

    def restart(self) -> None:
        self.stop()
        self.start()

    def fail(self, what: str) -> None:
        self.log.seek(0)
        sys.exit(f"{' '.join(self.command)} {what}\n{self.log.read()[-2000:]}")

    def connect(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE))

    def ready(self) -> bool:
        try:
            with self.connect() as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
        except ConnectionError:
            return False

    @contextmanager
    def send(self, path: str, body: bytes) -> Iterator[http.client.HTTPResponse]:
        with self.connect() as connection:
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != 200:
                    self.fail(f"answered {path} with {response.status}: {response.read().decode()}")
                yield response

    def post(self, path: str, body: dict) -> dict:
        with self.send(path, json.dumps(body).encode()) as response:
            return json.load(response)

    def count(self, body: dict) -> int:
        """The tokens of a request in the form of the Messages API."""
        return self.post("/v1/messages/count_tokens", {"model": "winnow", **body})["input_tokens"]


class Writer:
    """Makes up text of about so many of the server's tokens, from 5,000 words with the frequencies of a language."""

    def __init__(self, server: Server, seed: int) -> None:
        self.random = random.Random(seed)
        letters = "eeeetttaaaoooiiinnnsssrrhhlldcumfpgwybvk"
        self.words = ["".join(self.random.choices(letters, k=self.random.randint(2, 8))) for _ in range(5000)]
        self.weights = [1 / (rank + 10) for rank in range(len(self.words))]
        sample = 4000
        self.words_a_token = sample / server.count({"messages": [{"role": "user", "content": self.join(sample)}]})

    def join(self, count: int) -> str:
        words = self.random.choices(self.words, self.weights, k=count)
        return "\n".join(" ".join(words[start : start + 12]) for start in range(0, count, 12))

    def __call__(self, tokens: float) -> str:
        return self.join(max(1, round(tokens * self.words_a_token)))
