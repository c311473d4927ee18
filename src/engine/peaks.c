/* The loops work in fixed blocks with no branch inside, which compilers vectorize. */
#include "engine/peaks.h"

#include <math.h>

#include "base/half.h"

enum { LANES = 8 };

/* An exponent of all ones, and no other, carries into the sign bit. */
static uint32_t carry_of(float value) {
    return (wn_float_bits(value) & 0x7f800000) + 0x00800000;
}

bool wn_all_finite(const float *values, size_t count) {
    uint32_t carries = 0;
    size_t i = 0;
    for (; i + WN_PEAK_BLOCK <= count; i += WN_PEAK_BLOCK) {
        for (int j = 0; j < WN_PEAK_BLOCK; j++) carries |= carry_of(values[i + j]);
    }
    for (; i < count; i++) carries |= carry_of(values[i]);
    return carries >> 31 == 0;
}

float wn_block_best(const float *block) {
    float lanes[LANES], best = -INFINITY;
    for (int i = 0; i < LANES; i++) lanes[i] = -INFINITY;
    for (int start = 0; start < WN_PEAK_BLOCK; start += LANES)
        for (int i = 0; i < LANES; i++) lanes[i] = WN_MAX(block[start + i], lanes[i]);
    for (int i = 0; i < LANES; i++) best = WN_MAX(lanes[i], best);
    return best;
}

static float peak_of(const float *block) {
    return wn_all_finite(block, WN_PEAK_BLOCK) ? wn_block_best(block) : NAN;
}

void wn_find_peaks(const float *logits, size_t count, float *peaks) {
    for (; count >= WN_PEAK_BLOCK; count -= WN_PEAK_BLOCK, logits += WN_PEAK_BLOCK) *peaks++ = peak_of(logits);
    float tail[WN_PEAK_BLOCK];
    for (size_t i = 0; count && i < WN_PEAK_BLOCK; i++) tail[i] = logits[WN_MIN(i, count - 1)];
    if (count) *peaks = peak_of(tail);
}
