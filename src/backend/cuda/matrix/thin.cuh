/* The one kernel behind every product of a decode step.
 *
 * A block multiplies a few "tiles" of 8 weight rows by a "team" of up to 8 rows of the step. It copies the tiles'
 * packed bytes to shared memory before it waits for the kernel ahead of it, then the team's inputs as bf16. The warps
 * of a tile take its slices in turn, and their sums are added in order. The number of those warps depends on shapes
 * alone, and tensor cores treat each row alike, so a row's result depends on no other row.
 *
 * A JOB is a struct with a `wn_thin_plan plan`, a constant IN_FLIGHT (the inputs that a thread loads at once) and:
 *
 *     bool begin(job, wn_thin_block *)             may change the team; false ends the block
 *     wn_matrix tile(job, block, index)            the tile's rows, of which there may be none
 *     void staged(job, block)                      the last thing before the wait, for prefetching
 *     float4 input(job, block, member, column)
 *     void finish(job, block)                      reads wn_thin_sum and writes the results */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_CUH

#include "backend/cuda/matrix/products.cuh"
#include "backend/cuda/mma.cuh"

enum { WN_TILE_ROWS = 8, WN_TEAM = 8, WN_THIN_MAX_THREADS = 512 };

/* One matrix of a launch. */
struct wn_thin_part {
    wn_matrix matrix;
    int first_block;
    int split_shift;  /* 1 << split_shift warps share a tile */
    int tiles;        /* in a block */
    int chunk, pitch; /* the slices that shared memory holds at a time, and the bytes for a row of them */
};

struct wn_thin_plan {
    wn_thin_part parts[WN_MAX_PRODUCTS];
    int count, cols;
    int rows, teams;
    int warps, blocks;            /* blocks for each team */
    int input_pitch, input_bytes; /* shared memory: the sums, the inputs, then the weights */
    int shared_bytes;
};

/* What a launch is for. Tiles come in `bundle`s that must share a block, and rows of the matrices in `repeats`, each a
 * further block. If `paired`, the bundle is a tile each of the first two matrices. */
struct wn_thin_shape {
    const wn_matrix *matrices;
    int count, cols, bundle, repeats;
    bool paired;
};

wn_thin_plan wn_thin_make_plan(const wn_step *step, wn_thin_shape shape);

struct wn_thin_block {
    int index, team; /* `index` counts within the part */
    int part;
    int members;       /* rows in the team */
    int first_column;  /* of the weights */
    const int *listed; /* the team's rows, or NULL for those from team * WN_TEAM */
    wn_expert_slot slot;
    float *sums; /* [warps][WN_TEAM][WN_TILE_ROWS], the start of the dynamic shared memory */
    int tiles, split_shift;
};

/* The tile that starts at row `first`, which may be past the last. */
WN_DEVICE wn_matrix wn_thin_rows(wn_matrix matrix, int first) {
    matrix.data += (size_t)first * matrix.row_bytes;
    matrix.rows = min(matrix.rows - first, WN_TILE_ROWS);
    return matrix;
}

WN_DEVICE int wn_thin_member(const wn_thin_block *block, int member) {
    return block->listed ? block->listed[member] : block->team * WN_TEAM + member;
}

WN_DEVICE float wn_thin_sum(const wn_thin_block *block, int tile, int member, int row) {
    const float *sums = block->sums + ((tile << block->split_shift) * WN_TEAM + member) * WN_TILE_ROWS + row;
    float sum = 0;
#pragma unroll 4
    for (int split = 0; split < 1 << block->split_shift; split++) sum += sums[split * WN_TEAM * WN_TILE_ROWS];
    return sum;
}

/* Asks L2 for bytes that will soon be read. */
WN_DEVICE void wn_prefetch(const void *start, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
    unsigned skew = (unsigned)(uintptr_t)start % 16;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((const uint8_t *)start - skew),
                 "r"(WN_ROUND_UP(bytes + skew, 16)));
#endif
}

/* ---- A warp's share of a chunk ---- */

struct thin_work {
    const uint8_t *weights;  /* the lane's row, from the block that holds the chunk's first group */
    const uint8_t *inputs;   /* the team's */
    unsigned first, last;    /* the chunk's groups, counted from that block */
    int slice, slices, step; /* the warp takes every step-th slice */
    int members, input_pitch;
};

/* Lane 4r + t unpacks group t of row r. The order of columns within a product is free, so that group serves as the
 * lane's part of 8 B operands as it lies. Four words of the same columns of member r serve as A for two of them: the
 * upper half of one result is wanted, and the lower half of the other. */
