"""What is measured, and with which command."""

from collections.abc import Callable
from typing import NamedTuple

from . import kernels
from .machine import TINY, Machine

QWEN, DEEPSEEK, KERNELS = "qwen3.8:q2_0", "deepseek-v4:q2", "kernels"
MODELS = (QWEN, DEEPSEEK)
MIXES = ("qwen3.8:iq3_s", "qwen3.8:q4_k_xl", "deepseek-v4:mxfp4:layers=22")
REAL, CUT = "smollm2", "qwen3.8:q2_0:layers=8"
MINIS = ("qwen3.8-mini:q2_0", "deepseek-v4-mini:q2")

ALL, BUDGETS, PLAIN, PROFILE, PASSES = "all", ("12G", "24G", "48G"), "plain", "profile", "passes"
TURN, FEW_SLOTS, DISK, START, SERVER, RIVALS = "turn", "few-slots", "disk", "start", "server", "rivals"
LLAMA, STAGES, DRAFTS, MASKS, TRACE = "llama.cpp", "stages", "drafts", "masks", "trace"

SHORT, LONG = 4096, 131072
LENGTHS = (SHORT, 8192, 32768, LONG)
PHASES = ("prefill", "decode")
SHAPES = ((1, 1), (1, 2), (1, 4), (8, 1))  # sequences, and the rows of each
PASS_ROUNDS = 3

# As on an RTX 30 or 40.
WITHOUT_HOPPER = (
    "--disable large-shared,bulk-copies,dependent-launch,fp8-scores,"
    "warpgroup-products,warpgroup-scores,warpgroup-attention,warpgroup-latents"
)
TIMED_KERNELS = f"bench --kernels '{'|'.join(kernel.case for kernel in kernels.TIMED)}'"
TIMED_SHAPES = ",".join(f"{sequences}x{rows}" for sequences, rows in SHAPES * PASS_ROUNDS)

Lines = list[dict]  # of a command's `--json`
Results = dict[str, dict[str, Lines]]  # by the run's name, then by hardware
Need = Callable[[Machine, str], object]


class Run(NamedTuple):
    device: Need
    model: str
    setting: str
    command: tuple[str | Need, ...]  # of the program or a script of bench/; a need gives one word
    needs: tuple[Need, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.model} {self.setting}"

    @property
    def title(self) -> str:
        return f"{self.device.__name__} {self.name}"


def on_gpu(model: str, setting: str, *command: str | Need, needs: tuple[Need, ...] = ()) -> Run:
    resident = model != KERNELS and setting in (ALL, PLAIN, PROFILE, PASSES, SERVER, START)
    return Run(Machine.gpu, model, setting, command, (Machine.room,) * resident + needs)


def bench(model: str, setting: str, *prompts: int, flags: str = "", source: Need = Machine.synthetic) -> Run:
    reading = f"--cache-dir off --prompt {','.join(map(str, prompts))} --gen 256"
    return on_gpu(model, setting, "bench -m", source, reading, flags)


def on_cpu(model: str, setting: str, *command: str | Need, needs: tuple[Need, ...] = ()) -> Run:
    return Run(Machine.cpu, model, setting, (*command, Machine.cpu_flags), needs)


def against_llama_cpp(model: str, source: Need, prompts: str, *needs: Need) -> Run:
    flags = f"--prompt {prompts} --rounds 3"
    return on_cpu(model, LLAMA, "compare_llama_cpp.py", Machine.llama_bench, source, flags, needs=needs)


RUNS = [
    *(bench(model, ALL, *LENGTHS) for model in MODELS),
    *(bench(model, ALL, 8192) for model in MIXES),
    *(bench(model, PLAIN, 8192, flags=WITHOUT_HOPPER) for model in MODELS),
    *(bench(model, PROFILE, 8192, flags="--gen 1 --profile") for model in MODELS),
    *(bench(model, PASSES, SHORT, flags=f"--gen 200 --ctx 40960 --passes {TIMED_SHAPES}") for model in MODELS),
    bench(QWEN, "12G", SHORT, 32768, LONG, flags="--vram 12G"),
    *(bench(QWEN, vram, SHORT, LONG, flags=f"--vram {vram}") for vram in BUDGETS[1:]),
    *(bench(DEEPSEEK, vram, SHORT, LONG, flags=f"--vram {vram}") for vram in BUDGETS),
    bench(QWEN, TURN, SHORT, flags="--gen 512 --append 512 --expert-cache 5600"),
    bench(QWEN, FEW_SLOTS, SHORT, flags="--expert-cache 64"),
    on_gpu(QWEN, SERVER, "measure_server.py", Machine.synthetic, "--parts rates users turns"),
    on_gpu(QWEN, START, "measure_server.py", Machine.cached_file, "--parts start"),
    bench(QWEN, DISK, SHORT, flags="--vram 12G --ram 8G --synthetic-routing", source=Machine.uncached_file),
    on_gpu(KERNELS, ALL, TIMED_KERNELS),
    on_gpu(KERNELS, PLAIN, TIMED_KERNELS, WITHOUT_HOPPER),
    on_gpu(KERNELS, RIVALS, "compare_torch.py", needs=(Machine.triton,)),
    against_llama_cpp(REAL, Machine.downloaded, "512,2048"),
    against_llama_cpp(MINIS[0], Machine.cached_file, "512,2048"),
    against_llama_cpp(CUT, Machine.cached_file, "512", Machine.many_cores),
    *(on_cpu(model, STAGES, "measure_stages.py", Machine.synthetic, needs=(Machine.mpi,)) for model in MINIS),
    on_cpu(REAL, DRAFTS, "measure_drafts.py", Machine.downloaded, "--rounds 8"),
    on_cpu(TINY, TRACE, "agent_trace.py", Machine.synthetic),
    Run(Machine.cpu, QWEN, MASKS, ("masks.py", Machine.synthetic), (Machine.reply_driver,)),
]


def by_hardware(results: Results, model: str, setting: str) -> dict[str, Lines]:
    return results.get(f"{model} {setting}", {})


def leading(results: Results, model: str, setting: str) -> list[tuple[str, Lines]]:
    """The hardware that was measured first, if any was."""
    return list(by_hardware(results, model, setting).items())[:1]


def each_result(results: Results, setting: str) -> list[tuple[str, str, Lines]]:
    """Model, hardware and lines."""
    models = (run.model for run in RUNS if run.setting == setting)
    return [(model, *found) for model in models for found in by_hardware(results, model, setting).items()]
