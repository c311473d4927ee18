/* What the scheduler's tests share: users whose logits are hashed, and a scheduler that is stepped by hand. */
#ifndef WN_TESTS_SCHEDULER_RIG_H
#define WN_TESTS_SCHEDULER_RIG_H

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/random.h"
#include "engine/sampler.h"
#include "engine/scheduler/scheduler.h"
#include "format/synth.h"

#include <cmocka.h>

enum { MOST_USERS = 8, CHUNK = 64, DRAFTS = 5 };

static const char *spec;

/* Samples `wanted` tokens, and hashes every row of logits that it is shown. */
typedef struct user {
    wn_job job;
    wn_decoder decoder;
    wn_sampler *sampler;
    int vocabulary, wanted;
    winnow_token picks[512];
    uint64_t hash;
    bool ended;
    winnow_status status;
} user;

typedef struct rig {
    winnow_model *model;
    wn_scheduler *scheduler;
    user users[MOST_USERS];
    int count;
} rig;

static bool choose(void *context, wn_logit_row row, size_t position, winnow_token *token) {
    const float *logits = row.logits;
    user *u = context;
    size_t index = position - u->job.prompt_length;
    u->hash = XXH3_64bits_withSeed(logits, (size_t)u->vocabulary * sizeof *logits, u->hash);
    u->picks[index] = *token = wn_sampler_pick_among(u->sampler, row, NULL, position);
    return (int)index + 1 < u->wanted;
}

static void on_begin(void *context, wn_job *job, wn_match match) {
    (void)context, (void)job, (void)match;
}

static void on_progress(void *context, wn_job *job) {
    (void)context;
    assert_in_range(job->read, job->cached, job->prompt_length);
}

static void on_end(void *context, wn_job *job, const winnow_error *failure) {
    (void)context;
    user *u = job->user;
    assert_false(u->ended);
    u->ended = true;
    u->status = failure ? failure->status : WINNOW_OK;
}

/* With the routers' own choices, since generated ones depend on which sequence a job gets. */
static rig *open_rig(winnow_options options) {
    winnow_error error;
    rig *r = calloc(1, sizeof *r);
    if (!options.threads) options.threads = 2;
    r->model = wn_model_new(wn_synth_open(spec, &error), &options, DRAFTS, NULL, &error);
    if (!r->model) fail_msg("%s", error.message);
    r->scheduler = wn_scheduler_new(r->model, &(wn_scheduler_calls){on_begin, on_progress, on_end, r}, &error);
    return r;
}

static void close_rig(rig *r) {
    assert_int_equal(wn_scheduler_workload(r->scheduler).pages_used, 0);
    for (int i = 0; i < r->count; i++) {
        winnow_tokens_free(&r->users[i].job.tokens);
        wn_sampler_free(r->users[i].sampler);
    }
    wn_scheduler_free(r->scheduler);
    winnow_model_close(r->model);
    free(r);
}

/* A prompt of `length` tokens, the first `common` of which are the same for every seed. */
typedef struct order {
    uint64_t seed;
    int length, wanted, common;
} order;

static user *add(rig *r, order o) {
    user *u = &r->users[r->count++];
    u->vocabulary = r->model->facts.vocabulary;
    u->wanted = o.wanted;
    u->sampler = wn_sampler_new(&(winnow_sampling){.temperature = 1, .top_p = 1, .repeat_penalty = 1, .seed = o.seed},
                                u->vocabulary, NULL);
    u->decoder = (wn_decoder){.choose = choose, .user = u};
    u->job = (wn_job){.prompt_length = (size_t)o.length, .decoder = &u->decoder, .user = u};
    for (int i = 0; i < o.length; i++) {
        winnow_token token = (winnow_token)(wn_random(i < o.common ? 0 : o.seed, i) % u->vocabulary);
        wn_tokens_append(&u->job.tokens, &token, 1, NULL);
    }
    wn_job_list list = TAILQ_HEAD_INITIALIZER(list);
    TAILQ_INSERT_TAIL(&list, &u->job, link);
    wn_scheduler_add(r->scheduler, &list);
    return u;
}

static bool step(rig *r) {
    double rest;
    winnow_error error;
    if (!wn_scheduler_step(r->scheduler, &rest, &error)) fail_msg("%s", error.message);
    return rest == 0;
}

static void fail_next_step(rig *r, winnow_status status) {
    wn_backend_fail(r->model->engine->backend, status, "a fault for the test");
}

static void finish(rig *r) {
    while (step(r)) continue;
    for (int i = 0; i < r->count; i++) assert_true(r->users[i].ended);
}

static user alone(order o) {
    rig *r = open_rig((winnow_options){.context = 2048, .chunk = CHUNK});
    add(r, o);
    finish(r);
    user copy = r->users[0];
    close_rig(r);
    return copy;
}

/* Knows the text, and gets one token in four wrong. */
typedef struct oracle {
    wn_drafter drafter;
    user answer;
} oracle;

static void propose(wn_drafter *drafter, const winnow_sequence *sequence, winnow_token next, int most,
                    wn_proposal *proposal) {
    (void)next;
    const user *known = &((oracle *)drafter)->answer;
    size_t index = (size_t)sequence->length - known->job.prompt_length;
    proposal->count = most;
    for (int i = 0; i < most; i++) {
        proposal->tokens[i] = known->picks[++index];
        proposal->tokens[i] ^= wn_random(9, index) % 4 == 0;
        proposal->chances[i] = 100; /* worth any cost, so that the test does not depend on the clock */
    }
}

#endif
