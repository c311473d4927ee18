#include "engine/scheduler/decode.h"

#include <string.h>

#include "base/system.h"
#include "engine/prefix/prefix.h"
#include "engine/stages/stages.h"
#include "engine/state.h"

static void pick(wn_decoder *decoder, wn_logit_row row, int position) {
    decoder->finished = !decoder->choose(decoder->user, row, (size_t)position, &decoder->next);
    decoder->picked++;
}

void wn_decode_first(wn_decoder *decoder) {
    pick(decoder, (wn_logit_row){decoder->sequence->logits, NULL}, decoder->sequence->length);
}

/* Drafts stay in the page of the token before them, so that they never compete for memory. */
static wn_head_client propose(const wn_engine *engine, wn_decoder *decoder, wn_proposal *proposal) {
    int position = decoder->sequence->length;
    int end = WN_MIN(WN_ROUND_UP(position + 1, WN_PAGE_TOKENS), engine->plan.context);
    proposal->count = 0;
    wn_head_client client = {decoder->sequence, decoder->next, 0, &decoder->head};
    if (!decoder->drafter || position >= end) return client;
    client.most = WN_MIN(engine->plan.drafts, end - position - 1);
    decoder->drafter->propose(decoder->drafter, decoder->sequence, decoder->next, client.most, proposal);
    return client;
}

/* A row that a draft follows may turn out to be the last that counts, so it saves its state in a spare one. */
static void add_window(wn_decoding *p, int index, const wn_proposal *proposal) {
    winnow_sequence *sequence = p->decoders[index]->sequence;
    winnow_token *tokens = p->tokens + p->rows;
    int *saves = p->saves + p->rows, drafts = 0;
    tokens[0] = p->decoders[index]->next;
    for (; drafts < proposal->count && (saves[drafts] = wn_state_take(p->engine)) != WN_NO_STATE; drafts++)
        tokens[drafts + 1] = proposal->tokens[drafts];
    p->runs[index] = (wn_run){sequence, tokens, drafts + 1, drafts ? saves : NULL};
    saves[drafts] = sequence->state;
    p->rows += drafts + 1;
    wn_prefixes_prepare(p->engine->prefixes, &p->runs[index], NULL);
}

static void add_windows(wn_decoding *p, wn_pass_costs *costs) {
    wn_proposal proposals[WN_DECODE_ROWS];
    wn_head_client clients[WN_DECODE_ROWS];
    int spare_rows = WN_MIN(WN_DECODE_ROWS - p->count, WN_MAX(p->engine->free_states.count - p->states_left, 0));
    costs->ignored = p->engine->plan.fixed_drafts;
    for (int i = 0; i < p->count; i++) clients[i] = propose(p->engine, p->decoders[i], &proposals[i]);
    if (p->count > 0 && p->engine->network->drafts.kind)
        wn_head_propose(clients, proposals, p->count, spare_rows, costs);
    wn_trim_proposals(costs, proposals, p->count, spare_rows);
    for (int i = 0; i < p->count; i++) add_window(p, i, &proposals[i]);
}

/* The next pass can be refused for lack of room only where it needs a new page. */
static bool keeps_logits(const wn_decoder *decoder, int length) {
    return decoder->keeps_logits && (decoder->finished || length % WN_PAGE_TOKENS == 0);
}

static void sample_window(void *context, int index, int thread) {
    (void)thread;
    wn_decoding *p = context;
    wn_decoder *decoder = p->decoders[index];
    const wn_run *run = &p->runs[index];
    int first = (int)(run->tokens - p->tokens), kept = 0;
    do {
        pick(decoder, wn_batch_logits(p->engine, first + kept), run->sequence->length + kept + 1);
        kept++;
    } while (kept < run->count && !decoder->finished && decoder->next == run->tokens[kept]);
    p->kept[index] = kept;
    decoder->drafted += (size_t)run->count - 1;
    decoder->accepted += (size_t)kept - 1;
    if (keeps_logits(decoder, run->sequence->length + kept))
        memcpy(run->sequence->logits, wn_batch_logits(p->engine, first + kept - 1).logits,
               (size_t)p->engine->network->vocabulary * sizeof(float));
}

static void close_window(const wn_decoding *p, int index) {
    const wn_run *run = &p->runs[index];
    int kept = p->kept[index];
    for (int row = 0; row < run->count - 1; row++)
        if (row != kept - 1) wn_state_give_back(p->engine, run->saves[row]);
    if (!kept) return;
    wn_stages_order_commit(run, kept);
    wn_sequence_commit(run->sequence, run->sequence->length + kept,
                       kept < run->count ? run->saves[kept - 1] : WN_NO_STATE);
    run->sequence->has_logits = keeps_logits(p->decoders[index], run->sequence->length);
}

void wn_decode_begin(wn_decoding *p) {
    add_windows(p, p->costs);
    p->started = wn_seconds();
    wn_stages_order_pass(p->runs, p->count);
}

bool wn_decode_end(wn_decoding *p, winnow_error *error) {
    int count = p->count;
    wn_batch batch = {.kind = WN_STEP_DECODE, .runs = p->runs, .run_count = count, .logit_rows = p->rows};
    bool ok = wn_batch_run(p->engine, &batch, error);
    if (ok) {
        wn_pass_costs_note(p->costs, count, p->rows - count, wn_seconds() - p->started);
        wn_pool_run_brief(p->engine->pool, count, sample_window, p);
    }
    for (int i = 0; i < count; i++) close_window(p, i);
    /* Whose logits were not finite shows only in a pass of its own, so until then all keep their checkpoints. */
    bool blameless = ok || (count > 1 && error->status == WINNOW_ERROR_NUMERIC);
    for (int i = 0; i < count; i++) wn_prefixes_record(p->engine->prefixes, &p->runs[i], blameless ? NULL : error);
    return ok;
}

bool wn_decode_pass(wn_decoder *const *decoders, int count, wn_pass_costs *costs, winnow_error *error) {
    wn_decoding p = {.engine = decoders[0]->sequence->model->engine, .count = count, .costs = costs};
    for (int i = 0; i < count; i++) p.decoders[i] = decoders[i];
    wn_decode_begin(&p);
    return wn_decode_end(&p, error);
}
