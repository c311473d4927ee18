/* A latent row in a warp's registers: rotating, rounding, storing and loading it. Every lane takes part in each call.
 *
 * Slot s of lane l holds values 64 s + 2 l and the next. So a pair that rotates is in one lane, an FP8 group is a slot,
 * and an FP4 group is half of one. SLOTS is at least dim / 64; slots past the row's end hold zeros. */
#ifndef WN_BACKEND_CUDA_LATENT_ROWS_CUH
#define WN_BACKEND_CUDA_LATENT_ROWS_CUH

#include "backend/cuda/heads.cuh"

enum { WN_SLOT_VALUES = 2 * WN_WARP, WN_LATENT_SLOTS = WN_MAX_LATENT_DIM / WN_SLOT_VALUES };

template <int SLOTS = WN_LATENT_SLOTS> struct wn_latent { float2 pairs[SLOTS]; };

#define WN_EACH_SLOT(s, dim) _Pragma("unroll") for (int s = 0; s < SLOTS; s++) if (WN_SLOT_VALUES * s < (dim))

WN_DEVICE int wn_slot_pair(int slot) {
    return WN_WARP * slot + wn_lane();
}

WN_DEVICE bool wn_slot_rotates(const wn_latent_format &format, int slot) {
    return WN_SLOT_VALUES * slot >= format.dim - format.rotated;
}

template <int SLOTS = WN_LATENT_SLOTS> WN_DEVICE wn_latent<SLOTS> wn_read_latent(const float *values, int dim) {
    wn_latent<SLOTS> row = {};
    WN_EACH_SLOT(s, dim) row.pairs[s] = ((const float2 *)values)[wn_slot_pair(s)];
    return row;
}

template <int SLOTS> WN_DEVICE void wn_write_latent(const wn_latent<SLOTS> &row, int dim, float *values) {
    WN_EACH_SLOT(s, dim) {
        ((float2 *)values)[wn_slot_pair(s)] = row.pairs[s];
    }
}

template <int SLOTS> WN_DEVICE void wn_write_latent(const wn_latent<SLOTS> &row, int dim, __half *values) {
    WN_EACH_SLOT(s, dim) {
        ((uint32_t *)values)[wn_slot_pair(s)] = wn_pack_f16(row.pairs[s].x, row.pairs[s].y);
    }
}

template <int SLOTS> WN_DEVICE float wn_dot_latents(const wn_latent<SLOTS> &a, const wn_latent<SLOTS> &b) {
    float sum = 0;
#pragma unroll
    for (int s = 0; s < SLOTS; s++) sum = fmaf(a.pairs[s].y, b.pairs[s].y, fmaf(a.pairs[s].x, b.pairs[s].x, sum));
    return wn_warp_sum(sum);
}

template <int SLOTS> WN_DEVICE void wn_scale_latent(wn_latent<SLOTS> &row, float factor) {
#pragma unroll
    for (int s = 0; s < SLOTS; s++)
        row.pairs[s] = {__fmul_rn(row.pairs[s].x, factor), __fmul_rn(row.pairs[s].y, factor)};
}

/* N(row; gain) */
template <int SLOTS>
WN_DEVICE void wn_normalize_latent(wn_latent<SLOTS> &row, const wn_latent<SLOTS> &gain, int dim, float epsilon) {
    wn_scale_latent(row, wn_norm_factor(wn_dot_latents(row, row), dim, epsilon));
    WN_EACH_SLOT(s, dim) {
        row.pairs[s] = {__fmul_rn(row.pairs[s].x, gain.pairs[s].x), __fmul_rn(row.pairs[s].y, gain.pairs[s].y)};
    }
}

/* ---- Rotation ---- */

/* The cosine and sine of a pair's angle. */
WN_DEVICE float2 wn_turn(float frequency, int position) {
    float2 turn;
    wn_sin_cos(__fmul_rn((float)position, frequency), &turn.y, &turn.x);
    return turn;
}

WN_DEVICE float2 wn_turned(float2 pair, float2 turn) {
    return {fmaf(pair.x, turn.x, -__fmul_rn(pair.y, turn.y)), fmaf(pair.y, turn.x, __fmul_rn(pair.x, turn.y))};
}

