#!/usr/bin/env python3
"""Times winnow's top-k and sparse attention beside torch.topk and a Triton kernel, at the same shapes, on one GPU.

    bench/compare_torch.py --winnow build/winnow

Inputs are synthetic. The Triton kernel has the lighter job: it gets and gives float16, and leaves out the norms,
rotations, gates, sinks and cache writes that winnow's ops include. torch.topk need not order its ties.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from figures import kernels
from measuring import Report, json_lines, program_arguments

TOP = 512
CONTEXT = 32768


@triton.jit
def gathered_attention(
    queries: tl.tensor,  # [tokens][heads][DIM]
    keys: tl.tensor,  # [cache heads][stored][DIM], as the values are
    values: tl.tensor,
    cells: tl.tensor,  # [tokens][COUNT]
    out: tl.tensor,
    stored: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads that share a cache head
    DIM: tl.constexpr,
    COUNT: tl.constexpr,
    KEYS_ARE_VALUES: tl.constexpr,
    HEAD_TILE: tl.constexpr,  # at least GROUP
    CELL_TILE: tl.constexpr,
) -> None:
    token, cache_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    member, channel = tl.arange(0, HEAD_TILE), tl.arange(0, DIM)
    place = (token * HEADS + cache_head * GROUP + member)[:, None] * DIM + channel[None, :]
    present = (member < GROUP)[:, None]
    query = tl.load(queries + place, mask=present, other=0)
    most = tl.full([HEAD_TILE], float("-inf"), tl.float32)
    total = tl.zeros([HEAD_TILE], tl.float32)
    sums = tl.zeros([HEAD_TILE, DIM], tl.float32)
    for first in range(0, COUNT, CELL_TILE):
        chosen = tl.load(cells + token * COUNT + first + tl.arange(0, CELL_TILE))
        rows = (cache_head * stored + chosen)[:, None] * DIM + channel[None, :]
        key = tl.load(keys + rows)
        scores = tl.dot(query, tl.trans(key)) * (DIM**-0.5)
        new_most = tl.maximum(most, tl.max(scores, 1))
        fade, shares = tl.exp(most - new_most), tl.exp(scores - new_most[:, None])
        value = key if KEYS_ARE_VALUES else tl.load(values + rows)
        sums = tl.dot(shares.to(tl.float16), value, sums * fade[:, None])
        total, most = total * fade + tl.sum(shares, 1), new_most
    tl.store(out + place, (sums / total[:, None]).to(tl.float16), mask=present)


@dataclass
class Attention:
    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    cells: torch.Tensor

    def run(self, cell_tile: int) -> torch.Tensor:
        (tokens, heads, dim), (cache_heads, stored, _) = self.queries.shape, self.keys.shape
        group, out = heads // cache_heads, torch.empty_like(self.queries)
        head_tile = max(triton.next_power_of_2(group), 16)
        shape = (heads, group, dim, self.cells.shape[1], self.keys is self.values, head_tile, cell_tile)
        gathered_attention[tokens, cache_heads](
            self.queries, self.keys, self.values, self.cells, out, stored, *shape, num_warps=4 + 4 * (group > 16),
            num_stages=2,
        )  # fmt: skip
        return out

    def check_last_token(self, out: torch.Tensor) -> None:
        cache_heads, _, dim = self.keys.shape
        keys, values = (plane[:, self.cells[-1].long()].float() for plane in (self.keys, self.values))
        scores = self.queries[-1].float().view(cache_heads, -1, dim) @ keys.mT / dim**0.5
        want = (scores.softmax(-1) @ values).flatten(0, 1)
        if not (out[-1] - want).norm() < 2e-3 * want.norm():
            sys.exit("the Triton kernel's result is wrong")


def milliseconds(call: Callable[[], object], rounds: int = 3, calls: int = 5) -> float:
    """The best of a few rounds, as winnow reports."""
    call()
    times = []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls)
    return min(times)


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def draw_blocks(tokens: int, kept: float) -> torch.Tensor:
    """As winnow's harness does: one block from each of TOP spans, and `kept` of the previous token's choices."""
    visible = (CONTEXT - tokens + 1 + torch.arange(tokens, device="cuda"))[:, None] // 4
    edges = torch.arange(TOP + 1, device="cuda") * visible // TOP
    first, end = edges[:, :-1], edges[:, 1:]
    fresh = first + torch.randint(1 << 30, first.shape, device="cuda") % (end - first)
    drawn_at = torch.where(
        torch.rand(first.shape, device="cuda") < kept, 0, torch.arange(tokens, device="cuda")[:, None]
    )
    old = fresh.gather(0, drawn_at.cummax(0).values)
    return torch.where((old >= first) & (old < end), old, fresh).int()


def time_attention(attention: Attention) -> float:
    times = []
    for cell_tile in (32, 64):
        attention.check_last_token(attention.run(cell_tile))
        times.append(milliseconds(functools.partial(attention.run, cell_tile)))
    return min(times)


def time_qsa(tokens: int, kept: float) -> float:
    cells = (4 * draw_blocks(tokens, kept)[..., None] + torch.arange(4, device="cuda")).flatten(1).int()
    return time_attention(Attention(normal(tokens, 24, 256), normal(2, CONTEXT, 256), normal(2, CONTEXT, 256), cells))


def time_latents(tokens: int) -> float:
    window = CONTEXT // 4 + torch.arange(tokens, device="cuda")[:, None] + torch.arange(128, device="cuda")
    cells = torch.cat([window.int(), draw_blocks(tokens, 0)], 1)
    rows = normal(1, CONTEXT // 4 + tokens + 128, 512)
    return time_attention(Attention(normal(tokens, 64, 512), rows, rows, cells))


def time_top_k(rows: int, width: int) -> float:
    scores = torch.randn(rows, width, device="cuda")
    return milliseconds(lambda: torch.topk(scores, TOP, sorted=False))


# winnow's case, its rival, and how to time that for as many rows.
CONTESTS: dict[str, tuple[str, Callable[[int], float]]] = {
    kernels.NARROW_TOP.case: ("torch.topk", lambda rows: time_top_k(rows, 2048)),
    kernels.WIDE_TOP.case: ("torch.topk", lambda rows: time_top_k(rows, 65536)),
    kernels.RANDOM_CELLS.case: ("Triton", lambda rows: time_qsa(rows, 0)),
    kernels.SHARED_CELLS.case: ("Triton", lambda rows: time_qsa(rows, 0.8)),
    kernels.LATENTS.case: ("Triton", time_latents),
}


def main() -> None:
    report = Report(program_arguments(__doc__))
    if not torch.cuda.is_available():
        sys.exit("this comparison needs an NVIDIA GPU that PyTorch can use")
    lines = json_lines(report.options.winnow, "bench", "--device", "cuda", "--json", "--kernels", "|".join(CONTESTS))
    timings = {line["kernel"]: line for line in lines}
    torch.manual_seed(0)
    report.say(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    report.say(f"{'winnow ms':>10} {'rival ms':>10} {'speed-up':>8}  {'rival':10} {'rows':>5}  case")
    for case, (rival, time_rival) in CONTESTS.items():
        if case not in timings:
            sys.exit(f"winnow did not time {case}")
        rows, ours = timings[case]["rows"], timings[case]["seconds"] * 1e3
        theirs = time_rival(rows)
        text = f"{ours:10.3f} {theirs:10.3f} {theirs / ours:8.2f}  {rival:10} {rows:5}  {case}"
        report.add(text, kernel=case, rival=rival, seconds=theirs / 1e3)


if __name__ == "__main__":
    main()
