/* Attention's running softmax: over a tile of queries, and merged from parts. */
#ifndef WN_BACKEND_CPU_SOFTMAX_H
#define WN_BACKEND_CPU_SOFTMAX_H

#include "backend/cpu/cpu.h"

/* ---- Tiles ----
 *
 * Queries lie across the lanes, so that keys and values are broadcast as they are stored and the softmax never crosses
 * lanes. The caller widens each chunk of cells once, for all the queries. */

enum {
    WN_TILE_QUERIES = 128,
    WN_TILE_CELLS = 96,
    WN_TILE_STRIDE = WN_MAX_LATENT_DIM + 16, /* at most; the padding keeps a column from falling in a few cache sets */
};

typedef struct wn_tile {
    wn_softmax_panel softmax[WN_TILE_QUERIES / 8];
    float queries[WN_TILE_QUERIES * WN_MAX_LATENT_DIM], sums[WN_TILE_QUERIES * WN_MAX_LATENT_DIM]; /* as panels */
    float scores[WN_TILE_CELLS * WN_MAX_PANEL], cells[2 * WN_TILE_CELLS * WN_TILE_STRIDE];
    float *keys[WN_TILE_CELLS], *values[WN_TILE_CELLS]; /* where the caller puts a chunk */
    const float *value_columns[WN_MAX_LATENT_DIM];
    const wn_cpu_kernels *kernels;
    int panels, dim, stride;
} wn_tile;

/* Writes a query, already scaled, and returns the last cell that it sees. That must not fall as `query` rises. */
typedef int wn_query_fn(void *context, int query, float *out);

/* With `one_row`, a cell's key is its value too. */
void wn_tile_start(wn_tile *tile, const wn_cpu_kernels *kernels, int queries, int dim, bool one_row, wn_query_fn *query,
                   void *context);
void wn_tile_add(wn_tile *tile, int first, int cells);

/* ---- Parts ---- */

/* For each of some heads: the largest score, the total of exp(score - most), and the values summed with those. */
typedef struct wn_partial {
    float *sums; /* [heads][dim] */
    float *most, *total;
} wn_partial;

static inline size_t wn_partial_floats(int heads, int dim) {
    return (size_t)heads * dim + WN_ROUND_UP(2 * heads, 16);
}

static inline wn_partial wn_partial_at(float *start, int heads, int dim) {
    float *most = start + heads * dim;
    return (wn_partial){start, most, most + heads};
}

/* One head's, with its sums elsewhere. */
typedef struct wn_softmax_sum {
    float most, total;
} wn_softmax_sum;

wn_softmax_sum wn_tile_result(const wn_tile *tile, int query, float *sums);

/* One head of `parts` partials that lie one after another. */
wn_softmax_sum wn_merge_partials(const wn_cpu_kernels *kernels, float *partials, int parts, int heads, int dim,
                                 int head, float *sums);

/* In decoding, a row's cells are cut into parts for threads to share, by their number alone. */
static inline int wn_part_size(int cells, int most_parts, int unit) {
    return WN_ROUND_UP(WN_CEIL_DIV(cells, most_parts), unit);
}

#endif
