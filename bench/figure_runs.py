"""What bench/figures.py measures, and the figures of others that stand beside it."""

from typing import NamedTuple

QWEN, DEEPSEEK, KERNELS = "qwen3.8:q2_0", "deepseek-v4:q2", "kernels"
ALL, BUDGETS, PASSES, PLAIN = "all", ("12G", "24G", "48G"), "passes", "plain"
TURN, FEW_SLOTS, DISK = "turn", "few-slots", "disk"
SHORT, LONG = 4096, 131072
LENGTHS = (SHORT, 8192, 32768, LONG)
PHASES = ("prefill", "decode")
SHAPES = ((1, 1), (1, 2), (1, 4), (8, 1))  # sequences, and the rows of each
PASS_ROUNDS = 3
QWEN_CHOSEN_BYTES = 48 * 10 * 1_382_400  # of a token: layers, choices, and an expert in Q2_0

# As on an RTX 30 or 40.
WITHOUT_HOPPER = (
    "--disable large-shared,bulk-copies,dependent-launch,fp8-scores,"
    "warpgroup-products,warpgroup-scores,warpgroup-attention,warpgroup-latents"
)

Lines = list[dict]  # of `bench --json`
Results = dict[str, dict[str, Lines]]  # by the run's name, then by card


class Kernel(NamedTuple):
    title: str
    case: str  # as the harness names it
    peer: str


QSA = "heads=24,2 dim=256 top=512 gated gain pairs=32"
KERNEL_CASES = [
    Kernel("Exact top-512: 6,144 rows of 2,048", "top_k prompt rows=6144 width=2048", "0.311: `torch.topk`, H200"),
    Kernel("4,096 rows of 65,536", "top_k prompt rows=4096 width=65536", "3.05: the same"),
    Kernel(
        "Qwen's sparse attention: 8,192 rows, 24/2 heads of 256, 2,048 of 32,768 cells at random",
        f"attend prompt end=32768 f16 {QSA}",
        "4.19: Triton, H200",
    ),
    Kernel(
        "With neighbours sharing 80% of their blocks", f"attend prompt end=32768 shared f16 {QSA}", "4.18: the same"
    ),
    Kernel("At random, with `--kv int8`", f"attend prompt end=32768 int8 {QSA}", ""),
    Kernel(
        "DeepSeek's attention: 6,144 rows, 64 heads of 512, 640 rows each",
        "attend_latents prompt rows=6144 end=32768 packed fp8 top=512 heads=64",
        "1.86: Triton, H200",
    ),
    Kernel(
        "DeepSeek's index scores and top-512: 2,048 rows, 65,536 keys, 64 heads of 128",
        "select_latents prompt rows=2048 end=262144 packed fp4 heads=64 top=512",
        "1.85, scores alone: DeepGEMM, H800",
    ),
    Kernel(
        "Gated delta net, with its convolution and norms: 8,192 rows, 16/48 heads of 128",
        "delta_net prompt at=4096 heads=16,48 dim=128",
        "0.393, the rule alone: FlashInfer, H200",
    ),
]


class Run(NamedTuple):
    model: str
    setting: str
    flags: str  # of `winnow bench`, as a shell takes them

    @property
    def name(self) -> str:
        return f"{self.model} {self.setting}"


def reading(*prompts: int, generated: int = 256) -> str:
    return f"--prompt {','.join(map(str, prompts))} --gen {generated}"


TIMED_KERNELS = f"--kernels '{'|'.join(kernel.case for kernel in KERNEL_CASES)}'"
TIMED_SHAPES = ",".join(f"{sequences}x{rows}" for sequences, rows in SHAPES * PASS_ROUNDS)

RUNS = [
    Run(QWEN, ALL, reading(*LENGTHS)),
    Run("qwen3.8:iq3_s", ALL, reading(8192)),
    Run("qwen3.8:q4_k_xl", ALL, reading(8192)),
    Run(DEEPSEEK, ALL, reading(*LENGTHS)),
    Run("deepseek-v4:mxfp4:layers=22", ALL, reading(8192)),
    *(Run(model, PLAIN, f"{reading(8192)} {WITHOUT_HOPPER}") for model in (QWEN, DEEPSEEK)),
    *(
        Run(model, PASSES, f"{reading(SHORT, generated=200)} --ctx 40960 --passes {TIMED_SHAPES}")
        for model in (QWEN, DEEPSEEK)
    ),
    Run(QWEN, "12G", f"{reading(SHORT, 32768, LONG)} --vram 12G"),
    *(Run(QWEN, vram, f"{reading(SHORT, LONG)} --vram {vram}") for vram in BUDGETS[1:]),
    *(Run(DEEPSEEK, vram, f"{reading(SHORT, LONG)} --vram {vram}") for vram in BUDGETS),
    Run(QWEN, TURN, f"{reading(SHORT, generated=512)} --append 512 --expert-cache 5600"),
    Run(QWEN, FEW_SLOTS, f"{reading(SHORT)} --expert-cache 64"),
    Run(QWEN, DISK, f"{reading(SHORT)} --vram 12G --ram 8G --synthetic-routing"),
    Run(KERNELS, ALL, TIMED_KERNELS),
    Run(KERNELS, PLAIN, f"{TIMED_KERNELS} {WITHOUT_HOPPER}"),
]

# The best that other engines have published: the run and length that it compares with, and the phase.
PEERS = [
    (f"{QWEN} {ALL}", 32768, "prefill", "16,100", "Tuned SGLang, NVFP4; RTX PRO 6000"),
    (f"{QWEN} {ALL}", SHORT, "decode", "264, with drafts", "The same"),
    (f"{DEEPSEEK} {ALL}", 8192, "prefill", "5,340", "vLLM-Moet, 2-bit experts; RTX PRO 6000"),
    (f"{DEEPSEEK} {ALL}", SHORT, "decode", "161, with drafts", "The same"),
    (f"{QWEN} 12G", 32768, "prefill", "2,650", "Strata, Q2_0; RTX 5070 (12 GB)"),
    (f"{QWEN} 12G", SHORT, "decode", "94, with drafts", "The same"),
]
