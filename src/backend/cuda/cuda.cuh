/* What all CUDA kernels share: the back end's state, launching, and small device functions. */
#ifndef WN_BACKEND_CUDA_CUDA_CUH
#define WN_BACKEND_CUDA_CUDA_CUH

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "backend/backend.h"

#define WN_DEVICE static __device__ __forceinline__
#define WN_WARP 32
#define WN_ALL_LANES 0xffffffffu

struct wn_cuda {
    wn_backend backend;
    int device;
    cudaStream_t stream;
    int multiprocessors;
    int capability;      /* 90 for sm_90 */
    int architecture;    /* what the kernels were compiled for, which may be older */
    size_t shared_limit; /* the most shared memory that a block can have */
    size_t l2_bytes;
    bool dependent_launch, steady_carveout, found_peaks;
    bool recording;
    size_t first_settled_matrix; /* no delta rule of this recording writes the fixed state from here on */
    /* The mixers' fast paths. */
    bool chunked_delta, tiled_scores, warpgroup_scores, fp8_scores, thinned_top_k, tiled_attention, masked_attention,
        pooled_attention, warpgroup_attention;
    bool tiled_latents, warpgroup_latents;
    struct wn_cuda_matrix *matrix;
    struct wn_cuda_link *link;
    bool over_half; /* the last launch took wn_over_half_shared, and left room beside it */
};

/* Also makes the back end's GPU the calling thread's. */
wn_cuda *wn_cuda_of(wn_backend *backend);

/* True on success. Otherwise the back end fails with "WHAT: the cause". */
bool wn_cuda_check(wn_cuda *cuda, cudaError_t status, const char *what);

template <typename T> static inline T *wn_as(wn_ref ref) {
    return (T *)wn_ref_pointer(ref);
}

/* ---- Launching ----
 *
 *     WN_LAUNCH(cuda, wn_grid(blocks, threads, shared_bytes), (kernel<4, true>), arguments...);
 *
 * From sm_90 a kernel may start while those before it still run. So EVERY block of every kernel must call
 * wn_await_inputs() before it writes global memory or reads what those kernels write, and at least one block must call
 * it whatever happens. What only copies write (weights, the row table, page tables) may be read earlier, but for
 * experts, which a kernel may fetch. Never read a kernel's output through __ldg or a `const __restrict__` pointer: the
 * compiler moves such loads above the wait. */

struct wn_grid {
    dim3 blocks, threads;
    size_t shared_bytes;
    bool whole = false; /* a block leaves no room on its multiprocessor */
    wn_grid(dim3 blocks_, dim3 threads_, size_t shared_bytes_ = 0)
        : blocks(blocks_), threads(threads_), shared_bytes(shared_bytes_) {
    }
};

/* A multiprocessor has room for a block each of two kernels that follow one another. Left to itself, the GPU puts two
 * blocks of one kernel on some, and those then take twice as long. So every other such kernel asks for more than half
 * of the shared memory and has a block on each multiprocessor, which leaves the ones between them one place on each
 * too. It is also the turn of one that follows a whole kernel, which would otherwise crowd onto those that are free
 * first. */
static inline size_t wn_over_half_shared(const wn_cuda *cuda) {
    return (cuda->shared_limit + 1024) / 2; /* the system keeps 1 KB for each block */
}

/* The grid, with more than half if it is its turn. */
static inline wn_grid wn_alternate(const wn_cuda *cuda, wn_grid grid) {
    if (cuda->dependent_launch && !cuda->over_half && !grid.whole && (int)grid.blocks.x <= cuda->multiprocessors)
        grid.shared_bytes = WN_MAX(grid.shared_bytes, wn_over_half_shared(cuda));
    return grid;
}

/* Does nothing once the back end has failed, or for an empty grid. */
void wn_cuda_launch(wn_cuda *cuda, wn_grid grid, const char *name, const void *kernel, void **arguments);

template <typename T> struct wn_exactly { typedef T type; };

template <typename... T>
static inline void wn_launch(wn_cuda *cuda, wn_grid grid, const char *name, void (*kernel)(T...),
                             typename wn_exactly<T>::type... arguments) {
    void *pointers[] = {&arguments...};
    wn_cuda_launch(cuda, grid, name, (const void *)kernel, pointers);
}

#define WN_LAUNCH(cuda, grid, kernel, ...) wn_launch(cuda, grid, #kernel, kernel, __VA_ARGS__)

/* Lets the next kernel start, once every block has called this or ended. It promises nothing about memory. */
WN_DEVICE void wn_release_next(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Waits until all earlier kernels have ended and their writes are visible. */
WN_DEVICE void wn_await_inputs(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* The usual start of a kernel. Releasing only after the wait keeps at most two kernels on the GPU. */
WN_DEVICE void wn_kernel_begin(void) {
    wn_await_inputs();
    wn_release_next();
}

/* ---- Reductions, in a fixed order. Every thread takes part, and gets the same bits. ---- */

/* Over each aligned group of LANES lanes. */
template <int LANES = WN_WARP> WN_DEVICE float wn_warp_sum(float value) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) value += __shfl_xor_sync(WN_ALL_LANES, value, step);
    return value;
}

template <int LANES = WN_WARP> WN_DEVICE float wn_warp_max(float value) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(WN_ALL_LANES, value, step));
    return value;
}

/* For one-dimensional blocks of whole warps. Gives lane i the value of warp i, or `neutral`. It is a barrier. */
WN_DEVICE float wn_across_warps(float value, float neutral) {
    __shared__ float values[WN_WARP];
    unsigned lane = threadIdx.x % WN_WARP;
    __syncthreads();
    if (lane == 0) values[threadIdx.x / WN_WARP] = value;
    __syncthreads();
    return lane < blockDim.x / WN_WARP ? values[lane] : neutral;
}

WN_DEVICE float wn_block_sum(float value) {
    return wn_warp_sum(wn_across_warps(wn_warp_sum(value), 0));
}

WN_DEVICE float wn_block_max(float value) {
    return wn_warp_max(wn_across_warps(wn_warp_max(value), -INFINITY));
}

/* ---- Scalars ---- */

/* Good to a few parts in ten million of the result's range, so precise steps use these too. */
WN_DEVICE float wn_sigmoid(float x) {
    asm("mul.f32 %0, %0, -1.44269504089;\nex2.approx.ftz.f32 %0, %0;\nadd.f32 %0, %0, 1.0;\nrcp.approx.ftz.f32 %0, %0;"
        : "+f"(x));
    return x;
}

WN_DEVICE float wn_silu(float x) {
    return x * wn_sigmoid(x);
}

/* Two f16 values in a word, `low` first. Finite values saturate. */
WN_DEVICE uint32_t wn_pack_f16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

WN_DEVICE float2 wn_unpack_f16(uint32_t pair) {
    return __half22float2(*(const __half2 *)&pair);
}

WN_DEVICE uint32_t wn_pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

WN_DEVICE uint2 wn_pack_bf16(float4 four) {
    return make_uint2(wn_pack_bf16(four.x, four.y), wn_pack_bf16(four.z, four.w));
}

WN_DEVICE float2 wn_widen_bf16(uint32_t pair) {
    return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
}

#endif