template <wn_type TYPE> WN_DEVICE void multiply_bf16(const thin_work *work, float upper[4], float lower[4]) {
    unsigned lane = threadIdx.x % WN_WARP;
    const uint8_t *inputs = work->inputs + lane / 4 * work->input_pitch + lane % 4 * 16;
    uint32_t x[4][4] = {};
#pragma unroll 1
    for (int slice = work->slice; slice < work->slices; slice += work->step) {
        uint32_t pairs[16];
        wn_unpack_bf16<TYPE>(work->weights, min(work->first + 4 * slice + lane % 4, work->last), pairs);
        WN_EACH(i, 4) {
            if (lane / 4 < work->members) read_words<4, 16>(x[i], inputs + slice * WN_SLICE * 2 + i * 64);
            wn_mma_bf16(upper, x[i], pairs[4 * i], pairs[4 * i + 2]);
            wn_mma_bf16(lower, x[i], pairs[4 * i + 1], pairs[4 * i + 3]);
        }
    }
}

/* Leaves the sums where multiply_bf16 does. */
WN_DEVICE void multiply_f32(int type, const thin_work *work, float upper[4]) {
    unsigned lane = threadIdx.x % WN_WARP;
    for (int slice = work->slice; slice < work->slices; slice += work->step) {
        float values[WN_GROUP];
        wn_unpack_f32(type, work->weights, min(work->first + 4 * slice + lane % 4, work->last), values);
#pragma unroll 1
        for (int member = 0; member < work->members; member++) {
            const float *x = (const float *)(work->inputs + member * work->input_pitch) + slice * WN_SLICE;
            float sum = 0;
            WN_EACH(i, WN_GROUP / 4) {
                float4 four = wn_load4(x + 16 * i + lane % 4 * 4);
                const float *w = values + 4 * i;
                sum = fmaf(w[3], four.w, fmaf(w[2], four.z, fmaf(w[1], four.y, fmaf(w[0], four.x, sum))));
            }
            sum = wn_warp_sum<4>(sum);
            WN_EACH(i, 2) {
                float of_row = __shfl_sync(WN_ALL_LANES, sum, 4 * (lane % 4 * 2 + i));
                if (lane / 4 == member) upper[i] += of_row;
            }
        }
    }
}

/* ---- Staging ---- */

/* Bytes `start` to `end` of the tile's rows, which its warps take in turn. */
WN_DEVICE void stage_weights(const wn_matrix *tile, uint8_t *staged, int pitch, int split, int splits, unsigned start,
                             unsigned end) {
#pragma unroll 1
    for (int row = split; row < tile->rows; row += splits) {
        const uint8_t *from = tile->data + (size_t)row * tile->row_bytes + start;
        unsigned skew = (unsigned)(uintptr_t)from % 16;
#pragma unroll 1
        for (unsigned at = threadIdx.x % WN_WARP * 16; at < skew + end - start; at += WN_WARP * 16)
            wn_copy_async(staged + row * pitch + at, from - skew + at);
    }
    wn_copy_commit();
}

/* A warp loads a slice of a member at a time. Within a slice, the groups' 16-byte pieces alternate, so that the four
 * lanes of a row read adjacent ones. Columns past the last are zeros. */
template <bool PRECISE, typename JOB>
WN_DEVICE void stage_inputs(const JOB *job, const wn_thin_block *block, uint8_t *staged, int first_slice, int slices) {
    const wn_thin_plan *plan = &job->plan;
    unsigned lane = threadIdx.x % WN_WARP, reciprocal = 0xffffu / slices + 1;
    int count = block->members * slices;
    staged += PRECISE ? lane % 8 * 64 + lane / 8 * 16 : lane / 2 % 4 * 64 + lane / 8 * 16 + lane % 2 * 8;
#pragma unroll 1
    for (int first = threadIdx.x / WN_WARP; first < count; first += JOB::IN_FLIGHT * plan->warps) {
        float4 loaded[JOB::IN_FLIGHT];
        int place[JOB::IN_FLIGHT];
        WN_EACH(i, JOB::IN_FLIGHT) {
            int item = first + i * plan->warps, member = item * reciprocal >> 16, slice = item - member * slices;
            int column = (first_slice + slice) * WN_SLICE + 4 * lane;
            place[i] = member * plan->input_pitch + slice * WN_SLICE * (PRECISE ? 4 : 2);
            loaded[i] = float4{};
            if (item < count && column < plan->cols) loaded[i] = input(job, block, member, column);
        }
        WN_EACH(i, JOB::IN_FLIGHT) {
            if (first + i * plan->warps >= count) break;
            if (PRECISE)
                wn_store4((float *)(staged + place[i]), loaded[i]);
            else
                wn_store4((uint16_t *)(staged + place[i]), loaded[i]);
        }
    }
}

