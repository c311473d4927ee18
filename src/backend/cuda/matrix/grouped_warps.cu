/* The grouped product for any card. A block has one task, and each of its warps copies its own rows. */
#include "backend/cuda/matrix/grouped.cuh"

enum { MAX_WARPS = 8, FIXED_BYTES = 2 * WN_SLICE_BYTES + 2 * WN_BATCH * sizeof(int) };

/* Where a block is in its work. */
struct cursor {
    int panel, slice;
};

WN_DEVICE int lane_place(int panel) {
    return panel * (blockDim.x / 4) + threadIdx.x / 4;
}

/* Starts copying a slice of the lane's rows, with the three lanes that share them, unless it is there already. */
WN_DEVICE void stage_weights(const wn_grouped_job *job, const uint8_t *const data[2], cursor at, uint8_t *staged,
                             unsigned skews[4]) {
    const uint8_t *from[4];
    unsigned first = 4 * at.slice, own = threadIdx.x % 4 * 16, ends[4], most = 0;
    WN_EACH(half, 2) {
        const wn_matrix *matrix = &job->matrices[half];
        unsigned start = wn_block_start(matrix, first),
                 row = min(wn_place_row(job, lane_place(at.panel), half), matrix->rows - 2);
        unsigned bytes = wn_block_end(matrix, min(first + 3, job->groups - 1)) - start;
        bool wanted = wn_block_group(matrix, first) == first;
        most = max(most, wanted ? bytes + 15 : 0);
        WN_EACH(i, 2) {
            int r = 2 * half + i;
            from[r] = data[half] + ((row + i) * matrix->row_bytes + start);
            skews[r] = (unsigned)(uintptr_t)from[r] % 16;
            from[r] += (int)(own - skews[r]);
            ends[r] = wanted ? skews[r] + bytes : 0;
        }
    }
#pragma unroll 1
    for (unsigned byte = 0; byte < most; byte += 64) {
        WN_EACH(r, 4) {
            if (byte + own < ends[r]) wn_copy_async(staged + r * 8 * job->pitch + byte + own, from[r] + byte);
        }
    }
    wn_copy_commit();
}

/* A thread copies from every 16th member, so those are adjacent in the table of their rows. */
WN_DEVICE int table_place(int member) {
    return member % 16 * 8 + member / 16;
}

/* Starts copying a slice of the batch's rows of x. */
WN_DEVICE void stage_inputs(const wn_grouped_job *job, const int *table, int count, int slice, uint8_t *stage) {
    unsigned piece = threadIdx.x % 16, row_bytes = job->slices * WN_SLICE * 2;
    const uint8_t *from = (const uint8_t *)job->x + (slice * WN_SLICE * 2 + piece * 16);
#pragma unroll 1
    for (int first = threadIdx.x / 16; first < 16; first += blockDim.x / 16) {
        uint8_t *to = stage + piece / 8 * WN_HALF_SLICE_BYTES + first * 128 + (piece ^ first) % 8 * 16;
        uint32_t rows[WN_BATCH / 16];
        read_words<WN_BATCH / 16, 16>(rows, table + table_place(first));
        WN_EACH(i, WN_BATCH / 16) {
            if (16 * i < count - first) wn_copy_async(to + 16 * i * 128, from + (size_t)rows[i] * row_bytes);
        }
    }
    wn_copy_commit();
}

WN_DEVICE void unpack_weights(const wn_grouped_job *job, const uint8_t *staged, const unsigned skews[4], int slice,
                              uint32_t a[2][8][4]) {
    WN_EACH(half, 2) {
        const wn_matrix *matrix = &job->matrices[half];
        unsigned group = min(4 * slice + threadIdx.x % 4, job->groups - 1) - wn_block_group(matrix, 4 * slice);
        const uint8_t *rows[2];
        WN_EACH(i, 2) rows[i] = staged + (2 * half + i) * 8 * job->pitch + skews[2 * half + i];
        switch (matrix->type) {
#define UNPACK(name, id, values, bytes) \
    case WN_##name: wn_unpack_operands<WN_##name>(rows, group, wn_codebook(WN_##name), a[half]); break;
            WN_WEIGHT_TYPES(UNPACK)
#undef UNPACK
        default: __builtin_unreachable();
        }
    }
}

