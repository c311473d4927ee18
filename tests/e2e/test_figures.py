"""bench/figures.py, which writes the tables of docs/performance.md."""

import importlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

BENCH = Path(__file__).resolve().parents[2] / "bench"
TINY = "qwen3.8-tiny:q2_0"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    modules = {"main": "figures", "runs": "figure_runs", "pages": "figure_pages"}
    return SimpleNamespace(**{name: importlib.import_module(module) for name, module in modules.items()})


def test_the_page_shows_the_stored_results(bench):
    page = (bench.main.DOCS / "performance.md").read_text()
    results = json.loads((bench.main.DOCS / "figures.json").read_text())
    assert set(results) == {run.name for run in bench.runs.RUNS}
    assert bench.pages.with_tables(page, results) == page
    assert page.count("<!-- bench/figures.py: ") == len(bench.pages.TABLES)


def test_a_new_result_replaces_its_row(bench, winnow, tmp_path):
    run = bench.runs.Run(TINY, bench.runs.DISK, "--prompt 64 --gen 8")
    ((card, (line,)),) = bench.main.measure(winnow.program, run, tmp_path).items()
    assert [path.suffix for path in tmp_path.iterdir()] == [".gguf"]
    results = {f"{bench.runs.QWEN} 12G": {card: [{**line, "prompt": bench.runs.SHORT}]}}
    page = bench.pages.with_tables("Before\n<!-- bench/figures.py: budgets -->\n| old |\n\nAfter\n", results)
    prefill, decode = (f"{line[f'{p}_tok_s']:,.0f} ({line[f'{p}_of_ceiling']:.0%})" for p in ("prefill", "decode"))
    assert f"| {card} | 12G |  | {prefill} | {decode} |  |  |\n" in page
    assert "old" not in page and page.startswith("Before\n") and page.endswith("|\n\nAfter\n")


def test_kernels_are_filed_under_their_device(bench, winnow, tmp_path):
    kernel = bench.runs.KERNEL_CASES[0]
    run = bench.runs.Run(bench.runs.KERNELS, bench.runs.ALL, f"--device cpu --kernels '{kernel.case}'")
    measured = bench.main.measure(winnow.program, run, tmp_path)
    (line,) = measured["CPU"]
    assert f"| {kernel.title} | CPU | {1e3 * line['seconds']:.3g} |" in bench.pages.kernel_table({run.name: measured})


def test_a_bound_adds_the_missed_bytes_to_a_resident_token(bench):
    moved = {"to_device": 70e6, "from_disk": 20e6}
    line = {"decode_tok_s": 50, "decode_bytes_per_token": moved, "link_bytes_s": 50e9, "disk_bytes_s": 2e9}
    line["hit_rate"] = 1 - 120e6 / bench.runs.QWEN_CHOSEN_BYTES
    assert bench.pages.seconds_and_bound(line, {"decode_tok_s": 400}, "decode") == pytest.approx((0.02, 0.0175))
