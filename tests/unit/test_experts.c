/* The expert cache gives the bytes of a resident model, whatever its budgets and its history, and keeps its books. */
#include "far_device.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "engine/arena.h"
#include "engine/experts/parts.h"
#include "engine/state.h"
#include "format/synth.h"

FAR_DEVICE_FOR_ENGINES

enum { CONTEXT = 1024, SEQUENCES = 2, ACTIONS = 14 };

static char folder[] = "/tmp/winnow-test-XXXXXX", path[64];
static const char *spec;
static int trials = 8;
static uint64_t draws;

static void check(bool ok, const winnow_error *error) {
    if (ok) return;
    fail_msg("%s", error->message);
    abort(); /* not reached, which clang-tidy cannot tell */
}

static int below(int limit) {
    return (int)(wn_random(11, draws++) % limit);
}

static int write_model(void **state) {
    (void)state;
    winnow_error error;
    snprintf(path, sizeof path, "%s/model.gguf", folder);
    wn_gguf *gguf = wn_synth_open(spec, &error);
    check(gguf && wn_gguf_write(gguf, path, NULL, NULL, &error), &error);
    wn_gguf_close(gguf);
    return 0;
}

/* ---- The books ---- */

static void check_queue(const wn_slot_queue *queue, bool free_slots) {
    for (int place = 0; place < queue->count; place++) {
        const wn_slot *slot = queue->slots[place];
        assert_true(slot->place == place && slot->state != WN_SLOT_BORROWED);
        assert_true((slot->state == WN_SLOT_FREE) == free_slots);
        assert_true(slot->worth >= slot->key && slot->key >= queue->slots[(place - 1) / 2]->key);
    }
}

static void check_tier(const wn_tier *tier) {
    int in_state[WN_SLOT_STATES] = {0}, mapped = 0;
    for (const wn_slot *slot = tier->slots; slot < tier->slots + tier->count; slot++) {
        bool occupied = slot->state == WN_SLOT_FILLING || slot->state == WN_SLOT_RESIDENT;
        in_state[slot->state]++;
        assert_true(occupied ? tier->slot_of[slot->expert] == slot : slot->expert == WN_NO_EXPERT);
        assert_true((slot->state == WN_SLOT_BORROWED) == (slot->loans > 0));
        assert_true(slot->state == WN_SLOT_FILLING || wn_slot_is_read(slot));
    }
    for (int expert = 0; expert < tier->experts; expert++) mapped += tier->slot_of[expert] != NULL;
    assert_int_equal(mapped, in_state[WN_SLOT_FILLING] + in_state[WN_SLOT_RESIDENT]);
    assert_memory_equal(in_state, tier->in_state, sizeof in_state);
    assert_int_equal(tier->free[WN_SLOT_LARGE].count + tier->free[WN_SLOT_SMALL].count, in_state[WN_SLOT_FREE]);
    for (int size = 0; size < WN_SLOT_SIZES; size++) {
        check_queue(&tier->free[size], true);
        check_queue(&tier->occupied[size], false);
    }
}

static bool lies_over(const wn_engine *engine, const wn_slot *slot, wn_ref start, size_t bytes) {
    return slot->memory.buffer == start.buffer && start.offset < slot->memory.offset + engine->plan.slot_bytes &&
           slot->memory.offset < start.offset + bytes;
}

