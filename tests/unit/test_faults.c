/* Faults from outside an engine: its disk, its file, its device and its RAM. Each ends one call with a clear error, or
 * is worked round with a warning, and the next call gives the right bytes. */
#include "far_device.h"

#include <math.h>
#include <pthread.h>
#include <sys/mman.h>

#include "engine/experts/parts.h"
#include "fake_machine.h"
#include "faulty_disk.h"
#include "format/synth.h"

FAR_DEVICE_FOR_ENGINES

enum { CONTEXT = 512, CHUNK = 32, PROMPT = 70, REPLY = 4, FEW_SLOTS = 6, VOCABULARY = 512, MIB = 1 << 20 };

static const char *spec;
static model_file file;
static winnow_error error;
static float expected[2][VOCABULARY];
static wn_string warnings;
static bool fails_after_prompt;

/* ---- RAM that runs out: the linker sends the library's calls here ---- */

static atomic_long allocations, failing_allocation;

static bool allocation_fails(void) {
    errno = ENOMEM;
    return ++allocations == failing_allocation;
}

// NOLINTBEGIN(bugprone-reserved-identifier)
#define WRAP(type, name, failure, parameters, arguments)                 \
    type __real_##name parameters;                                       \
    type __wrap_##name parameters;                                       \
    type __wrap_##name parameters {                                      \
        return allocation_fails() ? (failure) : __real_##name arguments; \
    }
WRAP(void *, wn_calloc, (wn_error_set(why, WINNOW_ERROR_MEMORY, "out of RAM"), NULL),
     (size_t count, size_t size, winnow_error *why), (count, size, why))
WRAP(void *, mmap, MAP_FAILED, (void *at, size_t bytes, int access, int flags, int descriptor, off_t offset),
     (at, bytes, access, flags, descriptor, offset))
WRAP(int, pthread_create, EAGAIN, (pthread_t * thread, const pthread_attr_t *how, void *(*run)(void *), void *with),
     (thread, how, run, with))
// NOLINTEND(bugprone-reserved-identifier)

/* ---- Models and requests ---- */

typedef enum placement { MAPPED, CPU_CACHE, GPU_CACHE, GPU_RESIDENT, PLACEMENTS } placement;

static winnow_options options_for(placement where) {
    return (winnow_options){.device = where == MAPPED || where == CPU_CACHE ? WINNOW_DEVICE_CPU : WINNOW_DEVICE_AUTO,
                            .context = CONTEXT,
                            .chunk = CHUNK,
                            .threads = 1,
                            .expert_slots = where == CPU_CACHE || where == GPU_CACHE ? FEW_SLOTS : 0};
}

/* The least RAM that will do, so that most experts stay on the disk. */
static uint64_t least_ram(winnow_options options) {
    options.ram = 1;
    wn_gguf *gguf = wn_gguf_open(file.path, &error);
    wn_engine *engine = gguf ? wn_engine_new(gguf, &options, 0, &error) : NULL;
    check(engine, &error);
    uint64_t bytes = wn_plan_ram_bytes(engine) * 8 / 7 + 1;
    wn_engine_free(engine);
    wn_gguf_close(gguf);
    return bytes;
}

static winnow_model *open_with(winnow_options options) {
    winnow_model *model = winnow_model_open(file.path, &options, NULL, &error);
    check(model, &error);
    return model;
}

static winnow_model *open_model(placement where, bool defer_loading) {
    winnow_options options = options_for(where);
    options.defer_loading = defer_loading;
    if (where == GPU_CACHE) options.ram = least_ram(options);
    return open_with(options);
}

static winnow_token token_at(int which, int position) {
    return (winnow_token)(wn_random(which, position) % VOCABULARY);
}

