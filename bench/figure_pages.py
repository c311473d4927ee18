"""The tables and the plot that bench/figures.py writes from its results."""

import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path

import figure_runs as runs
from figure_runs import ALL, BUDGETS, DEEPSEEK, LENGTHS, LONG, PHASES, PLAIN, QWEN, SHORT, Results

USABLE = 0.8  # of a link's or a disk's rate, in a bound

# ---- Tables ----


def cards(results: Results, name: str) -> list[str]:
    """The one that was measured first leads."""
    return list(results.get(name, {}))


def find(results: Results, name: str, card: str, prompt: int) -> dict:
    return next((line for line in results.get(name, {}).get(card, []) if line["prompt"] == prompt), {})


def rate(line: dict, phase: str) -> str:
    value = line.get(f"{phase}_tok_s")
    return f"{value:,.0f}" if value else ""


def share(line: dict, phase: str) -> str:
    value = line.get(f"{phase}_of_ceiling")
    return f"{value:.0%}" if value else ""


def table(heads: dict[str, str], rows: Iterable[list[str]]) -> str:
    """`heads` gives each column's rule, which aligns it."""
    lines = ["| " + " | ".join(cells) + " |" for cells in [list(heads), *rows]]
    return "\n".join([lines[0], "|" + "|".join(heads.values()) + "|", *lines[1:]])


def resident_table(results: Results) -> str:
    numbers = ["Prompt", "Prefill, tok/s", "Of its ceiling", "Decode, tok/s", "Of its own"]
    rows = [
        [
            *(["", ""] if index else [f"`{run.model}`{', plain kernels' * (run.setting == PLAIN)}", card]),
            f"{line['prompt']:,}",
            *(cell(line, phase) for phase in PHASES for cell in (rate, share)),
        ]
        for run in runs.RUNS
        if run.setting in (ALL, PLAIN) and run.model != runs.KERNELS
        for card, lines in results.get(run.name, {}).items()
        for index, line in enumerate(lines)
    ]
    return table({"Model": "---", "Card": "---", **dict.fromkeys(numbers, "---:")}, rows)


def pass_table(results: Results) -> str:
    rows = []
    for model in (QWEN, DEEPSEEK):
        for card, lines in results.get(f"{model} {runs.PASSES}", {}).items():
            one, two, four, users = (
                statistics.median(line["pass_ms"] for line in lines if (line["sequences"], line["rows"]) == shape)
                for shape in runs.SHAPES
            )
            times = [f"{value:.2f}" for value in (one, two, four, four / one, users)]
            rows.append([f"`{model}`", card, *times, f"{8000 / users:,.0f}"])
    numbers = ["One row", "Two", "Four, as with three drafts", "Four against one", "Eight users", "Their tok/s"]
    return table({"A decode pass at 4K, ms": "---", "Card": "---", **dict.fromkeys(numbers, "---:")}, rows)


def rate_and_limit(line: dict, phase: str) -> str:
    """With its share of whichever ceiling is nearer."""
    if not line:
        return ""
    of_link = line.get(f"{phase}_of_link", 0)
    nearer = f"{of_link:.0%} L" if of_link > line.get(f"{phase}_of_ceiling", 0) else share(line, phase)
    return f"{rate(line, phase)} ({nearer})"


def gigabytes(line: dict, way: str) -> str:
    value = line.get(f"{way}_bytes_s")
    return f"{value / 1e9:.3g}" if value else ""


def budget_table(results: Results) -> str:
    columns = [(prompt, phase) for prompt in (SHORT, LONG) for phase in PHASES]
    heads = ["`--vram`", "Link, GB/s", *(f"{phase.capitalize()} at {prompt // 1024}K" for prompt, phase in columns)]
    rows = [
        [
            *(["", ""] if index else [f"`{model}`", card]),
            vram,
            gigabytes(find(results, f"{model} {vram}", card, SHORT), "link"),
            *(rate_and_limit(find(results, f"{model} {vram}", card, prompt), phase) for prompt, phase in columns),
        ]
        for model in (QWEN, DEEPSEEK)
        for card in cards(results, f"{model} {BUDGETS[0]}")
        for index, vram in enumerate([*BUDGETS, ALL])
    ]
    return table({"Model": "---", "Card": "---", **dict.fromkeys(heads, "---:")}, rows)


def turn_table(results: Results) -> str:
    rows = [
        [
            card,
            gigabytes(line, "link"),
            f"{line['hit_rate']:.1%}",
            f"{line['append_seconds']:.2f}",
            f"{line['append_of_link']:.0%}",
        ]
        for card, (line,) in results.get(f"{QWEN} {runs.TURN}", {}).items()
    ]
    numbers = ["Link, GB/s", "Hits in decoding", "512 more tokens, s", "Of the link"]
    return table({"Card": "---", **dict.fromkeys(numbers, "---:")}, rows)


