/* The kernel harness must pass a sound back end and catch planted faults. */
#include "backend/harness/cases.h"
#include "backend/harness/harness.h"
#include "far_device.h"

/* ---- Running the harness ---- */

static struct {
    int counts[WN_SKIPPED + 1];
    wn_string text;
    wn_outcome last;
} heard;

static void listen(void *user, const wn_outcome *outcome) {
    (void)user;
    heard.counts[outcome->verdict]++;
    heard.last = *outcome;
    if (outcome->verdict != WN_PASSED) wn_describe_outcome(outcome, &heard.text);
}

static wn_harness prepare(const char *pattern, const char *filter, fault_fn *fault) {
    memset(heard.counts, 0, sizeof heard.counts);
    wn_string_free(&heard.text);
    planted = fault;
    lost = false;
    static const char *patterns[2];
    patterns[0] = pattern;
    return (wn_harness){
        .kind = &far_kind, .patterns = pattern ? patterns : NULL, .filter = filter, .quick = true, .finished = listen};
}

static void assert_heard(const char *words) {
    if (!strstr(wn_string_text(&heard.text), words)) fail_msg("no '%s' in:\n%s", words, wn_string_text(&heard.text));
}

static void assert_caught(const char *name, fault_fn *fault, const char *words) {
    wn_harness harness = prepare(name, "[fast]", fault);
    assert_true(wn_harness_check(&harness, NULL));
    assert_int_equal(heard.counts[WN_FAILED], 1);
    assert_heard(words);
}

/* ---- Faults ---- */

#define NORM "norm decode rows=9 cols=32"
#define DELTA "delta_net decode rows=12 runs=5 at=100"

static float *norm_out(const wn_scene *call, int row) {
    return wn_floats(call->op.norm.out, row, call->op.norm.width);
}

static void a_nan(const wn_step *step, const wn_scene *call) {
    norm_out(call, step->rows - 1)[5] = NAN;
}

static void an_unwritten_row(const wn_step *step, const wn_scene *call) {
    wn_fill_pattern(norm_out(call, step->rows - 1), call->op.norm.width * sizeof(float), WN_UNWRITTEN);
}

static void a_write_past_the_end(const wn_step *step, const wn_scene *call) {
    *norm_out(call, step->rows) = 0;
}

static void a_changed_input(const wn_step *step, const wn_scene *call) {
    (void)step;
    *wn_floats(call->op.norm.gain, 0, 0) = 0;
}

static void one_wrong_product(const wn_step *step, const wn_scene *call) {
    wn_floats(call->op.project.products[0].out, step->rows - 1, 64)[63] += 0.5f;
}

static void all_slightly_large(const wn_step *step, const wn_scene *call) {
    for (int i = 0; i < step->rows * 64; i++) wn_floats(call->op.project.products[0].out, 0, 0)[i] *= 1.02f;
}

static void nudge(float *value) {
    *value = nextafterf(*value, INFINITY);
}

static void a_sum_by_batch(const wn_step *step, const wn_scene *call) {
    if (step->rows == 1) nudge(norm_out(call, 0));
}

static void a_sum_by_context(const wn_step *step, const wn_scene *call) {
    if (step->context > 4096) nudge(norm_out(call, 0));
}

static void a_result_from_scratch(const wn_step *step, const wn_scene *call) {
    const float *unused = wn_floats(step->scratch, 0, 0) + call->op.feed_forward.gate.rows;
    if (*unused > 0) nudge(wn_ref_pointer(call->op.feed_forward.out));
}

/* A row of zeros ties every expert. */
static void a_tie_to_the_higher(const wn_step *step, const wn_scene *call) {
    (void)step;
    ((int32_t *)wn_ref_pointer(call->op.route.choices))[2 * call->op.route.used + 1] = 31;
}

static void a_poor_block(const wn_step *step, const wn_scene *call) {
    (void)step;
    int32_t *blocks = wn_ref_pointer(call->op.select_blocks.blocks);
    for (int i = 0; i < call->op.select_blocks.top; i++) blocks[i] = i;
}

static void a_save_nobody_asked_for(const wn_step *step, const wn_scene *call) {
    const wn_row *last = wn_step_row(step, step->rows - 1);
    if (!last->save) *(float *)wn_pointer(last->state + call->op.delta_net.matrix) += 1;
}

static void a_result_that_saving_changes(const wn_step *step, const wn_scene *call) {
    if (wn_step_row(step, 1)->save) nudge(wn_ref_pointer(call->op.delta_net.out));
}

static void a_read_past_the_last_cell(const wn_step *step, const wn_scene *call) {
    const wn_attend_op *op = &call->op.attend;
    const wn_row *row = wn_step_row(step, 0);
    float cell[WN_MAX_HEAD_DIM];
    wn_reference_load_cell(&op->kv, op->kv.values, row, 0, row->position + 1, cell);
    *wn_floats(op->out, 0, 0) += 0 * cell[0];
}

