/* The engine's promises, on the best device that opens: what stays exact, the four hooks, and refusals. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "engine/batch.h"
#include "engine/state.h"
#include "format/synth.h"

#include <cmocka.h>

enum { SEQUENCES = 48, SPARE_STATES = 8, PROMPT = 300, MOST_TOKENS = 1024 };

static const char *spec;
static winnow_token text[MOST_TOKENS];

typedef struct rig {
    winnow_model *model;
    size_t row_bytes;
    float *rows; /* [WN_DECODE_ROWS][vocabulary]: the last batch's logits */
    float *kept; /* the same size, for comparing */
} rig;

static void check(bool ok, const winnow_error *error) {
    if (!ok) fail_msg("%s", error->message);
}

static winnow_model *open_model(winnow_options options) {
    winnow_error error;
    winnow_model *model = wn_model_new(wn_synth_open(spec, &error), &options, SPARE_STATES, NULL, &error);
    check(model, &error);
    return model;
}

static int open_rig(void **state) {
    static rig r;
    r.model = open_model((winnow_options){.context = 16384, .sequences = SEQUENCES, .chunk = 512});
    r.row_bytes = r.model->facts.vocabulary * sizeof(float);
    r.rows = calloc(WN_DECODE_ROWS, r.row_bytes);
    r.kept = calloc(WN_DECODE_ROWS, r.row_bytes);
    for (int i = 0; i < MOST_TOKENS; i++) text[i] = (winnow_token)(wn_random(7, i) % r.model->facts.vocabulary);
    *state = &r;
    print_message("%s on %s\n", spec, r.model->facts.device);
    return 0;
}

static int close_rig(void **state) {
    rig *r = *state;
    winnow_model_close(r->model);
    free(r->rows);
    free(r->kept);
    return 0;
}

static winnow_sequence *start(winnow_model *model, const winnow_token *tokens, int count) {
    winnow_error error;
    winnow_sequence *sequence = winnow_sequence_new(model, &error);
    check(sequence && winnow_sequence_read(sequence, tokens, count, NULL, &error), &error);
    return sequence;
}

static const float *step(winnow_sequence *sequence, winnow_token token) {
    winnow_error error;
    check(winnow_sequence_step(sequence, token, &error), &error);
    return winnow_sequence_logits(sequence);
}

static float *row_of(const rig *r, float *rows, int row) {
    return rows + (size_t)row * r->model->facts.vocabulary;
}

static void keep_row(void *user, int row, const float *logits) {
    const rig *r = user;
    memcpy(row_of(r, r->rows, row % WN_DECODE_ROWS), logits, r->row_bytes);
}

static void run(rig *r, wn_batch batch) {
    winnow_error error;
    batch.on_logits = keep_row;
    batch.user = r;
    check(wn_batch_run(r->model->engine, &batch, &error), &error);
}

/* Runs that save nowhere leave their sequences as they were, so the same rows can be run in any company. */
static void a_decoded_row_is_the_same_alone_among_6_and_among_48(void **state) {
    rig *r = *state;
    const int nowhere = WN_NO_STATE;
    wn_run runs[SEQUENCES];
    for (int i = 0; i < SEQUENCES; i++) {
        int length = i % 12 == 5 ? PROMPT - i : 1 + i;
        runs[i] = (wn_run){start(r->model, text + i, length), text + i + length, 1, &nowhere};
    }
    run(r, (wn_batch){.runs = runs, .run_count = SEQUENCES, .logit_rows = SEQUENCES});
    memcpy(r->kept, r->rows, SEQUENCES * r->row_bytes);
    assert_memory_not_equal(r->kept, row_of(r, r->kept, 1), r->row_bytes);
    for (int first = 0; first < SEQUENCES; first += 6) {
        run(r, (wn_batch){.runs = runs + first, .run_count = 6, .logit_rows = 6});
        assert_memory_equal(r->rows, row_of(r, r->kept, first), 6 * r->row_bytes);
    }
    for (int i = 0; i < SEQUENCES; i++) {
        assert_memory_equal(step(runs[i].sequence, runs[i].tokens[0]), row_of(r, r->kept, i), r->row_bytes);
        winnow_sequence_free(runs[i].sequence);
    }
}

static void a_window_of_rows_equals_single_steps(void **state) {
    rig *r = *state;
    const int length = WN_PAGE_TOKENS - 20, window = 48; /* across a page's end */
    winnow_sequence *together = start(r->model, text, length), *alone = start(r->model, text, length);
    run(r, (wn_batch){.runs = &(wn_run){together, text + length, window, NULL}, .run_count = 1, .logit_rows = window});
    wn_sequence_commit(together, length + window, WN_NO_STATE);
    for (int i = 0; i < window; i++)
        assert_memory_equal(step(alone, text[length + i]), row_of(r, r->rows, i), r->row_bytes);
    assert_memory_equal(step(alone, 5), step(together, 5), r->row_bytes);
    winnow_sequence_free(together);
    winnow_sequence_free(alone);
}

