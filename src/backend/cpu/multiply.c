#include "backend/cpu/multiply.h"

#include <string.h>

enum {
    PANEL_CODE_SPANS = 64, /* over all of a panel's rows: 24 KiB, which stays in the first cache */
    DECODE_SLAB = WN_GROUP,
    BF16_PIECE = 2 * WN_SPAN, /* columns, which fill the workspace's panel */
};

/* What a product on matrix units keeps in the workspace's rows. */
typedef struct matrix_memory {
    wn_weight_span unpacked[WN_MAX_PANEL], codes[WN_MAX_PANEL]; /* pack_codes goes through the first */
    uint16_t stored[WN_MAX_PANEL][WN_SPAN];
    uint16_t inputs[2][WN_MAX_BATCH][BF16_PIECE | WN_GROUP];
} matrix_memory;

/* ---- Tiling ---- */

wn_tiling wn_tiling_of(const wn_step *step, int weight_rows) {
    wn_method method = wn_method_for(step, step->rows);
    if (method == WN_BY_ROWS) return (wn_tiling){DECODE_SLAB, step->rows, 1, method};
    /* Each batch unpacks the weights again, so batches shrink only to give every thread a few items. */
    int wanted = 4 * (wn_pool_threads(wn_cpu_of(step)->pool) - 1), slabs = WN_CEIL_DIV(weight_rows, WN_SLAB);
    int batches = WN_MAX(WN_CEIL_DIV(step->rows, WN_MAX_BATCH), WN_MIN(WN_CEIL_DIV(wanted, slabs), step->rows / 32));
    int batch = WN_ROUND_UP(WN_CEIL_DIV(step->rows, batches), 8);
    return (wn_tiling){WN_SLAB, batch, WN_CEIL_DIV(step->rows, batch), method};
}

wn_batch wn_tiling_batch(const wn_step *step, const wn_tiling *tiling, const wn_input *input, int index) {
    int first = index * tiling->batch;
    return (wn_batch){
        .input = input, .first = first, .count = WN_MIN(tiling->batch, step->rows - first), .method = tiling->method};
}

wn_per_thread wn_workspaces_take(wn_step *step, int cols) {
    size_t floats = WN_MAX(WN_QUAD * wn_span_count(cols), WN_MAX_PANEL) * WN_SPAN;
    if (wn_method_for(step, step->rows) == WN_BY_MATRICES)
        floats = WN_MAX(floats, sizeof(matrix_memory) / sizeof(float));
    return wn_per_thread_take(step, sizeof(wn_workspace) + floats * sizeof(float));
}

/* ---- Products ---- */

typedef struct product {
    const wn_cpu_kernels *kernels;
    const wn_block_kernels *blocks;
    const wn_slab *slab;
    int cols, inputs;
    wn_workspace *work;
    float (*out)[WN_SLAB];
} product;

/* Tiles have a fixed number of rows: past its end, a slab repeats its last. */
static const uint8_t *slab_row(const wn_slab *slab, int row) {
    return slab->data + WN_MIN(row, slab->rows - 1) * slab->row_bytes;
}

static void prefetch(uintptr_t start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch(wn_pointer(start + at), 0, 2);
}

/* With several inputs, later rows travel while this one is multiplied. */
static void dot_codes(const product *p, const wn_input_span *const *x) {
    const wn_slab *slab = p->slab;
    if (p->inputs == 1 || !p->blocks->shares_unpacking) {
        for (int i = 0; i < p->inputs; i++)
            p->blocks->dot(slab->data, slab->row_bytes, slab->rows, x[i], p->cols, p->out[i]);
        return;
    }
    wn_weight_span *unpacked = (wn_weight_span *)p->work->rows;
    for (int j = 0; j < slab->rows; j++) {
        p->blocks->unpack(slab_row(slab, j), p->cols, unpacked);
        prefetch((uintptr_t)slab_row(slab, j) + WN_MAX(slab->row_bytes, WN_STREAM_AHEAD), slab->row_bytes);
        p->kernels->dot_unpacked(p->blocks->coding, unpacked, x, p->inputs, p->cols, &p->out[0][j]);
    }
}

/* A panel's piece of a row is too short for the processor to see a stream in it, so the next piece is asked for:
 * the same columns a panel further down, or else the next columns at the top. */
static void prefetch_next_piece(const product *p, int row, size_t skipped, size_t bytes) {
    row += p->kernels->panel;
    if (row >= p->slab->rows) row %= p->kernels->panel, skipped += bytes;
    if (skipped >= p->slab->row_bytes) row += p->slab->rows, skipped = 0;
    prefetch((uintptr_t)p->slab->data + row * p->slab->row_bytes + skipped, bytes);
}

