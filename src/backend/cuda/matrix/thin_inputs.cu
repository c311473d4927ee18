/* Narrowing once for all the blocks of the wide kernel, which prepare meanwhile. */
#include "backend/cuda/matrix/thin_inputs.cuh"

enum { WARPS = 4, FORMATS = WN_INPUT_ZIPPED + 1 };

struct narrowing {
    const float *x;
    int cols, rows, pieces;
    uint8_t *out[FORMATS]; /* NULL for a format that nobody wants */
};

/* A warp for each row and piece. A block has few enough registers to fit beside the wide kernel's. */
static __global__ void __launch_bounds__(WARPS *WN_WARP, 12) narrow_inputs(const __grid_constant__ narrowing job) {
    unsigned warp = wn_grid_warp(), row = warp / job.pieces;
    unsigned column = (warp - row * job.pieces) * WN_INPUT_PIECE + 8 * wn_lane();
    wn_kernel_begin_releasing();
    if (row >= job.rows) return;
    wn_eight values = column < job.cols ? wn_load8(job.x + (size_t)row * job.cols + column) : wn_eight{};
#pragma unroll
    for (int i = WN_INPUT_BF16; i < FORMATS; i++) {
        wn_input_format format = (wn_input_format)i;
        size_t place = (size_t)warp * wn_input_bytes(format, 1) + wn_group_place(format, 1, wn_lane() / 4);
        if (job.out[i]) wn_store_inputs<false, 1, 1>(format, job.out[i] + place + wn_lane_offset(format), 0, &values);
    }
}

void wn_thin_narrow(wn_step *step, const wn_thin_plan *plan, const float *x, int rows,
                    const uint8_t *copies[WN_MAX_PRODUCTS]) {
    narrowing job = {x, plan->cols, rows, plan->pieces};
    bool taken[FORMATS] = {};
    for (int part = 0; part < WN_MAX_PRODUCTS && plan->parts[part].weights.matrix.rows; part++) {
        wn_input_format format = plan->parts[part].weights.format;
        if (!taken[format])
            job.out[format] = (uint8_t *)wn_scratch_take(step, (size_t)rows * wn_input_bytes(format, plan->pieces));
        taken[format] = true, copies[part] = job.out[format];
    }
    if (wn_step_proceed(step))
        WN_LAUNCH(wn_cuda_of(step->backend), wn_grid(WN_CEIL_DIV(rows * plan->pieces, WARPS), WARPS * WN_WARP),
                  narrow_inputs, job);
}
