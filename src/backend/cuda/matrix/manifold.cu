/* Manifold-constrained hyper-connections in float32: the write, and the read of a few rows. */
#include "backend/cuda/matrix/manifold.cuh"

enum { TILE = 8, MOST_BLOCK_ROWS = 64, FINISH_THREADS = 512 };

WN_INLINE constexpr int slab_groups(int most) {
    return most == 4 ? 4 : 1;
}

/* Enough for the write of a tile, and for a thread to hold one group of two of the mixer's rows. */
WN_INLINE constexpr int slab_threads(int most) {
    return WN_MAX(TILE * WN_WARP, WN_ROUND_UP(most * (2 + most) / 2 * most * slab_groups(most), WN_WARP));
}

/* Four columns of every stream of a row, after the write if there is one. Streams past the last are zeros. */
template <int MOST> WN_DEVICE void write_columns(const manifold *m, size_t row, int column, float4 out[MOST]) {
    int streams = streams_of<MOST>(m);
    float *residual = m->residual + row * streams * m->width + column;
    stream_columns<MOST> before;
    WN_EACH(i, MOST) out[i] = before.streams[i] = i < streams ? wn_load4(residual + i * m->width) : float4{};
    if (!m->y) return;
    const float *mixing = m->y_mixing + row * streams * (1 + streams);
    float4 y = wn_load4(m->y + row * m->width + column);
    WN_EACH(j, MOST) {
        if (j < streams) out[j] = written_stream(m, before, y, j, [&](int entry) { return mixing[entry]; });
    }
    WN_EACH(j, MOST) {
        if (j < streams) wn_store4(residual + j * m->width, out[j]);
    }
}

template <int MOST> static __global__ void write_streams(manifold m) {
    wn_kernel_begin();
    size_t row = wn_item() / (m.width / 4);
    float4 written[MOST];
    if (row < (size_t)m.rows) write_columns<MOST>(&m, row, wn_item() % (m.width / 4) * 4, written);
}

/* A warp writes one row of a tile to the residual and to `staged`, a line of which is a group of a stream. */
template <int MOST> WN_DEVICE void stage_row(const manifold *m, size_t row, float4 (*staged)[WN_GROUP / 4 + 1]) {
    constexpr int GROUPS = slab_groups(MOST);
    int lane = threadIdx.x % WN_WARP, column = blockIdx.x * GROUPS * WN_GROUP + 4 * lane;
    float4 written[MOST] = {};
    float squares = 0;
    if (lane < 8 * GROUPS) {
        if (column < m->width) write_columns<MOST>(m, row, column, written);
        WN_EACH(i, MOST) {
            staged[i * GROUPS + lane / 8][lane % 8] = written[i];
            squares = wn_dot4(written[i], written[i], squares);
        }
    }
    squares = wn_warp_sum(squares);
    if (lane == 0) m->partial[(row * (m->mixer.rows + 1) + m->mixer.rows) * m->slabs + blockIdx.x] = squares;
}

