/* The ops that make latent rows and attend to them. */
#ifndef WN_BACKEND_CUDA_LATENT_LATENT_CUH
#define WN_BACKEND_CUDA_LATENT_LATENT_CUH

#include "backend/cuda/cuda.cuh"

// clang-format off
#define WN_CUDA_LATENT_SWITCHES                                                                                   \
    {"tiled-latents", "attention over latent rows on tensor cores (other bytes, within a relative 4.2e-4)"},      \
    {"warpgroup-latents", "on Hopper, a prompt's latent attention uses wgmma, not mma.sync (the bytes may " \
                          "differ, within a relative 4.2e-4)"}
// clang-format on

/* Fills in compress and attend_latents, once the stream exists. There is nothing to close. */
void wn_cuda_latent_open(wn_cuda *cuda, const wn_backend_options *options);

bool wn_cuda_latent_chain(const wn_step *caller, const wn_latent_chain *chain);

#endif
