/* Where each weight lives, and how it gets there. A device that shares the RAM uses matrices where the file is mapped.
 * Otherwise they are copied: dense ones side by side, and each expert's three into one slot. */
#include <stdlib.h>
#include <string.h>

#include "engine/lookup.h"

static bool stays_mapped(const wn_engine *engine, const wn_tensor *tensor) {
    return engine->backend->shares_ram && tensor->data;
}

static bool dense_stays_mapped(const wn_engine *engine, const wn_dense *dense) {
    return dense->use != WN_USE_VECTOR && stays_mapped(engine, dense->slice.tensor);
}

static int expert_layers(const wn_network *network) {
    return network->experts ? network->layers : 0;
}

/* ---- Placing ---- */

static wn_ref place_mapped(wn_engine *engine, wn_slice slice) {
    wn_buffer *buffer = &engine->mapped[engine->mapped_count++];
    const uint8_t *start = slice.tensor->data + slice.first * slice.tensor->row_bytes;
    *buffer = (wn_buffer){.kind = WN_MEMORY_MAPPED, .bytes = wn_slice_bytes(slice), .host = (uint8_t *)start};
    return (wn_ref){buffer, 0};
}

static wn_ref place_copy(wn_buffer *buffer, size_t *end, size_t bytes) {
    wn_ref home = {buffer, *end};
    *end += WN_ROUND_UP(bytes, WN_ALIGN);
    return home;
}

/* One layer's experts take the first mapped buffers: one for each matrix, spanning all the experts. */
static void place_experts(wn_engine *engine, int layer) {
    const wn_network *network = engine->network;
    for (int matrix = 0; matrix < WN_EXPERT_MATRICES; matrix++) {
        wn_slice all = wn_expert_slice(network, layer, 0, matrix);
        size_t bytes = wn_slice_bytes(all), slot_bytes = WN_ROUND_UP(bytes, WN_ALIGN);
        bool mapped = stays_mapped(engine, all.tensor);
        engine->plan.experts += network->experts * (mapped ? bytes : slot_bytes);
        all.rows += (network->experts - 1) * network->expert_matrices[layer][matrix].stride;
        if (mapped)
            place_mapped(engine, all);
        else
            engine->experts.bytes += network->experts * slot_bytes;
    }
}

bool wn_weights_place(wn_engine *engine, winnow_error *error) {
    const wn_network *network = engine->network;
    size_t layers = expert_layers(network);
    engine->mapped = wn_calloc(network->dense_count + layers * WN_EXPERT_MATRICES, sizeof *engine->mapped, error);
    if (!engine->mapped) return false;
    for (size_t layer = 0; layer < layers; layer++) place_experts(engine, (int)layer);
    engine->expert_table.bytes = layers * network->experts * sizeof(wn_expert_slot);

    for (const wn_dense *dense = network->dense; dense < network->dense + network->dense_count; dense++) {
        bool mapped = dense_stays_mapped(engine, dense);
        *dense->home = mapped ? place_mapped(engine, dense->slice)
                              : place_copy(&engine->dense, &engine->dense.bytes, dense->bytes);
        engine->plan.dense += mapped ? dense->bytes : WN_ROUND_UP(dense->bytes, WN_ALIGN);
    }
    const wn_tensor *table = network->lookup.table;
    if (table && table->data) engine->plan.on_disk = table->rows * table->row_bytes;
    return true;
}

/* ---- Copying ---- */

enum { PIECE_BYTES = 1 << 20, MAX_PIECES = 1024, WINDOW_BYTES = WN_LOAD_STAGING / 2 };

/* One task's worth of reading: rows of a tensor, or else `bytes` at `from`. */
typedef struct piece {
    wn_slice slice;
    const void *from;
    size_t bytes, offset;
} piece;

/* Fills buffers in order, a window at a time. The threads fill one half of the staging memory while the other travels.
 */
typedef struct loader {
    wn_engine *engine;
    const winnow_monitor *monitor;
    winnow_error *error;
    bool failed;
    uint64_t done, total;
    wn_buffer staging;
    size_t half;
    const wn_buffer *target;
    uint8_t *window; /* where the first piece goes */
    piece pieces[MAX_PIECES];
    int count;
} loader;

static void advance(loader *l, size_t bytes) {
    l->done = WN_MIN(l->done + bytes, l->total);
    l->failed = l->failed || !wn_progress(l->monitor, WINNOW_STAGE_LOAD, l->done, l->total, l->error);
}

static void read_piece(void *context, int task, int thread) {
    (void)thread;
    const loader *l = context;
    const piece *p = &l->pieces[task];
    uint8_t *to = l->window + (p->offset - l->pieces[0].offset);
    if (p->from)
        memcpy(to, p->from, p->bytes);
    else
        wn_tensor_read(p->slice.tensor, p->slice.first, p->slice.rows, to, NULL);
}

static void flush(loader *l) {
    if (l->count && !l->failed) {
        wn_backend *backend = l->engine->backend;
        size_t start = l->pieces[0].offset,
               bytes = l->pieces[l->count - 1].offset + l->pieces[l->count - 1].bytes - start;
        l->window = l->target->host ? l->target->host + start : l->staging.host + l->half;
        wn_pool_run(l->engine->pool, l->count, read_piece, l);
        l->failed = !wn_backend_wait(backend, l->error);
        if (!l->target->host)
            backend->device.copy(backend, (wn_ref){l->target, start}, (wn_ref){&l->staging, l->half}, bytes);
        l->half = WINDOW_BYTES - l->half;
        advance(l, bytes);
    }
    l->count = 0;
}