/* Without the code for quantized mixers, all of it is fetched as it starts. */
template <int MOST, bool FLOATS>
static __global__ void __launch_bounds__(slab_threads(MOST), MOST == 4 ? 2 : 1)
    write_and_project(const __grid_constant__ manifold m) {
    constexpr int GROUPS = slab_groups(MOST), LINES = MOST * GROUPS;
    __shared__ float4 staged[TILE][LINES][WN_GROUP / 4 + 1]; /* one spare, against bank conflicts */
    int warp = threadIdx.x / WN_WARP, line = threadIdx.x % LINES, first_logit = threadIdx.x / LINES * 2;
    int stream = min(line / GROUPS, streams_of<MOST>(&m) - 1),
        group = min(blockIdx.x * GROUPS + line % GROUPS, m.width / WN_GROUP - 1);
    float weights[2][WN_GROUP];
    wn_release_next();
    WN_EACH(i, 2) {
        const uint8_t *row = m.mixer.data + (size_t)min(first_logit + i, m.mixer.rows - 1) * m.mixer.row_bytes;
        (FLOATS ? read_floats : wn_unpack_f32)(m.mixer.type, row, stream * (m.width / WN_GROUP) + group, weights[i]);
    }
    wn_await_inputs();
    for (int first = blockIdx.y * m.block_rows, end = min(first + m.block_rows, m.rows); first < end; first += TILE) {
        int count = min(TILE, end - first);
        if (warp < count) stage_row<MOST>(&m, first + warp, staged[warp]);
        __syncthreads();
#pragma unroll 2
        for (int row = 0; row < count && warp * WN_WARP / LINES * 2 < m.mixer.rows; row++) {
            WN_EACH(i, 2) {
                float sum = 0;
                WN_EACH(j, WN_GROUP / 4) {
                    const float *w = weights[i] + 4 * j;
                    sum = wn_dot4(make_float4(w[0], w[1], w[2], w[3]), staged[row][line][j], sum);
                }
                sum = wn_warp_sum<LINES>(sum);
                size_t logit = (size_t)(first + row) * (m.mixer.rows + 1) + first_logit + i;
                if (line == 0 && first_logit + i < m.mixer.rows) m.partial[logit * m.slabs + blockIdx.x] = sum;
            }
        }
        __syncthreads();
    }
}

/* A thread's first columns, which it loads beside the logits. */
WN_INLINE constexpr int early_columns(int most) {
    return most == 4 ? 2 : 1;
}

template <int MOST>
WN_DEVICE void write_x(const manifold *m, size_t row, const float *logits, const stream_columns<MOST> *early,
                       float *held) {
    float pre[MOST], squares = 0;
    WN_EACH(i, MOST) pre[i] = i < streams_of<MOST>(m) ? wn_sigmoid(logits[i]) + m->floor : 0;
    auto mix = [&](int column, const stream_columns<MOST> &own) {
        float4 sum = {};
        WN_EACH(i, MOST) sum = wn_fma4(own.streams[i], pre[i], sum);
        squares = wn_dot4(sum, sum, squares);
        wn_store4(held + column, wn_times4(sum, wn_load4(held + column)));
    };
    int column = 4 * threadIdx.x;
    WN_EACH(i, early_columns(MOST)) {
        if (column < m->width) mix(column, early[i]);
        column += 4 * FINISH_THREADS;
    }
#pragma unroll 1
    for (; column < m->width; column += 4 * FINISH_THREADS) mix(column, load_columns<MOST>(m, row, column));
    float scale = rsqrtf(wn_block_sum(squares) / m->width + m->epsilon);
    for (int column = 4 * threadIdx.x; column < m->width; column += 4 * FINISH_THREADS)
        wn_store4(m->x + row * m->width + column, wn_scale4(wn_load4(held + column), scale));
}

