/* A hyper-connection read of a few rows, for bf16 weights of at most the real size.
 *
 * A token has a hundred of these, one after another, so only their delay counts. Each kernel loads all its weights into
 * registers, as right operands, while earlier kernels run. What is left after its wait is one round of loads, a few
 * tensor-core products for up to 8 rows at once, and the stores.
 *
 * The first multiplies slices of the streams apart, before the norm, which is only a factor. The second joins them as
 * it loads them. Many blocks of the first read the residual and the shares, so it is the second that changes them. */
#include "backend/cuda/matrix/hyper.cuh"
#include "backend/cuda/matrix/thin_copy.cuh"

enum {
    STREAMS = 4,
    WARPS = 10,
    THREADS = WARPS * WN_WARP,
    ROOM =
        WN_ROUND_UP(WARPS, 4) * WN_WARP, /* registers are dealt by four warps; half stay free for the kernel beside */
    TEAM = 8,
    STEP = 32, /* columns that four lanes hold of a row */

    WARP_COLUMNS = 4 * WN_WARP, /* of the first kernel, whose blocks take some tiles of 8 rows */
    SLICE = WARPS * WARP_COLUMNS,
    STREAM_SLICES = 2,
    SLICES = STREAMS * STREAM_SLICES,
    TILES = 3,
    MOST_LOW = WARPS * STEP,
};

/* What the slices of a row leave for the second kernel. All its blocks read all of `low`, which bounds it for several
 * rows; so that is bf16, as the activations will be. */
struct __align__(128) slice_sums {
    uint16_t low[SLICES][MOST_LOW];
    float inject[SLICES][8];
    float squares[STREAMS][STREAM_SLICES], shares[STREAMS]; /* the second are those of the write */
};

struct held_job {
    wn_hyper hyper;
    wn_matrix down, inject, up;
    slice_sums *sums; /* [rows] */
    int rows;
    unsigned
        squaring;  /* a bit for each member whose squares the first block of a slice adds up; the next has the next */
    unsigned pace; /* as in wn_thin_plan */
    float per_column; /* one over the width */
};

WN_DEVICE uint4 load_weights(const uint8_t *row, int column, bool wanted) {
    uint4 w = {};
    if (wanted)
        asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                     : "l"(row + column * 2), "l"(wn_evict_first()));
    return w;
}

/* Loads that wait for memory hold up all that follow on their multiprocessor, the running kernel's from shared memory
 * too. So warps, in turn, first ask L2 for so many columns of their rows. The last lets the next kernel start. */
WN_DEVICE void bring_to_l2(const held_job *job, const uint8_t *const rows[TILES], int columns) {
    enum { WARP_BYTES = TILES * 8 * WARP_COLUMNS * 2, ARRIVAL_CYCLES = 2200 };
    wn_await_clock(clock_now() + wn_warp() * WARP_BYTES * job->pace / 256);
    if (wn_warp() == WARPS - 1) wn_release_next();
    if (!job->pace) return;
    int own = wn_lane() % 4 * STEP;
    WN_EACH(i, TILES) {
        if (rows[i] && own < columns) wn_prefetch_line(rows[i] + own * 2);
    }
    wn_await_clock(clock_now() + ARRIVAL_CYCLES);
}

/* The order of columns within a product is free, so a lane's eight weights serve as its part of two right operands, and
 * the same eight inputs of member g as rows g and g + 8 of the left. Adds to that member's sums for rows 2t and 2t + 1.
 * For that, the middle two pairs of each eight inputs change places. */
struct pair_sums {
    float upper[4], lower[4];
};

WN_DEVICE void multiply_step(pair_sums *sums, uint4 x, uint4 weights) {
    const uint32_t left[4] = {x.x, x.y, x.z, x.w};
    wn_mma_bf16(sums->upper, left, weights.x, weights.y);
    wn_mma_bf16(sums->lower, left, weights.z, weights.w);
}

WN_DEVICE float2 total_of(const pair_sums *sums) {
    return {sums->upper[0] + sums->lower[2], sums->upper[1] + sums->lower[3]};
}