/* The turns of all rows at one position. It reads weights alone, so it may precede wn_await_inputs. */
template <int SLOTS = WN_LATENT_SLOTS>
WN_DEVICE wn_latent<SLOTS> wn_latent_turns(const wn_latent_format &format, const float *frequencies, int position) {
    wn_latent<SLOTS> turns = {};
    WN_EACH_SLOT(s, format.dim) {
        if (wn_slot_rotates(format, s))
            turns.pairs[s] = wn_turn(frequencies[wn_slot_pair(s) - (format.dim - format.rotated) / 2], position);
    }
    return turns;
}

template <int SLOTS>
WN_DEVICE void wn_rotate_latent(const wn_latent_format &format, const wn_latent<SLOTS> &turns, wn_latent<SLOTS> &row) {
    WN_EACH_SLOT(s, format.dim) {
        if (wn_slot_rotates(format, s)) row.pairs[s] = wn_turned(row.pairs[s], turns.pairs[s]);
    }
}

/* ---- The trained rounding, in plain float32 arithmetic: sm_80 has no FP8 conversions ---- */

struct wn_e4m3 {
    enum { BITS = 8, MANTISSA = 3, LEAST_EXPONENT = -6, LANES = WN_FP8_GROUP / 2 };
    static constexpr float largest = 448, floor = 1e-4f;
};

struct wn_e2m1 {
    enum { BITS = 4, MANTISSA = 1, LEAST_EXPONENT = 0, LANES = WN_FP4_GROUP / 2 };
    static constexpr float largest = 6, floor = 6 * 0x1p-126f;
};

enum { WN_SCALE_BIAS = 127, WN_SCALE_NOT_FINITE = 255, WN_FLOAT_MANTISSA = 23 };

/* A lane's two codes, the first in the low bits, and the byte of their group's scale. */
struct wn_coded_pair {
    uint32_t codes, scale;
};

WN_DEVICE float wn_scale_value(uint32_t scale) {
    return scale == WN_SCALE_NOT_FINITE ? NAN : scale ? __uint_as_float(scale << WN_FLOAT_MANTISSA) : 0x1p-127f;
}

/* Adding a number whose last place is the format's step rounds to that step, and leaves the count in the low bits. */
template <typename KIND> WN_DEVICE uint32_t wn_encode(float value) {
    const uint32_t least = WN_SCALE_BIAS + KIND::LEAST_EXPONENT;
    uint32_t exponent = max(__float_as_uint(fabsf(value)) >> WN_FLOAT_MANTISSA, least);
    uint32_t large = (exponent + WN_FLOAT_MANTISSA - KIND::MANTISSA) << WN_FLOAT_MANTISSA;
    uint32_t steps = __float_as_uint(__fadd_rn(fabsf(value), __uint_as_float(large))) - large;
    return (__float_as_uint(value) >> 31 << (KIND::BITS - 1)) + ((exponent - least) << KIND::MANTISSA) + steps;
}

/* The code in the low bits, without its scale. */
template <typename KIND> WN_DEVICE float wn_decode(uint32_t code) {
    const uint32_t sign = 1 << (KIND::BITS - 1), rebias = 2 * WN_SCALE_BIAS - 1 + KIND::LEAST_EXPONENT;
    uint32_t bits = (code & sign) << (32 - KIND::BITS) | (code & (sign - 1)) << (WN_FLOAT_MANTISSA - KIND::MANTISSA);
    return __uint_as_float(bits) * __uint_as_float(rebias << WN_FLOAT_MANTISSA);
}

/* The byte of the scale for a group whose largest magnitude has these bits, and is finite. */
template <typename KIND> WN_DEVICE uint32_t wn_group_scale(uint32_t most) {
    const uint32_t fraction = (1 << WN_FLOAT_MANTISSA) - 1;
    most = max(most, __float_as_uint(KIND::floor));
    return (most + fraction + __float_as_uint(1) - __float_as_uint(KIND::largest)) >> WN_FLOAT_MANTISSA;
}

