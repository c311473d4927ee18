"""Converted checkpoints give the logits that float32 transformers gave (tests/data/record_logits.py)."""

import functools

import pytest
import tiny_models
from model_checks import PRECISE, assert_within
from tiny_models import row_errors

IDS = tiny_models.token_ids()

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
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def recorded(architecture):
    return tiny_models.recording(architecture)[1]


@pytest.fixture(scope="module")
def logits(architecture, recorded, winnow, tmp_path_factory):
    """Gives the logits for a tensor type and flags."""
    folder = tiny_models.checkpoint(architecture).write(tmp_path_factory.mktemp("recorded") / architecture)

    @functools.cache
    def run(kind, *flags):
        model = folder / f"{kind}.gguf"
        if not model.exists():
            winnow("convert", folder, model, "--type", kind)
        return winnow.logits(model, IDS, *flags, last=len(recorded))

    return run


@pytest.mark.parametrize("pieces", PIECES)
def test_precise(logits, recorded, pieces):
    assert row_errors(logits("f32", "--precise", *PIECES[pieces]), recorded).max() <= PRECISE


@pytest.mark.parametrize("kind", ["bf16", "f16"])  # both hold these weights exactly
def test_precise_on_16_bit_weights(logits, recorded, kind):
    assert row_errors(logits(kind, "--precise"), recorded).max() <= PRECISE


@pytest.mark.parametrize("pieces", ["whole", "chunks, then decoding"])
@pytest.mark.parametrize("kv", ["f16", "int8"])
def test_fast(logits, recorded, kv, pieces):
    assert_within(logits("bf16", "--kv", kv, *PIECES[pieces]), recorded, FAST)


def test_8_bit_weights(logits, recorded):
    assert_within(logits("q8_0", "--precise"), recorded, EIGHT_BITS)


@pytest.mark.parametrize("pieces", ["whole", "chunks, then decoding"])
def test_8_bit_activations(logits, pieces):
    """Against the same rounded weights, whose own share of the error is the test above's."""
    assert_within(logits("q8_0", *PIECES[pieces]), logits("q8_0", "--precise"), EIGHT_BITS)
