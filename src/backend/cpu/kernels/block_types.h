/* Every quantized type, described once: how a span of its blocks becomes codes, scales and offsets.
 *
 * NAME_codes gives group g of the span. NAME_levels gives the scales and offsets of all its groups at once, for their
 * first or second `half` where those differ; only `groups` of them need exist. */
#ifndef WN_BACKEND_CPU_BLOCK_TYPES_H
#define WN_BACKEND_CPU_BLOCK_TYPES_H

#include "backend/cpu/kernels/simd.h"
#include "format/blocks/codebooks.h"
#include "format/blocks/layouts.h"

/* Name, suffix, the largest code, and whether halves of a group differ: see wn_coding. */
#define BLOCK_CODINGS(X)                      \
    X(Q2_0, q2_0, 3, false)                   \
    X(Q4_0, q4_0, 15, false)                  \
    X(Q4_1, q4_1, 15, false)                  \
    X(Q5_0, q5_0, 31, false)                  \
    X(Q5_1, q5_1, 31, false)                  \
    X(Q8_0, q8_0, WN_SIGNED_CODES, false)     \
    X(IQ4_NL, iq4_nl, WN_SIGNED_CODES, false) \
    X(MXFP4, mxfp4, 24, false)                \
    X(Q2_K, q2_k, 3, true)                    \
    X(Q3_K, q3_k, 7, true)                    \
    X(Q4_K, q4_k, 15, false)                  \
    X(Q5_K, q5_k, 31, false)                  \
    X(Q6_K, q6_k, 63, true)                   \
    X(IQ4_XS, iq4_xs, WN_SIGNED_CODES, false) \
    X(IQ1_S, iq1_s, 2, false)                 \
    X(IQ1_M, iq1_m, 18, true)                 \
    X(IQ2_XXS, iq2_xxs, 86, false)            \
    X(IQ2_XS, iq2_xs, 86, true)               \
    X(IQ2_S, iq2_s, 86, true)                 \
    X(IQ3_XXS, iq3_xxs, 124, false)           \
    X(IQ3_S, iq3_s, 30, false)

typedef struct levels {
    floats8 scales, offsets;
} levels;

#define CODES(suffix) INLINE bytes32 suffix##_codes(const wn_block_##suffix *b, int g)
#define LEVELS(suffix)                                                                            \
    INLINE levels suffix##_levels(const wn_block_##suffix *b, __attribute__((unused)) int groups, \
                                  __attribute__((unused)) int half)

#define PRESENT(g) WN_MIN(g, groups - 1)

static const ints8 group_numbers = {0, 1, 2, 3, 4, 5, 6, 7};

/* value = scale * (code - zero) */
INLINE levels centred(floats8 scales, int zero) {
    return (levels){scales, scales * (float)-zero};
}

INLINE floats8 times(uint16_t d, ints8 factors) {
    return half_to_float(d) * __builtin_convertvector(factors, floats8);
}

/* Bits first+count of each of 32 bytes, moved to bit `to`. */
INLINE bytes32 field(const uint8_t *from, int first, int count, int to) {
    words16 words = (words16)load_bytes(from);
    return (bytes32)(first > to ? words >> (first - to) : words << (to - first)) & (uint8_t)(((1 << count) - 1) << to);
}

/* The eight fields of `width` bits in a word. */
INLINE ints8 fields(uint32_t word, int width) {
    return ((int32_t)word + (ints8){0}) >> group_numbers * width & ((1 << width) - 1);
}

/* Of 16 bytes, the even or the odd ones. */
INLINE ints8 alternate(words8 bytes, int half) {
    return widen_words(bytes) >> 8 * half & 255;
}

INLINE bytes32 biased(bytes32 signed_codes) {
    return signed_codes ^ (uint8_t)SIGNED_BIAS;
}

/* ---- Blocks of 32 and 64 ---- */

/* The f16 at `first` in each block that holds a group. */
INLINE floats8 halves_at(const void *first, size_t block_bytes, int groups_per_block, int groups) {
    words8 halves = {0};
    UNROLL for (int g = 0; g < WN_SPAN_GROUPS; g++) {
        uint16_t half;
        memcpy(&half, (const uint8_t *)first + PRESENT(g) / groups_per_block * block_bytes, sizeof half);
        halves[g] = half;
    }
    return widen_halves(halves);
}

#define BLOCK_SCALES halves_at(b, sizeof *b, 1, groups)
#define BLOCK_MINIMA halves_at((const uint8_t *)b + 2, sizeof *b, 1, groups)

CODES(q2_0) {
    return split_pairs(&b[g / 2].qs[(size_t)g % 2 * 8]);
}
LEVELS(q2_0) {
    return centred(halves_at(b, sizeof *b, 2, groups), 1);
}

CODES(q4_0) {
    return split_nibbles(b[g].qs);
}
LEVELS(q4_0) {
    return centred(BLOCK_SCALES, 8);
}

