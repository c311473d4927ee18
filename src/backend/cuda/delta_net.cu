/* The gated delta net: the rule one row after another, and the norm and gate that follow either form of it. */
#include "backend/cuda/delta_net.cuh"

/* ---- Row by row ----
 *
 * A matrix's columns are independent, so a block keeps 32 of them in registers for a whole run. Each of its first 256
 * threads holds four columns of every 32nd line and convolves one channel of q or k. Its last warp has a lane for each
 * column, and convolves v. */

enum {
    COLUMNS = 32,
    HOLDERS = 2 * WN_MAX_DELTA_DIM,
    HOLDER_WARPS = HOLDERS / WN_WARP,
    LINES_APART = HOLDERS / (COLUMNS / 4),
    LINES = WN_MAX_DELTA_DIM / LINES_APART,
};

struct exchange {
    float q[WN_MAX_DELTA_DIM], k[WN_MAX_DELTA_DIM];                              /* not yet of unit length */
    float4 recalled[HOLDER_WARPS][COLUMNS / 4], read[HOLDER_WARPS][COLUMNS / 4]; /* parts of S^T k and S^T q */
    float4 dots[HOLDER_WARPS];                                                   /* parts of q . q, k . k and q . k */
    float4 correction[COLUMNS / 4];
    float decay;
};

/* One channel's convolution. The newest tap is the last, and unused ones are zeros. */
struct window {
    float weights[WN_MAX_CONV_TAPS], inputs[WN_MAX_CONV_TAPS];
};

WN_DEVICE int channel_of_thread(const wn_delta &delta, int head) {
    int part = threadIdx.x / WN_MAX_DELTA_DIM, i = threadIdx.x % WN_MAX_DELTA_DIM;
    if (part == 2) return (2 * delta.key_heads + head) * delta.dim + blockIdx.x * COLUMNS + i;
    return (part * delta.key_heads + head % delta.key_heads) * delta.dim + min(i, delta.dim - 1);
}

/* Waits for the kernel's inputs between reading the weights and the first row's window. */
WN_DEVICE window open_window(const wn_delta &delta, const wn_row &at, int row, int channel) {
    window open;
    int depth = delta.qkv.depth;
#pragma unroll
    for (int back = 0; back < WN_MAX_CONV_TAPS; back++) {
        open.weights[WN_MAX_CONV_TAPS - 1 - back] =
            back <= depth ? delta.conv[channel * (depth + 1) + depth - back] : 0;
        if (back > 0 && back <= depth) wn_prefetch_line(wn_history_row(delta.qkv, at, row, back) + channel);
    }
    wn_kernel_begin();
#pragma unroll
    for (int back = 0; back < WN_MAX_CONV_TAPS; back++)
        open.inputs[WN_MAX_CONV_TAPS - 1 - back] =
            back <= depth ? wn_history_row(delta.qkv, at, row, back)[channel] : 0;
    return open;
}

/* Convolves, then moves on by a row. */
WN_DEVICE float slide(window &open, int depth, float next) {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < WN_MAX_CONV_TAPS; tap++) {
        if (WN_MAX_CONV_TAPS - 1 - tap <= depth) sum = fmaf(open.weights[tap], open.inputs[tap], sum);
        open.inputs[tap] = tap + 1 < WN_MAX_CONV_TAPS ? open.inputs[tap + 1] : next;
    }
    return wn_silu(sum);
}

WN_DEVICE int held_line(int i) {
    return threadIdx.x / (COLUMNS / 4) + i * LINES_APART;
}

WN_DEVICE int held_offset(int i, int dim) {
    return held_line(i) * dim + blockIdx.x * COLUMNS + 4 * (threadIdx.x % (COLUMNS / 4));
}

/* All of a row's sums over lines at once, from the matrix as it was before the row. */
WN_DEVICE void sum_lines(exchange &shared, const float4 held[LINES], int dim, float k[LINES]) {
    float4 recalled = {}, read = {}, dots = {};
#pragma unroll
    for (int i = 0; i < LINES; i++) {
        float q = held_line(i) < dim ? shared.q[held_line(i)] : 0;
        k[i] = held_line(i) < dim ? shared.k[held_line(i)] : 0;
        recalled = wn_fma4(held[i], k[i], recalled);
        read = wn_fma4(held[i], q, read);
        dots = {fmaf(q, q, dots.x), fmaf(k[i], k[i], dots.y), fmaf(q, k[i], dots.z), 0};
    }
    recalled = wn_sum_quarters(recalled), read = wn_sum_quarters(read), dots = wn_sum_quarters(dots);
    if (wn_lane() < COLUMNS / 4)
        shared.recalled[wn_warp()][wn_lane()] = recalled, shared.read[wn_warp()][wn_lane()] = read;
    if (wn_lane() == 0) shared.dots[wn_warp()] = dots;
}

