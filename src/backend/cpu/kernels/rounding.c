/* Packed latent rows: the FP8 and FP4 roundings of backend/latent.h, done on the bits of floats. */
#include <math.h>

#include "backend/cpu/kernels/simd.h"
#include "base/half.h"

typedef struct minifloat {
    int mantissa_bits, least_exponent, sign_bit;
    int group;
    float largest, floor;
} minifloat;

#define E4M3 ((minifloat){3, -6, 7, WN_FP8_GROUP, 448, 1e-4f})
#define E2M1 ((minifloat){1, 0, 3, WN_FP4_GROUP, 6, 6 * 0x1p-126f})

enum { BIAS = 127, MANTISSA_BITS = 23, NOT_FINITE = 255 };

INLINE float power_of_two(int exponent) {
    return wn_bits_float((uint32_t)(exponent + BIAS) << MANTISSA_BITS);
}

/* What turns a normal number's code into the top bits of its float. */
INLINE int exponent_shift(minifloat kind) {
    return (BIAS + kind.least_exponent - 1) << kind.mantissa_bits;
}

INLINE ints encode(minifloat kind, floats v) {
    int dropped = MANTISSA_BITS - kind.mantissa_bits;
    ints bits = (ints)v & INT32_MAX;
    ints normal = ((bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped) - exponent_shift(kind);
    floats rounder = splat(power_of_two(kind.least_exponent + dropped)); /* its last bit is a subnormal's step */
    ints subnormal = (ints)((floats)bits + rounder) - (ints)rounder;
    ints code = (ints)choose((floats)bits < power_of_two(kind.least_exponent), (floats)subnormal, (floats)normal);
    return code | ((ints)v >> 31 & 1 << kind.sign_bit);
}

INLINE floats decode(minifloat kind, ints code) {
    ints steps = code & ((1 << kind.sign_bit) - 1);
    floats normal = (floats)((steps + exponent_shift(kind)) << (MANTISSA_BITS - kind.mantissa_bits));
    floats subnormal = __builtin_convertvector(steps, floats) * power_of_two(kind.least_exponent - kind.mantissa_bits);
    return (floats)((ints)choose(steps < 1 << kind.mantissa_bits, subnormal, normal) | ((code != steps) & INT32_MIN));
}

/* Returns the scale's byte. */
INLINE uint8_t encode_group(minifloat kind, const float *values, uint8_t *restrict codes) {
    uint32_t most = wn_float_bits(kind.floor);
    for (int i = 0; i < kind.group; i += WN_GROUP)
        most = WN_MAX(most, wn_float_bits(group_magnitude(values + i)) & INT32_MAX);
    if (most >= wn_float_bits(INFINITY)) {
        memset(codes, 0, kind.group);
        return NOT_FINITE;
    }
    /* The difference of the bits is the ratio's exponent, and a remainder if the mantissa is larger. */
    int exponent = ((int32_t)most - (int32_t)wn_float_bits(kind.largest) + ((1 << MANTISSA_BITS) - 1)) >> MANTISSA_BITS;
    int32_t wide_codes[WN_FP8_GROUP];
    for (int i = 0; i < kind.group; i += LANES)
        store_ints(wide_codes + i, encode(kind, load(values + i) * power_of_two(-exponent)));
    for (int i = 0; i < kind.group; i++) codes[i] = (uint8_t)wide_codes[i];
    return (uint8_t)(exponent + BIAS);
}

INLINE void decode_group(minifloat kind, const uint8_t *codes, int scale_byte, float *values) {
    float scale = scale_byte == NOT_FINITE ? NAN : scale_byte == 0 ? 0x1p-127f : power_of_two(scale_byte - BIAS);
    for (int i = 0; i < kind.group; i += LANES) store(values + i, decode(kind, load_codes(codes + i) & 255) * scale);
}

/* The nearest pairs first, as the reference has it. */
static void hadamard(const float *from, int dim, float *restrict values) {
    memcpy(values, from, dim * sizeof *values);
    for (float *run = values; run < values + dim; run += LANES) {
        UNROLL for (int half = 1; half < LANES; half *= 2) {
            floats v = load(run), partners = v, signs = v;
            UNROLL for (int i = 0; i < LANES; i++) partners[i] = v[i ^ half], signs[i] = i & half ? -1 : 1;
            store(run, partners + signs * v);
        }
    }
    for (int half = LANES; half < dim; half *= 2) {
        for (int i = 0; i < dim; i += LANES) {
            if (i & half) continue;
            floats a = load(values + i), b = load(values + i + half);
            store(values + i, a + b);
            store(values + i + half, a - b);
        }
    }
    float factor = (float)(1 / sqrt(dim));
    for (int i = 0; i < dim; i += LANES) store(values + i, load(values + i) * factor);
}

static void pack_latent(const wn_latent_format *format, const float *values, uint8_t *packed) {
    int dim = format->dim, plain = dim - format->rotated;
    uint8_t *scales = packed + wn_latent_scales(format);
    memset(scales, 0, wn_latent_bytes(format) - wn_latent_scales(format));
    if (format->rounding == WN_ROUND_FP8) {
        for (int i = 0; i < plain; i += WN_FP8_GROUP) *scales++ = encode_group(E4M3, values + i, packed + i);
        for (int i = 0; i < format->rotated; i++) store_u16(packed + plain + 2 * i, wn_to_bf16(values[plain + i]));
        return;
    }
    float mixed[WN_MAX_LATENT_DIM];
    hadamard(values, dim, mixed);
    for (int i = 0; i < dim; i += WN_FP4_GROUP, packed += WN_FP4_GROUP / 2) {
        uint8_t codes[WN_FP4_GROUP];
        *scales++ = encode_group(E2M1, mixed + i, codes);
        for (int j = 0; j < WN_FP4_GROUP / 2; j++) packed[j] = (uint8_t)(codes[2 * j] | codes[2 * j + 1] << 4);
    }
}

static void unpack_latent(const wn_latent_format *format, const uint8_t *packed, float *values) {
    int plain = format->dim - format->rotated;
    const uint8_t *scales = packed + wn_latent_scales(format);
    if (format->rounding == WN_ROUND_FP8) {
        for (int i = 0; i < plain; i += WN_FP8_GROUP) decode_group(E4M3, packed + i, *scales++, values + i);
        for (int i = 0; i < format->rotated; i += LANES) store(values + plain + i, load_bf16(packed + plain + 2 * i));
        return;
    }
    for (int i = 0; i < format->dim; i += WN_FP4_GROUP, packed += WN_FP4_GROUP / 2) {
        uint8_t codes[WN_FP4_GROUP];
        for (int j = 0; j < WN_FP4_GROUP / 2; j++) codes[2 * j] = packed[j] & 15, codes[2 * j + 1] = packed[j] >> 4;
        decode_group(E2M1, codes, *scales++, values + i);
    }
}

void FOR_ISA(wn_fill_rounding)(wn_cpu_kernels *kernels) {
    kernels->pack_latent = pack_latent;
    kernels->unpack_latent = unpack_latent;
}
