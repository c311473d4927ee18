"""Rollback switches: the docs list them all, and those that promise the same bytes give them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
TABLE = dict(re.findall(r"^\| `([a-z0-9-]+)` \|.*\| (.*) \|$", (ROOT / "docs/switches.md").read_text(), re.MULTILINE))
EXACT = {name for name, result in TABLE.items() if result == "The same bytes"}
PRODUCT_BOUND = 1.5e-2  # the head rounds its inputs to int8, which magnifies any difference in them
IDS = [(i * i + 11 * i) % 499 for i in range(6144)]


@pytest.fixture(scope="module")
def doctor(winnow):
    return winnow("doctor").stdout


def switches_in(text):
    return set(re.findall(r"^    ([a-z0-9-]+) ", text, re.MULTILINE))


def test_the_docs_list_every_switch(doctor):
    assert {"trained-rounding", "packed-cache"} <= switches_in(doctor) <= set(TABLE)


def assert_exact_switches_change_nothing(winnow, model, device, switches):
    flags = ["--device", device, "--chunk", 4096, "--ctx", len(IDS), "--decode", 4]
    want = winnow.logits(model, IDS, *flags, last=8)
    assert switches
    for switch in sorted(switches):
        assert np.array_equal(want, winnow.logits(model, IDS, *flags, "--disable", switch, last=8)), switch


def test_a_packed_cache_changes_nothing_on_the_cpu(winnow):
    assert_exact_switches_change_nothing(winnow, "synth:deepseek-v4-tiny:q2", "cpu", {"packed-cache"})


@pytest.mark.parametrize("model", ["synth:qwen3.8-mini:q2_0", "synth:deepseek-v4-mini:q2"])
def test_exact_switches_change_nothing_on_cuda(winnow, cuda, doctor, model):
    assert_exact_switches_change_nothing(winnow, model, "cuda", switches_in(doctor) & EXACT)


@pytest.mark.parametrize("model", ["synth:qwen3.8-mini:q2_0:layers=2", "synth:deepseek-v4-mini:q2:layers=2"])
@pytest.mark.parametrize("others", ["", ",warpgroup-products"])
def test_narrow_outputs_only_round_on_cuda(winnow, cuda, model, others):
    """The harness runs one op at a time, and so cannot check a form that two ops agree on."""
    flags = ["--device", "cuda", "--ctx", 512, "--disable"]
    narrow = winnow.logits(model, IDS[:300], *flags, f"device-peaks{others}", last=64)
    wide = winnow.logits(model, IDS[:300], *flags, f"narrow-outputs{others}", last=64)
    assert 0 < np.linalg.norm(narrow - wide) < PRODUCT_BOUND * np.linalg.norm(wide)


REAL_WIDTHS = [f"{model}:layers=4" for model in ("qwen3.8:q2_0", "qwen3.8:iq3_s", "qwen3.8:q4_k_xl", "deepseek-v4:q2")]


@pytest.mark.parametrize("model", [*REAL_WIDTHS, "qwen3.8-mini:q2_0", "qwen3.8-tiny:q2_0", "deepseek-v4-mini:q2"])
def test_exact_switches_change_no_pass_of_several_rows_on_cuda(winnow, cuda, model):
    """Small models alone reach few of the kernels that such passes have."""

    def hashes(*flags):
        passes = ["--prompt", 21, "--gen", 2, "--ctx", 4096, "--passes", "1x1,1x2,1x3,1x4,2x3,8x1,11x1"]
        run = winnow("bench", "-m", f"synth:{model}", "--device", "cuda", "--json", *passes, *flags)
        return [json.loads(line)["sha256"] for line in run.stdout.splitlines()]

    plainest = "short-kernels,fused-chains,wide-products,device-peaks,dependent-launch"
    assert hashes() == hashes("--disable", plainest) == hashes("--disable", "small-products")


@pytest.mark.parametrize("model", REAL_WIDTHS)
def test_the_share_of_the_cpu_only_rounds_a_prompt_on_cuda(winnow, cuda, model):
    """With --precise both sides compute in float32, so a row or an output in the wrong place would stand out."""
    flags = ["--device", "cuda", "--ctx", 2048, "--chunk", 128, "--expert-cache", 64]
    run = winnow("bench", "-m", f"synth:{model}", "--prompt", 256, "--gen", 1, "--json", *flags)
    assert json.loads(run.stdout)["prefill_bytes_per_token"]["on_cpu"] > 0
    for precision, bound in [([], 3 * PRODUCT_BOUND), (["--precise"], 1e-4)]:
        shared, alone = (
            winnow.logits(f"synth:{model}", IDS[:2048], *flags, *precision, *more, last=64)
            for more in (["--disable", "narrow-outputs"], ["--disable", "narrow-outputs,shared-prompts"])
        )
        assert 0 < np.median(np.linalg.norm(shared - alone, axis=1) / np.linalg.norm(alone, axis=1)) < bound