/* One of two prompts and a few tokens more. If it succeeds, it is right. */
static bool request(winnow_model *model, int which) {
    winnow_token tokens[PROMPT + REPLY];
    for (int i = 0; i < PROMPT + REPLY; i++) tokens[i] = token_at(which, i);
    winnow_sequence *sequence = winnow_sequence_new(model, &error);
    check(sequence, &error);
    bool ok = winnow_sequence_read(sequence, tokens, PROMPT, NULL, &error);
    if (fails_after_prompt) disk.fail_from = disk.reads + 1;
    for (int i = 0; ok && i < REPLY; i++) ok = winnow_sequence_step(sequence, tokens[PROMPT + i], &error);
    if (ok && expected[which][0] == 0) memcpy(expected[which], winnow_sequence_logits(sequence), sizeof *expected);
    if (ok) assert_memory_equal(winnow_sequence_logits(sequence), expected[which], sizeof *expected);
    winnow_sequence_free(sequence);

    const wn_experts *cache = model->engine->cache;
    if (cache) {
        const wn_tier *tier = &cache->store.device;
        for (const wn_slot *slot = tier->slots; slot < tier->slots + tier->count; slot++)
            assert_false(slot->held || slot->loans);
        assert_null(memchr(cache->store.expected, true, cache->store.experts));
    }
    return ok;
}

static void settle(const winnow_model *model) {
    while (wn_experts_tend(model->engine)) continue;
}

static _Thread_local bool is_callers_thread;

/* A warning from another thread breaks winnow.h's promise, and does not count. */
static void keep_warning(void *user, winnow_log_level level, const char *line) {
    (void)user;
    if (level == WINNOW_LOG_WARNING && is_callers_thread) wn_string_printf(&warnings, "%s\n", line);
}

static int write_file(void **state) {
    (void)state;
    machine.available = 0;
    wn_gguf *made = wn_synth_open(spec, &error);
    check(made, &error);
    write_model(&file, made);
    wn_gguf_close(made);
    memset(expected, 0, sizeof expected);
    winnow_model *model = open_model(MAPPED, false);
    assert_int_equal(model->facts.vocabulary, VOCABULARY);
    check(request(model, 0) && request(model, 1), &error);
    winnow_model_close(model);
    return 0;
}

static int remove_file(void **state) {
    (void)state;
    remove_model(&file);
    wn_string_free(&warnings);
    return 0;
}

static int mend_everything(void **state) {
    (void)state;
    reset_disk();
    restore_model(&file);
    wn_string_clear(&warnings);
    far_seed++;
    planted = NULL;
    fails_after_prompt = false;
    far_pins_left = far_allocations_left = INT32_MAX;
    failing_allocation = 0;
    machine.available = machine.cgroup_limit = 0;
    return 0;
}

/* ---- The disk and the file ---- */

static void a_read_error_ends_one_request(void **state) {
    (void)state;
    for (placement where = CPU_CACHE; where <= GPU_CACHE; where++) {
        winnow_model *model = open_model(where, false);
        check(request(model, 0), &error);
        disk.reads = 0; /* now that the n-gram rows are cached */
        check(request(model, 0), &error);
        long reads = disk.reads;
        for (int part = 0; part < 5; part++, far_seed++) {
            disk.fail_from = disk.reads + 1 + reads * part / 6;
            assert_false(request(model, 0));
            assert_file_error(&error, &file, strerror(EIO));
            if (part % 2) settle(model); /* the refill meets the fault too, and comes to an end */
            disk.fail_from = 0;
            check(request(model, part % 2), &error);
        }
        winnow_model_close(model);
    }
}

