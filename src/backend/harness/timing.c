/* Times each case as a model would meet it: weights and caches come from memory, and decode steps are replayed. */
#include <math.h>

#include "backend/harness/cases.h"
#include "backend/harness/rig.h"
#include "base/system.h"

enum {
    UNCACHED_BYTES = 256 << 20, /* several times the largest last-level cache of a GPU */
    MAX_COPIES = 256,
    LEAST_DECODE_CALLS = 48, /* in a row, so that the gaps between launches count as they do in a token */
    ROUNDS = 3,
};

#define ROUND_SECONDS 0.004
#define SLOW_SECONDS 0.25 /* a batch this long is not repeated */

typedef struct timer {
    const wn_harness *harness;
    wn_subject subject;
    wn_ceilings ceilings;
    bool device_lost;
} timer;

/* The few rows of a decode step stay in the cache. */
static double traffic_of(const wn_scene *scene, const wn_array *array) {
    if (array->target || (array->per_row && scene->kind == WN_STEP_DECODE)) return 0;
    return array->traffic ? array->traffic : (double)wn_array_bytes(array) * (array->role == WN_UPDATED ? 2 : 1);
}

/* How many copies of the weights and sequences keep them out of the cache; 0 if not even one fits. */
static int count_copies(const wn_scene *scene, wn_backend *backend) {
    double moved = 1, held = 1, rows = 0;
    for (const wn_array *array = scene->arrays; array < scene->arrays + scene->array_count; array++) {
        *(array->per_row ? &rows : &held) += (double)wn_array_bytes(array);
        if (!array->per_row) moved += fmin(traffic_of(scene, array), (double)wn_array_bytes(array));
    }
    double room = 0.8 * (double)backend->device.free_bytes(backend) - rows;
    if (held > room) return 0;
    if (scene->kind == WN_STEP_PROMPT) return 1;
    double affordable = fmin(room / 2, backend->shares_ram ? 0x1p29 : 0x1p33) / held;
    return (int)fmax(fmin(fmin(ceil(UNCACHED_BYTES / moved), MAX_COPIES), affordable), 1);
}

typedef struct batch {
    wn_rig rig;
    wn_step step;
    int calls;
    wn_recording *recording;
} batch;

static void make_calls(batch *b) {
    for (int i = 0; i < b->calls; i++) wn_rig_call(&b->rig, &b->step, i % b->rig.copies);
}

/* Seconds for one batch. */
static double time_batches(batch *b, int count) {
    wn_backend *backend = b->step.backend;
    backend->device.wait(backend);
    double start = wn_seconds();
    for (int i = 0; i < count && backend->failure.status == WINNOW_OK; i++) {
        if (b->recording)
            backend->device.replay(backend, b->recording);
        else
            make_calls(b);
    }
    backend->device.wait(backend);
    return (wn_seconds() - start) / count;
}

/* The best of a few rounds, since whatever else runs can only add to a time. */
static double time_call(batch *b) {
    wn_backend *backend = b->step.backend;
    int copies = b->rig.copies;
    b->calls = 1;
    time_batches(b, 1); /* loads the code and touches the scratch */
    if (b->step.kind == WN_STEP_DECODE)
        b->calls = backend->device.record ? WN_ROUND_UP(LEAST_DECODE_CALLS, copies) : copies;
    if (b->step.kind == WN_STEP_DECODE && backend->device.record && backend->failure.status == WINNOW_OK) {
        backend->device.record(backend);
        make_calls(b);
        b->recording = backend->device.finish_recording(backend);
    }
    double best = time_batches(b, 1);
    for (int round = 0; round < ROUNDS && best < SLOW_SECONDS; round++)
        best = fmin(best, time_batches(b, (int)ceil(ROUND_SECONDS / fmax(best, 1e-6))));
    if (b->recording) backend->device.discard(backend, b->recording);
    return best / b->calls;
}

static bool time_scene(timer *t, wn_scene *scene, int copies, wn_outcome *outcome, winnow_error *error) {
    if (!wn_scene_fill(scene, t->harness->options.pool, error)) return false;
    batch b = {.rig = {.scene = scene, .subject = &t->subject, .copies = copies}};
    wn_trial trial = wn_whole_trial(scene);
    wn_rig_load(&b.rig, &trial);
    b.step = wn_rig_stage(&b.rig, &trial, 0, scene->rows);
    outcome->seconds = time_call(&b);
    wn_rig_close(&b.rig);
    if (!wn_backend_wait(t->subject.backend, error)) {
        outcome->device_lost = t->device_lost = !wn_subject_answers(&t->subject);
        return false;
    }
    outcome->rows = scene->rows;
    outcome->flops = scene->flops;
    for (int i = 0; i < scene->array_count; i++) outcome->bytes += traffic_of(scene, &scene->arrays[i]);
    outcome->floor_seconds = fmax(outcome->bytes / t->ceilings.bytes_per_second, outcome->flops / t->ceilings.flops);
    return true;
}

static wn_verdict try_case(timer *t, wn_scene *scene, wn_outcome *outcome, winnow_error *why) {
    wn_backend *backend = t->subject.backend;
    if (!wn_scene_declare(scene, outcome->name, true, backend->preferred_chunk, why)) return WN_FAILED;
    int copies = count_copies(scene, backend);
    const char *obstacle = !wn_scene_function(scene, backend) ? "the back end has no such op"
                           : !copies                          ? "the device has too little free memory"
                                                              : NULL;
    if (!obstacle) return time_scene(t, scene, copies, outcome, why) ? WN_PASSED : WN_FAILED;
    wn_error_set(why, WINNOW_ERROR_UNSUPPORTED, "%s", obstacle);
    return WN_SKIPPED;
}

static bool time_case(void *context, const char *name) {
    timer *t = context;
    const wn_harness *harness = t->harness;
    if (!wn_case_matches(name, harness->filter) || (harness->starting && !harness->starting(harness->user, name)))
        return true;
    wn_scene scene;
    winnow_error why = {0};
    wn_outcome outcome = {.name = name, .detail = why.message};
    outcome.verdict = try_case(t, &scene, &outcome, &why);
    harness->finished(harness->user, &outcome);
    wn_scene_free(&scene);
    return !t->device_lost;
}

bool wn_harness_time(const wn_harness *harness, winnow_error *error) {
    timer t = {.harness = harness, .ceilings = {INFINITY, INFINITY}};
    if (!wn_subject_open(&t.subject, harness, &harness->options, error)) return false;
    wn_backend *backend = t.subject.backend;
    bool measured = !backend->device.measure || backend->device.measure(backend, &t.ceilings, error);
    if (measured) {

        if (harness->opened) harness->opened(harness->user, backend, &t.ceilings);
        wn_cases_walk(harness->patterns ? harness->patterns : wn_timed_cases, time_case, &t);
    }
    wn_subject_close(&t.subject);
    return measured && (!t.device_lost || WN_FAIL(error, WINNOW_ERROR_DEVICE, "the device stopped working"));
}