/* Between calls nothing is held or expected, and only pages and states borrow. */
static void check_at_rest(const wn_engine *engine) {
    const wn_store *store = &engine->cache->store;
    const wn_tier *tiers[] = {&store->device, &store->ram};
    for (size_t i = 0; i < WN_COUNT(tiers); i++)
        assert_int_equal(tiers[i]->occupied[WN_SLOT_LARGE].count + tiers[i]->occupied[WN_SLOT_SMALL].count,
                         tiers[i]->in_state[WN_SLOT_FILLING] + tiers[i]->in_state[WN_SLOT_RESIDENT]);
    for (const wn_slot *slot = store->ram.slots; slot < store->ram.slots + store->ram.count; slot++) {
        if (slot->expert == WN_NO_EXPERT) continue;
        assert_true(wn_expert_bytes(store->network, slot->expert / store->network->experts) <=
                    store->ram_shape.slot_bytes[slot->size]);
    }
    assert_null(memchr(store->expected, true, store->experts));
    for (int expert = 0; store->places && expert < store->experts; expert++) {
        const wn_slot *slot = store->device.slot_of[expert];
        assert_int_equal(store->places[expert], slot ? wn_ref_address(slot->memory) : 0);
    }
    size_t page_bytes = engine->network->page_bytes, state_bytes = engine->network->state_bytes;
    for (const wn_slot *slot = store->device.slots; slot < store->device.slots + store->device.count; slot++) {
        int loans = 0;
        for (int page = 0; page < engine->plan.pages; page++)
            loans += engine->pages_taken[page] && lies_over(engine, slot, wn_page_ref(engine, page), page_bytes);
        for (int state = 0; state < engine->plan.states; state++)
            loans += engine->states_claimed[state] && lies_over(engine, slot, wn_state_ref(engine, state), state_bytes);
        assert_int_equal(slot->loans, loans);
        assert_false(slot->held);
    }
}

static winnow_model *open_model(winnow_options options) {
    winnow_error error;
    options.defer_loading = true;
    options.threads = 1;
    winnow_model *model = winnow_model_open(path, &options, NULL, &error);
    check(model, &error);
    wn_experts *cache = model->engine->cache;
    if (cache) cache->store.device.watch = cache->store.ram.watch = check_tier;
    return model;
}

static wn_expert_report report_of(const winnow_model *model) {
    wn_expert_report report;
    wn_experts_report(model->engine, &report);
    return report;
}

static void settle(const winnow_model *model) {
    while (wn_experts_tend(model->engine)) continue;
}

/* ---- Histories ---- */

/* The same sequence, on a resident model and on one with a cache. */
typedef struct twins {
    winnow_sequence *resident, *cached;
} twins;

static twins start_twins(winnow_model *resident, winnow_model *cached) {
    return (twins){winnow_sequence_new(resident, NULL), winnow_sequence_new(cached, NULL)};
}

static void assert_same_logits(twins t) {
    const float *wanted = winnow_sequence_logits(t.resident), *got = winnow_sequence_logits(t.cached);
    assert_int_equal(t.resident->length, t.cached->length);
    assert_true(!wanted == !got);
    if (wanted) assert_memory_equal(got, wanted, t.cached->model->facts.vocabulary * sizeof *got);
    check_at_rest(t.cached->model->engine);
}

static bool counts_down(void *user) {
    return --*(int *)user < 0;
}

/* Cancels after so many chunks. */
static void read_both(twins t, int count, int chunks) {
    winnow_token *tokens = calloc(count, sizeof *tokens);
    for (int i = 0; i < count; i++) tokens[i] = below(t.cached->model->facts.vocabulary);
    winnow_sequence *both[] = {t.resident, t.cached};
    for (size_t i = 0; i < WN_COUNT(both); i++) {
        winnow_error error;
        winnow_monitor monitor = {.cancelled = counts_down, .user = &(int){chunks}};
        check(wn_model_load(both[i]->model, NULL, &error), &error);
        check(winnow_sequence_read(both[i], tokens, count, &monitor, &error) || error.status == WINNOW_CANCELLED,
              &error);
    }
    free(tokens);
    assert_same_logits(t);
}

static void step_both(twins t, int count) {
    for (int i = 0; i < count; i++) {
        winnow_error error;
        winnow_token token = below(t.cached->model->facts.vocabulary);
        check(winnow_sequence_step(t.resident, token, &error) && winnow_sequence_step(t.cached, token, &error), &error);
        assert_same_logits(t);
    }
}

