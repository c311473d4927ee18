/* The three ops of a mixture of experts. */
#include "backend/cuda/matrix/choose.cuh"

/* A block for each row. */
static __global__ void choose_experts(const __grid_constant__ wn_router router) {
    __shared__ wn_choosing_memory shared;
    wn_release_next();
    wn_choose_experts(&router, blockIdx.x, &shared);
}

void wn_cuda_route(const wn_step *caller, const wn_route_op *op) {
    wn_step step = *caller;
    bool floats = wn_type_describe(op->router.type)->block_values == 1, wide = wn_step_is_wide(&step);
    wn_project_op project = {op->x, {{op->router}}, 1};
    project.products[0].out = wn_scratch_take_ref(&step, (size_t)step.rows * op->router.rows * sizeof(float));
    if (floats && step.kind == WN_STEP_DECODE && op->shared.gate.rows)
        return wn_thin_route(&step, op, wn_as<float>(project.products[0].out));
    if (floats || wide)
        wn_cuda_project(&step, &project);
    else /* 8-bit activations would change too many choices */
        wn_thin_project_f32(&step, &project);
    if (wn_step_proceed(&step))
        WN_LAUNCH(wn_cuda_of(step.backend), wn_grid(step.rows, wide ? 128 : 512), choose_experts,
                  wn_router_of(op, wn_as<float>(project.products[0].out)));
    wn_run_shared_expert(caller, op);
}

static void few_experts(const wn_step *step, const wn_experts_op *op) {
    (wn_experts_go_solo(step, op) ? wn_solo_experts : wn_thin_experts)(step, op);
}

void wn_cuda_experts(const wn_step *step, const wn_experts_op *op) {
    if (op->down.rows % 4) /* the grouped kernels, like the sum, take four outputs at a time */
        wn_thin_experts(step, op);
    else
        WN_THIN_OR_WIDE(step, op, few_experts, wn_grouped_experts);
}

/* A thread for every 4 values of y. */
template <typename T>
static __global__ void add_outputs(const T *outputs, const float *shares, int used, int width, float *y) {
    enum { IN_FLIGHT = 10 };
    wn_release_next();
    wn_await_inputs();
    size_t row = blockIdx.x;
    int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (column >= width) return;
    float4 sum = wn_load4(y + row * width + column);
    for (int first = 0; first < used; first += IN_FLIGHT) {
        float4 loaded[IN_FLIGHT];
        float share[IN_FLIGHT];
        WN_EACH(i, IN_FLIGHT) {
            size_t choice = row * used + min(first + i, used - 1);
            loaded[i] = wn_load4(outputs + choice * width + column), share[i] = shares[choice];
        }
        WN_EACH(i, IN_FLIGHT) {
            if (first + i < used) sum = wn_add_share(sum, share[i], loaded[i]);
        }
    }
    wn_store4(y + row * width + column, sum);
}

template <typename T> static void sum_outputs(const wn_step *step, const wn_sum_experts_op *op) {
    enum { THREADS = 128 };
    WN_LAUNCH(wn_cuda_of(step->backend), wn_grid(dim3(step->rows, WN_CEIL_DIV(op->width, 4 * THREADS)), THREADS),
              add_outputs<T>, wn_as<T>(op->outputs), wn_as<float>(op->shares), op->used, op->width,
              wn_as<float>(op->y));
}

void wn_cuda_sum_experts(const wn_step *step, const wn_sum_experts_op *op) {
    if (wn_step_proceed(step))
        (wn_narrows_outputs(step, op->only_summed) ? sum_outputs<uint16_t> : sum_outputs<float>)(step, op);
}