/* Publishes what the row adds to this lane's column for each unit of k, and returns the column's readout. */
WN_DEVICE float correct_column(exchange &shared, float v, float decay, float beta) {
    float recalled = 0, read = 0;
    float4 dots = {};
#pragma unroll
    for (int warp = 0; warp < HOLDER_WARPS; warp++) {
        recalled += ((const float *)shared.recalled[warp])[wn_lane()];
        read += ((const float *)shared.read[warp])[wn_lane()];
        dots = wn_fma4(shared.dots[warp], 1, dots);
    }
    float k_factor = wn_unit_factor(dots.y);
    float correction = beta * k_factor * fmaf(-decay * k_factor, recalled, v);
    ((float *)shared.correction)[wn_lane()] = correction;
    if (wn_lane() == 0) shared.decay = decay;
    return wn_unit_factor(dots.x) * fmaf(dots.z, correction, decay * read);
}

/* A block for each 32 columns, head, and row that may start a run. */
static __global__ void __launch_bounds__(HOLDERS + COLUMNS) advance_rows(wn_delta delta) {
    __shared__ exchange shared;
    int head = blockIdx.y, first = blockIdx.z, dim = delta.dim, heads = delta.value_heads;
    wn_row at = delta.rows.table[first];
    if (at.behind) return;
    bool holds = threadIdx.x < HOLDERS;
    int end = wn_run_end(delta.rows, first), channel = channel_of_thread(delta, head);
    float rate = delta.rate[head], rate_bias = delta.rate_bias[head];
    const float *matrix = wn_delta_matrix(delta, at.state, head);
    if (threadIdx.x < 2 * dim) /* each half of a line's 128 bytes */
        wn_prefetch_line(matrix + threadIdx.x / 2 * dim + blockIdx.x * COLUMNS + threadIdx.x % 2 * COLUMNS / 2);
    window open = open_window(delta, at, first, channel);

    float alpha = delta.alpha[(size_t)first * heads + head], beta = delta.beta[(size_t)first * heads + head];
    float4 held[LINES];
#pragma unroll
    for (int i = 0; i < LINES; i++)
        held[i] = holds && held_line(i) < dim ? wn_load4(matrix + held_offset(i, dim)) : float4{};

#pragma unroll 1
    for (int row = first; row < end; row++) {
        size_t next = min(row + 1, end - 1);
        wn_address save = delta.rows.table[row].save;
        float next_alpha = delta.alpha[next * heads + head], next_beta = delta.beta[next * heads + head];
        float input = slide(open, delta.qkv.depth, delta.qkv.rows[next * delta.qkv.width + channel]), k[LINES],
              decay = 0;
        if (holds) (threadIdx.x < WN_MAX_DELTA_DIM ? shared.q : shared.k)[threadIdx.x % WN_MAX_DELTA_DIM] = input;
        __syncthreads();
        if (holds)
            sum_lines(shared, held, dim, k);
        else
            decay = expf(wn_log_decay(alpha, rate, rate_bias)), beta = wn_sigmoid(beta);
        __syncthreads();
        if (!holds)
            delta.out[((size_t)row * heads + head) * dim + blockIdx.x * COLUMNS + wn_lane()] =
                correct_column(shared, input, decay, beta);
        __syncthreads();
#pragma unroll
        for (int i = 0; holds && i < LINES; i++) {
            held[i] = wn_fma4(shared.correction[threadIdx.x % (COLUMNS / 4)], k[i], wn_scale4(held[i], shared.decay));
            if (save && held_line(i) < dim)
                wn_store4(wn_delta_matrix(delta, save, head) + held_offset(i, dim), held[i]);
        }
        alpha = next_alpha, beta = next_beta;
    }
}

/* ---- The norm and the gate ---- */

enum { FINISH_THREADS = 128, HEAD_LANES = 8, HEAD_PARTS = WN_MAX_DELTA_DIM / (4 * HEAD_LANES) };

WN_DEVICE float4 open_gates(float4 x, bool sigmoid_gate) {
    float4 gates = {wn_sigmoid(x.x), wn_sigmoid(x.y), wn_sigmoid(x.z), wn_sigmoid(x.w)};
    return sigmoid_gate ? gates : wn_times4(gates, x);
}