/* Beside a GPU, an expert's earlier matrices have crossed the link by then. */
static void one_bad_matrix_leaves_no_part_of_its_expert(void **state) {
    (void)state;
    for (placement where = CPU_CACHE; where <= GPU_CACHE; where++) {
        winnow_model *model = open_model(where, false);
        wn_store *store = &model->engine->cache->store;
        const wn_network *network = store->network;
        for (int matrix = 0; matrix < WN_EXPERT_MATRICES; matrix++, far_seed++) {
            const wn_tensor *tensor = network->expert_matrices[network->layers - 1][matrix].slice.tensor;
            disk.bad_start = tensor->data - tensor->file->mapping.data;
            disk.bad_end = disk.bad_start + (long long)(tensor->rows * tensor->row_bytes);
            int expert = store->experts - 1;
            while (store->device.slot_of[expert] || store->ram.slot_of[expert]) expert--;
            assert_null(wn_store_demand(store, expert));
            assert_false(wn_backend_wait(model->engine->backend, &error));
            assert_file_error(&error, &file, strerror(EIO));
            assert_true(!store->device.slot_of[expert] && !store->ram.slot_of[expert]);
            disk.bad_end = 0;
            check(request(model, 0), &error);
        }
        winnow_model_close(model);
    }
}

static void a_read_that_is_still_failing_spares_the_next_request(void **state) {
    (void)state;
    for (placement where = CPU_CACHE; where <= GPU_CACHE; where++) {
        winnow_model *model = open_model(where, false);
        wn_store *store = &model->engine->cache->store;
        int expert = store->experts - 1;
        settle(model);
        while (store->device.slot_of[expert] || store->ram.slot_of[expert]) expert--;
        disk.bad_end = (long long)file.contents.length;
        assert_true(wn_store_read(store, expert, INFINITY, true));
        wn_experts_end(model->engine, WINNOW_ERROR_FILE);
        disk.bad_end = 0;
        const wn_slot *slot = wn_store_lowest(store)->slot_of[expert];
        assert_true(!slot || wn_slot_is_read(slot));
        check(request(model, 0), &error);
        winnow_model_close(model);
    }
}

/* With the n-gram rows cached by a prompt, so that it is the experts that fail. */
static void a_read_error_spoils_no_recording(void **state) {
    (void)state;
    winnow_model *model = open_model(GPU_CACHE, false);
    winnow_token tokens[PROMPT + REPLY];
    for (int i = 0; i < PROMPT + REPLY; i++) tokens[i] = token_at(0, i);
    winnow_sequence *sequence = winnow_sequence_new(model, &error);
    check(winnow_sequence_read(sequence, tokens, WN_COUNT(tokens), NULL, &error), &error);
    winnow_sequence_free(sequence);
    fails_after_prompt = true;
    assert_false(request(model, 0));
    assert_file_error(&error, &file, strerror(EIO));
    fails_after_prompt = false;
    disk.fail_from = 0;
    check(request(model, 0), &error);
    winnow_model_close(model);
}

static void a_read_error_in_the_background_fails_nobody(void **state) {
    (void)state;
    for (placement where = CPU_CACHE; where <= GPU_CACHE; where++) {
        disk.reads = 0;
        winnow_model *model = open_model(where, false);
        settle(model);
        long reads = disk.reads;
        winnow_model_close(model);

        disk.reads = 0;
        disk.fail_from = reads - FEW_SLOTS; /* past the dense weights, among the experts that fill the cache */
        model = open_model(where, false);
        settle(model);
        assert_true(disk.reads >= disk.fail_from);
        disk.fail_from = 0;
        check(request(model, 0), &error);
        winnow_model_close(model);
    }
}

static void a_fault_while_loading_ends_one_request(void **state) {
    (void)state;
    for (placement where = 0; where < PLACEMENTS; where++) {
        winnow_model *model = open_model(where, true);
        disk.fail_from = disk.reads + 3;
        assert_false(request(model, 0));
        assert_file_error(&error, &file, strerror(EIO));
        disk.fail_from = 0;
        cut_model(&file, file.contents.length / 2);
        assert_false(request(model, 0));
        assert_file_error(&error, &file, "has shrunk");
        restore_model(&file);
        check(request(model, 0), &error);
        winnow_model_close(model);
    }
}

