#include "cli/bench_model.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/system.h"
#include "engine/estimate.h"
#include "engine/experts/experts.h"
#include "engine/sampler.h"
#include "engine/scheduler/decode.h"
#include "engine/stages/mpi.h"
#include "engine/state.h"
#include "format/reader.h"

enum { WARM_UP_TOKENS = 4 };

typedef struct trial {
    winnow_sequence *sequence;
    winnow_token *prompt;
    size_t vocabulary;
    wn_sha256 *hash;
    wn_profile *profiles; /* [2], or NULL */
} trial;

typedef struct greedy {
    const trial *trial;
    size_t end; /* the position of the first token that is not wanted */
} greedy;

static bool choose(void *user, wn_logit_row row, size_t position, winnow_token *token) {
    const greedy *g = user;
    if (position == g->end) return false;
    *token = wn_likeliest(row, (int)g->trial->vocabulary);
    wn_sha256_add(g->trial->hash, token, sizeof *token);
    return true;
}

/* Through the loop that requests use, with the choice of each token inside the timing. */
static bool generate(const trial *t, int count, winnow_error *error) {
    const wn_plan *plan = &t->sequence->model->engine->plan;
    greedy g = {t, (size_t)t->sequence->length + (size_t)count};
    wn_decoder decoder = {t->sequence, choose, &g, .keeps_logits = true}, *decoders[] = {&decoder};
    decoder.drafter = plan->drafts ? wn_lookup_drafter_new(plan->context, error) : NULL;
    if (plan->drafts && !decoder.drafter) return false;
    wn_pass_costs costs = {0};
    wn_decode_first(&decoder);
    while (!decoder.finished && wn_decode_pass(decoders, 1, &costs, error)) continue;
    if (decoder.drafted) wn_log(WINNOW_LOG_INFO, "%zu of %zu drafts accepted", decoder.accepted, decoder.drafted);
    if (decoder.drafter) decoder.drafter->free(decoder.drafter);
    return decoder.finished;
}

/* Random tokens, new for each seed: a prompt that repeats would find its n-gram rows in the caches. */
static void draw_prompt(const trial *t, uint64_t seed, int length) {
    for (int i = 0; i < length; i++) t->prompt[i] = (winnow_token)(wn_random(wn_random(0, seed), i) % t->vocabulary);
}

static bool time_phase(const trial *t, cli_phase phase, cli_timing *timing, winnow_error *error) {
    const winnow_model *model = t->sequence->model;
    int count = timing->tokens[phase];
    bool profiled = t->profiles && phase != CLI_APPEND;
    cli_moves before = cli_moves_since(model, (cli_moves){0});
    if (profiled) wn_profile_start(model->engine, &t->profiles[phase]);
    double start = wn_seconds();
    bool ok = phase == CLI_DECODE ? generate(t, count, error)
                                  : winnow_sequence_read(t->sequence, t->prompt, count, cli_monitor(), error);
    timing->seconds[phase] = wn_seconds() - start;
    if (profiled) wn_profile_stop(model->engine);
    timing->moves[phase] = cli_moves_since(model, before);
    if (ok && phase != CLI_APPEND)
        wn_sha256_add(t->hash, winnow_sequence_logits(t->sequence), t->vocabulary * sizeof(float));
    return ok;
}

/* The expert cache fills before each prompt, as in a server that waits for one; but not between the phases. */
static bool time_length(trial t, uint64_t seed, cli_timing *timing, winnow_error *error) {
    wn_engine *engine = t.sequence->model->engine;
    t.hash = wn_sha256_new(error);
    if (!t.hash) return false;
    winnow_sequence_clear(t.sequence);
    while (wn_experts_tend(engine)) continue;
    draw_prompt(&t, seed, timing->tokens[CLI_PREFILL]);
    bool ok = time_phase(&t, CLI_PREFILL, timing, error) && time_phase(&t, CLI_DECODE, timing, error);
    draw_prompt(&t, ~seed, timing->tokens[CLI_APPEND]);
    ok = ok && (!timing->tokens[CLI_APPEND] || time_phase(&t, CLI_APPEND, timing, error));
    timing->digest = wn_sha256_finish(t.hash);
    timing->memory = wn_memory_in_use(engine);
    return ok;
}

