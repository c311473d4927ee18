#include "engine/launch.h"

#include <stdlib.h>
#include <string.h>

#include "engine/experts/experts.h"
#include "engine/head.h"
#include "engine/lookup.h"
#include "engine/profile.h"
#include "engine/state.h"

/* ---- Inputs ---- */

static size_t layer_choice_bytes(const wn_engine *engine, int rows) {
    return engine->synthetic_routing ? WN_ROUND_UP(sizeof(int32_t) * rows * engine->network->experts_used, WN_ALIGN)
                                     : 0;
}

static wn_input_layout lay_out_inputs(const wn_engine *engine, int rows) {
    wn_input_layout at = {0};
    at.tokens = at.rows + WN_ROUND_UP(rows * sizeof(wn_row), WN_ALIGN);
    at.lookups = at.tokens + WN_ROUND_UP(rows * sizeof(winnow_token), WN_ALIGN);
    at.choices = at.lookups + WN_ROUND_UP(rows * wn_lookup_bytes(engine), WN_ALIGN);
    at.bytes = at.choices + engine->network->layers * layer_choice_bytes(engine, rows);
    return at;
}

size_t wn_launch_input_bytes(const wn_engine *engine, int rows) {
    return WN_MAX(lay_out_inputs(engine, rows).bytes, WN_HEAD_INPUT_BYTES);
}

static void stage_rows(const wn_engine *engine, const wn_run *run, wn_row *rows) {
    const winnow_sequence *sequence = run->sequence;
    wn_row row = {.state = wn_ref_address(wn_state_ref(engine, sequence->state)),
                  .pages = wn_ref_address(wn_sequence_page_table(sequence))};
    for (int i = 0; i < run->count; i++) {
        int save = wn_run_save(run, i);
        row.save = save == WN_NO_STATE ? 0 : wn_ref_address(wn_state_ref(engine, save));
        row.position = sequence->length + i;
        row.behind = i;
        rows[i] = row;
    }
}

static void stage_choices(const wn_launch *l, const wn_run *run, int first_row) {
    const wn_engine *engine = l->engine;
    uint8_t *out =
        engine->inputs.host + l->layout.choices + sizeof(int32_t) * first_row * engine->network->experts_used;
    for (int layer = 0; layer < engine->network->layers; layer++, out += layer_choice_bytes(engine, l->step.rows))
        wn_routing_copy(engine->routing, (int)(run->sequence->stream % 1024), layer, run->sequence->length, run->count,
                        (int32_t *)out);
}

static void stage_run(const wn_launch *l, const wn_run *run, int first_row, int upcoming) {
    uint8_t *inputs = l->engine->inputs.host;
    winnow_token *tokens = run->sequence->tokens + run->sequence->length;
    memmove(tokens, run->tokens, (run->count + upcoming) * sizeof *tokens);
    memcpy((winnow_token *)(inputs + l->layout.tokens) + first_row, tokens, run->count * sizeof *tokens);
    stage_rows(l->engine, run, (wn_row *)(inputs + l->layout.rows) + first_row);
    if (l->engine->synthetic_routing) stage_choices(l, run, first_row);
}

/* The disk works on the next chunk's table rows while the device works on this one. */
bool wn_launch_stage(const wn_launch *l, winnow_error *error) {
    const wn_batch *batch = l->batch;
    const wn_run *first = batch->runs;
    for (int i = 0, row = 0; i < batch->run_count; row += batch->runs[i++].count)
        stage_run(l, &batch->runs[i], row, i == 0 ? batch->upcoming : 0);
    if (!wn_lookup_read(l->engine, batch->runs, batch->run_count, l->engine->inputs.host + l->layout.lookups, error))
        return false;
    wn_lookup_prefetch(l->engine, first->sequence->tokens, first->sequence->length + first->count, batch->upcoming);
    return true;
}

wn_launch wn_launch_prepare(wn_engine *engine, const wn_batch *batch, wn_step step) {
    wn_launch l = {.engine = engine, .batch = batch, .step = step, .layout = lay_out_inputs(engine, step.rows)};
    l.step.backend = engine->backend;
    l.inputs = wn_scratch_take_ref(&l.step, l.layout.bytes);
    l.step.row_table = wn_ref_at(l.inputs, l.layout.rows);
    l.residual = wn_activation(&l.step, engine->network->residual_width);
    for (int i = 0; i < engine->network->drafts.tap_count; i++)
        l.head_taps[i] =
            (wn_tap){engine->network->drafts.taps[i], wn_activation(&l.step, engine->network->residual_width)};
    if (step.kind == WN_STEP_DECODE) l.directory = wn_scratch_take_ref(&l.step, wn_experts_directory_bytes(engine));
    return l;
}

