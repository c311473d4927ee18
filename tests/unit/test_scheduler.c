/* The scheduler, stepped by hand: whatever happens around a job, it gets the logits that it would have got alone. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <time.h>

#include "scheduler_rig.h"

/* Nanoseconds. While there is a tick, the clock moves by that each time it is read, and not otherwise. */
static _Atomic int64_t tick, ticked;

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int clock_gettime(clockid_t clock, struct timespec *now) {
    if (!tick || clock != CLOCK_MONOTONIC)
        return ((int (*)(clockid_t, struct timespec *))dlsym(RTLD_NEXT, "clock_gettime"))(clock, now);
    int64_t time = atomic_fetch_add(&ticked, tick);
    *now = (struct timespec){time / 1000000000, time % 1000000000};
    return 0;
}

static void assert_as_alone(const user *u, order o) {
    user expected = alone(o);
    assert_int_equal(u->status, WINNOW_OK);
    assert_int_equal(u->decoder.picked, o.wanted);
    assert_memory_equal(u->picks, expected.picks, sizeof u->picks);
    assert_int_equal(u->hash, expected.hash);
}

static void users_together_get_the_bytes_that_they_get_alone(void **state) {
    (void)state;
    static const order orders[] = {{1, 40, 60, 0}, {2, 300, 30, 0}, {3, 1, 50, 0}, {4, 130, 1, 0}, {5, 250, 20, 0}};
    rig *r = open_rig((winnow_options){.context = 4096, .sequences = 3, .chunk = CHUNK});
    int most = 0;
    for (size_t i = 0; i < WN_COUNT(orders); i++) add(r, orders[i]);
    while (step(r)) most = WN_MAX(most, wn_scheduler_workload(r->scheduler).running);
    assert_int_equal(most, 3);
    for (size_t i = 0; i < WN_COUNT(orders); i++) assert_as_alone(&r->users[i], orders[i]);
    close_rig(r);
}

static void a_stream_goes_on_between_the_pieces_of_a_prompt(void **state) {
    (void)state;
    rig *r = open_rig((winnow_options){.context = 4096, .sequences = 3, .chunk = CHUNK});
    const user *talker = add(r, (order){1, 10, 500, 0}), *reader = add(r, (order){2, 10 * CHUNK, 1, 0});
    const user *latecomer = NULL;
    for (size_t read = 0, picked = 0; !reader->ended; step(r)) {
        if (reader->job.read == read) continue;
        assert_int_equal(reader->job.read, read + CHUNK);
        assert_true(talker->decoder.picked > picked || talker->ended);
        read = reader->job.read, picked = talker->decoder.picked;
        if (!latecomer) latecomer = add(r, (order){3, 20, 1, 0});
    }
    assert_true(latecomer && latecomer->ended);
    wn_scheduler_end_all(r->scheduler, NULL);
    close_rig(r);
}

/* Four cached prompts come again, one with each step. */
static uint64_t rows_of_the_first_pass(int64_t nanoseconds) {
    enum { USERS = 4, LENGTH = 40 };
    tick = nanoseconds;
    rig *r = open_rig((winnow_options){.context = 4096, .sequences = USERS, .chunk = CHUNK});
    for (int i = 0; i < USERS; i++) add(r, (order){i + 1, LENGTH, 1, 0});
    finish(r);
    uint64_t rows = 0;
    for (int i = 0; i < USERS || !rows; i++) {
        if (i < USERS) add(r, (order){i + 1, LENGTH, 5, 0});
        step(r);
        if (!rows) rows = wn_scheduler_workload(r->scheduler).decoding.tokens;
    }
    finish(r);
    for (int i = 0; i < USERS; i++) assert_as_alone(&r->users[USERS + i], (order){i + 1, LENGTH, 5, 0});
    close_rig(r);
    tick = 0;
    return rows;
}

static void jobs_are_let_in_together_unless_that_takes_long(void **state) {
    (void)state;
    assert_int_equal(rows_of_the_first_pass(1000), 4);
    assert_int_equal(rows_of_the_first_pass(40000000), 1);
}

static void a_common_prefix_is_read_once(void **state) {
    (void)state;
    enum { COMMON = 400, OWN = 30, USERS = 3 };
    for (int chunk = 0; chunk <= CHUNK; chunk += CHUNK) {
        rig *r = open_rig((winnow_options){.context = 4096, .sequences = USERS, .chunk = chunk});
        for (int i = 0; i < USERS; i++) add(r, (order){i + 1, COMMON + OWN, 5, COMMON});
        finish(r);
        int shared = chunk ? COMMON / chunk * chunk : COMMON;
        assert_int_equal(wn_scheduler_workload(r->scheduler).reading.tokens, shared + USERS * (COMMON + OWN - shared));
        if (chunk) assert_as_alone(&r->users[2], (order){3, COMMON + OWN, 5, COMMON});
        close_rig(r);
    }
}

static void without_a_cache_nobody_waits_to_share(void **state) {
    (void)state;
    rig *r = open_rig((winnow_options){.context = 2048, .sequences = 2, .chunk = CHUNK, .no_prefix_cache = true});
    const user *first = add(r, (order){1, 300, 1, 290}), *second = add(r, (order){2, 300, 1, 290});
    while (!first->job.read) step(r);
    assert_non_null(second->decoder.sequence);
    wn_scheduler_end_all(r->scheduler, NULL);
    close_rig(r);
}