static void act(twins t, int room) {
    int action = room < 16 ? 0 : below(8);
    if (action == 0) winnow_sequence_clear(t.resident), winnow_sequence_clear(t.cached);
    if (action == 1) read_both(t, 1 + below(WN_MIN(room, 70)), INT32_MAX);
    if (action == 2) read_both(t, room, INT32_MAX);
    if (action == 3) read_both(t, 1 + below(room), below(3));
    if (action == 4) {
        for (int turns = below(2) ? INT32_MAX : 1; turns-- > 0 && wn_experts_tend(t.cached->model->engine);) continue;
    }
    if (action > 4) step_both(t, 1 + below(12));
}

/* What the plan says it needs at the least, and what all the experts would add. */
static wn_plan least_plan(winnow_options options, uint64_t *ram) {
    winnow_error error;
    options.vram = options.ram = 1;
    options.threads = 1;
    wn_gguf *gguf = wn_gguf_open(path, &error);
    wn_engine *engine = gguf ? wn_engine_new(gguf, &options, 0, &error) : NULL;
    check(engine != NULL, &error);
    wn_plan plan = engine->plan;
    *ram = wn_plan_ram_bytes(engine);
    wn_engine_free(engine);
    wn_gguf_close(gguf);
    return plan;
}

/* An eighth of a small budget is kept back. */
static uint64_t budget_for(uint64_t least, uint64_t more) {
    return (least + more) * 8 / 7 + 1;
}

/* The first trials have each way of working at least once, whatever is drawn. */
static winnow_options draw_options(int trial) {
    static const int chunks[] = {16, 64, 100, 512};
    return (winnow_options){.device = trial % 4 == 3 ? WINNOW_DEVICE_CPU : WINNOW_DEVICE_AUTO,
                            .context = CONTEXT,
                            .sequences = SEQUENCES,
                            .chunk = chunks[below(WN_COUNT(chunks))],
                            .synthetic_routing = trial % 3 == 2,
                            .no_prefix_cache = trial % 5 < 4,
                            .cpu_experts = trial % 2 ? WINNOW_CPU_EXPERTS_OFF : WINNOW_CPU_EXPERTS_AUTO};
}

/* Returns the cache's report, and counts the plans in which experts lend memory. */
static wn_expert_report run_trial(int trial, bool all_in_ram, int *lenders) {
    far_seed = trial, draws = trial * 1000000ull;
    winnow_options options = draw_options(trial);
    if (all_in_ram) options.device = WINNOW_DEVICE_AUTO, options.disable = trial % 4 ? "expert-forecast" : NULL;
    winnow_model *resident = open_model(options);
    const wn_network *network = resident->engine->network;
    assert_null(resident->engine->cache);

    uint64_t least_ram, held_before = far_peak = far_allocated;
    int experts = network->layers * network->experts, used = network->experts_used;
    options.expert_slots = trial % 7 == 5 ? 1 + below(used) : trial % 7 == 6 ? used : used + below(experts - used);
    wn_plan least = least_plan(options, &least_ram);
    options.vram = budget_for(wn_plan_device_bytes(&least), trial % 3 ? least.all_experts * below(100) / 100 : 0);
    options.ram = budget_for(least_ram, trial % 6 < 5 ? least.all_experts * (20 + below(100)) / 100 : 0);
    if (all_in_ram) options.ram = 0;
    winnow_model *cached = open_model(options);
    assert_int_equal(cached->engine->plan.slots, options.expert_slots);
    if (all_in_ram) cached->engine->cache->pinned_rate = FAR_FAST_LINK;
    *lenders += cached->engine->plan.lent > 0;

    twins all[SEQUENCES] = {start_twins(resident, cached), start_twins(resident, cached)};
    for (int i = 0; i < ACTIONS; i++)
        act(all[below(SEQUENCES)], CONTEXT - all[0].cached->length - all[1].cached->length);
    winnow_sequence_clear(all[0].resident), winnow_sequence_clear(all[0].cached);
    winnow_sequence_clear(all[1].resident), winnow_sequence_clear(all[1].cached);
    settle(cached); /* so that the last tokens find experts in RAM, however slow the disk is */
    step_both(all[0], 8);
    assert_true(far_peak - held_before <= options.vram);
    wn_expert_report report = report_of(cached);
    winnow_model_close(cached);
    winnow_model_close(resident);
    return report;
}

