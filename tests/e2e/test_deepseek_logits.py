"""A tiny DeepSeek V4 gives the logits that float32 transformers gave (tests/data/record_deepseek.py), without and with
the trained rounding; and the bounds are tight enough to notice the mistakes that engines have made in this model."""

import functools

import numpy as np
import pytest
import tiny_deepseek
from model_checks import PRECISE, assert_within
from tiny_deepseek import IDS, RECORDED_TOKENS
from tiny_models import row_errors

RECORDED = tiny_deepseek.recording()
PLAIN = ("--disable", "trained-rounding")

# The median and the 90th percentile of the rows' errors. A value that differs in its last bit may round to another
# step, or change which blocks are kept, so with the rounding no two programs agree to the last digit.
ROUNDED = (2.4e-2, 3.2e-2)
FAST = (1e-2, 2e-2)

# The CPU multiplies this model's float weights in float32, and CUDA in bf16, which tips more steps and choices. These
# are 1.5 times the errors of the reference ops when they round both sides of each product to bf16.
BF16_FAST = (1e-2, 4.7e-2)
BF16_ROUNDED = (8.2e-2, 2.1e-1)

PIECES = {
    "whole": [],
    "chunks that cut blocks": ["--chunk", 37],
    "chunks of whole blocks": ["--chunk", 128],
    "chunks shorter than a block": ["--chunk", 3],
    "chunks, then decoding past a long block's end": ["--chunk", 97, "--decode", 70],
    "decoding alone": ["--decode", len(IDS) - 1],
}
SOME_PIECES = ["whole", "chunks, then decoding past a long block's end"]


@pytest.fixture(scope="module")
def logits(winnow, tmp_path_factory):
    path = tiny_deepseek.model().write(tmp_path_factory.mktemp("deepseek") / "model.gguf")
    rows = len(RECORDED["plain"])
    return functools.cache(lambda *flags: winnow.logits(path, IDS, *flags, last=rows)[:, :RECORDED_TOKENS])


@pytest.mark.parametrize("pieces", PIECES)
def test_precise(logits, pieces):
    assert row_errors(logits("--precise", *PLAIN, *PIECES[pieces]), RECORDED["plain"]).max() <= PRECISE


@pytest.mark.parametrize("pieces", PIECES)
def test_precise_with_the_trained_rounding(logits, pieces):
    assert_within(logits("--precise", *PIECES[pieces]), RECORDED["rounded"], ROUNDED)


@pytest.mark.parametrize("pieces", SOME_PIECES)
def test_fast(logits, pieces):
    assert_within(logits("--device", "cpu", *PLAIN, *PIECES[pieces]), RECORDED["plain"], FAST)


@pytest.mark.parametrize("pieces", SOME_PIECES)
def test_fast_with_the_trained_rounding(logits, pieces):
    assert_within(logits("--device", "cpu", *PIECES[pieces]), RECORDED["rounded"], ROUNDED)


@pytest.mark.parametrize("pieces", SOME_PIECES)
def test_fast_on_cuda(cuda, logits, pieces):
    assert_within(logits("--device", "cuda", *PLAIN, *PIECES[pieces]), RECORDED["plain"], BF16_FAST)
    assert_within(logits("--device", "cuda", *PIECES[pieces]), RECORDED["rounded"], BF16_ROUNDED)


@pytest.mark.parametrize("pieces", SOME_PIECES)
def test_packed_and_unpacked_caches_agree(logits, pieces):
    assert np.array_equal(logits("--disable", "packed-cache", *PIECES[pieces]), logits(*PIECES[pieces]))


def distance(logits, name):
    return np.median(row_errors(logits[-len(RECORDED[name]) :], RECORDED[name]))


@pytest.mark.parametrize("mistake", [name for name in RECORDED if name.startswith("plain, ")])
def test_a_mistake_would_break_the_precise_bound(logits, mistake):
    assert distance(logits("--precise", *PLAIN), mistake) > 100 * PRECISE


@pytest.mark.parametrize("mistake", [name for name in RECORDED if name.startswith("rounded, ")])
def test_a_mistake_in_the_rounding_would_break_its_bound(logits, mistake):
    assert distance(logits("--precise"), mistake) > 2 * ROUNDED[0]