/* Magnitudes are compared as integers, so that a NaN is the largest. */
template <typename KIND> WN_DEVICE wn_coded_pair wn_encode_pair(float2 pair) {
    const uint32_t magnitude = 0x7fffffff, infinity = 0x7f800000;
    uint32_t most = max(__float_as_uint(pair.x) & magnitude, __float_as_uint(pair.y) & magnitude);
    if constexpr (KIND::LANES == WN_WARP) most = __reduce_max_sync(WN_ALL_LANES, most);
#pragma unroll
    for (int step = KIND::LANES % WN_WARP / 2; step > 0; step /= 2)
        most = max(most, __shfl_xor_sync(WN_ALL_LANES, most, step));
    uint32_t scale = wn_group_scale<KIND>(most);
    float inverse = __uint_as_float((2 * WN_SCALE_BIAS - scale) << WN_FLOAT_MANTISSA);
    uint32_t codes = wn_encode<KIND>(pair.x * inverse) | wn_encode<KIND>(pair.y * inverse) << KIND::BITS;
    return {most < infinity ? codes : 0, most < infinity ? scale : WN_SCALE_NOT_FINITE};
}

template <typename KIND> WN_DEVICE float2 wn_decode_pair(wn_coded_pair pair) {
    float scale = wn_scale_value(pair.scale);
    return {__fmul_rn(wn_decode<KIND>(pair.codes), scale), __fmul_rn(wn_decode<KIND>(pair.codes >> KIND::BITS), scale)};
}

WN_DEVICE uint32_t wn_pack_bf16(float2 pair) {
    return wn_pack_bf16(pair.x, pair.y);
}

/* The transform over sqrt(dim) that precedes FP4, with the nearest pairs first. */
template <int SLOTS> WN_DEVICE void wn_hadamard(wn_latent<SLOTS> &row, int dim) {
    WN_EACH_SLOT(s, dim) {
        float2 pair = {__fadd_rn(row.pairs[s].x, row.pairs[s].y), __fsub_rn(row.pairs[s].x, row.pairs[s].y)};
#pragma unroll
        for (int step = 1; step < WN_WARP; step *= 2) {
            float sign = wn_lane() & step ? -1 : 1;
            pair = {fmaf(sign, pair.x, __shfl_xor_sync(WN_ALL_LANES, pair.x, step)),
                    fmaf(sign, pair.y, __shfl_xor_sync(WN_ALL_LANES, pair.y, step))};
        }
        row.pairs[s] = pair;
    }
#pragma unroll
    for (int step = 1; step < SLOTS; step *= 2) {
        WN_EACH_SLOT(s, dim) {
            if (!(s & step)) continue;
            float2 a = row.pairs[s ^ step], b = row.pairs[s];
            row.pairs[s ^ step] = {a.x + b.x, a.y + b.y};
            row.pairs[s] = {a.x - b.x, a.y - b.y};
        }
    }
    wn_scale_latent(row, dim == 64 ? 0.125f : dim == 256 ? 0.0625f : (float)M_SQRT2 / (dim == 128 ? 16 : 32));
}

/* Applies the format's rounding, if it has one, but not the narrowing of an f16 cache. */
template <int SLOTS> WN_DEVICE void wn_round_latent(const wn_latent_format &format, wn_latent<SLOTS> &row) {
    if (format.rounding == WN_ROUND_FP4) {
        wn_hadamard(row, format.dim);
        WN_EACH_SLOT(s, format.dim) row.pairs[s] = wn_decode_pair<wn_e2m1>(wn_encode_pair<wn_e2m1>(row.pairs[s]));
    } else if (format.rounding == WN_ROUND_FP8) {
        WN_EACH_SLOT(s, format.dim) {
            row.pairs[s] = wn_slot_rotates(format, s) ? wn_widen_bf16(wn_pack_bf16(row.pairs[s]))
                                                      : wn_decode_pair<wn_e4m3>(wn_encode_pair<wn_e4m3>(row.pairs[s]));
        }
    }
}

/* ---- Stored rows ---- */

/* wn_latent_row without its divisions, for rows of these bytes. */
WN_DEVICE uint8_t *wn_paged_latent(const wn_latent_layout &layout, const wn_row &at, unsigned index, unsigned bytes) {
    unsigned shift = __ffs(layout.block) - 1, position = index << shift;
    wn_address page = ((const wn_address *)wn_pointer(at.pages))[position / WN_PAGE_TOKENS];
    return (uint8_t *)wn_pointer(page) + layout.rows + (position % WN_PAGE_TOKENS >> shift) * bytes;
}

