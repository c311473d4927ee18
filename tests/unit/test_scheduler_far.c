/* Everything at once on a small GPU whose lanes drift: requests that come, share prefixes, draft, leave and are parked,
 * over a prefix cache and an expert cache that both lack memory. test_scheduler_far [TRIALS] */
#include "far_device.h"
#include "prefix_rig.h"
#include "scheduler_rig.h"

#include "engine/experts/parts.h"

FAR_DEVICE_FOR_ENGINES

enum { CONTEXT = 768, SEQUENCES = 3, USERS = 8, SLOTS = 16, MOST_STEPS = 100000 };

static int trials = 3;
static uint64_t draws;

static int below(int limit) {
    return (int)(wn_random(7, draws++) % limit);
}

/* In whole chunks, so that every checkpoint lies where a cold read is cut too. The first two outgrow
 * the pool together, and some prompts come twice. */
static order draw_order(const order *earlier, int count) {
    if (count < 2) return (order){count + 1, 3 * CHUNK, 380, 0};
    if (below(4) == 0) return earlier[below(count)];
    int chunks = 1 + below(7);
    return (order){count + 1, chunks * CHUNK, below(2) ? 1 + below(20) : 200 + below(100), below(chunks + 1) * CHUNK};
}

/* In other trials the card may have no room for it. */
static bool has_head(int trial) {
    return trial % 4 == 2;
}

/* Little more than the least memory that will do, so that pages and scratch lie over the experts' slots. */
static winnow_options small_card(int trial) {
    winnow_error error;
    winnow_options options = {.context = CONTEXT,
                              .sequences = SEQUENCES,
                              .threads = 1,
                              .chunk = trial % 2 ? 0 : CHUNK,
                              .vram = 1,
                              .expert_slots = SLOTS,
                              .cache_ram = checkpoints_bytes(spec, trial % 4 == 0 ? 24 : 2 + below(6)),
                              .cache_dir = trial % 3 == 2 ? NULL : folder};
    if (trial % 2 == 0) options.cpu_experts = WINNOW_CPU_EXPERTS_OFF; /* so that the device fetches by itself */
    wn_gguf *gguf = wn_synth_open(spec, &error);
    wn_engine *engine = wn_engine_new(gguf, &options, DRAFTS, &error);
    check(engine, &error);
    if (has_head(trial)) {
        options.drafts = DRAFTS, options.disable = "measured-depth";
        check(wn_network_add_drafts(engine->network, gguf, WN_CACHE_F16, NULL, &error) &&
                  wn_plan_make(engine, &options, DRAFTS, &error),
              &error);
    }
    options.vram = (wn_plan_device_bytes(&engine->plan) + (1 + below(4)) * engine->plan.slot_bytes) * 8 / 7;
    wn_engine_free(engine);
    wn_gguf_close(gguf);
    return options;
}

typedef struct tally {
    uint64_t parkings, accepted, cached, compared, lent;
} tally;

static void run_trial(int trial, tally *seen) {
    static const winnow_status faults[] = {WINNOW_ERROR_FILE, WINNOW_ERROR_NUMERIC, WINNOW_ERROR_DEVICE};
    far_seed = trial, draws = trial * 1000000ull;
    order orders[USERS];
    oracle oracles[USERS];
    bool reread[USERS] = {0}, faulty = trial % 5 == 2;
    for (int i = 0; i < USERS; i++) {
        orders[i] = draw_order(orders, i);
        oracles[i] = (oracle){{.propose = propose}, alone(orders[i])};
    }
    rig *r = open_rig(small_card(trial));
    wn_engine *engine = r->model->engine;
    assert_true(engine->network->drafts.kind || !has_head(trial));
    if (engine->cache && trial % 2 == 0) engine->cache->pinned_rate = FAR_FAST_LINK;
    seen->lent += engine->plan.lent;
    engine->plan.checkpoint_states = trial % 3; /* of the spare ones, for which drafts compete */
    for (int steps = 0; step(r) || r->count < USERS; steps++) {
        assert_true(steps < MOST_STEPS);
        if (r->count < 2 || (r->count < USERS && below(12) == 0)) {
            int i = r->count;
            add(r, orders[i])->decoder.drafter = i < 2 ? NULL : &oracles[i].drafter; /* the two keep in step */
        }
        if (r->count > 2 && below(300) == 0) atomic_store(&r->users[2 + below(r->count - 2)].job.cancelled, true);
        if (faulty && below(400) == 0) fail_next_step(r, faults[below(WN_COUNT(faults))]);
        for (int i = 0; i < r->count; i++) reread[i] |= r->users[i].job.reading && r->users[i].decoder.picked;
    }
    for (int i = 0; i < USERS; i++) {
        const user *u = &r->users[i];
        assert_true(u->ended);
        assert_true(u->status == WINNOW_OK || faulty);
        if (u->status != WINNOW_OK || atomic_load(&u->job.cancelled)) continue;
        assert_int_equal(u->decoder.picked, orders[i].wanted);
        if (!engine->plan.fixed_chunk || reread[i]) continue; /* other pieces round otherwise */
        assert_int_equal(u->hash, oracles[i].answer.hash);
        seen->compared++, seen->cached += u->job.cached, seen->accepted += u->decoder.accepted;
    }
    seen->parkings += wn_scheduler_workload(r->scheduler).parkings;
    assert_int_equal(engine->free_states.count + engine->prefixes->spares, engine->plan.states - SEQUENCES);
    assert_int_equal(wn_pages_free(engine) + engine->prefixes->device_pages, engine->plan.pages);
    close_rig(r);
}

static void no_request_fails_or_gets_other_bytes(void **state) {
    (void)state;
    static const char *const specs[] = {QWEN, DEEPSEEK ":layers=4"};
    tally seen = {0};
    for (size_t i = 0; i < WN_COUNT(specs); i++) {
        spec = specs[i];
        for (int trial = 0; trial < trials; trial++) run_trial(trial, &seen);
    }
    print_message("%d compared, with %d cached tokens and %d accepted drafts; %d parkings\n", (int)seen.compared,
                  (int)seen.cached, (int)seen.accepted, (int)seen.parkings);
    assert_true(seen.compared && seen.cached && seen.accepted && seen.parkings && seen.lent && far_fetched);
}

int main(int argc, char **argv) {
    far_ops = &wn_cpu_kind;
    far_memory = 1 << 30;
    if (argc > 1) trials = (int)strtol(argv[1], NULL, 10);
    const struct CMUnitTest tests[] = {TEST_IN_FOLDER(no_request_fails_or_gets_other_bytes)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
