/* The queries and keys of the two select ops. */
#include <string.h>

#include "backend/cpu/latents.h"
#include "backend/cpu/select.h"
#include "base/half.h"
#include "format/blocks/codebooks.h"
#include "format/blocks/layouts.h"

static void prepare_block_queries(const wn_step *step, const wn_selection *selection, int row, const wn_input *queries,
                                  size_t first) {
    const wn_select_blocks_op *op = selection->op;
    size_t heads = op->heads, dim = op->index.dim;
    wn_head_preparer preparer;
    wn_head_preparer_start(&preparer, step, &op->prep, op->index.dim);
    for (size_t head = 0; head < heads; head++)
        wn_prepare_head(&preparer, wn_floats(op->q, row * heads + head, dim), wn_step_row(step, row)->position,
                        queries->floats + (first + head) * dim);
}

static wn_slab block_keys(const wn_step *step, const wn_selection *selection, const wn_row *row, int first, int count,
                          void *spare) {
    (void)step, (void)spare;
    const wn_index_layout *index = &((const wn_select_blocks_op *)selection->op)->index;
    return (wn_slab){wn_row_page(row, first * index->block) + wn_index_key(index, first),
                     wn_stored_type(index->type),
                     first,
                     count,
                     index->dim * wn_cache_value_bytes(index->type),
                     false};
}

void wn_cpu_select_blocks(const wn_step *step, const wn_select_blocks_op *op) {
    wn_select(step, &(wn_selection){.op = op,
                                    .heads = op->heads,
                                    .dim = op->index.dim,
                                    .block = op->index.block,
                                    .top = op->top,
                                    .blocks = op->blocks,
                                    .shown = op->scores,
                                    .prepare = prepare_block_queries,
                                    .keys = block_keys});
}

/* A group of a packed FP4 row is an MXFP4 block whose even values come first. With queries in the same order, the
 * 8-bit product serves, and rounds nothing. */
static void code_query(const wn_latent_format *format, const uint8_t *packed, wn_input_span *spans) {
    const uint8_t *scales = packed + wn_latent_scales(format);
    memset(spans, 0, WN_CEIL_DIV(format->dim, WN_SPAN) * sizeof *spans);
    for (int group = 0; group < format->dim / WN_GROUP; group++, packed += WN_GROUP / 2) {
        wn_input_span *span = &spans[group / WN_SPAN_GROUPS];
        int g = group % WN_SPAN_GROUPS, sum = 0;
        int8_t *codes = span->codes + g * WN_GROUP;
        for (int j = 0; j < WN_GROUP / 2; j++) {
            sum += codes[j] = wn_mxfp4_values[packed[j] & 15];
            sum += codes[j + WN_GROUP / 2] = wn_mxfp4_values[packed[j] >> 4];
        }
        span->scales[g] = wn_bits_float(wn_mxfp4_scale_bits(scales[group]));
        span->sums[g] = span->scales[g] * (float)sum;
    }
}

static void key_to_blocks(const wn_latent_format *format, const uint8_t *packed, wn_block_mxfp4 *blocks) {
    const uint8_t *scales = packed + wn_latent_scales(format);
    for (int g = 0; g < format->dim / WN_GROUP; g++, packed += sizeof blocks->qs) {
        blocks[g].e = scales[g];
        memcpy(blocks[g].qs, packed, sizeof blocks->qs);
    }
}

static void prepare_latent_queries(const wn_step *step, const wn_selection *selection, int row, const wn_input *queries,
                                   size_t first) {
    const wn_select_latents_op *op = selection->op;
    size_t heads = op->heads, dim = op->keys.format.dim;
    wn_latent_coder coder;
    wn_latent_coder_start(&coder, step, &op->keys.format, op->frequencies);
    for (size_t head = 0; head < heads; head++) {
        float query[WN_MAX_LATENT_DIM], stored[WN_MAX_LATENT_DIM];
        memcpy(query, wn_floats(op->q, row * heads + head, dim), dim * sizeof *query);
        wn_turn_latent(&coder, wn_step_row(step, row)->position, query);
        wn_store_latent(&coder, query, stored);
        if (selection->coded)
            code_query(coder.format, (const uint8_t *)stored,
                       queries->spans + (first + head) * WN_CEIL_DIV(dim, WN_SPAN));
        else
            wn_load_latent(wn_kernels_of(step), coder.format, stored, queries->floats + (first + head) * dim);
    }
}

static wn_slab latent_keys(const wn_step *step, const wn_selection *selection, const wn_row *row, int first, int count,
                           void *spare) {
    const wn_latent_layout *keys = &((const wn_select_latents_op *)selection->op)->keys;
    const wn_latent_format *format = &keys->format;
    const uint8_t *stored = wn_latent_row(keys, row, first);
    size_t stored_bytes = wn_latent_bytes(format);
    if (format->storage != WN_LATENT_PACKED)
        return (wn_slab){stored, wn_latent_type(format), first, count, stored_bytes, false};

    wn_type type = selection->coded ? WN_MXFP4 : WN_F32;
    size_t row_bytes = wn_type_bytes(type, format->dim);
    for (int i = 0; i < count; i++, stored += stored_bytes) {
        void *key = (uint8_t *)spare + i * row_bytes;
        if (selection->coded)
            key_to_blocks(format, stored, key);
        else
            wn_load_latent(wn_kernels_of(step), format, stored, key);
    }
    return (wn_slab){spare, type, first, count, row_bytes, false};
}

void wn_cpu_select_latents(const wn_step *step, const wn_select_latents_op *op) {
    const wn_latent_format *format = &op->keys.format;
    wn_select(step, &(wn_selection){.op = op,
                                    .heads = op->heads,
                                    .dim = format->dim,
                                    .block = op->keys.block,
                                    .top = op->top,
                                    .coded = format->storage == WN_LATENT_PACKED && format->rounding == WN_ROUND_FP4,
                                    .weights = op->weights,
                                    .blocks = op->blocks,
                                    .shown = op->scores,
                                    .prepare = prepare_latent_queries,
                                    .keys = latent_keys});
}
