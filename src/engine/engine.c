#include "engine/engine.h"

#include <stdlib.h>

#include "base/system.h"
#include "engine/arena.h"
#include "engine/experts/experts.h"
#include "engine/head.h"
#include "engine/lookup.h"
#include "engine/stages/stages.h"
#include "model/binder.h"

enum { MAX_SEQUENCES = 1024 };

static bool check_options(const winnow_options *options, winnow_error *error) {
    const struct {
        const char *name;
        int value, most;
    } ranges[] = {
        {"context", options->context, WN_MAX_CONTEXT},
        {"sequences", options->sequences, MAX_SEQUENCES},
        {"threads", options->threads, WN_MAX_THREADS},
        {"chunk", options->chunk, WN_MAX_CHUNK},
        {"drafts", WN_MAX(options->drafts, 0), WN_MOST_DRAFTS},
        {"kv", (int)options->kv, WINNOW_KV_INT8},
        {"expert_slots", options->expert_slots, WN_MAX_LAYERS * WN_MAX_EXPERTS * 2},
        {"cpu_experts", (int)options->cpu_experts, WINNOW_CPU_EXPERTS_OFF},
    };
    for (size_t i = 0; i < WN_COUNT(ranges); i++) {
        if (ranges[i].value < 0 || ranges[i].value > ranges[i].most)
            return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "the option `%s` is %d, but must be from 0 to %d",
                           ranges[i].name, ranges[i].value, ranges[i].most);
    }
    if (options->precise && options->kv == WINNOW_KV_INT8)
        return WN_FAIL(error, WINNOW_ERROR_ARGUMENT,
                       "--precise keeps keys and values in float32, so it does not go with --kv int8");
    return true;
}

static void warn_of_idle_options(const wn_engine *engine, const winnow_options *options) {
    if (options->context > (int64_t)WN_MAX(options->sequences, 1) * engine->network->context)
        wn_log(WINNOW_LOG_WARNING, "the model was trained for %d tokens of context, so a sequence gets no more",
               engine->network->context);
    uint64_t free_ram = wn_ram_available();
    if (options->ram > free_ram)
        wn_log(WINNOW_LOG_WARNING, "--ram is %s, but only %s is free", wn_size(options->ram).text,
               wn_size(free_ram).text);
    if (options->vram && engine->backend->shares_ram)
        wn_log(WINNOW_LOG_WARNING, "--vram does nothing on this device, whose memory is the RAM; use --ram");
}

static bool set_up(wn_engine *engine, const wn_gguf *gguf, const winnow_options *options, int spare_states,
                   winnow_error *error) {
    wn_cache_type cache = options->precise                ? WN_CACHE_F32
                          : options->kv == WINNOW_KV_INT8 ? WN_CACHE_INT8
                                                          : WN_CACHE_F16;
    engine->network = wn_network_bind(gguf, cache, options->disable, error);
    engine->pool = engine->network ? wn_pool_new(options->threads, error) : NULL;
    if (!engine->pool) return false;
    engine->backend = wn_backend_open(
        options->device, &(wn_backend_options){engine->pool, options->precise, options->disable, wn_stages_place()},
        error);
    if (!engine->backend || !wn_stages_divide(engine, gguf, options, cache, error)) return false;
    engine->synthetic_routing = options->synthetic_routing && engine->network->experts;
    warn_of_idle_options(engine, options);
    if (wn_plan_make_with_head(engine, gguf, cache, options, spare_states, error))
        return wn_stages_agree(engine, options, spare_states, error);
    return WN_FAIL_IN(error, "%s", wn_gguf_name(gguf));
}

wn_engine *wn_engine_new(const wn_gguf *gguf, const winnow_options *options, int spare_states, winnow_error *error) {
    wn_engine *engine = check_options(options, error) ? wn_calloc(1, sizeof *engine, error) : NULL;
    if (engine && set_up(engine, gguf, options, spare_states, error)) return engine;
    wn_engine_free(engine);
    return NULL;
}

/* Every buffer of the engine, by number; NULL past the last. */
static wn_buffer *buffer_at(wn_engine *engine, size_t index) {
    wn_buffer *own[] = {&engine->dense,  &engine->experts,     &engine->expert_table,       &engine->embedding,
                        &engine->arena,  &engine->page_tables, &engine->staged_page_tables, &engine->inputs,
                        &engine->logits, &engine->peaks};
    if (index < WN_MAX_ANNEXES) return &engine->annexes[index];
    index -= WN_MAX_ANNEXES;
    if (index < WN_COUNT(own)) return own[index];
    index -= WN_COUNT(own);
    return engine->mapped && index < engine->mapped_count ? &engine->mapped[index] : NULL;
}

bool wn_engine_allocate(wn_engine *engine, const wn_gguf *gguf, const winnow_options *options, winnow_error *error) {
    const winnow_error *shortfall = &engine->plan.shortfall;
    if (shortfall->status != WINNOW_OK) return WN_FAIL(error, shortfall->status, "%s", shortfall->message);
    wn_buffer *buffer;
    for (size_t i = 0; (buffer = buffer_at(engine, i)); i++) {
        if (buffer->bytes && !engine->backend->device.allocate(engine->backend, buffer, error)) return false;
    }
    return wn_arena_open(engine, error) && wn_experts_open(engine, gguf, options, error) &&
           wn_sequences_create(engine, error) && wn_stages_allocate(engine, error);
}

static void release_device(wn_engine *engine) {
    wn_backend *backend = engine->backend;
    wn_backend_wait(backend, NULL);
    wn_stages_close(engine);
    wn_experts_close(engine);
    wn_launch_discard_recordings(engine);
    wn_head_discard_recordings(engine);
    wn_buffer *buffer;
    for (size_t i = 0; (buffer = buffer_at(engine, i)); i++) backend->device.release(backend, buffer);
    wn_backend_close(backend);
}

void wn_engine_free(wn_engine *engine) {
    if (!engine) return;
    if (engine->backend) release_device(engine);
    wn_lookup_close(engine);
    wn_sequences_destroy(engine);
    wn_arena_close(engine);
    wn_routing_free(engine->routing);
    free(engine->mapped);
    wn_pool_free(engine->pool);
    wn_network_free(engine->network);
    free(engine);
}
