#!/usr/bin/env python3
"""Times two ranks of one thread each against one process of one thread. It needs two idle cores, and Linux.

    bench/measure_stages.py synth:qwen3.8-mini:q2_0

The arms take turns, and the medians of their rounds are compared. The ratio of the best runs is shown too; on a shared
machine it favours the one process, which needs only one core to be undisturbed.
A third arm runs two whole processes side by side: their summed rate is what the two cores can give at all.
The exit status is 1 if the ranks read at less than 1.7 times the rate of one process, decode at less than 0.9 times,
give other bytes, or if one has more than 60% of the layers' weights.
"""

import functools
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from statistics import median

from measuring import MPIRUN, Report, alternate, common_arguments

LEAST = {"prefill": 1.7, "decode": 0.9}
MOST_WEIGHTS = 0.6
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def run_together(*commands: list[str]) -> dict:
    """One command's result and log, with the rates of all summed."""
    processes = [subprocess.Popen(c, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for c in commands]
    outputs = [process.communicate() for process in processes]
    if any(process.returncode for process in processes):
        sys.exit("".join(log for _, log in outputs))
    results = [json.loads(line) for line, _ in outputs]
    rates = {key: sum(result[key] for result in results) for key in ("prefill_tok_s", "decode_tok_s")}
    return results[0] | rates | {"log": outputs[0][1]}


def main() -> int:
    parser = common_arguments(__doc__)
    parser.add_argument("--chunk", type=int, default=32)
    parser.add_argument("--chunks", type=int, default=32, help="in the prompt")
    parser.add_argument("--gen", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=9)
    report = Report(parser)
    given = report.options
    flags = f"--device cpu --threads 1 --chunk {given.chunk} --prompt {given.chunk * given.chunks} --gen {given.gen}"
    one = [str(given.winnow), "bench", "-m", given.model, "--json", *shlex.split(given.flags), *flags.split()]

    def time_arm(name: str, *commands: list[str]) -> dict:
        run = run_together(*commands)
        report.say(f"{name:14} prefill {run['prefill_tok_s']:8.1f}  decode {run['decode_tok_s']:7.1f} tok/s")
        return run

    arms = [("one process", one), ("two ranks", [*MPIRUN, "-n", "2", *one]), ("two processes", one, one)]
    alone, ranks, both = alternate([functools.partial(time_arm, *arm) for arm in arms], given.rounds)
    if len({run["sha256"] for run in alone + ranks + both}) > 1:
        sys.exit("the runs gave different bytes")

    def gain(runs: list[dict], phase: str, pick: Callable[[list[float]], float]) -> float:
        rate, base = (pick([run[f"{phase}_tok_s"] for run in arm]) for arm in (runs, alone))
        return rate / base

    ceilings = {"prefill": 2 * given.chunks / (given.chunks + 1), "decode": 1}
    for phase, least in LEAST.items():
        usual, best, apart = gain(ranks, phase, median), gain(ranks, phase, max), gain(both, phase, median)
        text = f"{phase} {usual:.2f} times (best runs: {best:.2f}; two processes: {apart:.2f})"
        figures = {"what": phase, "gain": usual, "best": best, "processes": apart, "ceiling": ceilings[phase]}
        report.judge(text, f"{least}", usual >= least, **figures)
    sizes = re.findall(r"^layers \d+ to \d+ \(([\d.]+) (\w+)", ranks[0]["log"], re.MULTILINE)
    weights = [float(number) * UNITS[unit] for number, unit in sizes]
    share = max(weights) / sum(weights)
    text = f"the larger stage has {share:.0%} of the layers' weights"
    report.judge(text, f"{MOST_WEIGHTS:.0%}", share <= MOST_WEIGHTS, what="weights", share=share)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
