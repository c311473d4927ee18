/* The back end's wn_link_calls. */
#ifndef WN_BACKEND_CUDA_LINK_CUH
#define WN_BACKEND_CUDA_LINK_CUH

#include "backend/cuda/cuda.cuh"

void wn_cuda_link_open(wn_cuda *cuda);
void wn_cuda_link_close(wn_cuda *cuda);

/* fetch.cu */
void wn_cuda_fetch(wn_backend *backend, const wn_fetch *fetch);

/* Forgets an announcement, which a step that failed may have left unreceived. */
void wn_cuda_link_reset(wn_cuda *cuda);

#endif
