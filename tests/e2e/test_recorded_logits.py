"""Converted checkpoints give the logits that float32 transformers gave (tests/data/record_logits.py)."""

import functools

import numpy as np
import pytest
import tiny_models

IDS = tiny_models.token_ids()
PRECISE = 2e-5  # for every row

# The median and the 90th percentile of the rows' errors. A near tie in a router or the indexer may flip, and move a
# few rows much further. Each rounding to 8 bits costs about 0.5%, and a layer has about ten of them.
FAST = (1e-2, 2e-2)
EIGHT_BITS = (4e-2, 8e-2)

PIECES = {
    "whole": [],
    "chunks": ["--chunk", 37],
    "single-row chunks": ["--chunk", 1],
    "chunks, then decoding": ["--chunk", 64, "--decode", 70],
    "decoding alone": ["--decode", len(IDS) - 1],
}


@pytest.fixture(scope="module", params=tiny_models.LAYOUTS)
def errors(request, winnow, tmp_path_factory):
    """Gives the rows' errors for a tensor type and flags."""
    folder = tiny_models.checkpoint(request.param).write(tmp_path_factory.mktemp("recorded") / request.param)
    expected = tiny_models.recording(request.param)[1]

    @functools.cache
    def converted(kind):
        winnow("convert", folder, folder / f"{kind}.gguf", "--type", kind)
        return folder / f"{kind}.gguf"

    def measure(kind, *flags):
        return tiny_models.row_errors(winnow.logits(converted(kind), IDS, *flags, last=len(expected)), expected)

    return measure


def assert_within(errors, bounds):
    assert np.all(np.percentile(errors, [50, 90]) <= bounds)


@pytest.mark.parametrize("pieces", PIECES)
def test_precise(errors, pieces):
    assert errors("f32", "--precise", *PIECES[pieces]).max() <= PRECISE


@pytest.mark.parametrize("kind", ["bf16", "f16"])
def test_precise_on_16_bit_weights(errors, kind):
    assert errors(kind, "--precise").max() <= PRECISE  # both types hold these weights exactly


@pytest.mark.parametrize("pieces", ["whole", "chunks, then decoding"])
@pytest.mark.parametrize(
    ("kind", "kv", "bounds"), [("bf16", "f16", FAST), ("bf16", "int8", FAST), ("q8_0", "f16", EIGHT_BITS)]
)
def test_fast(errors, kind, kv, bounds, pieces):
    assert_within(errors(kind, "--kv", kv, *PIECES[pieces]), bounds)
