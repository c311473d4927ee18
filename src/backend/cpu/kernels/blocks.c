/* Unpacking quantized rows, and their product with one input: written once, over block_types.h. */
#include "backend/cpu/kernels/block_types.h"

enum { CACHE_LINE = 64, PREFETCH_BYTES = 1024 };

/* Always a constant, so that each kernel has its type's functions inlined. */
typedef struct format {
    wn_coding coding;
    size_t span_bytes;
    bytes32 (*codes)(const void *span, int g);
    levels (*levels)(const void *span, int groups, int half);
} format;

INLINE void unpack_span(format f, const uint8_t *packed, int groups, wn_weight_span *span) {
    UNROLL for (int half = 0; half <= f.coding.halved; half++) {
        levels found = f.levels(packed, groups, half);
        store8(span->halves[half].scales, found.scales);
        store8(span->halves[half].offsets, found.offsets);
    }
    if (groups == WN_SPAN_GROUPS) {
        UNROLL for (int g = 0; g < WN_SPAN_GROUPS; g++)
            store_bytes(span->codes + (size_t)g * WN_GROUP, f.codes(packed, g));
    } else {
        for (int g = 0; g < groups; g++) store_bytes(span->codes + (size_t)g * WN_GROUP, f.codes(packed, g));
    }
}

INLINE void unpack_row(format f, const uint8_t *packed, int cols, wn_weight_span *spans) {
    for (; cols >= WN_SPAN; cols -= WN_SPAN, packed += f.span_bytes) unpack_span(f, packed, WN_SPAN_GROUPS, spans++);
    if (cols > 0) unpack_span(f, packed, cols / WN_GROUP % WN_SPAN_GROUPS, spans);
}

/* Three sums take turns, so that none waits for its last addition. */
typedef struct row_sums {
    row_sum next, second, last;
} row_sums;

INLINE row_sums take_turn(row_sums sums, row_sum added) {
    return (row_sums){sums.second, sums.last, added};
}

INLINE row_sums dot_span(format f, const uint8_t *packed, int groups, const wn_input_span *x, row_sums sums) {
    float scales[2][WN_SPAN_GROUPS];
    UNROLL for (int half = 0; half <= f.coding.halved; half++) {
        levels found = f.levels(packed, groups, half);
        store8(scales[half], found.scales * load8(x->scales));
        if (f.coding.top != WN_SIGNED_CODES || SIGNED_BIAS != 0)
            sums =
                take_turn(sums, add_products(sums.next, found.offsets, f.coding.halved ? x->half_sums[half] : x->sums));
    }
    __asm__("" : "+m"(scales)); /* a broadcast from memory is a mere load */
#define ADD_GROUP                                                                                              \
    sums = take_turn(sums, add_group(sums.next, f.codes(packed, g), x->codes + (size_t)g * WN_GROUP, f.coding, \
                                     &scales[0][g], &scales[f.coding.halved][g]))
    if (groups == WN_SPAN_GROUPS) {
        UNROLL for (int g = 0; g < WN_SPAN_GROUPS; g++) ADD_GROUP;
    } else {
        for (int g = 0; g < groups; g++) ADD_GROUP;
    }
    return sums;
}

INLINE void prefetch_ahead(format f, const uint8_t *packed) {
    if (f.span_bytes == sizeof(wn_weight_span)) return;
    UNROLL for (size_t at = 0; at < f.span_bytes; at += CACHE_LINE) __builtin_prefetch(packed + PREFETCH_BYTES + at);
}

INLINE float dot_row(format f, const uint8_t *packed, const wn_input_span *x, int cols) {
    row_sums sums = {{0}, {0}, {0}};
    for (; cols >= WN_SPAN; cols -= WN_SPAN, packed += f.span_bytes) {
        prefetch_ahead(f, packed);
        sums = dot_span(f, packed, WN_SPAN_GROUPS, x++, sums);
    }
    if (cols > 0) {
        prefetch_ahead(f, packed);
        sums = dot_span(f, packed, cols / WN_GROUP % WN_SPAN_GROUPS, x, sums);
    }
    return row_total(sums.next + sums.second + sums.last);
}