CODES(q4_1) {
    return split_nibbles(b[g].qs);
}
LEVELS(q4_1) {
    return (levels){BLOCK_SCALES, BLOCK_MINIMA};
}

CODES(q5_0) {
    return split_nibbles(b[g].qs) | (split_bits(b[g].qh) & 16);
}
LEVELS(q5_0) {
    return centred(BLOCK_SCALES, 16);
}

CODES(q5_1) {
    return split_nibbles(b[g].qs) | (split_bits(b[g].qh) & 16);
}
LEVELS(q5_1) {
    return (levels){BLOCK_SCALES, BLOCK_MINIMA};
}

CODES(q8_0) {
    return biased(load_bytes(b[g].qs));
}
LEVELS(q8_0) {
    return centred(BLOCK_SCALES, SIGNED_BIAS);
}

CODES(iq4_nl) {
    return biased(look_up(wn_iq4_values, split_nibbles(b[g].qs)));
}
LEVELS(iq4_nl) {
    return centred(BLOCK_SCALES, SIGNED_BIAS);
}

CODES(mxfp4) {
    return look_up(wn_mxfp4_values, split_nibbles(b[g].qs)) + 12;
}
LEVELS(mxfp4) {
    ints8 bits = {0};
    UNROLL for (int g = 0; g < WN_SPAN_GROUPS; g++) bits[g] = (int32_t)wn_mxfp4_scale_bits(b[PRESENT(g)].e);
    return centred((floats8)bits, 12);
}

/* ---- Blocks of 256 with a scale for each group ---- */

INLINE bytes32 k_pairs(const uint8_t *qs, int g, int to) {
    return field(qs + (size_t)g / 4 * 32, g % 4 * 2, 2, to);
}

INLINE bytes32 k_nibbles(const uint8_t *qs, int g) {
    return field(qs + (size_t)g / 2 * 32, g % 2 * 4, 4, 0);
}

/* wn_q4_k_scale and wn_q4_k_min, four at a time. */
INLINE levels k_levels(uint16_t d, uint16_t dmin, const uint8_t packed[12]) {
    uint32_t a = load_u32(packed), b = load_u32(packed + 4), c = load_u32(packed + 8);
    uint64_t scales = (a & 0x3f3f3f3f) | (uint64_t)((c & 0x0f0f0f0f) | (a >> 2 & 0x30303030)) << 32;
    uint64_t minima = (b & 0x3f3f3f3f) | (uint64_t)((c >> 4 & 0x0f0f0f0f) | (b >> 2 & 0x30303030)) << 32;
    return (levels){times(d, widen_bytes(scales)), times(dmin ^ 0x8000, widen_bytes(minima))};
}

CODES(q2_k) {
    return k_pairs(b->qs, g, 0);
}
LEVELS(q2_k) {
    ints8 both = alternate(load_words(b->scales), half);
    return (levels){times(b->d, both & 15), times(b->dmin ^ 0x8000, both >> 4)};
}

CODES(q3_k) {
    return k_pairs(b->qs, g, 0) | field(b->qh, g, 1, 2);
}
LEVELS(q3_k) {
    typedef uint64_t longs2 __attribute__((vector_size(16)));
    uint64_t low = load_u64(b->scales), high = load_u32(b->scales + 8);
    high |= high >> 2 << 32;
    longs2 scales = ((longs2){low, low >> 4} & 0x0f0f0f0f0f0f0f0f) | ((longs2){high << 4, high} & 0x3030303030303030);
    return centred(times(b->d, alternate((words8)scales, half) - 32), 4);
}

CODES(q4_k) {
    return k_nibbles(b->qs, g);
}
LEVELS(q4_k) {
    return k_levels(b->d, b->dmin, b->scales);
}

CODES(q5_k) {
    return k_nibbles(b->qs, g) | field(b->qh, g, 1, 4);
}
LEVELS(q5_k) {
    return k_levels(b->d, b->dmin, b->scales);
}

CODES(q6_k) {
    return field(&b->qs[g / 4 * 64 + g % 2 * 32], g / 2 % 2 * 4, 4, 0) | k_pairs(b->qh, g, 4);
}
LEVELS(q6_k) {
    return centred(times(b->d, alternate(load_words(b->scales) ^ 0x8080, half) - 128), 32);
}

CODES(iq4_xs) {
    return biased(look_up(wn_iq4_values, split_nibbles(b->qs + (size_t)g * 16)));
}
LEVELS(iq4_xs) {
    return centred(times(b->d, (fields(load_u32(b->scales_low), 4) | fields(b->scales_high, 2) << 4) - 32),
                   SIGNED_BIAS);
}

/* ---- Blocks of 256 on grids ---- */

/* Four entries of 8 values, or eight of 4; `entry` may use i. */
#define GATHER(type, count, entry) \
    type entries = {0};            \
    UNROLL for (int i = 0; i < (count); i++) entries[i] = (entry)

INLINE floats8 odd_scales(uint16_t d, ints8 s, float unit) {
    return times(d, s + s + 1) * unit;
}

