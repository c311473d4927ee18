/* The gated delta net: the rule one row after another, and the norm and gate that follow either form of it. */
#include "backend/cuda/delta_net.cuh"

#include "backend/cuda/matrix/chained.cuh"

/* ---- Row by row ----
 *
 * A matrix's columns are independent, so a block keeps 32 of them in registers for a whole run. Each of its threads
 * holds four columns of eight lines, and convolves one channel of q and of k. One warp also convolves v, another makes
 * the gates, and a third writes the readout. Inputs are convolved a few rows at a time, so that a row itself takes one
 * barrier. */

enum {
    COLUMNS = 32,
    QUADS = COLUMNS / 4,
    HOLDERS = WN_MAX_DELTA_DIM,
    HOLDER_WARPS = HOLDERS / WN_WARP,
    LINES = WN_MAX_DELTA_DIM * QUADS / HOLDERS,
    MOST_BATCH = 4,
    USUAL_TAPS = 4,
    VALUE_WARP = 0,
    GATE_WARP = 1,
    READOUT_WARP = 2,
};

/* One row after the convolution. q and k are not yet of unit length, and end with zeros. */
struct alignas(16) row_inputs {
    float q[HOLDERS], k[HOLDERS], v[COLUMNS];
    float decay, beta;
};

/* Each warp's part of S^T k and S^T q, from the matrix as it was before the row. */
struct row_sums {
    float4 recalled[HOLDER_WARPS][QUADS], read[HOLDER_WARPS][QUADS];
    float4 dots[HOLDER_WARPS]; /* and of q . q, k . k and q . k */
};

/* One channel's convolution. Both count backwards, from the newest tap and from the row before the batch. */
template <int PAST> struct window { float weights[PAST + 1], past[PAST]; };

WN_DEVICE int value_channel(const wn_delta &delta, int head) {
    return (2 * delta.key_heads + head) * delta.dim + blockIdx.x * COLUMNS + wn_lane();
}

/* k's lies key_heads * dim further on. */
WN_DEVICE int query_channel(const wn_delta &delta, int head) {
    return head % delta.key_heads * delta.dim + min((int)threadIdx.x, delta.dim - 1);
}

template <int PAST> WN_DEVICE window<PAST> open_window(const wn_delta &delta, wn_address state, int channel) {
    window<PAST> open;
    int depth = delta.qkv.depth;
    const float *history = (const float *)wn_pointer(state + delta.qkv.offset) + channel;
#pragma unroll
    for (int back = 0; back <= PAST; back++) {
        open.weights[back] = back <= depth ? delta.conv[channel * (depth + 1) + depth - back] : 0;
        if (back < PAST) open.past[back] = back < depth ? __ldcg(history + (depth - 1 - back) * delta.qkv.width) : 0;
    }
    return open;
}

/* Moves the window past a row. */
template <int PAST> WN_DEVICE float convolve(window<PAST> &open, float x, int depth) {
    float sum = 0;
#pragma unroll
    for (int i = PAST - 1; i >= 0; i--) sum = fmaf(open.weights[i + 1], i < depth ? open.past[i] : 0, sum);
#pragma unroll
    for (int i = PAST - 1; i > 0; i--) open.past[i] = open.past[i - 1];
    open.past[0] = x;
    return wn_silu(fmaf(open.weights[0], x, sum));
}

WN_DEVICE int first_line(void) {
    return threadIdx.x / QUADS * LINES;
}

WN_DEVICE int first_column(void) {
    return blockIdx.x * COLUMNS + 4 * (threadIdx.x % QUADS);
}

/* The thread's lines of the block's matrix, in a state. */
WN_DEVICE float *lines_in(const wn_delta &delta, wn_address state) {
    return wn_delta_matrix(delta, state, blockIdx.y) + first_line() * delta.dim + first_column();
}