static void absent_experts_zeroed(const wn_step *step, const wn_scene *call) {
    const wn_experts_op *op = &call->op.experts;
    for (int i = 0; i < step->rows * op->used; i++) {
        if (isnan(*wn_floats(op->out, i, op->down.rows))) *wn_floats(op->out, i, op->down.rows) = 0;
    }
}

/* Spoils the first latent row that a compressor makes. */
static uint8_t *first_latent(const wn_step *step, const wn_scene *call) {
    return wn_latent_row(&call->op.compress.latents, wn_step_row(step, 0), 0);
}

static void one_tipped_value(const wn_step *step, const wn_scene *call) {
    first_latent(step, call)[9] ^= 1;
}

static void many_tipped_values(const wn_step *step, const wn_scene *call) {
    for (int i = 0; i < 32; i++) first_latent(step, call)[i] ^= 1;
}

static void dirty_padding(const wn_step *step, const wn_scene *call) {
    first_latent(step, call)[wn_latent_bytes(&call->op.compress.latents.format) - 1] = 1;
}

static void a_stale_ring_slot(const wn_step *step, const wn_scene *call) {
    const wn_attend_latents_op *op = &call->op.attend_latents;
    wn_address save = wn_step_row(step, step->rows - 1)->save;
    if (save) memset(wn_pointer(save + op->window.offset), 0, wn_latent_bytes(&op->latents.format));
}

static void one_score_off(const wn_step *step, const wn_scene *call) {
    (void)step;
    *wn_floats(call->op.select_latents.scores, 7, 1) += 0.01f;
}

static void a_dead_device(const wn_step *step, const wn_scene *call) {
    (void)step, (void)call;
    lost = true;
}

/* ---- Tests ---- */

static void a_sound_back_end_passes(void **state) {
    (void)state;
    wn_harness harness = prepare(NULL, "Q2_0|BF16|f16|int8|f32|at=|norm|hyper|sum_|manifold|top_k|scaled", NULL);
    assert_true(wn_harness_check(&harness, NULL));
    assert_string_equal(wn_string_text(&heard.text), "");
    assert_true(heard.counts[WN_PASSED] > 100);
}

static void wrong_numbers_are_located(void **state) {
    (void)state;
    assert_caught(NORM, a_nan, "0 unwritten, 1 NaN");
    assert_heard("row 8 (position 8), column 5");
    assert_caught(NORM, an_unwritten_row, "32 unwritten, 0 NaN");
    assert_heard("32 wrong, in rows 8-8, columns 0-31 of 32");
    assert_caught("project prompt rows=300 out=64 types=Q4_K", one_wrong_product, "row 299 (position 299), column 63");
    assert_caught("project prompt rows=300 out=64 types=Q4_K", all_slightly_large, "got / want is about 1.02");
    assert_caught("attend decode at=300 f16", a_read_past_the_last_cell, "1 NaN");
}

static void stray_writes_are_caught(void **state) {
    (void)state;
    assert_caught(NORM, a_write_past_the_end, "out: written past the end of its 1152 bytes");
    assert_caught(NORM, a_changed_input, "gain: an input, but changed");
    assert_caught(DELTA, a_save_nobody_asked_for, "states: written where it must stay as it was");
    assert_caught("experts decode rows=6 cols=32 hidden=32 of=6 absent", absent_experts_zeroed, "out: written where");
}

static void wrong_choices_are_caught(void **state) {
    (void)state;
    assert_caught("route prompt rows=4 ties", a_tie_to_the_higher, "row 2, of 32 candidates: column 1: got 31");
    assert_caught("select_blocks prompt rows=1 at=999 f16 gain", a_poor_block, "lost to");
}

static void rounding_may_tip_rarely_and_never_when_exact(void **state) {
    (void)state;
    wn_harness harness = prepare("compress prompt rows=4 packed fp8", NULL, one_tipped_value);
    assert_true(wn_harness_check(&harness, NULL));
    assert_int_equal(heard.counts[WN_PASSED], 1);
    assert_caught("compress prompt rows=4 packed fp8 exact", one_tipped_value, "byte 9 of the packed row");
    assert_caught("compress prompt rows=4 packed fp8", many_tipped_values, "32 more are a step of rounding off");
    assert_caught("compress prompt rows=4 packed fp8", dirty_padding, "byte 591 of the packed row is 0x01");
}

static void rings_and_scores_are_compared(void **state) {
    (void)state;
    assert_caught("attend_latents prompt rows=20 checked=3 window=16 f16", a_stale_ring_slot, "lines 0-0 of 16");
    assert_caught("select_latents prompt rows=1 at=99 packed fp4 scores", one_score_off, "columns 7-7 of 25");
}