/* ---- Down and inject: a block for some tiles, a slice and a team ---- */

/* A member's inputs. Each warp narrows its own to bf16, over those of the residual. */
struct down_inputs {
    float4 residual[THREADS], y[THREADS];
    float padding[16]; /* which puts two members on different banks */
};

WN_DEVICE bool squares_member(const held_job *job, int member) {
    return job->squaring << blockIdx.x >> member & 1;
}

/* Where a thread's result goes, if it has one: a warp for each member, and a lane for each output. */
struct result_place {
    uint16_t *low;
    float *other;
};

WN_DEVICE result_place result_of(const held_job *job, int first_row, int members) {
    slice_sums *own = job->sums + first_row + wn_warp();
    int row = blockIdx.x * TILES * 8 + wn_lane(), low = job->hyper.low;
    if (wn_warp() >= members || wn_lane() > TILES * 8) return {};
    if (wn_lane() == TILES * 8) return {NULL, squares_member(job, wn_warp()) ? own->squares[0] + blockIdx.y : NULL};
    if (row < low) return {own->low[blockIdx.y] + row};
    return {NULL, row < low + 8 ? own->inject[blockIdx.y] + (row - low) : NULL};
}

/* Registers have room for one row's inputs beside the weights. Those of SEVERAL land in shared memory, all at once. */
template <bool SEVERAL>
static __global__ void __launch_bounds__(ROOM, 2) project_slices(const __grid_constant__ held_job job) {
    constexpr int BATCH = SEVERAL ? 2 : 1;
    __shared__ __align__(16) float warp_sums[TEAM][TILES * 8 + 1][12]; /* the last row has the squares */
    extern __shared__ down_inputs landed[];
    const wn_hyper *hyper = &job.hyper;
    int lane = wn_lane(), warp = wn_warp(), stream = blockIdx.y / STREAM_SLICES, low_tiles = hyper->low / 8;
    int first = blockIdx.y % STREAM_SLICES * SLICE + warp * WARP_COLUMNS, column = first + 4 * lane;
    int first_row = blockIdx.z * TEAM, members = min(job.rows - first_row, TEAM);
    bool inside = column < hyper->width;
    float4 gain = inside ? wn_load4(hyper->gain + stream * hyper->width + column) : float4{};
    const uint8_t *rows[TILES]; /* the warp's columns of the lane's rows, or NULL */
    WN_EACH(i, TILES) {
        int tile = blockIdx.x * TILES + i, row = (tile < low_tiles ? tile : tile - low_tiles) * 8 + lane / 4;
        const wn_matrix *matrix = tile < low_tiles ? &job.down : &job.inject;
        size_t start = (size_t)row * matrix->row_bytes + (stream * hyper->width + first) * 2;
        rows[i] = row < matrix->rows ? matrix->data + start : NULL;
    }
    bring_to_l2(&job, rows, hyper->width - first);
    uint4 weights[TILES][WARP_COLUMNS / STEP];
    WN_EACH(i, TILES) {
        WN_EACH(s, WARP_COLUMNS / STEP)
        weights[i][s] = load_weights(rows[i], s * STEP + lane % 4 * 8, rows[i] && first + s * STEP < hyper->width);
    }
    if (threadIdx.x == THREADS - 1 && blockIdx.z == 0) {
        unsigned bytes = job.up.rows * job.up.row_bytes, each = WN_ROUND_UP(WN_CEIL_DIV(bytes, gridDim.x * SLICES), 16);
        unsigned start = (blockIdx.x * SLICES + blockIdx.y) * each;
        if (start < bytes) wn_prefetch(job.up.data + start, min(each, bytes - start));
    }

    result_place result = SEVERAL ? result_place{} : result_of(&job, first_row, members);
    const float *residual = hyper->residual + wn_hyper_stream(hyper, first_row, stream) + column;
    const float *y = hyper->y + (size_t)first_row * hyper->width + column,
                *shares = hyper->y_shares + first_row * STREAMS + stream;
    float lane_share = 0;
    if (SEVERAL) {
        wn_await_inputs();
        WN_EACH(m, TEAM) {
            if (inside && m < members)
                wn_copy_async(&landed[m].residual[threadIdx.x], residual + m * STREAMS * hyper->width);
            if (inside && m < members && hyper->y) wn_copy_async(&landed[m].y[threadIdx.x], y + m * hyper->width);
        }
        wn_copy_commit();
        if (hyper->y && lane < members) lane_share = shares[lane * STREAMS];
        wn_copy_wait<0>();
    }
#pragma unroll 1
    for (int done = 0; done < members; done += BATCH) {
        if (!SEVERAL) wn_await_inputs();
        float4 values[BATCH] = {}, ys[BATCH] = {};
        float share[BATCH] = {};
        WN_EACH(i, BATCH) {
            int m = SEVERAL ? min(done + i, members - 1) : 0;
            if (inside) values[i] = SEVERAL ? landed[m].residual[threadIdx.x] : wn_load4(residual);
            if (inside && hyper->y) ys[i] = SEVERAL ? landed[m].y[threadIdx.x] : wn_load4(y);
            if (hyper->y) share[i] = SEVERAL ? __shfl_sync(WN_ALL_LANES, lane_share, m) : *shares;
        }
        if (SEVERAL) __syncwarp();
        WN_EACH(i, BATCH) {
            values[i] = wn_add_share(values[i], share[i], ys[i]);
            uint2 pairs = wn_pack_bf16(wn_times4(values[i], gain));
            uint32_t *to = (uint32_t *)&landed[done + i].residual[warp * WN_WARP + lane / 2] + lane % 2;
            to[0] = pairs.x, to[2] = pairs.y;
        }
        WN_EACH(i, BATCH) {
            if (!squares_member(&job, done + i)) continue;
            float sum = wn_warp_sum(wn_dot4(values[i], values[i]));
            if (lane == 0) warp_sums[done + i][TILES * 8][warp] = sum;
            if (threadIdx.x == 0 && done + i < members) job.sums[first_row + done + i].shares[stream] = share[i];
        }
    }
    __syncwarp();

    pair_sums sums[TILES] = {};
    WN_EACH(s, WARP_COLUMNS / STEP) {
        uint4 x = ((const uint4 *)landed[SEVERAL ? min(lane / 4, members - 1) : 0]
                       .residual)[warp * WN_WARP + 4 * s + lane % 4];
        WN_EACH(i, TILES) multiply_step(&sums[i], x, weights[i][s]);
    }
    WN_EACH(i, TILES) {
        float2 two = total_of(&sums[i]);
        float(*to)[12] = &warp_sums[lane / 4][8 * i + lane % 4 * 2];
        if (lane / 4 < members) to[0][warp] = two.x, to[1][warp] = two.y;
    }
    if (SEVERAL) result = result_of(&job, first_row, members);
    __syncthreads();
    if (!result.low && !result.other) return;
    static_assert(WARPS == 10, "as they are added here");
    const float4 *parts = (const float4 *)warp_sums[warp][lane];
    float4 a = parts[0], b = parts[1], c = parts[2];
    float sum = (((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w))) + (c.x + c.y);
    if (result.low) *result.low = (uint16_t)wn_pack_bf16(sum, 0);
    if (result.other) *result.other = sum;
}