/* ---- Experts ----
 *
 * Where a cache works in waves, what runs between a layer's routing and its last wave differs from step to step. So a
 * recording is a list of stretches, with the cache's turn after each but the last. The device never waits for the host
 * inside one. */

struct wn_stretch {
    wn_recording *recording;
    int layer; /* whose experts follow, or -1 */
    wn_step step;
    wn_experts_op op;
};

static bool uses_cache(const wn_launch *l) {
    return l->engine->cache && !l->step.scratch_peak;
}

static bool runs_waves(const wn_launch *l) {
    return uses_cache(l) && l->way != WN_EXPERTS_FETCHED;
}

static void after_routing(void *context, const wn_step *step, int layer, wn_experts_op *op, wn_ref forecast) {
    const wn_launch *l = context;
    if (l->engine->synthetic_routing)
        op->choices = wn_ref_at(l->inputs, l->layout.choices + layer * layer_choice_bytes(l->engine, step->rows));
    op->slots = (wn_ref){&l->engine->expert_table, uses_cache(l) ? 0 : sizeof(wn_expert_slot) * layer * op->experts};
    if (runs_waves(l)) wn_experts_routed(l->engine, step, op, forecast);
    if (l->way == WN_EXPERTS_FETCHED) wn_experts_fetch(l->engine, step, layer, op, l->directory);
}

static void compute_experts(void *context, const wn_step *step, int layer, const wn_experts_op *op) {
    wn_launch *l = context;
    wn_backend *backend = step->backend;
    bool gathers = runs_waves(l) && !l->recorded;
    if (runs_waves(l) && l->recorded) {
        *l->recorded++ = (wn_stretch){backend->device.finish_recording(backend), layer, *step, *op};
        backend->device.record(backend);
    }
    if (gathers) wn_experts_gather(l->engine, step, layer, op);
    if (runs_waves(l)) wn_experts_send_wave(l->engine, step, op);
    backend->ops.experts(step, op);
    if (gathers) wn_experts_release(l->engine);
}

/* ---- Ops ---- */

static void copy(const wn_launch *l, wn_ref to, wn_ref from, size_t bytes) {
    if (wn_step_proceed(&l->step)) l->engine->backend->device.copy(l->engine->backend, to, from, bytes);
}

static wn_hooks hooks_of(const wn_launch *l) {
    return l->batch->hooks ? *l->batch->hooks : (wn_hooks){.end_layer = l->engine->network->layers};
}

static void issue_layers(wn_launch *l) {
    const wn_network *network = l->engine->network;
    wn_hooks hooks = hooks_of(l);
    size_t residual_bytes = sizeof(float) * l->step.rows * network->residual_width;
    wn_profile *profile = l->engine->profile;
    wn_tap taps[WN_MAX_HEAD_TAPS + WN_MAX_LAYERS];
    int tap_count = network->drafts.tap_count;
    memcpy(taps, l->head_taps, sizeof l->head_taps);
    for (int i = 0; i < hooks.tap_count; i++) taps[tap_count++] = hooks.taps[i];
    if (profile) profile->layer = hooks.first_layer;
    copy(l, l->inputs, (wn_ref){&l->engine->inputs, 0}, l->layout.bytes);
    if (l->way == WN_EXPERTS_FETCHED) wn_experts_send_directory(l->engine, &l->step, l->directory);
    if (hooks.first_layer > 0) copy(l, l->residual, hooks.residual, residual_bytes);
    network->forward(network, &(wn_pass){.step = l->step,
                                         .first_layer = hooks.first_layer,
                                         .end_layer = hooks.end_layer,
                                         .residual = l->residual,
                                         .tokens = wn_ref_at(l->inputs, l->layout.tokens),
                                         .lookups = wn_ref_at(l->inputs, l->layout.lookups),
                                         .provider = {after_routing, compute_experts, l, l->way == WN_EXPERTS_FORECAST},
                                         .taps = taps,
                                         .tap_count = tap_count,
                                         .next_layer = profile ? &profile->layer : NULL});
    if (hooks.residual.buffer) copy(l, hooks.residual, l->residual, residual_bytes);
}

/* Always as a decode step, so that a row's logits do not depend on how many rows' were asked for. */
void wn_launch_head(const wn_launch *l, int first, int rows) {
    const wn_network *network = l->engine->network;
    wn_step step = l->step;
    step.kind = WN_STEP_DECODE;
    step.rows = rows;
    wn_ref logits = wn_activation(&step, network->vocabulary);
    wn_ref delivered = {&l->engine->logits, 0}, peaks = {&l->engine->peaks, 0};
    bool echoes = step.backend->link.find_peaks != NULL;
    network->head(network, step, wn_ref_at(l->residual, sizeof(float) * first * network->residual_width), logits,
                  echoes ? delivered : (wn_ref){0});
    if (!echoes)
        copy(l, delivered, logits, sizeof(float) * rows * network->vocabulary);
    else if (wn_step_proceed(&step))
        step.backend->link.find_peaks(step.backend, peaks, logits, rows, network->vocabulary);
}