static void pack_codes(const product *p, int first, int col, int cols, void *panel) {
    wn_weight_span *unpacked = (wn_weight_span *)p->work->rows;
    size_t spans = wn_span_count(cols), span_bytes = wn_type_bytes(p->slab->type, WN_SPAN),
           skipped = col / WN_SPAN * span_bytes;
    for (int j = 0; j < p->kernels->panel; j++) {
        prefetch_next_piece(p, first + j, skipped, spans * span_bytes);
        p->blocks->unpack(slab_row(p->slab, first + j) + skipped, cols, unpacked + j * spans);
    }
    int words = WN_SPAN_WORDS - (p->blocks->coding.halved ? 0 : 2 * WN_SPAN_GROUPS);
    for (size_t s = 0; s < spans; s++)
        p->kernels->transpose(unpacked + s, spans * sizeof *unpacked, words,
                              (wn_weight_span *)panel + s * p->kernels->panel);
}

static void tile_codes(const product *p, const wn_input_span *const *x) {
    int panel = p->kernels->panel, piece = PANEL_CODE_SPANS / panel * WN_SPAN;
    memset(p->out, 0, p->inputs * sizeof *p->out);
    for (int col = 0; col < p->cols; col += piece) {
        int cols = WN_MIN(piece, p->cols - col);
        for (int first = 0; first < p->slab->rows; first += panel) {
            pack_codes(p, first, col, cols, p->work->panel);
            p->kernels->code_tile(p->blocks->coding, p->work->panel, x, p->inputs, col / WN_SPAN, cols,
                                  &p->out[0][first]);
        }
    }
}

static void unpack_floats(const product *p, const uint8_t *packed, int cols, float *values) {
    wn_type type = p->slab->type;
    if (wn_is_float(type)) {
        p->kernels->widen(type, packed, cols, values);
        return;
    }
    for (int col = 0; col < cols; col += WN_SPAN) {
        wn_weight_span span;
        int count = WN_MIN(WN_SPAN, cols - col);
        p->blocks->unpack(packed + wn_type_bytes(type, col), count, &span);
        p->kernels->expand(p->blocks->coding, &span, count, values + col);
    }
}

static void dot_floats(const product *p, const float *const *x) {
    const wn_slab *slab = p->slab;
    const void *rows[WN_SLAB + WN_QUAD];
    if (wn_is_float(slab->type)) {
        int filled = WN_ROUND_UP(slab->rows, WN_QUAD);
        for (int j = 0; j < filled; j++) rows[j] = slab_row(slab, j);
        for (int j = filled; j < filled + WN_QUAD; j++)
            rows[j] = wn_pointer((uintptr_t)slab->data + j * slab->row_bytes);
        p->kernels->dot_floats(&(wn_float_rows){slab->type, slab->rows, p->cols, rows, rows + WN_QUAD}, x, p->inputs,
                               p->out[0]);
        return;
    }
    for (int first = 0; first < slab->rows; first += WN_QUAD) {
        for (size_t j = 0; j < WN_QUAD; j++) {
            rows[j] = p->work->rows + j * p->cols;
            unpack_floats(p, slab_row(slab, first + (int)j), p->cols, p->work->rows + j * p->cols);
        }
        p->kernels->dot_floats(&(wn_float_rows){WN_F32, WN_QUAD, p->cols, rows, rows}, x, p->inputs, &p->out[0][first]);
    }
}

static void tile_floats(const product *p, const float *const *x) {
    int panel = p->kernels->panel;
    for (int col = 0; col < p->cols; col += WN_SPAN) {
        int cols = WN_MIN(WN_SPAN, p->cols - col);
        size_t span_bytes = wn_type_bytes(p->slab->type, WN_SPAN), skipped = col / WN_SPAN * span_bytes;
        for (int first = 0; first < p->slab->rows; first += panel) {
            for (int j = 0; j < panel; j++) {
                prefetch_next_piece(p, first + j, skipped, span_bytes);
                unpack_floats(p, slab_row(p->slab, first + j) + skipped, cols, &p->work->rows[j * cols]);
            }
            p->kernels->transpose(p->work->rows, cols * sizeof(float), cols, p->work->panel);
            p->kernels->float_tile(&(wn_float_tile){.rows = x,
                                                    .count = p->inputs,
                                                    .depth = cols,
                                                    .first = col,
                                                    .step = 1,
                                                    .panel = p->work->panel,
                                                    .out = &p->out[0][first],
                                                    .out_stride = WN_SLAB,
                                                    .accumulate = col > 0});
        }
    }
}