/* The far device has the CPU's arithmetic, so here even the CPU's share changes no byte. */
static void any_budget_and_history_give_the_bytes_of_a_resident_model(void **state) {
    (void)state;
    wn_expert_report total = {0};
    int lenders = 0;
    for (int trial = 0; trial < trials; trial++) {
        wn_expert_report report = run_trial(trial, false, &lenders);
        total.spilled += report.spilled, total.on_cpu += report.on_cpu, total.forecasts_right += report.forecasts_right;
    }
    assert_true(lenders > 0);
    assert_true(total.spilled > 0);
    assert_true(total.on_cpu > 0);
    assert_true(total.forecasts_right > 0);
}

static void so_does_a_device_that_fetches_by_itself(void **state) {
    (void)state;
    int lenders = 0, fetchers = 0;
    for (int trial = 0; trial < trials; trial++) {
        far_fetched = 0;
        run_trial(trial, true, &lenders);
        fetchers += far_fetched > 0;
    }
    assert_true(lenders > 0);
    assert_true(fetchers >= trials / 3);
}

/* ---- Single promises ---- */

static winnow_model *open_with_slots(int slots, winnow_options options) {
    options.expert_slots = slots;
    options.cpu_experts = WINNOW_CPU_EXPERTS_OFF;
    options.no_prefix_cache = true;
    options.context = options.context ? options.context : CONTEXT;
    winnow_model *model = open_model(options);
    assert_true(wn_model_load(model, NULL, NULL));
    return model;
}

static void read_random(winnow_sequence *sequence, int count) {
    static winnow_token tokens[16 * CONTEXT];
    winnow_error error;
    for (int i = 0; i < count; i++) tokens[i] = below(sequence->model->facts.vocabulary);
    check(winnow_sequence_read(sequence, tokens, count, NULL, &error), &error);
}

static void a_short_prompt_fetches_only_what_it_routes_to(void **state) {
    (void)state;
    winnow_model *model = open_with_slots(4, (winnow_options){0});
    const wn_network *network = model->engine->network;
    settle(model);
    uint64_t before = report_of(model).uploaded;
    read_random(winnow_sequence_new(model, NULL), 1);
    assert_in_range(report_of(model).uploaded - before, 1,
                    model->engine->plan.all_experts / network->experts * network->experts_used);
    winnow_model_close(model);
}

/* Returns the bytes that travelled for a few prompts of so many choices for each expert. */
static uint64_t fetched_for_prompts(int choices_each, const char *disable) {
    winnow_model *model = open_with_slots(16, (winnow_options){.synthetic_routing = true, .disable = disable});
    const wn_network *network = model->engine->network;
    settle(model);
    winnow_sequence *sequence = winnow_sequence_new(model, NULL);
    for (int i = 0; i < 20; i++) {
        read_random(sequence, WN_CEIL_DIV(choices_each * network->experts, network->experts_used));
        check_at_rest(model->engine);
    }
    uint64_t uploaded = report_of(model).uploaded;
    winnow_model_close(model);
    return uploaded;
}

static void a_longer_one_guesses_too_unless_told_not_to(void **state) {
    (void)state;
    assert_int_equal(fetched_for_prompts(1, NULL), fetched_for_prompts(1, "prompt-guesses"));
    assert_true(fetched_for_prompts(2, NULL) > fetched_for_prompts(2, "prompt-guesses"));
}

