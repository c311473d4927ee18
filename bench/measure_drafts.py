#!/usr/bin/env python3
"""Times `winnow run` with and without drafts, on a code edit and on prompts where there is little to look up.

    bench/measure_drafts.py smollm2

It needs real weights: random ones say nothing about acceptance. The order of the two flips from round to round, and the
best rate of each counts. The exit status is 1 if their texts differ.
"""

import argparse
import functools
import re
import shlex
import sys
from typing import NamedTuple

from measuring import Report, alternate, common_arguments, run_program

CODE = '''def read_config(path):
    """Reads settings from a file with one name and value a line."""
    settings = {}
    with open(path, encoding="utf-8") as lines:
        for number, line in enumerate(lines, 1):
            line = line.split("#")[0].strip()
            if not line:
                continue
            if "=" not in line:
                raise ValueError(f"{path}:{number}: expected NAME=VALUE")
            name, value = line.split("=", 1)
            settings[name.strip()] = value.strip()
    return settings
'''

EDIT = f"Rewrite this code, renaming the function to load_config. Change nothing else.\n\n```python\n{CODE}```"
PROMPTS = {
    "Rename a function": EDIT,
    "Write a story": "Write a story about a lighthouse keeper.",
    "Explain a hash table": "Explain how a hash table works.",
}
SUMMARY = re.compile(r"decode: (\d+) tokens, ([\d.]+) tok/s(?: \((\d+) of (\d+) drafts)?")


class Answer(NamedTuple):
    rate: float
    tokens: int
    accepted: int
    drafted: int
    text: str


def run(options: argparse.Namespace, prompt: str, *flags: str) -> Answer:
    command = [options.winnow, "run", "-m", options.model, "-p", prompt, "-n", "160", "--think", "off", "--seed", "1"]
    done = run_program(*command, *shlex.split(options.flags), *flags)
    summary = SUMMARY.search(done.stderr)
    if not summary:
        sys.exit(done.stderr)
    tokens, rate, accepted, drafted = summary.groups("0")
    return Answer(float(rate), int(tokens), int(accepted), int(drafted), done.stdout)


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    report = Report(parser)
    for task, prompt in PROMPTS.items():
        arms = [functools.partial(run, report.options, prompt, *flags) for flags in (["--spec", "0"], [])]
        plain, drafted = alternate(arms, report.options.rounds)
        if len({answer.text for answer in plain + drafted}) > 1:
            sys.exit(f"{task}: the texts differ")
        before, (rate, tokens, accepted, tried, _) = max(plain).rate, max(drafted)
        gain = f"{rate / before:.2f} times ({accepted} of {tried} drafts accepted)"
        figures = {"plain_tok_s": before, "tok_s": rate, "tokens": tokens, "accepted": accepted, "tried": tried}
        report.add(f"{task}: {before:.1f} tok/s, and {rate:.1f} with drafts: {gain}", task=task, **figures)


if __name__ == "__main__":
    main()
