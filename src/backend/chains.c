#include "backend/backend.h"

void wn_run_delta_chain(const wn_step *step, const wn_delta_chain *chain) {
    const wn_backend *backend = step->backend;
    if (backend->chains.delta && backend->chains.delta(step, chain)) return;
    backend->ops.project(step, chain->in);
    backend->ops.delta_net(step, chain->net);
    backend->ops.project(step, chain->out);
}

void wn_run_cell_chain(const wn_step *step, const wn_cell_chain *chain) {
    const wn_backend *backend = step->backend;
    if (backend->chains.cells && backend->chains.cells(step, chain)) return;
    backend->ops.project(step, chain->in);
    backend->ops.append_kv(step, chain->append_kv);
    if (chain->append_index) backend->ops.append_index(step, chain->append_index);
    if (chain->select) backend->ops.select_blocks(step, chain->select);
    if (!chain->attend) return;
    backend->ops.attend(step, chain->attend);
    backend->ops.project(step, chain->out);
}

void wn_run_latent_chain(const wn_step *step, const wn_latent_chain *chain) {
    const wn_backend *backend = step->backend;
    if (backend->chains.latents && backend->chains.latents(step, chain)) return;
    for (size_t i = 0; i < WN_COUNT(chain->compress); i++) {
        if (chain->compress[i]) backend->ops.compress(step, chain->compress[i]);
    }
    backend->ops.norm(step, chain->norm);
    backend->ops.project(step, chain->project);
    if (chain->select) backend->ops.select_latents(step, chain->select);
    if (!chain->attend) return;
    backend->ops.attend_latents(step, chain->attend);
    backend->ops.project(step, chain->by_group);
    backend->ops.project(step, chain->out);
}
