"""What the scripts share: their arguments, running programs in turns, and reporting."""

import argparse
import json
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

PROGRAM = Path(__file__).resolve().parents[1] / "build" / "winnow"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--stdin", "none"]

Result = TypeVar("Result")


def program_arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--winnow", type=Path, default=PROGRAM, help="the program")
    return parser


def common_arguments(description: str) -> argparse.ArgumentParser:
    parser = program_arguments(description)
    parser.add_argument("model")
    parser.add_argument("--flags", default="", help="for each of its commands, such as '--threads 4'")
    return parser


class Report:
    """Prints results as text, or with `--json` as one object a line; then a missed goal is no failure."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--json", action="store_true", help="figures alone, with no verdict on them")
        self.options = parser.parse_args()
        self.status = 0

    def say(self, text: str) -> None:
        if not self.options.json:
            print(text, flush=True)

    def add(self, text: str, **figures: object) -> None:
        print(json.dumps(figures) if self.options.json else text, flush=True)

    def judge(self, text: str, goal: str, met: bool, **figures: object) -> None:
        self.status |= not (met or self.options.json)
        self.add(f"{'ok  ' if met else 'MISS'} {text} (goal: {goal})", **figures)


def run_program(*words: object) -> subprocess.CompletedProcess[str]:
    """Ends the script if it fails."""
    command = [str(word) for word in words]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    if done.returncode:
        sys.exit(f"{shlex.join(command)} failed:\n{done.stderr}")
    return done


def json_lines(*words: object) -> list[dict]:
    """The objects that a command prints, one a line."""
    return [json.loads(line) for line in run_program(*words).stdout.splitlines() if line.startswith("{")]


def alternate(arms: Sequence[Callable[[], Result]], rounds: int) -> list[list[Result]]:
    """Each arm's results. The order flips from round to round, so that drift favours none."""
    results: list[list[Result]] = [[] for _ in arms]
    order = list(range(len(arms)))
    for _ in range(rounds):
        for index in order:
            results[index].append(arms[index]())
        order.reverse()
    return results
