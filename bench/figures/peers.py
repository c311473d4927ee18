"""The best that other engines are known to reach. docs/performance.md lists the sources; † marks our arithmetic."""

from . import kernels
from .runs import ALL, DEEPSEEK, DISK, FEW_SLOTS, PLAIN, QWEN

NONE = "None known"
TUNED_SGLANG = "tuned SGLang, RTX PRO 6000"
SMALL_STRATA = "Strata, RTX 5070 (12 GB)"
OFFLOADED_LLAMA = "llama.cpp in 10.7 GiB, H200"

QWEN_PREFILL = f"16,100† at 32K: {TUNED_SGLANG}"
QWEN_DECODE = f"264 with drafts: {TUNED_SGLANG}"
QWEN_RESIDENT = (QWEN_PREFILL, QWEN_DECODE)
QWEN_MIDDLE = ("8,900† at 32K: a fork of Strata, RTX 5090 (32 GB)", "208 with drafts: Strata, RTX 5090")
DEEPSEEK_RESIDENT = (
    "5,340 at 8K: vLLM-Moet, RTX PRO 6000. 3,449: ds4, H200",
    "161 with drafts: vLLM-Moet, RTX PRO 6000. 65 without: llama.cpp, H200",
)
DEEPSEEK_PREFILL_OFFLOADED = f"1,097 at 4K: {OFFLOADED_LLAMA}"
DEEPSEEK_MIDDLE = (DEEPSEEK_PREFILL_OFFLOADED, "33: vLLM-Moet, RTX 5090 (32 GB)")

# Prefill and decode, in tokens a second, by the run's name. Other runs have no peer of their own.
RATES = {
    f"{QWEN} {ALL}": QWEN_RESIDENT,
    f"qwen3.8:iq3_s {ALL}": ("4,929 at 98K: Strata, RTX PRO 5000", "260 with drafts: Strata, RTX PRO 5000"),
    f"qwen3.8:q4_k_xl {ALL}": QWEN_RESIDENT,
    f"{QWEN} {PLAIN}": QWEN_RESIDENT,
    f"{QWEN} 12G": (f"2,650 at 32K: {SMALL_STRATA}", f"94 with drafts: {SMALL_STRATA}"),
    f"{QWEN} 24G": QWEN_MIDDLE,
    f"{QWEN} 48G": QWEN_MIDDLE,
    f"{DEEPSEEK} {ALL}": DEEPSEEK_RESIDENT,
    f"{DEEPSEEK} {PLAIN}": DEEPSEEK_RESIDENT,
    f"{DEEPSEEK} 12G": (DEEPSEEK_PREFILL_OFFLOADED, f"9.8: {OFFLOADED_LLAMA}"),
    f"{DEEPSEEK} 24G": DEEPSEEK_MIDDLE,
    f"{DEEPSEEK} 48G": DEEPSEEK_MIDDLE,
}

USERS = "854 tok/s† for 16 users, with drafts: SGLang, RTX PRO 6000"
PASSES = {
    QWEN: f"Four rows and their drafting, 9.0: {TUNED_SGLANG}. {USERS}",
    DEEPSEEK: "One row, 15.5†: llama.cpp, H200",
}
TURN = f"1.0 s with 1,500 slots: {SMALL_STRATA}"
STREAMING = {
    FEW_SLOTS: "16 ms for a token's experts alone: Strata with no cache, Ryzen 5 7600",
    DISK: "4.4 s†; 15.5 ms†, with two thirds of the experts in memory: lily, M5 Max",
}
START = "5 s to fill a cache of 45 GB: lily, M5 Max"
KERNELS = {  # for which bench/compare_torch.py has no rival
    kernels.INDEX_SCORES: "1.85, scores alone: DeepGEMM, H800",
    kernels.DELTA_NET: "0.393, the rule alone: FlashInfer, H200",
}
STAGES = "1.85 at 64K; 0.81†: ds4, two M5 Max"
DRAFTS = "1.6 to 1.8, with Qwen3.8's head too: Strata, RTX 5070"
MASKS = "0.05 for 128K tokens and other schemas: llguidance, one core of an unnamed processor"