/* ---- Up and mix: a warp for two columns of every stream, and a team ---- */

/* One over a stream's root mean square, and over the number of streams. */
WN_DEVICE float stream_scale(const held_job *job, float2 squares) {
    static_assert(STREAM_SLICES == 2, "as they are added here");
    float scale, mean = fmaf(squares.x + squares.y, job->per_column, job->hyper.epsilon);
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(scale) : "f"(mean));
    return scale * (1.0f / STREAMS);
}

/* Of stream lane % STREAMS. */
WN_DEVICE float2 load_squares(const slice_sums *sums) {
    return *(const float2 *)sums->squares[wn_lane() % STREAMS];
}

/* Products with the whole normed residual, from `slice(which, column)`. Each four lanes have the same row. */
template <int COLUMNS, typename SLICE> WN_DEVICE void join(float out[COLUMNS], float own_scale, SLICE slice) {
    WN_EACH(s, STREAMS) {
        float scale = __shfl_sync(WN_ALL_LANES, own_scale, s, STREAMS);
        WN_EACH(c, COLUMNS) out[c] = fmaf(scale, slice(2 * s, c) + slice(2 * s + 1, c), s ? out[c] : 0);
    }
}

/* A warp for each member. */
WN_DEVICE void write_shares(const held_job *job, int row) {
    const slice_sums *sums = job->sums + row;
    wn_release_next();
    if (row >= job->rows || wn_warp() >= TEAM) return;
    wn_await_inputs();
    float slices[SLICES], logit;
    WN_EACH(i, SLICES) slices[i] = sums->inject[i][wn_lane() % STREAMS];
    join<1>(&logit, stream_scale(job, load_squares(sums)), [&](int which, int) { return slices[which]; });
    if (wn_lane() < STREAMS) job->hyper.shares[row * STREAMS + wn_lane()] = 2 * wn_sigmoid(logit);
}

