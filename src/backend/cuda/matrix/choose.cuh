/* A row's choice of experts, from its router's logits. */
#ifndef WN_BACKEND_CUDA_MATRIX_CHOOSE_CUH
#define WN_BACKEND_CUDA_MATRIX_CHOOSE_CUH

#include "backend/cuda/matrix/products.cuh"

/* A wn_route_op as kernels see it. A `scale` means DeepSeek's form. */
struct wn_router {
    const float *logits, *bias;
    const int32_t *table, *tokens;
    int experts, used;
    float scale;
    int32_t *choices;
    float *shares;
};

static inline wn_router wn_router_of(const wn_route_op *op, const float *logits) {
    return {logits,
            wn_as<float>(op->bias),
            wn_as<int32_t>(op->table),
            wn_as<int32_t>(op->tokens),
            op->router.rows,
            op->used,
            op->scale,
            wn_as<int32_t>(op->choices),
            wn_as<float>(op->shares)};
}

struct wn_choosing_memory {
    uint32_t keys[WN_MAX_EXPERTS];
    float values[WN_MAX_EXPERTS];        /* logits, or DeepSeek's affinities */
    uint64_t candidates[WN_MAX_EXPERTS]; /* a key above the complement of its expert */
    uint32_t maxima[WN_WARP];
    int chosen[WN_MAX_EXPERTS_USED];
    uint32_t least, count;
};

/* Keys order as logits do, with NaN the least. 0 is left for no logit. */
WN_DEVICE uint32_t key_of_logit(float logit) {
    uint32_t word = __float_as_uint(logit + 0.0f); /* which turns -0 into 0 */
    return isnan(logit) ? 1 : word >> 31 ? ~word : word | 1u << 31;
}

WN_DEVICE float affinity(float logit) {
    return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
}

/* No choice lies below the used-th largest of 32 disjoint sets' maxima, which leaves few candidates. Each of those
 * finds its place by counting the ones that beat it, so the order in which they were listed does not matter. */
WN_DEVICE void rank_experts(const wn_router *r, wn_choosing_memory *shared) {
    uint32_t lane_maximum = shared->maxima[wn_lane()];
#pragma unroll 1
    for (int set = wn_warp(); set < WN_WARP; set += blockDim.x / WN_WARP) {
        uint32_t maximum = shared->maxima[set];
        if (__popc(__ballot_sync(WN_ALL_LANES, lane_maximum > maximum)) < r->used && wn_lane() == 0)
            atomicMin(&shared->least, maximum);
    }
    __syncthreads();
#pragma unroll 1
    for (int expert = threadIdx.x; expert < r->experts; expert += blockDim.x) {
        uint32_t key = shared->keys[expert];
        if (key >= shared->least)
            shared->candidates[atomicAdd(&shared->count, 1)] = (uint64_t)key << 32 | ~(uint32_t)expert;
    }
    __syncthreads();
    int count = shared->count;
#pragma unroll 1
    for (int i = wn_warp(); i < count; i += blockDim.x / WN_WARP) {
        uint64_t candidate = shared->candidates[i];
        int place = 0;
#pragma unroll 1
        for (int other = wn_lane(); other < count; other += WN_WARP) place += shared->candidates[other] > candidate;
        place = __reduce_add_sync(WN_ALL_LANES, place);
        if (place < r->used && wn_lane() == 0) shared->chosen[place] = ~(uint32_t)candidate;
    }
    __syncthreads();
}

/* For a whole block. It waits for the kernel's inputs itself. */
WN_DEVICE void wn_choose_experts(const wn_router *r, size_t row, wn_choosing_memory *shared) {
    bool scaled = r->scale > 0;
    if (threadIdx.x < WN_WARP) shared->maxima[threadIdx.x] = 0, shared->least = UINT32_MAX, shared->count = 0;
    if (r->bias && 8 * threadIdx.x < r->experts) wn_prefetch_line(r->bias + 8 * threadIdx.x);
    __syncthreads();
    wn_await_inputs();
#pragma unroll 1
    for (int expert = threadIdx.x; expert < r->experts; expert += blockDim.x) {
        float value = r->logits[row * r->experts + expert], bias = scaled && r->bias ? r->bias[expert] : 0;
        if (scaled) value = affinity(value);
        shared->values[expert] = value;
        atomicMax(&shared->maxima[wn_lane()], shared->keys[expert] = key_of_logit(value + bias));
    }
    __syncthreads();
    bool listed = scaled && r->table;
    if (!listed) rank_experts(r, shared);
    if (threadIdx.x >= WN_WARP) return;
    int place = min(wn_lane(), r->used - 1);
    int choice = listed ? r->table[(size_t)r->tokens[row] * r->used + place] : shared->chosen[place];
    float value = shared->values[choice], best = __shfl_sync(WN_ALL_LANES, value, 0);
    float weight = wn_lane() >= r->used ? 0 : scaled ? value : expf(value - best), total = wn_warp_sum(weight);
    if (wn_lane() >= r->used) return;
    r->choices[row * r->used + place] = choice;
    r->shares[row * r->used + place] = scaled ? r->scale * weight / (total + 1e-20f) : weight / total;
}

#endif
