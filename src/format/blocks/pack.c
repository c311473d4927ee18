/* Encoders. Each block's scale comes from its largest value, and values round to the nearest level. */
#include <math.h>

#include "base/half.h"
#include "format/blocks/layouts.h"

/* The first value of the greatest magnitude. */
static float extreme_of_32(const float *values) {
    float extreme = 0;
    for (int j = 0; j < 32; j++)
        if (fabsf(values[j]) > fabsf(extreme)) extreme = values[j];
    return extreme;
}

static float inverse_or_zero(float scale) {
    return scale == 0 ? 0 : 1 / scale;
}

/* Truncates into a range. NaN, which a cast could not take, gives `least`. */
static int level(float value, float least, float most) {
    return (int)(value > least ? WN_MIN(value, most) : least);
}

static void pack_q8_0(const float *values, wn_block_q8_0 *b) {
    float scale = fabsf(extreme_of_32(values)) / 127, inverse = inverse_or_zero(scale);
    b->d = wn_to_f16(scale);
    for (int j = 0; j < 32; j++) b->qs[j] = (int8_t)level(roundf(values[j] * inverse), -127, 127);
}

/* The extreme takes level -8, which has no positive twin. */
static void pack_q4_0(const float *values, wn_block_q4_0 *b) {
    float scale = extreme_of_32(values) / -8, inverse = inverse_or_zero(scale);
    b->d = wn_to_f16(scale);
    for (int j = 0; j < 16; j++)
        b->qs[j] =
            (uint8_t)(level(values[j] * inverse + 8.5f, 0, 15) | level(values[j + 16] * inverse + 8.5f, 0, 15) << 4);
}

static void pack_halves(wn_type type, const float *values, size_t count, uint8_t *out) {
    for (size_t i = 0; i < count; i++) {
        uint16_t half = type == WN_F16 ? wn_to_f16(values[i]) : wn_to_bf16(values[i]);
        memcpy(out + i * sizeof half, &half, sizeof half);
    }
}

bool wn_can_pack(wn_type type) {
    return type == WN_F32 || type == WN_F16 || type == WN_BF16 || type == WN_Q8_0 || type == WN_Q4_0;
}

void wn_pack(wn_type type, const float *values, size_t count, void *blocks) {
    assert(wn_can_pack(type));
    switch (type) {
    case WN_F32: memcpy(blocks, values, count * sizeof *values); break;
    case WN_Q8_0:
        for (size_t i = 0; i < count / 32; i++) pack_q8_0(values + 32 * i, (wn_block_q8_0 *)blocks + i);
        break;
    case WN_Q4_0:
        for (size_t i = 0; i < count / 32; i++) pack_q4_0(values + 32 * i, (wn_block_q4_0 *)blocks + i);
        break;
    default: pack_halves(type, values, count, blocks);
    }
}
