/* The forward pass. Functions take the step by value, so the activations that they take from it end with them. */
#include "model/deepseek/flow.h"

wn_flow wn_flow_start(const wn_network *network, wn_step *step, wn_ref residual) {
    const wn_deepseek *deepseek = (const wn_deepseek *)network;
    const wn_deepseek_geometry *g = &deepseek->geometry;
    wn_flow f = {.deepseek = deepseek,
                 .ops = &step->backend->ops,
                 .write = {.residual = residual, .streams = g->streams, .width = g->width}};
    f.write.mixing = wn_activation(step, (size_t)g->streams * (1 + g->streams));
    f.x = wn_activation(step, g->width);
    f.y = wn_activation(step, g->width);
    return f;
}

void wn_flow_read(wn_flow *f, const wn_step *step, const wn_manifold_read_op *reader) {
    wn_manifold_read_op read = *reader;
    read.write = f->write;
    read.x = f->x;
    read.mixing = f->write.mixing;
    f->ops->manifold_read(step, &read);
    f->write.y = f->y;
}

/* Brings the residual up to date for anyone but the next read. */
static void settle_residual(wn_flow *f, const wn_step *step) {
    if (f->write.y.buffer) f->ops->manifold_write(step, &f->write);
    f->write.y = (wn_ref){0};
}

static wn_compress_op feed_compressor(wn_step *step, wn_project_op *project, const wn_deepseek_compressor *compressor,
                                      wn_ref frequencies) {
    wn_compress_op op = compressor->op;
    op.values = wn_product_add(step, project, &compressor->values);
    op.gates = wn_product_add(step, project, &compressor->gates);
    op.frequencies = frequencies;
    return op;
}

/* The window is written by attending, here with one head whose result nobody reads. */
static void extend_window(const wn_flow *f, wn_step step, const wn_deepseek_layer *layer, wn_ref kv) {
    wn_attend_latents_op attend = layer->attend;
    attend.heads = 1;
    attend.q = attend.kv = kv;
    attend.frequencies = f->deepseek->frequencies[0];
    attend.out = wn_activation(&step, layer->kv.rows);
    f->ops->attend_latents(&step, &attend);
}

void wn_flow_extend_window(const wn_flow *f, wn_step step, const wn_deepseek_layer *layer) {
    wn_project_op from_x = {.x = f->x};
    wn_ref kv = wn_product_add(&step, &from_x, &layer->kv);
    f->ops->project(&step, &from_x);
    extend_window(f, step, layer, kv);
}

static void attention(const wn_flow *f, wn_step step, const wn_deepseek_layer *layer) {
    const wn_deepseek_geometry *g = &f->deepseek->geometry;
    bool compressed = layer->block > 0, indexed = layer->block == WN_INDEXED_BLOCK;
    wn_attend_latents_op attend = layer->attend;
    wn_select_latents_op select = layer->select;
    wn_compress_op compress = {0}, compress_index = {0};
    attend.frequencies = select.frequencies = f->deepseek->frequencies[compressed];

    wn_project_op from_x = {.x = f->x};
    wn_ref low_query = wn_product_add(&step, &from_x, &layer->query_down);
    attend.kv = wn_product_add(&step, &from_x, &layer->kv);
    if (compressed) compress = feed_compressor(&step, &from_x, &layer->compressor, attend.frequencies);
    if (indexed) {
        compress_index = feed_compressor(&step, &from_x, &layer->index_compressor, attend.frequencies);
        select.weights =
            wn_product_add(&step, &from_x, &layer->index_weights); /* their common factor changes no choice */
    }
    f->ops->project(&step, &from_x);

    wn_project_op from_query = {.x = wn_activation(&step, g->query_rank)};
    attend.q = wn_product_add(&step, &from_query, &layer->query_up);
    if (indexed) select.q = wn_product_add(&step, &from_query, &layer->index_query);
    if (indexed) attend.blocks = select.blocks = wn_activation(&step, select.top);
    attend.out = wn_activation(&step, layer->query_up.rows);
    wn_project_op by_group = {.x = attend.out, .groups = g->groups};
    wn_project_op out = {
        .x = wn_product_add(&step, &by_group, &layer->out_groups), .products = {{layer->out, f->y}}, .count = 1};
    wn_run_latent_chain(
        &step,
        &(wn_latent_chain){.compress = {compressed ? &compress : NULL, indexed ? &compress_index : NULL},
                           .norm = &(wn_norm_op){low_query, layer->query_gain, from_query.x, g->query_rank, g->epsilon},
                           .project = &from_query,
                           .select = indexed ? &select : NULL,
                           .attend = f->lone_rows.buffer ? NULL : &attend,
                           .by_group = &by_group,
                           .out = &out});
    if (!f->lone_rows.buffer) return;

    /* A row by itself sees the whole ring, which by then holds its run. Only the first tokens of a text, before the
     * ring is full, see no later row. */
    extend_window(f, step, layer, attend.kv);
    step.row_table = f->lone_rows;
    f->ops->attend_latents(&step, &attend);
    f->ops->project(&step, &by_group);
    f->ops->project(&step, &out);
}

void wn_flow_layer(wn_flow *f, const wn_step *step, const wn_pass *pass, int index) {
    const wn_deepseek_layer *layer = &f->deepseek->layers[f->deepseek->network.first_layer + index];
    wn_flow_read(f, step, &layer->attention_reader);
    attention(f, *step, layer);

    wn_flow_read(f, step, &layer->feed_reader);
    const wn_mixture *next = index + 1 < pass->end_layer ? &layer[1].mixture : NULL;
    wn_mixture_run(&layer->mixture, next, *step, pass, index, f->x, f->y);
}

void wn_deepseek_forward(const wn_network *network, const wn_pass *pass) {
    wn_step step = pass->step;
    wn_flow f = wn_flow_start(network, &step, pass->residual);
    if (!network->first_layer) wn_ends_embed(&f.deepseek->ends, &step, pass, f.write.streams);

    for (int i = pass->first_layer; i < pass->end_layer; i++) {
        wn_flow_layer(&f, &step, pass, i);
        if (wn_pass_taps(pass, i)) settle_residual(&f, &step);
        wn_pass_end_layer(network, pass, i);
    }
    settle_residual(&f, &step);
}

void wn_deepseek_head(const wn_network *network, wn_step step, wn_ref residual, wn_ref logits, wn_ref echo) {
    wn_flow f = wn_flow_start(network, &step, residual);
    wn_flow_read(&f, &step, &f.deepseek->output_reader);
    wn_ends_output(&f.deepseek->ends, &step, f.x, logits, echo);
}
