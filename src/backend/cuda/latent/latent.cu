#include "backend/cuda/latent/latent.cuh"

void wn_cuda_latent_open(wn_cuda *, const wn_backend_options *) {
}