static void jobs_wait_or_are_parked_when_pages_are_short(void **state) {
    (void)state;
    static const order orders[] = {{1, 250, 300, 0}, {2, 240, 300, 0}, {3, 700, 10, 0}};
    rig *r = open_rig((winnow_options){.context = 768, .sequences = 2, .chunk = CHUNK});
    for (size_t i = 0; i < WN_COUNT(orders); i++) add(r, orders[i]);
    finish(r);
    assert_int_equal(wn_scheduler_workload(r->scheduler).parkings, 1);
    for (size_t i = 0; i < WN_COUNT(orders); i++) assert_as_alone(&r->users[i], orders[i]);
    close_rig(r);
}

static void an_abandoned_prompt_is_kept_for_the_retry(void **state) {
    (void)state;
    const order o = {1, 10 * CHUNK, 5, 0};
    rig *r = open_rig((winnow_options){.context = 2048, .chunk = CHUNK});
    user *first = add(r, o);
    while (first->job.read < 3 * CHUNK) step(r);
    atomic_store(&first->job.cancelled, true);
    user *retry = add(r, o);
    finish(r);
    assert_int_equal(first->job.read, 3 * CHUNK);
    assert_int_equal(retry->job.cached, 3 * CHUNK);
    assert_as_alone(retry, o);
    close_rig(r);
}

/* ---- Failures ---- */

static void a_failed_step_fails_only_its_own_jobs(void **state) {
    (void)state;
    static const order orders[] = {{1, 100, 5, 0}, {2, 100, 5, 0}};
    rig *r = open_rig((winnow_options){.context = 2048, .chunk = CHUNK});
    user *victim = add(r, orders[0]), *other = add(r, orders[1]);
    while (!victim->decoder.picked) step(r);
    fail_next_step(r, WINNOW_ERROR_DEVICE);
    finish(r);
    assert_int_equal(victim->status, WINNOW_ERROR_DEVICE);
    assert_as_alone(other, orders[1]);
    close_rig(r);
}

static void jobs_that_shared_bad_logits_are_tried_again_apart(void **state) {
    (void)state;
    rig *r = open_rig((winnow_options){.context = 2048, .sequences = 2, .chunk = CHUNK});
    user *users[] = {add(r, (order){1, 20, 200, 0}), add(r, (order){2, 20, 200, 0})};
    while (users[1]->decoder.picked < 2) step(r);
    fail_next_step(r, WINNOW_ERROR_NUMERIC);
    while (!users[0]->decoder.sequence || users[0]->job.reading || !users[0]->job.suspect) step(r);
    fail_next_step(r, WINNOW_ERROR_NUMERIC);
    finish(r);
    assert_int_equal(users[0]->status, WINNOW_ERROR_NUMERIC);
    assert_int_equal(users[1]->status, WINNOW_OK);
    assert_int_equal(users[1]->decoder.picked, 200);
    assert_int_equal(wn_prefixes_match(r->model->engine->prefixes, users[0]->job.tokens.ids, 20).resumable, 0);
    assert_int_equal(wn_prefixes_match(r->model->engine->prefixes, users[1]->job.tokens.ids, 20).resumable, 20);
    close_rig(r);
}

/* ---- Drafts ---- */

static void drafts_change_nothing(void **state) {
    (void)state;
    static const order orders[] = {{1, 230, 60, 0}, {2, 30, 60, 0}};
    oracle oracles[] = {{{.propose = propose}, alone(orders[0])}, {{.propose = propose}, alone(orders[1])}};
    for (int drafts = 2; drafts <= DRAFTS; drafts += 3) {
        rig *r = open_rig((winnow_options){.context = 2048, .sequences = 2, .chunk = CHUNK});
        int spare = r->model->engine->free_states.count;
        r->model->engine->plan.drafts = drafts;
        for (int i = 0; i < 2; i++) add(r, orders[i])->decoder.drafter = &oracles[i].drafter;
        finish(r);
        for (int i = 0; i < 2; i++) {
            assert_int_equal(r->users[i].hash, oracles[i].answer.hash);
            assert_in_range(r->users[i].decoder.accepted, 1, r->users[i].decoder.drafted - 1);
        }
        assert_int_equal(r->model->engine->free_states.count, spare);
        close_rig(r);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(users_together_get_the_bytes_that_they_get_alone),
        cmocka_unit_test(a_stream_goes_on_between_the_pieces_of_a_prompt),
        cmocka_unit_test(jobs_are_let_in_together_unless_that_takes_long),
        cmocka_unit_test(a_common_prefix_is_read_once),
        cmocka_unit_test(without_a_cache_nobody_waits_to_share),
        cmocka_unit_test(jobs_wait_or_are_parked_when_pages_are_short),
        cmocka_unit_test(an_abandoned_prompt_is_kept_for_the_retry),
        cmocka_unit_test(a_failed_step_fails_only_its_own_jobs),
        cmocka_unit_test(jobs_that_shared_bad_logits_are_tried_again_apart),
        cmocka_unit_test(drafts_change_nothing),
    };
    static const char *const specs[] = {"synth:qwen3.8-tiny:q2_0", "synth:deepseek-v4-tiny:q2"};
    int failures = 0;
    for (size_t i = 0; i < WN_COUNT(specs); i++) {
        spec = specs[i];
        failures += cmocka_run_group_tests_name(spec, tests, NULL, NULL);
    }
    return failures;
}
