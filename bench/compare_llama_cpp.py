#!/usr/bin/env python3
"""Compares winnow's prefill and decode rates on the CPU with llama.cpp's, on the same files and threads.

    bench/compare_llama_cpp.py path/to/llama-bench model.gguf --prompt 512,4096 --threads 8

Each round runs both engines, and the order flips from round to round, so that drift favours neither. Both decode after
a prompt of the same length. The exit status is 1 if any of winnow's medians is below llama.cpp's.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from served import PROGRAM, run_program

PHASES = ("prefill", "decode")

Rates = dict[str, float]


def run(*words: object) -> list[dict]:
    """The JSON objects that a command prints, one a line."""
    return [json.loads(line) for line in run_program(*words).stdout.splitlines() if line.startswith("{")]


def time_winnow(options: argparse.Namespace, model: Path, prompt: int) -> Rates:
    flags = f"--prompt {prompt} --gen {options.gen} --threads {options.threads} --device cpu --json"
    (result,) = run(options.winnow, "bench", "-m", model, *flags.split())
    return {phase: result[f"{phase}_tok_s"] for phase in PHASES}


def time_llama_cpp(options: argparse.Namespace, model: Path, prompt: int) -> Rates:
    common = f"-t {options.threads} -ngl 0 -r 1 -o jsonl {options.llama_flags}"
    tests = {"prefill": f"-p {prompt} -n 0", "decode": f"-p 0 -n {options.gen} -d {prompt}"}
    return {
        phase: run(options.llama_bench, "-m", model, *common.split(), *test.split())[0]["avg_ts"]
        for phase, test in tests.items()
    }


def alternate(arms: list[Callable[[], Rates]], rounds: int) -> list[list[Rates]]:
    results: list[list[Rates]] = [[] for _ in arms]
    order = list(range(len(arms)))
    for _ in range(rounds):
        for index in order:
            results[index].append(arms[index]())
        order.reverse()
    return results


def summary(rates: list[float]) -> str:
    median = statistics.median(rates)
    return f"{median:.1f} ({(max(rates) - min(rates)) / median:.0%})"


def compare(options: argparse.Namespace, model: Path, prompt: int) -> bool:
    """Prints a row for each phase, and says whether winnow kept up in both."""
    arms = [lambda: time_winnow(options, model, prompt), lambda: time_llama_cpp(options, model, prompt)]
    results = alternate(arms, options.rounds)
    ratios = []
    for phase in PHASES:
        ours, theirs = ([rates[phase] for rates in arm] for arm in results)
        ratios.append(statistics.median(ours) / statistics.median(theirs))
        cells = (model.name, prompt, phase, summary(ours), summary(theirs), f"{ratios[-1]:.2f}")
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return min(ratios) >= 1


def lengths(text: str) -> list[int]:
    return [int(length) for length in text.split(",")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bench", type=Path, help="llama.cpp's llama-bench program")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files that both engines open")
    parser.add_argument("--winnow", type=Path, default=PROGRAM)
    parser.add_argument("--prompt", type=lengths, default=[512, 2048], help="lengths (default: 512,2048)")
    parser.add_argument("--gen", type=int, default=64, help="tokens to decode (default: 64)")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for both (default: one a processor)")
    parser.add_argument("--rounds", type=int, default=4, help="runs of each engine (default: 4)")
    parser.add_argument("--llama-flags", default="", help="more for llama-bench, as in --llama-flags='-fa off'")
    options = parser.parse_args()

    print(f"Tokens a second on {options.threads} threads: the median of {options.rounds} runs, and their range.\n")
    print("| Model | Prompt | Phase | winnow | llama.cpp | Ratio |\n|---|---:|---|---:|---:|---:|")
    kept_up = [compare(options, model, prompt) for model in options.models for prompt in options.prompt]
    return 0 if all(kept_up) else 1


if __name__ == "__main__":
    sys.exit(main())
