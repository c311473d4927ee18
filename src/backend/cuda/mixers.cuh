/* The ops that are no matrix products: they normalise rows, or mix them along a sequence. */
#ifndef WN_BACKEND_CUDA_MIXERS_CUH
#define WN_BACKEND_CUDA_MIXERS_CUH

#include "backend/cuda/mma.cuh"

void wn_cuda_norm(const wn_step *step, const wn_norm_op *op);
void wn_cuda_ngram_mix(const wn_step *caller, const wn_ngram_mix_op *op);
void wn_cuda_delta_net(const wn_step *caller, const wn_delta_net_op *op);
void wn_cuda_append_kv(const wn_step *step, const wn_append_kv_op *op);
void wn_cuda_append_index(const wn_step *step, const wn_append_index_op *op);
void wn_cuda_select_blocks(const wn_step *caller, const wn_select_blocks_op *op);
void wn_cuda_select_latents(const wn_step *caller, const wn_select_latents_op *op);
void wn_cuda_top_k(const wn_step *step, const wn_top_k_op *op);
void wn_cuda_attend(const wn_step *caller, const wn_attend_op *op);
bool wn_cuda_delta_chain(const wn_step *caller, const wn_delta_chain *chain);
bool wn_cuda_cell_chain(const wn_step *caller, const wn_cell_chain *chain);

/* Whether this build has the kernel for this GPU that scores latent keys on FP8 units. */
bool wn_has_fp8_scores(wn_cuda *cuda);

/* ---- What their kernels share ---- */

#define WN_LOG2_E 1.44269504089f

struct wn_rows {
    const wn_row *table;
    int count;
};

static inline wn_rows wn_rows_of(const wn_step *step) {
    return {wn_as<const wn_row>(step->row_table), step->rows};
}

WN_DEVICE int wn_lane(void) {
    return threadIdx.x % WN_WARP;
}

WN_DEVICE int wn_warp(void) {
    return threadIdx.x / WN_WARP;
}

/* Among all the warps along the grid's first axis. */
WN_DEVICE int wn_grid_warp(void) {
    return blockIdx.x * (blockDim.x / WN_WARP) + wn_warp();
}

template <typename T> WN_DEVICE T wn_from_lane(T value, int lane) {
    return __shfl_sync(WN_ALL_LANES, value, lane);
}

/* Tells the compiler that all lanes have the same value, which it can then keep out of their registers. */
WN_DEVICE int wn_uniform(int value) {
    return __reduce_max_sync(WN_ALL_LANES, value);
}

/* As wn_kernel_begin, for a short kernel of a decode step: the next one needs more time to prepare than this one takes.
 */
WN_DEVICE void wn_kernel_begin_releasing(void) {
    wn_release_next();
    wn_await_inputs();
}

/* A barrier for a block of THREADS, whose warps may reach it from different places. */
template <int THREADS> WN_DEVICE void wn_meet(void) {
    asm volatile("barrier.sync 1, %0;" ::"n"(THREADS) : "memory");
}

/* wn_copy_async for four aligned bytes. */
WN_DEVICE void wn_copy_word_async(void *to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(wn_shared_address(to)), "l"(from) : "memory");
}

/* Safe before wn_await_inputs, whoever writes there: L2 is coherent. */
WN_DEVICE void wn_prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Points a row at a copy of its page table in shared memory, if that has room: a load less between an id and its data.
 * It takes a block of ROOM threads or more, and a barrier afterwards. */
template <int ROOM> WN_DEVICE bool wn_keep_pages(wn_row &at, wn_address (&pages)[ROOM]) {
    if (at.position >= ROOM * WN_PAGE_TOKENS) return false;
    if (threadIdx.x <= at.position / WN_PAGE_TOKENS)
        pages[threadIdx.x] = ((const wn_address *)wn_pointer(at.pages))[threadIdx.x];
    at.pages = (uintptr_t)pages;
    return true;
}

/* 2 to the power x, to two units in the last place, and zero below the normal range. */
WN_DEVICE float wn_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

/* Four adjacent, aligned values. */
WN_DEVICE float4 wn_load4(const float *from) {
    return *(const float4 *)from;
}