/* Returns the byte of the slot's scale, which is 0 if it rotates. */
WN_DEVICE uint32_t wn_pack_fp8_slot(const wn_latent_format &format, int slot, float2 values, uint8_t *stored) {
    if (wn_slot_rotates(format, slot)) {
        ((uint32_t *)(stored - (format.dim - format.rotated)))[wn_slot_pair(slot)] = wn_pack_bf16(values);
        return 0;
    }
    wn_coded_pair pair = wn_encode_pair<wn_e4m3>(values);
    ((uint16_t *)stored)[wn_slot_pair(slot)] = (uint16_t)pair.codes;
    return pair.scale;
}

template <int SLOTS>
WN_DEVICE void wn_pack_fp8(const wn_latent_format &format, const wn_latent<SLOTS> &row, uint8_t *stored) {
    uint32_t scale = 0;
    WN_EACH_SLOT(s, format.dim) {
        uint32_t own = wn_pack_fp8_slot(format, s, row.pairs[s], stored);
        if (wn_lane() == s) scale = own;
    }
    unsigned at = wn_latent_scales(&format) + wn_lane();
    if (at < wn_latent_bytes(&format)) stored[at] = (uint8_t)scale;
}

template <int SLOTS> WN_DEVICE void wn_pack_fp4(const wn_latent_format &format, wn_latent<SLOTS> row, uint8_t *stored) {
    uint32_t scale = 0;
    wn_hadamard(row, format.dim);
    WN_EACH_SLOT(s, format.dim) {
        wn_coded_pair pair = wn_encode_pair<wn_e2m1>(row.pairs[s]);
        stored[wn_slot_pair(s)] = (uint8_t)pair.codes;
        uint32_t of_half = __shfl_sync(WN_ALL_LANES, pair.scale, wn_lane() % 2 * wn_e2m1::LANES);
        if (wn_lane() / 2 == s) scale = of_half;
    }
    unsigned at = wn_latent_scales(&format) + wn_lane();
    if (at < wn_latent_bytes(&format)) stored[at] = (uint8_t)scale;
}

/* Rounds a row and stores it. */
template <int SLOTS>
WN_DEVICE void wn_store_latent(const wn_latent_format &format, wn_latent<SLOTS> row, void *stored) {
    if (format.storage == WN_LATENT_PACKED) {
        if (format.rounding == WN_ROUND_FP8) return wn_pack_fp8(format, row, (uint8_t *)stored);
        return wn_pack_fp4(format, row, (uint8_t *)stored);
    }
    wn_round_latent(format, row);
    if (format.storage == WN_LATENT_F32) return wn_write_latent(row, format.dim, (float *)stored);
    wn_write_latent(row, format.dim, (__half *)stored);
}

template <int SLOTS = WN_LATENT_SLOTS>
WN_DEVICE wn_latent<SLOTS> wn_load_latent(const wn_latent_format &format, const void *stored) {
    if (format.storage == WN_LATENT_F32) return wn_read_latent<SLOTS>((const float *)stored, format.dim);
    const uint8_t *bytes = (const uint8_t *)stored, *scales = bytes + wn_latent_scales(&format);
    wn_latent<SLOTS> row = {};
    if (format.storage == WN_LATENT_F16) {
        WN_EACH_SLOT(s, format.dim) row.pairs[s] = wn_unpack_f16(((const uint32_t *)stored)[wn_slot_pair(s)]);
    } else if (format.rounding == WN_ROUND_FP4) {
        WN_EACH_SLOT(s, format.dim) {
            row.pairs[s] = wn_decode_pair<wn_e2m1>({bytes[wn_slot_pair(s)], scales[wn_slot_pair(s) / wn_e2m1::LANES]});
        }
    } else {
        const uint32_t *rotated = (const uint32_t *)(bytes - (format.dim - format.rotated));
        WN_EACH_SLOT(s, format.dim) {
            row.pairs[s] = wn_slot_rotates(format, s)
                               ? wn_widen_bf16(rotated[wn_slot_pair(s)])
                               : wn_decode_pair<wn_e4m3>({((const uint16_t *)bytes)[wn_slot_pair(s)], scales[s]});
        }
    }
    return row;
}

#endif
