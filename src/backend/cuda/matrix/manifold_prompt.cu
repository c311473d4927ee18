/* The manifold read of many rows, at the rate of the memory. The logits come from tensor cores. For those, the residual
 * and the mixer are each split into two bf16 parts, which keeps 16 bits. */
#include "backend/cuda/matrix/manifold.cuh"

enum {
    STREAMS = 4,
    MIXING = STREAMS * (1 + STREAMS),
    LOGITS = MIXING + STREAMS,
    WARPS = 8,
    THREADS = WARPS * WN_WARP,
    SLAB = 4 * WN_WARP,
    DEPTH = STREAMS * SLAB,
    TILE = 16,                  /* rows */
    WARP_ROWS = TILE / WARPS,   /* which a warp writes */
    STEPS = DEPTH / WARPS / 16, /* which it multiplies */
    PARTIAL = WN_WARP,          /* a row's results for one slab: the logits, then the squares */
};

/* ---- The write, and each slab's logits ---- */

/* The larger and the smaller part of each row's values. The padding puts eight rows on different banks. */
typedef uint16_t split_rows[2][TILE][DEPTH + 8];

WN_DEVICE void store_split(split_rows rows, int row, int column, float4 four) {
    uint2 larger = wn_pack_bf16(four);
    float2 low = wn_widen_bf16(larger.x), high = wn_widen_bf16(larger.y);
    *(uint2 *)&rows[0][row][column] = larger;
    *(uint2 *)&rows[1][row][column] = wn_pack_bf16({four.x - low.x, four.y - low.y, four.z - high.x, four.w - high.y});
}

/* The warp's part of the mixer, as right operands. */
struct held_mixer {
    uint32_t parts[LOGITS / 8][2][2 * STEPS];
};

/* Eight rows at a time pass through shared memory, a thread for each group. */
WN_DEVICE held_mixer hold_mixer(const manifold *m, split_rows staged) {
    constexpr int GROUPS = DEPTH / WN_GROUP;
    held_mixer held;
#pragma unroll 1
    for (int eight = 0; eight < LOGITS / 8; eight++) {
        int row = threadIdx.x / GROUPS, place = threadIdx.x % GROUPS * WN_GROUP;
        int column = min(blockIdx.x * SLAB + place % SLAB, m->width - WN_GROUP);
        if (row < 8) {
            float values[WN_GROUP];
            wn_unpack_f32(m->mixer.type,
                          m->mixer.data + (size_t)min(8 * eight + row, m->mixer.rows - 1) * m->mixer.row_bytes,
                          (place / SLAB * m->width + column) / WN_GROUP, values);
            WN_EACH(i, WN_GROUP / 4)
            store_split(staged, row, place + 4 * i,
                        {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]});
        }
        __syncthreads();
        WN_EACH(i, LOGITS / 8 * STEPS) {
            int column = wn_warp() * 16 * STEPS + i % 2 * 32 + wn_lane() / 8 * 8, part = i / 2 % 2;
            if (i / STEPS == eight)
                wn_load_matrices(held.parts[i / STEPS][part] + i % 2 * 4, &staged[part][wn_lane() % 8][column]);
        }
        __syncthreads();
    }
    return held;
}

/* What a lane loads of a row. Lane i has entry i of the mixing. */
struct row_inputs {
    stream_columns<STREAMS> residual;
    float4 y;
    float mixing;
};

WN_DEVICE row_inputs load_row(const manifold *m, size_t row, int column) {
    row_inputs in = {load_columns<STREAMS>(m, row, column)};
    if (m->y) {
        in.y = wn_load4(m->y + row * m->width + min(column, m->width - 4));
        in.mixing = m->y_mixing[row * MIXING + min(wn_lane(), MIXING - 1)];
    }
    return in;
}

/* Also stages it, as row `place` of the tile. Returns its sum of squares. */
WN_DEVICE float write_row(const manifold *m, size_t row, int column, const row_inputs &in, split_rows staged,
                          int place) {
    float squares = 0;
    WN_EACH(j, STREAMS) {
        float4 four = in.residual.streams[j];
        if (m->y)
            four =
                written_stream(m, in.residual, in.y, j, [&](int i) { return __shfl_sync(WN_ALL_LANES, in.mixing, i); });
        if (column >= m->width) four = {};
        if (m->y && column < m->width) wn_store4(m->residual + (row * STREAMS + j) * m->width + column, four);
        store_split(staged, place, j * SLAB + 4 * wn_lane(), four);
        squares = wn_dot4(four, four, squares);
    }
    return wn_warp_sum(squares);
}

WN_DEVICE void multiply_tile(const held_mixer &mixer, split_rows staged, float out[TILE][LOGITS]) {
    float sums[LOGITS / 8][4] = {};
    WN_EACH(step, STEPS) {
        uint32_t a[2][4];
        WN_EACH(part, 2)
        wn_load_matrices(a[part],
                         &staged[part][wn_lane() % TILE][(wn_warp() * STEPS + step) * 16 + wn_lane() / TILE * 8]);
        WN_EACH(i, LOGITS / 8 * 3) { /* the smaller parts' product is too small to count */
            const uint32_t *b = mixer.parts[i % 3][i / 3 == 1] + 2 * step;
            wn_mma_bf16(sums[i % 3], a[i / 3 == 2], b[0], b[1]);
        }
    }
    WN_EACH(i, LOGITS / 4) {
        const float *two = sums[i / 2] + i % 2 * 2;
        *(float2 *)&out[wn_lane() / 4 + i % 2 * 8][i / 2 * 8 + wn_lane() % 4 * 2] = {two[0], two[1]};
    }
}

