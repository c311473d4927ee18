/* Portable conversions between float32 and the two 16-bit formats. Narrowing rounds to nearest, ties to even. */
#ifndef WN_BASE_HALF_H
#define WN_BASE_HALF_H

#include <stdint.h>
#include <string.h>

#define WN_F16_MAX 65504.0f

static inline uint32_t wn_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float wn_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float wn_from_f16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fffu;
    if (rest >= 0x7c00) return wn_bits_float(sign | 0x7f800000u | rest << 13);
    if (rest < 0x0400) return wn_bits_float(sign | wn_float_bits((float)rest * 0x1p-24f));
    return wn_bits_float(sign | ((rest << 13) + (112u << 23)));
}

static inline uint16_t wn_to_f16(float value) {
    uint32_t sign = wn_float_bits(value) >> 16 & 0x8000, rest = wn_float_bits(value) & 0x7fffffffu;
    if (rest >= 143u << 23) return (uint16_t)(sign | (rest > 0x7f800000u ? 0x7e00 : 0x7c00));
    /* Adding 0.5 leaves a subnormal's rounded bits at the bottom of the sum. */
    if (rest < 113u << 23) return (uint16_t)(sign | (wn_float_bits(wn_bits_float(rest) + 0.5f) & 0x7ff));
    return (uint16_t)(sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

static inline float wn_from_bf16(uint16_t half) {
    return wn_bits_float((uint32_t)half << 16);
}

static inline uint16_t wn_to_bf16(float value) {
    uint32_t bits = wn_float_bits(value);
    if ((bits & 0x7fffffffu) > 0x7f800000u) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#endif
