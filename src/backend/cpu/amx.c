#include "backend/cpu/amx.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Linux then wants room for the tiles on every alternate signal stack, and refuses if one that exists has none. */
bool wn_amx_claim(void) {
#ifdef __linux__
    enum { BF16_AND_TILES = 1 << 22 | 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & BF16_AND_TILES) == BF16_AND_TILES &&
           syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0;
#else
    return false;
#endif
}

/* A block is two tiles of inputs by the panel's two of weights. */
enum { TILE = 16, BLOCK = 2 * TILE, DEPTH = 2 * TILE, TILE_BYTES = 4 * TILE, PANEL_BYTES = 2 * TILE_BYTES };

/* GCC's intrinsics do not tell it that they touch memory. */
#define LOAD(tile, from, stride) \
    __asm__ volatile("tileloadd (%0,%1), %%tmm" #tile ::"r"(from), "r"((size_t)(stride)) : "memory")
#define STORE(tile, to) __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1)" ::"r"(to), "r"(OUT_BYTES) : "memory")
#define MULTIPLY(sums, inputs, weights) \
    __asm__ volatile("tdpbf16ps %%tmm" #weights ", %%tmm" #inputs ", %%tmm" #sums ::)
#define OUT_BYTES (WN_SLAB * sizeof(float))

/* Tiles 0 and 1 hold the sums of the inputs in 4; 2 and 3 those of the inputs in 5; 6 and 7 the weights. */
static void configure(int inputs) {
    uint8_t upper = (uint8_t)WN_MIN(inputs, TILE), lower = (uint8_t)(inputs - upper);
    struct {
        uint8_t palette, unused[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1, .rows = {upper, upper, lower, lower, upper, lower, TILE, TILE}};
    for (int tile = 0; tile < 8; tile++) shapes.bytes[tile] = shapes.rows[tile] ? TILE_BYTES : 0;
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}

/* The inputs lie in the second cache, and a tile cannot be loaded ahead while it is in use. */
static inline void multiply_block(const wn_bf16_tile *tile, int first, bool lower) {
    size_t stride = tile->stride * sizeof *tile->rows;
    const uint16_t *rows = tile->rows + first * tile->stride;
    const uint8_t *panel = tile->panel;
    float *out = tile->out + (size_t)first * WN_SLAB;
    LOAD(0, out, OUT_BYTES);
    LOAD(1, out + TILE, OUT_BYTES);
    if (lower) LOAD(2, out + (size_t)TILE * WN_SLAB, OUT_BYTES);
    if (lower) LOAD(3, out + (size_t)TILE * WN_SLAB + TILE, OUT_BYTES);
    for (const uint16_t *end = rows + tile->depth; rows < end; rows += DEPTH, panel += (size_t)TILE * PANEL_BYTES) {
        LOAD(4, rows, stride);
        for (size_t i = 0; i < BLOCK; i++) __builtin_prefetch(rows + i * tile->stride + 2 * DEPTH);
        LOAD(6, panel, PANEL_BYTES);
        MULTIPLY(0, 4, 6);
        LOAD(7, panel + TILE_BYTES, PANEL_BYTES);
        MULTIPLY(1, 4, 7);
        if (!lower) continue;
        LOAD(5, rows + TILE * tile->stride, stride);
        MULTIPLY(2, 5, 6);
        MULTIPLY(3, 5, 7);
    }
    STORE(0, out);
    STORE(1, out + TILE);
    if (lower) STORE(2, out + (size_t)TILE * WN_SLAB);
    if (lower) STORE(3, out + (size_t)TILE * WN_SLAB + TILE);
}

/* Tiles that are released need no saving when the thread is switched out. */
static void bf16_tile(const wn_bf16_tile *tile) {
    for (int first = 0; first < tile->count; first += BLOCK) {
        int inputs = WN_MIN(tile->count - first, BLOCK);
        if (!first || inputs < BLOCK) configure(inputs);
        multiply_block(tile, first, inputs > TILE);
    }
    __asm__ volatile("tilerelease" ::);
}

void wn_fill_kernels_amx(wn_cpu_kernels *kernels) {
    wn_fill_kernels_avx512_vnni(kernels);
    kernels->bf16_tile = bf16_tile;
}
#endif
