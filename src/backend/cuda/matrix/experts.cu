/* The three ops of a mixture of experts. */
#include "backend/cuda/matrix/products.cuh"

/* Keys order as logits do, with NaN the least. 0 is left for no logit. */
WN_DEVICE uint32_t key_of(float logit) {
    uint32_t word = __float_as_uint(logit + 0.0f); /* which turns -0 into 0 */
    return isnan(logit) ? 1 : word >> 31 ? ~word : word | 1u << 31;
}

/* A wn_route_op as the kernel sees it. */
struct routing {
    const float *logits, *bias;
    const int32_t *table, *tokens;
    int experts, used;
    float scale;
    int32_t *choices;
    float *shares;
};

WN_DEVICE float affinity(float logit) {
    return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
}

/* Gives lane i the i-th choice, from up to HELD keys a lane. No choice lies below the used-th largest of the lanes'
 * maxima, which leaves few candidates; each of those finds its place by counting the ones that beat it. */
template <int HELD> WN_DEVICE int rank_experts(const uint32_t keys[HELD], int used) {
    __shared__ uint64_t candidates[HELD * WN_WARP]; /* a key above the complement of its expert */
    __shared__ int chosen[WN_MAX_EXPERTS_USED];
    int lane = threadIdx.x, count = 0, above = 0;
    uint32_t largest = 0;
    WN_EACH(i, HELD) largest = max(largest, keys[i]);
    WN_EACH(other, WN_WARP) above += __shfl_sync(WN_ALL_LANES, largest, other) > largest;
    uint32_t least = __reduce_min_sync(WN_ALL_LANES, above < used ? largest : UINT32_MAX);
    WN_EACH(i, HELD) {
        unsigned kept = __ballot_sync(WN_ALL_LANES, keys[i] >= least);
        if (keys[i] >= least)
            candidates[count + __popc(kept & ((1u << lane) - 1))] =
                (uint64_t)keys[i] << 32 | ~(uint32_t)(i * WN_WARP + lane);
        count += __popc(kept);
    }
    __syncwarp();
    for (int i = lane; i < count; i += WN_WARP) {
        uint64_t candidate = candidates[i];
        int place = 0;
#pragma unroll 4
        for (int other = 0; other < count; other++) place += candidates[other] > candidate;
        if (place < used) chosen[place] = ~(uint32_t)candidate;
    }
    __syncwarp();
    return chosen[min(lane, used - 1)];
}

/* A warp for each row. SCALED is DeepSeek's form. */
template <int HELD, bool SCALED> static __global__ void choose_experts(routing r) {
    wn_release_next();
    wn_await_inputs();
    int lane = threadIdx.x, choice;
    size_t row = blockIdx.x;
    const float *logits = r.logits + row * r.experts;
    if (SCALED && r.table) {
        choice = r.table[(size_t)r.tokens[row] * r.used + min(lane, r.used - 1)];
    } else {
        float ranks[HELD], biases[HELD];
        uint32_t keys[HELD];
        WN_EACH(i, HELD) {
            int expert = min(i * WN_WARP + lane, r.experts - 1);
            ranks[i] = logits[expert], biases[i] = SCALED && r.bias ? r.bias[expert] : 0;
        }
        WN_EACH(i, HELD)
        keys[i] = i * WN_WARP + lane < r.experts ? key_of(SCALED ? affinity(ranks[i]) + biases[i] : ranks[i]) : 0;
        choice = rank_experts<HELD>(keys, r.used);
    }
    float logit = logits[choice], best = __shfl_sync(WN_ALL_LANES, logit, 0);
    float weight = lane >= r.used ? 0 : SCALED ? affinity(logit) : expf(logit - best), total = wn_warp_sum(weight);
    if (lane >= r.used) return;
    r.choices[row * r.used + lane] = choice;
    r.shares[row * r.used + lane] = SCALED ? r.scale * weight / (total + 1e-20f) : weight / total;
}

void wn_cuda_route(const wn_step *caller, const wn_route_op *op) {
    wn_step step = *caller;
    int experts = op->router.rows;
    wn_project_op project = {op->x, {{op->router}}, 1};
    project.products[0].out = wn_scratch_take_ref(&step, (size_t)step.rows * experts * sizeof(float));
    if (wn_type_describe(op->router.type)->block_values == 1 || wn_step_is_wide(&step))
        wn_cuda_project(&step, &project);
    else /* 8-bit activations would change too many choices */
        wn_thin_project_f32(&step, &project);
    if (!wn_step_proceed(&step)) return;
    enum { MOST = WN_MAX_EXPERTS / WN_WARP };
    void (*kernel)(routing) = experts <= 16 * WN_WARP ? choose_experts<16, false> : choose_experts<MOST, false>;
    if (op->scale > 0) kernel = experts <= 8 * WN_WARP ? choose_experts<8, true> : choose_experts<MOST, true>;
    wn_launch(wn_cuda_of(step.backend), wn_grid(step.rows, WN_WARP), "choose_experts", kernel,
              {wn_as<float>(project.products[0].out), wn_as<float>(op->bias), wn_as<int32_t>(op->table),
               wn_as<int32_t>(op->tokens), experts, op->used, op->scale, wn_as<int32_t>(op->choices),
               wn_as<float>(op->shares)});
}

void wn_cuda_experts(const wn_step *step, const wn_experts_op *op) {
    if (op->down.rows % 4) /* the grouped kernel writes four outputs at a time */
        wn_thin_experts(step, op);
    else
        WN_THIN_OR_WIDE(step, op, wn_thin_experts, wn_grouped_experts);
}

/* A thread for every 4 values of y. */
static __global__ void add_outputs(const float *outputs, const float *shares, int used, int width, float *y) {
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

void wn_cuda_sum_experts(const wn_step *step, const wn_sum_experts_op *op) {
    enum { THREADS = 128 };
    if (!wn_step_proceed(step)) return;
    WN_LAUNCH(wn_cuda_of(step->backend), wn_grid(dim3(step->rows, WN_CEIL_DIV(op->width, 4 * THREADS)), THREADS),
              add_outputs, wn_as<float>(op->outputs), wn_as<float>(op->shares), op->used, op->width,
              wn_as<float>(op->y));
}