WN_DEVICE void sum_lines(const row_inputs &row, const float4 held[LINES], row_sums &sums) {
    float4 recalled = {}, read = {}, dots = {};
#pragma unroll
    for (int i = 0; i < LINES; i++) {
        float q = row.q[first_line() + i], k = row.k[first_line() + i];
        recalled = wn_fma4(held[i], k, recalled), read = wn_fma4(held[i], q, read);
        dots = {fmaf(q, q, dots.x), fmaf(k, k, dots.y), fmaf(q, k, dots.z), 0};
    }
    recalled = wn_sum_quarters(recalled), read = wn_sum_quarters(read), dots = wn_sum_quarters(dots);
    if (wn_lane() < QUADS) sums.recalled[wn_warp()][wn_lane()] = recalled, sums.read[wn_warp()][wn_lane()] = read;
    if (wn_lane() == 0) sums.dots[wn_warp()] = dots;
}

/* The total of all warps' parts, which are `apart` from one another. */
WN_DEVICE float4 join_parts(const float4 *parts, int apart) {
    static_assert(HOLDER_WARPS == 4, "as they are added here");
    return wn_fma4(wn_fma4(parts[0], 1, parts[apart]), 1, wn_fma4(parts[2 * apart], 1, parts[3 * apart]));
}

/* What the row adds to a thread's four columns for each unit of k. */
WN_DEVICE float4 correct_columns(const row_inputs &row, const row_sums &sums, float k_squares) {
    float k_factor = wn_unit_factor(k_squares);
    float4 v = wn_load4(row.v + 4 * (threadIdx.x % QUADS));
    float4 recalled = join_parts(&sums.recalled[0][threadIdx.x % QUADS], QUADS);
    return wn_scale4(wn_fma4(recalled, -row.decay * k_factor, v), row.beta * k_factor);
}

/* S^T q after the row, for a thread's four columns. */
WN_DEVICE float4 read_columns(const row_inputs &row, const row_sums &sums, float4 dots, float4 correction) {
    float4 read = wn_scale4(join_parts(&sums.read[0][threadIdx.x % QUADS], QUADS), row.decay);
    return wn_scale4(wn_fma4(correction, dots.z, read), wn_unit_factor(dots.x));
}

/* One row. Its decay and beta need only be there by the barrier. */
WN_DEVICE void advance(const wn_delta &delta, int row, wn_address save, const row_inputs &inputs, row_sums &sums,
                       float4 held[LINES]) {
    int dim = delta.dim;
    sum_lines(inputs, held, sums);
    __syncthreads();
    float4 dots = join_parts(sums.dots, 1), correction = correct_columns(inputs, sums, dots.y);
    if (wn_warp() == READOUT_WARP && wn_lane() < QUADS)
        wn_store4(delta.out + ((size_t)row * delta.value_heads + blockIdx.y) * dim + first_column(),
                  read_columns(inputs, sums, dots, correction));
#pragma unroll
    for (int i = 0; i < LINES; i++)
        held[i] = wn_fma4(correction, inputs.k[first_line() + i], wn_scale4(held[i], inputs.decay));
    if (!save || first_line() >= dim) return;
    float *saved = lines_in(delta, save);
#pragma unroll
    for (int i = 0; i < LINES; i++) wn_store4(saved + i * dim, held[i]);
}

/* The row that starts the step's run of this number, or -1. For a whole warp. */
WN_DEVICE int find_run(wn_rows rows, int possible, int run) {
    for (int start = 0; start < possible; start += WN_WARP) {
        bool starts = start + wn_lane() < possible && rows.table[start + wn_lane()].behind == 0;
        unsigned all = __ballot_sync(WN_ALL_LANES, starts);
        unsigned found = __ballot_sync(WN_ALL_LANES, starts && __popc(all & ((1u << wn_lane()) - 1)) == run);
        if (found) return start + __ffs(found) - 1;
        run -= __popc(all);
    }
    return -1;
}

