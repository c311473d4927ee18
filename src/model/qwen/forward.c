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

static wn_project_op output_of(const flow *f, const wn_weight *weight, wn_ref mixed) {
    return (wn_project_op){.x = mixed, .products = {{*weight, f->y}}, .count = 1, .accumulate = f->plain};
}

static void mix_ngrams(flow *f, wn_step step, wn_ref lookups) {
    const wn_qwen_ngram *ngram = &f->qwen->ngram;
    const wn_lookup *lookup = &f->qwen->network.lookup;
    wn_weight rows = {lookups, lookup->table->type, step.rows * lookup->count, (int)lookup->table->shape[0],
                      lookup->table->row_bytes};
    wn_project_op project = {.x = wn_activation(&step, ngram->key.cols)};
    wn_ngram_mix_op mix = ngram->mix;
    mix.residual = f->residual;
    mix.key = wn_product_add(&step, &project, &ngram->key);
    mix.value = wn_product_add(&step, &project, &ngram->value);

    settle_residual(f, &step);
    f->ops->embed(&step, &(wn_embed_op){.table = rows, .count = lookup->count, .copies = 1, .out = project.x});
    f->ops->project(&step, &project);
    f->ops->ngram_mix(&step, &mix);
}

static void delta_net(const flow *f, wn_step step, const wn_qwen_delta *delta) {
    wn_project_op project = {.x = f->x};
    wn_delta_net_op net = delta->net;
    net.qkv = wn_product_add(&step, &project, &delta->qkv);
    net.gate = wn_product_add(&step, &project, &delta->gate);
    net.alpha = wn_product_add(&step, &project, &delta->alpha);
    net.beta = wn_product_add(&step, &project, &delta->beta);
    net.out = wn_activation(&step, delta->out.cols);
    wn_project_op out = output_of(f, &delta->out, net.out);
    wn_run_delta_chain(&step, &(wn_delta_chain){&project, &net, &out});
}

/* Writes the rows' cells. Unless that is all that is wanted, attends to them and projects the result. */
static void attention(const flow *f, wn_step step, const wn_qwen_attention *a, bool cells_only) {
    bool selects = a->sparse && !cells_only;
    wn_project_op project = {.x = f->x};
    wn_append_kv_op append = a->append;
    wn_append_index_op append_index = a->append_index;
    wn_select_blocks_op select = a->select;
    wn_attend_op attend = a->attend;
    if (!cells_only) attend.q = wn_product_add(&step, &project, &a->q);
    append.k = wn_product_add(&step, &project, &a->k);
    append.v = wn_product_add(&step, &project, &a->v);
    if (selects) select.q = wn_product_add(&step, &project, &a->index_q);
    if (a->sparse) append_index.k = wn_product_add(&step, &project, &a->index_k);

    append.prep.frequencies = append_index.prep.frequencies = f->qwen->frequencies;
    attend.prep.frequencies = select.prep.frequencies = f->qwen->frequencies;
    if (selects) attend.blocks = select.blocks = wn_activation(&step, select.top);
    if (!cells_only) attend.out = wn_activation(&step, a->out.cols);
    wn_project_op out = output_of(f, &a->out, attend.out);
    wn_run_cell_chain(&step, &(wn_cell_chain){&project, &append, a->sparse ? &append_index : NULL,
                                              selects ? &select : NULL, cells_only ? NULL : &attend, &out});
}

static void run_layer(flow *f, const wn_step *step, const wn_pass *pass, int index) {
    const wn_qwen_layer *layer = &f->qwen->layers[f->qwen->network.first_layer + index];
    read_residual(f, step, &layer->mixer_reader);
    if (layer->recurrent)
        delta_net(f, *step, &layer->delta);
    else
        attention(f, *step, &layer->attention, false);

    read_residual(f, step, &layer->feed_reader);
    const wn_mixture *next = index + 1 < pass->end_layer ? &layer[1].mixture : NULL;
    wn_mixture_run(&layer->mixture, next, *step, pass, index, f->x, f->y);
}

void wn_qwen_forward(const wn_network *network, const wn_pass *pass) {
    wn_step step = pass->step;
    flow f = start_flow(network, &step, pass->residual);
    const wn_qwen *qwen = f.qwen;
    if (!network->first_layer) wn_ends_embed(&qwen->ends, &step, pass, qwen->geometry.streams);

    for (int i = pass->first_layer; i < pass->end_layer; i++) {
        if (network->first_layer + i == qwen->ngram.layer) mix_ngrams(&f, step, pass->lookups);
        run_layer(&f, &step, pass, i);
        if (wn_pass_taps(pass, i)) settle_residual(&f, &step);
        wn_pass_end_layer(network, pass, i);
    }
    settle_residual(&f, &step);
}

void wn_qwen_head(const wn_network *network, wn_step step, wn_ref residual, wn_ref logits, wn_ref echo) {
    flow f = start_flow(network, &step, residual);
    read_residual(&f, &step, &f.qwen->output_reader);
    wn_ends_output(&f.qwen->ends, &step, f.x, logits, echo);
}

/* ---- The MTP head ---- */

/* A plain residual goes in through the final norm of what made it: the trunk, or the draft before. */
static flow start_mtp(const wn_network *network, wn_step *step, const wn_pass *pass, bool after_trunk) {
    flow f = start_flow(network, step, pass->residual);
    const wn_qwen *qwen = f.qwen;
    if (f.plain) read_residual(&f, step, after_trunk ? &qwen->output_reader : &qwen->mtp.output_reader);
    wn_mtp_start(&qwen->mtp.input, &qwen->ends, *step, pass->tokens, f.plain ? f.x : f.residual, f.residual);
    return f;
}

void wn_qwen_follow(const wn_network *network, const wn_pass *pass) {
    wn_step step = pass->step;
    flow f = start_mtp(network, &step, pass, true);
    const wn_qwen_layer *layer = &f.qwen->layers[network->first_layer + network->layers];
    read_residual(&f, &step, &layer->mixer_reader);
    attention(&f, step, &layer->attention, true);
}

void wn_qwen_draft(const wn_network *network, const wn_pass *pass, const wn_draft *draft) {
    wn_step step = pass->step;
    flow f = start_mtp(network, &step, pass, draft->depth == 0);
    run_layer(&f, &step, pass, network->layers);
    read_residual(&f, &step, &f.qwen->mtp.output_reader);
    wn_ends_draft(&f.qwen->ends, step, f.x, draft);
}
