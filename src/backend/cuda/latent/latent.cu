/* Opening, and the choice among the kernels of attend_latents. */
#include "backend/cuda/latent/latent.cuh"

#include "backend/cuda/latent/attend.cuh"

static bool suits_tensor_cores(const wn_latent_format *format) {
    return format->dim == WN_LATENT_DIM && format->rotated == WN_LATENT_ROTATED && format->storage != WN_LATENT_F32 &&
           format->rounding != WN_ROUND_FP4;
}

static void attend_latents(const wn_step *caller, const wn_attend_latents_op *op) {
    wn_step step = *caller;
    size_t row_bytes = wn_latent_bytes(&op->latents.format);
    void *own_rows = wn_scratch_take(&step, step.rows * row_bytes);
    wn_latent_attention attention = {wn_ring_rows_of(&step, op->window, row_bytes, own_rows),
                                     wn_as<float>(op->q),
                                     wn_as<float>(op->kv),
                                     wn_as<float>(op->kv_gain),
                                     wn_as<float>(op->sinks),
                                     wn_as<float>(op->frequencies),
                                     wn_as<float>(op->out),
                                     op->heads,
                                     op->epsilon,
                                     op->latents,
                                     wn_as<int32_t>(op->blocks),
                                     op->blocks.buffer ? op->top : 0};
    if (!((wn_cuda *)step.backend)->tiled_latents || !suits_tensor_cores(&op->latents.format))
        wn_attend_latents_plainly(step, &attention);
    else if (step.kind == WN_STEP_PROMPT)
        wn_attend_latents_in_prompt(step, &attention);
    else
        wn_attend_latents_in_decode(step, &attention);
}

void wn_cuda_latent_open(wn_cuda *cuda, const wn_backend_options *options) {
    cuda->tiled_latents = !options->precise && !wn_switched_off(options, "tiled-latents");
    cuda->warpgroup_latents = !wn_switched_off(options, "warpgroup-latents") && wn_has_latent_warpgroups(cuda);
    cuda->backend.ops.compress = wn_cuda_compress;
    cuda->backend.ops.attend_latents = attend_latents;
}
