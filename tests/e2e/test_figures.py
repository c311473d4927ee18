"""bench/figures, which measures the speeds in the docs and writes their tables."""

import argparse
import json
import re
import shutil
import sys

import pytest

from bench.figures import __main__ as command
from bench.figures import cpu_tables, gpu_tables, kernels, pages, peers, runs
from bench.figures.machine import TINY, Lacking, Machine, card_name


@pytest.fixture
def options(winnow):
    return argparse.Namespace(winnow=winnow.program, keep=None, cpu_flags="--threads 1", llama_bench="no-llama-bench")


@pytest.fixture
def measure(options, tmp_path):
    """On the CPU, whatever the run was meant for."""
    machine = Machine(options, tmp_path)
    return lambda run: command.measure(options.winnow, machine, run._replace(device=Machine.cpu, needs=()))


def run_of(model, setting):
    return next(run for run in runs.RUNS if run.name == f"{model} {setting}")


def test_the_pages_show_the_stored_results():
    results = json.loads((pages.ROOT / "docs/figures.json").read_text())
    assert set(results) == {run.name for run in runs.RUNS} and all(results.values())
    assert set(peers.RATES) <= set(results)
    text = "\n".join((pages.ROOT / name).read_text() for name in pages.PAGES)
    assert pages.with_figures(text, results) == text
    assert sorted(name for _, name in pages.MARKED.findall(text)) == sorted(pages.BLOCKS)


def test_no_table_of_speeds_is_typed():
    typed = pages.MARKED.sub("", (pages.ROOT / "docs/performance.md").read_text())
    assert re.findall(r"^\| (.*) \|\n\|-", typed, re.MULTILINE) == ["Peer | Source | Weights"]


def test_the_command_rewrites_the_pages_and_the_plot_from_what_is_stored(winnow, tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    (tmp_path / "bench").symlink_to(pages.ROOT / "bench")
    for name in pages.PAGES:
        shutil.copy(pages.ROOT / name, tmp_path / name)
    kept = f"{runs.DEEPSEEK} 12G"
    stored = json.loads((pages.ROOT / "docs/figures.json").read_text())[kept]
    (tmp_path / "docs/figures.json").write_text(json.dumps({kept: stored}))
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "argv", ["figures", "masks", "--winnow", str(winnow.program)])
    assert command.main() == 0
    page, plot = ((tmp_path / "docs" / name).read_text() for name in ("performance.md", "rates.svg"))
    assert "| 256 strings at once |" in page and "| 12G |" in page and "| 24G |" not in page
    assert f"{runs.DEEPSEEK} in 12G" in plot and runs.QWEN not in plot
    assert list(json.loads((tmp_path / "docs/figures.json").read_text())) == [kept, f"{runs.QWEN} masks"]


def test_cards_have_short_names():
    devices = ["NVIDIA H200 (sm_90)", "NVIDIA H100 80GB HBM3 (sm_90)", "NVIDIA GeForce RTX 5070"]
    assert [card_name(device) for device in devices] == ["H200", "H100", "RTX 5070"]


def test_a_new_result_replaces_its_row(measure, tmp_path):
    measured = measure(runs.bench(TINY, runs.DISK, 64, flags="--gen 8 --device cpu", source=Machine.uncached_file))
    ((processor, (line,)),) = measured.items()
    assert processor.endswith(", 1 thread") and [path.suffix for path in tmp_path.iterdir()] == [".gguf"]
    page = "Before\n<!-- bench.figures: budgets -->\n| old |\n\nAfter\n"
    page = pages.with_figures(page, {f"{runs.QWEN} 12G": measured})
    rates = " | ".join(f"{line[f'{p}_tok_s']:,.0f} | {line[f'{p}_of_ceiling']:.0%}" for p in runs.PHASES)
    assert f"| 12G | {processor} |  | 64 | {rates} | 2,650 at 32K: Strata" in page
    assert "old" not in page and page.startswith("Before\n") and page.endswith("|\n\nAfter\n")


def test_a_kernel_stands_beside_its_measured_rival(measure):
    title, case = kernels.NARROW_TOP
    measured = measure(runs.on_gpu(runs.KERNELS, runs.ALL, f"bench --device cpu --kernels '{case}'"))
    ((processor, (line,)),) = measured.items()
    rival = {processor: [{"kernel": case, "rival": "torch.topk", "seconds": 0.25}]}
    table = gpu_tables.single_kernels({"kernels all": measured, "kernels rivals": rival})
    times = f"{1e3 * line['seconds']:.3g} | {1e3 * line['floor_seconds']:.3g}"
    assert f"| {title} | {processor} | {times} |  | 250: torch.topk, {processor} |" in table


def test_the_scripts_print_what_their_tables_read(measure):
    served = measure(runs.on_cpu(TINY, runs.SERVER, "measure_server.py", Machine.synthetic, "--scale 0.02"))
    ((processor, lines),) = served.items()
    start = {processor: [line for line in lines if line["what"] == "start"]}
    table = gpu_tables.server({f"{runs.QWEN} server": served, f"{runs.QWEN} start": start})
    assert len(re.findall(rf"\| {processor} \| [\d,.]+ (tok/s|ms|s) \|", table)) == 7

    for run, shorter, draw, rows in [
        (run_of(TINY, runs.TRACE), "--turns 8 --system 300 --probes 2", cpu_tables.trace, 1),
        (run_of(runs.QWEN, runs.MASKS), "--runs 1", cpu_tables.masks, 7),
    ]:
        table = draw({run.name: measure(run._replace(command=(*run.command, shorter)))})
        assert cpu_tables.name_alone(processor) in table and len(table.splitlines()) == 2 + rows


def test_a_run_that_fails_or_lacks_something_keeps_its_old_result(options, tmp_path, capsys):
    lacking, sound = run_of(runs.MINIS[0], runs.LLAMA), run_of(runs.QWEN, runs.MASKS)
    failing = runs.on_cpu("unknown", runs.DRAFTS, "measure_drafts.py", Machine.synthetic)
    old = {run.name: {"another machine": [{"old": True}]} for run in (lacking, failing, sound)}
    results, store = json.loads(json.dumps(old)), tmp_path / "figures.json"
    assert not command.measure_each(options, [lacking, failing, sound], results, store)
    said = capsys.readouterr().out
    assert "skipped: there is no no-llama-bench; name it with --llama-bench" in said and "drafts: FAILED" in said
    stored = json.loads(store.read_text())
    stored[sound.name].popitem()
    assert stored == old and len(results[sound.name]) == 2


def test_a_model_that_does_not_fit_is_not_filed_as_resident(options, tmp_path):
    Machine(options, tmp_path).room(TINY)
    small = tmp_path / "small"
    small.write_text(f'#!/bin/sh\nexec "{options.winnow}" "$@" --expert-cache 4\n')
    small.chmod(0o755)
    options.winnow = small
    with pytest.raises(Lacking, match="does not hold all of"):
        Machine(options, tmp_path).room(TINY)


def test_a_bound_adds_the_missed_bytes_to_a_resident_token():
    moved = {"to_device": 70e6, "from_disk": 20e6}
    line = {"decode_tok_s": 50, "decode_bytes_per_token": moved, "link_bytes_s": 50e9, "disk_bytes_s": 2e9}
    line["hit_rate"] = 1 - 120e6 / gpu_tables.QWEN_CHOSEN_BYTES
    assert gpu_tables.bound(line, {"decode_tok_s": 400}, "decode") == pytest.approx(0.0175)
