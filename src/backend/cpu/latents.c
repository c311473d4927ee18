/* Latent rows, and the compressor that makes them. */
#include "backend/cpu/latents.h"

#include <string.h>

void wn_latent_coder_start(wn_latent_coder *coder, const wn_step *step, const wn_latent_format *format,
                           wn_ref frequencies) {
    coder->format = format;
    wn_rotation_start(&coder->rotation, step, frequencies, format->rotated / 2, true);
}

void wn_turn_latent(wn_latent_coder *coder, int position, float *values) {
    wn_rotate(&coder->rotation, position, values + coder->format->dim - coder->format->rotated);
}

void wn_store_latent(const wn_latent_coder *coder, const float *values, void *stored) {
    const wn_cpu_kernels *kernels = coder->rotation.kernels;
    wn_latent_format packed_format = *coder->format;
    packed_format.storage = WN_LATENT_PACKED;
    if (coder->format->storage == WN_LATENT_PACKED) {
        kernels->pack_latent(&packed_format, values, stored);
        return;
    }
    float rounded[WN_MAX_LATENT_DIM];
    if (packed_format.rounding != WN_ROUND_NONE) {
        uint8_t packed[sizeof rounded];
        kernels->pack_latent(&packed_format, values, packed);
        kernels->unpack_latent(&packed_format, packed, rounded);
        values = rounded;
    }
    wn_store_floats(kernels, wn_latent_type(coder->format), values, packed_format.dim, stored);
}

void wn_load_latent(const wn_cpu_kernels *kernels, const wn_latent_format *format, const void *stored, float *values) {
    if (format->storage == WN_LATENT_PACKED)
        kernels->unpack_latent(format, stored, values);
    else
        kernels->widen(wn_latent_type(format), stored, format->dim, values);
}

enum { MOST_SLOTS = WN_PAGE_TOKENS }; /* two of the longest blocks */

typedef struct compress_job {
    const wn_step *step;
    const wn_compress_op *op;
    size_t width;
    float *tokens; /* [rows][values | gates], as the ring has them */
    wn_ring_input input;
} compress_job;

static void join_token(void *context, int row, int thread) {
    (void)thread;
    const compress_job *job = context;
    float *token = job->tokens + 2 * job->width * row;
    memcpy(token, wn_floats(job->op->values, row, job->width), job->width * sizeof *token);
    memcpy(token + job->width, wn_floats(job->op->gates, row, job->width), job->width * sizeof *token);
}

static void compress_block(void *context, int row, int thread) {
    (void)thread;
    const compress_job *job = context;
    const wn_compress_op *op = job->op;
    const wn_row *at = wn_step_row(job->step, row);
    int dim = op->latents.format.dim, block = op->latents.block, count = WN_MIN(op->ring.capacity, at->position + 1);
    if ((at->position + 1) % block != 0) return;

    wn_gated_slot slots[MOST_SLOTS];
    for (int back = 0; back < count; back++) {
        int half = op->overlap && back < block ? dim : 0;
        const float *token = (const float *)wn_ring_row(job->step, &job->input, row, back) + half;
        slots[back] = (wn_gated_slot){token, token + job->width,
                                      wn_floats(op->bias, (at->position - back) % block, job->width) + half};
    }
    const wn_cpu_kernels *kernels = wn_kernels_of(job->step);
    float latent[WN_MAX_LATENT_DIM];
    kernels->blend_slots(slots, count, dim, latent);
    wn_cpu_normalize(kernels, latent, wn_ref_pointer(op->gain), dim, op->epsilon, latent);
    wn_latent_coder coder;
    wn_latent_coder_start(&coder, job->step, &op->latents.format, op->frequencies);
    wn_turn_latent(&coder, at->position + 1 - block, latent);
    wn_store_latent(&coder, latent, wn_latent_row(&op->latents, at, at->position / block));
}

void wn_cpu_compress(const wn_step *caller, const wn_compress_op *op) {
    wn_step step = *caller;
    size_t width = (size_t)(op->overlap ? 2 : 1) * op->latents.format.dim;
    float *tokens = wn_scratch_take(&step, 2 * width * step.rows * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    compress_job job = {&step, op, width, tokens, {(const uint8_t *)tokens, 2 * width * sizeof(float), op->ring}};
    wn_cpu_for(wn_cpu_of(&step), step.rows, 4 * width, join_token, &job);
    wn_cpu_for(wn_cpu_of(&step), step.rows, 32 * width, compress_block, &job);
    wn_ring_save(&step, &job.input);
}