static void guesses_are_the_best_scored_and_spare_their_layer(void **state) {
    (void)state;
    winnow_model *model = open_with_slots(12, (winnow_options){0});
    wn_experts *cache = model->engine->cache;
    wn_store *store = &cache->store;
    int experts = store->network->experts, last = store->network->layers - 1, first = last * experts;
    settle(model);
    assert_true(wn_store_prefetch(store, first, WN_EXPECTED));
    for (int expert = 0; expert < store->experts; expert++) {
        store->scores[expert] = expert < first ? experts : expert - first;
        wn_store_rank(store, expert);
    }
    cache->guesses = 3;
    wn_step step = {model->engine->backend, WN_STEP_PROMPT, .rows = experts};
    wn_experts_begin(model->engine, &step, last, last + 1);
    for (int i = 0; i < experts; i++) assert_true(!store->device.slot_of[first + i] == (i > 0 && i < experts - 3));
    wn_experts_end(model->engine, WINNOW_CANCELLED);
    check_at_rest(model->engine);
    winnow_model_close(model);
}

/* The tiers hold about so many eighths of the experts. */
static winnow_model *open_with_eighths(int on_device, int in_ram) {
    uint64_t least_ram;
    winnow_options options = {
        .context = CONTEXT, .chunk = 64, .expert_slots = 1, .cpu_experts = WINNOW_CPU_EXPERTS_OFF};
    wn_plan plan = least_plan(options, &least_ram);
    winnow_model *probe = open_model((winnow_options){.context = CONTEXT});
    int experts = probe->engine->network->layers * probe->engine->network->experts;
    uint64_t wanted = wn_ram_shape_bytes(wn_ram_shape_of(probe->engine->network, experts * in_ram / 8));
    winnow_model_close(probe);
    options.ram = (least_ram + wanted - plan.ram_experts) * 8 / 7;
    return open_with_slots(experts * on_device / 8, options);
}

/* With room for all in the two tiers together, and in neither alone. */
static void ram_holds_what_the_device_does_not(void **state) {
    (void)state;
    winnow_model *model = open_with_eighths(4, 7);
    const wn_plan *plan = &model->engine->plan;
    int experts = model->engine->cache->store.experts;
    assert_in_range(plan->ram_slots, experts * 3 / 4, experts - 1);

    settle(model);
    winnow_sequence *sequence = winnow_sequence_new(model, NULL);
    wn_expert_report before = report_of(model);
    read_random(sequence, 200);
    for (int i = 0; i < 50; i++) assert_true(winnow_sequence_step(sequence, i, NULL));
    wn_expert_report after = report_of(model);
    assert_true(after.spilled > 0);

    /* With two sizes of slot in RAM, one may overflow while the device holds mostly the other. A RAM that kept its
     * copies would read an eighth of what is uploaded. */
    bool one_size = plan->all_experts == experts * plan->slot_bytes;
    assert_in_range(after.read - before.read, 0, one_size ? 0 : (after.uploaded - before.uploaded) / 50);
    winnow_model_close(model);
}

/* The least budget that holds the whole context, and chunks chosen as they come. */
static void context_costs_slots_only_while_it_is_in_use(void **state) {
    (void)state;
    enum { LONG = 4 * CONTEXT };
    uint64_t least_ram;
    wn_plan least = least_plan((winnow_options){.context = LONG, .expert_slots = 1}, &least_ram);
    uint64_t vram = (wn_plan_device_bytes(&least) + 16 * least.slot_bytes) * 8 / 7;
    winnow_model *model = open_with_slots(0, (winnow_options){.context = LONG, .vram = vram});
    const wn_plan *plan = &model->engine->plan;
    assert_true(plan->slots > 0 && plan->lent > 0);

    winnow_sequence *sequence = winnow_sequence_new(model, NULL);
    settle(model);
    assert_int_equal(report_of(model).slots_used, plan->slots - model->engine->cache->spare_slots);
    read_random(sequence, LONG - 1);
    assert_true(winnow_sequence_step(sequence, 1, NULL));
    assert_true(report_of(model).slots_lent > 0);
    winnow_sequence_clear(sequence);
    settle(model);
    assert_int_equal(report_of(model).slots_lent, 0);
    assert_int_equal(report_of(model).slots_used, plan->slots - model->engine->cache->spare_slots);
    check_at_rest(model->engine);
    winnow_model_close(model);
}

