/* Pooling a block of tokens into a latent row: a thread for each pair of channels, which then round and store it.
 * A decode step makes its other latent rows in the same kernel. */
#include "backend/cuda/latent/compress.cuh"

enum { THREADS = WN_MAX_LATENT_DIM / 2, BATCH = 8 }; /* slots whose loads are in flight together */

static_assert((int)THREADS == WN_NORM_THREADS, "a block does either job");

/* Where some slots of a thread's channels are, and their biases. */
struct batch {
    const float2 *values[BATCH], *gates[BATCH];
    float2 biases[BATCH];
};

/* Free of branches, so that loads overlap. A ring holds a power of two of tokens. */
WN_DEVICE batch find_batch(const wn_compression &job, const wn_row &at, int row, int channel, int first, int slots) {
    int dim = job.latents.format.dim, block = job.latents.block, width = job.overlap ? 2 * dim : dim;
    const float *own_values = (const float *)job.tokens.parts[0] + (size_t)row * width;
    const float *own_gates = (const float *)job.tokens.parts[1] + (size_t)row * width;
    const float *kept = (const float *)wn_pointer(at.state + job.tokens.ring.offset);
    batch found;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        int back = min(first + i, slots - 1), column = job.overlap && back < block ? dim + channel : channel;
        bool own = back <= at.behind;
        int place = (own ? -back : 2 * ((at.position - back) & (job.tokens.ring.capacity - 1))) * width + column;
        found.values[i] = (const float2 *)((own ? own_values : kept) + place);
        found.gates[i] = (const float2 *)((own ? own_gates : kept + width) + place);
        found.biases[i] = *(const float2 *)(job.bias + ((at.position - back) & (block - 1)) * width + column);
    }
    return found;
}

struct softmax {
    float most = -INFINITY, total = 0, sum = 0;
};

/* Takes in the first `count` slots of a batch, for one channel. */
WN_DEVICE void absorb(softmax &run, const float values[BATCH], const float gates[BATCH], int count) {
    float most = run.most, total = 0, sum = 0;
#pragma unroll
    for (int i = 0; i < BATCH; i++) most = fmaxf(most, gates[i]);
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        float share = i < count ? wn_exp2((gates[i] - most) * WN_LOG2_E) : 0;
        total += share, sum = fmaf(share, values[i], sum);
    }
    float fade = wn_exp2((run.most - most) * WN_LOG2_E);
    run = {most, fmaf(run.total, fade, total), fmaf(run.sum, fade, sum)};
}

/* Out of line, so that a decode step's usual code is all fetched as it starts. */
static __device__ __noinline__ void store_any(wn_latent_format format, const float2 *pooled, uint8_t *stored) {
    wn_store_latent(format, wn_read_latent((const float *)pooled, format.dim), stored);
}

/* Each thread has a pair. A lone warp is slow, so the usual two formats get the shortest ways. */
WN_DEVICE void store_pooled(wn_latent_format format, float2 pair, uint8_t *stored) {
    enum { KEY_SLOTS = 2 };
    __shared__ float2 pooled[THREADS];
    bool packed = format.storage == WN_LATENT_PACKED;
    int slots = format.dim / WN_SLOT_VALUES;
    if (packed && format.rounding == WN_ROUND_FP8) {
        uint32_t scale = wn_warp() < slots ? wn_pack_fp8_slot(format, wn_warp(), pair, stored) : 0;
        unsigned at = wn_latent_scales(&format) + wn_warp() + wn_lane() * slots;
        if (wn_warp() < slots && at < wn_latent_bytes(&format)) stored[at] = wn_lane() ? 0 : (uint8_t)scale;
        return;
    }
    pooled[threadIdx.x] = pair;
    __syncthreads();
    if (wn_warp() > 0) return;
    if (packed && format.dim == KEY_SLOTS * WN_SLOT_VALUES)
        wn_pack_fp4(format, wn_read_latent<KEY_SLOTS>((const float *)pooled, format.dim), stored);
    else
        store_any(format, pooled, stored);
}