static void one_changed_bit_is_caught(void **state) {
    (void)state;
    assert_caught(NORM, a_sum_by_batch, "that was row by row");
    assert_caught(NORM, a_sum_by_context, "that was with a larger context");
    assert_caught("feed_forward decode hidden=32", a_result_from_scratch, "that was a second run");
    assert_caught("delta_net prompt rows=9", a_result_that_saving_changes, "that was without checkpoints");
}

static void greedy_norm(const wn_step *caller, const wn_norm_op *op) {
    wn_step step = *caller;
    wn_scratch_take(&step, step.rows == 3 ? WN_ALIGN : 0);
    wn_reference_norm(&step, op);
}

static wn_backend *open_greedy(const wn_backend_options *options, winnow_error *error) {
    wn_backend *backend = wn_reference_kind.open(options, error);
    backend->ops.norm = greedy_norm;
    return backend;
}

static void a_small_step_must_fit_the_plan(void **state) {
    (void)state;
    wn_harness harness = prepare(NORM, "[fast]", NULL);
    harness.kind = &(wn_backend_kind){"greedy", NULL, open_greedy};
    assert_true(wn_harness_check(&harness, NULL));
    assert_heard("scratch: 3 rows at 0 take 256 bytes");
}

static void a_lost_device_ends_the_run(void **state) {
    (void)state;
    wn_harness harness = prepare("norm {decode|prompt}", NULL, a_dead_device);
    winnow_error error;
    assert_false(wn_harness_check(&harness, &error));
    assert_int_equal(error.status, WINNOW_ERROR_DEVICE);
    assert_int_equal(heard.counts[WN_FAILED], 1);
    assert_true(heard.last.device_lost);
    assert_heard("illegal address");
}

static void a_missing_op_is_skipped_aloud(void **state) {
    (void)state;
    wn_harness harness = prepare("sum_experts {decode|prompt}", NULL, NULL);
    harness.variants = true;
    assert_true(wn_harness_check(&harness, NULL));
    assert_int_equal(heard.counts[WN_PASSED], 4);
    assert_int_equal(heard.counts[WN_SKIPPED], 1);
    assert_heard("skip sum_experts [without sums]");
}

static void a_misspelt_case_fails(void **state) {
    (void)state;
    assert_caught("norm decode colls=64", NULL, "'colls=64' means nothing");
    assert_caught("nrom decode", NULL, "the name of an op");
    assert_caught("project decode types=Q9_K", NULL, "unknown weight type");
}

static bool declare_timed(void *ops, const char *name) {
    wn_scene scene;
    winnow_error error;
    if (!wn_scene_declare(&scene, name, true, 512, &error)) fail_msg("%s: %s", name, error.message);
    *(int *)ops |= 1 << scene.id;
    return true;
}

static void every_list_reaches_every_op(void **state) {
    (void)state;
    const char *const *lists[] = {wn_quick_cases, wn_further_cases, wn_timed_cases};
    for (size_t i = 0; i < WN_COUNT(lists); i++) {
        int ops = 0;
        wn_cases_walk(lists[i], declare_timed, &ops);
        assert_int_equal(ops, (1 << WN_OP_COUNT) - 1);
    }
}

static void timings_count_bytes_and_flops(void **state) {
    (void)state;
    wn_harness harness = prepare("{attend decode rows=2 end=999 f16 top=8|experts decode of=8 cols=32 hidden=32|"
                                 "delta_net decode rows=2|project decode rows=2 cols=64 out=32 types=F16}",
                                 NULL, NULL);
    assert_true(wn_harness_time(&harness, NULL));
    assert_int_equal(heard.counts[WN_PASSED], 4);
    assert_int_equal(heard.last.flops, 2 * 2 * 64 * 32);
    assert_int_equal(heard.last.bytes, 64 * 32 * 2);
    assert_true(heard.last.floor_seconds == heard.last.bytes / 1e11 && heard.last.seconds > heard.last.floor_seconds);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sound_back_end_passes),
        cmocka_unit_test(wrong_numbers_are_located),
        cmocka_unit_test(stray_writes_are_caught),
        cmocka_unit_test(wrong_choices_are_caught),
        cmocka_unit_test(one_changed_bit_is_caught),
        cmocka_unit_test(a_small_step_must_fit_the_plan),
        cmocka_unit_test(rounding_may_tip_rarely_and_never_when_exact),
        cmocka_unit_test(rings_and_scores_are_compared),
        cmocka_unit_test(a_lost_device_ends_the_run),
        cmocka_unit_test(a_missing_op_is_skipped_aloud),
        cmocka_unit_test(a_misspelt_case_fails),
        cmocka_unit_test(every_list_reaches_every_op),
        cmocka_unit_test(timings_count_bytes_and_flops),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    wn_string_free(&heard.text);
    return failed;
}
