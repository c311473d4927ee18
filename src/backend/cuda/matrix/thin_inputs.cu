/* Narrowing once for all the blocks of a thin product, which prepare meanwhile. */
#include "backend/cuda/matrix/thin_inputs.cuh"

enum { WARPS = 4, INT8_FORMATS = WN_INPUT_ZIPPED - WN_INPUT_INT8 + 1 };

struct narrowing {
    const float *x;
    unsigned cols, pieces;
    wn_narrowed copies[INT8_FORMATS]; /* the first has the floats */
};

/* A warp for each piece, layer and row. A block has few enough registers to fit beside the wide kernel's. */
static __global__ void __launch_bounds__(WARPS *WN_WARP, 12) narrow_inputs(const __grid_constant__ narrowing job) {
    unsigned piece = wn_grid_warp(), layer = blockIdx.y, row = blockIdx.z;
    unsigned column = piece * WN_INPUT_PIECE + 8 * wn_lane(), input = row * gridDim.y + layer;
    wn_kernel_begin_releasing();
    if (piece >= job.pieces) return;
    wn_eight values = column < job.cols ? wn_load8(job.x + input * job.cols + column) : wn_eight{};
    WN_EACH(i, INT8_FORMATS) {
        wn_narrowed copy = job.copies[i];
        copy.format = (wn_input_format)(WN_INPUT_INT8 + i);
        if (i) copy.floats = NULL;
        wn_store_narrowed(copy, row, layer * job.pieces * WN_INPUT_PIECE + column, values);
    }
}

/* A bit for each. */
static unsigned formats_of(const wn_thin_plan *plan) {
    unsigned formats = 0;
    for (const wn_thin_part &part : plan->parts) formats |= (part.weights.matrix.rows > 0) << part.weights.format;
    return formats;
}

/* In those of the `formats` that are this one of int8, or bf16. Rows take no more room together than apart. */
static wn_narrowed take_copy(wn_step *step, const wn_thin_plan *plan, unsigned formats, wn_input_format int8) {
    auto take = [&](wn_input_format format) {
        size_t bytes = (size_t)WN_ROUND_UP(plan->rows, WN_TEAM) * plan->layers * wn_input_bytes(format, plan->pieces);
        return formats >> format & 1 ? (uint8_t *)wn_scratch_take(step, bytes) : NULL;
    };
    return {take(int8), take(WN_INPUT_BF16), int8, (unsigned)wn_rows_together(plan->form, int8),
            (unsigned)(plan->layers * plan->pieces * WN_INPUT_PIECE)};
}

wn_narrowed wn_take_narrowed(wn_step *step, const wn_thin_plan *plan) {
    unsigned formats = formats_of(plan), int8s = formats & ~(1 << WN_INPUT_BF16);
    bool form_suits = plan->form == WN_THIN_WIDE || (plan->form == WN_THIN_GENERAL && int8s == formats);
    if (!form_suits || __builtin_popcount(int8s) != 1 || plan->cols != plan->pieces * WN_INPUT_PIECE) return {};
    return take_copy(step, plan, formats, (wn_input_format)__builtin_ctz(int8s));
}

void wn_thin_narrow(wn_step *step, const wn_thin_plan *plan, const float *x, const uint8_t *copies[WN_MAX_PRODUCTS]) {
    narrowing job = {x, (unsigned)plan->cols, (unsigned)plan->pieces};
    for (int i = 0; i < INT8_FORMATS; i++) {
        unsigned formats = formats_of(plan) & ~((i > 0) << WN_INPUT_BF16);
        job.copies[i] = take_copy(step, plan, formats, (wn_input_format)(WN_INPUT_INT8 + i));
    }
    for (int part = 0; part < WN_MAX_PRODUCTS; part++) {
        wn_input_format format = plan->parts[part].weights.format;
        copies[part] = wn_narrowed_in(job.copies[WN_MAX(format - WN_INPUT_INT8, 0)], format);
    }
    if (wn_step_proceed(step))
        WN_LAUNCH(wn_cuda_of(step->backend),
                  wn_grid(dim3(WN_CEIL_DIV(plan->pieces, WARPS), plan->layers, plan->rows), WARPS * WN_WARP),
                  narrow_inputs, job);
}
