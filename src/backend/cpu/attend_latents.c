/* Attention over latent rows. All heads share a row's cells, so each row is a tile by itself. */
#include "backend/cpu/latents.h"
#include "backend/cpu/softmax.h"

enum { MAX_PARTS = 8 };

typedef struct latent_job {
    const wn_step *step;
    const wn_attend_latents_op *op;
    uint8_t *stored; /* the step's own rows */
    wn_ring_input window;
    wn_per_thread work;
    int tiles, parts;
    float *partials; /* decoding only: [rows][parts] */
} latent_job;

/* A row's cells: its window, the newest first, and then its blocks. */
typedef struct reader {
    const latent_job *job;
    int row, position, first_head;
    const int32_t *listed;
    int window, count, part_size;
    wn_latent_coder coder;
} reader;

static void start_reader(reader *r, const latent_job *job, int row) {
    const wn_attend_latents_op *op = job->op;
    r->job = job, r->row = row, r->position = wn_step_row(job->step, row)->position;
    r->listed = op->blocks.buffer ? (const int32_t *)wn_ref_pointer(op->blocks) + (size_t)row * op->top : NULL;
    int blocks = r->listed ? op->top : op->latents.block ? (r->position + 1) / op->latents.block : 0;
    while (r->listed && blocks > 0 && r->listed[blocks - 1] < 0) blocks--;
    r->window = WN_MIN(op->window.capacity, r->position + 1);
    r->count = r->window + blocks;
    r->part_size = job->partials ? wn_part_size(r->count, MAX_PARTS, WN_TILE_CELLS) : r->count;
    wn_latent_coder_start(&r->coder, job->step, &op->latents.format, op->frequencies);
}

static const void *cell_of(const reader *r, int cell) {
    const latent_job *job = r->job;
    if (cell < r->window) return wn_ring_row(job->step, &job->window, r->row, cell);
    cell -= r->window;
    return wn_latent_row(&job->op->latents, wn_step_row(job->step, r->row), r->listed ? r->listed[cell] : cell);
}

static void store_own_row(void *context, int row, int thread) {
    (void)thread;
    const latent_job *job = context;
    const wn_attend_latents_op *op = job->op;
    int dim = op->latents.format.dim;
    float values[WN_MAX_LATENT_DIM];
    wn_latent_coder coder;
    wn_latent_coder_start(&coder, job->step, &op->latents.format, op->frequencies);
    wn_cpu_normalize(wn_kernels_of(job->step), wn_floats(op->kv, row, dim), wn_ref_pointer(op->kv_gain), dim,
                     op->epsilon, values);
    wn_turn_latent(&coder, wn_step_row(job->step, row)->position, values);
    wn_store_latent(&coder, values, job->stored + row * job->window.row_bytes);
}

static int make_query(void *context, int query, float *out) {
    reader *r = context;
    const wn_attend_latents_op *op = r->job->op;
    const wn_cpu_kernels *kernels = wn_kernels_of(r->job->step);
    int dim = op->latents.format.dim;
    const float *q = wn_floats(op->q, (size_t)r->row * op->heads + r->first_head + query, dim);
    kernels->scale(q, NULL, wn_cpu_norm_factor(kernels, q, dim, op->epsilon) / sqrtf((float)dim), dim, out);
    wn_turn_latent(&r->coder, r->position, out);
    return r->count - 1;
}

static void finish_head(reader *r, int head, const float *sums, wn_softmax_sum softmax) {
    const wn_attend_latents_op *op = r->job->op;
    int dim = op->latents.format.dim;
    float *out = wn_floats(op->out, (size_t)r->row * op->heads + head, dim);
    float total = softmax.total + expf(*wn_floats(op->sinks, head, 1) - softmax.most);
    wn_kernels_of(r->job->step)->scale(sums, NULL, 1 / total, dim, out);
    wn_turn_latent(&r->coder, -r->position, out);
}

