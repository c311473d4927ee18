/* Hopper's warpgroup products: C[64][N] += A[64][16] . B[N][16]^T in bf16. Each of four warps holds 16 rows of A and C
 * in registers, laid out as for mma.sync. B is in shared memory, in rows of 128 bytes whose 16-byte pieces are
 * exchanged by `piece ^ row % 8`, from a multiple of 1024. */
#ifndef WN_BACKEND_CUDA_MATRIX_WGMMA_CUH
#define WN_BACKEND_CUDA_MATRIX_WGMMA_CUH

#include "backend/cuda/warpgroup.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WN_HAS_WGMMA 1

/* Keeps the compiler from moving a register's uses into the time when products own it. */
WN_DEVICE void wn_wgmma_pin(float *value) {
    asm volatile("" : "+f"(*value)::"memory");
}

WN_DEVICE void wn_wgmma_pin(uint32_t *value) {
    asm volatile("" : "+r"(*value)::"memory");
}

#define SUMS_8(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 1), SUMS_8(i + 2), SUMS_8(i + 3)
#define NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_96 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_128 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PRODUCT(n, operands, ...)                                                                                      \
    if constexpr (N == n)                                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NAMES_##n "}, " operands ", 1, 1, 1, 0;" \
                 : __VA_ARGS__                                                                                         \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

template <int N> WN_DEVICE void wn_wgmma(float c[][4], const uint32_t a[4], uint64_t b) {
    PRODUCT(32, "{%16, %17, %18, %19}, %20", SUMS_32(0));
    PRODUCT(64, "{%32, %33, %34, %35}, %36", SUMS_32(0), SUMS_32(4));
    PRODUCT(96, "{%48, %49, %50, %51}, %52", SUMS_32(0), SUMS_32(4), SUMS_32(8));
    PRODUCT(128, "{%64, %65, %66, %67}, %68", SUMS_32(0), SUMS_32(4), SUMS_32(8), SUMS_32(12));
}

#undef SUMS_8
#undef SUMS_32
#undef NAMES_32
#undef NAMES_64
#undef NAMES_96
#undef NAMES_128
#undef PRODUCT
#endif

#endif
