/* The end of a hyper-connection read of many rows: the product with `up`, and the mix. The gates are as large as the
 * residual, and so never leave the registers. A warp holds the weights of 8 columns of every stream, and a block's
 * warps take one tile of rows after another. */
#include "backend/cuda/matrix/hyper.cuh"

enum {
    STREAMS = 4,
    MOST_LOW = 320,
    STEPS = MOST_LOW / 16,
    WARPS = 8,
    THREADS = WARPS * WN_WARP,
    COLUMNS = 8 * WARPS,
    TILE = 16, /* rows, each copied by 16 threads */
    STAGES = 5,
};

/* The padding puts eight rows on different banks. */
struct tile_inputs {
    uint16_t low[TILE][MOST_LOW + 8], normed[TILE][STREAMS * COLUMNS + 8];
};

struct gating {
    wn_hyper hyper;
    const uint16_t *low, *normed;
    wn_bf16_matrix up;
    int rows;
};

/* Rows and columns past the last are zeros. */
WN_DEVICE void stage_tile(const gating *job, int first, tile_inputs *to) {
    const wn_hyper *hyper = &job->hyper;
    unsigned place = threadIdx.x / 16, own = threadIdx.x % 16 * 8, row = min(first + place, job->rows - 1);
    bool inside = first + place < job->rows;
    const uint16_t *low = job->low + (size_t)row * hyper->low;
    WN_EACH(i, WN_CEIL_DIV(MOST_LOW, 128)) {
        int column = own + 128 * i;
        if (column < MOST_LOW)
            wn_copy_async(&to->low[place][column], low + min(column, hyper->low - 8), inside && column < hyper->low);
    }
    const uint16_t *normed = job->normed + (size_t)row * (STREAMS * hyper->width);
    unsigned column = own / COLUMNS * hyper->width + min(blockIdx.x * COLUMNS + own % COLUMNS, hyper->width - 8);
    WN_EACH(i, STREAMS / 2)
    wn_copy_async(&to->normed[place][own + 128 * i], normed + (column + 2 * i * hyper->width), inside);
    wn_copy_commit();
}

/* A lane's two columns of two rows. */
struct tile_results {
    float gates[STREAMS][4];
    uint32_t normed[STREAMS][2];
};

WN_DEVICE tile_results multiply_tile(const tile_inputs *in, const uint32_t weights[STEPS][STREAMS][2]) {
    tile_results out = {};
    WN_EACH(step, STEPS) {
        uint32_t a[4];
        wn_load_matrices(a, &in->low[wn_lane() % TILE][16 * step + wn_lane() / TILE * 8]);
        WN_EACH(s, STREAMS) wn_mma_bf16(out.gates[s], a, weights[step][s][0], weights[step][s][1]);
    }
    WN_EACH(i, 2 * STREAMS) {
        const uint16_t *row = in->normed[wn_lane() / 4 + i % 2 * 8];
        out.normed[i / 2][i % 2] = *(const uint32_t *)(row + i / 2 * COLUMNS + 8 * wn_warp() + wn_lane() % 4 * 2);
    }
    return out;
}

WN_DEVICE void write_tile(const gating *job, int first, const tile_results &tile) {
    int column = blockIdx.x * COLUMNS + 8 * wn_warp() + wn_lane() % 4 * 2;
    WN_EACH(side, 2) {
        float2 sum = {};
        WN_EACH(s, STREAMS) {
            float2 value = wn_widen_bf16(tile.normed[s][side]);
            sum.x = fmaf(value.x, wn_sigmoid(tile.gates[s][2 * side]), sum.x);
            sum.y = fmaf(value.y, wn_sigmoid(tile.gates[s][2 * side + 1]), sum.y);
        }
        unsigned row = first + wn_lane() / 4 + 8 * side;
        asm volatile(
            WN_IF_WANTED("st.global.v2.f32 [%1], {%2, %3}")::"r"((int)(row < job->rows && column < job->hyper.width)),
            "l"(job->hyper.x + (size_t)row * job->hyper.width + column), "f"(sum.x * (1.0f / STREAMS)),
            "f"(sum.y * (1.0f / STREAMS)));
    }
}

/* A tile's results are written while the tensor cores have the next. */
static __global__ void __launch_bounds__(THREADS, 1) gate_streams(const __grid_constant__ gating job) {
    extern __shared__ __align__(16) tile_inputs stages[];
    int first = blockIdx.y * TILE, apart = gridDim.y * TILE;
    wn_kernel_begin();
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++) stage_tile(&job, first + i * apart, stages + i);
    uint32_t weights[STEPS][STREAMS][2];
    int column = min(blockIdx.x * COLUMNS + 8 * wn_warp() + wn_lane() / 4, job.hyper.width - 1);
    WN_EACH(s, STREAMS) {
        const uint32_t *row = (const uint32_t *)(job.up.data + (s * job.hyper.width + column) * job.up.stride);
        WN_EACH(i, 2 * STEPS) weights[i / 2][s][i % 2] = 8 * i < job.hyper.low ? row[4 * i + wn_lane() % 4] : 0;
    }
    tile_results before = {};
    int written = job.rows;
#pragma unroll 1
    for (int stage = 0; first < job.rows; written = first, first += apart, stage = stage + 1 < STAGES ? stage + 1 : 0) {
        wn_copy_wait<STAGES - 2>();
        __syncthreads();
        tile_results next = multiply_tile(stages + stage, weights);
        stage_tile(&job, first + (STAGES - 1) * apart, stages + (stage ? stage - 1 : STAGES - 1));
        write_tile(&job, written, before);
        before = next;
    }
    write_tile(&job, written, before);
    wn_copy_wait<0>();
}

bool wn_hyper_gates_fit(const wn_cuda *cuda, const wn_hyper *hyper) {
    return cuda->matrix->held_hyper && hyper->streams == STREAMS && hyper->low <= MOST_LOW;
}

void wn_hyper_gate(wn_step step, const wn_hyper *hyper, const wn_matrix *up, const uint16_t *low,
                   const uint16_t *normed) {
    gating job = {*hyper, low, normed, wn_dense_unpack(&step, up, hyper->low), step.rows};
    if (!wn_step_proceed(&step)) return;
    wn_cuda *cuda = wn_cuda_of(step.backend);
    int across = WN_CEIL_DIV(hyper->width, COLUMNS);
    int down = WN_MIN(WN_MAX(cuda->multiprocessors / across, 1), WN_CEIL_DIV(step.rows, TILE));
    WN_LAUNCH(cuda, wn_grid(dim3(across, down), THREADS, STAGES * sizeof(tile_inputs)), gate_streams, job);
}
