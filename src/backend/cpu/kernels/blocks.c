/* Unpacking quantized rows, and their product with one input: written once, over block_types.h. */
#include "backend/cpu/kernels/block_types.h"

/* Always a constant, so that each kernel has its type's functions inlined. */
typedef struct format {
    wn_coding coding;
    size_t span_bytes;
    bool whole; /* a span is one block, so it is all there even if the row ends inside it */
    void (*notes)(const void *span, span_notes *notes);
    bytes32 (*codes)(const void *span, int g, const span_notes *notes);
    levels (*levels)(const void *span, int groups, int half);
} format;

/* Makes the compiler load what it has just stored: a broadcast or a lane from memory costs less than a shuffle. */
#define THROUGH_MEMORY(object) __asm__("" : "+m"(object))

INLINE void take_notes(format f, const uint8_t *packed, span_notes *notes) {
    if (!f.notes) return;
    f.notes(packed, notes);
    THROUGH_MEMORY(*notes);
}

INLINE void unpack_span(format f, const uint8_t *packed, int groups, wn_weight_span *span) {
    span_notes notes;
    take_notes(f, packed, &notes);
    UNROLL for (int half = 0; half <= f.coding.halved; half++) {
        levels found = f.levels(packed, groups, half);
        store8(span->halves[half].scales, found.scales);
        store8(span->halves[half].offsets, found.offsets);
    }
    if (groups == WN_SPAN_GROUPS) {
        UNROLL for (int g = 0; g < WN_SPAN_GROUPS; g++)
            store_bytes(span->codes + (size_t)g * WN_GROUP, f.codes(packed, g, &notes));
    } else {
        for (int g = 0; g < groups; g++) store_bytes(span->codes + (size_t)g * WN_GROUP, f.codes(packed, g, &notes));
    }
}

INLINE void unpack_row(format f, const uint8_t *packed, int cols, wn_weight_span *spans) {
    for (; cols >= (f.whole ? 1 : WN_SPAN); cols -= WN_SPAN, packed += f.span_bytes)
        unpack_span(f, packed, WN_SPAN_GROUPS, spans++);
    if (cols > 0) unpack_span(f, packed, cols / WN_GROUP % WN_SPAN_GROUPS, spans);
}

/* Two sums take turns, so that neither waits for its last addition. Groups past a row's end add zero to one or the
 * other, so it makes no difference whether they are skipped. */
typedef struct row_sums {
    row_sum next, last;
} row_sums;

INLINE row_sums take_turn(row_sums sums, row_sum added) {
    return (row_sums){sums.last, added};
}

INLINE row_sums dot_span(format f, const uint8_t *packed, int groups, const wn_input_span *x, row_sums sums) {
    if (f.span_bytes != sizeof(wn_weight_span)) prefetch_ahead(packed, f.span_bytes);
    span_notes notes;
    take_notes(f, packed, &notes);
    float scales[2 * WN_SPAN_GROUPS];
    UNROLL for (int half = 0; half <= f.coding.halved; half++) {
        levels found = f.levels(packed, groups, half);
        store8(scales + half * WN_SPAN_GROUPS, found.scales * load8(x->scales));
        if (f.coding.top != WN_SIGNED_CODES || SIGNED_BIAS != 0)
            sums =
                take_turn(sums, add_products(sums.next, found.offsets, f.coding.halved ? x->half_sums[half] : x->sums));
    }
    THROUGH_MEMORY(scales);
#define ADD_GROUP     \
    sums = take_turn( \
        sums, add_group(sums.next, f.codes(packed, g, &notes), x->codes + (size_t)g * WN_GROUP, f.coding, scales + g))
    if (groups == WN_SPAN_GROUPS) {
        UNROLL for (int g = 0; g < WN_SPAN_GROUPS; g++) ADD_GROUP;
    } else {
        for (int g = 0; g < groups; g++) ADD_GROUP;
    }
    return sums;
}

INLINE float dot_row(format f, const uint8_t *packed, const wn_input_span *x, int cols) {
    row_sums sums = {{0}, {0}};
    for (; cols >= (f.whole ? 1 : WN_SPAN); cols -= WN_SPAN, packed += f.span_bytes)
        sums = dot_span(f, packed, WN_SPAN_GROUPS, x++, sums);
    if (cols > 0) sums = dot_span(f, packed, cols / WN_GROUP % WN_SPAN_GROUPS, x, sums);
    return row_total(sums.next + sums.last);
}

#define DEFINE_DOT(name, ...)                                                                                          \
    static void name(const void *rows, size_t row_bytes, int count, const wn_input_span *x, int cols, float *out) {    \
        for (int i = 0; i < count; i++) out[i] = dot_row(__VA_ARGS__, (const uint8_t *)rows + i * row_bytes, x, cols); \
    }

/* ---- Rows already unpacked are one more format ---- */

INLINE bytes32 unpacked_codes(const void *span, int g, UNUSED const span_notes *notes) {
    return load_bytes(((const wn_weight_span *)span)->codes + (size_t)g * WN_GROUP);
}

INLINE levels unpacked_levels(const void *span, UNUSED int groups, int half) {
    const wn_weight_span *unpacked = span;
    return (levels){load8(unpacked->halves[half].scales), load8(unpacked->halves[half].offsets)};
}

#define UNPACKED(top, halved)                                                               \
    (format) {                                                                              \
        {top, halved}, sizeof(wn_weight_span), false, NULL, unpacked_codes, unpacked_levels \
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

#define PACKED(name, suffix, top, halved, noter)                                                                    \
    (format) {                                                                                                      \
        {top, halved}, (size_t)WN_SPAN / WN_##name##_VALUES *WN_##name##_BYTES, (int)WN_##name##_VALUES == WN_SPAN, \
            noter, any_##suffix##_codes, any_##suffix##_levels                                                      \
    }

#define DEFINE_TYPE(name, suffix, top, halved, noter)                                       \
    INLINE bytes32 any_##suffix##_codes(const void *span, int g, const span_notes *notes) { \
        return suffix##_codes(span, g, notes);                                              \
    }                                                                                       \
    INLINE levels any_##suffix##_levels(const void *span, int groups, int half) {           \
        return suffix##_levels(span, groups, half);                                         \
    }                                                                                       \
    static void unpack_##suffix(const void *blocks, int cols, wn_weight_span *spans) {      \
        unpack_row(PACKED(name, suffix, top, halved, noter), blocks, cols, spans);          \
    }                                                                                       \
    DEFINE_DOT(dot_##suffix, PACKED(name, suffix, top, halved, noter))
BLOCK_CODINGS(DEFINE_TYPE)

#define FILL_TYPE(name, suffix, top, halved, noter) \
    kernels->blocks[WN_##name] =                    \
        (wn_block_kernels){{top, halved}, unpack_##suffix, dot_##suffix, dot_unpacked((wn_coding){top, halved})};

void FOR_ISA(wn_fill_blocks)(wn_cpu_kernels *kernels) {
    BLOCK_CODINGS(FILL_TYPE)
    kernels->expand = expand;
}
