/* The ops that read packed weights. */
#ifndef WN_BACKEND_CUDA_MATRIX_MATRIX_CUH
#define WN_BACKEND_CUDA_MATRIX_MATRIX_CUH

#include "backend/cuda/cuda.cuh"

/* clang-format off */
#define WN_CUDA_MATRIX_SWITCHES                                                              \
    {"prompt-products", "prompts use kernels of their own for products, not those of decoding"}, \
    {"warpgroup-products", "on Hopper, a prompt's experts use wgmma, not mma.sync"},             \
    {"bulk-copies", "on Hopper, decoding fetches weights with the copy engine, not cp.async"}
/* clang-format on */

/* Fills in those ops and `measure`. A failure goes to wn_backend_fail. */
void wn_cuda_matrix_open(wn_cuda *cuda, const wn_backend_options *options);
void wn_cuda_matrix_close(wn_cuda *cuda);

#endif
