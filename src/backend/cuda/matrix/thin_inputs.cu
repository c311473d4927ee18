/* Narrowing once for all the blocks of a thin product, which prepare meanwhile. */
#include "backend/cuda/matrix/thin_inputs.cuh"

enum { WARPS = 4, FORMATS = WN_INPUT_ZIPPED + 1 };

struct narrowing {
    const float *x;
    unsigned cols, pieces;
    wn_narrowed copies[FORMATS];
};

/* A warp for each piece, layer and row. A block has few enough registers to fit beside the wide kernel's. */
static __global__ void __launch_bounds__(WARPS *WN_WARP, 12) narrow_inputs(const __grid_constant__ narrowing job) {
    unsigned piece = wn_grid_warp(), layer = blockIdx.y, row = blockIdx.z;
    unsigned column = piece * WN_INPUT_PIECE + 8 * wn_lane(), input = row * gridDim.y + layer;
    wn_kernel_begin_releasing();
    if (piece >= job.pieces) return;
    wn_eight values = column < job.cols ? wn_load8(job.x + input * job.cols + column) : wn_eight{};
    if (uint8_t *floats = job.copies[WN_INPUT_BF16].start)
        wn_store_inputs<false, 1, 1>(WN_INPUT_BF16, floats + 2 * (input * job.pieces * WN_INPUT_PIECE + column), 0,
                                     &values);
#pragma unroll
    for (int i = WN_INPUT_INT8; i < FORMATS; i++) {
        wn_narrowed copy = job.copies[i];
        copy.format = (wn_input_format)i;
        if (copy.start) wn_store_narrowed(copy, row, layer, column, values);
    }
}

/* Rows take no more room together than apart. */
wn_narrowed wn_take_narrowed(wn_step *step, const wn_thin_plan *plan, wn_input_format format) {
    size_t bytes = (size_t)WN_ROUND_UP(plan->rows, WN_TEAM) * plan->layers * wn_input_bytes(format, plan->pieces);
    return {(uint8_t *)wn_scratch_take(step, bytes), format, (unsigned)wn_rows_together(plan->form, format),
            (unsigned)plan->layers, (unsigned)plan->pieces};
}

void wn_thin_narrow(wn_step *step, const wn_thin_plan *plan, const float *x, const uint8_t *copies[WN_MAX_PRODUCTS]) {
    narrowing job = {x, (unsigned)plan->cols, (unsigned)plan->pieces};
    for (int part = 0; part < WN_MAX_PRODUCTS && plan->parts[part].weights.matrix.rows; part++) {
        wn_input_format format = plan->parts[part].weights.format;
        if (!job.copies[format].pieces) job.copies[format] = wn_take_narrowed(step, plan, format);
        copies[part] = job.copies[format].start;
    }
    if (wn_step_proceed(step))
        WN_LAUNCH(wn_cuda_of(step->backend),
                  wn_grid(dim3(WN_CEIL_DIV(plan->pieces, WARPS), plan->layers, plan->rows), WARPS * WN_WARP),
                  narrow_inputs, job);
}
