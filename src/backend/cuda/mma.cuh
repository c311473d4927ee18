/* Tensor-core products and asynchronous copies, for sm_80 and later.
 *
 * With g = lane / 4 and t = lane % 4, a lane holds these parts of C[16][8] += A[16][16] . B[16][8]:
 *
 *     a[0] = A[g][2t, 2t+1]     a[1] = A[g+8][2t, 2t+1]     a[2] = A[g][2t+8, 2t+9]     a[3] = A[g+8][2t+8, 2t+9]
 *     b0 = B[2t, 2t+1][g]       b1 = B[2t+8, 2t+9][g]
 *     c[0], c[1] = C[g][2t, 2t+1]                           c[2], c[3] = C[g+8][2t, 2t+1]
 *
 * The int8 product is twice as deep: a word holds depths 4t to 4t+3, or 4t+16 to 4t+19. */
#ifndef WN_BACKEND_CUDA_MMA_CUH
#define WN_BACKEND_CUDA_MMA_CUH

#include "backend/cuda/cuda.cuh"

#define WN_MMA(shape_and_types, kind, c, a, b0, b1)                                                            \
    asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])                                                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

WN_DEVICE void wn_mma_f16(float c[4], const uint32_t a[4], uint32_t b0, uint32_t b1) {
    WN_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", c, a, b0, b1);
}

WN_DEVICE void wn_mma_bf16(float c[4], const uint32_t a[4], uint32_t b0, uint32_t b1) {
    WN_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", c, a, b0, b1);
}

WN_DEVICE void wn_mma_int8(int c[4], const uint32_t a[4], uint32_t b0, uint32_t b1) {
    WN_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", c, a, b0, b1);
}

WN_DEVICE uint32_t wn_shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Loads four 8 x 8 matrices of 16-bit values from shared memory. Lane 8i + r names row r of matrix i, 16 aligned
 * bytes, and every lane gets out[i] = matrix i [g][2t, 2t+1]. */
WN_DEVICE void wn_load_matrices(uint32_t out[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(wn_shared_address(row))
                 : "memory");
}

/* The same, but out[i] = matrix i [2t, 2t+1][g]. */
WN_DEVICE void wn_load_matrices_transposed(uint32_t out[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(wn_shared_address(row))
                 : "memory");
}

/* Starts copying 16 aligned bytes from global to shared memory, past L1. Unless `wanted`, it writes zeros instead;
 * `from` must still be a valid address. */
WN_DEVICE void wn_copy_async(void *to, const void *from, bool wanted = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(wn_shared_address(to)), "l"(from),
                 "r"(wanted ? 16 : 0)
                 : "memory");
}

/* Closes a group of this thread's copies, which may be empty. */
WN_DEVICE void wn_copy_commit(void) {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all of this thread's groups but the newest PENDING. Other threads need a barrier after it. */
template <int PENDING> WN_DEVICE void wn_copy_wait(void) {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

#endif