/* A reply follows its prompt at once, so the engine is never idle in between. */
static void decoding_refills_the_slots_that_a_prompt_borrowed(void **state) {
    (void)state;
    uint64_t least_ram;
    winnow_options options = {.device = WINNOW_DEVICE_CPU, .context = 512, .chunk = 512, .expert_slots = 30};
    options.no_prefix_cache = true;
    least_plan(options, &least_ram);
    options.ram = budget_for(least_ram, 0);
    winnow_model *model = open_with_slots(options.expert_slots, options);
    const int *slots = model->engine->cache->store.device.in_state;
    winnow_sequence *sequence = winnow_sequence_new(model, NULL);
    read_random(sequence, 511);
    assert_true(slots[WN_SLOT_FREE] > 0);
    assert_true(winnow_sequence_step(sequence, 1, NULL));
    assert_int_equal(slots[WN_SLOT_FREE], 0);
    winnow_model_close(model);
}

static uint64_t choices_found(const winnow_model *model, wn_place place) {
    wn_expert_report report = report_of(model);
    uint64_t found = 0;
    for (int layer = 0; layer < model->engine->network->layers; layer++) found += report.found[layer][place];
    return found;
}

/* Starts an expert that is in no tier on its way, and returns its slot in RAM. */
static wn_slot *land_another(wn_store *store) {
    int expert = 0;
    while (store->device.slot_of[expert] || store->ram.slot_of[expert] ||
           wn_store_size_of(store, expert) != WN_SLOT_LARGE)
        expert++;
    assert_true(expert < store->experts);
    wn_store_land(store, expert, 0);
    return store->ram.slot_of[expert];
}

static void reads_land_in_one_place_once_the_device_has_taken_the_last(void **state) {
    (void)state;
    winnow_model *model = open_with_eighths(2, 4);
    wn_store *store = &model->engine->cache->store;
    settle(model);
    wn_slot *waiting = land_another(store), *landing = land_another(store);
    assert_ptr_not_equal(landing, waiting);
    for (int i = 0; i < 3; i++) {
        wn_slot *delivered = wn_store_demand(store, landing->expert);
        wn_traffic_await(&store->traffic, WN_LANE_IN, delivered->used[WN_LANE_IN]);
        assert_true(landing->worth > WN_DUPLICATES); /* or the next eviction would take it */
        assert_ptr_equal(land_another(store), landing);
        wn_store_release(store, delivered);
    }
    winnow_model_close(model);
}

static void a_ram_with_room_for_all_keeps_what_has_landed(void **state) {
    (void)state;
    winnow_model *model = open_model((winnow_options){.context = CONTEXT, .expert_slots = 8});
    wn_store *store = &model->engine->cache->store;
    wn_slot *landing = land_another(store), *delivered = wn_store_demand(store, landing->expert);
    wn_traffic_await(&store->traffic, WN_LANE_IN, delivered->used[WN_LANE_IN]);
    assert_ptr_not_equal(land_another(store), landing);
    assert_int_equal(landing->expert, delivered->expert);
    winnow_model_close(model);
}