/* ---- The kernel ---- */

WN_DEVICE wn_thin_block locate_block(const wn_thin_plan *plan, float *sums) {
    wn_thin_block block = {};
    block.index = blockIdx.x / plan->teams; /* teams that read the same weights run together */
    block.team = blockIdx.x % plan->teams;
    WN_EACH(i, WN_MAX_PRODUCTS - 1) block.part += i + 1 < plan->count && block.index >= plan->parts[i + 1].first_block;
    const wn_thin_part *part = &plan->parts[block.part];
    block.index -= part->first_block;
    block.members = min(plan->rows - block.team * WN_TEAM, WN_TEAM);
    block.sums = sums, block.tiles = part->tiles, block.split_shift = part->split_shift;
    return block;
}

template <bool PRECISE, typename JOB>
static __global__ void __launch_bounds__(WN_THIN_MAX_THREADS, PRECISE ? 1 : 2)
    thin_product(const __grid_constant__ JOB job) {
    extern __shared__ float4 thin_memory[];
    wn_thin_block block = locate_block(&job.plan, (float *)thin_memory);
    if (!begin(&job, &block)) return;

    const wn_thin_part *part = &job.plan.parts[block.part];
    int warp = threadIdx.x / WN_WARP, lane = threadIdx.x % WN_WARP, splits = 1 << block.split_shift;
    int split = warp & (splits - 1), groups = job.plan.cols / WN_GROUP, slices = WN_CEIL_DIV(groups, 4);
    wn_matrix rows = tile(&job, &block, warp >> block.split_shift);
    uint8_t *inputs = (uint8_t *)(block.sums + job.plan.warps * WN_TEAM * WN_TILE_ROWS);
    uint8_t *weights = inputs + job.plan.input_bytes + (warp >> block.split_shift) * WN_TILE_ROWS * part->pitch;
    float upper[4] = {}, lower[4] = {};

    for (int slice = 0; slice < slices; slice += part->chunk) {
        int count = min(part->chunk, slices - slice);
        unsigned first = block.first_column / WN_GROUP + 4 * slice,
                 last = first + min(4 * count, groups - 4 * slice) - 1;
        unsigned start = wn_block_start(&rows, first), end = wn_block_end(&rows, last);
        const uint8_t *own = rows.data + (size_t)(lane / 4) * rows.row_bytes + start;
        if (slice > 0) __syncthreads();
        stage_weights(&rows, weights, part->pitch, split, splits, start, end);
        if (slice + count < slices && split == 0 && lane % 4 == 0 && lane / 4 < rows.rows) {
            unsigned next_last = last + min(4 * part->chunk, groups - 4 * (slice + count));
            wn_prefetch(own, wn_block_end(&rows, next_last) - start);
        }
        if (slice == 0) {
            staged(&job, &block);
            wn_await_inputs();
            wn_release_next();
        }
        stage_inputs<PRECISE>(&job, &block, inputs, slice, count);
        wn_copy_wait<0>();
        __syncthreads();

        unsigned origin = wn_block_group(&rows, first);
        thin_work work = {weights + lane / 4 * part->pitch + (unsigned)(uintptr_t)own % 16,
                          inputs,
                          first - origin,
                          last - origin,
                          (split - slice) & (splits - 1),
                          rows.rows > 0 ? count : 0,
                          splits,
                          block.members,
                          job.plan.input_pitch};
        if constexpr (PRECISE) {
            multiply_f32(rows.type, &work, upper);
        } else {
            switch (rows.type) {
#define MULTIPLY(name, id, values, bytes) \
    case WN_##name: multiply_bf16<WN_##name>(&work, upper, lower); break;
                WN_WEIGHT_TYPES(MULTIPLY)
#undef MULTIPLY
            }
        }
    }
    ((float2 *)block.sums)[threadIdx.x] = make_float2(upper[0] + lower[2], upper[1] + lower[3]);
    __syncthreads();
    finish(&job, &block);
}

/* `layers` is the grid's second dimension, which only the job reads. */
template <typename JOB> static void wn_thin_launch(const wn_step *step, const JOB *job, int layers = 1) {
    wn_cuda *cuda = wn_cuda_of(step->backend);
    const wn_thin_plan *plan = &job->plan;
    wn_grid grid(dim3(plan->blocks * plan->teams, layers), plan->warps * WN_WARP, plan->shared_bytes);
    if (cuda->backend.precise)
        WN_LAUNCH(cuda, grid, (thin_product<true, JOB>), *job);
    else
        WN_LAUNCH(cuda, grid, (thin_product<false, JOB>), *job);
}

#endif
