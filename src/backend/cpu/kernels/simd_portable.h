/* The vector primitives in plain C, which is their definition. Included by simd.h alone. */
#include "base/half.h"

/* Register tiles: vectors across a panel, and inputs at a time. */
enum { PANEL_VECTORS = 2, CODE_TILE = 4, FLOAT_TILE = 4 };

/* What is added to signed weight codes, for instructions that want them unsigned. */
enum { SIGNED_BIAS = 0 };

#define EACH_LANE(type, count, expression)                      \
    type result = {0};                                          \
    for (int i = 0; i < (count); i++) result[i] = (expression); \
    return result

/* ---- Floats ---- */

/* Fused where the machine can. */
INLINE floats multiply_add(floats a, floats b, floats c) {
    return a * b + c;
}

/* Unspecified for NaN. */
INLINE floats larger(floats a, floats b) {
    return choose(a > b, a, b);
}

INLINE float sum_lanes(floats v) {
    return (v[0] + v[2]) + (v[1] + v[3]);
}

INLINE void sum_lanes_of_four(const floats v[4], float *out) {
    for (int i = 0; i < 4; i++) out[i] = sum_lanes(v[i]);
}

INLINE float half_to_float(uint16_t half) {
    return wn_from_f16(half);
}

INLINE floats load_f16(const uint8_t *from) {
    EACH_LANE(floats, LANES, wn_from_f16(load_u16(from + 2 * i)));
}

INLINE floats load_bf16(const uint8_t *from) {
    EACH_LANE(floats, LANES, wn_from_bf16(load_u16(from + 2 * i)));
}

INLINE ints load_codes(const void *from) {
    EACH_LANE(ints, LANES, (int32_t)((const int8_t *)from)[i]);
}

INLINE bool any_lane(ints mask) {
    return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
}

INLINE void store_f16(uint16_t *to, floats v) {
    for (int i = 0; i < LANES; i++) to[i] = wn_to_f16(v[i]);
}

/* A square of 32-bit words. Strides are in bytes. */
enum { SQUARE = 4 };
INLINE void transpose_square(const uint8_t *from, size_t from_stride, uint8_t *to, size_t to_stride) {
    for (size_t i = 0; i < SQUARE; i++) {
        for (size_t j = 0; j < SQUARE; j++)
            store_u32(to + j * to_stride + 4 * i, load_u32(from + i * from_stride + 4 * j));
    }
}

/* ---- Rounding activations ---- */

/* The largest magnitude of a group, or NaN if it has one. */
INLINE float group_magnitude(const float *values) {
    uint32_t most = 0;
    for (int i = 0; i < WN_GROUP; i++) most = WN_MAX(most, wn_float_bits(values[i]) & 0x7fffffff);
    return wn_bits_float(most);
}

/* codes = round(values * factor), and the sums of their halves. */
INLINE void round_group(const float *values, float factor, int8_t *codes, int sums[2]) {
    sums[0] = sums[1] = 0;
    for (int i = 0; i < WN_GROUP; i++) sums[i / 16] += codes[i] = (int8_t)wn_float_bits(values[i] * factor + 0x1.8p23f);
}

/* ---- Unpacking weights ---- */

INLINE ints8 widen_bytes(uint64_t bytes) {
    EACH_LANE(ints8, 8, (uint8_t)(bytes >> 8 * i));
}

INLINE ints8 widen_words(words8 words) {
    return __builtin_convertvector(words, ints8);
}

INLINE floats8 to_floats8(ints8 v) {
    return __builtin_convertvector(v, floats8);
}

INLINE floats8 gather_halves(const uint8_t *const from[8]) {
    EACH_LANE(floats8, 8, wn_from_f16(load_u16(from[i])));
}

/* The low nibbles of 16 bytes, then the high ones. */
INLINE bytes32 split_nibbles(const uint8_t *from) {
    uint64_t first = load_u64(from), second = load_u64(from + 8);
    return (bytes32)(longs4){first, second, first >> 4, second >> 4} & 15;
}

/* The bit pairs of 8 bytes, the lowest first. */
INLINE bytes32 split_pairs(const uint8_t *from) {
    ints8 spread = widen_bytes(load_u64(from));
    spread |= spread << 12;
    return (bytes32)(spread | spread << 6) & 3;
}

/* 255 for each bit that is set. */
INLINE bytes32 split_bits(uint32_t bits) {
    longs4 spread = ((longs4){bits, bits >> 8, bits >> 16, bits >> 24} & 255) * 0x0101010101010101u;
    return (bytes32)((bytes32)(spread & 0x8040201008040201u) != 0);
}

INLINE bytes32 look_up(const int8_t table[16], bytes32 nibbles) {
    EACH_LANE(bytes32, 32, (uint8_t)table[nibbles[i]]);
}

/* ---- Products of codes ---- */

/* Each lane adds the four products of its bytes. Weights are below 128 unless `is_signed`; inputs are within 127. */
INLINE ints dot_lanes(ints sums, ints weights, ints inputs, bool is_signed) {
    typedef int16_t shorts __attribute__((vector_size(16)));
    typedef uint32_t naturals __attribute__((vector_size(16)));
    (void)is_signed;
    shorts even = ((shorts)((words8)weights << 8) >> 8) * ((shorts)((words8)inputs << 8) >> 8);
    ints pairs = (ints)(even + ((shorts)weights >> 8) * ((shorts)inputs >> 8));
    return sums + ((ints)((naturals)pairs << 16) >> 16) + (pairs >> 16);
}

#include "backend/cpu/kernels/simd_128.h"
