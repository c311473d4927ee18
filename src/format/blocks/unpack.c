/* The plain decoder of every type. */
#include "base/half.h"
#include "format/blocks/codebooks.h"
#include "format/blocks/layouts.h"

static int bits(uint32_t word, int first, int count) {
    return (int)(word >> first & ((1u << count) - 1));
}

/* Value j of the 32 that 16 bytes hold. */
static int split_nibble(const uint8_t *qs, int j) {
    return bits(qs[j % 16], 4 * (j / 16), 4);
}

static int nibble(const uint8_t *bytes, int index) {
    return bits(bytes[index / 2], 4 * (index % 2), 4);
}

/* Value j of the 256 that 64 bytes hold. */
static int bit_pair(const uint8_t *qs, int j) {
    return bits(qs[32 * (j / 128) + j % 32], 2 * (j / 32 % 4), 2);
}

/* ---- Blocks of 32 and 64 ---- */

static void unpack_q2_0(const wn_block_q2_0 *b, float *out) {
    float d = wn_from_f16(b->d);
    for (int j = 0; j < 64; j++) out[j] = d * (float)(bits(b->qs[j / 4], 2 * (j % 4), 2) - 1);
}

static void unpack_q4_0(const wn_block_q4_0 *b, float *out) {
    float d = wn_from_f16(b->d);
    for (int j = 0; j < 32; j++) out[j] = d * (float)(split_nibble(b->qs, j) - 8);
}

static void unpack_q4_1(const wn_block_q4_1 *b, float *out) {
    float d = wn_from_f16(b->d), m = wn_from_f16(b->m);
    for (int j = 0; j < 32; j++) out[j] = d * (float)split_nibble(b->qs, j) + m;
}

static void unpack_q5_0(const wn_block_q5_0 *b, float *out) {
    float d = wn_from_f16(b->d);
    for (int j = 0; j < 32; j++) out[j] = d * (float)((split_nibble(b->qs, j) | bits(b->qh, j, 1) << 4) - 16);
}

static void unpack_q5_1(const wn_block_q5_1 *b, float *out) {
    float d = wn_from_f16(b->d), m = wn_from_f16(b->m);
    for (int j = 0; j < 32; j++) out[j] = d * (float)(split_nibble(b->qs, j) | bits(b->qh, j, 1) << 4) + m;
}

static void unpack_q8_0(const wn_block_q8_0 *b, float *out) {
    float d = wn_from_f16(b->d);
    for (int j = 0; j < 32; j++) out[j] = d * (float)b->qs[j];
}

static void look_up_32(const uint8_t *qs, const int8_t *table, float scale, float *out) {
    for (int j = 0; j < 32; j++) out[j] = scale * (float)table[split_nibble(qs, j)];
}

static void unpack_iq4_nl(const wn_block_iq4_nl *b, float *out) {
    look_up_32(b->qs, wn_iq4_values, wn_from_f16(b->d), out);
}

static void unpack_mxfp4(const wn_block_mxfp4 *b, float *out) {
    look_up_32(b->qs, wn_mxfp4_values, wn_bits_float(wn_mxfp4_scale_bits(b->e)), out);
}

/* ---- Blocks of 256 with a scale for each group ---- */

static void unpack_q2_k(const wn_block_q2_k *b, float *out) {
    float d = wn_from_f16(b->d), dmin = wn_from_f16(b->dmin);
    for (int g = 0; g < 16; g++) {
        float scale = d * (float)(b->scales[g] & 15), min = dmin * (float)(b->scales[g] >> 4);
        for (int j = 16 * g; j < 16 * g + 16; j++) out[j] = scale * (float)bit_pair(b->qs, j) - min;
    }
}

static void unpack_q3_k(const wn_block_q3_k *b, float *out) {
    for (int g = 0; g < 16; g++) {
        float scale = wn_from_f16(b->d) * (float)wn_q3_k_scale(b->scales, g);
        for (int j = 16 * g; j < 16 * g + 16; j++)
            out[j] = scale * (float)((bit_pair(b->qs, j) | bits(b->qh[j % 32], j / 32, 1) << 2) - 4);
    }
}

static void unpack_k_nibbles(float d, float dmin, const uint8_t *scales, const uint8_t *qs, const uint8_t *qh,
                             float *out) {
    for (int g = 0; g < 8; g++) {
        float scale = d * (float)wn_q4_k_scale(scales, g), min = dmin * (float)wn_q4_k_min(scales, g);
        for (int i = 0; i < 32; i++)
            out[32 * g + i] =
                scale * (float)(bits(qs[32 * (g / 2) + i], 4 * (g % 2), 4) | bits(qh[i], g, 1) << 4) - min;
    }
}

static void unpack_q4_k(const wn_block_q4_k *b, float *out) {
    static const uint8_t no_fifth_bits[32];
    unpack_k_nibbles(wn_from_f16(b->d), wn_from_f16(b->dmin), b->scales, b->qs, no_fifth_bits, out);
}

static void unpack_q5_k(const wn_block_q5_k *b, float *out) {
    unpack_k_nibbles(wn_from_f16(b->d), wn_from_f16(b->dmin), b->scales, b->qs, b->qh, out);
}

static void unpack_q6_k(const wn_block_q6_k *b, float *out) {
    for (int g = 0; g < 16; g++) {
        float scale = wn_from_f16(b->d) * (float)b->scales[g];
        for (int j = 16 * g; j < 16 * g + 16; j++) {
            int low = bits(b->qs[64 * (j / 128) + j % 64], 4 * (j / 64 % 2), 4);
            out[j] = scale * (float)((low | bit_pair(b->qh, j) << 4) - 32);
        }
    }
}