/* A block takes every so-many-th tile, and loads the next while it multiplies. */
static __global__ void __launch_bounds__(THREADS, 2) write_and_project_tiles(const __grid_constant__ manifold m) {
    __shared__ __align__(16) split_rows staged;
    __shared__ __align__(8) float warp_sums[WARPS][TILE][LOGITS];
    held_mixer mixer = hold_mixer(&m, staged);
    int column = blockIdx.x * SLAB + 4 * wn_lane(), place = wn_warp() * WARP_ROWS;
    row_inputs in[WARP_ROWS];
    wn_kernel_begin();
    WN_EACH(i, WARP_ROWS) in[i] = load_row(&m, min(blockIdx.y * TILE + place + i, m.rows - 1), column);
#pragma unroll 1
    for (int first = blockIdx.y * TILE; first < m.rows; first += gridDim.y * TILE) {
        float squares[WARP_ROWS];
        WN_EACH(i, WARP_ROWS) {
            int row = first + place + i, next = row + gridDim.y * TILE;
            if (row < m.rows) squares[i] = write_row(&m, row, column, in[i], staged, place + i);
            if (next < m.rows) in[i] = load_row(&m, next, column);
        }
        __syncthreads();
        multiply_tile(mixer, staged, warp_sums[wn_warp()]);
        __syncthreads();
        WN_EACH(i, WARP_ROWS) {
            float sum = 0;
            WN_EACH(warp, WARPS) sum += warp_sums[warp][place + i][min(wn_lane(), LOGITS - 1)];
            size_t row = first + place + i;
            if (row < m.rows)
                m.partial[(row * m.slabs + blockIdx.x) * PARTIAL + wn_lane()] = wn_lane() < LOGITS ? sum : squares[i];
        }
    }
}

/* ---- The mixing, and x ---- */

/* A warp for each row. It leaves the streams' shares of x where the row's partial sums were. */
static __global__ void __launch_bounds__(THREADS) weigh_streams(const __grid_constant__ manifold m) {
    __shared__ float logits[WARPS][WN_WARP];
    size_t row = wn_grid_warp();
    int logit = min(wn_lane(), m.mixer.rows - 1);
    float base = m.base[logit], scale = m.scales[min(logit / STREAMS, 2)], sum = 0;
    wn_kernel_begin();
    if (row >= m.rows) return;
    float *partial = m.partial + row * m.slabs * PARTIAL + wn_lane(), *own = logits[wn_warp()];
#pragma unroll 16
    for (int slab = 0; slab < m.slabs; slab++) sum += partial[slab * PARTIAL];
    sum *= wn_norm_factor(__shfl_sync(WN_ALL_LANES, sum, LOGITS), STREAMS * m.width, m.epsilon);
    own[wn_lane()] = fmaf(scale, sum, base);
    *partial = wn_sigmoid(own[wn_lane()]) + m.floor;
    __syncwarp();
    if (m.mixer.rows > STREAMS) write_mixing<STREAMS>(&m, own, m.mixing + row * MIXING);
}

/* A block for each row, from the last, which L2 still has. */
static __global__ void __launch_bounds__(THREADS) mix_streams(const __grid_constant__ manifold m) {
    constexpr int PARTS = WN_MANY_ROWS_WIDTH / (4 * THREADS);
    size_t row = m.rows - 1 - blockIdx.x;
    wn_kernel_begin();
    float4 four = wn_load4(m.partial + row * m.slabs * PARTIAL), mixed[PARTS] = {};
    const float shares[] = {four.x, four.y, four.z, four.w};
    float squares = 0;
    WN_EACH(part, PARTS) {
        int column = 4 * (threadIdx.x + part * THREADS);
        stream_columns<STREAMS> own = load_columns<STREAMS>(&m, row, column);
        WN_EACH(i, STREAMS) mixed[part] = wn_fma4(own.streams[i], shares[i], mixed[part]);
        squares = column < m.width ? wn_dot4(mixed[part], mixed[part], squares) : squares;
    }
    float scale = wn_norm_factor(wn_block_sum(squares), m.width, m.epsilon);
    WN_EACH(part, PARTS) {
        int column = 4 * (threadIdx.x + part * THREADS);
        if (column < m.width)
            wn_store4(m.x + row * m.width + column,
                      wn_scale4(wn_times4(mixed[part], wn_load4(m.gain + column)), scale));
    }
}

void wn_read_many_rows(wn_step step, manifold m) {
    m.slabs = WN_CEIL_DIV(m.width, SLAB);
    m.partial = (float *)wn_scratch_take(&step, (size_t)m.rows * m.slabs * PARTIAL * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    wn_cuda *cuda = wn_cuda_of(step.backend);
    int across = WN_MIN(WN_MAX(2 * cuda->multiprocessors / m.slabs, 1), WN_CEIL_DIV(m.rows, TILE));
    WN_LAUNCH(cuda, wn_grid(dim3(m.slabs, across), THREADS), write_and_project_tiles, m);
    WN_LAUNCH(cuda, wn_grid(WN_CEIL_DIV(m.rows, WARPS), THREADS), weigh_streams, m);
    WN_LAUNCH(cuda, wn_grid(m.rows, THREADS), mix_streams, m);
}
