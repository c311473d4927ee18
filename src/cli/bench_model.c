#include "cli/bench_model.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/system.h"
#include "engine/sampler.h"
#include "engine/state.h"

enum { WARM_UP_TOKENS = 4 };

typedef struct trial {
    winnow_sequence *sequence;
    const winnow_token *prompt;
    size_t vocabulary;
    wn_sha256 *hash;
} trial;

/* Greedy, with the choice of each token inside the timing. */
static bool generate(const trial *t, int count, winnow_error *error) {
    for (int i = 0; i < count; i++) {
        winnow_token token = wn_likeliest(winnow_sequence_logits(t->sequence), (int)t->vocabulary);
        wn_sha256_add(t->hash, &token, sizeof token);
        if (!winnow_sequence_step(t->sequence, token, error)) return false;
    }
    return true;
}

static bool time_phases(const trial *t, int length, int generated, cli_timing *timing, winnow_error *error) {
    double start = wn_seconds();
    if (!winnow_sequence_read(t->sequence, t->prompt, length, cli_monitor(), error)) return false;
    timing->prefill = length / (wn_seconds() - start);
    wn_sha256_add(t->hash, winnow_sequence_logits(t->sequence), t->vocabulary * sizeof(float));

    start = wn_seconds();
    if (!generate(t, generated, error)) return false;
    timing->decode = generated ? generated / (wn_seconds() - start) : 0;
    wn_sha256_add(t->hash, winnow_sequence_logits(t->sequence), t->vocabulary * sizeof(float));
    return true;
}

static bool time_length(trial t, int length, int generated, cli_timing *timing, winnow_error *error) {
    t.hash = wn_sha256_new(error);
    if (!t.hash) return false;
    winnow_sequence_clear(t.sequence);
    bool ok = time_phases(&t, length, generated, timing, error);
    timing->digest = wn_sha256_finish(t.hash);
    return ok;
}

/* Random tokens: a repetitive prompt would keep the n-gram table's rows in the caches. */
static winnow_token *make_prompt(int length, int vocabulary, winnow_error *error) {
    winnow_token *prompt = wn_calloc(length, sizeof *prompt, error);
    for (int i = 0; prompt && i < length; i++) prompt[i] = (winnow_token)(wn_random(1, i) % vocabulary);
    return prompt;
}

static bool time_workload(winnow_model *model, cli_setting *setting, const cli_workload *workload,
                          cli_timing_fn *report, void *user, winnow_error *error) {
    wn_engine *engine = model->engine;
    int longest = 0;
    for (int i = 0; i < workload->count; i++) longest = WN_MAX(longest, workload->prompts[i]);
    trial t = {.sequence = winnow_sequence_new(model, error), .vocabulary = model->facts.vocabulary};
    bool ok = t.sequence && wn_sequence_admits(t.sequence, NULL, (size_t)longest + workload->generated, error);
    winnow_token *prompt = ok ? make_prompt(longest, model->facts.vocabulary, error) : NULL;
    t.prompt = prompt;

    /* Synthetic routing is an input, like the prompt, and no part of the model's work. */
    if (prompt && t.sequence->routing)
        wn_routing_extend(t.sequence->routing, longest + workload->generated, engine->pool);
    cli_timing timing;
    ok = prompt && time_length(t, WN_MIN(longest, engine->plan.chunk), WN_MIN(workload->generated, WARM_UP_TOKENS),
                               &timing, error);
    setting->cost = wn_network_cost(engine->network);
    for (int i = 0; ok && i < workload->count; i++) {
        ok = time_length(t, workload->prompts[i], workload->generated, &timing, error);
        if (ok) report(user, setting, i, &timing);
    }
    free(prompt);
    winnow_sequence_free(t.sequence);
    return ok;
}

/* On a device of its own, before the model takes the memory. Without ceilings, rates are still worth having. */
static wn_ceilings measure_ceilings(const winnow_options *options) {
    winnow_error error;
    wn_ceilings ceilings = {0};
    wn_pool *pool = wn_pool_new(options->threads, &error);
    wn_backend *backend =
        pool ? wn_backend_open(options->device, &(wn_backend_options){pool, options->precise, options->disable}, &error)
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
    bool ok = time_workload(model, &setting, workload, report, user, error);
    winnow_model_close(model);
    return ok;
}
