#include "backend/harness/trials.h"

#include <string.h>

#include "base/random.h"

enum {
    SMALL_BATCH = 6,
    ROWS_ALONE = 12, /* enough to reach every manner of run */
    REPLAYS = 3,
    FINITE_PATTERN = 0x4242,
};

typedef struct session {
    wn_examination ask;
    wn_rig rig;
    wn_contents first, later;
    bool stopped; /* the back end failed */
} session;

static bool finish_work(session *s, wn_subject *subject) {
    winnow_error error;
    if (wn_backend_wait(subject->backend, &error)) return true;
    wn_string_printf(s->ask.findings, "%s\n", error.message);
    s->ask.outcome->device_lost = !wn_subject_answers(subject);
    s->stopped = true;
    return false;
}

static wn_recording *record(wn_rig *rig, const wn_step *step) {
    wn_backend *backend = step->backend;
    backend->device.wait(backend);
    if (backend->failure.status != WINNOW_OK) return NULL;
    backend->device.record(backend);
    wn_rig_call(rig, step, 0);
    return backend->device.finish_recording(backend);
}

static bool run(session *s, wn_rig *rig, const wn_trial *trial, wn_contents *contents) {
    wn_backend *backend = rig->subject->backend;
    wn_recording *recording = NULL;
    wn_rig_load(rig, trial);
    for (int first = 0; first < trial->rows && backend->failure.status == WINNOW_OK; first += trial->piece) {
        wn_step step = wn_rig_stage(rig, trial, first, WN_MIN(trial->piece, trial->rows - first));
        if (trial->replays && first == 0) recording = record(rig, &step);
        if (recording) backend->device.replay(backend, recording);
        if (!trial->replays) wn_rig_call(rig, &step, 0);
        wn_rig_collect_rows(rig, first, contents, s->ask.findings);
    }
    wn_rig_collect_rest(rig, contents, s->ask.findings);
    if (recording) backend->device.discard(backend, recording);
    return finish_work(s, rig->subject);
}

static void repeat(session *s, wn_rig *rig, wn_trial trial, const char *how) {
    if (s->stopped) return;
    size_t before = s->ask.findings->length;
    if (run(s, rig, &trial, &s->later)) {
        wn_judge_sameness(s->ask.scene, &trial, &s->first, &s->later, s->ask.findings);
        if (trial.piece == s->ask.scene->rows && !trial.fills_absent_slots)
            wn_judge_strays(s->ask.scene, &trial, &s->later, s->ask.findings);
    }
    if (s->ask.findings->length > before)
        wn_string_printf(s->ask.findings, "  that was %s (%d of the rows a step)\n", how, trial.piece);
}

static void repeat_decoding(session *s, wn_trial whole) {
    wn_trial larger = whole, batches = whole, alone = whole, replayed = whole;
    larger.context = wn_larger_context(s->ask.scene);
    if (!s->ask.scene->fixed_context) repeat(s, &s->rig, larger, "with a larger context");
    batches.piece = SMALL_BATCH;
    if (whole.rows > SMALL_BATCH) repeat(s, &s->rig, batches, "in smaller steps");
    alone.piece = 1;
    alone.rows = WN_MIN(whole.rows, ROWS_ALONE);
    if (whole.rows > 1) repeat(s, &s->rig, alone, "row by row");
    replayed.replays = true;
    replayed.piece = WN_CEIL_DIV(whole.rows, 2 * REPLAYS);
    replayed.rows = WN_MIN(whole.rows, REPLAYS * replayed.piece);
    if (s->ask.subject->backend->device.record) repeat(s, &s->rig, replayed, "recorded once and replayed");
}