static void a_device_keeps_what_it_fetches_and_the_host_counts_it(void **state) {
    (void)state;
    enum { STEPS = 32 };
    winnow_model *model = open_with_slots(30, (winnow_options){.disable = "expert-forecast"});
    const wn_network *network = model->engine->network;
    model->engine->cache->pinned_rate = FAR_FAST_LINK;
    settle(model);
    uint64_t uploaded = report_of(model).uploaded, before_last = far_fetched = 0;
    winnow_sequence *sequence = winnow_sequence_new(model, NULL);
    for (int i = 0; i < STEPS; i++) {
        before_last = far_fetched;
        winnow_sequence_clear(sequence);
        assert_true(winnow_sequence_step(sequence, 7, NULL));
    }
    assert_true(far_fetched > 0 && far_fetched == before_last);
    assert_int_equal(report_of(model).uploaded - uploaded, far_fetched);
    assert_true(choices_found(model, WN_PLACE_RAM) > 0);
    assert_int_equal(choices_found(model, WN_PLACE_RAM) + choices_found(model, WN_PLACE_DEVICE),
                     STEPS * network->layers * network->experts_used);
    winnow_model_close(model);
}

/* Returns what the device has fetched by itself in the last of them. */
static uint64_t step_with_link(winnow_sequence *sequence, double link_rate, int steps) {
    sequence->model->engine->cache->pinned_rate = link_rate;
    for (int i = 0; i < steps; i++) {
        far_fetched = 0;
        assert_true(winnow_sequence_step(sequence, i, NULL));
    }
    return far_fetched;
}

static void the_host_fetches_if_told_to_or_while_the_link_is_slow(void **state) {
    (void)state;
    for (int told = 0; told < 2; told++) {
        winnow_model *model =
            open_with_slots(8, (winnow_options){.synthetic_routing = true, .disable = told ? "device-fetch" : NULL});
        settle(model);
        winnow_sequence *sequence = winnow_sequence_new(model, NULL);
        double slow = (double)model->engine->plan.slot_bytes / 200e-6;
        assert_int_equal(step_with_link(sequence, FAR_FAST_LINK, 4) > 0, !told);
        assert_int_equal(step_with_link(sequence, slow, 100), 0);
        assert_int_equal(step_with_link(sequence, FAR_FAST_LINK, 200) > 0, !told);
        winnow_model_close(model);
    }
}

/* Of the bytes that a prompt misses, with a link that takes so long for an expert. */
static double share_of_the_cpu(twins t, int tokens, double seconds) {
    const winnow_model *model = t.cached->model;
    model->engine->cache->pinned_rate = (double)model->engine->plan.slot_bytes / seconds;
    wn_expert_report before = report_of(model);
    read_both(t, tokens, INT32_MAX);
    double on_cpu = (double)(report_of(model).on_cpu - before.on_cpu);
    return on_cpu / (on_cpu + (double)(report_of(model).uploaded - before.uploaded));
}

static void the_cpu_takes_of_a_short_prompt_what_it_can_finish_in_time(void **state) {
    (void)state;
    for (int told = 0; told < 2; told++) {
        winnow_options options = {.context = CONTEXT, .chunk = 512, .no_prefix_cache = true, .synthetic_routing = true};
        winnow_model *resident = open_model(options);
        options.expert_slots = 4, options.disable = told ? "prompt-guesses,shared-prompts" : "prompt-guesses";
        winnow_model *cached = open_model(options);
        assert_true(wn_model_load(cached, NULL, NULL));
        settle(cached);
        twins t = start_twins(resident, cached);

        /* A token's few misses never seem worth a first try, until they have been passed over for long enough. */
        double first = 0;
        for (int i = 0; i < 40; i++) first = fmax(first, share_of_the_cpu(t, 1, 10));
        double learnt = share_of_the_cpu(t, 20, 10);
        assert_true(told ? first == 0 && learnt == 0 : first > 0 && learnt > 0.9);

        /* It has room for half of these choices, which the least chosen experts make last longest. */
        double crowded = share_of_the_cpu(t, 2 * WN_DECODE_ROWS, 10);
        assert_true(told ? crowded == 0 : crowded > 0.6 && crowded < 0.9);

        /* All experts travel ahead; and the link is too fast to wait for the CPU. */
        assert_true(share_of_the_cpu(t, 512, 10) == 0);
        assert_true(share_of_the_cpu(t, 20, 1e-9) == 0);
        winnow_model_close(cached);
        winnow_model_close(resident);
    }
}

