/* Register-tiled products for prompts. Each lane holds a row of a panel and inputs are broadcast, so no sum ever
 * crosses lanes, and an input's result does not depend on the tile that it falls in. */
#include "backend/cpu/kernels/simd.h"

#define EACH_SUM(inputs) UNROLL for (int i = 0; i < (inputs); i++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++)

static void transpose(const void *rows, size_t row_bytes, int words, void *panel) {
    for (size_t row = 0; row < PANEL; row += SQUARE) {
        for (size_t word = 0; word < (size_t)words; word += SQUARE)
            transpose_square((const uint8_t *)rows + row * row_bytes + 4 * word, row_bytes,
                             (uint8_t *)panel + 4 * (word * PANEL + row), (size_t)4 * PANEL);
    }
}

/* ---- Codes ---- */

typedef struct code_method {
    bool is_signed, halved;
    int paired; /* words whose products may add up in 16 bits; 0 where there is no gain in that */
} code_method;

typedef ints code_sums[CODE_TILE][PANEL_VECTORS];

INLINE ints splat_word(const wn_input_span *x, size_t at) {
    return (int32_t)load_u32(x->codes + at) + (ints){0};
}

/* The products of `count` values of a span, from `first`. */
INLINE void multiply_codes(code_method method, int inputs, const ints *span, const wn_input_span *const *x,
                           size_t first, int count, code_sums sums) {
    EACH_SUM(inputs) sums[i][v] = (ints){0};
#ifdef SUMS_IN_PAIRS
    if (method.paired) {
        UNROLL for (int start = 0; start < count; start += 4 * method.paired) {
            code_sums pairs;
            EACH_SUM(inputs) pairs[i][v] = (ints){0};
            UNROLL for (int word = 0; word < method.paired; word++) {
                size_t at = first + start + (size_t)4 * word;
                EACH_SUM(inputs) pairs[i][v] = add_pairs(pairs[i][v], panel_words(span, at)[v], splat_word(x[i], at));
            }
            EACH_SUM(inputs) sums[i][v] += widen_pairs(pairs[i][v]);
        }
        return;
    }
#endif
    UNROLL for (int start = 0; start < count; start += 4) {
        size_t at = first + start;
        EACH_SUM(inputs)
        sums[i][v] = dot_lanes(sums[i][v], panel_words(span, at)[v], splat_word(x[i], at), method.is_signed);
    }
}

/* A whole group, or one half of it. */
INLINE void add_group_tile(code_method method, int inputs, const ints *span, const wn_input_span *const *x, size_t g,
                           size_t half, float *out) {
    code_sums sums;
    multiply_codes(method, inputs, span, x, g * WN_GROUP + half * 16, method.halved ? 16 : WN_GROUP, sums);
    const ints *scales = panel_scales(span, g, half), *offsets = panel_offsets(scales);
    EACH_SUM(inputs) {
        float *at = &out[i * WN_SLAB + v * LANES];
        floats scaled = __builtin_convertvector(sums[i][v], floats) * (floats)scales[v];
        floats total = multiply_add(scaled, splat(x[i]->scales[g]), load(at));
        if (!method.is_signed || SIGNED_BIAS != 0)
            total = multiply_add((floats)offsets[v], splat(method.halved ? x[i]->half_sums[half][g] : x[i]->sums[g]),
                                 total);
        store(at, total);
    }
}

INLINE void code_tile_of(code_method method, int inputs, const ints *span, const wn_input_span *const *rows, int first,
                         int cols, float *out) {
    for (; cols > 0; cols -= WN_SPAN, first++, span = panel_words(span, sizeof(wn_weight_span))) {
        const wn_input_span *x[CODE_TILE];
        UNROLL for (int i = 0; i < inputs; i++) x[i] = rows[i] + first;
        for (size_t g = 0; g < (size_t)WN_MIN(cols, WN_SPAN) / WN_GROUP; g++) {
            for (size_t half = 0; half <= method.halved; half++) add_group_tile(method, inputs, span, x, g, half, out);
        }
    }
}

INLINE void code_tiles(code_method method, const ints *panel, const wn_input_span *const *x, int inputs, int first,
                       int cols, float *out) {
    /* Sums in 16 and in 32 bits at once need more registers. */
    bool crowded = method.paired && 4 * method.paired < (method.halved ? 16 : WN_GROUP);
#define CODE_TILE_OF(n) code_tile_of(method, n, panel, x + done, first, cols, out + (size_t)done * WN_SLAB)
    OVER_TILES(CODE_TILE_OF, crowded ? CODE_TILE * 3 / 4 : CODE_TILE, inputs);
}

static void code_tile(wn_coding coding, const void *panel, const wn_input_span *const *x, int inputs, int first,
                      int cols, float *out) {
#define RUN(...) code_tiles((code_method){__VA_ARGS__}, panel, x, inputs, first, cols, out)
    if (coding.top == WN_SIGNED_CODES) RUN(true, false, 0);
#ifdef SUMS_IN_PAIRS
    /* 16 bits hold n words' pairs while n * 2 * 127 * top < 2^15. */
    else if (coding.top <= 16 && !coding.halved)
        RUN(false, false, 8);
    else if (coding.top <= 32 && !coding.halved)
        RUN(false, false, 4);
    else if (coding.top <= 32)
        RUN(false, true, 4);
    else if (coding.top <= 64 && coding.halved)
        RUN(false, true, 2);
#endif
    else if (coding.halved)
        RUN(false, true, 0);
    else
        RUN(false, false, 0);
}

/* ---- Floats ---- */

INLINE void float_tile_of(const wn_float_tile *tile, int inputs, int done) {
    const float *rows[FLOAT_TILE], *panel = tile->panel;
    floats sums[FLOAT_TILE][PANEL_VECTORS];
    UNROLL for (int i = 0; i < inputs; i++) rows[i] = tile->rows[done + i] + tile->first;
    EACH_SUM(inputs) sums[i][v] = (floats){0};
    size_t step = tile->step, end = tile->depth * step;
    for (size_t k = 0; k < end; k += step, panel += PANEL) {
        EACH_SUM(inputs) sums[i][v] = multiply_add(splat(rows[i][k]), load(panel + (size_t)v * LANES), sums[i][v]);
    }
    size_t stride = tile->out_stride;
    float *out = tile->out + done * stride;
    if (tile->accumulate) EACH_SUM(inputs) sums[i][v] += load(out + i * stride + (size_t)v * LANES);
    EACH_SUM(inputs) store(out + i * stride + (size_t)v * LANES, sums[i][v]);
}

static void float_tile(const wn_float_tile *tile) {
#define FLOAT_TILE_OF(n) float_tile_of(tile, n, done)
    OVER_TILES(FLOAT_TILE_OF, FLOAT_TILE, tile->count);
}

void FOR_ISA(wn_fill_tiles)(wn_cpu_kernels *kernels) {
    kernels->panel = PANEL;
    kernels->transpose = transpose;
    kernels->code_tile = code_tile;
    kernels->float_tile = float_tile;
}