static size_t input_row(const wn_batch *batch, int i) {
    size_t row = batch->picks ? batch->picks[batch->first + i] : batch->first + i;
    return batch->groups ? row * batch->groups + batch->group : row;
}

/* These two turn up to a span of each of a panel's rows into the pairs that matrix units take. */
static void pair_codes(const product *p, int first, int col, int cols, void *pairs) {
    matrix_memory *memory = (matrix_memory *)p->work->rows;
    pack_codes(p, first, col, cols, memory->codes);
    p->kernels->expand_panel(p->blocks->coding, memory->codes, cols, pairs);
}

static void pair_stored(const product *p, int first, int col, int cols, void *pairs) {
    matrix_memory *memory = (matrix_memory *)p->work->rows;
    size_t skipped = col * sizeof(uint16_t), bytes = cols * sizeof(uint16_t);
    for (int j = 0; j < p->kernels->panel; j++) {
        prefetch_next_piece(p, first + j, skipped, bytes);
        memcpy(memory->stored[j], slab_row(p->slab, first + j) + skipped, bytes);
    }
    p->kernels->transpose(memory->stored, sizeof *memory->stored, cols / 2, pairs);
}

/* Matrix units need evenly spaced inputs, so those that are picked are copied. */
static wn_bf16_tile tile_of_inputs(const product *p, const wn_batch *batch, int part, int col) {
    size_t stride = wn_bf16_stride(p->cols);
    const uint16_t *rows = batch->input->bf16[part] + col;
    wn_bf16_tile tile = {.rows = rows + input_row(batch, 0) * stride,
                         .stride = stride * WN_MAX(batch->groups, 1),
                         .count = p->inputs,
                         .depth = WN_MIN(BF16_PIECE, p->cols - col),
                         .panel = p->work->panel};
    if (!batch->picks) return tile;
    matrix_memory *memory = (matrix_memory *)p->work->rows;
    for (int i = 0; i < p->inputs; i++)
        memcpy(memory->inputs[part][i], rows + input_row(batch, i) * stride, tile.depth * sizeof *rows);
    tile.rows = memory->inputs[part][0], tile.stride = WN_COUNT(memory->inputs[part][0]);
    return tile;
}

/* BF16 weights are exact, so their inputs come in two parts and stay nearly so. */
static void tile_bf16(const product *p, const wn_batch *batch) {
    int parts = p->slab->type == WN_BF16 ? 2 : 1;
    void (*pair)(const product *, int, int, int, void *) = p->slab->type == WN_BF16 ? pair_stored : pair_codes;
    memset(p->out, 0, p->inputs * sizeof *p->out);
    for (int col = 0; col < p->cols; col += BF16_PIECE) {
        wn_bf16_tile tiles[2];
        for (int part = 0; part < parts; part++) tiles[part] = tile_of_inputs(p, batch, part, col);
        for (int first = 0; first < p->slab->rows; first += p->kernels->panel) {
            for (int done = 0; done < tiles->depth; done += WN_SPAN)
                pair(p, first, col + done, WN_MIN(WN_SPAN, tiles->depth - done),
                     &p->work->panel[done / 2 * p->kernels->panel]);
            for (wn_bf16_tile *tile = tiles; tile < tiles + parts; tile++) {
                tile->out = &p->out[0][first];
                p->kernels->bf16_tile(tile);
            }
        }
    }
}

void wn_multiply(const wn_cpu *cpu, const wn_slab *slab, const wn_batch *batch, wn_workspace *work, wn_results out) {
    const wn_input *input = batch->input;
    product p = {&cpu->kernels, &cpu->kernels.blocks[slab->type], slab, input->cols, batch->count, work, out};
    bool tiled = batch->method != WN_BY_ROWS && !slab->narrow;
    if (batch->count <= 0) return;
    if (tiled && batch->method == WN_BY_MATRICES && input->bf16[0] && wn_suits_matrices(slab->type)) {
        tile_bf16(&p, batch);
    } else if (input->spans && !wn_is_float(slab->type)) {
        const wn_input_span *x[WN_MAX_BATCH];
        for (int i = 0; i < batch->count; i++) x[i] = input->spans + input_row(batch, i) * wn_span_count(input->cols);
        (tiled ? tile_codes : dot_codes)(&p, x);
    } else {
        const float *x[WN_MAX_BATCH];
        for (int i = 0; i < batch->count; i++) x[i] = input->floats + input_row(batch, i) * input->cols;
        (tiled ? tile_floats : dot_floats)(&p, x);
    }
}
