"""Measures every speed in the docs, and rewrites their tables and the plot.

    python3 -m bench.figures              every run that this machine can make; it names the others
    python3 -m bench.figures qwen 12G     the runs whose device, model or setting holds each of these words
    python3 -m bench.figures --redraw     from the stored results alone

Results are kept in docs/figures.json, where a run replaces its last one on the same hardware. The runs take up to 48 GB
of disk, and the plot needs matplotlib. The exit status is 1 if a run failed.
"""

import argparse
import importlib.util
import itertools
import json
import re
import shlex
import sys
import tempfile
import time
from pathlib import Path

from ..measuring import json_lines, program_arguments
from .machine import Lacking, Machine
from .pages import PAGES, ROOT, with_figures
from .plot import plot
from .runs import RUNS, Lines, Results, Run

# Of the program's lines. A script's are kept whole.
KEPT = re.compile(
    r"prompt|sequences|rows|pass_ms|kernel|(floor_|append_)?seconds|hit_rate|(link|disk)_bytes_s|stages|"
    r"ceiling_\w+|memory_bytes|"
    r"(prefill|decode|append)_(tok_s|of_\w+|bytes_per_token)"
)


def measure(program: Path, machine: Machine, run: Run) -> dict[str, Lines]:
    hardware = run.device(machine, run.model)
    for need in run.needs:
        need(machine, run.model)
    parts = (shlex.split(part) if isinstance(part, str) else [part(machine, run.model)] for part in run.command)
    first, *words = itertools.chain(*parts)
    if first.endswith(".py"):
        return {hardware: json_lines(sys.executable, ROOT / "bench" / first, "--winnow", program, "--json", *words)}
    lines = json_lines(program, first, "--json", *words)
    return {hardware: [{k: v for k, v in line.items() if KEPT.fullmatch(k) and v is not None} for line in lines]}


def measure_each(options: argparse.Namespace, runs: list[Run], results: Results, store: Path) -> bool:
    """Stores each result at once, and goes on after a failure. Returns whether there was none."""
    sound = True
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be RAM
        machine = Machine(options, options.keep or Path(folder))
        for run in runs:
            began = time.monotonic()
            try:
                measured = measure(options.winnow, machine, run)
            except Lacking as reason:
                outcome = f"skipped: {reason}"
            except (SystemExit, OSError, ValueError) as failure:
                outcome, sound = f"FAILED: {failure}", False
            else:
                results.setdefault(run.name, {}).update(measured)
                store.write_text(json.dumps(results, indent=1) + "\n")
                outcome = f"measured in {time.monotonic() - began:.0f} s"
            print(f"{run.title}: {outcome}", flush=True)
    return sound


def main() -> int:
    parser = program_arguments(__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--redraw", action="store_true", help="measure nothing")
    parser.add_argument("--keep", type=Path, help="a folder on the disk to be measured, where models' files are kept")
    parser.add_argument("--cpu-flags", default="", help="for the CPU's runs, as in --cpu-flags='--disable avx512'")
    parser.add_argument("--llama-bench", default="llama-bench", help="llama.cpp's program")
    options = parser.parse_args()
    runs = [run for run in RUNS if all(word in run.title for word in options.words)]
    if not runs:
        parser.error(f"no run has all of those words; there are: {', '.join(run.title for run in RUNS)}")
    if not (options.redraw or options.winnow.is_file()):
        parser.error(f"there is no {options.winnow}; run make, or name the program with --winnow")
    if not importlib.util.find_spec("matplotlib"):
        sys.exit("the plot needs matplotlib: pip install matplotlib")
    store = ROOT / "docs" / "figures.json"
    results = json.loads(store.read_text())
    sound = options.redraw or measure_each(options, runs, results, store)
    for page in (ROOT / name for name in PAGES):
        page.write_text(with_figures(page.read_text(), results))
    plot(results, store.with_name("rates.svg"))
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
