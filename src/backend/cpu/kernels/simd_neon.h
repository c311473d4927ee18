/* The primitives of simd_portable.h on 64-bit Arm, with or without the dot product. Included by simd.h alone. */
#include <arm_neon.h>

enum { PANEL_VECTORS = 4, CODE_TILE = 4, FLOAT_TILE = 5, SIGNED_BIAS = 0 };

typedef union vector_pair {
    uint8x16_t halves[2];
    bytes32 whole;
} vector_pair;

INLINE bytes32 join(uint8x16_t first, uint8x16_t second) {
    return (vector_pair){{first, second}}.whole;
}

/* ---- Floats ---- */

INLINE floats multiply_add(floats a, floats b, floats c) {
    return vfmaq_f32(c, a, b);
}

INLINE floats larger(floats a, floats b) {
    return vmaxq_f32(a, b);
}

INLINE float sum_lanes(floats v) {
    return vaddvq_f32(v);
}

INLINE void sum_lanes_of_four(const floats v[4], float *out) {
    store(out, vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])));
}

INLINE float half_to_float(uint16_t half) {
    __fp16 value;
    memcpy(&value, &half, sizeof value);
    return value;
}

INLINE floats load_f16(const uint8_t *from) {
    return vcvt_f32_f16((float16x4_t)vld1_u8(from));
}

INLINE floats load_bf16(const uint8_t *from) {
    return (floats)vshll_n_u16((uint16x4_t)vld1_u8(from), 16);
}

INLINE ints load_codes(const void *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load_u32(from)))));
}

INLINE bool any_lane(ints mask) {
    return vminvq_s32(mask) != 0;
}

INLINE void store_f16(uint16_t *to, floats v) {
    vst1_u16(to, (uint16x4_t)vcvt_f16_f32(v));
}

enum { SQUARE = 4 };
INLINE void transpose_square(const uint8_t *from, size_t from_stride, uint8_t *to, size_t to_stride) {
    int32x4x2_t even = vzipq_s32(load_ints(from), load_ints(from + 2 * from_stride));
    int32x4x2_t odd = vzipq_s32(load_ints(from + from_stride), load_ints(from + 3 * from_stride));
    UNROLL for (size_t i = 0; i < 2; i++) {
        store_ints(to + 2 * i * to_stride, vzip1q_s32(even.val[i], odd.val[i]));
        store_ints(to + (2 * i + 1) * to_stride, vzip2q_s32(even.val[i], odd.val[i]));
    }
}

/* ---- Rounding activations ---- */

INLINE float group_magnitude(const float *values) {
    floats most = {0};
    UNROLL for (int i = 0; i < WN_GROUP; i += LANES) most = vmaxq_f32(most, vabsq_f32(load(values + i)));
    return vmaxvq_f32(most);
}

INLINE int16x8_t round_eight(const float *values, float factor) {
    return vuzp1q_s16((int16x8_t)vcvtnq_s32_f32(load(values) * factor),
                      (int16x8_t)vcvtnq_s32_f32(load(values + 4) * factor));
}

INLINE void round_group(const float *values, float factor, int8_t *codes, int sums[2]) {
    UNROLL for (int i = 0; i < WN_GROUP; i += 16) {
        int8x16_t half =
            vuzp1q_s8((int8x16_t)round_eight(values + i, factor), (int8x16_t)round_eight(values + i + 8, factor));
        vst1q_s8(codes + i, half);
        sums[i / 16] = vaddlvq_s8(half);
    }
}

/* ---- Unpacking weights ---- */

INLINE ints8 widen_words(words8 words) {
    return (ints8)join((uint8x16_t)vmovl_u16(vget_low_u16(words)), (uint8x16_t)vmovl_high_u16(words));
}

INLINE ints8 widen_bytes(uint64_t bytes) {
    return widen_words(vmovl_u8(vcreate_u8(bytes)));
}

INLINE floats8 to_floats8(ints8 v) {
    vector_pair pair = {.whole = (bytes32)v};
    return (floats8)join((uint8x16_t)vcvtq_f32_s32((ints)pair.halves[0]),
                         (uint8x16_t)vcvtq_f32_s32((ints)pair.halves[1]));
}

INLINE floats8 gather_halves(const uint8_t *const from[8]) {
    words8 halves = {0};
    UNROLL for (int i = 0; i < 8; i++) halves[i] = load_u16(from[i]);
    return (floats8)join((uint8x16_t)vcvt_f32_f16(vget_low_f16((float16x8_t)halves)),
                         (uint8x16_t)vcvt_high_f32_f16((float16x8_t)halves));
}

INLINE bytes32 split_nibbles(const uint8_t *from) {
    uint8x16_t packed = vld1q_u8(from);
    return join(packed & 15, packed >> 4);
}

INLINE bytes32 split_pairs(const uint8_t *from) {
    uint8x16_t packed = (uint8x16_t)vdupq_n_u64(load_u64(from));
    uint8x16_t sources = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
    int8x16_t shifts = {0, -2, -4, -6, 0, -2, -4, -6, 0, -2, -4, -6, 0, -2, -4, -6};
    return join(vshlq_u8(vqtbl1q_u8(packed, sources), shifts) & 3,
                vshlq_u8(vqtbl1q_u8(packed, sources + 4), shifts) & 3);
}

INLINE bytes32 split_bits(uint32_t bits) {
    uint8x16_t packed = (uint8x16_t)vdupq_n_u32(bits), masks = (uint8x16_t)vdupq_n_u64(0x8040201008040201u);
    uint8x16_t sources = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
    return join(vtstq_u8(vqtbl1q_u8(packed, sources), masks), vtstq_u8(vqtbl1q_u8(packed, sources + 2), masks));
}

INLINE bytes32 look_up(const int8_t table[16], bytes32 nibbles) {
    vector_pair indices = {.whole = nibbles};
    uint8x16_t entries = (uint8x16_t)vld1q_s8(table);
    return join(vqtbl1q_u8(entries, indices.halves[0]), vqtbl1q_u8(entries, indices.halves[1]));
}

/* ---- Products of codes ---- */

INLINE ints dot_lanes(ints sums, ints weights, ints inputs, bool is_signed) {
    (void)is_signed;
    int8x16_t w = (int8x16_t)weights, x = (int8x16_t)inputs;
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sums, w, x);
#else
    return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)));
#endif
}

#include "backend/cpu/kernels/simd_128.h"
