/* The device's ceilings: a large copy, and a large bf16 product of random values, which draw more power than zeros. */
#include "backend/cuda/matrix/products.cuh"
#include "base/error.h"

enum { SIDE = 8192, ROUNDS = 3, REPEATS = 10 };
static const size_t SQUARE = (size_t)SIDE * SIDE; /* the memory holds four of these in bf16, then a workspace */

static __global__ void fill_randomly(uint32_t *pairs) {
    wn_kernel_begin();
    uint32_t hash = (uint32_t)wn_item() * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca77u;
    hash ^= hash >> 13;
    pairs[wn_item()] = wn_pack_bf16((int16_t)hash / 32768.0f, (int16_t)(hash >> 16) / 32768.0f);
}

static void copy_half(wn_cuda *cuda, uint16_t *memory) {
    wn_cuda_check(cuda,
                  cudaMemcpyAsync(memory + 2 * SQUARE, memory, 4 * SQUARE, cudaMemcpyDeviceToDevice, cuda->stream),
                  "a copy");
}

static void multiply_squares(wn_cuda *cuda, uint16_t *memory) {
    wn_dense_multiply(cuda, {memory, SIDE, memory + 2 * SQUARE, SIDE, WN_WRITE_BF16}, SIDE, memory + SQUARE, SIDE, SIDE,
                      memory + 4 * SQUARE);
}

/* The seconds that one run takes, in the best of a few rounds. */
static double time_work(wn_cuda *cuda, void (*work)(wn_cuda *, uint16_t *), uint16_t *memory) {
    cudaEvent_t events[2] = {};
    float best = INFINITY;
    for (cudaEvent_t &event : events) wn_cuda_check(cuda, cudaEventCreate(&event), "creating an event");
    for (int round = 0; round < ROUNDS && cuda->backend.failure.status == WINNOW_OK; round++) {
        float milliseconds = INFINITY;
        wn_cuda_check(cuda, cudaEventRecord(events[0], cuda->stream), "timing");
        for (int i = 0; i < REPEATS; i++) work(cuda, memory);
        wn_cuda_check(cuda, cudaEventRecord(events[1], cuda->stream), "timing");
        wn_cuda_check(cuda, cudaEventSynchronize(events[1]), "timing");
        wn_cuda_check(cuda, cudaEventElapsedTime(&milliseconds, events[0], events[1]), "timing");
        best = fminf(best, milliseconds);
    }
    for (cudaEvent_t event : events) {
        if (event) cudaEventDestroy(event);
    }
    return best / 1e3 / REPEATS;
}

bool wn_cuda_measure(wn_backend *backend, wn_ceilings *ceilings, winnow_error *error) {
    wn_cuda *cuda = wn_cuda_of(backend);
    uint16_t *memory = NULL;
    if (wn_cuda_check(cuda, cudaMalloc(&memory, 8 * SQUARE + WN_DENSE_WORKSPACE),
                      "allocating 528 MiB to measure speed")) {
        WN_LAUNCH(cuda, wn_grid_over(SQUARE), fill_randomly, (uint32_t *)memory);
        ceilings->bytes_per_second = 8.0 * SQUARE / time_work(cuda, copy_half, memory);
        ceilings->flops = 2.0 * SIDE * SQUARE / time_work(cuda, multiply_squares, memory);
        cudaFree(memory);
    }
    return wn_backend_wait(backend, error);
}
