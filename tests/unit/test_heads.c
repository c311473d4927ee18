/* A draft head's state, on a GPU whose lanes drift: it depends on a sequence's tokens, and not on how they came. */
#include "far_device.h"
#include "prefix_rig.h"

#include "engine/head.h"
#include "engine/sampler.h"
#include "engine/scheduler/decode.h"
#include "engine/state.h"

FAR_DEVICE_FOR_ENGINES

enum { DEPTH = 3, PROMPT = 230, TEXT = 300, CHUNK = 64 };

static const char *const heads[] = {QWEN, DEEPSEEK ":layers=4:head=mtp", DEEPSEEK ":layers=4:head=dspark"};
static winnow_token text[TEXT + DEPTH];

typedef struct guesses {
    float logits[DEPTH][VOCABULARY];
} guesses;

/* With the text's own tokens in place of drafts. */
static void guess_together(winnow_sequence *const *sequences, int count, guesses *out) {
    winnow_error error;
    wn_drafting d = {sequences[0]->model->engine, .count = count};
    check(wn_model_load(sequences[0]->model, NULL, &error), &error);
    for (int i = 0; i < count; i++) {
        check(wn_sequence_reserve(sequences[i], NULL, DEPTH, &error), &error);
        d.lanes[i] = (wn_draft_lane){.sequence = sequences[i], .most = DEPTH};
    }
    for (int depth = 0; depth < DEPTH; depth++) {
        for (int i = 0; i < count; i++) d.lanes[i].token = text[sequences[i]->length + depth];
        const float *logits = wn_head_draft(&d);
        assert_non_null(logits);
        for (size_t i = 0; i < (size_t)count; i++) memcpy(out[i].logits[depth], logits + i * VOCABULARY, LOGIT_BYTES);
    }
    wn_head_end(&d);
}

static guesses guess(winnow_sequence *sequence) {
    guesses got;
    guess_together(&sequence, 1, &got);
    for (int i = 0; i < VOCABULARY; i++) assert_true(isfinite(got.logits[DEPTH - 1][i]));
    return got;
}

static void assert_guesses(winnow_sequence *sequence, const guesses *wanted) {
    guesses got = guess(sequence);
    assert_memory_equal(&got, wanted, sizeof got);
}

static winnow_sequence *read_then_step(winnow_model *model, int prompt, int length) {
    winnow_error error;
    winnow_sequence *sequence = new_sequence(model);
    check(winnow_sequence_read(sequence, text, prompt, NULL, &error), &error);
    while (sequence->length < length) check(winnow_sequence_step(sequence, text[sequence->length], &error), &error);
    return sequence;
}

static bool follow_text(void *user, wn_logit_row logits, size_t position, winnow_token *token) {
    (void)user, (void)logits;
    *token = text[position];
    return position < TEXT;
}

/* Right but for every third token, and too sure of itself for the head to overrule. */
static void propose(wn_drafter *drafter, const winnow_sequence *sequence, winnow_token next, int most,
                    wn_proposal *proposal) {
    (void)drafter, (void)next;
    proposal->count = WN_MIN(most, DEPTH);
    for (int i = 0, at = sequence->length + 1; i < proposal->count; i++, at++) {
        proposal->tokens[i] = text[at] ^ (at % 3 == 0);
        proposal->chances[i] = 1;
    }
}

static void drafts_leave_nothing_in_the_head(void **state) {
    (void)state;
    winnow_error error;
    for (size_t i = 0; i < WN_COUNT(heads); i++) {
        winnow_options options = {.chunk = CHUNK, .no_prefix_cache = true, .disable = "measured-depth"};
        winnow_model *model = open_model(heads[i], options);
        winnow_sequence *sequence = read_then_step(model, PROMPT, TEXT);
        guesses plain = guess(sequence);
        winnow_sequence_free(sequence);

        sequence = read_then_step(model, PROMPT, PROMPT);
        wn_decoder decoder = {sequence, follow_text, .drafter = &(wn_drafter){.propose = propose}};
        wn_pass_costs costs = {0};
        wn_decode_first(&decoder);
        while (!decoder.finished) check(wn_decode_pass(&(wn_decoder *){&decoder}, 1, &costs, &error), &error);
        assert_in_range(decoder.accepted, 10, decoder.drafted - 10);
        assert_true(decoder.head.hits.overall.trials > 10);
        assert_guesses(sequence, &plain);
        winnow_sequence_free(sequence);
        winnow_model_close(model);
    }
}

static void guesses_do_not_depend_on_other_lanes_or_an_expert_cache(void **state) {
    (void)state;
    static const int lengths[] = {70, 1, 33};
    for (size_t i = 0; i < WN_COUNT(heads); i++) {
        guesses together[2][WN_COUNT(lengths)];
        for (int cached = 0; cached < 2; cached++) {
            winnow_options options = {.sequences = 3, .chunk = CHUNK, .expert_slots = 8 * cached, .drafts = DEPTH};
            options.cpu_experts = WINNOW_CPU_EXPERTS_OFF;
            winnow_model *model = open_model(heads[i], options);
            assert_int_equal(model->engine->plan.slots, options.expert_slots);
            winnow_sequence *sequences[WN_COUNT(lengths)];
            for (int j = 0; j < options.sequences; j++) sequences[j] = read_then_step(model, lengths[j], 0);
            guess_together(sequences, options.sequences, together[cached]);
            for (int j = 0; j < options.sequences; j++) {
                assert_guesses(sequences[j], &together[0][j]);
                winnow_sequence_free(sequences[j]);
            }
            winnow_model_close(model);
        }
        assert_memory_equal(together[0], together[1], sizeof together[0]);
    }
}