/* Each row has a block for x, and another for the mixing unless there is none. */
template <int MOST>
static __global__ void __launch_bounds__(FINISH_THREADS, 2) finish_read(const __grid_constant__ manifold m) {
    enum { LANES = 16 };             /* for each logit */
    extern __shared__ float4 held[]; /* the gain, and then x before its norm */
    __shared__ float logits[MOST * (2 + MOST)];
    wn_release_next();
    for (int i = threadIdx.x; blockIdx.y == 0 && 4 * i < m.width; i += FINISH_THREADS)
        wn_copy_async(held + i, m.gain + 4 * i);
    wn_copy_commit();
    if (threadIdx.x == 0) wn_prefetch_line(m.scales);
    if (8 * threadIdx.x < m.mixer.rows) wn_prefetch_line(m.base + 8 * threadIdx.x);
    wn_await_inputs();
    size_t row = blockIdx.x;
    stream_columns<MOST> early[early_columns(MOST)];
    WN_EACH(i, early_columns(MOST)) {
        if (blockIdx.y == 0) early[i] = load_columns<MOST>(&m, row, 4 * (threadIdx.x + i * FINISH_THREADS));
    }
    int count = blockIdx.y ? m.mixer.rows : streams_of<MOST>(&m);
    const float *partial = m.partial + row * (m.mixer.rows + 1) * m.slabs;
    for (int first = 0; first + threadIdx.x / WN_WARP * 2 < count; first += FINISH_THREADS / LANES) {
        int logit = min(first + threadIdx.x / LANES, count - 1);
        float sum = 0, squares = 0, base = m.base[logit], scale = m.scales[min(logit / streams_of<MOST>(&m), 2)];
#pragma unroll 2
        for (int slab = threadIdx.x % LANES; slab < m.slabs; slab += LANES)
            sum += partial[logit * m.slabs + slab], squares += partial[m.mixer.rows * m.slabs + slab];
        sum = wn_warp_sum<LANES>(sum) *
              rsqrtf(wn_warp_sum<LANES>(squares) / (streams_of<MOST>(&m) * m.width) + m.epsilon);
        if (threadIdx.x % LANES == 0 && first + threadIdx.x / LANES < count) logits[logit] = fmaf(scale, sum, base);
    }
    wn_copy_wait<0>();
    __syncthreads();
    if (blockIdx.y == 0)
        write_x<MOST>(&m, row, logits, early, (float *)held);
    else if (threadIdx.x < WN_WARP)
        write_mixing<MOST>(&m, logits, m.mixing + row * streams_of<MOST>(&m) * (1 + streams_of<MOST>(&m)));
}

static manifold manifold_of(const wn_step *step, const wn_manifold_write_op *op) {
    return {
        wn_as<float>(op->residual), wn_as<float>(op->y), wn_as<float>(op->mixing), step->rows, op->streams, op->width};
}

void wn_cuda_manifold_write(const wn_step *step, const wn_manifold_write_op *op) {
    if (!wn_step_proceed(step)) return;
    wn_launch(wn_cuda_of(step->backend), wn_grid_over((size_t)step->rows * op->width / 4), "write_streams",
              op->streams == 4 ? write_streams<4> : write_streams<8>, manifold_of(step, op));
}

template <int MOST> static void read_rows(wn_step step, manifold m) {
    m.slabs = WN_CEIL_DIV(m.width, slab_groups(MOST) * WN_GROUP);
    m.partial = (float *)wn_scratch_take(&step, (size_t)step.rows * (m.mixer.rows + 1) * m.slabs * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    wn_cuda *cuda = wn_cuda_of(step.backend);
    /* A few rows are spread over the multiprocessors, and many share the loading of the mixer. */
    m.block_rows = WN_MIN(WN_CEIL_DIV(step.rows, WN_MAX(cuda->multiprocessors / m.slabs, 1)), (int)MOST_BLOCK_ROWS);
    bool floats = wn_type_describe((wn_type)m.mixer.type)->block_values == 1;
    wn_launch(cuda, wn_grid(dim3(m.slabs, WN_CEIL_DIV(step.rows, m.block_rows)), slab_threads(MOST)),
              "write_and_project", floats ? write_and_project<MOST, true> : write_and_project<MOST, false>, m);
    WN_LAUNCH(cuda, wn_grid(dim3(step.rows, m.mixer.rows > m.streams ? 2 : 1), FINISH_THREADS, m.width * sizeof(float)),
              finish_read<MOST>, m);
}

void wn_cuda_manifold_read(const wn_step *step, const wn_manifold_read_op *op) {
    manifold m = manifold_of(step, &op->write);
    m.mixer = wn_matrix_of(step, &op->mixer);
    m.base = wn_as<float>(op->base), m.scales = wn_as<float>(op->scales), m.gain = wn_as<float>(op->gain);
    m.epsilon = op->epsilon, m.floor = op->floor, m.iterations = op->iterations;
    m.x = wn_as<float>(op->x), m.mixing = wn_as<float>(op->mixing);
    if (m.streams == 4 && m.width <= WN_MANY_ROWS_WIDTH && wn_step_is_wide(step))
        wn_read_many_rows(*step, m);
    else
        (m.streams == 4 ? read_rows<4> : read_rows<8>)(*step, m);
}