static void issue_all(wn_launch *l) {
    int wanted = l->batch->logit_rows;
    issue_layers(l);
    if (wanted) wn_launch_head(l, l->step.rows - wanted, WN_MIN(wanted, WN_DECODE_ROWS));
}

size_t wn_launch_rehearse(wn_engine *engine, wn_step_kind kind, int rows, int context) {
    size_t peak = 0;
    wn_batch batch = {.kind = kind, .logit_rows = engine->network->later_layers ? 0 : rows};
    wn_launch l = wn_launch_prepare(engine, &batch,
                                    (wn_step){.kind = kind,
                                              .rows = rows,
                                              .first_position = kind == WN_STEP_PROMPT ? context - rows : 0,
                                              .context = context,
                                              .scratch = {&engine->arena, 0},
                                              .scratch_peak = &peak});
    if (kind == WN_STEP_DECODE && engine->plan.slots) l.way = WN_EXPERTS_FORECAST;
    issue_all(&l);
    if (engine->network->drafts.kind) wn_head_follow(&l);
    size_t drafting = kind == WN_STEP_DECODE ? wn_head_rehearse(engine) : 0;
    return WN_ROUND_UP(WN_MAX(peak, drafting), WN_ALIGN);
}

/* ---- Recordings ---- */

static void discard(wn_backend *backend, wn_stretch **stretches) {
    for (wn_stretch *at = *stretches; at; at = at->layer < 0 ? NULL : at + 1) {
        if (at->recording) backend->device.discard(backend, at->recording);
    }
    free(*stretches);
    *stretches = NULL;
}

void wn_launch_discard_recordings(wn_engine *engine) {
    for (int i = 0; i < WN_EXPERT_WAYS * WN_DECODE_ROWS; i++)
        discard(engine->backend, &engine->recordings[i / WN_DECODE_ROWS][i % WN_DECODE_ROWS]);
}

static void record(wn_launch *l, wn_stretch **stretches) {
    wn_backend *backend = l->engine->backend;
    l->recorded = *stretches = wn_calloc(runs_waves(l) ? l->engine->network->layers + 1 : 1, sizeof **stretches, NULL);
    if (!l->recorded) return;
    backend->device.record(backend);
    issue_all(l);
    *l->recorded = (wn_stretch){.recording = backend->device.finish_recording(backend), .layer = -1};
    l->recorded = NULL;
    if (!wn_step_proceed(&l->step)) discard(backend, stretches);
}

static void replay(const wn_launch *l, const wn_stretch *at) {
    wn_backend *backend = l->engine->backend;
    backend->device.replay(backend, at->recording);
    for (; at->layer >= 0 && wn_step_proceed(&l->step); at++) {
        wn_experts_gather(l->engine, &at->step, at->layer, &at->op);
        if (wn_step_proceed(&l->step)) backend->device.replay(backend, at[1].recording);
        wn_experts_release(l->engine);
    }
}

void wn_launch_issue(wn_launch *l) {
    wn_engine *engine = l->engine;
    wn_hooks hooks = hooks_of(l);
    if (engine->cache) l->way = wn_experts_begin(engine, &l->step, hooks.first_layer, hooks.end_layer);
    bool usual = l->step.kind == WN_STEP_DECODE && !l->batch->hooks &&
                 (l->batch->logit_rows == l->step.rows || engine->network->later_layers);
    wn_stretch **stretches = usual && engine->backend->device.record && !engine->profile
                                 ? &engine->recordings[l->way][l->step.rows - 1]
                                 : NULL;
    if (stretches && !*stretches) record(l, stretches);
    size_t residual_bytes = sizeof(float) * l->step.rows * engine->network->residual_width;
    if (l->batch->from_stage.buffer) copy(l, l->residual, l->batch->from_stage, residual_bytes);
    if (stretches && *stretches)
        replay(l, *stretches);
    else
        issue_all(l);
    if (l->batch->to_stage.buffer) copy(l, l->batch->to_stage, l->residual, residual_bytes);
    if (engine->network->drafts.kind && hooks.end_layer == engine->network->layers) wn_head_follow(l);
    if (l->way == WN_EXPERTS_FETCHED) wn_experts_account(engine, &l->step);
}