static void a_step_can_commit_only_its_first_rows(void **state) {
    rig *r = *state;
    enum { DRAFTS = 6, LENGTH = 70 };
    for (int accepted = 1; accepted <= DRAFTS; accepted++) {
        winnow_sequence *drafted = start(r->model, text, LENGTH), *plain = start(r->model, text, LENGTH);
        int saves[DRAFTS];
        for (int i = 0; i < DRAFTS; i++) saves[i] = wn_state_take(r->model->engine);
        run(r,
            (wn_batch){.runs = &(wn_run){drafted, text + LENGTH, DRAFTS, saves}, .run_count = 1, .logit_rows = DRAFTS});
        for (int i = 0; i < DRAFTS; i++) {
            if (i + 1 == accepted)
                wn_sequence_commit(drafted, LENGTH + accepted, saves[i]);
            else
                wn_state_give_back(r->model->engine, saves[i]);
        }
        for (int i = 0; i < accepted; i++) step(plain, text[LENGTH + i]);
        for (int i = 0; i < 8; i++) assert_memory_equal(step(drafted, text[i]), step(plain, text[i]), r->row_bytes);
        winnow_sequence_free(drafted);
        winnow_sequence_free(plain);
    }
}

static double squared_error(const rig *r, const float *got, const float *want) {
    double difference = 0, size = 0;
    for (int i = 0; i < r->model->facts.vocabulary; i++) {
        difference += (double)(got[i] - want[i]) * (got[i] - want[i]);
        size += (double)want[i] * want[i];
    }
    return difference / size;
}

static void a_prompt_step_can_leave_a_checkpoint(void **state) {
    rig precise = *(rig *)*state, *r = &precise;
    r->model = open_model((winnow_options){.context = 2048, .sequences = 3, .chunk = 512, .precise = true});
    enum { MARK = 131 };
    winnow_sequence *marked = start(r->model, text, 0), *whole = start(r->model, text, PROMPT),
                    *cut = start(r->model, text, MARK);
    int saves[PROMPT];
    for (int i = 0; i < PROMPT; i++) saves[i] = WN_NO_STATE;
    saves[MARK - 1] = wn_state_take(r->model->engine);
    saves[PROMPT - 1] = marked->state;
    run(r, (wn_batch){.kind = WN_STEP_PROMPT, .runs = &(wn_run){marked, text, PROMPT, saves}, .run_count = 1});
    wn_sequence_commit(marked, PROMPT, WN_NO_STATE);
    assert_memory_equal(step(marked, 9), step(whole, 9), r->row_bytes);

    wn_sequence_commit(marked, MARK, saves[MARK - 1]);
    for (int i = 0; i < 8; i++) assert_true(squared_error(r, step(marked, text[i]), step(cut, text[i])) < 2e-5 * 2e-5);
    winnow_model_close(r->model);
}

enum { HOOKED_ROWS = 40 };

static void run_afresh(rig *r, wn_step_kind kind, const wn_hooks *hooks, int logit_rows) {
    wn_run one = {start(r->model, text, 0), text, HOOKED_ROWS, NULL};
    run(r, (wn_batch){.kind = kind, .runs = &one, .run_count = 1, .logit_rows = logit_rows, .hooks = hooks});
    winnow_sequence_free(one.sequence);
}

static void layers_can_run_in_ranges_and_be_tapped(void **state) {
    rig *r = *state;
    wn_backend *backend = r->model->engine->backend;
    int layers = r->model->engine->network->layers;
    size_t bytes = sizeof(float) * HOOKED_ROWS * r->model->engine->network->residual_width;
    wn_buffer buffer = {.kind = WN_MEMORY_STAGING, .bytes = 2 * bytes};
    assert_true(backend->device.allocate(backend, &buffer, NULL));
    wn_ref handed_on = {&buffer, 0}, tapped = {&buffer, bytes};

    for (wn_step_kind kind = WN_STEP_DECODE; kind <= WN_STEP_PROMPT; kind++) {
        run_afresh(r, kind, NULL, HOOKED_ROWS);
        memcpy(r->kept, r->rows, HOOKED_ROWS * r->row_bytes);
        for (int cut = 1; cut < layers; cut++) {
            run_afresh(r, kind, &(wn_hooks){.end_layer = layers, .taps = &(wn_tap){cut - 1, tapped}, .tap_count = 1},
                       HOOKED_ROWS);
            assert_memory_equal(r->rows, r->kept, HOOKED_ROWS * r->row_bytes);
            run_afresh(r, kind, &(wn_hooks){.end_layer = cut, .residual = handed_on}, 0);
            assert_memory_equal(buffer.host, buffer.host + bytes, bytes);
            run_afresh(r, kind, &(wn_hooks){.first_layer = cut, .end_layer = layers, .residual = handed_on},
                       HOOKED_ROWS);
            assert_memory_equal(r->rows, r->kept, HOOKED_ROWS * r->row_bytes);
        }
    }
    backend->device.release(backend, &buffer);
}

static bool after_two_chunks(void *user) {
    return ++*(int *)user > 2;
}

