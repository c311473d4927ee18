/* The ops that read packed weights. */
#ifndef WN_BACKEND_CUDA_MATRIX_MATRIX_CUH
#define WN_BACKEND_CUDA_MATRIX_MATRIX_CUH

#include "backend/cuda/cuda.cuh"

/* clang-format off */
#define WN_CUDA_MATRIX_SWITCHES                                                              \
    {"prompt-products", "prompts use kernels of their own for products, not those of decoding"}, \
    {"warpgroup-products", "on Hopper, a prompt's experts use wgmma, not mma.sync"},             \
    {"narrow-outputs", "a prompt's experts leave bf16 for their sum (other bytes, within a relative 4e-3)"}, \
    {"held-hyper", "a hyper-connection's weights wait in registers (other bytes, within a relative 5e-3)"}, \
    {"wide-products", "large products of several decoded rows take whole multiprocessors, and two tiles a warp"}, \
    {"small-products", "smaller ones share multiprocessors with the kernels before and after them"}, \
    {"solo-experts", "for a few rows, each warp takes whole tiles of an expert (other bytes, within 3e-2)"}, \
    {"bulk-copies", "on Hopper, decoding fetches weights with the copy engine, not cp.async"}, \
    {"paced-copies", "it fetches them no faster than memory gives them, so that other loads do not queue"}, \
    {"short-kernels", "with that engine, common weight types have kernels short enough to be fetched as they start"}
/* clang-format on */

/* Fills in those ops and `measure`. A failure goes to wn_backend_fail. */
void wn_cuda_matrix_open(wn_cuda *cuda, const wn_backend_options *options);
void wn_cuda_matrix_close(wn_cuda *cuda);

#endif
