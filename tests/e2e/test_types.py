"""Each tensor type's decoding, against the gguf package."""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf_bytes import Q2_0, Tensor, gguf_file, tensor_values

ROOT = Path(__file__).resolve().parents[2]
BLOCKS = 4096  # enough to reach every entry of the largest grid, and subnormal, infinite and NaN scales
TYPES = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "Q2_K", "Q3_K", "Q4_K"]
TYPES += ["Q5_K", "Q6_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"]


def random_blocks(block_bytes):
    return np.random.default_rng(block_bytes).integers(0, 256, (BLOCKS, block_bytes), dtype=np.uint8)


def assert_decodes(winnow, tmp_path, type_id, blocks, expected):
    """The same bits, but that any NaN stands for any other."""
    path = tmp_path / "blocks.gguf"
    path.write_bytes(gguf_file([Tensor("t", expected.shape[::-1], type_id, blocks.tobytes())]))
    actual = tensor_values(winnow, path, "t").reshape(expected.shape)
    numbers = ~np.isnan(expected)
    assert numbers.mean() > 0.9
    np.testing.assert_array_equal(~np.isnan(actual), numbers)
    np.testing.assert_array_equal(actual[numbers].view(np.uint32), expected[numbers].view(np.uint32))


@pytest.mark.parametrize("name", TYPES)
def test_decoding_matches_the_gguf_package(winnow, tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = random_blocks(gguf.GGML_QUANT_SIZES[kind][1])
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(blocks, kind)
    assert_decodes(winnow, tmp_path, kind, blocks, expected)


def test_q2_0_matches_its_formula(winnow, tmp_path):
    """The package does not know this type."""
    blocks, j = random_blocks(18), np.arange(64)
    levels = (blocks[:, 2 + j // 4] >> 2 * (j % 4) & 3) - 1
    with np.errstate(all="ignore"):
        expected = blocks[:, :2].copy().view(np.float16).astype(np.float32) * levels.astype(np.float32)
    assert_decodes(winnow, tmp_path, Q2_0, blocks, expected)


def test_integers_become_floats(winnow, tmp_path):
    integers = np.array([[0, -1, 255, 129279]], np.int32)
    assert_decodes(winnow, tmp_path, gguf.GGMLQuantizationType.I32, integers, integers.astype(np.float32))


def test_codebooks_are_what_their_script_makes(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/make_codebooks.py", tmp_path], check=True)
    committed = {path.name: path.read_text() for path in (ROOT / "src/format/blocks/codebooks").iterdir()}
    assert committed == {path.name: path.read_text() for path in tmp_path.iterdir()}
