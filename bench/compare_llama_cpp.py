#!/usr/bin/env python3
"""Compares winnow's prefill and decode rates on the CPU with llama.cpp's, on the same files and threads.

    bench/compare_llama_cpp.py path/to/llama-bench model.gguf --prompt 512,4096 --flags '--threads 8'

Each round runs both engines, and the order flips from round to round, so that drift favours neither. Both decode after
a prompt of the same length. The exit status is 1 if any of winnow's medians is below llama.cpp's.
"""

import argparse
import functools
import re
import shlex
import sys
from pathlib import Path
from statistics import median

from measuring import Report, alternate, json_lines, program_arguments

PHASES = ("prefill", "decode")


def run_winnow(options: argparse.Namespace, command: str, model: Path, *words: object) -> dict:
    flags = ["--device", "cpu", "--json", *shlex.split(options.flags)]
    return json_lines(options.winnow, command, "-m", model, *flags, *words)[0]


def time_llama_cpp(options: argparse.Namespace, model: Path, prompt: int, threads: str) -> dict:
    common = f"-t {threads} -ngl 0 -r 1 -o jsonl {options.llama_flags}"
    tests = {"prefill": f"-p {prompt} -n 0", "decode": f"-p 0 -n {options.gen} -d {prompt}"}
    return {
        f"{phase}_tok_s": json_lines(options.llama_bench, "-m", model, *common.split(), *test.split())[0]["avg_ts"]
        for phase, test in tests.items()
    }


def summary(rates: list[float]) -> str:
    return f"{median(rates):.1f} tok/s (range {(max(rates) - min(rates)) / median(rates):.0%})"


def compare(report: Report, model: Path, prompt: int) -> None:
    options = report.options
    (threads,) = re.findall(r"(\d+) thread", run_winnow(options, "info", model)["device"])
    arms = [
        functools.partial(run_winnow, options, "bench", model, "--prompt", prompt, "--gen", options.gen),
        functools.partial(time_llama_cpp, options, model, prompt, threads),
    ]
    results = alternate(arms, options.rounds)
    for phase in PHASES:
        ours, theirs = ([run[f"{phase}_tok_s"] for run in arm] for arm in results)
        ratio, share = median(ours) / median(theirs), median(run[f"{phase}_of_ceiling"] or 0 for run in results[0])
        text = f"{model.name}, {threads} threads, {phase} at {prompt}: {summary(ours)} against {summary(theirs)}"
        figures = {"tok_s": median(ours), "of_ceiling": share, "llama_cpp_tok_s": median(theirs)}
        report.judge(f"{text}, {ratio:.2f} times", "1", ratio >= 1, what=phase, prompt=prompt, **figures)


def lengths(text: str) -> list[int]:
    return [int(length) for length in text.split(",")]


def main() -> int:
    parser = program_arguments(__doc__)
    parser.add_argument("llama_bench", type=Path, help="llama.cpp's llama-bench program")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files that both engines open")
    parser.add_argument("--prompt", type=lengths, default=[512, 2048], help="lengths (default: 512,2048)")
    parser.add_argument("--gen", type=int, default=64, help="tokens to decode (default: 64)")
    parser.add_argument("--rounds", type=int, default=4, help="runs of each engine (default: 4)")
    parser.add_argument("--flags", default="", help="for winnow, such as '--threads 4'; llama.cpp gets as many threads")
    parser.add_argument("--llama-flags", default="", help="more for llama-bench, as in --llama-flags='-fa off'")
    report = Report(parser)
    for model in report.options.models:
        for prompt in report.options.prompt:
            compare(report, model, prompt)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
