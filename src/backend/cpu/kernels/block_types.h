/* Every quantized type, described once: how a span of its blocks becomes codes, scales and offsets.
 *
 * NAME_codes gives group g of the span. NAME_levels gives the scales and offsets of all its groups at once, for their
 * first or second `half` where those differ; only `groups` of them need exist. NAME_notes does, for all
 * groups at once, the bit work that NAME_codes would do slowly for each. */
#ifndef WN_BACKEND_CPU_BLOCK_TYPES_H
#define WN_BACKEND_CPU_BLOCK_TYPES_H

#include "backend/cpu/kernels/simd.h"
#include "format/blocks/codebooks.h"
#include "format/blocks/layouts.h"

/* Name, suffix, wn_coding, and the function that takes notes. */
#define BLOCK_CODINGS(X)                            \
    X(Q2_0, q2_0, 3, false, NULL)                   \
    X(Q4_0, q4_0, 15, false, NULL)                  \
    X(Q4_1, q4_1, 15, false, NULL)                  \
    X(Q5_0, q5_0, 31, false, NULL)                  \
    X(Q5_1, q5_1, 31, false, NULL)                  \
    X(Q8_0, q8_0, WN_SIGNED_CODES, false, NULL)     \
    X(IQ4_NL, iq4_nl, WN_SIGNED_CODES, false, NULL) \
    X(MXFP4, mxfp4, 24, false, NULL)                \
    X(Q2_K, q2_k, 3, true, NULL)                    \
    X(Q3_K, q3_k, 7, true, NULL)                    \
    X(Q4_K, q4_k, 15, false, NULL)                  \
    X(Q5_K, q5_k, 31, false, NULL)                  \
    X(Q6_K, q6_k, 63, true, NULL)                   \
    X(IQ4_XS, iq4_xs, WN_SIGNED_CODES, false, NULL) \
    X(IQ1_S, iq1_s, 2, false, iq1_s_notes)          \
    X(IQ1_M, iq1_m, 18, true, iq1_m_notes)          \
    X(IQ2_XXS, iq2_xxs, 86, false, iq2_xxs_notes)   \
    X(IQ2_XS, iq2_xs, 86, true, NULL)               \
    X(IQ2_S, iq2_s, 86, true, iq2_s_notes)          \
    X(IQ3_XXS, iq3_xxs, 124, false, iq3_xxs_notes)  \
    X(IQ3_S, iq3_s, 30, false, iq3_s_notes)

typedef struct levels {
    floats8 scales, offsets;
} levels;

typedef struct span_notes {
    ints8 indices[8], signs; /* mostly a lane for each group */
} span_notes;

#define UNUSED __attribute__((unused))
#define BLOCK(suffix) const wn_block_##suffix *b
#define CODES(suffix) INLINE bytes32 suffix##_codes(UNUSED BLOCK(suffix), int g, UNUSED const span_notes *notes)
#define LEVELS(suffix) INLINE levels suffix##_levels(BLOCK(suffix), UNUSED int groups, UNUSED int half)
#define NOTES(suffix) INLINE void suffix##_notes(const void *span, span_notes *notes)

#define PRESENT(g) WN_MIN(g, groups - 1)

static const ints8 group_numbers = {0, 1, 2, 3, 4, 5, 6, 7};

/* value = scale * (code - zero) */
INLINE levels centred(floats8 scales, int zero) {
    return (levels){scales, scales * (float)-zero};
}