static void unpack_iq4_xs(const wn_block_iq4_xs *b, float *out) {
    const uint8_t *qs = b->qs;
    for (int g = 0; g < 8; g++, qs += 16, out += 32) {
        int s = nibble(b->scales_low, g) | bits(b->scales_high, 2 * g, 2) << 4;
        look_up_32(qs, wn_iq4_values, wn_from_f16(b->d) * (float)(s - 32), out);
    }
}

/* ---- Blocks of 256 on grids, in 32 runs of 8 ---- */

static float odd_scale(uint16_t d, int s) {
    return wn_from_f16(d) * (float)(2 * s + 1);
}

static void shifted_run(uint64_t entry, int minus, float scale, float *out) {
    for (int i = 0; i < 8; i++) out[i] = scale * ((float)(int8_t)(entry >> 8 * i) + (minus ? -0.125f : 0.125f));
}

static void signed_run(uint64_t entry, uint8_t signs, float scale, float *out) {
    for (int i = 0; i < 8; i++) out[i] = scale * (float)((uint8_t)(entry >> 8 * i) * (1 - 2 * bits(signs, i, 1)));
}

static void unpack_iq1_s(const wn_block_iq1_s *b, float *out) {
    for (int k = 0; k < 32; k++, out += 8) {
        uint16_t qh = b->qh[k / 4];
        uint64_t entry = wn_iq1_grid[b->qs[k] | bits(qh, 3 * (k % 4), 3) << 8];
        shifted_run(entry, bits(qh, 15, 1), odd_scale(b->d, bits(qh, 12, 3)), out);
    }
}

static void unpack_iq1_m(const wn_block_iq1_m *b, float *out) {
    for (int k = 0; k < 32; k++, out += 8) {
        int qh = nibble(b->qh, k), s = bits(b->scales[k / 8], 3 * (k / 2 % 4), 3);
        shifted_run(wn_iq1_grid[b->qs[k] | (qh & 7) << 8], qh >> 3, odd_scale(wn_iq1_m_d(b), s), out);
    }
}

static void unpack_iq2_xxs(const wn_block_iq2_xxs *b, float *out) {
    for (int k = 0; k < 32; k++, out += 8) {
        uint32_t word = b->groups[k / 4].signs_scale;
        uint64_t entry = wn_iq2_xxs_grid[b->groups[k / 4].qs[k % 4]];
        signed_run(entry, wn_iq_signs[bits(word, 7 * (k % 4), 7)], odd_scale(b->d, bits(word, 28, 4)) / 8, out);
    }
}

static void unpack_iq2_xs(const wn_block_iq2_xs *b, float *out) {
    for (int k = 0; k < 32; k++, out += 8) {
        float scale = odd_scale(b->d, nibble(b->scales, k / 2)) / 8;
        signed_run(wn_iq2_xs_grid[b->qs[k] & 511], wn_iq_signs[b->qs[k] >> 9], scale, out);
    }
}

static void unpack_iq2_s(const wn_block_iq2_s *b, float *out) {
    for (int k = 0; k < 32; k++, out += 8) {
        uint64_t entry = wn_iq2_s_grid[b->qs[k] | bits(b->qh[k / 4], 2 * (k % 4), 2) << 8];
        signed_run(entry, b->signs[k], odd_scale(b->d, nibble(b->scales, k / 2)) / 8, out);
    }
}

static void unpack_iq3_xxs(const wn_block_iq3_xxs *b, float *out) {
    const uint8_t *qs = b->qs;
    for (int k = 0; k < 32; k++, qs += 2, out += 8) {
        uint32_t word = b->signs_scale[k / 4];
        uint64_t entries = wn_iq3_xxs_grid[qs[0]] | (uint64_t)wn_iq3_xxs_grid[qs[1]] << 32;
        signed_run(entries, wn_iq_signs[bits(word, 7 * (k % 4), 7)], odd_scale(b->d, bits(word, 28, 4)) / 4, out);
    }
}

static void unpack_iq3_s(const wn_block_iq3_s *b, float *out) {
    const uint8_t *qs = b->qs;
    for (int k = 0; k < 32; k++, qs += 2, out += 8) {
        int qh = bits(b->qh[k / 4], 2 * (k % 4), 2);
        uint64_t entries = wn_iq3_s_grid[qs[0] | (qh & 1) << 8] | (uint64_t)wn_iq3_s_grid[qs[1] | qh >> 1 << 8] << 32;
        signed_run(entries, b->signs[k], odd_scale(b->d, nibble(b->scales, k / 4)), out);
    }
}

/* ---- Any type ---- */

static void unpack_scalars(wn_type type, const uint8_t *bytes, size_t count, float *values) {
    size_t width = wn_type_bytes(type, 1);
    for (size_t i = 0; i < count; i++, bytes += width) {
        if (type == WN_I32) {
            int32_t integer;
            memcpy(&integer, bytes, sizeof integer);
            values[i] = (float)integer;
        } else {
            uint16_t half;
            memcpy(&half, bytes, sizeof half);
            values[i] = type == WN_F16 ? wn_from_f16(half) : wn_from_bf16(half);
        }
    }
}

#define UNPACK_BLOCKS(name, suffix)                                                                  \
    case WN_##name:                                                                                  \
        for (size_t i = 0; i < count / WN_##name##_VALUES; i++)                                      \
            unpack_##suffix((const wn_block_##suffix *)blocks + i, values + i * WN_##name##_VALUES); \
        break;

void wn_unpack(wn_type type, const void *blocks, size_t count, float *values) {
    switch (type) {
        WN_BLOCK_TYPES(UNPACK_BLOCKS)
    case WN_F32: memcpy(values, blocks, count * sizeof *values); break;
    default: unpack_scalars(type, blocks, count, values);
    }
}