static void a_file_that_shrinks_ends_requests_until_it_is_back(void **state) {
    (void)state;
    for (placement where = MAPPED; where <= GPU_CACHE; where++) {
        winnow_model *model = open_model(where, false);
        for (size_t left = 0; left < 2; left++) {
            cut_model(&file, file.contents.length * left / 2 + left);
            for (int which = 0; which < 2; which++) {
                assert_false(request(model, which));
                assert_file_error(&error, &file, "has shrunk");
            }
            restore_model(&file);
            check(request(model, (int)left), &error);
        }
        winnow_model_close(model);
    }
}

static void (*real_experts)(const wn_step *step, const wn_experts_op *op);
static bool restores_at_once;

static void cut_then_compute(const wn_step *step, const wn_experts_op *op) {
    step->backend->ops.experts = real_experts;
    cut_model(&file, 0);
    real_experts(step, op);
    if (restores_at_once) restore_model(&file);
}

/* Even if it is whole again before the step ends. */
static void a_file_that_shrinks_under_a_kernel_ends_one_request(void **state) {
    (void)state;
    winnow_options options = options_for(MAPPED);
    options.threads = 2;
    winnow_model *model = open_with(options);
    real_experts = model->engine->backend->ops.experts;
    for (int at_once = 0; at_once < 2; at_once++) {
        restores_at_once = at_once;
        model->engine->backend->ops.experts = cut_then_compute;
        assert_false(request(model, 0));
        assert_file_error(&error, &file, at_once ? "cannot read" : "has shrunk");
        restore_model(&file);
        check(request(model, 0), &error);
    }
    winnow_model_close(model);
}

/* ---- Memory ---- */

static void a_refused_pin_falls_back_and_says_so(void **state) {
    (void)state;
    far_pins_left = 0;
    winnow_model *model = open_model(GPU_CACHE, false);
    settle(model);
    assert_non_null(strstr(wn_string_text(&warnings), "could not be pinned"));
    assert_non_null(strstr(wn_string_text(&warnings), "the far device refused"));
    check(request(model, 0), &error);
    winnow_model_close(model);
}

/* With every expert in RAM. */
static winnow_model *open_fetching_model(void) {
    winnow_options options = options_for(GPU_CACHE);
    options.expert_slots = 4 * FEW_SLOTS;
    options.cpu_experts = WINNOW_CPU_EXPERTS_OFF;
    options.disable = "expert-forecast";
    winnow_model *model = open_with(options);
    model->engine->cache->pinned_rate = FAR_FAST_LINK;
    settle(model);
    far_fetched = 0;
    return model;
}

static void a_device_fetches_nothing_from_ram_that_is_not_pinned(void **state) {
    (void)state;
    far_pins_left = 0;
    winnow_model *model = open_fetching_model();
    check(request(model, 0), &error);
    assert_int_equal(far_fetched, 0);
    winnow_model_close(model);
}

static int decode_ops_left;

static void fail_in_decoding(const wn_step *step, const wn_scene *call) {
    (void)call;
    if (step->kind == WN_STEP_DECODE && far_fetched) lost = --decode_ops_left == 0;
}

/* At every point of a step, before and after the host has heard what was fetched. */
static void a_device_that_fails_while_it_fetches_ends_one_request(void **state) {
    (void)state;
    winnow_model *model = open_fetching_model();
    for (int ops = 1; ops < 100; ops += 7, far_seed++) {
        far_fetched = 0, decode_ops_left = ops, planted = fail_in_decoding;
        assert_false(request(model, 0));
        assert_int_equal(error.status, WINNOW_ERROR_DEVICE);
        far_fetched = 0, lost = false, planted = NULL;
        check(request(model, ops % 2), &error);
        assert_true(far_fetched > 0);
    }
    winnow_model_close(model);
}

