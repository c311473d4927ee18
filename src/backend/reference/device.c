/* RAM as a device. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/reference/reference.h"
#include "base/system.h"

static void close_backend(wn_backend *backend) {
    free(backend);
}

static uint64_t free_bytes(wn_backend *backend) {
    (void)backend;
    return wn_ram_available();
}

static bool allocate(wn_backend *backend, wn_buffer *buffer, winnow_error *error) {
    (void)backend;
    if (buffer->kind != WN_MEMORY_MAPPED) buffer->host = wn_pages_map(buffer->bytes, error);
    buffer->address = (uintptr_t)buffer->host;
    return buffer->host != NULL;
}

static void release(wn_backend *backend, wn_buffer *buffer) {
    (void)backend;
    if (buffer->address && buffer->kind != WN_MEMORY_MAPPED) wn_pages_unmap(buffer->host, buffer->bytes);
    buffer->address = 0;
    buffer->host = NULL;
}

static void copy(wn_backend *backend, wn_ref to, wn_ref from, size_t bytes) {
    (void)backend;
    memcpy(wn_ref_pointer(to), wn_ref_pointer(from), bytes);
}

static void zero(wn_backend *backend, wn_ref to, size_t bytes) {
    (void)backend;
    memset(wn_ref_pointer(to), 0, bytes);
}

static void wait_for_nothing(wn_backend *backend) {
    (void)backend;
}

static bool measure(wn_backend *backend, wn_ceilings *ceilings, winnow_error *error) {
    (void)backend, (void)ceilings;
    return WN_FAIL(error, WINNOW_ERROR_UNSUPPORTED, "the reference ops have no ceilings to measure");
}

void wn_reference_init(wn_backend *backend) {
    *backend = (wn_backend){
        .ops = {.embed = wn_reference_embed,
                .norm = wn_reference_norm,
                .project = wn_reference_project,
                .feed_forward = wn_reference_feed_forward,
                .hyper_write = wn_reference_hyper_write,
                .hyper_read = wn_reference_hyper_read,
                .manifold_write = wn_reference_manifold_write,
                .manifold_read = wn_reference_manifold_read,
                .ngram_mix = wn_reference_ngram_mix,
                .delta_net = wn_reference_delta_net,
                .append_kv = wn_reference_append_kv,
                .append_index = wn_reference_append_index,
                .select_blocks = wn_reference_select_blocks,
                .attend = wn_reference_attend,
                .compress = wn_reference_compress,
                .select_latents = wn_reference_select_latents,
                .top_k = wn_reference_top_k,
                .attend_latents = wn_reference_attend_latents,
                .route = wn_reference_route,
                .experts = wn_reference_experts,
                .sum_experts = wn_reference_sum_experts},
        .device = {.close = close_backend,
                   .free_bytes = free_bytes,
                   .allocate = allocate,
                   .release = release,
                   .copy = copy,
                   .zero = zero,
                   .wait = wait_for_nothing,
                   .measure = measure},
        .description = "CPU (reference ops)",
        .precise = true,
        .shares_ram = true,
        .preferred_chunk = 512,
    };
}

static wn_backend *open_reference(const wn_backend_options *options, winnow_error *error) {
    (void)options;
    wn_backend *backend = wn_calloc(1, sizeof *backend, error);
    if (backend) wn_reference_init(backend);
    return backend;
}

const wn_backend_kind wn_reference_kind = {"reference", (const wn_switch[]){{0}}, open_reference};
