#!/usr/bin/env python3
"""Serves a conversation from two hosts, cuts the link between them, and checks what follows. Linux only.

    bench/two_hosts.py synth:qwen3.8-tiny:q2_0

The hosts are two network namespaces, each with its own name and cache folder, joined by a virtual cable. They are made
inside a user namespace, so this needs no root, touches none of the machine's networks, and leaves nothing behind.
mpirun reaches the far host through nsenter, where it would use ssh.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import MPIRUN, common_arguments
from served import Server, Writer

NEAR, FAR, NETWORK = "192.0.2.1", "192.0.2.2", "192.0.2.0/24"  # reserved for examples
SETTINGS = Path(__file__).resolve().parents[1] / "examples" / "mca-params.conf"
CLIENTS_END, JOB_ENDS = 11, 30  # seconds after the cut, as docs/stages.md promises
CHAT = "/v1/chat/completions"
INSIDE = "WINNOW_TWO_HOSTS_INSIDE"  # set for the run of this script within its namespaces
NAMESPACES = "unshare --map-root-user --net --uts --pid --fork --kill-child --mount-proc"


def shell(command: str) -> None:
    subprocess.run(command, shell=True, check=True)


def check(held: bool, text: str) -> None:
    print("PASS" if held else "FAIL", text, flush=True)
    if not held:
        sys.exit(1)


def make_hosts(folder: Path) -> list[str]:
    """This process is on the near one. Returns the mpirun command that starts a rank on each."""
    far = subprocess.Popen(
        ["unshare", "--net", "--uts", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
    )
    far.stdout.readline()
    enter = f"nsenter --target {far.pid} --net --uts"
    shell(f"ip link add cable type veth peer name cable netns {far.pid}")
    for there, name, address in ("", "near", NEAR), (enter, "far", FAR):
        setup = f"hostname {name} && ip link set lo up && ip address add {address}/24 dev cable && ip link set cable up"
        shell(f"{there} sh -c '{setup}'")
    agent = folder / "enter"
    agent.write_text(f'#!/bin/sh\nshift\nexec {enter} env XDG_CACHE_HOME="{folder}/far" sh -c "$*"\n')
    agent.chmod(0o755)
    (folder / ".openmpi").mkdir()
    shutil.copy(SETTINGS, folder / ".openmpi")
    os.environ.update(HOME=str(folder), XDG_CACHE_HOME=f"{folder}/near", TMPDIR=str(folder))
    settings = {"plm_rsh_agent": agent, "btl_tcp_if_include": NETWORK, "oob_tcp_if_include": NETWORK}
    return [*MPIRUN, "--host", f"{NEAR},{FAR}", *(w for pair in settings.items() for w in ("--mca", *map(str, pair)))]


def ranks_alive(program: Path) -> int:
    """On both hosts, which share this list of processes."""
    return sum(os.path.realpath(link) == str(program) for link in Path("/proc").glob("[0-9]*/exe"))


def say(server: Server, messages: list[dict]) -> tuple[str, int, int]:
    """The reply, the prompt's tokens, and how many of them were cached."""
    reply = server.post(CHAT, {"messages": messages, "max_tokens": 16, "seed": 1, "reasoning_effort": "none"})
    usage, text = reply["usage"], reply["choices"][0]["message"]["content"]
    return text, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def converse(server: Server) -> tuple[list[dict], str]:
    """The last request, and its reply."""
    write, messages = Writer(server, seed=1), []
    for turn in range(1, 4):
        messages.append({"role": "user", "content": write(600)})
        text, prompt, cached = say(server, messages)
        check(turn == 1 or cached > prompt / 3, f"turn {turn} is answered, with {cached} of {prompt} tokens cached")
        messages.append({"role": "assistant", "content": text})
    return messages[:-1], text


def cut_link(server: Server, program: Path) -> None:
    endless = {"prompt": "Go on", "max_tokens": 100000, "frequency_penalty": -2, "seed": 1, "stream": True}
    with server.send("/v1/completions", json.dumps(endless).encode()) as response:
        response.readline()
        time.sleep(1)
        shell("ip link set cable down")
        cut = time.monotonic()
        last = [line for line in response if line.startswith(b"data: {")][-1]
    message, waited = json.loads(last[6:]).get("error", {}).get("message", ""), time.monotonic() - cut
    check(
        "rank 1 is lost" in message and waited <= CLIENTS_END,
        f"{waited:.1f} s after the cut, a client hears: {message}",
    )
    while (server.process.poll() is None or ranks_alive(program)) and time.monotonic() - cut <= JOB_ENDS:
        time.sleep(0.05)
    status, waited = server.process.poll(), time.monotonic() - cut
    check(bool(status) and waited <= JOB_ENDS, f"{waited:.1f} s after it, both ranks have ended; mpirun gives {status}")
    shell("ip link set cable up")


def play(program: Path, model: str, flags: list[str], folder: Path) -> None:
    mpirun = make_hosts(folder)
    flags = ["--threads", "1", "--chunk", "256", *flags]

    info = [str(program), "info", "-m", model, *flags]
    command = [*mpirun, "-n", "1", *info, ":", "-n", "1", *info, "--precise"]
    run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60, check=False)
    refusal = re.search("the ranks differ.*", run.stderr)
    check(bool(run.returncode and refusal), f"unlike ranks do not start: {refusal[0] if refusal else run.stderr}")

    server = Server(program, model, flags, launcher=[*mpirun, "-n", "2"])
    with server:
        server.log.seek(0)
        check(re.findall(r"are rank .* at (\w+)", server.log.read()) == ["far", "near"], "each host has a stage")
        messages, text = converse(server)
        cut_link(server, program)
    with server:
        again, prompt, cached = say(server, messages)
        check(cached > 0.9 * prompt, f"after a restart, {cached} of {prompt} tokens come from the hosts' disks")
        check(again == text, "the reply is the same")


def main() -> None:
    given = common_arguments(__doc__).parse_args()
    if os.environ.get(INSIDE) != "1":
        os.execvpe("unshare", [*NAMESPACES.split(), sys.executable, *sys.argv], os.environ | {INSIDE: "1"})
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    with tempfile.TemporaryDirectory() as folder:
        play(given.winnow.resolve(), given.model, shlex.split(given.flags), Path(folder))


if __name__ == "__main__":
    main()