/* The checkpoint lies inside a chunk. Other pieces round otherwise, which float32 keeps small. */
static void the_prefix_cache_keeps_the_head_s_state(void **state) {
    (void)state;
    static const size_t boundaries[] = {0, PROMPT, TEXT - 2};
    for (size_t i = 0; i < WN_COUNT(heads); i++) {
        winnow_options options = {.precise = true, .disable = "trained-rounding"};
        winnow_model *model = open_model(heads[i], options);
        ask(model, text, (wn_outline){TEXT, boundaries, WN_COUNT(boundaries)}, 0);
        winnow_sequence *sequence = new_sequence(model);
        assert_int_equal(wn_prefixes_resume(cache_of(model), sequence, text, PROMPT + 1).resumable, PROMPT);
        guesses resumed = guess(sequence);
        winnow_sequence_free(sequence);
        sequence = read_then_step(model, PROMPT, PROMPT);
        guesses cold = guess(sequence);
        for (int depth = 0; depth < DEPTH; depth++)
            assert_true(relative_error(resumed.logits[depth], cold.logits[depth]) < 2e-5);
        winnow_sequence_free(sequence);
        winnow_model_close(model);
    }
}

static answer step_once(winnow_sequence *sequence) {
    winnow_error error;
    answer got = {0};
    check(winnow_sequence_step(sequence, 7, &error), &error);
    memcpy(got.logits, winnow_sequence_logits(sequence), LOGIT_BYTES);
    return got;
}

/* Through a saved file, and through the cache's folder. */
static void assert_stored_state_opens(const char *writer, const char *reader) {
    winnow_error error;
    assert_int_equal(remove_folder(NULL) + make_folder(NULL), 0);
    winnow_model *model = open_model(writer, (winnow_options){.cache_dir = folder});
    ask_plainly(model, text, TEXT);
    winnow_sequence *sequence = new_sequence(model);
    assert_int_equal(wn_prefixes_resume(cache_of(model), sequence, text, TEXT).resumable, TEXT);
    check(winnow_sequence_save(sequence, in_folder("saved").text, &error), &error);
    guesses own = model->engine->network->drafts.kind ? guess(sequence) : (guesses){0};
    answer wanted = step_once(sequence);
    winnow_sequence_free(sequence);
    winnow_model_close(model);

    model = open_model(reader, (winnow_options){.cache_dir = folder});
    for (int from_file = 0; from_file < 2; from_file++) {
        sequence = new_sequence(model);
        if (from_file) check(winnow_sequence_restore(sequence, in_folder("saved").text, &error), &error);
        if (!from_file) assert_int_equal(wn_prefixes_resume(cache_of(model), sequence, text, TEXT).resumable, TEXT);
        if (model->engine->network->drafts.kind) {
            guesses got = guess(sequence);
            assert_int_equal(relative_error(got.logits[0], own.logits[0]) == 0, writer == reader);
        }
        answer got = step_once(sequence);
        assert_memory_equal(got.logits, wanted.logits, LOGIT_BYTES);
        winnow_sequence_free(sequence);
    }
    winnow_model_close(model);
}

static void a_cached_prompt_may_come_before_the_weights(void **state) {
    (void)state;
    winnow_error error;
    winnow_options options = {.cache_dir = folder, .disable = "measured-depth"};
    winnow_model *model = open_model(QWEN, options);
    ask_plainly(model, text, PROMPT);
    winnow_model_close(model);

    model = open_model(QWEN, options);
    wn_decoder decoder = {new_sequence(model), follow_text, .drafter = &(wn_drafter){.propose = propose}};
    assert_int_equal(wn_prefixes_resume(cache_of(model), decoder.sequence, text, PROMPT).resumable, PROMPT);
    assert_false(model->engine->loaded);
    wn_decode_first(&decoder);
    check(wn_decode_pass(&(wn_decoder *){&decoder}, 1, &(wn_pass_costs){0}, &error), &error);
    winnow_sequence_free(decoder.sequence);
    winnow_model_close(model);
}

static void stored_state_opens_with_any_head_or_none(void **state) {
    (void)state;
    assert_stored_state_opens(heads[0], heads[0]);
    assert_stored_state_opens(heads[0], QWEN ":head=none");
    assert_stored_state_opens(QWEN ":head=none", heads[0]);
    assert_stored_state_opens(heads[1], heads[2]);
    assert_stored_state_opens(heads[2], heads[2]);
    assert_stored_state_opens(heads[2], DEEPSEEK ":layers=4:head=none");
}

int main(void) {
    far_ops = &wn_cpu_kind;
    far_memory = 1 << 30;
    far_seed = 1;
    device = WINNOW_DEVICE_AUTO;
    fill(text, 0, WN_COUNT(text), 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drafts_leave_nothing_in_the_head),
        cmocka_unit_test(guesses_do_not_depend_on_other_lanes_or_an_expert_cache),
        cmocka_unit_test(the_prefix_cache_keeps_the_head_s_state),
        TEST_IN_FOLDER(a_cached_prompt_may_come_before_the_weights),
        TEST_IN_FOLDER(stored_state_opens_with_any_head_or_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