static void add_cells(const reader *r, wn_tile *tile, int first, int end) {
    size_t bytes = r->job->window.row_bytes;
    for (; first < end; first += WN_TILE_CELLS) {
        int cells = WN_MIN(WN_TILE_CELLS, end - first);
        for (int c = 0; c < cells; c++) {
            const uint8_t *later = cell_of(r, WN_MIN(first + c + 4, end - 1));
            for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch(later + at);
            wn_load_latent(tile->kernels, r->coder.format, cell_of(r, first + c), tile->keys[c]);
        }
        wn_tile_add(tile, first, cells);
    }
}

static void attend_part(void *context, int item, int thread) {
    const latent_job *job = context;
    int heads = job->op->heads, dim = job->op->latents.format.dim, part = item / job->tiles;
    reader r;
    start_reader(&r, job, part / job->parts);
    r.first_head = item % job->tiles * WN_TILE_QUERIES;
    int first = part % job->parts * r.part_size, queries = WN_MIN(WN_TILE_QUERIES, heads - r.first_head);
    if (first >= r.count) return;

    wn_tile *tile = wn_per_thread_of(job->work, thread);
    wn_tile_start(tile, wn_kernels_of(job->step), queries, dim, true, make_query, &r);
    add_cells(&r, tile, first, WN_MIN(first + r.part_size, r.count));
    for (int query = 0, head = r.first_head; query < queries; query++, head++) {
        if (job->partials) {
            wn_partial kept = wn_partial_at(job->partials + part * wn_partial_floats(heads, dim), heads, dim);
            wn_softmax_sum softmax = wn_tile_result(tile, query, kept.sums + head * dim);
            kept.most[head] = softmax.most, kept.total[head] = softmax.total;
        } else {
            float sums[WN_MAX_LATENT_DIM];
            finish_head(&r, head, sums, wn_tile_result(tile, query, sums));
        }
    }
}

static void merge_head(void *context, int item, int thread) {
    (void)thread;
    const latent_job *job = context;
    int heads = job->op->heads, dim = job->op->latents.format.dim;
    reader r;
    start_reader(&r, job, item / heads);
    float sums[WN_MAX_LATENT_DIM], *partials = job->partials + r.row * job->parts * wn_partial_floats(heads, dim);
    finish_head(&r, item % heads, sums,
                wn_merge_partials(wn_kernels_of(job->step), partials, WN_CEIL_DIV(r.count, r.part_size), heads, dim,
                                  item % heads, sums));
}

void wn_cpu_attend_latents(const wn_step *caller, const wn_attend_latents_op *op) {
    wn_step step = *caller;
    int dim = op->latents.format.dim;
    size_t row_bytes = wn_latent_bytes(&op->latents.format);
    latent_job job = {.step = &step, .op = op, .tiles = WN_CEIL_DIV(op->heads, WN_TILE_QUERIES), .parts = 1};
    job.stored = wn_scratch_take(&step, step.rows * row_bytes);
    job.work = wn_per_thread_take(&step, sizeof(wn_tile));
    if (step.kind == WN_STEP_DECODE) {
        job.parts = MAX_PARTS;
        job.partials =
            wn_scratch_take(&step, wn_partial_floats(op->heads, dim) * step.rows * MAX_PARTS * sizeof(float));
    }
    if (!wn_step_proceed(&step)) return;

    const wn_cpu *cpu = wn_cpu_of(&step);
    job.window = (wn_ring_input){job.stored, row_bytes, op->window};
    wn_cpu_for(cpu, step.rows, (size_t)16 * dim, store_own_row, &job);
    wn_pool_run(cpu->pool, step.rows * job.parts * job.tiles, attend_part, &job);
    if (job.partials) wn_cpu_for(cpu, step.rows * op->heads, (size_t)4 * MAX_PARTS * dim, merge_head, &job);
    wn_ring_save(&step, &job.window);
}
