"""The tables of the GPU's runs. A cell is empty where its run has not been made on that card."""

import statistics

from . import kernels, peers, runs
from .markdown import group, table
from .runs import ALL, BUDGETS, LONG, MODELS, PHASES, PLAIN, QWEN, SHORT, Lines, Results, by_hardware, each_result

USABLE = 0.8  # of a link's or a disk's rate, in a bound
QWEN_CHOSEN_BYTES = 48 * 10 * 1_382_400  # of a token: layers, choices, and an expert in Q2_0

PARTS = {
    "Routed experts": ("route", "experts", "sum_experts"),
    "Dense projections": ("project", "feed_forward"),
    "Hyper-connections": ("hyper_read", "hyper_write", "manifold_read", "manifold_write"),
    "Attention and delta net": (
        *("delta_net", "append_kv", "append_index", "select_blocks", "attend"),
        *("compress", "select_latents", "top_k", "attend_latents"),
    ),
}


def at_length(results: Results, model: str, setting: str, card: str, prompt: int) -> dict:
    lines = by_hardware(results, model, setting).get(card, [])
    return next((line for line in lines if line["prompt"] == prompt), {})


def gigabytes(line: dict, way: str) -> str:
    value = line.get(f"{way}_bytes_s")
    return f"{value / 1e9:.3g}" if value else ""


# ---- Rates ----

RATE_HEADS = [
    *("Prompt:", "Prefill, tok/s:", "Of its ceiling:", "Decode, tok/s:", "Of its own:"),
    *("Best peer's prefill", "Best peer's decode"),
]


def rate_cells(line: dict, phase: str) -> list[str]:
    """With its share of whichever ceiling is nearer."""
    of_card, of_link = line.get(f"{phase}_of_ceiling", 0), line.get(f"{phase}_of_link", 0)
    return [f"{line[f'{phase}_tok_s']:,.0f}", f"{of_link:.0%} L" if of_link > of_card else f"{of_card:.0%}"]


def rate_rows(labels: list[str], lines: Lines, name: str) -> list[list[str]]:
    rows = ([f"{line['prompt']:,}", *(cell for phase in PHASES for cell in rate_cells(line, phase))] for line in lines)
    return group(labels, rows, peers.RATES.get(name, [peers.NONE] * len(PHASES)))


def resident(results: Results) -> str:
    rows = []
    for run in runs.RUNS:
        if run.setting in (ALL, PLAIN) and run.model != runs.KERNELS:
            for card, lines in by_hardware(results, run.model, run.setting).items():
                model = f"`{run.model}`{', plain kernels' * (run.setting == PLAIN)}"
                rows += rate_rows([model, card], lines, run.name)
    return table(["Model", "Card", *RATE_HEADS], rows)


def ceilings(results: Results) -> str:
    rows = (
        [card, f"{line['ceiling_flops'] / 1e12:,.0f}", f"{line['ceiling_bytes_s'] / 1e9:,.0f}"]
        for card, (line, *_) in by_hardware(results, QWEN, ALL).items()
    )
    return table(["Card", "Prefill's ceiling: bf16 products, TFLOP/s:", "Decode's: copying, GB/s:"], rows)


def budgets(results: Results) -> str:
    rows = []
    for model in MODELS:
        for vram in BUDGETS:
            for card, lines in by_hardware(results, model, vram).items():
                rows += rate_rows([f"`{model}`", vram, card, gigabytes(lines[0], "link")], lines, f"{model} {vram}")
    return table(["Model", "`--vram`:", "Card", "Link, GB/s:", *RATE_HEADS], rows)


def profile(results: Results) -> str:
    rows = []
    for model, card, (line,) in each_result(results, runs.PROFILE):
        times = {op: stage["prompt_ms"] for op, stage in line["stages"].items()}
        shares = (sum(times.get(op, 0) for op in ops) / sum(times.values()) for ops in PARTS.values())
        rows.append([f"`{model}`", card, *(f"{share:.0%}" for share in shares)])
    return table(["A prompt of 8K", "Card", *(f"{part}:" for part in PARTS)], rows)


# ---- Passes ----


def pass_ms(lines: Lines, shape: tuple[int, int]) -> float:
    return statistics.median(line["pass_ms"] for line in lines if (line["sequences"], line["rows"]) == shape)


def users_rate(lines: Lines) -> float:
    sequences, rows = shape = runs.SHAPES[-1]
    return 1e3 * sequences * rows / pass_ms(lines, shape)


def passes(results: Results) -> str:
    rows = []
    for model, card, lines in each_result(results, runs.PASSES):
        one, two, four, users = (pass_ms(lines, shape) for shape in runs.SHAPES)
        alone = at_length(results, model, ALL, card, SHORT)
        share = alone.get("decode_of_ceiling")
        floor = f"{1e3 * share / alone['decode_tok_s']:.2f}" if share else ""
        times = [f"{value:.2f}" for value in (one, two, four, four / one, users)]
        rows.append([f"`{model}`", card, floor, *times, f"{users_rate(lines):,.0f}", peers.PASSES[model]])
    numbers = ["Floor:", "One row:", "Two:", "Four, as with three drafts:", "Four against one:", "Eight users:"]
    return table(["A decode pass at 4K, ms", "Card", *numbers, "Their tok/s:", "Best peer"], rows)


# ---- The expert cache ----


