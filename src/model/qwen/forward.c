/* The forward pass. Functions take the step by value, so the activations that they take from it end with them. */
#include "model/qwen/qwen.h"

/* What flows between sublayers. With hyper-connections a sublayer leaves its result in `y`, and the next read writes
 * it back. With a plain residual `y` is the residual itself, and results are added to it. */
typedef struct flow {
    const wn_qwen *qwen;
    const wn_ops *ops;
    wn_ref residual; /* [streams][width] */
    wn_ref x, y;     /* [width] */
    wn_ref shares;   /* [streams] */
    bool plain, write_pending;
} flow;

static flow start_flow(const wn_network *network, wn_step *step, wn_ref residual) {
    const wn_qwen *qwen = (const wn_qwen *)network;
    const wn_qwen_geometry *g = &qwen->geometry;
    flow f = {.qwen = qwen, .ops = &step->backend->ops, .residual = residual, .plain = !g->low_rank};
    f.x = wn_activation(step, g->width);
    f.y = f.plain ? residual : wn_activation(step, g->width);
    f.shares = wn_activation(step, g->streams);
    return f;
}

static wn_hyper_write_op pending_write(const flow *f) {
    const wn_qwen_geometry *g = &f->qwen->geometry;
    return (wn_hyper_write_op){f->residual, f->write_pending ? f->y : (wn_ref){0}, f->shares, g->streams, g->width};
}

static void read_residual(flow *f, const wn_step *step, const wn_qwen_reader *reader) {
    if (f->plain) {
        f->ops->norm(step, &(wn_norm_op){f->residual, reader->gain, f->x, reader->write.width, reader->epsilon});
        return;
    }
    wn_hyper_read_op read = *reader;
    read.write = pending_write(f);
    read.x = f->x;
    read.shares = f->shares;
    f->ops->hyper_read(step, &read);
    f->write_pending = true;
}

/* Brings the residual up to date for anyone but the next read. */
static void settle_residual(flow *f, const wn_step *step) {
    wn_hyper_write_op write = pending_write(f);
    if (f->write_pending) f->ops->hyper_write(step, &write);
    f->write_pending = false;
}

/* Adds a product to `op`, and gives its output. */
static wn_ref product(wn_step *step, wn_project_op *op, const wn_weight *weight) {
    wn_ref out = wn_activation(step, weight->rows);
    op->products[op->count++] = (wn_product){*weight, out};
    return out;
}

static void project_out(const flow *f, const wn_step *step, const wn_weight *weight, wn_ref mixed) {
    f->ops->project(step,
                    &(wn_project_op){.x = mixed, .products = {{*weight, f->y}}, .count = 1, .accumulate = f->plain});
}

static void mix_ngrams(flow *f, wn_step step, wn_ref lookups) {
    const wn_qwen_ngram *ngram = &f->qwen->ngram;
    const wn_lookup *lookup = &f->qwen->network.lookup;
    wn_weight rows = {lookups, lookup->table->type, step.rows * lookup->count, (int)lookup->table->shape[0],
                      lookup->table->row_bytes};
    wn_project_op project = {.x = wn_activation(&step, ngram->key.cols)};
    wn_ngram_mix_op mix = ngram->mix;
    mix.residual = f->residual;
    mix.key = product(&step, &project, &ngram->key);
    mix.value = product(&step, &project, &ngram->value);

    settle_residual(f, &step);
    f->ops->embed(&step, &(wn_embed_op){.table = rows, .count = lookup->count, .copies = 1, .out = project.x});
    f->ops->project(&step, &project);
    f->ops->ngram_mix(&step, &mix);
}

static void delta_net(const flow *f, wn_step step, const wn_qwen_delta *delta) {
    wn_project_op project = {.x = f->x};
    wn_delta_net_op net = delta->net;
    net.qkv = product(&step, &project, &delta->qkv);
    net.gate = product(&step, &project, &delta->gate);
    net.alpha = product(&step, &project, &delta->alpha);
    net.beta = product(&step, &project, &delta->beta);
    f->ops->project(&step, &project);

    net.out = wn_activation(&step, delta->out.cols);
    f->ops->delta_net(&step, &net);
    project_out(f, &step, &delta->out, net.out);
}

