/* Opening, and the choice among the kernels. */
#include "backend/cuda/latent/latent.cuh"

#include "backend/cuda/latent/compress.cuh"
#include "backend/cuda/matrix/chained.cuh"

static bool suits_tensor_cores(const wn_step *step, const wn_attend_latents_op *op) {
    const wn_latent_format *format = &op->latents.format;
    return ((wn_cuda *)step->backend)->tiled_latents && format->dim == WN_LATENT_DIM &&
           format->rotated == WN_LATENT_ROTATED && format->storage != WN_LATENT_F32 && format->rounding != WN_ROUND_FP4;
}

/* Takes scratch for the step's own rows. */
static wn_latent_attention describe(wn_step *step, const wn_attend_latents_op *op) {
    size_t row_bytes = wn_latent_bytes(&op->latents.format);
    void *own_rows = wn_scratch_take(step, step->rows * row_bytes);
    return {wn_ring_rows_of(step, op->window, row_bytes, own_rows),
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
}

static void attend_and_save(const wn_step *step, const wn_new_latents *made, wn_narrowed copy) {
    const wn_ring_rows others[] = {made->compressions[0].tokens, made->compressions[1].tokens};
    wn_attend_latents_in_decode(*step, &made->attention, others, copy);
}

static void attend_latents(const wn_step *caller, const wn_attend_latents_op *op) {
    wn_step step = *caller;
    wn_new_latents made = {.attention = describe(&step, op)};
    if (!suits_tensor_cores(&step, op)) return wn_attend_latents_plainly(step, &made.attention);
    if (step.kind == WN_STEP_PROMPT) return wn_attend_latents_in_prompt(step, &made.attention);
    wn_make_latents(&step, &made);
    attend_and_save(&step, &made, {});
}

static bool run_prompt_chain(wn_step step, const wn_latent_chain *chain) {
    if (!wn_projects_bf16(&step)) return false;
    wn_latent_chain before = *chain;
    before.attend = NULL;
    wn_run_latent_chain(&step, &before);
    wn_step attending = step;
    wn_latent_attention attention = describe(&attending, chain->attend);
    attention.narrow = true;
    wn_attend_latents_in_prompt(attending, &attention);
    wn_project_bf16(&step, chain->by_group, (const uint16_t *)attention.out);
    wn_cuda_project(&step, chain->out);
    return true;
}

bool wn_cuda_latent_chain(const wn_step *caller, const wn_latent_chain *chain) {
    if (!chain->attend || !suits_tensor_cores(caller, chain->attend)) return false;
    if (caller->kind == WN_STEP_PROMPT) return run_prompt_chain(*caller, chain);
    wn_step step = *caller;
    wn_new_latents made = {.attention = describe(&step, chain->attend), .norm = wn_norm_job_of(chain->norm)};
    for (size_t i = 0; i < WN_COUNT(chain->compress); i++) {
        if (chain->compress[i]) made.compressions[i] = wn_compression_of(&step, chain->compress[i]);
    }
    made.normed = wn_narrowed_for(&step, chain->project);
    wn_make_latents(&step, &made);
    wn_project_narrowed(&step, chain->project, made.normed);
    if (chain->select) wn_cuda_select_latents(&step, chain->select);
    wn_narrowed copy = wn_narrowed_for(&step, chain->by_group);
    attend_and_save(&step, &made, copy);
    wn_project_twice(&step, chain->by_group, copy, chain->out);
    return true;
}

void wn_cuda_latent_open(wn_cuda *cuda, const wn_backend_options *options) {
    cuda->tiled_latents = !options->precise && !wn_switched_off(options, "tiled-latents");
    cuda->warpgroup_latents = !wn_switched_off(options, "warpgroup-latents") && wn_has_latent_warpgroups(cuda);
    cuda->backend.ops.compress = wn_cuda_compress;
    cuda->backend.ops.attend_latents = attend_latents;
}
