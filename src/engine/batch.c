#include "engine/batch.h"

#include "engine/arena.h"
#include "engine/experts/experts.h"
#include "engine/launch.h"
#include "engine/stages/stages.h"
#include "engine/state.h"

/* ---- Room ---- */

/* Beside a cache, a prompt step takes no more than it needs. */
static size_t scratch_for(wn_engine *engine, wn_step_kind kind, int rows, int end) {
    if (kind == WN_STEP_DECODE) return engine->plan.decode_scratch;
    return engine->cache ? wn_launch_rehearse(engine, kind, rows, end) : engine->plan.scratch;
}

/* Each chunk moves nearly all the experts that the device lacks, so there are as few as there is room for, and even. */
int wn_batch_chunk(const winnow_sequence *sequence, size_t remaining) {
    enum { PAGES_TO_SPARE = 2 }; /* for one that is begun, and one that is copied before it is written */
    wn_engine *engine = sequence->model->engine;
    const wn_plan *plan = &engine->plan;
    if (!engine->cache || plan->fixed_chunk || !remaining) return (int)WN_MIN(remaining, (size_t)plan->chunk);
    for (size_t pieces = WN_CEIL_DIV(remaining, plan->chunk);; pieces += 1 + pieces / 4) {
        int rows = (int)WN_CEIL_DIV(remaining, pieces);
        if (rows <= plan->least_chunk) return (int)WN_MIN(remaining, (size_t)plan->least_chunk);
        size_t scratch = scratch_for(engine, WN_STEP_PROMPT, rows, sequence->length + rows);
        if (wn_slots_beside(engine, scratch, rows / WN_PAGE_TOKENS + PAGES_TO_SPARE) >= wn_plan_ring(engine))
            return rows;
    }
}

static void trim(const wn_run *runs, int count) {
    for (int i = 0; i < count; i++) wn_sequence_trim(runs[i].sequence);
}

/* Gives the runs their pages, and the step the size of its scratch. */
static bool admit(wn_engine *engine, const wn_batch *batch, wn_step *step, winnow_error *error) {
    bool prompt = batch->kind == WN_STEP_PROMPT;
    int most = prompt ? engine->plan.chunk : WN_DECODE_ROWS, reserved = 0;
    if (step->rows < 1 || step->rows > most || (prompt && batch->run_count != 1))
        return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "a step of %d rows in %d runs is outside the plan of %d rows",
                       step->rows, batch->run_count, most);
    for (const wn_run *run = batch->runs; reserved < batch->run_count; run++, reserved++) {
        if (wn_sequence_reserve(run->sequence, run->tokens, run->count, error)) continue;
        trim(batch->runs, reserved);
        return false;
    }
    step->first_position = prompt ? batch->runs->sequence->length : 0;
    step->context = prompt ? step->first_position + step->rows : engine->plan.context;
    step->scratch_limit = scratch_for(engine, step->kind, step->rows, step->context);
    if (!prompt || !engine->cache || wn_slots_beside(engine, step->scratch_limit, 0) > 0) return true;
    trim(batch->runs, reserved);
    return WN_FAIL(error, WINNOW_ERROR_MEMORY, "a step of %d rows has no room beside the context in use", step->rows);
}

/* ---- Running ---- */

wn_logit_row wn_batch_logits(const wn_engine *engine, int row) {
    size_t vocabulary = engine->network->vocabulary;
    return (wn_logit_row){(const float *)engine->logits.host + row * vocabulary,
                          (const float *)engine->peaks.host + row * wn_peak_count(vocabulary)};
}

static void find_peaks(void *context, int row, int thread) {
    (void)thread;
    const wn_engine *engine = context;
    size_t vocabulary = engine->network->vocabulary;
    wn_find_peaks(wn_batch_logits(engine, row).logits, vocabulary,
                  (float *)engine->peaks.host + row * wn_peak_count(vocabulary));
}

static bool deliver_logits(const wn_launch *l, int first, int rows, winnow_error *error) {
    wn_engine *engine = l->engine;
    if (!engine->backend->link.find_peaks) wn_pool_run(engine->pool, rows, find_peaks, engine);
    if (!wn_all_finite((const float *)engine->peaks.host, rows * wn_peak_count(engine->network->vocabulary)))
        return WN_FAIL(
            error, WINNOW_ERROR_NUMERIC,
            "%s: the logits are not finite; the weights may be damaged, or `winnow doctor` may find a faulty kernel",
            wn_gguf_name(l->batch->runs->sequence->model->gguf));
    for (int i = 0; l->batch->on_logits && i < rows; i++)
        l->batch->on_logits(l->batch->user, first + i, wn_batch_logits(engine, i).logits);
    return true;
}

static bool collect(const wn_launch *l, winnow_error *error) {
    int first = l->step.rows - l->batch->logit_rows;
    for (;;) {
        int rows = WN_MIN(l->step.rows - first, WN_DECODE_ROWS);
        if (!wn_backend_wait(l->engine->backend, error) || !wn_model_check(l->batch->runs->sequence->model, error) ||
            !deliver_logits(l, first, rows, error))
            return false;
        first += rows;
        if (first == l->step.rows) return true;
        wn_launch_head(l, first, WN_MIN(l->step.rows - first, WN_DECODE_ROWS));
    }
}

static bool run_staged(wn_launch *l, winnow_error *error) {
    winnow_error failure = {0};
    wn_launch_issue(l);
    bool ok = collect(l, &failure);
    if (!ok && error) *error = failure;
    for (int i = 0; !ok && i < l->batch->run_count; i++) winnow_sequence_clear(l->batch->runs[i].sequence);
    if (l->engine->cache) wn_experts_end(l->engine, failure.status);
    return ok;
}

static bool run_here(wn_engine *engine, const wn_batch *batch, winnow_error *error) {
    winnow_model *model = batch->runs->sequence->model;
    wn_step step = {.kind = batch->kind};
    for (int i = 0; i < batch->run_count; i++) step.rows += batch->runs[i].count;
    if (!admit(engine, batch, &step, error)) return false;

    bool ok = wn_model_load(model, NULL, error) && wn_model_check(model, error);
    step.scratch = wn_scratch_borrow(engine, step.scratch_limit);
    wn_launch launch = wn_launch_prepare(engine, batch, step);
    ok = ok && wn_launch_stage(&launch, error) && run_staged(&launch, error);
    wn_scratch_give_back(engine, step.scratch);
    if (!ok) trim(batch->runs, batch->run_count);
    wn_arena_return_states(engine, step.kind == WN_STEP_DECODE && step.rows > batch->run_count);
    if (engine->cache) wn_experts_publish(engine->cache);
    return ok;
}

bool wn_batch_run(wn_engine *engine, const wn_batch *batch, winnow_error *error) {
    return wn_stages_run(engine, batch, run_here, error);
}