def seconds_and_bound(line: dict, resident: dict, phase: str) -> tuple[float, float]:
    """For one token. A missed byte counts once, at the rate of where it lay, even if the CPU spared it the link."""
    moved = line[f"{phase}_bytes_per_token"]
    missed = (1 - line["hit_rate"]) * runs.QWEN_CHOSEN_BYTES if phase == "decode" else moved["to_device"]
    moving = (missed - moved["from_disk"]) / line["link_bytes_s"]
    moving += moved["from_disk"] / line["disk_bytes_s"] if moved["from_disk"] else 0
    return 1 / line[f"{phase}_tok_s"], 1 / resident[f"{phase}_tok_s"] + moving / USABLE


def streaming_table(results: Results) -> str:
    rows = []
    for setting, title in [(runs.FEW_SLOTS, "`--expert-cache 64`"), (runs.DISK, "A file, `--vram 12G --ram 8G`")]:
        for card, (line,) in results.get(f"{QWEN} {setting}", {}).items():
            if resident := find(results, f"{QWEN} {ALL}", card, SHORT):
                prompt = [f"{SHORT * seconds:.2f}" for seconds in seconds_and_bound(line, resident, "prefill")]
                token = [f"{1e3 * seconds:.1f}" for seconds in seconds_and_bound(line, resident, "decode")]
                rows.append([title, card, gigabytes(line, "link"), gigabytes(line, "disk"), *prompt, *token])
    numbers = ["Link, GB/s", "Disk", "A prompt of 4K, s", "Its bound", "A token, ms", "Its own"]
    return table({f"`{QWEN}`": "---", "Card": "---", **dict.fromkeys(numbers, "---:")}, rows)


def kernel_table(results: Results) -> str:
    def milliseconds(setting: str, card: str, case: str, key: str) -> str:
        lines = results.get(f"{runs.KERNELS} {setting}", {}).get(card, [])
        return next((f"{1e3 * line[key]:.3g}" for line in lines if line["kernel"] == case), "")

    columns = [(ALL, "seconds"), (ALL, "floor_seconds"), (PLAIN, "seconds")]
    rows = [
        [kernel.title, card, *(milliseconds(setting, card, kernel.case, key) for setting, key in columns), kernel.peer]
        for card in cards(results, f"{runs.KERNELS} {ALL}")
        for kernel in runs.KERNEL_CASES
    ]
    numbers = dict.fromkeys(["winnow", "Floor", "Plain kernels"], "---:")
    return table({"Milliseconds": "---", "Card": "---", **numbers, "Best other": "---"}, rows)


def peer_table(results: Results) -> str:
    rows = []
    for name, prompt, phase, theirs, where in runs.PEERS:
        model, vram = name.split()
        work = f"`{model}`{'' if vram == ALL else f' in {vram}'}, {phase} at {prompt // 1024}K"
        for card in cards(results, name)[:1]:
            rows.append([work, rate(find(results, name, card, prompt), phase), card, theirs, where])
    heads = {"Tokens a second": "---", "winnow": "---:", "Card": "---", "Best peer": "---:", "Engine and card": "---"}
    return table(heads, rows)


TABLES: dict[str, Callable[[Results], str]] = {
    "resident": resident_table,
    "passes": pass_table,
    "budgets": budget_table,
    "turn": turn_table,
    "streaming": streaming_table,
    "peers": peer_table,
    "kernels": kernel_table,
}


def with_tables(page: str, results: Results) -> str:
    """Each table follows a line `<!-- bench/figures.py: NAME -->`."""
    marked = r"(<!-- bench/figures\.py: (\w+) -->\n)(?:\|.*\n)*"
    return re.sub(marked, lambda found: found[1] + TABLES[found[2]](results) + "\n", page)


# ---- The plot ----


def plot(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "winnow"})
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    for axes, phase in zip(figure.subplots(1, 2), PHASES, strict=True):
        for model, colour in [(QWEN, "C0"), (DEEPSEEK, "C1")]:
            for vram, stroke in [(ALL, "o-"), (BUDGETS[0], "s--")]:
                card, lines = next(iter(results[f"{model} {vram}"].items()))
                label = f"{model}{'' if vram == ALL else f' in {vram}'}, {card}"
                rates = [line[f"{phase}_tok_s"] for line in lines]
                axes.plot([line["prompt"] for line in lines], rates, stroke, color=colour, label=label)
        axes.set_xscale("log", base=2)
        axes.set_xticks(LENGTHS, [f"{length // 1024}K" for length in LENGTHS])
        axes.set(title=phase.capitalize(), xlabel="tokens of context", ylabel="tokens a second", ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle("Synthetic weights", fontsize="medium")
    figure.savefig(path, metadata={"Date": None})
