/* Hopper's warpgroup products: C[64][N] += A[64][128] . B[N][128]^T in bf16. Each of four warps holds 16 rows of A and
 * C in registers, laid out as for mma.sync. B is in shared memory, from a multiple of 1024: two planes of 128 rows of
 * 128 bytes, whose 16-byte pieces are exchanged by `piece ^ row % 8`. */
#ifndef WN_BACKEND_CUDA_MATRIX_WGMMA_CUH
#define WN_BACKEND_CUDA_MATRIX_WGMMA_CUH

#include "backend/cuda/warpgroup.cuh"

#define FOUR(kind, v, i) kind(v[i][0]), kind(v[i][1]), kind(v[i][2]), kind(v[i][3])
#define SIXTEEN(kind, v, i) FOUR(kind, v, i), FOUR(kind, v, i + 1), FOUR(kind, v, i + 2), FOUR(kind, v, i + 3)
#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_32 SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_48 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_64 SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_80 SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_96 SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_112 SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUMS_128 SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"

/* clang-format off */
#define STEP(n, a, distance)                                                                              \
    "add.s32 at, low, " #distance ";\nmov.b64 b, {at, high};\n"                                                       \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" SUMS_##n "}, {" a "}, b, 1, 1, 1, 0;\n"
#define WIDTH(n)                                                                \
    "n" #n ": wgmma.fence.sync.aligned;\n"                                      \
    STEP(n, "%64, %65, %66, %67", 0) STEP(n, "%68, %69, %70, %71", 2)           \
    STEP(n, "%72, %73, %74, %75", 4) STEP(n, "%76, %77, %78, %79", 6)           \
    STEP(n, "%80, %81, %82, %83", 1024) STEP(n, "%84, %85, %86, %87", 1026)     \
    STEP(n, "%88, %89, %90, %91", 1028) STEP(n, "%92, %93, %94, %95", 1030)     \
    "wgmma.commit_group.sync.aligned;\nbra.uni done;\n"

/* Starts a group of products, for at least `count` rows of B. N is part of an instruction, and the compiler takes
 * minutes over a choice among those unless it cannot see it. */
WN_DEVICE void wn_start_products(float c[16][4], const uint32_t a[8][4], uint64_t b, unsigned count) {
    asm volatile("{\n.reg .b64 b;\n.reg .b32 low, high, at;\nmov.b64 {low, high}, %96;\n"
                 "widths: .branchtargets n16, n32, n48, n64, n80, n96, n112, n128;\nbrx.idx.uni %97, widths;\n"
                 WIDTH(16) WIDTH(32) WIDTH(48) WIDTH(64) WIDTH(80) WIDTH(96) WIDTH(112) WIDTH(128) "done:\n}"
                 : SIXTEEN("+f", c, 0), SIXTEEN("+f", c, 4), SIXTEEN("+f", c, 8), SIXTEEN("+f", c, 12)
                 : SIXTEEN("r", a, 0), SIXTEEN("r", a, 4), "l"(b), "r"((count - 1) / 16)
                 : "memory");
}
/* clang-format on */

/* Keeps the compiler from moving uses of the sums into the time when products own them. */
WN_DEVICE void wn_pin_products(float c[16][4]) {
    asm volatile("" : SIXTEEN("+f", c, 0), SIXTEEN("+f", c, 4), SIXTEEN("+f", c, 8), SIXTEEN("+f", c, 12)::"memory");
}

#undef FOUR
#undef SIXTEEN
#undef STEP
#undef WIDTH

#endif