WN_DEVICE float4 wn_load4(const __half *from) {
    uint2 pairs = *(const uint2 *)from;
    float2 low = wn_unpack_f16(pairs.x), high = wn_unpack_f16(pairs.y);
    return {low.x, low.y, high.x, high.y};
}

/* From bf16. */
WN_DEVICE float4 wn_load4(const uint16_t *from) {
    uint2 pairs = *(const uint2 *)from;
    float2 low = wn_widen_bf16(pairs.x), high = wn_widen_bf16(pairs.y);
    return {low.x, low.y, high.x, high.y};
}

WN_DEVICE void wn_store4(float *to, float4 values) {
    *(float4 *)to = values;
}

WN_DEVICE void wn_store4(__half *to, float4 values) {
    *(uint2 *)to = {wn_pack_f16(values.x, values.y), wn_pack_f16(values.z, values.w)};
}

/* As bf16. */
WN_DEVICE void wn_store4(uint16_t *to, float4 values) {
    *(uint2 *)to = wn_pack_bf16(values);
}

WN_DEVICE void wn_store1(float *to, float value) {
    *to = value;
}

WN_DEVICE void wn_store1(__half *to, float value) {
    *to = __ushort_as_half((unsigned short)wn_pack_f16(value, 0));
}

WN_DEVICE float4 wn_times4(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

WN_DEVICE float4 wn_scale4(float4 a, float factor) {
    return {a.x * factor, a.y * factor, a.z * factor, a.w * factor};
}

/* a * b + sum */
WN_DEVICE float4 wn_fma4(float4 a, float4 b, float4 sum) {
    return {fmaf(a.x, b.x, sum.x), fmaf(a.y, b.y, sum.y), fmaf(a.z, b.z, sum.z), fmaf(a.w, b.w, sum.w)};
}

WN_DEVICE float4 wn_fma4(float4 a, float b, float4 sum) {
    return wn_fma4(a, {b, b, b, b}, sum);
}

WN_DEVICE float4 wn_sigmoid4(float4 x) {
    return {wn_sigmoid(x.x), wn_sigmoid(x.y), wn_sigmoid(x.z), wn_sigmoid(x.w)};
}

/* a . b + sum */
WN_DEVICE float wn_dot4(float4 a, float4 b, float sum = 0) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

/* Over the four lanes of a warp that are equal modulo 8. */
WN_DEVICE float4 wn_sum_quarters(float4 a) {
#pragma unroll
    for (int step = 8; step < WN_WARP; step *= 2) {
        a.x += __shfl_xor_sync(WN_ALL_LANES, a.x, step), a.y += __shfl_xor_sync(WN_ALL_LANES, a.y, step);
        a.z += __shfl_xor_sync(WN_ALL_LANES, a.z, step), a.w += __shfl_xor_sync(WN_ALL_LANES, a.w, step);
    }
    return a;
}

/* The sum over this lane and those below it. */
template <typename T> WN_DEVICE T wn_warp_scan(T value) {
#pragma unroll
    for (int step = 1; step < WN_WARP; step *= 2) {
        T below = __shfl_up_sync(WN_ALL_LANES, value, step);
        if (wn_lane() >= step) value += below;
    }
    return value;
}

/* The sum over the threads before this one, in a block of THREADS. It is a barrier. */
template <int THREADS> WN_DEVICE unsigned wn_block_scan(unsigned value, unsigned *total) {
    __shared__ unsigned sums[WN_WARP];
    unsigned within = wn_warp_scan(value);
    __syncthreads();
    if (wn_lane() == WN_WARP - 1) sums[wn_warp()] = within;
    __syncthreads();
    unsigned sum = wn_lane() < THREADS / WN_WARP ? sums[wn_lane()] : 0;
    *total = __reduce_add_sync(WN_ALL_LANES, sum);
    return __reduce_add_sync(WN_ALL_LANES, wn_lane() < wn_warp() ? sum : 0) + within - value;
}

/* What N(x; g) multiplies g * x by. */
WN_DEVICE float wn_norm_factor(float squares, int width, float epsilon) {
    return rsqrtf(squares / (float)width + epsilon);
}

#endif
