/* The machine's ceilings, on the pool's threads. */
#include <string.h>

#include "backend/cpu/multiply.h"
#include "base/system.h"

enum { PIECE = 1 << 20, TILE_COLS = 2 * WN_SPAN, TILE_INPUTS = 96, TILE_REPEATS = 32 };

typedef struct probe {
    const wn_cpu *cpu;
    uint8_t *memory;
} probe;

static void touch_piece(void *context, int piece, int thread) {
    (void)thread;
    memset(((probe *)context)->memory + (size_t)piece * PIECE, 0x3c, PIECE);
}

/* Decoding only reads, and so does this: as the rows of a product, which is the fastest way that there is. */
static void read_piece(void *context, int piece, int thread) {
    (void)thread;
    const probe *p = context;
    enum { COLS = PIECE / WN_SLAB / sizeof(float) };
    const void *rows[WN_SLAB + WN_QUAD];
    for (int j = 0; j < WN_SLAB + WN_QUAD; j++)
        rows[j] = p->memory + (size_t)piece * PIECE + j % WN_SLAB * COLS * sizeof(float);
    float out[WN_SLAB];
    p->cpu->kernels.dot_floats(&(wn_float_rows){WN_F32, WN_SLAB, COLS, rows, rows + WN_QUAD},
                               &(const float *){(const float *)p->memory}, 1, out);
}

/* The tile that prompts use, for 4-bit weights, with all its operands in the caches. */
static void multiply_tile(void *context, int task, int thread) {
    (void)task, (void)thread;
    const probe *p = context;
    const wn_cpu_kernels *kernels = &p->cpu->kernels;
    const wn_input_span *spans[TILE_INPUTS];
    const float *floats[TILE_INPUTS];
    for (int i = 0; i < TILE_INPUTS; i++) spans[i] = (const void *)p->memory, floats[i] = (const void *)p->memory;
    _Alignas(64) float out[TILE_INPUTS * WN_SLAB] = {0};
    for (int i = 0; i < TILE_REPEATS; i++) {
        if (p->cpu->backend.precise)
            kernels->float_tile(&(wn_float_tile){floats, TILE_INPUTS, TILE_COLS, 0, 1, floats[0], out, WN_SLAB, true});
        else if (kernels->bf16_tile)
            kernels->bf16_tile(&(wn_bf16_tile){(const void *)p->memory, 0, TILE_INPUTS, TILE_COLS, p->memory, out});
        else
            kernels->code_tile(kernels->blocks[WN_Q4_K].coding, p->memory, spans, TILE_INPUTS, 0, TILE_COLS, out);
    }
}

static double best_seconds(probe *p, int tasks, wn_task_fn *run) {
    double best = INFINITY;
    for (double start = wn_seconds(), end = start + 0.4; start < end;) {
        wn_pool_run(p->cpu->pool, tasks, run, p);
        double now = wn_seconds();
        best = WN_MIN(best, now - start);
        start = now;
    }
    return best;
}

bool wn_cpu_measure(wn_backend *backend, wn_ceilings *ceilings, winnow_error *error) {
    const wn_cpu *cpu = (const wn_cpu *)backend;
    /* Far more than the caches hold, and they grow with the cores. */
    uint64_t wanted = WN_MIN(128 + 32 * wn_pool_threads(cpu->pool), 1024), available = wn_ram_available() / 2 / PIECE;
    int pieces = (int)WN_MAX(1, WN_MIN(wanted, available));
    size_t bytes = (size_t)pieces * PIECE;
    probe p = {cpu, wn_pages_map(bytes, error)};
    if (!p.memory) return false;
    wn_pool_run(p.cpu->pool, pieces, touch_piece, &p);
    ceilings->bytes_per_second = (double)bytes / best_seconds(&p, pieces, read_piece);
    int tiles = 16 * wn_pool_threads(p.cpu->pool);
    double products = (double)tiles * TILE_REPEATS * TILE_INPUTS * TILE_COLS * p.cpu->kernels.panel;
    ceilings->flops = 2 * products / best_seconds(&p, tiles, multiply_tile);
    wn_pages_unmap(p.memory, bytes);
    return true;
}