static void attention(const flow *f, wn_step step, const wn_qwen_attention *a) {
    wn_project_op project = {.x = f->x};
    wn_append_kv_op append = a->append;
    wn_append_index_op append_index = a->append_index;
    wn_select_blocks_op select = a->select;
    wn_attend_op attend = a->attend;
    attend.q = product(&step, &project, &a->q);
    append.k = product(&step, &project, &a->k);
    append.v = product(&step, &project, &a->v);
    if (a->sparse) {
        select.q = product(&step, &project, &a->index_q);
        append_index.k = product(&step, &project, &a->index_k);
    }
    f->ops->project(&step, &project);

    append.prep.frequencies = attend.prep.frequencies = f->qwen->frequencies;
    f->ops->append_kv(&step, &append);
    if (a->sparse) {
        append_index.prep.frequencies = select.prep.frequencies = f->qwen->frequencies;
        attend.blocks = select.blocks = wn_activation(&step, select.top);
        f->ops->append_index(&step, &append_index);
        f->ops->select_blocks(&step, &select);
    }
    attend.out = wn_activation(&step, a->out.cols);
    f->ops->attend(&step, &attend);
    project_out(f, &step, &a->out, attend.out);
}

static void feed_forward(const flow *f, const wn_step *step, const wn_qwen_layer *layer) {
    wn_feed_forward_op op = layer->feed_forward;
    op.x = f->x;
    op.out = f->y;
    op.accumulate = f->plain;
    f->ops->feed_forward(step, &op);
}

/* Routing comes first, so that experts that must be fetched can travel while the shared one computes. */
static void mixture_of_experts(const flow *f, wn_step step, int index, wn_provider provider) {
    const wn_qwen_layer *layer = &f->qwen->layers[index];
    wn_experts_op experts = layer->experts;
    int used = experts.used, width = experts.down.rows;
    wn_ref shares = wn_activation(&step, used);
    experts.x = f->x;
    experts.choices = wn_activation(&step, used);
    f->ops->route(&step, &(wn_route_op){f->x, layer->router, used, experts.choices, shares});
    feed_forward(f, &step, layer);

    experts.out = wn_activation(&step, (size_t)used * width);
    provider.provide(provider.context, &step, index, &experts);
    f->ops->experts(&step, &experts);
    f->ops->sum_experts(&step, &(wn_sum_experts_op){experts.out, shares, used, width, f->y});
}

static void serve_taps(flow *f, const wn_step *step, const wn_pass *pass, int layer) {
    size_t bytes = sizeof(float) * step->rows * f->qwen->network.residual_width;
    for (int i = 0; i < pass->tap_count; i++) {
        if (pass->taps[i].layer != layer) continue;
        settle_residual(f, step);
        if (wn_step_proceed(step)) step->backend->device.copy(step->backend, pass->taps[i].out, f->residual, bytes);
    }
}

void wn_qwen_forward(const wn_network *network, const wn_pass *pass) {
    wn_step step = pass->step;
    flow f = start_flow(network, &step, pass->residual);
    const wn_qwen *qwen = f.qwen;
    if (pass->first_layer == 0)
        f.ops->embed(&step, &(wn_embed_op){qwen->embedding, pass->tokens, 1, qwen->geometry.streams, f.residual});

    for (int i = pass->first_layer; i < pass->end_layer; i++) {
        const wn_qwen_layer *layer = &qwen->layers[i];
        if (i == qwen->ngram.layer) mix_ngrams(&f, step, pass->lookups);

        read_residual(&f, &step, &layer->mixer_reader);
        if (layer->recurrent)
            delta_net(&f, step, &layer->delta);
        else
            attention(&f, step, &layer->attention);

        read_residual(&f, &step, &layer->feed_reader);
        if (network->experts)
            mixture_of_experts(&f, step, i, pass->provider);
        else
            feed_forward(&f, &step, layer);

        serve_taps(&f, &step, pass, i);
    }
    settle_residual(&f, &step);
}

void wn_qwen_head(const wn_network *network, wn_step step, wn_ref residual, wn_ref logits) {
    flow f = start_flow(network, &step, residual);
    read_residual(&f, &step, &f.qwen->output_reader);
    const wn_weight *output = f.qwen->tied ? &f.qwen->embedding : &f.qwen->output;
    f.ops->project(&step, &(wn_project_op){.x = f.x, .products = {{*output, logits}}, .count = 1});
}