/* A member's activations, as bf16; the padding puts two members on different banks. */
typedef uint16_t mix_memory[MOST_LOW + 32];

/* A last block, which has no columns, writes the shares. On Hopper, the weights are in L2 by now. */
template <bool SEVERAL>
static __global__ void __launch_bounds__(ROOM, 2) mix_slices(const __grid_constant__ held_job job) {
    enum { STEPS = MOST_LOW / STEP, COLUMNS = SEVERAL ? 4 : 1 }; /* a thread's; so many members are joined at once */
    extern __shared__ __align__(16) mix_memory low[];            /* [TEAM] */
    const wn_hyper *hyper = &job.hyper;
    int lane = wn_lane(), first_row = blockIdx.y * TEAM, members = min(job.rows - first_row, TEAM);
    if (blockIdx.x == gridDim.x - 1 && hyper->shares) return write_shares(&job, first_row + wn_warp());

    int column = 2 * wn_grid_warp(), stream = lane % 4, member = min(lane / 4, members - 1);
    bool inside = column < hyper->width, mixes = inside && lane / 4 < members;
    float2 gain = inside ? *(const float2 *)(hyper->gain + stream * hyper->width + column) : float2{};
    wn_release_next();
    uint4 weights[STEPS]; /* row 2s + c of the tile is column c of stream s */
    const uint8_t *from =
        job.up.data + (size_t)(lane / 8 * hyper->width + column + lane / 4 % 2) * job.up.row_bytes + lane % 4 * 16;
    WN_EACH(s, STEPS) weights[s] = load_weights(from, s * STEP, inside && s * STEP < hyper->low);

    const slice_sums *own = job.sums + first_row + member;
    unsigned x_at = (first_row + member) * hyper->width + (inside ? column : 0);
    unsigned residual_at = x_at + ((first_row + member) * (STREAMS - 1) + stream) * hyper->width;
    unsigned first = threadIdx.x * COLUMNS % MOST_LOW;
    float2 value, y = {}, squares;
    float share;
    auto load_own = [&] {
        value = *(const float2 *)(hyper->residual + residual_at);
        if (hyper->y) y = *(const float2 *)(hyper->y + x_at);
        squares = load_squares(own), share = own->shares[stream];
    };
    int done = 0;
#pragma unroll 1
    do {
        int joined = SEVERAL ? done + threadIdx.x * COLUMNS / MOST_LOW : 0;
        const slice_sums *sums = job.sums + first_row + min(joined, members - 1);
        wn_await_inputs();
        uint32_t pairs[SLICES][2];
        WN_EACH(i, SLICES) {
            if (SEVERAL)
                read_words<2, 8>(pairs[i], sums->low[i] + first);
            else
                pairs[i][0] = sums->low[i][first];
        }
        load_own();
        float activated[COLUMNS];
        join<COLUMNS>(activated, stream_scale(&job, SEVERAL ? load_squares(sums) : squares), [&](int which, int c) {
            float2 two = wn_widen_bf16(pairs[which][c / 2]);
            return c % 2 ? two.y : two.x;
        });
        WN_EACH(c, COLUMNS) activated[c] = first < hyper->low ? wn_silu(activated[c]) : 0;
        uint16_t *to = &low[joined][(first & ~6) | (first & 2) << 1 | (first & 4) >> 1];
        if constexpr (SEVERAL) {
            WN_EACH(i, 2) * (uint32_t *)(to + 4 * i) = wn_pack_bf16(activated[2 * i], activated[2 * i + 1]);
        } else {
            *to = (uint16_t)wn_pack_bf16(activated[0], 0);
        }
    } while ((done += COLUMNS) < members);
    __syncthreads();

    pair_sums gates[2] = {};
    const uint4 *x = (const uint4 *)low[SEVERAL ? member : 0] + lane % 4;
    WN_EACH(s, STEPS) multiply_step(&gates[s % 2], x[4 * s], weights[s]);
    value = {value.x + __fmul_rn(share, y.x), value.y + __fmul_rn(share, y.y)};
    if (mixes && hyper->y) *(float2 *)(hyper->residual + residual_at) = value;
    float scale = stream_scale(&job, squares);
    float2 even = total_of(&gates[0]), odd = total_of(&gates[1]);
    float2 mixed = {wn_warp_sum<STREAMS>(__fmul_rn(value.x * gain.x * scale, wn_sigmoid(even.x + odd.x))),
                    wn_warp_sum<STREAMS>(__fmul_rn(value.y * gain.y * scale, wn_sigmoid(even.y + odd.y)))};
    if (mixes && stream == 0) *(float2 *)(hyper->x + x_at) = mixed;
}

