/* The operands of wn_bf16_tile. */
#include "backend/cpu/kernels/simd.h"

typedef uint32_t naturals __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));

/* Returns what the rounding has lost. */
INLINE floats store_bf16(uint16_t *to, floats values) {
    naturals bits = (naturals)values, is_nan = (naturals)((bits & 0x7fffffff) > 0x7f800000);
    naturals rounded = (bits + (~is_nan & (0x7fff + (bits >> 16 & 1)))) | (is_nan & 0x400000);
    shorts upper = __builtin_convertvector(rounded >> 16, shorts);
    memcpy(to, &upper, sizeof upper);
    return values - (floats)(rounded & 0xffff0000);
}

static void narrow_bf16(const float *values, int count, uint16_t *narrowed, uint16_t *rests) {
    for (int i = 0; i < count; i += LANES) {
        floats rest = store_bf16(narrowed + i, load(values + i));
        if (rests) store_bf16(rests + i, rest);
    }
}

/* Weights are raised by half a step of bf16, on average, and then cut off. That errs by 6% more than rounding would,
 * and takes no instruction. A value that bf16 holds is kept, and so is NaN. */
#define RAISED (1 + 0.72f * 0x1p-8f)

INLINE ints pair(floats first, floats second) {
    return (ints)((naturals)first >> 16 | ((naturals)second & 0xffff0000));
}

/* The `words` of one scale, for one vector of lanes. The middle codes of a word are not shifted, but their scale is. */
INLINE void expand_words(const ints *codes, int words, int flip, floats scale, floats offset, ints *pairs) {
    floats scales[4] = {scale, scale * 0x1p-8f, scale * 0x1p-16f, scale};
    UNROLL for (int word = 0; word < words; word++, codes += PANEL_VECTORS, pairs += (size_t)2 * PANEL_VECTORS) {
        ints four = *codes ^ flip;
        ints apart[4] = {four & 0xff, four & 0xff00, four & 0xff0000, (ints)((naturals)four >> 24)};
        floats values[4];
        UNROLL for (int i = 0; i < 4; i++) values[i] =
            multiply_add(__builtin_convertvector(apart[i], floats), scales[i], offset);
        pairs[0] = pair(values[0], values[1]), pairs[PANEL_VECTORS] = pair(values[2], values[3]);
    }
}

INLINE void expand_span(bool halved, bool unbiased, const ints *span, int cols, ints *pairs) {
    int words = (halved ? 16 : WN_GROUP) / 4;
    for (size_t at = 0; at < (size_t)cols; at += (size_t)4 * words) {
        const ints *scales = panel_scales(span, at / WN_GROUP, halved ? at / 16 % 2 : 0);
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            floats scale = (floats)scales[v] * RAISED;
            floats offset = unbiased ? scale * -128 : (floats)panel_offsets(scales)[v] * RAISED;
            expand_words(panel_words(span, at) + v, words, unbiased ? (int)0x80808080 : 0, scale, offset,
                         pairs + at / 2 * PANEL_VECTORS + v);
        }
    }
}

static void expand_panel(wn_coding coding, const void *span, int cols, void *pairs) {
    if (coding.halved)
        expand_span(true, false, span, cols, pairs);
    else
        expand_span(false, coding.top == WN_SIGNED_CODES && SIGNED_BIAS == 0, span, cols, pairs);
}

void FOR_ISA(wn_fill_bf16)(wn_cpu_kernels *kernels) {
    kernels->narrow_bf16 = narrow_bf16;
    kernels->expand_panel = expand_panel;
}
