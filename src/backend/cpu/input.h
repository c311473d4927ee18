/* The activations of a product, in the forms that its weights and its method want. */
#ifndef WN_BACKEND_CPU_INPUT_H
#define WN_BACKEND_CPU_INPUT_H

#include "backend/cpu/cpu.h"

static inline bool wn_is_float(wn_type type) {
    return type == WN_F32 || type == WN_F16 || type == WN_BF16;
}

static inline size_t wn_span_count(int cols) {
    return WN_CEIL_DIV(cols, WN_SPAN);
}

/* F16 and F32 weights would lose bits in bf16. */
static inline bool wn_suits_matrices(wn_type type) {
    return type == WN_BF16 || !wn_is_float(type);
}

/* An odd number of cache lines, so that a tile's rows fall in different sets. */
static inline size_t wn_bf16_stride(int cols) {
    return cols | WN_GROUP;
}

/* By the number of inputs that a weight has in all: as in decoding; or by panels, on vector or on matrix units. By any
 * of them, a result does not depend on the rest of its batch. */
typedef enum wn_method { WN_BY_ROWS, WN_BY_TILES, WN_BY_MATRICES } wn_method;

wn_method wn_method_for(const wn_step *step, int inputs);

/* Rows of activations. Matrix units multiply the bf16, and quantized weights otherwise the spans, where there are any;
 * all else multiplies the floats. */
typedef struct wn_input {
    int rows, cols;
    float *floats;        /* [rows][cols] */
    wn_input_span *spans; /* [rows][cols / WN_SPAN, rounded up] */
    uint16_t *bf16[2];    /* each [rows][cols and some padding]: the nearest, and for BF16 weights the rest too */
} wn_input;

enum { WN_AS_CODES = 1, WN_AS_BF16 = 2, WN_WITH_REST = 4 };

/* The rounded forms that this weight wants of its inputs. */
unsigned wn_forms_for(const wn_step *step, const wn_weight *weight);

/* An input over `floats`, or over none, with room for those `forms`. */
wn_input wn_input_take(wn_step *step, float *floats, int rows, int cols, unsigned forms);

/* An input that only `weight` reads. */
wn_input wn_input_take_for(wn_step *step, const wn_weight *weight, int rows);

/* Sets whole groups of a row. `values` may already be in their place. */
void wn_input_set(const wn_step *step, const wn_input *input, size_t row, int first, int count, const float *values);

/* Makes the rounded forms from the floats, on all threads. */
void wn_input_quantize(const wn_step *step, const wn_input *input);

#endif