/* Eight lanes for each row and head. The first blocks save the history instead, which nobody reads any more. */
template <typename T>
static __global__ void __launch_bounds__(FINISH_THREADS)
    finish(wn_delta delta, wn_readout<T> readout, int runs, unsigned saving_blocks) {
    if (blockIdx.x < saving_blocks) return wn_save_history(delta.qkv, delta.rows, runs, wn_grid_warp());
    int dim = delta.dim, jobs = delta.rows.count * delta.value_heads, column = 4 * (threadIdx.x % HEAD_LANES);
    int job = (blockIdx.x - saving_blocks) * (FINISH_THREADS / HEAD_LANES) + threadIdx.x / HEAD_LANES;
    const T *from =
        readout.values + job / delta.value_heads * readout.row_stride + job % delta.value_heads * readout.head_stride;
    float4 gains[HEAD_PARTS], values[HEAD_PARTS] = {}, gates[HEAD_PARTS] = {};
#pragma unroll
    for (int i = 0; i < HEAD_PARTS; i++) gains[i] = wn_load4(delta.gain + min(32 * i, dim - 32) + column);
    wn_kernel_begin();

#pragma unroll
    for (int i = 0; i < HEAD_PARTS; i++) {
        if (job >= jobs || 32 * i >= dim) continue;
        values[i] = wn_load4(from + 32 * i + column);
        gates[i] = wn_load4(delta.gate + (size_t)job * dim + 32 * i + column);
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < HEAD_PARTS; i++) squares = wn_dot4(values[i], values[i], squares);
    /* The queries still lack their 1 / sqrt(dim), which under the norm is a larger epsilon. */
    float factor = wn_norm_factor(wn_warp_sum<HEAD_LANES>(squares), dim, delta.epsilon * (float)dim);
#pragma unroll
    for (int i = 0; i < HEAD_PARTS; i++) {
        float4 out =
            wn_times4(wn_times4(wn_scale4(values[i], factor), gains[i]), open_gates(gates[i], delta.sigmoid_gate));
        if (job < jobs && 32 * i < dim) wn_store4(delta.out + (size_t)job * dim + 32 * i + column, out);
    }
}

template <typename T> static void launch_finish(const wn_step *step, const wn_delta *delta, wn_readout<T> readout) {
    int runs = wn_possible_runs(step);
    int saving_blocks = WN_CEIL_DIV(runs * wn_history_strips(delta->qkv), FINISH_THREADS / WN_WARP);
    int blocks = saving_blocks + WN_CEIL_DIV(step->rows * delta->value_heads, FINISH_THREADS / HEAD_LANES);
    WN_LAUNCH(wn_cuda_of(step->backend), wn_grid(blocks, FINISH_THREADS), finish<T>, *delta, readout, runs,
              saving_blocks);
}

void wn_cuda_delta_net(const wn_step *caller, const wn_delta_net_op *op) {
    wn_step step = *caller;
    wn_cuda *cuda = wn_cuda_of(step.backend);
    int channels = (2 * op->key_heads + op->value_heads) * op->dim;
    wn_delta delta = {.rows = wn_rows_of(&step),
                      .qkv = {wn_as<float>(op->qkv), channels, op->taps - 1, op->history},
                      .gate = wn_as<float>(op->gate),
                      .alpha = wn_as<float>(op->alpha),
                      .beta = wn_as<float>(op->beta),
                      .conv = wn_as<float>(op->conv),
                      .rate = wn_as<float>(op->rate),
                      .rate_bias = wn_as<float>(op->rate_bias),
                      .gain = wn_as<float>(op->gain),
                      .out = wn_as<float>(op->out),
                      .key_heads = op->key_heads,
                      .value_heads = op->value_heads,
                      .dim = op->dim,
                      .sigmoid_gate = op->sigmoid_gate,
                      .epsilon = op->epsilon,
                      .matrix = op->matrix};
    if (step.kind == WN_STEP_PROMPT && cuda->chunked_delta && wn_delta_chunks_fit(&delta)) {
        wn_readout<__half> readout = wn_delta_chunks(&step, &delta);
        if (wn_step_proceed(&step)) launch_finish(&step, &delta, readout);
    } else if (wn_step_proceed(&step)) {
        dim3 blocks(op->dim / COLUMNS, op->value_heads, wn_possible_runs(&step));
        WN_LAUNCH(cuda, wn_grid(blocks, HOLDERS + COLUMNS), advance_rows, delta);
        launch_finish<float>(&step, &delta, {delta.out, (size_t)op->value_heads * op->dim, (size_t)op->dim});
    }
}
