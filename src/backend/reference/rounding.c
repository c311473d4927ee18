/* Latent rows as they are stored: the trained rounding, and its packed form. */
#include <string.h>

#include "backend/reference/reference.h"
#include "base/half.h"

/* A float format of a few bits, with subnormals and no infinities. */
typedef struct minifloat {
    int mantissa_bits, least_exponent; /* of a normal number */
    int sign;                          /* the bit */
    float largest;
    int group;   /* values that share a scale */
    float floor; /* under a group's largest magnitude */
} minifloat;

static const minifloat e4m3 = {3, -6, 0x80, 448, WN_FP8_GROUP, 1e-4f},
                       e2m1 = {1, 0, 0x8, 6, WN_FP4_GROUP, 6 * 0x1p-126f};

enum { SCALE_BIAS = 127, NOT_FINITE = 255 };

/* Codes count the steps from zero, so one that rounds up into the next binade is still right. */
static uint8_t encode(const minifloat *kind, float value) {
    int exponent = WN_MAX(value == 0 ? kind->least_exponent : ilogbf(value), kind->least_exponent);
    int steps = (int)rintf(ldexpf(fabsf(value), kind->mantissa_bits - exponent));
    return (uint8_t)((signbit(value) ? kind->sign : 0) + ((exponent - kind->least_exponent) << kind->mantissa_bits) +
                     steps);
}

static float decode(const minifloat *kind, int code, int scale) {
    int magnitude = code & (kind->sign - 1), binade = WN_MAX((magnitude >> kind->mantissa_bits) - 1, 0);
    int exponent = binade + kind->least_exponent - kind->mantissa_bits + scale - SCALE_BIAS;
    float value = scale == NOT_FINITE ? NAN : ldexpf((float)(magnitude - (binade << kind->mantissa_bits)), exponent);
    return code & kind->sign ? -value : value;
}

/* Returns the scale's byte. */
static uint8_t encode_group(const minifloat *kind, const float *values, uint8_t *codes) {
    float most = kind->floor;
    for (int i = 0; i < kind->group; i++) {
        if (!isfinite(values[i])) return NOT_FINITE;
        most = fmaxf(most, fabsf(values[i]));
    }
    int exponent = ilogbf(most) - ilogbf(kind->largest);
    exponent += ldexpf(most, -exponent) > kind->largest;
    for (int i = 0; i < kind->group; i++) codes[i] = encode(kind, ldexpf(values[i], -exponent));
    return (uint8_t)(exponent + SCALE_BIAS);
}

/* In float32, with the nearest pairs first. */
static void hadamard(float *values, int dim) {
    for (int half = 1; half < dim; half *= 2) {
        for (int i = 0; i < dim; i++) {
            if (i & half) continue;
            float a = values[i], b = values[i + half];
            values[i] = a + b;
            values[i + half] = a - b;
        }
    }
    for (int i = 0; i < dim; i++) values[i] *= (float)(1 / sqrt(dim));
}

static void pack(const wn_latent_format *format, const float *values, uint8_t *packed) {
    int dim = format->dim, plain = dim - format->rotated;
    uint8_t *scales = packed + wn_latent_scales(format);
    memset(packed, 0, wn_latent_bytes(format));
    if (format->rounding == WN_ROUND_FP8) {
        for (int i = 0; i < plain; i += e4m3.group) *scales++ = encode_group(&e4m3, values + i, packed + i);
        wn_pack(WN_BF16, values + plain, format->rotated, packed + plain);
        return;
    }
    float mixed[WN_MAX_LATENT_DIM];
    uint8_t codes[WN_MAX_LATENT_DIM] = {0};
    memcpy(mixed, values, dim * sizeof *mixed);
    hadamard(mixed, dim);
    for (int i = 0; i < dim; i += e2m1.group) *scales++ = encode_group(&e2m1, mixed + i, codes + i);
    for (int i = 0; i < dim; i += 2) packed[i / 2] = (uint8_t)(codes[i] | codes[i + 1] << 4);
}

static void unpack(const wn_latent_format *format, const uint8_t *packed, float *values) {
    int plain = format->dim - format->rotated;
    const uint8_t *scales = packed + wn_latent_scales(format);
    if (format->rounding == WN_ROUND_FP8) {
        for (int i = 0; i < plain; i++) values[i] = decode(&e4m3, packed[i], scales[i / e4m3.group]);
        wn_unpack(WN_BF16, packed + plain, format->rotated, values + plain);
        return;
    }
    for (int i = 0; i < format->dim; i++)
        values[i] = decode(&e2m1, packed[i / 2] >> i % 2 * 4 & 15, scales[i / e2m1.group]);
}

void wn_latent_store(const wn_latent_format *format, const float *values, void *stored) {
    if (format->storage == WN_LATENT_PACKED) {
        pack(format, values, stored);
        return;
    }
    float rounded[WN_MAX_LATENT_DIM];
    if (format->rounding != WN_ROUND_NONE) {
        wn_latent_format packed_format = *format;
        packed_format.storage = WN_LATENT_PACKED;
        uint8_t packed[sizeof rounded];
        pack(&packed_format, values, packed);
        unpack(&packed_format, packed, rounded);
        values = rounded;
    }
    wn_reference_store_floats(format->storage == WN_LATENT_F32 ? WN_CACHE_F32 : WN_CACHE_F16, values, format->dim,
                              stored);
}

void wn_latent_load(const wn_latent_format *format, const void *stored, float *values) {
    if (format->storage == WN_LATENT_PACKED)
        unpack(format, stored, values);
    else
        wn_unpack(format->storage == WN_LATENT_F32 ? WN_F32 : WN_F16, stored, format->dim, values);
}