static void a_cancelled_prompt_keeps_its_finished_chunks(void **state) {
    const rig *r = *state;
    winnow_model *model = open_model((winnow_options){.context = 1024, .sequences = 2, .chunk = 64});
    winnow_sequence *resumed = start(model, text, 0), *whole = start(model, text, PROMPT);
    winnow_error error;
    winnow_monitor monitor = {.cancelled = after_two_chunks, .user = &(int){0}};
    assert_false(winnow_sequence_read(resumed, text, PROMPT, &monitor, &error));
    assert_int_equal(error.status, WINNOW_CANCELLED);
    assert_int_equal(resumed->length, 128);
    assert_null(winnow_sequence_logits(resumed));
    check(winnow_sequence_read(resumed, text + 128, PROMPT - 128, NULL, &error), &error);
    assert_memory_equal(winnow_sequence_logits(resumed), winnow_sequence_logits(whole), r->row_bytes);
    winnow_model_close(model);
}

static void what_does_not_fit_is_refused_and_nothing_is_lost(void **state) {
    (void)state;
    winnow_model *model = open_model((winnow_options){.context = 512, .sequences = 2});
    winnow_sequence *first = start(model, text, 500), *second = start(model, text, 10);
    winnow_error error;
    assert_null(winnow_sequence_new(model, &error));
    assert_false(winnow_sequence_read(first, text, 13, NULL, &error));
    assert_string_equal(error.message,
                        "513 tokens do not fit in the context of 512; shorten the prompt or raise --ctx");
    assert_false(winnow_sequence_read(second, text, 300, NULL, &error));
    assert_int_equal(error.status, WINNOW_ERROR_CONTEXT);
    assert_false(winnow_sequence_step(second, model->facts.vocabulary, &error));
    assert_false(winnow_sequence_step(second, -1, &error));
    assert_int_equal(error.status, WINNOW_ERROR_ARGUMENT);
    assert_false(winnow_generate(second, text + 1, 300, NULL, NULL, &error));
    assert_int_equal(error.status, WINNOW_ERROR_CONTEXT);
    assert_int_equal(first->length, 500);
    assert_int_equal(second->length, 10);
    assert_non_null(winnow_sequence_logits(second));

    winnow_sequence_free(first);
    check(winnow_sequence_read(second, text, 300, NULL, &error), &error);
    winnow_model_close(model);
}

static void weights_can_wait_for_the_first_tokens(void **state) {
    const rig *r = *state;
    winnow_model *model = open_model((winnow_options){.context = 512, .chunk = 512, .defer_loading = true});
    winnow_sequence *late = winnow_sequence_new(model, NULL), *early = start(r->model, text, PROMPT);
    assert_false(winnow_sequence_read(late, text, 513, NULL, NULL));
    assert_false(winnow_sequence_read(late, text, PROMPT,
                                      &(winnow_monitor){.cancelled = after_two_chunks, .user = &(int){2}}, NULL));
    assert_false(model->engine->loaded);
    assert_true(winnow_sequence_read(late, text, PROMPT, NULL, NULL));
    assert_memory_equal(winnow_sequence_logits(late), winnow_sequence_logits(early), r->row_bytes);
    winnow_sequence_free(early);
    winnow_model_close(model);
}

/* Programs that were built against an earlier release hand these over. */
static void public_structs_keep_their_size(void **state) {
    (void)state;
    assert_int_equal(sizeof(winnow_error), 1028);
    assert_int_equal(sizeof(winnow_monitor), 56);
    assert_int_equal(sizeof(winnow_options), 256);
    assert_int_equal(sizeof(winnow_sampling), 104);
    assert_int_equal(sizeof(winnow_request), 216);
    assert_int_equal(sizeof(winnow_result), 176);
}

/* Arguments name other synthetic models, such as those with the real head sizes. */
int main(int argc, char **argv) {
    static const char *const tiny[] = {"qwen3.8-tiny:q2_0", "deepseek-v4-tiny:q2"};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_decoded_row_is_the_same_alone_among_6_and_among_48),
        cmocka_unit_test(a_window_of_rows_equals_single_steps),
        cmocka_unit_test(a_step_can_commit_only_its_first_rows),
        cmocka_unit_test(a_prompt_step_can_leave_a_checkpoint),
        cmocka_unit_test(layers_can_run_in_ranges_and_be_tapped),
        cmocka_unit_test(a_cancelled_prompt_keeps_its_finished_chunks),
        cmocka_unit_test(what_does_not_fit_is_refused_and_nothing_is_lost),
        cmocka_unit_test(weights_can_wait_for_the_first_tokens),
        cmocka_unit_test(public_structs_keep_their_size),
    };
    int failed = 0;
    for (int i = 0; i < (argc > 1 ? argc - 1 : (int)WN_COUNT(tiny)); i++) {
        spec = argc > 1 ? argv[i + 1] : tiny[i];
        failed += cmocka_run_group_tests(tests, open_rig, close_rig);
    }
    return failed;
}
