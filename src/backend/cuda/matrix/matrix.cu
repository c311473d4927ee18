/* Opening and closing, and the checks that all these ops share. */
#include "backend/cuda/matrix/matrix.cuh"

#include <stdlib.h>

#include "backend/cuda/matrix/products.cuh"

/* Each multiprocessor's share of the memory's peak rate. */
static int cycles_for_256_bytes(const wn_cuda *cuda) {
    int clock = 0, memory_clock = 0, bus_bits = 0;
    cudaDeviceGetAttribute(&clock, cudaDevAttrClockRate, cuda->device);
    cudaDeviceGetAttribute(&memory_clock, cudaDevAttrMemoryClockRate, cuda->device);
    cudaDeviceGetAttribute(&bus_bits, cudaDevAttrGlobalMemoryBusWidth, cuda->device);
    cudaGetLastError();
    double bytes = 2.0 * memory_clock * bus_bits / 8;
    return bytes > 0 ? (int)(256.0 * cuda->multiprocessors * clock / bytes) : 0;
}

void wn_cuda_matrix_open(wn_cuda *cuda, const wn_backend_options *options) {
    cuda->matrix = (wn_cuda_matrix *)calloc(1, sizeof *cuda->matrix);
    if (!cuda->matrix) return wn_backend_fail(&cuda->backend, WINNOW_ERROR_MEMORY, "out of memory");
    cuda->matrix->prompt_products = !options->precise && !wn_switched_off(options, "prompt-products");
    cuda->matrix->warpgroups = !wn_switched_off(options, "warpgroup-products") && wn_has_grouped_warpgroups(cuda);
    cuda->matrix->bulk_copies = cuda->architecture == 90 && !wn_switched_off(options, "bulk-copies");
    if (cuda->matrix->bulk_copies && !wn_switched_off(options, "paced-copies"))
        cuda->matrix->pace = cycles_for_256_bytes(cuda);
    cuda->matrix->kits = cuda->matrix->bulk_copies && !wn_switched_off(options, "short-kernels");
    cuda->matrix->held_hyper = !options->precise && !wn_switched_off(options, "held-hyper");
    cuda->matrix->wide_products = !wn_switched_off(options, "wide-products");
    cuda->matrix->small_products = !wn_switched_off(options, "small-products");
    cuda->matrix->solo_experts = !options->precise && !wn_switched_off(options, "solo-experts");
    cuda->matrix->narrow_outputs = !wn_switched_off(options, "narrow-outputs");
    wn_dense_open(cuda);

    wn_ops *ops = &cuda->backend.ops;
    ops->embed = wn_cuda_embed;
    ops->project = wn_cuda_project;
    ops->feed_forward = wn_cuda_feed_forward;
    ops->hyper_write = wn_cuda_hyper_write;
    ops->hyper_read = wn_cuda_hyper_read;
    ops->manifold_write = wn_cuda_manifold_write;
    ops->manifold_read = wn_cuda_manifold_read;
    ops->route = wn_cuda_route;
    ops->experts = wn_cuda_experts;
    ops->sum_experts = wn_cuda_sum_experts;
    cuda->backend.device.measure = wn_cuda_measure;
}

void wn_cuda_matrix_close(wn_cuda *cuda) {
    wn_dense_close(cuda);
    free(cuda->matrix);
    cuda->matrix = NULL;
}

bool wn_step_is_wide(const wn_step *step) {
    return step->kind == WN_STEP_PROMPT && step->rows > WN_THIN_PROMPT_ROWS &&
           ((wn_cuda *)step->backend)->matrix->prompt_products;
}

wn_matrix wn_matrix_of(const wn_step *step, const wn_weight *weight) {
    const wn_type_info *type = wn_type_describe(weight->type);
    int values = WN_MAX(type->block_values, WN_GROUP), bytes = (int)wn_type_bytes(weight->type, values);
    size_t alignment = WN_MIN(bytes & -bytes, 16);
    if (weight->type == WN_I32 || (weight->data.offset | weight->row_bytes) % alignment)
        wn_backend_fail(step->backend, WINNOW_ERROR_UNSUPPORTED,
                        "CUDA cannot use a matrix of %s whose rows are %zu bytes apart, from byte %zu", type->name,
                        weight->row_bytes, weight->data.offset);
    return {wn_as<uint8_t>(weight->data),
            (uint32_t)weight->row_bytes,
            weight->rows,
            (uint8_t)weight->type,
            (uint8_t)__builtin_ctz(values / WN_GROUP),
            (uint16_t)bytes};
}

wn_matrix wn_optional_matrix_of(const wn_step *step, const wn_weight *weight) {
    return weight->data.buffer ? wn_matrix_of(step, weight) : wn_matrix{};
}
