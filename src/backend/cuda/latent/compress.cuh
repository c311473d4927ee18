/* Making latent rows. */
#ifndef WN_BACKEND_CUDA_LATENT_COMPRESS_CUH
#define WN_BACKEND_CUDA_LATENT_COMPRESS_CUH

#include "backend/cuda/latent/attend.cuh"
#include "backend/cuda/norm.cuh"

/* wn_compress_op as kernels see it. */
struct wn_compression {
    wn_ring_rows tokens; /* values, then gates */
    const float *bias, *gain, *frequencies;
    float epsilon;
    bool overlap;
    wn_latent_layout latents;
};

static inline wn_compression wn_compression_of(const wn_step *step, const wn_compress_op *op) {
    size_t part_bytes = (op->overlap ? 2 : 1) * op->latents.format.dim * sizeof(float);
    return {wn_ring_rows_of(step, op->ring, part_bytes, wn_as<float>(op->values), wn_as<float>(op->gates)),
            wn_as<float>(op->bias),
            wn_as<float>(op->gain),
            wn_as<float>(op->frequencies),
            op->epsilon,
            op->overlap,
            op->latents};
}

/* What a decode step makes before it attends, in one kernel. Each part is optional, and all zeros if it is absent. None
 * reads what another writes, and no ring is saved. */
struct wn_new_latents {
    wn_compression compressions[2];
    wn_latent_attention attention; /* makes its own rows */
    wn_norm_job norm;              /* makes no latent row, but would otherwise be a kernel more */
    wn_narrowed normed;            /* a copy of its result */
};

void wn_make_latents(const wn_step *step, const wn_new_latents *job);

/* In any step, and with the saves. */
void wn_cuda_compress(const wn_step *step, const wn_compress_op *op);

#endif
