"""The rounding that DeepSeek V4 was trained with, in NumPy. It searches tables of the formats' values, where the
engine works on exponents, so that the two share no method. Rows are float32, along the last axis."""

import numpy as np

ROTATED = 64

# The magnitudes in the order of their codes, so an even index is an even mantissa.
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array([m / 8 * 2.0**-6 for m in range(8)] + [(1 + m / 8) * 2.0**e for e in range(-6, 9) for m in range(8)])
E4M3 = E4M3[E4M3 <= 448]  # the last code is NaN
BF16 = (np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)


def nearest(values, magnitudes):
    """Ties go to the even code."""
    size = np.abs(values).astype(np.float64)
    above = np.searchsorted(magnitudes, size).clip(1, len(magnitudes) - 1)
    middle = (magnitudes[above - 1] + magnitudes[above]) / 2
    up = (size > middle) | ((size == middle) & (above % 2 == 0))
    return np.copysign(magnitudes[above - 1 + up], values)


def in_groups(rows, group, magnitudes, floor):
    groups = rows.reshape(-1, group).astype(np.float64)
    largest = np.maximum(np.abs(groups).max(axis=1, keepdims=True), floor)
    scale = 2 ** np.ceil(np.log2(largest / magnitudes[-1]))
    return (nearest(groups / scale, magnitudes) * scale).astype(np.float32).reshape(rows.shape)


def q8(rows):
    """For the window's rows and the compressed ones."""
    plain, rotated = rows[..., :-ROTATED], rows[..., -ROTATED:]
    return np.concatenate([in_groups(plain, 64, E4M3, 1e-4), nearest(rotated, BF16)], axis=-1).astype(np.float32)


def q4(rows):
    """For the indexer's queries and keys, after hadamard()."""
    return in_groups(rows, 32, E2M1, 6 * 2.0**-126)


def hadamard(rows):
    """Sylvester's recursion, H(a, b) = (Ha + Hb, Ha - Hb), over the root of the length; all in float32."""

    def unscaled(x):
        if x.shape[-1] == 1:
            return x
        halves = unscaled(x.reshape(*x.shape[:-1], 2, -1))
        a, b = halves[..., 0, :], halves[..., 1, :]
        return np.concatenate([a + b, a - b], axis=-1)

    return unscaled(rows) * np.float32(rows.shape[-1] ** -0.5)