static void every_failed_allocation_on_the_device_is_an_error(void **state) {
    (void)state;
    for (placement where = GPU_CACHE; where <= GPU_RESIDENT; where++) {
        winnow_options options = options_for(where);
        winnow_model *model = NULL;
        int allowed = 0;
        for (options.defer_loading = true; !model; allowed++) {
            far_allocations_left = allowed;
            model = winnow_model_open(file.path, &options, NULL, &error);
            assert_true(model || (error.status == WINNOW_ERROR_MEMORY && strstr(error.message, "out of memory")));
            assert_true(model || far_allocated == 0);
        }
        assert_true(allowed > 4);
        assert_false(request(model, 0)); /* loading takes one more */
        assert_int_equal(error.status, WINNOW_ERROR_MEMORY);
        far_allocations_left = INT32_MAX;
        check(request(model, 0), &error);
        winnow_model_close(model);
    }
}

static void assert_out_of_memory(void) {
    if (error.status != WINNOW_ERROR_MEMORY || !error.message[0])
        fail_msg("allocation %ld: status %d: %s", (long)failing_allocation, error.status, error.message);
}

/* Of the allocations that open and load a model, every `stride`th fails in its turn. */
static void fail_allocations(placement where, int stride) {
    winnow_options options = options_for(where);
    options.defer_loading = true;
    for (long turn = 1;; turn += stride) {
        wn_gguf *gguf = wn_gguf_open(file.path, &error);
        error = (winnow_error){0};
        allocations = 0;
        failing_allocation = turn;
        winnow_model *model = wn_model_new(gguf, &options, 0, NULL, &error);
        bool loaded = model && wn_model_load(model, NULL, &error), reached = allocations >= turn;
        if (!loaded) assert_out_of_memory();
        failing_allocation = 0;
        if (model && (loaded || turn % 8 == 0)) check(request(model, 0), &error);
        winnow_model_close(model);
        if (!reached) return;
    }
}

static void every_failed_allocation_in_ram_is_an_error(void **state) {
    (void)state;
    fail_allocations(GPU_CACHE, 1);
    fail_allocations(MAPPED, 3);
}

/* ---- What went wrong in other engines ---- */

/* But for the list of a first decode step's recordings, which can be done without. */
static void nothing_is_allocated_while_tokens_flow(void **state) {
    (void)state;
    for (placement where = 0; where < PLACEMENTS; where++) {
        winnow_model *model = open_model(where, false);
        int on_device = far_allocations_left;
        allocations = 0;
        failing_allocation = 1;
        check(request(model, 0), &error);
        assert_in_range(allocations, 0, 2);
        failing_allocation = allocations = 0;
        check(request(model, 1), &error);
        settle(model);
        assert_int_equal(allocations, 0);
        assert_int_equal(far_allocations_left, on_device);
        winnow_model_close(model);
    }
}

static size_t cached_expert_blocks(const winnow_model *model) {
    const wn_network *network = model->engine->network;
    size_t blocks = 0;
    for (int i = 0; i < network->layers * WN_EXPERT_MATRICES; i++)
        blocks += cached_blocks(network->expert_matrices[i / WN_EXPERT_MATRICES][i % WN_EXPERT_MATRICES].slice.tensor);
    return blocks;
}

/* Under a cgroup's limit, on a machine with much more; the room goes between the plan and the load. */
static void scarce_ram_is_not_pinned_and_the_file_cache_goes_first(void **state) {
    (void)state;
    machine.available = 65536ull * MIB;
    machine.cgroup_limit = 1024ull * MIB;
    machine.cgroup_used = 24ull * MIB;
    winnow_options options = options_for(GPU_CACHE);
    options.defer_loading = true;
    winnow_model *model = open_with(options);
    assert_in_range(model->engine->plan.ram_budget, 500ull * MIB, 999ull * MIB);
    size_t cached = cached_expert_blocks(model);
    machine.cgroup_used = machine.cgroup_limit - 1000;
    check(wn_model_load(model, NULL, &error), &error);
    settle(model);
    assert_int_equal(far_pins_left, INT32_MAX);
    assert_non_null(strstr(wn_string_text(&warnings), "less RAM is free than before"));
    assert_in_range(wn_tier_occupied(&model->engine->cache->store.ram), 1,
                    WN_SLOT_SIZES * model->engine->network->experts);
    assert_non_null(strstr(wn_string_text(&warnings), "too little RAM is free"));
    check(request(model, 0), &error);
    size_t still_cached = cached_expert_blocks(model);
    bool droppable = make_cold(wn_gguf_tensor_at(model->gguf, 0)->file);
    winnow_model_close(model);
    skip_unless(droppable, NO_CACHE_CONTROL);
    assert_true(still_cached < cached / 2);
}

