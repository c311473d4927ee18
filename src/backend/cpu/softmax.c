#include "backend/cpu/softmax.h"

#include <string.h>

/* Spare lanes repeat the last query. */
void wn_tile_start(wn_tile *tile, const wn_cpu_kernels *kernels, int queries, int dim, bool one_row, wn_query_fn *query,
                   void *context) {
    int panel = kernels->panel;
    tile->kernels = kernels, tile->panels = WN_CEIL_DIV(queries, panel);
    tile->dim = dim, tile->stride = dim + WN_TILE_STRIDE - WN_MAX_LATENT_DIM;
    for (int p = 0; p < tile->panels; p++) {
        wn_softmax_panel *softmax = &tile->softmax[p];
        for (int lane = 0; lane < panel; lane++) {
            softmax->positions[lane] =
                query(context, WN_MIN(p * panel + lane, queries - 1), tile->cells + lane * tile->stride);
            softmax->most[lane] = -INFINITY;
            softmax->total[lane] = 0;
        }
        kernels->transpose(tile->cells, tile->stride * sizeof(float), dim, tile->queries + p * panel * dim);
    }
    memset(tile->sums, 0, (size_t)tile->panels * panel * dim * sizeof(float));
    for (int cell = 0; cell < WN_TILE_CELLS; cell++) {
        tile->keys[cell] = tile->cells + cell * tile->stride;
        tile->values[cell] = tile->keys[cell] + (one_row ? 0 : WN_TILE_CELLS * tile->stride);
    }
    for (int i = 0; i < dim; i++) tile->value_columns[i] = tile->values[0] + i;
}

void wn_tile_add(wn_tile *tile, int first, int cells) {
    const wn_cpu_kernels *kernels = tile->kernels;
    int panel = kernels->panel, dim = tile->dim;
    for (int p = 0; p < tile->panels; p++) {
        int seen = WN_MIN(cells, tile->softmax[p].positions[panel - 1] + 1 - first), at = p * panel * dim;
        if (seen <= 0) continue;
        kernels->float_tile(&(wn_float_tile){.rows = (const float *const *)tile->keys,
                                             .count = seen,
                                             .depth = dim,
                                             .step = 1,
                                             .panel = tile->queries + at,
                                             .out = tile->scores,
                                             .out_stride = panel});
        kernels->soften_panel(&tile->softmax[p], tile->scores, first, seen, tile->sums + at, dim);
        kernels->float_tile(&(wn_float_tile){.rows = tile->value_columns,
                                             .count = dim,
                                             .depth = seen,
                                             .step = tile->stride,
                                             .panel = tile->scores,
                                             .out = tile->sums + at,
                                             .out_stride = panel,
                                             .accumulate = true});
    }
}

wn_softmax_sum wn_tile_result(const wn_tile *tile, int query, float *sums) {
    int panel = tile->kernels->panel, dim = tile->dim, p = query / panel, lane = query % panel;
    const float *column = tile->sums + p * panel * dim + lane;
    for (int i = 0; i < dim; i++, column += panel) sums[i] = *column;
    return (wn_softmax_sum){tile->softmax[p].most[lane], tile->softmax[p].total[lane]};
}

wn_softmax_sum wn_merge_partials(const wn_cpu_kernels *kernels, float *partials, int parts, int heads, int dim,
                                 int head, float *sums) {
    wn_softmax_sum whole = {-INFINITY, 0};
    size_t floats = wn_partial_floats(heads, dim);
    for (int p = 0; p < parts; p++)
        whole.most = WN_MAX(whole.most, wn_partial_at(partials + p * floats, heads, dim).most[head]);
    memset(sums, 0, dim * sizeof *sums);
    for (int p = 0; p < parts; p++) {
        wn_partial part = wn_partial_at(partials + p * floats, heads, dim);
        float fade = expf(part.most[head] - whole.most);
        kernels->add_scaled(part.sums + head * dim, fade, dim, sums);
        whole.total += fade * part.total[head];
    }
    return whole;
}