WN_DEVICE void multiply(float sums[2][WN_BATCH / 8][4], const uint32_t a[2][8][4], const uint8_t *stage, int count) {
    unsigned lane = threadIdx.x % WN_WARP;
    WN_EACH(unit, WN_BATCH / 16) {
        if (16 * unit >= count) break;
        WN_EACH(k, 8) {
            unsigned row = 16 * unit + lane / 16 * 8 + lane % 8, piece = k % 4 * 2 + lane / 8 % 2;
            uint32_t b[4];
            wn_load_matrices(b, stage + k / 4 * WN_HALF_SLICE_BYTES + row * 128 + (piece ^ lane % 8) * 16);
            WN_EACH(i, 4) wn_mma_bf16(sums[i / 2][2 * unit + i % 2], a[i / 2][k], b[i % 2 * 2], b[i % 2 * 2 + 1]);
        }
    }
}

/* Unlike __syncthreads, warps may reach it by different paths. */
WN_DEVICE void meet(void) {
    asm volatile("barrier.sync 0;" ::: "memory");
}

/* The first four warps unpack before each barrier and the others after it, so that one set has the tensor cores while
 * the other unpacks. */
static __global__ void __launch_bounds__(MAX_WARPS *WN_WARP, 1)
    multiply_by_warps(const __grid_constant__ wn_grouped_job job) {
    extern __shared__ __align__(1024) uint8_t memory[];
    int *rows = (int *)(memory + 2 * WN_SLICE_BYTES), *choices = rows + WN_BATCH;
    uint8_t *staged = memory + FIXED_BYTES + (threadIdx.x / WN_WARP * 32 + threadIdx.x % WN_WARP / 4) * job.pitch;
    wn_kernel_begin();
    const wn_choice_batch own = job.batches[blockIdx.y];
    if (own.count == 0) return;
    const uint8_t *data[2] = {wn_half_data(&job, &own.slot, 0), wn_half_data(&job, &own.slot, 1)};
    for (int i = threadIdx.x; i < own.count; i += blockDim.x) {
        choices[i] = job.sorted[own.first + i];
        rows[table_place(i)] = job.gated ? choices[i] / job.used : own.first + i;
    }
    cursor at = {(int)blockIdx.x * job.task_panels, 0};
    int end = min(at.panel + job.task_panels, job.panels);
    bool early = threadIdx.x < 4 * WN_WARP;
    unsigned skews[4];
    stage_weights(&job, data, at, staged, skews);
    __syncthreads();
    stage_inputs(&job, rows, own.count, 0, memory);

    for (int stage = 0; at.panel < end;) {
        float sums[2][WN_BATCH / 8][4] = {};
        do {
            cursor next = at.slice + 1 < job.slices ? cursor{at.panel, at.slice + 1} : cursor{at.panel + 1, 0};
            int next_count = next.panel < end ? own.count : 0;
            uint8_t *next_stage = memory + (stage ^ 1) * WN_SLICE_BYTES;
            uint32_t a[2][8][4];
            if (!early) wn_copy_wait<0>(), meet(), stage_inputs(&job, rows, next_count, next.slice, next_stage);
            wn_copy_wait<1>(); /* the newest group is of x */
            __syncwarp();
            unpack_weights(&job, staged, skews, at.slice, a);
            __syncwarp();
            if (early) wn_copy_wait<0>();
            if (next_count) stage_weights(&job, data, next, staged, skews);
            if (early) meet(), stage_inputs(&job, rows, next_count, next.slice, next_stage);
            multiply(sums, a, memory + stage * WN_SLICE_BYTES, own.count);
            at = next, stage ^= 1;
        } while (at.slice > 0);
        wn_write_panel(&job, own.first, own.count, choices, lane_place(at.panel - 1), sums);
    }
}

/* Wide types leave room for fewer warps. */
void wn_multiply_by_warps(wn_cuda *cuda, wn_grouped_job job) {
    int warps = MAX_WARPS;
    for (const wn_matrix &m : job.matrices) {
        int bytes = WN_CEIL_DIV(4, 1 << m.block_shift) * m.block_bytes;
        job.pitch = WN_MAX(job.pitch, wn_staged_pitch(m.block_bytes, bytes));
    }
    while (warps > 1 && FIXED_BYTES + (size_t)warps * 32 * job.pitch > cuda->shared_limit) warps /= 2;
    dim3 blocks(wn_cut_panels(&job, warps), job.batch_limit);
    WN_LAUNCH(cuda, wn_grid(blocks, warps * WN_WARP, FIXED_BYTES + warps * 32 * job.pitch), multiply_by_warps, job);
}
