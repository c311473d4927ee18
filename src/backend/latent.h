/* Latent rows: one row that is key and value for all heads, as DeepSeek keeps for a token or for a block of tokens. */
#ifndef WN_BACKEND_LATENT_H
#define WN_BACKEND_LATENT_H

#include "backend/step.h"

/* The rounding that a model was trained with. A group's scale is the least power of two that brings its largest
 * magnitude (or a floor, if that is larger) within the format's range. Values round to nearest, ties to even. */
typedef enum wn_rounding {
    WN_ROUND_NONE,
    WN_ROUND_FP8, /* E4M3 (up to 448) in groups of 64, with a floor of 1e-4; the rotated values become BF16 */
    WN_ROUND_FP4, /* a Walsh-Hadamard transform over sqrt(dim), then E2M1 (up to 6) in groups of 32; floor 6 * 2^-126 */
} wn_rounding;

enum { WN_FP8_GROUP = 64, WN_FP4_GROUP = 32, WN_MAX_LATENT_DIM = 512 };

/* Packing needs a rounding, and loses nothing after it. A scale is stored as its exponent plus 127.
 *
 *     FP8: e4m3[dim - rotated], bf16[rotated], scales[(dim - rotated) / 64]
 *     FP4: e2m1[dim], value 2j in the low half of byte j; scales[dim / 32]
 *
 * Zeros follow, up to a multiple of 16 bytes. */
typedef enum wn_latent_storage { WN_LATENT_F32, WN_LATENT_F16, WN_LATENT_PACKED } wn_latent_storage;

typedef struct wn_latent_format {
    wn_latent_storage storage;
    wn_rounding rounding;
    int dim;     /* a multiple of 64; a power of two, for FP4 */
    int rotated; /* the last values of a row turn with its position, as adjacent pairs; a multiple of 64 */
} wn_latent_format;

/* Where a packed row's scales start. */
WN_INLINE int wn_latent_scales(const wn_latent_format *format) {
    return format->rounding == WN_ROUND_FP8 ? format->dim + format->rotated : format->dim / 2;
}

WN_INLINE size_t wn_latent_bytes(const wn_latent_format *format) {
    if (format->storage != WN_LATENT_PACKED) return (size_t)format->dim * (format->storage == WN_LATENT_F32 ? 4 : 2);
    int groups =
        format->rounding == WN_ROUND_FP8 ? (format->dim - format->rotated) / WN_FP8_GROUP : format->dim / WN_FP4_GROUP;
    return WN_ROUND_UP(wn_latent_scales(format) + groups, 16);
}

/* One row for each block of tokens, within a page: [WN_PAGE_TOKENS / block]. */
typedef struct wn_latent_layout {
    wn_latent_format format;
    int block; /* a power of two from 2 to 128 */
    size_t rows;
} wn_latent_layout;

/* The row of block `index`. */
WN_INLINE uint8_t *wn_latent_row(const wn_latent_layout *layout, const wn_row *row, int index) {
    size_t within = (size_t)(index % (WN_PAGE_TOKENS / layout->block)) * wn_latent_bytes(&layout->format);
    return wn_row_page(row, index * layout->block) + layout->rows + within;
}

/* A part of the fixed state that holds the last `capacity` rows of some input, position p's in slot p mod capacity.
 * Unlike a history it never shifts. What a row saves is the ring from before its run, overlaid with the run so far. */
typedef struct wn_ring {
    size_t offset;
    int capacity;
} wn_ring;

#endif