static void add_piece(loader *l, wn_ref to, piece p) {
    p.offset = to.offset;
    if (l->count &&
        (to.buffer != l->target || l->count == MAX_PIECES || p.offset + p.bytes - l->pieces[0].offset > WINDOW_BYTES))
        flush(l);
    l->target = to.buffer;
    l->pieces[l->count++] = p;
}

static void add_slice(loader *l, wn_ref to, wn_slice slice) {
    size_t row_bytes = slice.tensor->row_bytes, rows = WN_MAX(PIECE_BYTES / row_bytes, 1);
    for (size_t row = 0; row < slice.rows; row += rows) {
        wn_slice part = {slice.tensor, slice.first + row, WN_MIN(rows, slice.rows - row)};
        add_piece(l, wn_ref_at(to, row * row_bytes), (piece){.slice = part, .bytes = wn_slice_bytes(part)});
    }
}

/* `from` may be freed on return. */
static void send_bytes(loader *l, wn_ref to, const void *from, size_t bytes) {
    for (size_t at = 0; at < bytes; at += PIECE_BYTES)
        add_piece(l, wn_ref_at(to, at),
                  (piece){.from = (const uint8_t *)from + at, .bytes = WN_MIN(PIECE_BYTES, bytes - at)});
    flush(l);
}

static void *allocate(loader *l, size_t bytes) {
    void *memory = l->failed ? NULL : wn_calloc(1, bytes, l->error);
    l->failed = !memory;
    return memory;
}

static void send_widened(loader *l, const wn_dense *dense) {
    float *values = allocate(l, dense->bytes + wn_slice_bytes(dense->slice));
    if (!values) return;
    size_t count = dense->bytes / sizeof *values;
    wn_tensor_read(dense->slice.tensor, dense->slice.first, dense->slice.rows, values + count, NULL);
    wn_unpack(dense->slice.tensor->type, values + count, count, values);
    send_bytes(l, *dense->home, values, dense->bytes);
    free(values);
}

static void load_dense(loader *l) {
    const wn_network *network = l->engine->network;
    for (const wn_dense *dense = network->dense; dense < network->dense + network->dense_count; dense++) {
        if (dense->values)
            send_bytes(l, *dense->home, dense->values, dense->bytes);
        else if (dense->use == WN_USE_VECTOR && dense->slice.tensor->type != WN_F32)
            send_widened(l, dense);
        else if (!dense_stays_mapped(l->engine, dense))
            add_slice(l, *dense->home, dense->slice);
    }
}

static void load_experts(loader *l) {
    wn_engine *engine = l->engine;
    const wn_network *network = engine->network;
    wn_expert_slot *table = allocate(l, engine->expert_table.bytes);
    size_t end = 0;
    for (int slot = 0; !l->failed && slot < expert_layers(network) * network->experts; slot++) {
        int layer = slot / network->experts;
        wn_address at[WN_EXPERT_MATRICES];
        for (int matrix = 0; matrix < WN_EXPERT_MATRICES; matrix++) {
            wn_slice slice = wn_expert_slice(network, layer, slot % network->experts, matrix);
            wn_ref home;
            if (stays_mapped(engine, slice.tensor)) {
                size_t rows_in = slice.first - wn_expert_slice(network, layer, 0, matrix).first;
                home =
                    (wn_ref){&engine->mapped[layer * WN_EXPERT_MATRICES + matrix], rows_in * slice.tensor->row_bytes};
            } else {
                home = place_copy(&engine->experts, &end, wn_slice_bytes(slice));
                add_slice(l, home, slice);
            }
            at[matrix] = wn_ref_address(home);
        }
        table[slot] = (wn_expert_slot){at[WN_EXPERT_GATE], at[WN_EXPERT_UP], at[WN_EXPERT_DOWN]};
    }
    if (table) send_bytes(l, (wn_ref){&engine->expert_table, 0}, table, engine->expert_table.bytes);
    free(table);
}

/* Brings mapped weights in now, in order and with progress, rather than by scattered faults under the first prompt. */
static void touch_mapped(loader *l) {
    for (const wn_buffer *buffer = l->engine->mapped; buffer < l->engine->mapped + l->engine->mapped_count; buffer++) {
        for (size_t start = 0; !l->failed && start < buffer->bytes; start += WINDOW_BYTES) {
            size_t bytes = WN_MIN(WINDOW_BYTES, buffer->bytes - start);
            for (size_t at = 0; at < bytes; at += 4096) (void)((const volatile uint8_t *)buffer->host)[start + at];
            advance(l, bytes);
        }
    }
}

bool wn_weights_load(wn_engine *engine, const winnow_monitor *monitor, winnow_error *error) {
    wn_backend *backend = engine->backend;
    loader l = {.engine = engine,
                .monitor = monitor,
                .error = error,
                .total = engine->plan.dense + engine->plan.experts,
                .staging = {.kind = WN_MEMORY_STAGING, .bytes = WN_LOAD_STAGING}};
    if (!backend->shares_ram && !backend->device.allocate(backend, &l.staging, error)) return false;
    load_dense(&l);
    load_experts(&l);
    flush(&l);
    touch_mapped(&l);
    advance(&l, l.total);
    bool arrived = wn_backend_wait(backend, l.failed ? NULL : error);
    backend->device.release(backend, &l.staging);
    return arrived && !l.failed && wn_lookup_open(engine, error);
}