/* Before the weights load, while nothing else reads the disk. */
static bool load(winnow_model *model, cli_setting *setting, winnow_error *error) {
    const wn_network *network = model->engine->network;
    const wn_plan *plan = &model->engine->plan;
    bool reads_disk = plan->slots && plan->ram_slots < network->layers * network->experts;
    return (!reads_disk || wn_disk_ceiling(model->gguf, &setting->disk_rate, error)) &&
           wn_model_load(model, cli_monitor(), error);
}

static bool time_workload(winnow_model *model, cli_setting *setting, const cli_workload *workload,
                          cli_timing_fn *report, void *user, winnow_error *error) {
    wn_engine *engine = model->engine;
    int longest = 0, generated = workload->generated, appended = workload->appended;
    for (int i = 0; i < workload->count; i++) longest = WN_MAX(longest, workload->prompts[i]);
    trial t = {.sequence = winnow_sequence_new(model, error), .vocabulary = model->facts.vocabulary};
    bool ok = t.sequence && wn_sequence_admits(t.sequence, 0, NULL, (size_t)longest + generated + appended, error);
    t.prompt = ok && load(model, setting, error) ? wn_calloc(WN_MAX(longest, appended), sizeof *t.prompt, error) : NULL;

    wn_profile profiles[2];
    trial profiled = t;
    profiled.profiles = profiles;
    cli_timing unused = {.tokens = {WN_MIN(longest, engine->plan.chunk), WN_MIN(generated, WARM_UP_TOKENS), appended}};
    ok = t.prompt && time_length(t, 0, &unused, error);
    wn_expert_report experts;
    wn_experts_report(engine, &experts);
    setting->link_rate = experts.link_rate;
    for (int i = 0; ok && i < workload->count; i++) {
        int length = workload->prompts[i];
        cli_timing timing = unused =
            (cli_timing){{length, generated, appended}, .profiles = workload->profiled ? profiles : NULL};
        ok = time_length(t, length, &timing, error) &&
             (!workload->profiled || time_length(profiled, length, &unused, error));
        if (ok) report(user, setting, i, &timing);
    }
    free(t.prompt);
    winnow_sequence_free(t.sequence);
    return ok;
}

/* On a device of its own, before the model takes the memory. Without ceilings, rates are still worth having; and one
 * device's say nothing of several. */
static wn_ceilings measure_ceilings(const winnow_options *options) {
    winnow_error error;
    wn_ceilings ceilings = {0};
    if (!wn_budgets_allow_measuring(options) || wn_mpi_launched()) return ceilings;
    wn_pool *pool = wn_pool_new(options->threads, &error);
    wn_backend *backend =
        pool ? wn_backend_open(options->device,
                               &(wn_backend_options){pool, options->precise, .disable = options->disable}, &error)
             : NULL;
    if (backend && !backend->device.measure(backend, &ceilings, &error))
        wn_log(WINNOW_LOG_WARNING, "no ceilings: %s", error.message);
    wn_backend_close(backend);
    wn_pool_free(pool);
    return ceilings;
}

bool cli_time_model(const cli_model_flags *flags, const cli_workload *workload, cli_timing_fn *report, void *user,
                    winnow_error *error) {
    cli_setting setting = {.ceilings = measure_ceilings(&flags->options)};
    winnow_model *model = winnow_model_open(flags->name, &flags->options, cli_monitor(), error);
    if (!model) return false;
    snprintf(setting.device, sizeof setting.device, "%s", model->facts.device);
    setting.synthetic = model->facts.synthetic;
    setting.cached = model->engine->plan.slots > 0;
    setting.layers = model->engine->network->layers;
    setting.cost = wn_network_cost(model->engine->network);
    bool ok = time_workload(model, &setting, workload, report, user, error);
    winnow_model_close(model);
    return ok;
}
