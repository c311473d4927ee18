/* Rows stored as floats: weights, and the cells of the caches. */
#include "backend/cpu/kernels/simd.h"
#include "base/half.h"

/* Inputs that share each row's loads; the sums, the inputs and a row must fit the registers. */
enum { DOT_INPUTS = LANES == 8 ? 3 : 4, MIX_INPUTS = LANES == 16 ? 6 : 3, MIX_VECTORS = LANES == 16 ? 2 : 4 };

INLINE const uint8_t *value_at(wn_type type, const void *row, size_t index) {
    return (const uint8_t *)row + index * (type == WN_F32 ? 4 : 2);
}

INLINE floats load_stored(wn_type type, const void *row, size_t index) {
    const uint8_t *at = value_at(type, row, index);
    if (type == WN_F32) return load(at);
    return type == WN_F16 ? load_f16(at) : load_bf16(at);
}

#define FOR_TYPE(type, function, ...)                  \
    switch (type) {                                    \
    case WN_F32: function(WN_F32, __VA_ARGS__); break; \
    case WN_F16: function(WN_F16, __VA_ARGS__); break; \
    default: function(WN_BF16, __VA_ARGS__);           \
    }

/* ---- Conversions ---- */

INLINE void widen_as(wn_type type, const void *stored, int count, float *values) {
    for (int i = 0; i < count; i += LANES) store(values + i, load_stored(type, stored, i));
}

static void widen(wn_type type, const void *stored, int count, float *values) {
    FOR_TYPE(type, widen_as, stored, count, values)
}

static void narrow(const float *values, int count, uint16_t *halves) {
    for (int i = 0; i < count; i += LANES) store_f16(halves + i, clamped(load(values + i), -WN_F16_MAX, WN_F16_MAX));
}

static void narrow_codes(const float *values, int count, int8_t *codes, uint16_t *scales) {
    for (int first = 0; first < count; first += WN_GROUP, scales++) {
        float exact = group_magnitude(values + first) / 127, ratios[WN_GROUP];
        *scales = wn_to_f16(exact > WN_F16_MAX ? WN_F16_MAX : exact);
        float scale = half_to_float(*scales);
        UNROLL for (int i = 0; i < WN_GROUP; i += LANES)
            store(ratios + i, scale > 0 ? clamped(load(values + first + i) / scale, -127, 127) : splat(0));
        round_group(ratios, 1, codes + first, (int[2]){0});
    }
}

static void widen_codes(const int8_t *codes, const uint16_t *scales, int count, float *values) {
    for (int first = 0; first < count; first += WN_GROUP) {
        float scale = half_to_float(*scales++);
        UNROLL for (int i = 0; i < WN_GROUP; i += LANES)
            store(values + first + i, load_int8(codes + first + i) * scale);
    }
}

/* ---- Products along the rows ---- */

INLINE void dot_quad(wn_type type, int inputs, const wn_float_rows *rows, int first_row, const float *const *x,
                     float *out) {
    const void *const *quad = rows->at + first_row, *const *ahead = rows->ahead + first_row;
    floats sums[DOT_INPUTS][WN_QUAD];
    UNROLL for (int i = 0; i < inputs; i++) UNROLL for (int j = 0; j < WN_QUAD; j++) sums[i][j] = (floats){0};
    size_t line = type == WN_F32 ? 16 : 32;
    for (size_t first = 0; first < (size_t)rows->cols; first += line) {
        UNROLL for (int j = 0; j < WN_QUAD; j++) __builtin_prefetch(value_at(type, ahead[j], first));
        UNROLL for (size_t v = 0; v < line / LANES; v++) {
            size_t k = first + v * LANES;
            UNROLL for (int j = 0; j < WN_QUAD; j++) {
                floats weights = load_stored(type, quad[j], k);
                UNROLL for (int i = 0; i < inputs; i++) sums[i][j] = multiply_add(weights, load(x[i] + k), sums[i][j]);
            }
        }
    }
    UNROLL for (int i = 0; i < inputs; i++) sum_lanes_of_four(sums[i], &out[i * WN_SLAB + first_row]);
}

INLINE void dot_floats_as(wn_type type, const wn_float_rows *rows, const float *const *x, int inputs, float *out) {
    for (int j = 0; j < rows->count; j += WN_QUAD) {
#define DOT_QUAD(n) dot_quad(type, n, rows, j, x + done, out + done * WN_SLAB)
        OVER_TILES(DOT_QUAD, DOT_INPUTS, inputs);
    }
}

static void dot_floats(const wn_float_rows *rows, const float *const *x, int inputs,
                       float *out){FOR_TYPE(rows->type, dot_floats_as, rows, x, inputs, out)}

/* ---- Weighted sums of rows ---- */

INLINE
    void mix_strip(wn_type type, int inputs, const wn_float_rows *rows, size_t first, const float *shares, float *out) {
#define EACH_MIX UNROLL for (size_t v = 0; v < MIX_VECTORS; v++) UNROLL for (int i = 0; i < inputs; i++)
    size_t cols = rows->cols;
    floats sums[MIX_INPUTS][MIX_VECTORS];
    EACH_MIX sums[i][v] = load(out + i * cols + first + v * LANES);
    for (int j = 0; j < rows->count; j++) {
        __builtin_prefetch(value_at(type, rows->ahead[j], first), 0, 2);
        EACH_MIX sums[i][v] =
            multiply_add(load_stored(type, rows->at[j], first + v * LANES), splat(shares[i * WN_SLAB + j]), sums[i][v]);
    }
    EACH_MIX store(out + i * cols + first + v * LANES, sums[i][v]);
}

INLINE void mix_floats_as(wn_type type, const wn_float_rows *rows, const float *shares, int inputs, float *out) {
    for (int first = 0; first < rows->cols; first += MIX_VECTORS * LANES) {
#define MIX_STRIP(n) mix_strip(type, n, rows, first, shares + done * WN_SLAB, out + done * rows->cols)
        OVER_TILES(MIX_STRIP, MIX_INPUTS, inputs);
    }
}

static void mix_floats(const wn_float_rows *rows, const float *shares, int inputs, float *out) {
    if (rows->type == WN_F32)
        mix_floats_as(WN_F32, rows, shares, inputs, out);
    else
        mix_floats_as(WN_F16, rows, shares, inputs, out);
}

void FOR_ISA(wn_fill_floats)(wn_cpu_kernels *kernels) {
    kernels->widen = widen;
    kernels->narrow = narrow;
    kernels->widen_codes = widen_codes;
    kernels->narrow_codes = narrow_codes;
    kernels->dot_floats = dot_floats;
    kernels->mix_floats = mix_floats;
}
