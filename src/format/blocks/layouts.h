/* The block of each quantized type, as files hold it: little-endian, at any address. `d` and `dmin` are f16 bits.
 * j numbers the values of a block, g its groups of 32 (or of 16, where it says so), and "bits a+n" are the n bits from
 * bit a up. unpack.c is the definition. */
#ifndef WN_FORMAT_BLOCKS_LAYOUTS_H
#define WN_FORMAT_BLOCKS_LAYOUTS_H

#include <assert.h>

#include "format/types.h"

#define WN_PACKED __attribute__((packed))

/* Value = d * (q - 1); q is bits 2(j%4)+2 of qs[j/4]. */
typedef struct WN_PACKED wn_block_q2_0 {
    uint16_t d;
    uint8_t qs[16];
} wn_block_q2_0;

/* Value = d * (q - 8). Low nibbles hold values 0-15 and high ones 16-31, here and in the other 32-value blocks. */
typedef struct WN_PACKED wn_block_q4_0 {
    uint16_t d;
    uint8_t qs[16];
} wn_block_q4_0;

/* Value = d * q + m, with m in f16. */
typedef struct WN_PACKED wn_block_q4_1 {
    uint16_t d, m;
    uint8_t qs[16];
} wn_block_q4_1;

/* Value = d * (q - 16); bit j of qh is the fifth bit of q. */
typedef struct WN_PACKED wn_block_q5_0 {
    uint16_t d;
    uint32_t qh;
    uint8_t qs[16];
} wn_block_q5_0;

/* Value = d * q + m, with q as in Q5_0. */
typedef struct WN_PACKED wn_block_q5_1 {
    uint16_t d, m;
    uint32_t qh;
    uint8_t qs[16];
} wn_block_q5_1;

/* Value = d * qs[j]. */
typedef struct WN_PACKED wn_block_q8_0 {
    uint16_t d;
    int8_t qs[32];
} wn_block_q8_0;

/* Value = d * wn_iq4_values[q]. */
typedef struct WN_PACKED wn_block_iq4_nl {
    uint16_t d;
    uint8_t qs[16];
} wn_block_iq4_nl;

/* Value = 2^(e - 128) * wn_mxfp4_values[q]; that table holds twice the E2M1 numbers. */
typedef struct WN_PACKED wn_block_mxfp4 {
    uint8_t e;
    uint8_t qs[16];
} wn_block_mxfp4;

/* Groups of 16. Value = d * (scales[g] & 15) * q - dmin * (scales[g] >> 4); q is bits 2(j/32%4)+2 of
 * qs[32(j/128) + j%32]. */
typedef struct WN_PACKED wn_block_q2_k {
    uint8_t scales[16];
    uint8_t qs[64];
    uint16_t d, dmin;
} wn_block_q2_k;

/* Groups of 16. Value = d * wn_q3_k_scale * (q - 4); q has two bits as in Q2_K, below bit j/32 of qh[j%32]. */
typedef struct WN_PACKED wn_block_q3_k {
    uint8_t qh[32];
    uint8_t qs[64];
    uint8_t scales[12];
    uint16_t d;
} wn_block_q3_k;

/* Value = d * wn_q4_k_scale * q - dmin * wn_q4_k_min; q is nibble g%2 of qs[32(g/2) + j%32]. */
typedef struct WN_PACKED wn_block_q4_k {
    uint16_t d, dmin;
    uint8_t scales[12];
    uint8_t qs[128];
} wn_block_q4_k;

/* As Q4_K, and bit g of qh[j%32] is the fifth bit of q. */
typedef struct WN_PACKED wn_block_q5_k {
    uint16_t d, dmin;
    uint8_t scales[12];
    uint8_t qh[32];
    uint8_t qs[128];
} wn_block_q5_k;

/* Groups of 16. Value = d * scales[g] * (q - 32); q is nibble j/64%2 of qs[64(j/128) + j%64], below bits 2(j/32%4)+2
 * of qh[32(j/128) + j%32]. */
typedef struct WN_PACKED wn_block_q6_k {
    uint8_t qs[128];
    uint8_t qh[64];
    int8_t scales[16];
    uint16_t d;
} wn_block_q6_k;

/* The types below code runs of 8 values (4 in IQ3) as entries of a grid. k numbers the runs of 8 in a block. */

/* Value = d * (2s + 1) * (wn_iq1_grid[i] +- 1/8). i is qs[k] below bits 3(k%4)+3 of qh[g]; s is bits 12+3 of qh[g],
 * and bit 15 means minus. */
typedef struct WN_PACKED wn_block_iq1_s {
    uint16_t d;
    uint8_t qs[32];
    uint16_t qh[8];
} wn_block_iq1_s;

/* As IQ1_S, in groups of 16. Nibble k%2 of qh[k/2] has the top three bits of i, then the minus; s is bits 3(g%4)+3 of
 * scales[g/4]; the top nibbles of scales make d, lowest first. */
typedef struct WN_PACKED wn_block_iq1_m {
    uint8_t qs[32];
    uint8_t qh[16];
    uint16_t scales[4];
} wn_block_iq1_m;

/* Value = +-d * (2s + 1) / 8 * wn_iq2_xxs_grid[qs[k%4]]. Bits 7(k%4)+7 of signs_scale index wn_iq_signs, whose set
 * bits mean minus, and s is bits 28+4. */
typedef struct WN_PACKED wn_block_iq2_xxs {
    uint16_t d;
    struct WN_PACKED {
        uint8_t qs[4];
        uint32_t signs_scale;
    } groups[8];
} wn_block_iq2_xxs;