/* For a whole block of threads, which it makes wait for the kernel's inputs. Those past the channels change no bit. */
WN_DEVICE void compress_block(const wn_compression &job, const wn_row &at, int row) {
    const wn_latent_format &format = job.latents.format;
    int channel = min(2 * threadIdx.x, format.dim - 2), turning = channel - (format.dim - format.rotated);
    int slots = min(job.tokens.ring.capacity, at.position + 1);
    uint8_t *stored = wn_latent_row(&job.latents, &at, at.position / job.latents.block);
    float2 gain = *(const float2 *)(job.gain + channel);
    float2 turn =
        turning < 0 ? float2{1, 0} : wn_turn(job.frequencies[turning / 2], at.position + 1 - job.latents.block);

    softmax runs[2];
#pragma unroll 1
    for (int first = 0; first < slots; first += BATCH) {
        batch found = find_batch(job, at, row, channel, first, slots);
#pragma unroll
        for (int i = 0; i < BATCH; i++) wn_prefetch_line(found.values[i]), wn_prefetch_line(found.gates[i]);
        wn_kernel_begin_releasing();
        float values[2][BATCH], gates[2][BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            float2 value = *found.values[i], gate = *found.gates[i];
            values[0][i] = value.x, gates[0][i] = gate.x + found.biases[i].x;
            values[1][i] = value.y, gates[1][i] = gate.y + found.biases[i].y;
        }
        for (int c = 0; c < 2; c++) absorb(runs[c], values[c], gates[c], slots - first);
    }
    float2 pair = {runs[0].sum / runs[0].total, runs[1].sum / runs[1].total};
    float squares = wn_block_sum(channel == 2 * threadIdx.x ? fmaf(pair.x, pair.x, pair.y * pair.y) : 0);
    float factor = wn_norm_factor(squares, format.dim, job.epsilon);
    pair = {pair.x * factor * gain.x, pair.y * factor * gain.y};
    store_pooled(format, turning < 0 ? pair : wn_turned(pair, turn), stored);
}

/* In a prompt, a block of threads for each row that ends a block of tokens. */
static __global__ void __launch_bounds__(THREADS, 3) compress_rows(wn_compression job, int first_row) {
    int row = first_row + blockIdx.x * job.latents.block;
    compress_block(job, job.tokens.rows.table[row], row);
}

/* With one warp, for the shape that tensor cores take. */
WN_DEVICE void make_window_row(const wn_latent_attention &attention, int row) {
    wn_latent_format format = attention.latents.format;
    format.dim = WN_LATENT_DIM, format.rotated = WN_LATENT_ROTATED;
    wn_latent<> gain = wn_read_latent(attention.kv_gain, format.dim);
    wn_latent<> turns = wn_latent_turns(format, attention.frequencies, attention.window.rows.table[row].position);
    wn_kernel_begin_releasing();
    wn_store_window_row(attention, format, row, gain, turns, wn_own_latent(attention, row));
}

/* Rows that have a copy are whole pieces, so warps stay together. */
WN_DEVICE void normalize_query(const wn_new_latents &job, int row) {
    wn_normalize_row(job.norm, row, [&](int column, float4 four) {
        if (job.normed.codes)
            wn_store_narrowed(job.normed, row, column - 4 * wn_lane() + wn_lane() % 16 * 8,
                              wn_gather_eight<4>(&four.x));
    });
}

/* Along the grid's second axis, after the compressions. */
enum { WINDOW = 2, NORM, JOBS };

/* A block for each row and job. */
static __global__ void __launch_bounds__(THREADS, 3) make_latents(const __grid_constant__ wn_new_latents job) {
    int row = blockIdx.x;
    if (blockIdx.y == NORM) {
        wn_release_next();
        if (job.norm.x) return normalize_query(job, row);
        wn_await_inputs();
    } else if (blockIdx.y == WINDOW) {
        if (job.attention.kv && wn_warp() == 0) make_window_row(job.attention, row);
    } else if (job.compressions[blockIdx.y].gain) {
        const wn_compression &own = job.compressions[blockIdx.y];
        wn_row at = own.tokens.rows.table[row];
        if (!((at.position + 1) & (own.latents.block - 1))) compress_block(own, at, row);
    }
}

void wn_make_latents(const wn_step *step, const wn_new_latents *job) {
    if (wn_step_proceed(step))
        WN_LAUNCH(wn_cuda_of(step->backend), wn_grid(dim3(step->rows, JOBS), THREADS), make_latents, *job);
}

void wn_cuda_compress(const wn_step *step, const wn_compress_op *op) {
    if (!wn_step_proceed(step)) return;
    wn_new_latents alone = {{wn_compression_of(step, op)}};
    int block = op->latents.block, first_row = block - 1 - step->first_position % block;
    if (step->kind == WN_STEP_DECODE)
        wn_make_latents(step, &alone);
    else
        WN_LAUNCH(wn_cuda_of(step->backend),
                  wn_grid(WN_CEIL_DIV(step->rows - first_row, block), op->latents.format.dim / 2), compress_rows,
                  alone.compressions[0], first_row);
    wn_cuda_save_ring(step, &alone.compressions[0].tokens);
}
