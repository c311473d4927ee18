"""The kernels of the prompt path that are timed alone."""

from typing import NamedTuple


class Kernel(NamedTuple):
    title: str
    case: str  # as the harness names it


QSA = "heads=24,2 dim=256 top=512 gated gain pairs=32"

NARROW_TOP = Kernel("Exact top-512: 6,144 rows of 2,048", "top_k prompt rows=6144 width=2048")
WIDE_TOP = Kernel("4,096 rows of 65,536", "top_k prompt rows=4096 width=65536")
RANDOM_CELLS = Kernel(
    "Qwen's sparse attention: 8,192 rows, 24/2 heads of 256, 2,048 of 32,768 cells at random",
    f"attend prompt end=32768 f16 {QSA}",
)
SHARED_CELLS = Kernel("With neighbours sharing 80% of their blocks", f"attend prompt end=32768 shared f16 {QSA}")
INT8_CELLS = Kernel("At random, with `--kv int8`", f"attend prompt end=32768 int8 {QSA}")
LATENTS = Kernel(
    "DeepSeek's attention: 6,144 rows, 64 heads of 512, 640 rows each",
    "attend_latents prompt rows=6144 end=32768 packed fp8 top=512 heads=64",
)
INDEX_SCORES = Kernel(
    "DeepSeek's index scores and top-512: 2,048 rows, 65,536 keys, 64 heads of 128",
    "select_latents prompt rows=2048 end=262144 packed fp4 heads=64 top=512",
)
DELTA_NET = Kernel(
    "Gated delta net, with its convolution and norms: 8,192 rows, 16/48 heads of 128",
    "delta_net prompt at=4096 heads=16,48 dim=128",
)

TIMED = [NARROW_TOP, WIDE_TOP, RANDOM_CELLS, SHARED_CELLS, INT8_CELLS, LATENTS, INDEX_SCORES, DELTA_NET]
