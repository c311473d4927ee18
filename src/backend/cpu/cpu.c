#include "backend/cpu/cpu.h"

#include <stdio.h>

#include "backend/cpu/levels.h"

static wn_backend *open_cpu(const wn_backend_options *options, winnow_error *error) {
    wn_cpu *cpu = wn_calloc(1, sizeof *cpu, error);
    if (!cpu) return NULL;
    const wn_cpu_level *level = wn_cpu_best_level(options);
    level->fill(&cpu->kernels);
    cpu->pool = options->pool;

    wn_backend *backend = &cpu->backend;
    wn_reference_init(backend);
    backend->ops.embed = wn_cpu_embed;
    backend->ops.norm = wn_cpu_norm;
    backend->ops.project = wn_cpu_project;
    backend->ops.feed_forward = wn_cpu_feed_forward;
    backend->ops.hyper_write = wn_cpu_hyper_write;
    backend->ops.hyper_read = wn_cpu_hyper_read;
    backend->ops.ngram_mix = wn_cpu_ngram_mix;
    backend->ops.delta_net = wn_cpu_delta_net;
    backend->ops.append_kv = wn_cpu_append_kv;
    backend->ops.append_index = wn_cpu_append_index;
    backend->ops.select_blocks = wn_cpu_select_blocks;
    backend->ops.attend = wn_cpu_attend;
    backend->ops.route = wn_cpu_route;
    backend->ops.experts = wn_cpu_experts;
    backend->ops.sum_experts = wn_cpu_sum_experts;
    backend->ops.manifold_write = wn_cpu_manifold_write;
    backend->ops.manifold_read = wn_cpu_manifold_read;
    backend->ops.compress = wn_cpu_compress;
    backend->ops.select_latents = wn_cpu_select_latents;
    backend->ops.top_k = wn_cpu_top_k;
    backend->ops.attend_latents = wn_cpu_attend_latents;
    backend->device.measure = wn_cpu_measure;
    backend->precise = options->precise;
    int threads = wn_pool_threads(cpu->pool);
    snprintf(backend->description, sizeof backend->description, "CPU (%s, %d thread%s)", level->name, threads,
             threads == 1 ? "" : "s");
    return backend;
}

const wn_backend_kind wn_cpu_kind = {"cpu", wn_cpu_switches, open_cpu};
