#!/usr/bin/env python3
"""Measures the figures of docs/performance.md that `winnow bench` gives on a GPU, and rewrites their tables and plot.

    bench/figures.py                 every run: it takes a GPU that holds deepseek-v4:q2, and 39 GB of disk
    bench/figures.py qwen 12G        the runs whose model or setting holds each of these words
    bench/figures.py --redraw        from the stored results alone

Results are kept in docs/figures.json, where a run replaces its last one on the same card. The plot needs matplotlib.
"""

import argparse
import importlib.util
import json
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

from figure_pages import plot, with_tables
from figure_runs import DISK, KERNELS, RUNS, Lines, Run
from served import PROGRAM, run_program

DOCS = Path(__file__).resolve().parents[1] / "docs"
KEPT = re.compile(
    r"prompt|gen|sequences|rows|pass_ms|kernel|(floor_|append_)?seconds|hit_rate|(link|disk)_bytes_s|"
    r"(prefill|decode|append)_(tok_s|of_\w+|bytes_per_token)"
)


def uncached_file(program: Path, model: str, folder: Path) -> Path:
    path = folder / f"{model.replace(':', '-')}.gguf"
    if not path.exists():
        run_program(program, "synth", model, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


def measure(program: Path, run: Run, folder: Path) -> dict[str, Lines]:
    model = uncached_file(program, run.model, folder) if run.setting == DISK else f"synth:{run.model}"
    subject = [] if run.model == KERNELS else ["-m", model, "--cache-dir", "off"]
    done = run_program(program, "bench", "--json", *subject, *shlex.split(run.flags))
    print(done.stdout, end="", flush=True)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    device = done.stderr.splitlines()[0] if run.model == KERNELS else lines[0]["device"]
    kept = [{key: value for key, value in line.items() if KEPT.fullmatch(key) and value is not None} for line in lines]
    return {re.sub(r"^NVIDIA | \d+GB.*| \(.*", "", device): kept}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--winnow", type=Path, default=PROGRAM, help="the program")
    parser.add_argument("--keep", type=Path, help="a folder on the disk to be measured, where the model's file is kept")
    parser.add_argument("--redraw", action="store_true", help="measure nothing")
    options = parser.parse_args()
    runs = [run for run in RUNS if all(word in run.name for word in options.words)]
    if not runs:
        parser.error(f"no run has all of those words; there are: {', '.join(run.name for run in RUNS)}")
    if not importlib.util.find_spec("matplotlib"):
        sys.exit("the plot needs matplotlib: pip install matplotlib")
    store, page = DOCS / "figures.json", DOCS / "performance.md"
    results = json.loads(store.read_text())
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be RAM
        for run in [] if options.redraw else runs:
            results.setdefault(run.name, {}).update(measure(options.winnow, run, options.keep or Path(folder)))
            store.write_text(json.dumps(results, indent=1) + "\n")
    page.write_text(with_tables(page.read_text(), results))
    plot(results, DOCS / "rates.svg")


if __name__ == "__main__":
    main()
