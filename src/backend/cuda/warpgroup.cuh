/* The tile products of tiles.cuh in Hopper's asynchronous form. Four warps start each together, every one with its own
 * left operand and sums, and with the same right operands, which stay in shared memory. Only templates that
 * WN_WARPGROUPS_EXIST guards may call these. */
#ifndef WN_BACKEND_CUDA_WARPGROUP_CUH
#define WN_BACKEND_CUDA_WARPGROUP_CUH

#include "backend/cuda/tiles.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WN_WARPGROUPS_EXIST true
#else
#define WN_WARPGROUPS_EXIST false
#endif

/* Built for any target but sm_90a, a kernel of warpgroups is empty, and so has too few to hold its sums. */
template <typename KERNEL> static inline int wn_registers_of(wn_cuda *cuda, KERNEL *kernel) {
    cudaFuncAttributes attributes;
    return wn_cuda_check(cuda, cudaFuncGetAttributes(&attributes, kernel), "finding a kernel") ? attributes.numRegs : 0;
}

/* Names tile (0, 0) of staged rows that start at a multiple of 1024 bytes. */
template <typename S> WN_DEVICE uint64_t wn_describe_staged(const S &staged) {
    const uint64_t swizzled = 1ull << 62, eight_rows = 8 * 8;
    return swizzled | eight_rows << 32 | eight_rows << 16 | wn_shared_address(&staged) / 16 % (1 << 14);
}

/* What to add to that for tile (down, across). */
template <int ROWS, int WIDTH> WN_DEVICE int wn_tile_distance(const wn_staged<ROWS, WIDTH> &, int down, int across) {
    return (across / 4 * ROWS + down * WN_TILE) * 8 + across % 4 * 2;
}

/* Between a thread's writes to staged rows and the barrier after which products read them. */
WN_DEVICE void wn_publish_staged(void) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Keeps the compiler from moving uses of sums into the time when products own them. */
template <int TILES> WN_DEVICE void wn_pin_sums(float (&sums)[TILES][WN_TILE_SUMS]) {
#pragma unroll
    for (int i = 0; i < TILES * WN_TILE_SUMS; i++)
        asm volatile("" : "+f"(sums[i / WN_TILE_SUMS][i % WN_TILE_SUMS])::"memory");
}

WN_DEVICE void wn_begin_products(void) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/* Closes a group of products. */
WN_DEVICE void wn_commit_products(void) {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all groups but the newest PENDING. */
template <int PENDING> WN_DEVICE void wn_await_products(void) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Waits for the products started since wn_begin_products. */
WN_DEVICE void wn_end_products(void) {
    wn_commit_products();
    wn_await_products<0>();
}

#define WN_SUMS(s) "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]), "+f"(s[4]), "+f"(s[5]), "+f"(s[6]), "+f"(s[7])
#define WN_OPERANDS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right)

/* sums[i] = left . (the tile i below `right`)^T, plus the old sums if `add`, for two tiles. */
WN_DEVICE void wn_start_two_transposed(float sums[][WN_TILE_SUMS], const uint32_t left[4], uint64_t right, bool add) {
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %21, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
                 "{%16, %17, %18, %19}, %20, add, 1, 1, 0; }"
                 : WN_SUMS(sums[0]), WN_SUMS(sums[1])
                 : WN_OPERANDS, "r"((int)add));
}

#define WN_START_FOUR(shape_and_types, options, ...)                                                 \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %37, 0;\n"                                      \
                 "wgmma.mma_async.sync.aligned." shape_and_types " "                                 \
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "           \
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " \
                 "{%32, %33, %34, %35}, %36, add, 1, 1" options "; }"                                \
                 : WN_SUMS(sums[0]), WN_SUMS(sums[1]), WN_SUMS(sums[2]), WN_SUMS(sums[3])            \
                 : WN_OPERANDS, __VA_ARGS__)

/* The same for four tiles, if TRANSPOSED. Otherwise they are the four of a line, from `right` on, as they are. */
template <bool TRANSPOSED = false>
WN_DEVICE void wn_start_four(float sums[][WN_TILE_SUMS], const uint32_t left[4], uint64_t right, bool add = true) {
    WN_START_FOUR("m64n64k16.f32.f16.f16", ", %38", "r"((int)add), "n"((int)!TRANSPOSED));
}

/* For four transposed tiles of E4M3, which are twice as deep. The sums keep about 14 bits. */
WN_DEVICE void wn_start_four_fp8(float sums[][WN_TILE_SUMS], const uint32_t left[4], uint64_t right, bool add) {
    WN_START_FOUR("m64n64k32.f32.e4m3.e4m3", "", "r"((int)add));
}

#undef WN_START_FOUR
#undef WN_SUMS
#undef WN_OPERANDS

#endif