static void repeat_in_every_way(session *s, wn_trial whole) {
    const wn_scene *scene = s->ask.scene;
    wn_trial again = whole, last_saves = whole, no_saves = whole, all_slots = whole;
    wn_rig bare = {.scene = s->ask.scene, .subject = s->ask.twin, .copies = 1};
    again.scratch_pattern = FINITE_PATTERN;
    repeat(s, &bare, again, "a second run, with other scratch contents, and other threads and mapped weights on a CPU");
    wn_rig_close(&bare);

    last_saves.saves = WN_SAVES_LAST;
    if (scene->states && !scene->plain && scene->rows > 1) repeat(s, &s->rig, last_saves, "without checkpoints");
    no_saves.saves = WN_SAVES_NONE;
    if (scene->states) repeat(s, &s->rig, no_saves, "without saving");
    all_slots.fills_absent_slots = true;
    if (scene->absent) repeat(s, &s->rig, all_slots, "with a slot for every expert");
    if (scene->kind == WN_STEP_DECODE) repeat_decoding(s, whole);
}

/* The planner rehearses only the largest step, at the end of the largest context. */
static void inspect_plan(session *s) {
    wn_scene *scene = s->ask.scene;
    wn_backend *backend = s->ask.subject->backend;
    int most = scene->kind == WN_STEP_DECODE ? WN_DECODE_ROWS : scene->rows, context = wn_larger_context(scene);
    size_t planned = wn_rehearse(scene, wn_shape_step(scene, backend, most, context - most, context));
    for (int rows = most; rows > 0; rows = rows > WN_DECODE_ROWS ? rows * 3 / 4 : rows - 1) {
        int position = rows % 2 ? 0 : scene->runs[0].position;
        size_t needed = wn_rehearse(scene, wn_shape_step(scene, backend, rows, position, position + rows));
        if (needed <= planned) continue;
        wn_string_printf(s->ask.findings, "scratch: %d rows at %d take %zu bytes, but %d rows ending at %d only %zu\n",
                         rows, position, needed, most, context, planned);
        break;
    }
    finish_work(s, s->ask.subject);
}

static uint64_t digest(const wn_scene *scene, const wn_contents *contents) {
    uint64_t sum = 1;
    for (int i = 0; i < scene->array_count; i++) {
        const uint32_t *words = (const uint32_t *)contents->arrays[i];
        size_t count = words ? wn_array_bytes(&scene->arrays[i]) / sizeof *words : 0;
        for (size_t at = 0; at < count; at++) sum += wn_random(words[at], at * WN_SCENE_ARRAYS + i);
    }
    return sum;
}

static void examine(session *s) {
    const wn_examination *ask = &s->ask;
    wn_trial whole = wn_whole_trial(ask->scene);
    if (!run(s, &s->rig, &whole, &s->first)) return;
    wn_rig_inspect_inputs(&s->rig, ask->findings);
    wn_judge_accuracy(ask->scene, ask->truth, &s->first, ask->precise, ask->outcome, ask->findings);
    for (int i = 0; i < ask->scene->array_count; i++) {
        if (s->first.arrays[i]) memcpy(s->later.arrays[i], s->first.arrays[i], wn_array_bytes(&ask->scene->arrays[i]));
    }
    wn_judge_strays(ask->scene, &whole, &s->later, ask->findings);

    /* An op that is wrong might write anywhere, so it does not get to run without guards. */
    uint64_t results = ask->proven ? digest(ask->scene, &s->first) : 0;
    if (ask->findings->length == 0 && !(ask->proven && *ask->proven == results)) repeat_in_every_way(s, whole);
    if (!s->stopped) inspect_plan(s);
    if (ask->findings->length == 0 && ask->proven && !*ask->proven) *ask->proven = results;
}

void wn_examine(const wn_examination *examination) {
    wn_scene *scene = examination->scene;
    session s = {*examination, .rig = {.scene = scene, .subject = examination->subject, .guarded = true, .copies = 1}};
    winnow_error error;
    if (wn_contents_new(&s.first, scene, &error) && wn_contents_new(&s.later, scene, &error))
        examine(&s);
    else
        wn_string_printf(examination->findings, "%s\n", error.message);
    wn_rig_close(&s.rig);
    wn_backend_wait(examination->subject->backend, NULL);
    wn_contents_free(&s.first);
    wn_contents_free(&s.later);
}