template <int PAST, int BATCH> WN_DEVICE void advance_run(const wn_delta &delta, int first) {
    __shared__ row_inputs inputs[BATCH];
    __shared__ row_sums sums[2];
    int head = blockIdx.y, dim = delta.dim, depth = delta.qkv.depth;
    wn_row at = delta.rows.table[first];
    const float *lines = lines_in(delta, at.state);
    float4 held[LINES];
#pragma unroll
    for (int i = 0; i < LINES; i++) held[i] = first_line() < dim ? __ldcg((const float4 *)(lines + i * dim)) : float4{};
    int end = BATCH == 1 ? first + 1 : wn_run_end(delta.rows, first);
    int query = query_channel(delta, head), key = query + delta.key_heads * dim, value = value_channel(delta, head);
    bool has_value = wn_warp() == VALUE_WARP, has_gates = wn_warp() == GATE_WARP && wn_lane() < BATCH;
    window<PAST> queries = open_window<PAST>(delta, at.state, query), keys = open_window<PAST>(delta, at.state, key);
    window<PAST> other = {}; /* for v; or the gates' two constants */
    if (has_value) other = open_window<PAST>(delta, at.state, value);
    if (has_gates) other.weights[0] = delta.rate[head], other.weights[1] = delta.rate_bias[head];

#pragma unroll 1
    for (; first < end; first += BATCH) {
        wn_await_inputs();
        float q[BATCH], k[BATCH], third[BATCH + 1] = {};
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            const float *row = delta.qkv.rows + (size_t)min(first + b, end - 1) * delta.qkv.width;
            q[b] = row[query], k[b] = row[key];
            if (has_value) third[b] = row[value];
        }
        if (has_gates) {
            size_t gate = (size_t)min(first + wn_lane(), end - 1) * delta.value_heads + head;
            third[0] = delta.alpha[gate], third[1] = delta.beta[gate];
        }
        auto convolve_row = [&](int b) {
            q[b] = convolve(queries, q[b], depth), k[b] = convolve(keys, k[b], depth);
            inputs[b].q[threadIdx.x] = threadIdx.x < dim ? q[b] : 0,
            inputs[b].k[threadIdx.x] = threadIdx.x < dim ? k[b] : 0;
            if (has_value) inputs[b].v[wn_lane()] = convolve(other, third[b], depth);
        };
        if (first + 1 == end) {
            convolve_row(0);
        } else { /* with no branch between them, they overlap; rows past the end are the last */
#pragma unroll
            for (int b = 0; b < BATCH; b++) convolve_row(b);
        }
        __syncthreads();
        if (has_gates)
            inputs[wn_lane()].decay = expf(wn_log_decay(third[0], other.weights[0], other.weights[1])),
            inputs[wn_lane()].beta = wn_sigmoid(third[1]);
        __syncwarp();
#pragma unroll 1
        for (int b = 0; b < min(end - first, (int)BATCH); b++)
            advance(delta, first + b, BATCH == 1 ? at.save : delta.rows.table[first + b].save, inputs[b], sums[b % 2],
                    held);
        if (BATCH == 1) return;
        __syncthreads();
    }
}

/* A block for each 32 columns and head, and for every so-many-th run. Two take no more registers than a block of the
 * thin kernel, so they fit beside the product before or after. */
template <int PAST, int BATCH>
static __global__ void __launch_bounds__(HOLDERS, PAST < USUAL_TAPS ? 4 : 2)
    advance_rows(wn_delta delta, int possible_runs, bool settled) {
    wn_release_next();
    if (!settled) wn_await_inputs();
#pragma unroll 1
    for (int run = blockIdx.z; run < possible_runs; run += gridDim.z) {
        int first = run ? find_run(delta.rows, possible_runs, run) : 0;
        if (first < 0) return;
        advance_run<PAST, BATCH>(delta, first);
        if (BATCH == 1) return;
    }
}

/* ---- The norm and the gate ---- */

enum { FINISH_THREADS = 128 };

