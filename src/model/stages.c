#include "model/stages.h"

void wn_ends_bind(wn_binder *binder, wn_ends *ends, int width) {
    const wn_tensor *embedding = wn_bind_tensor(binder, "token_embd.weight", width, 0, 1);
    if (!embedding) return;
    if (embedding->rows < 1 || embedding->rows > WN_MAX_VOCABULARY)
        wn_bind_fail(binder, WINNOW_ERROR_UNSUPPORTED, "the vocabulary has %zu tokens, but must have from 1 to %d",
                     embedding->rows, WN_MAX_VOCABULARY);
    int vocabulary = binder->network->vocabulary = (int)embedding->rows;
    ends->tied = !wn_bind_find(binder, "output.weight");
    if (ends->tied && binder->network->residual_width > width)
        wn_log(WINNOW_LOG_WARNING,
               "%s: has no output.weight, unlike the published models; the embedding is used in its place",
               wn_gguf_name(binder->gguf));
    wn_bind_matrix(binder, &ends->embedding, ends->tied ? WN_USE_HEAD : WN_USE_EMBEDDING, "token_embd.weight", width,
                   vocabulary);
    if (!ends->tied) wn_bind_matrix(binder, &ends->output, WN_USE_HEAD, "output.weight", width, vocabulary);
}

void wn_ends_embed(const wn_ends *ends, const wn_step *step, const wn_pass *pass, int streams) {
    if (pass->first_layer == 0)
        step->backend->ops.embed(step, &(wn_embed_op){ends->embedding, pass->tokens, 1, streams, pass->residual});
}

void wn_ends_output(const wn_ends *ends, const wn_step *step, wn_ref x, wn_ref logits, wn_ref echo) {
    wn_product product = {ends->tied ? ends->embedding : ends->output, logits};
    step->backend->ops.project(step, &(wn_project_op){.x = x, .products = {product}, .count = 1, .echo = echo});
}

void wn_ends_draft(const wn_ends *ends, wn_step step, wn_ref x, const wn_draft *draft) {
    wn_ends candidates = *ends;
    candidates.embedding.rows = candidates.output.rows = draft->vocabulary;
    step.rows = draft->sequences;
    wn_ends_output(&candidates, &step, x, draft->logits, (wn_ref){0});
}

void wn_mixture_bind(wn_binder *binder, wn_mixture *mixture, int width, int shared_hidden, int expert_hidden) {
    int experts = binder->network->experts;
    wn_feed_forward_op *op = &mixture->shared;
    wn_bind_matrix(binder, &op->gate, WN_USE_MATRIX, experts ? "ffn_gate_shexp.weight" : "ffn_gate.weight", width,
                   shared_hidden);
    wn_bind_matrix(binder, &op->up, WN_USE_MATRIX, experts ? "ffn_up_shexp.weight" : "ffn_up.weight", width,
                   shared_hidden);
    wn_bind_matrix(binder, &op->down, WN_USE_MATRIX, experts ? "ffn_down_shexp.weight" : "ffn_down.weight",
                   shared_hidden, width);
    if (!experts) return;
    mixture->route.used = binder->network->experts_used;
    wn_bind_matrix(binder, &mixture->route.router, WN_USE_MATRIX, "ffn_gate_inp.weight", width, experts);
    wn_bind_experts(binder, &mixture->experts, width, expert_hidden);
}

static wn_route_op route(wn_route_op op, wn_step *step, const wn_pass *pass, wn_ref x) {
    op.x = x;
    op.tokens = pass->tokens;
    op.shares = wn_activation(step, op.used);
    op.choices = wn_activation(step, op.used);
    step->backend->ops.route(step, &op);
    return op;
}

void wn_mixture_run(const wn_mixture *mixture, const wn_mixture *next, wn_step step, const wn_pass *pass, int layer,
                    wn_ref x, wn_ref y) {
    const wn_ops *ops = &step.backend->ops;
    const wn_provider *provider = &pass->provider;
    wn_mixture m = *mixture;
    int used = m.route.used, width = m.shared.down.rows;
    m.shared.x = m.experts.x = x;
    m.shared.out = y;
    bool together = used && step.kind == WN_STEP_DECODE; /* in a prompt, it covers the provider's delay instead */
    if (together) m.route.shared = m.shared;
    if (used) {
        m.route = route(m.route, &step, pass, x);
        m.experts.choices = m.route.choices;
        m.experts.only_summed = true;
        bool forecasts = provider->wants_forecasts && next;
        wn_ref forecast = forecasts ? route(next->route, &step, pass, x).choices : (wn_ref){0};
        provider->routed(provider->context, &step, layer, &m.experts, forecast);
    }
    if (!together) ops->feed_forward(&step, &m.shared);
    if (!used) return;

    m.experts.out = wn_activation(&step, (size_t)used * width);
    provider->compute(provider->context, &step, layer, &m.experts);
    ops->sum_experts(&step, &(wn_sum_experts_op){m.experts.out, m.route.shares, used, width, y, m.experts.only_summed});
}

wn_ref wn_product_add(wn_step *step, wn_project_op *op, const wn_weight *weight) {
    wn_ref out = wn_activation(step, weight->rows);
    op->products[op->count++] = (wn_product){*weight, out};
    return out;
}

bool wn_pass_taps(const wn_pass *pass, int layer) {
    for (int i = 0; i < pass->tap_count; i++) {
        if (pass->taps[i].layer == layer) return true;
    }
    return false;
}

void wn_pass_end_layer(const wn_network *network, const wn_pass *pass, int layer) {
    wn_backend *backend = pass->step.backend;
    if (pass->next_layer) *pass->next_layer = layer + 1;
    size_t bytes = sizeof(float) * pass->step.rows * network->residual_width;
    for (int i = 0; i < pass->tap_count && wn_step_proceed(&pass->step); i++) {
        if (pass->taps[i].layer == layer) backend->device.copy(backend, pass->taps[i].out, pass->residual, bytes);
    }
}