bool wn_hyper_fits_registers(const wn_step *step, const wn_hyper_read_op *op) {
    return ((const wn_cuda *)step->backend)->matrix->held_hyper && op->write.streams == STREAMS &&
           op->write.width <= STREAM_SLICES * SLICE && op->down.rows <= MOST_LOW && op->down.type == WN_BF16 &&
           op->up.type == WN_BF16 && (!op->inject.data.buffer || op->inject.type == WN_BF16);
}

void wn_held_hyper_read(const wn_step *caller, const wn_hyper_read_op *op) {
    wn_step step = *caller;
    held_job job = {wn_hyper_of(op), wn_matrix_of(&step, &op->down), wn_optional_matrix_of(&step, &op->inject),
                    wn_matrix_of(&step, &op->up)};
    job.sums = (slice_sums *)wn_scratch_take(&step, (size_t)step.rows * sizeof(slice_sums));
    if (!wn_step_proceed(&step)) return;
    wn_cuda *cuda = wn_cuda_of(step.backend);
    job.rows = step.rows, job.pace = cuda->matrix->pace, job.per_column = 1.0f / job.hyper.width;
    int teams = WN_CEIL_DIV(step.rows, TEAM), injects = job.inject.rows > 0;
    size_t landing = step.rows > 1 ? WN_MIN(step.rows, TEAM) : 0;
    int across = WN_CEIL_DIV(job.hyper.low / 8 + injects, TILES);
    for (int member = 0; member < TEAM; member += across) job.squaring |= 1u << member;
    wn_launch(
        cuda,
        wn_grid(dim3(across, SLICES, teams), THREADS, (landing ? WN_ROUND_UP(landing, 2) : 1) * sizeof(down_inputs)),
        "project_slices", step.rows == 1 ? project_slices<false> : project_slices<true>, job);
    wn_grid grid(dim3(WN_CEIL_DIV(job.hyper.width, 2 * WARPS) + injects, teams), THREADS, TEAM * sizeof(mix_memory));
    if (cuda->dependent_launch && teams == 1 && (int)grid.blocks.x <= cuda->multiprocessors)
        grid.blocks.x = cuda->multiprocessors, grid.shared_bytes = WN_MAX(grid.shared_bytes, wn_over_half_shared(cuda));
    wn_launch(cuda, grid, "mix_slices", step.rows == 1 ? mix_slices<false> : mix_slices<true>, job);
}