/* A few rows, in float32, give each lane eight adjacent values, as narrowing takes them. Many give it every eighth
 * four. */
template <typename T> constexpr int HEAD_LANES = sizeof(T) == sizeof(float) ? 16 : 8;

WN_DEVICE float4 open_gates(float4 x, bool sigmoid_gate) {
    return sigmoid_gate ? wn_sigmoid4(x) : wn_times4(wn_sigmoid4(x), x);
}

/* Some lanes for each row and head; those past the end repeat others of their warp. The first blocks save the history
 * instead, which nobody reads any more. */
template <typename T>
static __global__ void __launch_bounds__(FINISH_THREADS)
    finish(wn_delta delta, wn_readout<T> readout, wn_narrowed copy, int runs, unsigned saving_blocks) {
    constexpr int LANES = HEAD_LANES<T>, PARTS = WN_MAX_DELTA_DIM / (4 * LANES), APART = PARTS == 2 ? 4 : 4 * LANES;
    wn_release_next();
    if (blockIdx.x < saving_blocks) return wn_save_history(delta.qkv, delta.rows, runs, wn_grid_warp());
    int dim = delta.dim, jobs = delta.rows.count * delta.value_heads,
        start = (PARTS == 2 ? 8 : 4) * (threadIdx.x % LANES);
    int job = (blockIdx.x - saving_blocks) * (FINISH_THREADS / LANES) + threadIdx.x / LANES;
    if (job - wn_lane() / LANES >= jobs) return;
    job = min(job, jobs - 1);
    int row = job / delta.value_heads, head = job % delta.value_heads, columns[PARTS];
    const T *from = readout.values + row * readout.row_stride + head * readout.head_stride;
    float4 gains[PARTS], values[PARTS], gates[PARTS];
    WN_EACH(i, PARTS) {
        columns[i] = start + APART * i < dim ? start + APART * i : (start + APART * i) % 32;
        gains[i] = wn_load4(delta.gain + columns[i]);
    }
    wn_kernel_begin();

    WN_EACH(i, PARTS) {
        values[i] = wn_load4(from + columns[i]);
        gates[i] = wn_load4(delta.gate + (size_t)job * dim + columns[i]);
    }
    float squares = 0;
    WN_EACH(i, PARTS) squares = start + APART * i < dim ? wn_dot4(values[i], values[i], squares) : squares;
    /* The queries still lack their 1 / sqrt(dim), which under the norm is a larger epsilon. */
    float factor = wn_norm_factor(wn_warp_sum<LANES>(squares), dim, delta.epsilon * (float)dim);
    __syncwarp(); /* lanes that repeat others have read what those overwrite */
    WN_EACH(i, PARTS) {
        values[i] =
            wn_times4(wn_times4(wn_scale4(values[i], factor), gains[i]), open_gates(gates[i], delta.sigmoid_gate));
        if (PARTS > 2 && delta.narrow)
            wn_store4((uint16_t *)delta.out + (size_t)job * dim + columns[i], values[i]);
        else
            wn_store4(delta.out + (size_t)job * dim + columns[i], values[i]);
    }
    if (PARTS == 2 && copy.codes) wn_store_narrowed(copy, row, head * dim + columns[0], {values[0], values[1]});
}

template <typename T>
static void launch_finish(const wn_step *step, const wn_delta *delta, wn_readout<T> readout, wn_narrowed copy) {
    int runs = wn_possible_runs(step);
    int saving_blocks = WN_CEIL_DIV(runs * wn_history_strips(delta->qkv), FINISH_THREADS / WN_WARP);
    int blocks = saving_blocks + WN_CEIL_DIV(step->rows * delta->value_heads, FINISH_THREADS / HEAD_LANES<T>);
    WN_LAUNCH(wn_cuda_of(step->backend), wn_grid(blocks, FINISH_THREADS), finish<T>, *delta, readout, copy, runs,
              saving_blocks);
}

