/* Pooling a block of tokens into a latent row: a thread for each channel, then one warp to round and store it. */
#include "backend/cuda/latent/latent.cuh"
#include "backend/cuda/latent/ring.cuh"
#include "backend/cuda/latent/rows.cuh"

enum { BATCH = 8 }; /* slots whose loads are in flight together */

struct compression {
    wn_ring_rows tokens; /* values, then gates */
    const float *bias, *gain, *frequencies;
    float epsilon;
    bool overlap;
    wn_latent_layout latents;
    int first_row, stride, count; /* the rows that may end a block; the grid's further blocks save the ring */
};

/* Free of branches, so that loads overlap. A ring holds a power of two of tokens. */
WN_DEVICE float pool_channel(const compression &job, const wn_row &at, int row, int channel) {
    int dim = job.latents.format.dim, block = job.latents.block, width = job.overlap ? 2 * dim : dim;
    int capacity = job.tokens.ring.capacity, slots = min(capacity, at.position + 1);
    const float *own_values = (const float *)job.tokens.parts[0] + (size_t)row * width;
    const float *own_gates = (const float *)job.tokens.parts[1] + (size_t)row * width;
    const float *kept = (const float *)wn_pointer(at.state + job.tokens.ring.offset);
    float most = -INFINITY, total = 0, sum = 0;
    for (int first = 0; first < slots; first += BATCH) {
        float values[BATCH], gates[BATCH], before = most;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int back = min(first + i, slots - 1), column = job.overlap && back < block ? dim + channel : channel;
            bool own = back <= at.behind;
            int place = (own ? -back : 2 * ((at.position - back) & (capacity - 1))) * width + column;
            values[i] = (own ? own_values : kept)[place];
            gates[i] = (own ? own_gates : kept + width)[place] +
                       job.bias[((at.position - back) & (block - 1)) * width + column];
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) most = fmaxf(most, gates[i]);
        float fade = expf(before - most), batch_total = 0, batch_sum = 0;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            float share = first + i < slots ? expf(gates[i] - most) : 0;
            batch_total += share;
            batch_sum = fmaf(share, values[i], batch_sum);
        }
        total = fmaf(total, fade, batch_total);
        sum = fmaf(sum, fade, batch_sum);
    }
    return sum / total;
}

static __global__ void __launch_bounds__(WN_MAX_LATENT_DIM, 2) compress_rows(compression job) {
    __shared__ float2 pairs[WN_MAX_LATENT_DIM / 2];
    const wn_latent_format &format = job.latents.format;
    if ((int)blockIdx.x >= job.count)
        return wn_save_ring(job.tokens, wn_grid_warp() - job.count * (format.dim / WN_WARP));
    int row = job.first_row + blockIdx.x * job.stride, block = job.latents.block;
    wn_row at = job.tokens.rows.table[row];
    if ((at.position + 1) & (block - 1)) return wn_kernel_begin();
    uint8_t *stored = wn_latent_row(&job.latents, &at, at.position / block);
    int channel = threadIdx.x, turning = channel - (format.dim - format.rotated);
    float gain = job.gain[channel];
    float2 turn = wn_turn(job.frequencies[max(turning, 0) / 2], at.position + 1 - block);
    wn_kernel_begin();

    float value = pool_channel(job, at, row, channel);
    value = value * wn_norm_factor(wn_block_sum(value * value), format.dim, job.epsilon) * gain;
    float2 pair = {value, __shfl_down_sync(WN_ALL_LANES, value, 1)};
    if (channel % 2 == 0) pairs[channel / 2] = turning >= 0 ? wn_turned(pair, turn) : pair;
    __syncthreads();
    if (wn_warp() == 0) wn_store_latent(format, wn_read_latent((const float *)pairs, format.dim), stored);
}

void wn_cuda_compress(const wn_step *step, const wn_compress_op *op) {
    if (!wn_step_proceed(step)) return;
    wn_cuda *cuda = wn_cuda_of(step->backend);
    int dim = op->latents.format.dim, block = op->latents.block;
    size_t part_bytes = (op->overlap ? 2 : 1) * dim * sizeof(float);
    compression job = {wn_ring_rows_of(step, op->ring, part_bytes, wn_as<float>(op->values), wn_as<float>(op->gates)),
                       wn_as<float>(op->bias),
                       wn_as<float>(op->gain),
                       wn_as<float>(op->frequencies),
                       op->epsilon,
                       op->overlap,
                       op->latents};
    bool prompt = step->kind == WN_STEP_PROMPT;
    job.stride = prompt ? block : 1;
    job.first_row = prompt ? block - 1 - step->first_position % block : 0;
    job.count = (step->rows - job.first_row + job.stride - 1) / job.stride;

    /* A lone row overwrites only the slot that it does not read, so it can pool and save at once. */
    int saving_blocks = step->rows == 1 ? WN_CEIL_DIV(wn_ring_warps(job.tokens), dim / WN_WARP) : 0;
    WN_LAUNCH(cuda, wn_grid(job.count + saving_blocks, dim), compress_rows, job);
    if (!saving_blocks) wn_cuda_save_ring(cuda, &job.tokens);
}
