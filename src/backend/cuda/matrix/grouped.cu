/* The op around the grouped products: weaving the inputs, and sorting the choices into batches. */
#include "backend/cuda/matrix/grouped.cuh"

/* A thread for every 4 pairs. */
static __global__ void weave_rows(const float *x, int rows, int cols, int stride, uint16_t *woven) {
    wn_kernel_begin();
    size_t row = wn_item() / (stride / 8);
    if (row >= (size_t)rows) return;
    uint32_t pairs[4];
    WN_EACH(i, 4) {
        int column = wn_woven_column(wn_item() % (stride / 8) * 4 + i);
        float2 two = column < cols ? *(const float2 *)(x + row * cols + column) : float2{};
        pairs[i] = wn_pack_bf16(two.x, two.y);
    }
    ((uint4 *)woven)[wn_item()] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

/* Each block counts all the choices, a thread for each expert, and then places its own share of them. The order within
 * an expert depends on timing, but a choice's result does not depend on its place. */
static __global__ void __launch_bounds__(WN_MAX_EXPERTS)
    sort_choices(const int32_t *choices, int count, const wn_expert_slot *slots, int *sorted, wn_choice_batch *batches,
                 int batch_limit, unsigned *tickets) {
    __shared__ int earlier[WN_MAX_EXPERTS], later[WN_MAX_EXPERTS];
    int expert = threadIdx.x, share = WN_CEIL_DIV(count, gridDim.x), start = blockIdx.x * share;
    unsigned total;
    earlier[expert] = later[expert] = 0;
    wn_kernel_begin();
    __syncthreads();
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += WN_MAX_EXPERTS) atomicAdd((i < start ? earlier : later) + choices[i], 1);
    __syncthreads();
    int own = earlier[expert] + later[expert], first = wn_block_scan<WN_MAX_EXPERTS>(own, &total);
    earlier[expert] += first;
    __syncthreads();
    for (int i = start + threadIdx.x; i < min(start + share, count); i += WN_MAX_EXPERTS)
        sorted[atomicAdd(earlier + choices[i], 1)] = i;
    if (blockIdx.x > 0) return;

    if (threadIdx.x < 2) tickets[threadIdx.x] = 0;
    wn_expert_slot slot = own ? slots[expert] : wn_expert_slot{};
    int pieces = slot.gate ? WN_CEIL_DIV(own, WN_BATCH) : 0, place = wn_block_scan<WN_MAX_EXPERTS>(pieces, &total);
    for (; pieces > 0; pieces--) {
        int size = min(WN_ROUND_UP(WN_CEIL_DIV(own, pieces), WN_BATCH_UNIT), own);
        batches[place++] = {slot, first, size};
        first += size, own -= size;
    }
    for (int i = total + threadIdx.x; i < batch_limit; i += WN_MAX_EXPERTS) batches[i] = {};
}

static void multiply(wn_cuda *cuda, wn_grouped_job job, int cols) {
    job.groups = cols / WN_GROUP, job.slices = WN_CEIL_DIV(cols, WN_SLICE);
    if (!wn_multiply_by_warpgroups(cuda, job)) wn_multiply_by_warps(cuda, job);
}

bool wn_narrows_outputs(const wn_step *step, bool only_summed) {
    return only_summed && wn_step_is_wide(step) && ((const wn_cuda *)step->backend)->matrix->narrow_outputs;
}

void wn_grouped_experts(const wn_step *caller, const wn_experts_op *op) {
    wn_step step = *caller;
    wn_matrix gate = wn_matrix_of(&step, &op->gate), up = wn_matrix_of(&step, &op->up);
    wn_matrix down = wn_matrix_of(&step, &op->down);
    int choices = step.rows * op->used, batch_limit = choices / WN_BATCH + WN_MIN(op->experts, choices);
    int stride = WN_ROUND_UP(op->gate.cols, WN_SLICE);
    int *sorted = (int *)wn_scratch_take(&step, choices * sizeof *sorted);
    wn_choice_batch *batches = (wn_choice_batch *)wn_scratch_take(&step, batch_limit * sizeof *batches);
    unsigned *tickets = (unsigned *)wn_scratch_take(&step, 2 * sizeof *tickets);
    uint16_t *x = (uint16_t *)wn_scratch_take(&step, (size_t)step.rows * stride * sizeof *x);
    uint16_t *hidden = (uint16_t *)wn_scratch_take(&step, (size_t)choices * WN_ROUND_UP(gate.rows, WN_SLICE) * 2);
    if (!wn_step_proceed(&step)) return;

    wn_cuda *cuda = wn_cuda_of(step.backend);
    WN_LAUNCH(cuda, wn_grid(WN_MIN(WN_CEIL_DIV(choices, 2 * WN_MAX_EXPERTS), 32), WN_MAX_EXPERTS), sort_choices,
              wn_as<int32_t>(op->choices), choices, wn_as<wn_expert_slot>(op->slots), sorted, batches, batch_limit,
              tickets);
    WN_LAUNCH(cuda, wn_grid_over((size_t)step.rows * stride / 8), weave_rows, wn_as<float>(op->x), step.rows,
              op->gate.cols, stride, x);
    wn_grouped_job job = {{gate, up}, true, .limit = wn_limit_of(op->limit)};
    job.used = op->used, job.batches = batches, job.batch_limit = batch_limit, job.sorted = sorted;
    job.x = x, job.out = hidden, job.tickets = tickets;
    multiply(cuda, job, op->gate.cols);
    job.matrices[0] = job.matrices[1] = down;
    job.gated = false, job.x = hidden, job.out = wn_ref_pointer(op->out), job.tickets = tickets + 1;
    job.narrow = wn_narrows_outputs(&step, op->only_summed);
    multiply(cuda, job, op->down.cols);
}