/* It takes its RAM as it comes into use, which may be hours after the plan. */
static void the_prefix_cache_takes_no_ram_that_has_gone(void **state) {
    (void)state;
    winnow_options options = options_for(GPU_CACHE);
    options.no_prefix_cache = false;
    winnow_model *model = open_with(options);
    settle(model);
    int pins_left = far_pins_left;
    machine.available = 64ull * MIB;
    check(request(model, 0), &error);
    assert_int_equal(far_pins_left, pins_left);
    assert_non_null(strstr(wn_string_text(&warnings), "the prefix cache gets no more RAM"));
    winnow_model_close(model);
}

static void ram_is_pinned_in_steps(void **state) {
    (void)state;
    wn_ram_shape shape = {{2, 3}, {(size_t)65 * MIB, (size_t)50 * MIB}};
    wn_backend *backend = far_open(&(wn_backend_options){0}, &error);
    wn_pinned *pinned = wn_pinned_new(backend, shape, &error);
    far_pins_left = 1;
    wn_pinned_start(pinned, shape);
    while (!wn_pinned_settled(pinned)) usleep(200);
    wn_pinned_warn(pinned);
    assert_non_null(strstr(wn_string_text(&warnings), "215.0 MiB of the experts in RAM could not be pinned"));
    wn_pinned_free(pinned);
    wn_backend_close(backend);
}

static wn_address last_pin;

static bool pin_elsewhere(wn_backend *backend, wn_buffer *buffer, winnow_error *why) {
    (void)backend, (void)why;
    buffer->address = last_pin += 1000ull * MIB;
    return true;
}

/* Not every system gives a GPU the host's own addresses. */
static void each_pinned_step_has_its_own_address(void **state) {
    (void)state;
    static const uint64_t mebibytes[] = {1000, 1060, 2000, 3000, 3050, 4000};
    wn_ram_shape shape = {{3, 3}, {(size_t)60 * MIB, (size_t)50 * MIB}};
    wn_backend *backend = far_open(&(wn_backend_options){0}, &error);
    backend->link.pin = pin_elsewhere, last_pin = 0;
    wn_pinned *pinned = wn_pinned_new(backend, shape, &error);
    wn_pinned_start(pinned, shape);
    while (!wn_pinned_settled(pinned)) usleep(200);
    for (int slot = 0; slot < (int)WN_COUNT(mebibytes); slot++)
        assert_int_equal(wn_pinned_address(pinned, slot), mebibytes[slot] * MIB);
    wn_pinned_free(pinned);
    wn_backend_close(backend);
}

/* With the mapping made unreadable, any use of it would be a crash. */
static void streaming_neither_uses_the_mapping_nor_fills_the_page_cache(void **state) {
    (void)state;
    winnow_model *model = open_model(CPU_CACHE, true);
    const wn_disk_file *opened = wn_gguf_tensor_at(model->gguf, 0)->file;
    bool cold = make_cold(opened);
    assert_int_equal(mprotect((void *)opened->mapping.data, opened->mapping.bytes, PROT_NONE), 0);
    check(request(model, 0), &error);
    const wn_tensor *table = model->engine->network->lookup.table;
    if (cold) assert_int_equal(cached_expert_blocks(model) + (table ? cached_blocks(table) : 0), 0);
    winnow_model_close(model);
}

static long rows_to_await;

