"""What DeepSeek's caches give back for a row, against NumPy (tests/data/trained_rounding.py), bit for bit."""

import subprocess

import numpy as np
import pytest
from trained_rounding import BF16, E2M1, E4M3, ROTATED, hadamard, q4, q8

LATENT, INDEX_KEY = 512, 128
EXPECTED = {"fp8": q8, "fp4": lambda rows: q4(hadamard(rows))}


@pytest.fixture(scope="module")
def cached(winnow):
    def run(rounding, storage, rows):
        command = [winnow.program.with_name("round_rows"), rounding, storage, str(rows.shape[1]), str(ROTATED)]
        output = subprocess.run(command, input=rows.tobytes(), capture_output=True, check=True).stdout
        return np.frombuffer(output, np.float32).reshape(rows.shape)

    return run


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def with_neighbours(values):
    """Each value and the floats on either side of it, with both signs."""
    values = np.float32(values)
    near = np.concatenate([np.nextafter(values, np.float32(0)), values, np.nextafter(values, np.float32(np.inf))])
    return np.concatenate([near, -near])


def values_and_ties(magnitudes):
    return with_neighbours(np.concatenate([magnitudes, (magnitudes[:-1] + magnitudes[1:]) / 2]))


def normal(dim, exponents):
    """A row for each exponent, with values of many sizes in it."""
    random = np.random.default_rng(dim)
    sizes = np.array(exponents)[:, None] + random.normal(0, 2, (len(exponents), dim))
    return np.float32(random.standard_normal(sizes.shape) * 2.0**sizes)


# ---- Rows for Q8 ----


def fp8_ties():
    """Every value and tie, the subnormal ones included, in groups whose scale a 448 pins."""
    values = values_and_ties(E4M3).clip(-448, 448)
    rows = np.resize(values, (len(values), LATENT))
    rows[:, ::64] = 448
    return np.concatenate([rows[:8] * np.float32(2.0**exponent) for exponent in [-22, -7, 0, 40]])


def fp8_scale_edges():
    """Groups whose largest value is at, or one bit from, a step of the scale or its floor."""
    largest = with_neighbours([*448 * 2.0 ** np.arange(-30, 100), *2.0 ** np.arange(-30, 30), 1e-4])
    rows = np.float32(np.random.default_rng(1).uniform(-1, 1, (len(largest), LATENT))) * largest[:, None]
    rows[:, 5::64] = largest[:, None]
    return rows


def bf16_ties():
    values = values_and_ties(BF16[: 2**10]), values_and_ties(BF16[0x3F00:0x4100])  # subnormals, and those around 1
    rotated = np.resize(np.concatenate(values), (300, ROTATED))
    return np.concatenate([normal(LATENT - ROTATED, [0] * len(rotated)), rotated], axis=1)


def zero_groups():
    rows = normal(LATENT, [0] * 8)
    for group, row in enumerate(rows.reshape(8, 8, 64)):
        row[group], row[group - 1] = 0.0, -0.0
    return rows


# ---- Rows for H and Q4 ----


def hadamard_sources(targets):
    """Rows of 64 whose transform is exactly `targets`, since H is its own inverse and 1/8 is exact."""
    rows = hadamard(targets)
    assert np.array_equal(hadamard(rows), targets)
    return rows


def fp4_ties():
    """Every value and tie, and a step of 2^-12 from each, in groups whose scale a 6 pins; and zero groups."""
    points = np.concatenate([E2M1, (E2M1[:-1] + E2M1[1:]) / 2])
    values = np.float32([sign * (points + step) for sign in [1, -1] for step in [-(2**-12), 0, 2**-12]]).clip(-6, 6)
    targets = np.resize(values, (12, 64))
    targets[:, ::32] = 6
    targets[-1, :32] = 0
    return hadamard_sources(np.concatenate([targets * np.float32(2.0**exponent) for exponent in [-126, -3, 0, 60]]))


def fp4_scale_edges():
    """One value becomes 128 equal ones. Some of these land exactly on a step of the scale, and on each tie."""
    steps = np.float32(np.outer([6, 5, 3.5, 4], 2.0 ** np.arange(-130, 100, 7)).ravel())
    sources = with_neighbours(with_neighbours(steps * np.float32(INDEX_KEY**0.5)))
    rows = np.zeros((len(sources), INDEX_KEY), np.float32)
    rows[np.arange(len(rows)), np.arange(len(rows)) % INDEX_KEY] = sources
    assert np.isin(steps, hadamard(rows)).mean() > 0.7
    return rows


def fp4_cancellation():
    """Sums that cancel in three groups of four, and leave only what float32 rounded: H's own last bits."""
    first = normal(32, [0] * 256)
    return np.tile(first, 4) * np.float32(np.random.default_rng(2).normal(1, 2e-7, (256, INDEX_KEY)))


CASES = {
    "fp8, random": lambda: normal(LATENT, range(-160, 100)),
    "fp8, ties": fp8_ties,
    "fp8, edges of the scale": fp8_scale_edges,
    "fp8, ties of the rotated part": bf16_ties,
    "fp8, zero groups": zero_groups,
    "fp4, random": lambda: normal(INDEX_KEY, [*range(-160, 100)] * 8),
    "fp4, ties": fp4_ties,
    "fp4, edges of the scale": fp4_scale_edges,
    "fp4, cancellation": fp4_cancellation,
    "fp4, zeros": lambda: np.float32([[0.0] * INDEX_KEY, [-0.0] * INDEX_KEY, [1] * INDEX_KEY]),
}


@pytest.mark.parametrize("storage", ["packed", "f32"])
@pytest.mark.parametrize("case", CASES)
def test_rows_are_rounded_as_in_training(cached, case, storage):
    rounding, rows = case[:3], CASES[case]()
    assert_same_bits(cached(rounding, storage, rows), EXPECTED[rounding](rows))


@pytest.mark.parametrize(("rounding", "dim"), [("fp8", LATENT), ("fp4", INDEX_KEY)])
def test_an_f16_cache_loses_only_what_f16_cannot_hold(cached, rounding, dim):
    rows = np.float32(np.random.default_rng(3).standard_normal((256, dim)))
    packed, unpacked = cached(rounding, "packed", rows), cached(rounding, "f16", rows)
    assert_same_bits(unpacked, np.float32(np.float16(packed)))
    assert np.abs(packed[packed != unpacked]).max(initial=0) < 2**-17


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize(("rounding", "dim"), [("fp8", LATENT), ("fp4", INDEX_KEY)])
def test_rounding_hides_no_overflow(cached, rounding, dim, bad):
    rows = np.ones((1, dim), np.float32)
    rows[0, 3] = bad
    assert not np.isfinite(cached(rounding, "packed", rows)[0, 3])


def test_numpys_transform_is_walsh_hadamard():
    signs = [[(-1) ** (i & j).bit_count() for j in range(INDEX_KEY)] for i in range(INDEX_KEY)]
    np.testing.assert_allclose(hadamard(np.eye(INDEX_KEY, dtype=np.float32)) * INDEX_KEY**0.5, signs, rtol=1e-7)