INLINE floats8 times(uint16_t d, ints8 factors) {
    return half_to_float(d) * to_floats8(factors);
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
    const uint8_t *places[WN_SPAN_GROUPS];
    UNROLL for (int g = 0; g < WN_SPAN_GROUPS; g++) places[g] =
        (const uint8_t *)first + PRESENT(g) / groups_per_block * block_bytes;
    return gather_halves(places);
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

#define FIELD_AT(suffix, name) ((const uint8_t *)span + offsetof(wn_block_##suffix, name))
#define NOTED(i, lane) (uint32_t) notes->indices[i][lane]

/* Each lane's four indices: a byte of `low`, below `bits` bits that lie `stride` apart in `high`. */
INLINE void note_indices(const uint8_t *low, ints8 high, int bits, int stride, ints8 indices[4]) {
    UNROLL for (int i = 0; i < 4; i++) indices[i] =
        ((ints8)load_bytes(low) >> 8 * i & 255) | (high >> stride * i & ((1 << bits) - 1)) << 8;
}

INLINE floats8 odd_scales(uint16_t d, ints8 s, float unit) {
    return times(d, s + s + 1) * unit;
}

INLINE bytes32 with_signs(bytes32 magnitudes, uint32_t signs, uint8_t zero) {
    bytes32 minus = split_bits(signs);
    return (magnitudes ^ minus) + (zero - minus);
}

/* Spreads each lane's four runs of 7 sign bits into bytes, whose eighth bits make their parities even. */
INLINE ints8 packed_signs(ints8 words) {
    typedef uint32_t naturals8 __attribute__((vector_size(32)));
    naturals8 pairs = ((naturals8)words & 0x3fff) | ((naturals8)words << 2 & 0x3fff0000);
    naturals8 sevens = (pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00), parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    return (ints8)(sevens | ((parity ^ parity << 1) & 0x80808080));
}

INLINE ints8 byte_nibbles(const uint8_t bytes[8], int half) {
    return widen_bytes(load_u64(bytes)) >> 4 * half & 15;
}

NOTES(iq1_s) {
    note_indices(FIELD_AT(iq1_s, qs), widen_words(load_words(FIELD_AT(iq1_s, qh))), 3, 3, notes->indices);
}
CODES(iq1_s) {
    GATHER(longs4, 4, wn_iq1_grid[NOTED(i, g)]);
    return (bytes32)entries + 1;
}
LEVELS(iq1_s) {
    ints8 qh = widen_words(load_words((const uint8_t *)b + offsetof(wn_block_iq1_s, qh)));
    floats8 scales = odd_scales(b->d, qh >> 12 & 7, 1);
    return (levels){scales, scales * (-0.875f - 0.25f * to_floats8(qh >> 15))};
}

/* In eighths, since the shift changes every 8 values. */
NOTES(iq1_m) {
    ints8 qh = widen_words(load_words(FIELD_AT(iq1_m, qh)));
    note_indices(FIELD_AT(iq1_m, qs), qh, 3, 4, notes->indices);
    notes->signs = (ints8)((bytes32)((qh & 0x8) | (qh & 0x80) << 4 | (qh & 0x800) << 8 | (qh & 0x8000) << 12) == 0);
}
CODES(iq1_m) {
    GATHER(longs4, 4, wn_iq1_grid[NOTED(i, g)]);
    return (bytes32)((words16)((bytes32)entries + 1) << 3) + (split_bits(notes->signs[g]) & 2);
}
LEVELS(iq1_m) {
    ints8 words = {0};
    UNROLL for (int g = 0; g < WN_SPAN_GROUPS; g++) words[g] = b->scales[g / 2];
    return centred(odd_scales(wn_iq1_m_d(b), words >> ((group_numbers & 1) * 6 + 3 * half) & 7, 0.125f), 9);
}

INLINE ints8 iq2_xxs_words(BLOCK(iq2_xxs)) {
    GATHER(ints8, 8, (int32_t)b->groups[i].signs_scale);
    return entries;
}
NOTES(iq2_xxs) {
    notes->signs = packed_signs(iq2_xxs_words(span));
}
CODES(iq2_xxs) {
    GATHER(longs4, 4, wn_iq2_xxs_grid[b->groups[g].qs[i]]);
    return with_signs((bytes32)entries, notes->signs[g], 43);
}
LEVELS(iq2_xxs) {
    return centred(odd_scales(b->d, iq2_xxs_words(b) >> 28 & 15, 0.125f), 43);
}

CODES(iq2_xs) {
    GATHER(longs4, 4, wn_iq2_xs_grid[b->qs[4 * g + i] & 511]);
    uint32_t signs = 0;
    UNROLL for (int i = 0; i < 4; i++) signs |= (uint32_t)wn_iq_signs[b->qs[4 * g + i] >> 9] << 8 * i;
    return with_signs((bytes32)entries, signs, 43);
}
LEVELS(iq2_xs) {
    return centred(odd_scales(b->d, byte_nibbles(b->scales, half), 0.125f), 43);
}

NOTES(iq2_s) {
    note_indices(FIELD_AT(iq2_s, qs), widen_bytes(load_u64(FIELD_AT(iq2_s, qh))), 2, 2, notes->indices);
}
CODES(iq2_s) {
    GATHER(longs4, 4, wn_iq2_s_grid[NOTED(i, g)]);
    return with_signs((bytes32)entries, load_u32(b->signs + (size_t)4 * g), 43);
}
LEVELS(iq2_s) {
    return centred(odd_scales(b->d, byte_nibbles(b->scales, half), 0.125f), 43);
}

NOTES(iq3_xxs) {
    notes->signs = packed_signs((ints8)load_bytes(FIELD_AT(iq3_xxs, signs_scale)));
}
CODES(iq3_xxs) {
    GATHER(ints8, 8, (int32_t)wn_iq3_xxs_grid[b->qs[8 * g + i]]);
    return with_signs((bytes32)entries, notes->signs[g], 62);
}
LEVELS(iq3_xxs) {
    ints8 words = (ints8)load_bytes((const uint8_t *)b + offsetof(wn_block_iq3_xxs, signs_scale));
    return centred(odd_scales(b->d, words >> 28 & 15, 0.25f), 62);
}

/* A lane for each half of a group. */
NOTES(iq3_s) {
    UNROLL for (size_t part = 0; part < 2; part++)
        note_indices(FIELD_AT(iq3_s, qs) + 32 * part, fields(load_u32(FIELD_AT(iq3_s, qh) + 4 * part), 4), 1, 1,
                     notes->indices + 4 * part);
}
CODES(iq3_s) {
    GATHER(ints8, 8, (int32_t)wn_iq3_s_grid[NOTED(g / 4 * 4 + i % 4, g % 4 * 2 + i / 4)]);
    return with_signs((bytes32)entries, load_u32(b->signs + (size_t)4 * g), 15);
}
LEVELS(iq3_s) {
    return centred(odd_scales(b->d, fields(load_u32(b->scales), 4), 1), 15);
}

#endif
