/* Everything around the CPU's matrix units, on any processor: plain C stands in for their one kernel. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "backend/cpu/cpu.h"
#include "backend/harness/bounds.h"
#include "backend/harness/harness.h"
#include "base/half.h"

static int lanes, passed;
static double worst_error;
static atomic_int tiles;

static void plain_tile(const wn_bf16_tile *tile) {
    const uint16_t *panel = tile->panel;
    tiles++;
    for (int i = 0; i < tile->count; i++) {
        for (int k = 0; k < tile->depth; k++) {
            float x = wn_from_bf16(tile->rows[i * tile->stride + k]);
            for (int lane = 0; lane < lanes; lane++)
                tile->out[i * WN_SLAB + lane] += x * wn_from_bf16(panel[(k / 2 * lanes + lane) * 2 + k % 2]);
        }
    }
}

static wn_backend *open_with_plain_tile(const wn_backend_options *options, winnow_error *error) {
    wn_cpu *cpu = (wn_cpu *)wn_cpu_kind.open(options, error);
    assert_non_null(cpu);
    lanes = cpu->kernels.panel;
    cpu->kernels.bf16_tile = plain_tile;
    return &cpu->backend;
}

static void expect_a_pass(void *user, const wn_outcome *outcome) {
    (void)user;
    if (outcome->verdict != WN_PASSED) fail_msg("%s: %s", outcome->name, outcome->detail);
    worst_error = fmax(worst_error, outcome->error);
    passed++;
}

/* Returns how often the kernel ran. */
static int check(const char *disable, const char *filter, const char *const *patterns) {
    wn_backend_kind kind = {"cpu", wn_cpu_kind.switches, open_with_plain_tile};
    wn_harness harness = {.kind = &kind,
                          .options = {.disable = disable},
                          .filter = filter,
                          .patterns = patterns,
                          .finished = expect_a_pass};
    passed = 0;
    tiles = 0;
    worst_error = 0;
    assert_true(wn_harness_check(&harness, NULL));
    assert_true(passed > 0);
    return tiles;
}

static const char *const products[] = {
    "project prompt rows=33 cols=768 out=70 types=*",
    "project prompt rows=300 cols={32|544} out=1,65,33 types=BF16,Q8_0,F16 padded accumulate",
    "project prompt rows=65 cols=1024 out=64 groups=2 types={Q8_0|BF16}",
    "feed_forward prompt rows=65 hidden=96 gate={BF16|Q8_0} up=F16 down={BF16|Q5_1} valve=BF16",
    "hyper_read prompt rows=65 {down=BF16 inject=BF16 write|down=Q8_0 inject=F32}",
    "experts prompt rows=150 used=3 of=7 cols=640 hidden=288 gate=Q2_0 skewed padded",
    NULL,
};

/* Signed codes are stored with a bias at some levels only. */
static void products_meet_their_bounds(void **state) {
    (void)state;
    assert_true(check(NULL, "[fast]", products) > 0);
    assert_true(check("vnni", "[fast] Q8_0", products) > 0);
}

static void bf16_weights_lose_no_accuracy(void **state) {
    (void)state;
    static const char *const cases[] = {"project prompt rows=65 cols=1056 out=70 types=BF16",
                                        "experts prompt rows=150 used=3 of=7 cols=640 hidden=96 gate=BF16", NULL};
    assert_true(check(NULL, "[fast]", cases) > 0);
    assert_true(worst_error > 0 && worst_error < WN_BOUND_FLOAT);
}

static void what_must_stay_exact_keeps_off_them(void **state) {
    (void)state;
    static const char *const exact[] = {"route prompt rows=65 used=10 of=512 cols=64 type={BF16|Q8_0}",
                                        "project prompt rows=65 cols=512 out=64 types={F32|F16}",
                                        "project decode rows=48 cols=512 out=64 types={BF16|Q8_0}", NULL};
    assert_int_equal(check(NULL, NULL, exact), 0);
    assert_int_equal(check(NULL, "[precise] project", products), 0);
}

static void narrowing_rounds_as_the_scalar_does(void **state) {
    (void)state;
    static const uint32_t lows[] = {0, 1, 0x7fff, 0x8000, 0x8001, 0xffff, 0x4000, 0xc000};
    wn_cpu *cpu = (wn_cpu *)wn_cpu_kind.open(&(wn_backend_options){0}, NULL);
    for (uint32_t high = 0; high < 1 << 16; high += WN_GROUP / WN_COUNT(lows)) {
        float values[WN_GROUP];
        uint16_t narrowed[WN_GROUP];
        for (uint32_t i = 0; i < WN_GROUP; i++) values[i] = wn_bits_float((high + i / 8) << 16 | lows[i % 8]);
        cpu->kernels.narrow_bf16(values, WN_GROUP, narrowed, NULL);
        for (int i = 0; i < WN_GROUP; i++) assert_int_equal(narrowed[i], wn_to_bf16(values[i]));
    }
    wn_backend_close(&cpu->backend);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_meet_their_bounds),
        cmocka_unit_test(bf16_weights_lose_no_accuracy),
        cmocka_unit_test(what_must_stay_exact_keeps_off_them),
        cmocka_unit_test(narrowing_rounds_as_the_scalar_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
