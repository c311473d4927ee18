/* The passes of the draft heads: the preview's MTP, and 0731's DSpark. */
#include "model/deepseek/flow.h"

/* ---- MTP ---- */

static wn_flow start_mtp(const wn_network *network, wn_step *step, const wn_pass *pass) {
    wn_flow f = wn_flow_start(network, step, pass->residual);
    wn_mtp_start(&f.deepseek->mtp, &f.deepseek->ends, *step, pass->tokens, pass->residual, pass->residual);
    return f;
}

void wn_deepseek_mtp_follow(const wn_network *network, const wn_pass *pass) {
    wn_step step = pass->step;
    wn_flow f = start_mtp(network, &step, pass);
    const wn_deepseek_layer *layer = &f.deepseek->layers[network->first_layer + network->layers];
    wn_flow_read(&f, &step, &layer->attention_reader);
    wn_flow_extend_window(&f, step, layer);
}

void wn_deepseek_mtp_draft(const wn_network *network, const wn_pass *pass, const wn_draft *draft) {
    wn_step step = pass->step;
    wn_flow f = start_mtp(network, &step, pass);
    wn_flow_layer(&f, &step, pass, network->layers);
    wn_flow_read(&f, &step, &f.deepseek->draft_reader);
    wn_ends_draft(&f.deepseek->ends, step, f.x, draft);
}

/* ---- DSpark ---- */

/* `width` equal numbers a row, from a table whose rows all lie in one place. */
static wn_ref repeat(wn_step *step, wn_ref constant, int width) {
    int copies = WN_CEIL_DIV(width, WN_CONSTANT_WIDTH);
    wn_embed_op op = {.table = {constant, WN_F32, step->rows, WN_CONSTANT_WIDTH, 0}, .count = 1, .copies = copies};
    op.out = wn_activation(step, (size_t)copies * WN_CONSTANT_WIDTH);
    step->backend->ops.embed(step, &op);
    return op.out;
}

/* The streams are summed as experts are, with equal shares. */
static void average_streams(const wn_flow *f, const wn_step *step, wn_ref residual, wn_ref shares, wn_ref mean) {
    const wn_deepseek_geometry *g = &f->deepseek->geometry;
    if (wn_step_proceed(step)) step->backend->device.zero(step->backend, mean, sizeof(float) * step->rows * g->width);
    f->ops->sum_experts(step, &(wn_sum_experts_op){residual, shares, g->streams, g->width, .y = mean});
}

void wn_dspark_follow(const wn_network *network, const wn_pass *pass) {
    wn_step step = pass->step;
    wn_flow f = wn_flow_start(network, &step, pass->residual);
    const wn_deepseek_geometry *g = &f.deepseek->geometry;
    const wn_dspark *dspark = &f.deepseek->dspark;
    wn_ref shares = repeat(&step, dspark->share, g->streams);
    for (int i = 0; i < dspark->targets; i++) {
        average_streams(&f, &step, i < network->drafts.tap_count ? pass->taps[i].out : pass->residual, shares, f.x);
        f.ops->project(&step, &(wn_project_op){f.x, {{dspark->from_targets[i], f.y}}, 1, .accumulate = i > 0});
    }
    f.ops->norm(&step, &(wn_norm_op){f.y, dspark->target_gain, f.x, g->width, g->epsilon});
    for (int stage = 0; stage < network->drafts.layers; stage++)
        wn_flow_extend_window(&f, step, &f.deepseek->layers[network->first_layer + network->layers + stage]);
}

/* `floats` for each sequence, between arrays whose rows are so many floats apart. */
static void copy_rows(const wn_step *step, int sequences, wn_ref to, size_t to_width, wn_ref from, size_t from_width,
                      size_t floats) {
    for (size_t i = 0; i < (size_t)sequences && wn_step_proceed(step); i++)
        step->backend->device.copy(step->backend, wn_ref_at(to, sizeof(float) * i * to_width),
                                   wn_ref_at(from, sizeof(float) * i * from_width), sizeof(float) * floats);
}

/* Runs the stages, and leaves the logits of all the block's rows in the draft's memory. */
static void draft_block(const wn_network *network, const wn_pass *pass, const wn_draft *draft) {
    wn_step step = pass->step;
    const wn_draft_head *head = &network->drafts;
    wn_ref residual = wn_activation(&step, network->residual_width);
    wn_flow f = wn_flow_start(network, &step, residual);
    f.lone_rows = draft->lone_rows;
    f.ops->embed(&step, &(wn_embed_op){f.deepseek->ends.embedding, pass->tokens, 1, f.write.streams, residual});
    for (int stage = 0; stage < head->layers; stage++) wn_flow_layer(&f, &step, pass, network->layers + stage);
    wn_flow_read(&f, &step, &f.deepseek->draft_reader);

    wn_draft rows = {.sequences = step.rows, .vocabulary = draft->vocabulary};
    rows.logits = wn_activation(&step, draft->vocabulary);
    wn_ends_draft(&f.deepseek->ends, step, f.x, &rows);
    size_t floats = (size_t)head->block * draft->vocabulary;
    copy_rows(&step, draft->sequences, pass->residual, head->memory_width, rows.logits, floats, floats);
}

/* The rows of a block know nothing of each other's picks, so each gets a term from the token before its own. */
void wn_dspark_draft(const wn_network *network, const wn_pass *pass, const wn_draft *draft) {
    const wn_dspark *dspark = &((const wn_deepseek *)network)->dspark;
    const wn_draft_head *head = &network->drafts;
    if (draft->depth == 0) draft_block(network, pass, draft);

    wn_step step = pass->step;
    step.rows = draft->sequences;
    size_t vocabulary = draft->vocabulary;
    wn_ref previous = wn_activation(&step, 1), markov = wn_activation(&step, dspark->markov_in.cols);
    copy_rows(&step, step.rows, previous, 1, pass->tokens, draft->depth ? 1 : head->block, 1);
    copy_rows(&step, step.rows, draft->logits, vocabulary,
              wn_ref_at(pass->residual, sizeof(float) * draft->depth * vocabulary), head->memory_width, vocabulary);
    wn_project_op term = {markov, {{dspark->markov_out, draft->logits}}, 1, .accumulate = true};
    term.products[0].weight.rows = draft->vocabulary;
    step.backend->ops.embed(&step, &(wn_embed_op){dspark->markov_in, previous, 1, 1, markov});
    step.backend->ops.project(&step, &term);
}
