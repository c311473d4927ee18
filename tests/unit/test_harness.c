/* The kernel harness must pass a sound back end and catch planted faults. The back end here runs the reference's ops as
 * a GPU would: its memory is hidden from the host, and nothing happens until a wait. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "backend/harness/cases.h"
#include "backend/harness/harness.h"
#include "backend/harness/scene.h"
#include "backend/reference/reference.h"

/* ---- A distant device ---- */

typedef struct command {
    void *to; /* a copy, or zeros without a `from`; an op without a `to` */
    const void *from;
    size_t bytes;
    wn_step step;
    wn_scene *call; /* holds the op's id and parameters */
} command;

struct wn_recording {
    command *commands;
    size_t count, capacity;
};

/* Spoils what an op has just computed. */
typedef void fault_fn(const wn_step *step, const wn_scene *call);

static wn_backend near;
static wn_recording queue, *recording;
static fault_fn *planted;
static bool lost;

static void push(command next) {
    wn_recording *list = recording ? recording : &queue;
    assert_true(wn_grow(&list->commands, &list->capacity, list->count + 1, sizeof next, NULL));
    list->commands[list->count++] = next;
}

static void execute(command *next) {
    if (next->from) memcpy(next->to, next->from, next->bytes);
    if (next->to && !next->from) memset(next->to, 0, next->bytes);
    if (next->to) return;
    next->step.backend = &near;
    wn_scene_call(next->call, &next->step);
    if (planted) planted(&next->step, next->call);
}

static void forget(wn_recording *list) {
    for (size_t i = 0; i < list->count; i++) free(list->commands[i].call);
    free(list->commands);
    *list = (wn_recording){0};
}

static void far_wait(wn_backend *backend) {
    for (size_t i = 0; i < queue.count && !lost; i++) execute(&queue.commands[i]);
    forget(&queue);
    if (lost) wn_backend_fail(backend, WINNOW_ERROR_DEVICE, "illegal address");
}

#define FAR_OP(name)                                                        \
    static void far_##name(const wn_step *step, const wn_##name##_op *op) { \
        if (!wn_step_proceed(step)) {                                       \
            near.ops.name(step, op);                                        \
            return;                                                         \
        }                                                                   \
        wn_scene *call = calloc(1, sizeof *call);                           \
        call->id = WN_OP_##name;                                            \
        call->op.name = *op;                                                \
        push((command){.step = *step, .call = call});                       \
    }
WN_EACH_OP(FAR_OP)

static bool far_allocate(wn_backend *backend, wn_buffer *buffer, winnow_error *error) {
    (void)backend;
    assert_int_not_equal(buffer->kind, WN_MEMORY_MAPPED);
    uint8_t *memory = wn_calloc(1, WN_ROUND_UP(buffer->bytes, WN_ALIGN), error);
    buffer->address = (uintptr_t)memory;
    buffer->host = buffer->kind == WN_MEMORY_STAGING ? memory : NULL;
    return memory != NULL;
}

static void far_release(wn_backend *backend, wn_buffer *buffer) {
    (void)backend;
    assert_int_equal(queue.count, 0);
    free(wn_pointer(buffer->address));
}

static void far_copy(wn_backend *backend, wn_ref to, wn_ref from, size_t bytes) {
    (void)backend;
    assert_true(to.offset + bytes <= to.buffer->bytes && from.offset + bytes <= from.buffer->bytes);
    push((command){.to = wn_ref_pointer(to), .from = wn_ref_pointer(from), .bytes = bytes});
}

static void far_zero(wn_backend *backend, wn_ref to, size_t bytes) {
    (void)backend;
    push((command){.to = wn_ref_pointer(to), .bytes = bytes});
}

static void far_record(wn_backend *backend) {
    (void)backend;
    recording = calloc(1, sizeof *recording);
}

static wn_recording *far_finish_recording(wn_backend *backend) {
    (void)backend;
    wn_recording *finished = recording;
    recording = NULL;
    return finished;
}

static void far_replay(wn_backend *backend, wn_recording *replayed) {
    far_wait(backend);
    for (size_t i = 0; i < replayed->count; i++) execute(&replayed->commands[i]);
}

static void far_discard(wn_backend *backend, wn_recording *discarded) {
    (void)backend;
    forget(discarded);
    free(discarded);
}

static uint64_t far_free_bytes(wn_backend *backend) {
    (void)backend;
    return 16 << 20;
}

static bool far_measure(wn_backend *backend, wn_ceilings *ceilings, winnow_error *error) {
    (void)backend, (void)error;
    *ceilings = (wn_ceilings){.bytes_per_second = 1e11, .flops = 1e12};
    return true;
}

static wn_backend *far_open(const wn_backend_options *options, winnow_error *error) {
    wn_backend *backend = wn_reference_kind.open(options, error);
    wn_reference_init(&near);
#define FAR_SLOT(name) .name = far_##name,
    backend->ops = (wn_ops){WN_EACH_OP(FAR_SLOT)};
    if (wn_switched_off(options, "sums")) backend->ops.sum_experts = NULL;
    backend->device = (wn_device_calls){
        backend->device.close, far_free_bytes, far_allocate, far_release, far_copy, far_zero, far_wait, far_record,
        far_finish_recording,  far_replay,     far_discard,  far_measure};
    backend->shares_ram = false;
    backend->precise = options->precise;
    return backend;
}

static const wn_backend_kind far_kind = {"far", (const wn_switch[]){{"sums", "drops an op"}, {0}}, far_open};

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
    return (wn_harness){.kind = &far_kind, .pattern = pattern, .filter = filter, .quick = true, .finished = listen};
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

static void a_dead_device(const wn_step *step, const wn_scene *call) {
    (void)step, (void)call;
    lost = true;
}

/* ---- Tests ---- */

static void a_sound_back_end_passes(void **state) {
    (void)state;
    wn_harness harness = prepare(NULL, "Q2_0|BF16|f16|int8|f32|at=|norm|hyper|sum_", NULL);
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
    assert_int_equal(heard.last.bytes, 64 * 32 * 2 + 2 * (64 + 32) * 4);
    assert_true(heard.last.floor_seconds == heard.last.bytes / 1e11 && heard.last.seconds > heard.last.floor_seconds);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sound_back_end_passes),       cmocka_unit_test(wrong_numbers_are_located),
        cmocka_unit_test(stray_writes_are_caught),       cmocka_unit_test(wrong_choices_are_caught),
        cmocka_unit_test(one_changed_bit_is_caught),     cmocka_unit_test(a_small_step_must_fit_the_plan),
        cmocka_unit_test(a_lost_device_ends_the_run),    cmocka_unit_test(a_missing_op_is_skipped_aloud),
        cmocka_unit_test(a_misspelt_case_fails),         cmocka_unit_test(every_list_reaches_every_op),
        cmocka_unit_test(timings_count_bytes_and_flops),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    wn_string_free(&heard.text);
    return failed;
}