/* Whether no kernel that may still run writes this layer's state. A graph starts after all earlier work, and its
 * layers' matrices lie in rising order. */
static bool claim_matrix(wn_cuda *cuda, size_t matrix) {
    bool settled = cuda->recording && matrix >= cuda->first_settled_matrix;
    cuda->first_settled_matrix = WN_MAX(cuda->first_settled_matrix, matrix + 1);
    return settled;
}

/* A few rows are most likely one run, with drafts. Its blocks would crowd onto the multiprocessors that the product
 * before leaves first, so they ask for shared memory enough that only two fit. */
static wn_grid grid_for(const wn_cuda *cuda, const wn_delta *delta, int runs) {
    enum { FEW_ROWS = 6 };
    bool spread = runs > 1 && runs <= FEW_ROWS && cuda->dependent_launch;
    return wn_grid(dim3(delta->dim / COLUMNS, delta->value_heads, spread ? 1 : runs), HOLDERS,
                   spread ? cuda->shared_limit / 3 : 0);
}

static wn_delta describe(const wn_step *step, const wn_delta_net_op *op) {
    int channels = (2 * op->key_heads + op->value_heads) * op->dim;
    return {.rows = wn_rows_of(step),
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
}

static bool goes_in_chunks(const wn_step *step, const wn_delta *delta) {
    return step->kind == WN_STEP_PROMPT && ((wn_cuda *)step->backend)->chunked_delta && wn_delta_chunks_fit(delta);
}

static void run_chunks(wn_step step, const wn_delta *delta) {
    wn_readout<__half> readout = wn_delta_chunks(&step, delta);
    if (wn_step_proceed(&step)) launch_finish(&step, delta, readout, {});
}

static void run_rows(const wn_step *step, const wn_delta *delta, wn_narrowed copy) {
    if (!wn_step_proceed(step)) return;
    wn_cuda *cuda = wn_cuda_of(step->backend);
    int runs = wn_possible_runs(step);
    wn_launch(cuda, grid_for(cuda, delta, runs), "advance_rows",
              delta->qkv.depth >= USUAL_TAPS ? advance_rows<WN_MAX_CONV_TAPS - 1, MOST_BATCH>
              : step->rows > 1               ? advance_rows<USUAL_TAPS - 1, MOST_BATCH>
                                             : advance_rows<USUAL_TAPS - 1, 1>,
              *delta, runs, claim_matrix(cuda, delta->matrix));
    launch_finish<float>(step, delta, {delta->out, (size_t)delta->value_heads * delta->dim, (size_t)delta->dim}, copy);
}

void wn_cuda_delta_net(const wn_step *step, const wn_delta_net_op *op) {
    wn_delta delta = describe(step, op);
    if (goes_in_chunks(step, &delta))
        run_chunks(*step, &delta);
    else
        run_rows(step, &delta, {});
}

static bool run_prompt_chain(const wn_step *step, const wn_delta_chain *chain, wn_delta delta) {
    if (!wn_projects_bf16(step) || !goes_in_chunks(step, &delta)) return false;
    delta.narrow = true;
    step->backend->ops.project(step, chain->in);
    run_chunks(*step, &delta);
    wn_project_bf16(step, chain->out, (const uint16_t *)delta.out);
    return true;
}

bool wn_cuda_delta_chain(const wn_step *caller, const wn_delta_chain *chain) {
    wn_step step = *caller;
    wn_delta delta = describe(&step, chain->net);
    if (step.kind == WN_STEP_PROMPT) return run_prompt_chain(&step, chain, delta);
    wn_project_ahead_of(&step, chain->in, delta.matrix, sizeof(float) * delta.value_heads * delta.dim * delta.dim,
                        chain->out);
    wn_narrowed copy = wn_narrowed_for(&step, chain->out);
    run_rows(&step, &delta, copy);
    wn_project_narrowed(&step, chain->out, copy);
    return true;
}