/* Groups of 16. Value = +-d * (2s + 1) / 8 * wn_iq2_xs_grid[qs[k] & 511]; qs[k] >> 9 indexes wn_iq_signs, and s is
 * nibble g%2 of scales[g/2]. */
typedef struct WN_PACKED wn_block_iq2_xs {
    uint16_t d;
    uint16_t qs[32];
    uint8_t scales[8];
} wn_block_iq2_xs;

/* As IQ2_XS, with plain sign bits; wn_iq2_s_grid is indexed by qs[k] below bits 2(k%4)+2 of qh[k/4]. */
typedef struct WN_PACKED wn_block_iq2_s {
    uint16_t d;
    uint8_t qs[32];
    uint8_t signs[32];
    uint8_t qh[8];
    uint8_t scales[8];
} wn_block_iq2_s;

/* Value = +-d * (2s + 1) / 4 * wn_iq3_xxs_grid[qs[j/4]], with signs_scale[g] as in IQ2_XXS. */
typedef struct WN_PACKED wn_block_iq3_xxs {
    uint16_t d;
    uint8_t qs[64];
    uint32_t signs_scale[8];
} wn_block_iq3_xxs;

/* Value = +-d * (2s + 1) * wn_iq3_s_grid[i]. i is qs[j/4] below bit j/4%8 of qh[g]; sign bits are plain; s is nibble
 * g%2 of scales[g/2]. */
typedef struct WN_PACKED wn_block_iq3_s {
    uint16_t d;
    uint8_t qs[64];
    uint8_t qh[8];
    uint8_t signs[32];
    uint8_t scales[4];
} wn_block_iq3_s;

/* Value = d * (s - 32) * wn_iq4_values[q], with 16 bytes of qs a group as in IQ4_NL. s is nibble g%2 of
 * scales_low[g/2], below bits 2g+2 of scales_high. */
typedef struct WN_PACKED wn_block_iq4_xs {
    uint16_t d;
    uint16_t scales_high;
    uint8_t scales_low[4];
    uint8_t qs[128];
} wn_block_iq4_xs;

/* Every quantized type, and the suffix of its block's name. */
#define WN_BLOCK_TYPES(X) \
    X(Q2_0, q2_0)         \
    X(Q4_0, q4_0)         \
    X(Q4_1, q4_1)         \
    X(Q5_0, q5_0)         \
    X(Q5_1, q5_1)         \
    X(Q8_0, q8_0)         \
    X(IQ4_NL, iq4_nl)     \
    X(MXFP4, mxfp4)       \
    X(Q2_K, q2_k)         \
    X(Q3_K, q3_k)         \
    X(Q4_K, q4_k)         \
    X(Q5_K, q5_k)         \
    X(Q6_K, q6_k)         \
    X(IQ1_S, iq1_s)       \
    X(IQ1_M, iq1_m)       \
    X(IQ2_XXS, iq2_xxs)   \
    X(IQ2_XS, iq2_xs)     \
    X(IQ2_S, iq2_s)       \
    X(IQ3_XXS, iq3_xxs)   \
    X(IQ3_S, iq3_s)       \
    X(IQ4_XS, iq4_xs)

/* WN_Q4_K_VALUES, WN_Q4_K_BYTES and so on. */
#define WN_TYPE_SIZES(name, id, values, bytes) WN_##name##_VALUES = (values), WN_##name##_BYTES = (bytes),
enum { WN_WEIGHT_TYPES(WN_TYPE_SIZES) };
#undef WN_TYPE_SIZES

#define WN_CHECK_SIZE(name, suffix) static_assert(sizeof(wn_block_##suffix) == WN_##name##_BYTES, #name " block size");
WN_BLOCK_TYPES(WN_CHECK_SIZE)
#undef WN_CHECK_SIZE

/* Sixteen signed 6-bit scales: low nibbles in bytes 0-7, pairs of high bits in bytes 8-11. */
WN_INLINE int wn_q3_k_scale(const uint8_t scales[12], int g) {
    return ((scales[g % 8] >> 4 * (g / 8) & 15) | (scales[8 + g % 4] >> 2 * (g / 4) & 3) << 4) - 32;
}

/* Eight 6-bit scales and minima, for Q5_K too. Groups 0-3 have bytes 0-3 and 4-7; groups 4-7 have the nibbles of bytes
 * 8-11, below the bits that the others leave spare. */
WN_INLINE int wn_q4_k_scale(const uint8_t scales[12], int g) {
    return g < 4 ? scales[g] & 63 : (scales[g + 4] & 15) | scales[g - 4] >> 6 << 4;
}

WN_INLINE int wn_q4_k_min(const uint8_t scales[12], int g) {
    return g < 4 ? scales[g + 4] & 63 : scales[g + 4] >> 4 | scales[g] >> 6 << 4;
}

WN_INLINE uint16_t wn_iq1_m_d(const wn_block_iq1_m *b) {
    return (uint16_t)(b->scales[0] >> 12 | b->scales[1] >> 12 << 4 | b->scales[2] >> 12 << 8 | (b->scales[3] & 0xf000));
}

/* The float32 bits of 2^(e - 128), which is subnormal for e < 2. */
WN_INLINE uint32_t wn_mxfp4_scale_bits(uint8_t e) {
    return e < 2 ? 0x00200000u << e : (uint32_t)(e - 1) << 23;
}

#endif
