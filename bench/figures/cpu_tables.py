"""The tables of the CPU's runs."""

from . import peers, runs
from .markdown import group, table
from .runs import Results, each_result


def name_alone(processor: str) -> str:
    """For runs that set their own threads."""
    return processor.partition(",")[0]


def llama_cpp(results: Results) -> str:
    def cells(line: dict) -> list[str]:
        ours, theirs = line["tok_s"], line["llama_cpp_tok_s"]
        return [f"{ours:,.0f}", f"{line['of_ceiling']:.0%}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]

    rows = []
    for model, processor, lines in sorted(each_result(results, runs.LLAMA), key=lambda result: result[1]):
        pairs = zip(lines[::2], lines[1::2], strict=True)
        figures = ([f"{prefill['prompt']:,}", *cells(prefill), *cells(decode)] for prefill, decode in pairs)
        rows += group([processor, f"`{model}`"], figures)
    beside = ["Of its ceiling:", "llama.cpp:", "Ratio:"]
    return table(["Processor", "Model", "Prompt:", "Prefill, tok/s:", *beside, "Decode, tok/s:", *beside], rows)


def stages(results: Results) -> str:
    rows = []
    for model, processor, (*phases, weights) in each_result(results, runs.STAGES):
        gains = [f"{line[key]:.2f}" for line in phases for key in ("gain", "best", "ceiling")]
        rows.append([f"`{model}`", name_alone(processor), *gains, f"{weights['share']:.0%}", peers.STAGES])
    beside = ["Best runs:", "Ceiling:"]
    numbers = ["Prefill:", *beside, "Decode:", *beside, "The larger stage's weights:"]
    return table(["Model", "Processor", *numbers, "Best peer's prefill; decode"], rows)


def drafts(results: Results) -> str:
    def cells(line: dict) -> list[str]:
        steps = line["tokens"] - 1  # the first token comes from the prompt
        rates = [f"{line[key]:,.0f}" for key in ("plain_tok_s", "tok_s")]
        gains = [f"{gain:.2f}" for gain in (line["tok_s"] / line["plain_tok_s"], steps / (steps - line["accepted"]))]
        return [line["task"], *rates, *gains, f"{line['accepted']} of {line['tried']}"]

    rows = []
    for _, processor, lines in each_result(results, runs.DRAFTS):
        rows += group([processor], map(cells, lines), [peers.DRAFTS])
    numbers = ["Decode with `--spec 0`, tok/s:", "With drafts:", "Ratio:", "Its ceiling:", "Drafts accepted:"]
    return table(["Processor", "Task", *numbers, "Best peer"], rows)


def trace(results: Results) -> str:
    rows = []
    for _, processor, (sent, read, edits) in each_result(results, runs.TRACE):
        counts = [f"{count:,}" for count in (sent["length"], sent["sent"], read["read"], read["perfect"])]
        rows.append(
            [processor, *counts, f"{read['read'] / read['perfect']:.3f}", f"{edits['unchanged']:,}", peers.NONE]
        )
    numbers = ["The conversation's tokens:", "Sent:", "Read:", "A perfect cache's:", "Ratio:", "Most read again:"]
    return table(["Processor", *numbers, "Best peer"], rows)


def masks(results: Results) -> str:
    rows = []
    for _, processor, (indexing, *replies) in each_result(results, runs.MASKS):
        figures = (
            [line["reply"], f"{line['mean_ms']:.3f}", f"{line['slow_ms']:.2f}", f"{line['compile_ms']:.1f}"]
            for line in replies
        )
        rows += group([name_alone(processor), f"{indexing['index_ms']:.0f}"], figures, [peers.MASKS])
    numbers = ["A mask, mean ms:", "99th percentile:", "Compiling, ms:"]
    return table(["Processor", "Indexing once, ms:", "Reply", *numbers, "Best peer's mean"], rows)