def turn(results: Results) -> str:
    rows = []
    for card, (line,) in by_hardware(results, QWEN, runs.TURN).items():
        moved = line["append_bytes_per_token"]
        on_cpu = moved["on_cpu"] / (moved["on_cpu"] + moved["to_device"])
        figures = [f"{line['hit_rate']:.1%}", f"{line['append_seconds']:.2f}", f"{on_cpu:.0%}"]
        figures.append(f"{line['append_of_link']:.0%}")
        rows.append([card, gigabytes(line, "link"), *figures, peers.TURN])
    numbers = ["Link, GB/s:", "Hits in decoding:", "512 more tokens, s:", "Misses on the CPU:"]
    return table(["Card", *numbers, "Of the link:", "Best peer"], rows)


def bound(line: dict, resident: dict, phase: str) -> float:
    """Seconds a token. A missed byte counts once, at the rate of where it lay, even if the CPU spared it the link."""
    moved = line[f"{phase}_bytes_per_token"]
    missed = (1 - line["hit_rate"]) * QWEN_CHOSEN_BYTES if phase == "decode" else moved["to_device"]
    moving = (missed - moved["from_disk"]) / line["link_bytes_s"]
    moving += moved["from_disk"] / line["disk_bytes_s"] if moved["from_disk"] else 0
    return 1 / resident[f"{phase}_tok_s"] + moving / USABLE


def streaming(results: Results) -> str:
    rows = []
    for setting, title in [(runs.FEW_SLOTS, "`--expert-cache 64`"), (runs.DISK, "A file, `--vram 12G --ram 8G`")]:
        for card, (line,) in by_hardware(results, QWEN, setting).items():
            whole = at_length(results, QWEN, ALL, card, SHORT)
            row = [title, card, gigabytes(line, "link"), gigabytes(line, "disk")]
            for phase, scale, form in [("prefill", SHORT, ".2f"), ("decode", 1e3, ".1f")]:
                most = format(scale * bound(line, whole, phase), form) if whole else ""
                row += [format(scale / line[f"{phase}_tok_s"], form), most]
            rows.append([*row, peers.STREAMING[setting]])
    numbers = ["Link, GB/s:", "Disk:", "A prompt of 4K, s:", "Its bound:", "A token, ms:", "Its own:"]
    return table([f"`{QWEN}`", "Card", *numbers, "Best peer"], rows)


# ---- The server ----


def server_rows(results: Results, card: str, lines: Lines) -> list[list[str]]:
    served = {line["what"]: line for line in lines}
    shapes, long = by_hardware(results, QWEN, runs.PASSES).get(card), at_length(results, QWEN, ALL, card, LONG)

    def rate(title: str, what: str, peer: str) -> list[str]:
        direct = served[what].get("bench_tok_s") or (shapes and users_rate(shapes))
        return [title, card, f"{served[what]['tok_s']:,.0f} tok/s", f"{direct:,.0f}" if direct else "", peer]

    def wait(title: str, what: str, peer: str) -> list[str]:
        line, floor = served[what], ""
        if long:
            seconds = line["tokens"] / long["prefill_tok_s"] if "tokens" in line else 1 / long["decode_tok_s"]
            floor = f"{1e3 * seconds:.0f}"
        return [title, card, f"{1e3 * line['seconds']:,.0f} ms", floor, peer]

    return [
        rate("Prefill of 16K", "prefill", peers.QWEN_PREFILL),
        rate("Decode at 16K", "decode", peers.QWEN_DECODE),
        rate("Eight users at 4K, together", "users", peers.USERS),
        wait("A turn of 512 new tokens at 100K, to its first token", "turn", peers.TURN),
        wait("The same after a restart", "restart", peers.NONE),
        wait("The longest pause in a stream, while another's 100K are read", "pause", peers.NONE),
    ]


def server(results: Results) -> str:
    served = by_hardware(results, QWEN, runs.SERVER)
    rows = [row for card, lines in served.items() for row in server_rows(results, card, lines)]
    for card, (line,) in by_hardware(results, QWEN, runs.START).items():
        link = at_length(results, QWEN, runs.FEW_SLOTS, card, SHORT).get("link_bytes_s")
        floor = f"{line['bytes'] / link:.1f}" if link else ""
        rows.append(["Ready, from a file in the page cache", card, f"{line['seconds']:.1f} s", floor, peers.START])
    return table([f"`{QWEN}`", "Card", "winnow:", "Limit:", "Best peer"], rows)


# ---- Kernels ----


def single_kernels(results: Results) -> str:
    rows = []
    for card in by_hardware(results, runs.KERNELS, ALL):
        fast, plain, rivals = (
            {line["kernel"]: line for line in by_hardware(results, runs.KERNELS, setting).get(card, [])}
            for setting in (ALL, PLAIN, runs.RIVALS)
        )
        for kernel in kernels.TIMED:
            case = kernel.case
            columns = [(fast, "seconds"), (fast, "floor_seconds"), (plain, "seconds"), (rivals, "seconds")]
            *times, rival = (f"{1e3 * lines[case][key]:.3g}" if case in lines else "" for lines, key in columns)
            peer = f"{rival}: {rivals[case]['rival']}, {card}" if rival else peers.KERNELS.get(kernel, peers.NONE)
            rows.append([kernel.title, card, *times, peer])
    return table(["Milliseconds", "Card", "winnow:", "Floor:", "Plain kernels:", "Best peer"], rows)
