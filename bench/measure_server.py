#!/usr/bin/env python3
"""Times `winnow serve` from a client's side, over HTTP, and holds each figure against its goal for an H200.

    bench/measure_server.py synth:qwen3.8:q2_0
    bench/measure_server.py synth:qwen3.8-tiny:q2_0 --scale 0.05 --flags '--threads 1'

Drafts are off, as in `winnow bench`, except with the expert cache. Each rate is taken after a warm-up of the same
shape. The start's goal is for a file in the page cache. The exit status is 1 if a goal is missed.
"""

import itertools
import json
import random
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from measuring import Report, common_arguments, json_lines
from served import Server, Writer

PARTS = ("start", "rates", "users", "turns", "experts")
USERS = 8
ROUNDS = 3


@dataclass
class Reply:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks with text
    text: str = ""
    usage: dict = field(default_factory=dict)

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def read(self) -> int:
        return self.usage["prompt_tokens"] - self.usage["prompt_tokens_details"]["cached_tokens"]


def stream(server: Server, body: dict, enough: Callable[[Reply], bool] = lambda _: False) -> Reply:
    """A chat if the body has messages, and a completion otherwise; with the model's own sampling."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    options = {"model": "winnow", "stream": True, "stream_options": {"include_usage": True}, "seed": 1}
    encoded = json.dumps(options | body).encode()
    reply = Reply(time.perf_counter())
    with server.send(path, encoded) as response:
        for line in response:
            now = time.perf_counter()
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line[6:])
            if "error" in chunk:
                server.fail(f"failed a request: {chunk['error']}")
            reply.usage = chunk.get("usage") or reply.usage
            for choice in chunk["choices"]:
                if text := choice.get("text") or choice.get("delta", {}).get("content"):
                    reply.text += text
                    reply.arrivals.append(now)
            if enough(reply):
                break
    reply.arrivals = reply.arrivals or [time.perf_counter()]  # the model ended its turn at once
    return reply


def decode_rate(replies: list[Reply]) -> float:
    """From the first token of any to the last of all."""
    seconds = max(reply.arrivals[-1] for reply in replies) - min(reply.arrivals[0] for reply in replies)
    return sum(reply.usage["completion_tokens"] - 1 for reply in replies) / max(seconds, 1e-9)


class Measurement:
    def __init__(self, report: Report) -> None:
        self.options, self.judge = report.options, report.judge
        self.flags = shlex.split(self.options.flags)
        self.random = random.Random(1)
        self.info = self.run("info", "--spec", 0)

    def run(self, command: str, *words: object) -> dict:
        return json_lines(self.options.winnow, command, "-m", self.options.model, "--json", *self.flags, *words)[0]

    def serve(self, folder: str, *flags: str) -> Server:
        own = ["--spec", "0", "--parallel", str(USERS), "--cache-dir", folder]
        return Server(self.options.winnow, self.options.model, [*own, *self.flags, *flags])

    def scaled(self, tokens: int) -> int:
        return round(tokens * self.options.scale)

    def completion(self, length: int, generated: int) -> dict:
        """Of random tokens, as `winnow bench` reads."""
        tokens = range(self.info["geometry"]["vocabulary"])
        return {"prompt": self.random.choices(tokens, k=self.scaled(length)), "max_tokens": generated}

    def start(self, folder: str) -> None:
        began = time.perf_counter()
        with self.serve(folder):
            seconds = time.perf_counter() - began
        weights = sum(self.info["memory_bytes"][part] for part in ("dense_weights", "experts"))
        self.judge(f"ready after {seconds:.1f} s", "5 s", seconds <= 5, what="start", seconds=seconds, bytes=weights)

    def rates(self, server: Server, bench: dict) -> None:
        replies = [stream(server, self.completion(16384, 256)) for _ in range(1 + ROUNDS)][1:]
        prefill = statistics.median(reply.read / reply.first_token for reply in replies)
        decode = statistics.median(decode_rate([reply]) for reply in replies)
        for phase, rate in (("prefill", prefill), ("decode", decode)):
            direct = bench[f"{phase}_tok_s"]
            figure = f"{phase} at {bench['prompt']:,}: {rate:,.1f} tok/s, {rate / direct:.1%} of bench's {direct:,.1f}"
            self.judge(figure, "97%", rate >= 0.97 * direct, what=phase, tok_s=rate, bench_tok_s=direct)

    def users(self, server: Server) -> None:
        bodies = [self.completion(4096, 192) for _ in range(USERS)]
        with ThreadPoolExecutor(USERS) as pool:
            for _ in range(2):  # the second time, the prompts are cached, and all users start together
                together = decode_rate(list(pool.map(lambda body: stream(server, body), bodies)))
        alone = decode_rate([stream(server, bodies[0])])
        figure = f"{USERS} users: {together:,.1f} tok/s together, {together / alone:.2f} times one user's {alone:,.1f}"
        self.judge(figure, "2.5 times", together >= 2.5 * alone, what="users", tok_s=together)

    def beside_a_stream(self, server: Server, body: dict) -> Reply:
        """Sends the request once another user's stream is flowing, and reports that stream's longest pause."""
        with ThreadPoolExecutor(1) as pool:
            futures, pauses = [], []

            def enough(talk: Reply) -> bool:
                if not futures and len(talk.arrivals) > 8:
                    futures.append(pool.submit(stream, server, body))
                return bool(futures) and futures[0].done()

            while not futures or not futures[0].done():
                talk = stream(server, self.completion(256, 20000), enough)
                pauses += [later - earlier for earlier, later in itertools.pairwise(talk.arrivals)]
            reply = futures[0].result()
        pause, rate = max(pauses), reply.read / reply.first_token
        figure = f"longest pause {pause * 1e3:.0f} ms, while {reply.read:,} tokens were read at {rate:,.0f} tok/s"
        self.judge(figure, "250 ms", pause <= 0.25, what="pause", seconds=pause)
        return reply

    def turns(self, server: Server) -> None:
        write = Writer(server, 1)
        messages = [{"role": "system", "content": write(self.scaled(20000))}]
        for _ in range(40):
            messages.append({"role": "user", "content": write(self.scaled(1800))})
            messages.append({"role": "assistant", "content": write(self.scaled(200))})
        messages.append({"role": "user", "content": write(self.scaled(512))})
        body = {"messages": messages, "max_tokens": 8, "reasoning_effort": "none"}
        replies = [self.beside_a_stream(server, body)]

        def take_turn() -> Reply:
            messages.append({"role": "assistant", "content": replies[-1].text})
            messages.append({"role": "user", "content": write(512)})
            replies.append(stream(server, body))
            return replies[-1]

        def judge(what: str, reply: Reply, note: str, most: float) -> None:
            seconds, tokens = reply.first_token, f"{reply.read:,} new tokens of {reply.usage['prompt_tokens']:,}"
            figure = f"first token after {seconds * 1e3:.0f} ms, for {tokens}, {note}"
            self.judge(figure, f"{most} s", seconds <= most, what=what, seconds=seconds, tokens=reply.read)

        timed = sorted((take_turn() for _ in range(5)), key=lambda reply: reply.first_token)
        spread = f"{timed[0].first_token * 1e3:.0f} to {timed[-1].first_token * 1e3:.0f} ms"
        judge("turn", timed[2], f"the median of {spread}", 0.15)
        server.restart()
        judge("restart", take_turn(), "after a restart", 3)

    def experts(self, server: Server, length: int) -> None:
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(stream, server, self.completion(length, 32))
            checks = []
            while not future.done():
                checks.append(server.ready())
                time.sleep(0.1)
            reply = future.result()
        checks.append(server.ready())
        figure = f"--expert-cache 64: {reply.read:,} tokens in {reply.first_token:.1f} s"
        figure += f"; /health was ready {sum(checks)} times of {len(checks)}"
        self.judge(figure, "always", all(checks), what="experts", seconds=reply.first_token, tokens=reply.read)

    def take(self, parts: list[str], folder: str) -> None:
        bench = self.run("bench", "--prompt", self.scaled(16384), "--gen", 256) if "rates" in parts else {}
        if "start" in parts:
            self.start(folder)
        if set(parts) - {"start", "experts"}:
            with self.serve(folder) as server:
                if "rates" in parts:
                    self.rates(server, bench)
                if "users" in parts:
                    self.users(server)
                if "turns" in parts:
                    self.turns(server)
        if "experts" in parts:
            with self.serve(folder, "--expert-cache", "64", "--chunk", "auto", "--spec", "2") as server:
                for length in (9940, 10797):
                    self.experts(server, length)


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the prompts' lengths")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scratch", help="where the disk cache goes for the time (default: the temporary folder)")
    report = Report(parser)
    with tempfile.TemporaryDirectory(dir=report.options.scratch) as folder:
        Measurement(report).take(report.options.parts, folder)
    sys.exit(report.status)


if __name__ == "__main__":
    main()
