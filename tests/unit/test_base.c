/* The base layer: 16-bit floats, the thread pool, messages and hashes. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <time.h>

#include "base/half.h"
#include "base/sha256.h"
#include "base/threads.h"

#include <cmocka.h>

static void every_half_survives_a_round_trip_and_ties_go_to_even(void **state) {
    (void)state;
    for (uint16_t half = 0; half < 0x7bff; half++) {
        float value = wn_from_f16(half), middle = (value + wn_from_f16(half + 1)) / 2;
        assert_int_equal(wn_to_f16(value), half);
        assert_int_equal(wn_to_f16(-value), half | 0x8000);
        assert_int_equal(wn_to_f16(middle), half + (half & 1));
        assert_int_equal(wn_to_f16(nextafterf(middle, 0)), half);
        assert_int_equal(wn_to_f16(nextafterf(middle, INFINITY)), half + 1);
    }
    assert_true(wn_from_f16(0x3c00) == 1 && wn_from_f16(1) == 0x1p-24f && wn_from_f16(0x7bff) == WN_F16_MAX);
    assert_true(isinf(wn_from_f16(wn_to_f16(65520))) && isnan(wn_from_f16(wn_to_f16(NAN))));
    assert_int_equal(wn_to_bf16(1 + 0x1p-8f), 0x3f80);
    assert_int_equal(wn_to_bf16(1 + 0x3p-8f), 0x3f82);
    assert_true(isnan(wn_from_bf16(wn_to_bf16(wn_bits_float(0x7f800001)))));
}

enum { THREADS = 4, MOST_TASKS = 40 };

typedef struct tally {
    int runs[MOST_TASKS];
    atomic_int busy[THREADS], clashes;
} tally;

static void count_task(void *context, int task, int thread) {
    tally *t = context;
    t->clashes += t->busy[thread]++;
    t->runs[task]++;
    t->busy[thread]--;
}

static void a_pool_runs_each_task_once_awake_or_asleep(void **state) {
    (void)state;
    wn_pool *pool = wn_pool_new(THREADS, NULL);
    assert_int_equal(wn_pool_threads(pool), THREADS);
    for (int job = 0; job < 5000; job++) {
        tally t = {0};
        if (job % 1000 == 0) nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
        (job % 3 ? wn_pool_run : wn_pool_run_brief)(pool, job % MOST_TASKS, count_task, &t);
        for (int task = 0; task < MOST_TASKS; task++) assert_int_equal(t.runs[task], task < job % MOST_TASKS);
        assert_int_equal(t.clashes, 0);
    }
    wn_pool_free(pool);
}

static void nap_and_note_thread(void *context, int task, int thread) {
    (void)task;
    nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    atomic_fetch_or((atomic_uint *)context, 1u << thread);
}

static void brief_tasks_that_prove_slow_are_shared_the_next_time(void **state) {
    (void)state;
    wn_pool *pool = wn_pool_new(THREADS, NULL);
    atomic_uint threads = 0;
    wn_pool_run_brief(pool, 2 * THREADS, nap_and_note_thread, &threads);
    threads = 0;
    nanosleep(&(struct timespec){.tv_nsec = 300000000}, NULL); /* the workers fall asleep */
    wn_pool_run_brief(pool, 2 * THREADS, nap_and_note_thread, &threads);
    assert_true(threads > 1);
    wn_pool_free(pool);
}

static void an_error_is_one_line_whatever_a_file_is_called(void **state) {
    (void)state;
    winnow_error error;
    wn_error_set(&error, WINNOW_ERROR_FILE, "needs %s", wn_size((uint64_t)3 << 29).text);
    wn_error_prefix(&error, "%s", "a\nb\033.gguf");
    assert_string_equal(error.message, "a?b?.gguf: needs 1.5 GiB");
    assert_int_equal(error.status, WINNOW_ERROR_FILE);
}

static void sha256_gives_the_standard_digest(void **state) {
    (void)state;
    wn_sha256 *hash = wn_sha256_new(NULL);
    wn_sha256_add(hash, "a", 1);
    wn_sha256_add(hash, "bc", 2);
    wn_digest digest = wn_sha256_finish(hash);
    assert_string_equal(digest.hex, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_survives_a_round_trip_and_ties_go_to_even),
        cmocka_unit_test(a_pool_runs_each_task_once_awake_or_asleep),
        cmocka_unit_test(brief_tasks_that_prove_slow_are_shared_the_next_time),
        cmocka_unit_test(an_error_is_one_line_whatever_a_file_is_called),
        cmocka_unit_test(sha256_gives_the_standard_digest),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
