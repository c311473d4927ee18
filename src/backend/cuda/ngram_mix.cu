/* Mixing n-gram embeddings into the residual: a gate for each stream, then a dilated convolution. */
#include "backend/cuda/history.cuh"

enum { THREADS = 256, CONVOLVED_ROWS = 4 };

struct ngram_mix {
    wn_rows rows;
    float *residual, *normed; /* [rows][streams][width] */
    const float *key, *value, *key_gain, *query_gain, *conv_gain, *conv;
    int width, taps, dilation;
    float epsilon;
    wn_history history; /* of `normed` */
};

/* A block for each row and stream. Adds the gated value, and leaves its norm for the convolution. */
static __global__ void __launch_bounds__(THREADS) add_gated_value(ngram_mix mix) {
    int width = mix.width, gains = blockIdx.y * width;
    size_t stream = (size_t)blockIdx.x * mix.history.width + gains;
    const float *value = mix.value + (size_t)blockIdx.x * width;
    for (int i = gains + 16 * threadIdx.x; blockIdx.x == 0 && i < gains + width; i += 16 * THREADS)
        wn_prefetch_line(mix.key_gain + i), wn_prefetch_line(mix.query_gain + i), wn_prefetch_line(mix.conv_gain + i);
    wn_kernel_begin();

    float key_squares = 0, query_squares = 0, value_squares = 0, score = 0;
#pragma unroll 4
    for (int i = 4 * threadIdx.x; i < width; i += 4 * THREADS) {
        float4 key = wn_load4(mix.key + stream + i), query = wn_load4(mix.residual + stream + i);
        key_squares = wn_dot4(key, key, key_squares);
        query_squares = wn_dot4(query, query, query_squares);
        value_squares = wn_dot4(wn_load4(value + i), wn_load4(value + i), value_squares);
        score = wn_dot4(wn_times4(key, wn_load4(mix.key_gain + gains + i)),
                        wn_times4(query, wn_load4(mix.query_gain + gains + i)), score);
    }
    score = wn_block_sum(score) * rsqrtf((float)width);
    score *= wn_norm_factor(wn_block_sum(key_squares), width, mix.epsilon);
    score *= wn_norm_factor(wn_block_sum(query_squares), width, mix.epsilon);
    float gate = wn_sigmoid((float)((score > 0) - (score < 0)) * sqrtf(fmaxf(fabsf(score), 1e-6f)));
    float factor = gate * wn_norm_factor(gate * gate * wn_block_sum(value_squares), width, mix.epsilon);

    for (int i = 4 * threadIdx.x; i < width; i += 4 * THREADS) {
        float4 v = wn_load4(value + i), gain = wn_load4(mix.conv_gain + gains + i);
        wn_store4(mix.residual + stream + i, wn_fma4(v, gate, wn_load4(mix.residual + stream + i)));
        wn_store4(mix.normed + stream + i, wn_times4(wn_scale4(v, factor), gain));
    }
}

/* A thread for four channels of a few rows. Neighbouring blocks take neighbouring rows, whose taps overlap. */
static __global__ void __launch_bounds__(THREADS) add_convolution(ngram_mix mix) {
    int first = blockIdx.x * CONVOLVED_ROWS, last = mix.rows.count - 1, taps = mix.taps;
    int channel = 4 * (blockIdx.y * THREADS + threadIdx.x);
    if (channel >= mix.history.width) return;
    wn_row at[CONVOLVED_ROWS];
#pragma unroll
    for (int r = 0; r < CONVOLVED_ROWS; r++) at[r] = mix.rows.table[min(first + r, last)];
    wn_prefetch_line(mix.conv + channel * taps);
    wn_kernel_begin();

    float *residual = mix.residual + channel;
    float4 sums[CONVOLVED_ROWS] = {}, old[CONVOLVED_ROWS];
#pragma unroll
    for (int r = 0; r < CONVOLVED_ROWS; r++)
        old[r] = wn_load4(residual + (size_t)min(first + r, last) * mix.history.width);
#pragma unroll 2
    for (int tap = 0; tap < taps; tap++) {
        const float *weight = mix.conv + channel * taps + tap;
        float4 w = {weight[0], weight[taps], weight[2 * taps], weight[3 * taps]};
#pragma unroll
        for (int r = 0; r < CONVOLVED_ROWS; r++) {
            int back = (taps - 1 - tap) * mix.dilation;
            float4 x = wn_load4(wn_history_row(mix.history, at[r], min(first + r, last), back) + channel);
            sums[r] = wn_fma4(x, w, sums[r]);
        }
    }
#pragma unroll
    for (int r = 0; r < CONVOLVED_ROWS; r++) {
        if (first + r <= last)
            wn_store4(residual + (size_t)(first + r) * mix.history.width,
                      wn_fma4(sums[r], wn_sigmoid4(sums[r]), old[r]));
    }
}

static __global__ void __launch_bounds__(WN_WARP) save_history(wn_history history, wn_rows rows, int runs) {
    wn_save_history(history, rows, runs, blockIdx.x);
}

void wn_cuda_ngram_mix(const wn_step *caller, const wn_ngram_mix_op *op) {
    int flat = op->streams * op->width;
    wn_step step = *caller;
    float *normed = (float *)wn_scratch_take(&step, (size_t)step.rows * flat * sizeof(float));
    if (!wn_step_proceed(&step)) return;

    wn_cuda *cuda = wn_cuda_of(step.backend);
    ngram_mix mix = {.rows = wn_rows_of(&step),
                     .residual = wn_as<float>(op->residual),
                     .normed = normed,
                     .key = wn_as<float>(op->key),
                     .value = wn_as<float>(op->value),
                     .key_gain = wn_as<float>(op->key_gain),
                     .query_gain = wn_as<float>(op->query_gain),
                     .conv_gain = wn_as<float>(op->conv_gain),
                     .conv = wn_as<float>(op->conv),
                     .width = op->width,
                     .taps = op->taps,
                     .dilation = op->dilation,
                     .epsilon = op->epsilon,
                     .history = {normed, flat, (op->taps - 1) * op->dilation, op->history}};
    int runs = wn_possible_runs(&step);
    WN_LAUNCH(cuda, wn_grid(dim3(step.rows, op->streams), THREADS), add_gated_value, mix);
    WN_LAUNCH(cuda, wn_grid(dim3(WN_CEIL_DIV(step.rows, CONVOLVED_ROWS), WN_CEIL_DIV(flat, 4 * THREADS)), THREADS),
              add_convolution, mix);
    WN_LAUNCH(cuda, wn_grid(runs * wn_history_strips(mix.history), WN_WARP), save_history, mix.history, mix.rows, runs);
}
