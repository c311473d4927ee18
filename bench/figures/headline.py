"""The figures that the README repeats, from the first card that was measured."""

import math
from collections.abc import Iterator

from . import runs
from .gpu_tables import at_length, gigabytes
from .markdown import table
from .runs import ALL, DEEPSEEK, LONG, PHASES, QWEN, SHORT, Results, each_result, leading

COLUMNS = [(phase, prompt) for phase in PHASES for prompt in (SHORT, LONG)]


def rates(results: Results) -> str:
    rows = []
    for model, vram in [(QWEN, ALL), (QWEN, "12G"), (DEEPSEEK, ALL), (DEEPSEEK, "48G")]:
        for card, _ in leading(results, model, vram):
            figures = (at_length(results, model, vram, card, prompt)[f"{phase}_tok_s"] for phase, prompt in COLUMNS)
            title = f"`{model}`" if vram == ALL else f"The same in `--vram {vram}`"
            rows.append([title, card, *(f"{float(f'{rate:.3g}'):,.0f}" for rate in figures)])
    heads = (f"{phase.capitalize()} at {prompt // 1024}K:" for phase, prompt in COLUMNS)
    return table(["Tokens a second", "Card", *heads], rows)


def sentences(results: Results) -> Iterator[str]:
    for _, (line, *_) in leading(results, QWEN, "12G"):
        link = gigabytes(line, "link")
        yield f"The 12G row is from a host whose link carries {link} GB/s; prefill at 4K is in proportion."
    for card, lines in leading(results, QWEN, runs.SERVER):
        turn = next(f"{1e3 * line['seconds']:.0f} ms" for line in lines if line["what"] == "turn")
        yield f"At 100K tokens of context, an agent's next turn of 512 gets its first token in {turn} (Qwen, {card})."
    for card, (line,) in leading(results, QWEN, runs.TURN):
        turn = f"{line['append_seconds']:.2f} s"
        yield f"At 4K, with under a quarter of the experts on the card, such a turn takes {turn} (Qwen, {card})."
    if compared := [line for _, _, lines in each_result(results, runs.LLAMA) for line in lines]:
        least = math.floor(10 * min(line["tok_s"] / line["llama_cpp_tok_s"] for line in compared)) / 10
        yield f"On x86-64 cores, with small or cut models, prefill and decode are {least} times llama.cpp's or more."


def notes(results: Results) -> str:
    return "\n".join(sentences(results))