#define DEFINE_DOT(name, ...)                                                                                          \
    static void name(const void *rows, size_t row_bytes, int count, const wn_input_span *x, int cols, float *out) {    \
        for (int i = 0; i < count; i++) out[i] = dot_row(__VA_ARGS__, (const uint8_t *)rows + i * row_bytes, x, cols); \
    }

/* ---- Rows already unpacked are one more format ---- */

INLINE bytes32 unpacked_codes(const void *span, int g) {
    return load_bytes(((const wn_weight_span *)span)->codes + (size_t)g * WN_GROUP);
}

INLINE levels unpacked_levels(const void *span, int groups, int half) {
    (void)groups;
    const wn_weight_span *unpacked = span;
    return (levels){load8(unpacked->halves[half].scales), load8(unpacked->halves[half].offsets)};
}

#define UNPACKED(top, halved)                                                  \
    (format) {                                                                 \
        {top, halved}, sizeof(wn_weight_span), unpacked_codes, unpacked_levels \
    }
DEFINE_DOT(dot_signed, UNPACKED(WN_SIGNED_CODES, false))
DEFINE_DOT(dot_whole, UNPACKED(INT8_MAX, false))
DEFINE_DOT(dot_halved, UNPACKED(INT8_MAX, true))

static wn_dot_rows_fn *dot_unpacked(wn_coding coding) {
    if (coding.halved) return dot_halved;
    return coding.top == WN_SIGNED_CODES ? dot_signed : dot_whole;
}

static void expand(wn_coding coding, const wn_weight_span *span, int count, float *values) {
    bool is_signed = coding.top == WN_SIGNED_CODES;
    for (int first = 0; first < count; first += WN_GROUP) {
        uint8_t codes[WN_GROUP];
        store_bytes(codes, load_bytes(span->codes + first) ^ (uint8_t)(is_signed ? SIGNED_BIAS : 0));
        UNROLL for (int i = 0; i < WN_GROUP; i += LANES) {
            int half = coding.halved ? i / 16 : 0, g = first / WN_GROUP;
            float scale = span->halves[half].scales[g], offset = is_signed ? 0 : span->halves[half].offsets[g];
            store(values + first + i, multiply_add(load_int8(codes + i), splat(scale), splat(offset)));
        }
    }
}

/* ---- Each type ---- */

#define PACKED(name, suffix, top, halved)                                                             \
    (format) {                                                                                        \
        {top, halved}, (size_t)WN_SPAN / WN_##name##_VALUES *WN_##name##_BYTES, any_##suffix##_codes, \
            any_##suffix##_levels                                                                     \
    }

#define DEFINE_TYPE(name, suffix, top, halved)                                         \
    INLINE bytes32 any_##suffix##_codes(const void *span, int g) {                     \
        return suffix##_codes(span, g);                                                \
    }                                                                                  \
    INLINE levels any_##suffix##_levels(const void *span, int groups, int half) {      \
        return suffix##_levels(span, groups, half);                                    \
    }                                                                                  \
    static void unpack_##suffix(const void *blocks, int cols, wn_weight_span *spans) { \
        unpack_row(PACKED(name, suffix, top, halved), blocks, cols, spans);            \
    }                                                                                  \
    DEFINE_DOT(dot_##suffix, PACKED(name, suffix, top, halved))
BLOCK_CODINGS(DEFINE_TYPE)

#define FILL_TYPE(name, suffix, top, halved) \
    kernels->blocks[WN_##name] =             \
        (wn_block_kernels){{top, halved}, unpack_##suffix, dot_##suffix, dot_unpacked((wn_coding){top, halved})};

void FOR_ISA(wn_fill_blocks)(wn_cpu_kernels *kernels) {
    BLOCK_CODINGS(FILL_TYPE)
    kernels->expand = expand;
}
