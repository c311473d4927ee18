/* The ops that are no matrix products: they normalise rows, or mix them along a sequence. */
#ifndef WN_BACKEND_CUDA_MIXERS_CUH
#define WN_BACKEND_CUDA_MIXERS_CUH

#include "backend/cuda/cuda.cuh"

void wn_cuda_norm(const wn_step *step, const wn_norm_op *op);
void wn_cuda_ngram_mix(const wn_step *caller, const wn_ngram_mix_op *op);
void wn_cuda_delta_net(const wn_step *caller, const wn_delta_net_op *op);
void wn_cuda_append_kv(const wn_step *step, const wn_append_kv_op *op);
void wn_cuda_append_index(const wn_step *step, const wn_append_index_op *op);
void wn_cuda_select_blocks(const wn_step *caller, const wn_select_blocks_op *op);
void wn_cuda_attend(const wn_step *caller, const wn_attend_op *op);

#endif