static uint64_t misses_of_a_first_token(winnow_options options, char *hot_set) {
    winnow_model *model = open_with_slots(30, options);
    settle(model);
    assert_true(winnow_sequence_step(winnow_sequence_new(model, NULL), 7, NULL));
    uint64_t misses = choices_found(model, WN_PLACE_RAM) + choices_found(model, WN_PLACE_DISK);
    strcpy(hot_set, model->engine->cache->hot_set.data); // NOLINT(clang-analyzer-security.insecureAPI.strcpy)
    winnow_model_close(model);
    return misses;
}

static void the_hot_set_outlives_a_run_unless_it_is_damaged(void **state) {
    (void)state;
    char hot_set[256];
    winnow_options options = {.cache_dir = folder, .disable = "expert-forecast"};
    uint64_t cold = misses_of_a_first_token(options, hot_set);
    assert_true(cold > 0);
    assert_int_equal(misses_of_a_first_token(options, hot_set), 0);

    FILE *file = fopen(hot_set, "r+b");
    char start[8];
    assert_int_equal(fread(start, 1, sizeof start, file), sizeof start);
    assert_memory_equal(start, "WNHOT\0\1\0", sizeof start);
    assert_true(fseek(file, 21, SEEK_SET) == 0 && fputc(0x55, file) != EOF && fclose(file) == 0);
    assert_int_equal(misses_of_a_first_token(options, hot_set), cold);
    assert_int_equal(unlink(hot_set), 0);
}

/* Arguments: the number of trials, then other synthetic models. */
int main(int argc, char **argv) {
    static const char *const tiny[] = {"qwen3.8-tiny:q2_0", "deepseek-v4-tiny:q2"};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_budget_and_history_give_the_bytes_of_a_resident_model),
        cmocka_unit_test(so_does_a_device_that_fetches_by_itself),
        cmocka_unit_test(a_device_keeps_what_it_fetches_and_the_host_counts_it),
        cmocka_unit_test(the_host_fetches_if_told_to_or_while_the_link_is_slow),
        cmocka_unit_test(a_short_prompt_fetches_only_what_it_routes_to),
        cmocka_unit_test(a_longer_one_guesses_too_unless_told_not_to),
        cmocka_unit_test(guesses_are_the_best_scored_and_spare_their_layer),
        cmocka_unit_test(the_cpu_takes_of_a_short_prompt_what_it_can_finish_in_time),
        cmocka_unit_test(ram_holds_what_the_device_does_not),
        cmocka_unit_test(reads_land_in_one_place_once_the_device_has_taken_the_last),
        cmocka_unit_test(a_ram_with_room_for_all_keeps_what_has_landed),
        cmocka_unit_test(context_costs_slots_only_while_it_is_in_use),
        cmocka_unit_test(decoding_refills_the_slots_that_a_prompt_borrowed),
        cmocka_unit_test(the_hot_set_outlives_a_run_unless_it_is_damaged),
    };
    far_ops = &wn_cpu_kind, far_memory = 4ull << 30;
    if (argc > 1) trials = (int)strtol(argv[1], NULL, 10);
    int failed = !mkdtemp(folder);
    for (int i = 0; i < (argc > 2 ? argc - 2 : (int)WN_COUNT(tiny)); i++) {
        spec = argc > 2 ? argv[i + 2] : tiny[i];
        failed += cmocka_run_group_tests(tests, write_model, NULL);
    }
    const struct CMUnitTest with_two_sizes[] = {tests[0], tests[1]};
    spec = "qwen3.8-tiny:q4_k_xl"; /* one layer's experts are wider */
    if (argc <= 2) failed += cmocka_run_group_tests(with_two_sizes, write_model, NULL);
    unlink(path);
    snprintf(path, sizeof path, "%s/experts", folder);
    rmdir(path), rmdir(folder);
    return failed;
}