/* Holds the device's first op back until the disk has been asked for so many rows. */
static void await_rows(const wn_step *step, const wn_scene *call) {
    (void)step, (void)call;
    for (int waited = 0; disk.batched_reads < rows_to_await && waited < 30000; waited++) usleep(1000);
    assert_true(disk.batched_reads >= rows_to_await);
}

static size_t count_distinct_rows(const wn_network *network, int tokens) {
    winnow_token prompt[PROMPT];
    bool *seen = calloc(network->lookup.table->rows, sizeof *seen);
    size_t distinct = 0, rows[WN_MAX_LOOKUPS];
    for (int position = 0; position < tokens; position++) {
        prompt[position] = token_at(0, position);
        network->lookup.choose(network, prompt, position, rows);
        for (int i = 0; i < network->lookup.count; seen[rows[i++]] = true) distinct += !seen[rows[i]];
    }
    free(seen);
    return distinct;
}

static void ngram_rows_are_read_together_and_a_chunk_ahead(void **state) {
    (void)state;
    winnow_model *model = open_model(GPU_RESIDENT, false);
    const wn_network *network = model->engine->network;
    const wn_tensor *table = network->lookup.table;
    bool possible = table && make_cold(table->file) && has_asynchronous_reads(table);
    if (possible) {
        rows_to_await = (long)count_distinct_rows(network, 2 * CHUNK);
        assert_true(rows_to_await > (long)count_distinct_rows(network, CHUNK));
        disk.reads = 0;
        planted = await_rows;
        check(request(model, 0), &error);
        planted = NULL;
        assert_true(disk.reads == 0 && disk.batched_reads > 16 * disk.batches);
    }
    winnow_model_close(model);
    skip_unless(possible,
                table ? "the system cannot read this file asynchronously, past its cache" : "no n-gram table");
}

#define MENDED(test) cmocka_unit_test_setup(test, mend_everything)

/* An argument picks tests by a pattern. */
int main(int argc, char **argv) {
    static const char *const specs[] = {"qwen3.8-tiny:q4_k_xl", "deepseek-v4-tiny:q2"};
    const struct CMUnitTest tests[] = {
        MENDED(a_read_error_ends_one_request),
        MENDED(one_bad_matrix_leaves_no_part_of_its_expert),
        MENDED(a_read_that_is_still_failing_spares_the_next_request),
        MENDED(a_read_error_spoils_no_recording),
        MENDED(a_read_error_in_the_background_fails_nobody),
        MENDED(a_fault_while_loading_ends_one_request),
        MENDED(a_file_that_shrinks_ends_requests_until_it_is_back),
        MENDED(a_file_that_shrinks_under_a_kernel_ends_one_request),
        MENDED(a_refused_pin_falls_back_and_says_so),
        MENDED(a_device_fetches_nothing_from_ram_that_is_not_pinned),
        MENDED(a_device_that_fails_while_it_fetches_ends_one_request),
        MENDED(every_failed_allocation_on_the_device_is_an_error),
        MENDED(every_failed_allocation_in_ram_is_an_error),
        MENDED(nothing_is_allocated_while_tokens_flow),
        MENDED(scarce_ram_is_not_pinned_and_the_file_cache_goes_first),
        MENDED(the_prefix_cache_takes_no_ram_that_has_gone),
        MENDED(ram_is_pinned_in_steps),
        MENDED(each_pinned_step_has_its_own_address),
        MENDED(streaming_neither_uses_the_mapping_nor_fills_the_page_cache),
        MENDED(ngram_rows_are_read_together_and_a_chunk_ahead),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    far_ops = &wn_cpu_kind, far_memory = 4ull << 30;
    is_callers_thread = true;
    winnow_set_log(keep_warning, NULL);
    int failed = 0;
    for (size_t i = 0; i < WN_COUNT(specs); i++) {
        spec = specs[i];
        failed += cmocka_run_group_tests(tests, write_file, remove_file);
    }
    return failed;
}