INLINE bytes32 with_signs(bytes32 magnitudes, uint32_t signs, uint8_t zero) {
    bytes32 minus = split_bits(signs);
    return (magnitudes ^ minus) + (zero - minus);
}

/* Gives each byte of 7 sign bits the eighth, which makes its parity even. */
INLINE uint32_t with_parity(uint32_t sevens) {
    uint32_t parity = sevens ^ sevens << 4; /* what a shift carries into the next byte never reaches its top bit */
    parity ^= parity << 2;
    return sevens | ((parity ^ parity << 1) & 0x80808080);
}

INLINE uint32_t packed_signs(uint32_t word) {
    word = (word & 0x3fff) | (word << 2 & 0x3fff0000);
    return with_parity((word & 0x007f007f) | (word << 1 & 0x7f007f00));
}

INLINE ints8 byte_nibbles(const uint8_t bytes[8], int half) {
    return widen_bytes(load_u64(bytes)) >> 4 * half & 15;
}

CODES(iq1_s) {
    GATHER(longs4, 4, wn_iq1_grid[b->qs[4 * g + i] | (b->qh[g] >> 3 * i & 7) << 8]);
    return (bytes32)entries + 1;
}
LEVELS(iq1_s) {
    ints8 qh = widen_words(load_words((const uint8_t *)b + offsetof(wn_block_iq1_s, qh)));
    floats8 scales = odd_scales(b->d, qh >> 12 & 7, 1);
    return (levels){scales, scales * (-0.875f - 0.25f * __builtin_convertvector(qh >> 15, floats8))};
}

/* In eighths, since the shift changes every 8 values. */
CODES(iq1_m) {
    uint64_t qh = b->qh[(size_t)2 * g] | (uint64_t)b->qh[2 * g + 1] << 8;
    GATHER(longs4, 4, wn_iq1_grid[b->qs[4 * g + i] | (qh >> 4 * i & 7) << 8]);
    uint32_t minus = (uint32_t)((qh >> 3 & 1) | (qh << 1 & 0x100) | (qh << 5 & 0x10000) | (qh << 9 & 0x1000000)) * 255;
    return (bytes32)((words16)((bytes32)entries + 1) << 3) + (~split_bits(minus) & 2);
}
LEVELS(iq1_m) {
    ints8 words = {0};
    UNROLL for (int g = 0; g < WN_SPAN_GROUPS; g++) words[g] = b->scales[g / 2];
    return centred(odd_scales(wn_iq1_m_d(b), words >> ((group_numbers & 1) * 6 + 3 * half) & 7, 0.125f), 9);
}

CODES(iq2_xxs) {
    GATHER(longs4, 4, wn_iq2_xxs_grid[b->groups[g].qs[i]]);
    return with_signs((bytes32)entries, packed_signs(b->groups[g].signs_scale), 43);
}
LEVELS(iq2_xxs) {
    GATHER(ints8, 8, (int32_t)b->groups[i].signs_scale);
    return centred(odd_scales(b->d, entries >> 28 & 15, 0.125f), 43);
}

CODES(iq2_xs) {
    GATHER(longs4, 4, wn_iq2_xs_grid[b->qs[4 * g + i] & 511]);
    uint32_t sevens = 0;
    UNROLL for (int i = 0; i < 4; i++) sevens |= (uint32_t)b->qs[4 * g + i] >> 9 << 8 * i;
    return with_signs((bytes32)entries, with_parity(sevens), 43);
}
LEVELS(iq2_xs) {
    return centred(odd_scales(b->d, byte_nibbles(b->scales, half), 0.125f), 43);
}

CODES(iq2_s) {
    GATHER(longs4, 4, wn_iq2_s_grid[b->qs[4 * g + i] | (b->qh[g] >> 2 * i & 3) << 8]);
    return with_signs((bytes32)entries, load_u32(b->signs + (size_t)4 * g), 43);
}
LEVELS(iq2_s) {
    return centred(odd_scales(b->d, byte_nibbles(b->scales, half), 0.125f), 43);
}

CODES(iq3_xxs) {
    GATHER(ints8, 8, (int32_t)wn_iq3_xxs_grid[b->qs[8 * g + i]]);
    return with_signs((bytes32)entries, packed_signs(b->signs_scale[g]), 62);
}
LEVELS(iq3_xxs) {
    ints8 words = (ints8)load_bytes((const uint8_t *)b + offsetof(wn_block_iq3_xxs, signs_scale));
    return centred(odd_scales(b->d, words >> 28 & 15, 0.25f), 62);
}

CODES(iq3_s) {
    GATHER(ints8, 8, (int32_t)wn_iq3_s_grid[b->qs[8 * g + i] | (b->qh[g] >> i & 1) << 8]);
    return with_signs((bytes32)entries, load_u32(b->signs + (size_t)4 * g), 15);
}
LEVELS(iq3_s) {
    return centred(odd_scales(b->d, fields(load_u32(b->scales), 4), 1), 15);
}

#endif
