/* The experts of many rows, as grouped products.
 *
 * The choices are sorted by expert and cut into "batches" of up to 128. A block multiplies one batch by "panels" of its
 * expert's rows, 32 rows a warp, one slice at a time. A warp copies its own rows' packed bytes to shared memory and
 * unpacks them straight into A operands: lane 4r + t takes group t of four rows. That puts pair p of group t at place
 * 4p + t of the slice, so the activations are stored in that "woven" order, as bf16, with zeros up to a whole slice. */
#include "backend/cuda/matrix/products.cuh"
#include "backend/cuda/matrix/wgmma.cuh"

enum {
    BATCH = 128,
    BATCH_UNIT = 32,
    MAX_WARPS = 8,
    HALF_BYTES = BATCH * WN_SLICE, /* half a slice of a batch: rows of 128 bytes */
    STAGE_BYTES = 2 * HALF_BYTES,
    FIXED_BYTES = 2 * STAGE_BYTES + 2 * BATCH * sizeof(int),
    SLICES_PER_BLOCK = 25, /* about; enough to hide a block's start */
};

/* The column, within its row, of a woven pair's first value. */
WN_DEVICE unsigned woven_column(unsigned place) {
    return place / 64 * WN_SLICE + place % 4 * WN_GROUP + place % 64 / 4 * 2;
}

/* A thread for every 4 pairs. */
static __global__ void weave_rows(const float *x, int rows, int cols, int stride, uint16_t *woven) {
    wn_kernel_begin();
    size_t row = wn_item() / (stride / 8);
    if (row >= (size_t)rows) return;
    uint32_t pairs[4];
    WN_EACH(i, 4) {
        int column = woven_column(wn_item() % (stride / 8) * 4 + i);
        float2 two = column < cols ? *(const float2 *)(x + row * cols + column) : float2{};
        pairs[i] = wn_pack_bf16(two.x, two.y);
    }
    ((uint4 *)woven)[wn_item()] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

/* ---- Sorting ---- */

struct batch {
    wn_expert_slot slot;
    int first, count; /* within the sorted choices; a spare batch has none */
};

/* The sum of `value` over the threads before this one, and over all. */
WN_DEVICE int sum_before(int value, int *total) {
    __shared__ int warp_sums[WN_WARP];
    int lane = threadIdx.x % WN_WARP, warp = threadIdx.x / WN_WARP, through = value;
    for (int step = 1; step < WN_WARP; step *= 2) {
        int earlier = __shfl_up_sync(WN_ALL_LANES, through, step);
        if (lane >= step) through += earlier;
    }
    __syncthreads();
    if (lane == WN_WARP - 1) warp_sums[warp] = through;
    __syncthreads();
    *total = __reduce_add_sync(WN_ALL_LANES, warp_sums[lane]);
    return through - value + __reduce_add_sync(WN_ALL_LANES, lane < warp ? warp_sums[lane] : 0);
}

/* Each block counts all the choices, a thread for each expert, and then places its own share of them. The order within
 * an expert depends on timing, but a choice's result does not depend on its place. */
static __global__ void __launch_bounds__(WN_MAX_EXPERTS)
    sort_choices(const int32_t *choices, int count, const wn_expert_slot *slots, int *sorted, batch *batches,
                 int batch_limit) {
    __shared__ int earlier[WN_MAX_EXPERTS], later[WN_MAX_EXPERTS];
    int expert = threadIdx.x, share = WN_CEIL_DIV(count, gridDim.x), start = blockIdx.x * share, total;
    earlier[expert] = later[expert] = 0;
    wn_kernel_begin();
    __syncthreads();
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += WN_MAX_EXPERTS) atomicAdd((i < start ? earlier : later) + choices[i], 1);
    __syncthreads();
    int own = earlier[expert] + later[expert], first = sum_before(own, &total);
    earlier[expert] += first;
    __syncthreads();
    for (int i = start + threadIdx.x; i < min(start + share, count); i += WN_MAX_EXPERTS)
        sorted[atomicAdd(earlier + choices[i], 1)] = i;
    if (blockIdx.x > 0) return;

    wn_expert_slot slot = own ? slots[expert] : wn_expert_slot{};
    int pieces = slot.gate ? WN_CEIL_DIV(own, BATCH) : 0, place = sum_before(pieces, &total);
    int size = pieces ? WN_ROUND_UP(WN_CEIL_DIV(own, pieces), BATCH_UNIT) : 0;
    for (int i = 0; i < pieces; i++) batches[place + i] = {slot, first + i * size, min(size, own - i * size)};
    for (int i = total + threadIdx.x; i < batch_limit; i += WN_MAX_EXPERTS) batches[i] = {};
}

/* ---- The product ---- */

struct grouped_job {
    wn_matrix matrices[2]; /* for the two halves of a warp's rows: gate and up, or down twice */
    bool gated;            /* then x has a row for every `used` choices, and `out` is woven and sorted; else x is */
    float limit;
    int used, groups, slices;
    int panels, panels_per_block, pitch;
    const batch *batches;
    const int *sorted;
    const uint16_t *x;
    void *out;
};

/* Where a block is in its work. */
struct cursor {
    int panel, slice;
};

/* With a gate, a lane's rows make this woven pair of the output. Otherwise they make this four of it. */
WN_DEVICE int lane_place(int panel) {
    return panel * (blockDim.x / 4) + threadIdx.x / 4;
}

/* The first of the lane's two adjacent rows in one half. It may be past the last. */
WN_DEVICE int lane_row(const grouped_job *job, int panel, int half) {
    return job->gated ? woven_column(lane_place(panel)) : 4 * lane_place(panel) + 2 * half;
}

/* Starts copying a slice of the lane's rows, with the three lanes that share them, unless it is there already. */
WN_DEVICE void stage_weights(const grouped_job *job, const uint8_t *const data[2], cursor at, uint8_t *staged,
                             unsigned skews[4]) {
    const uint8_t *from[4];
    unsigned first = 4 * at.slice, own = threadIdx.x % 4 * 16, ends[4], most = 0;
    WN_EACH(half, 2) {
        const wn_matrix *matrix = &job->matrices[half];
        unsigned start = wn_block_start(matrix, first), row = min(lane_row(job, at.panel, half), matrix->rows - 2);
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

/* Starts copying a slice of the batch's rows of x, as wgmma.cuh lays them out. */
WN_DEVICE void stage_inputs(const grouped_job *job, const int *table, int count, int slice, uint8_t *stage) {
    unsigned piece = threadIdx.x % 16, row_bytes = job->slices * WN_SLICE * 2;
    const uint8_t *from = (const uint8_t *)job->x + (slice * WN_SLICE * 2 + piece * 16);
#pragma unroll 1
    for (int first = threadIdx.x / 16; first < 16; first += blockDim.x / 16) {
        uint8_t *to = stage + piece / 8 * HALF_BYTES + first * 128 + (piece ^ first) % 8 * 16;
        uint32_t rows[BATCH / 16];
        read_words<BATCH / 16, 16>(rows, table + table_place(first));
        WN_EACH(i, BATCH / 16) {
            if (16 * i < count - first) wn_copy_async(to + 16 * i * 128, from + (size_t)rows[i] * row_bytes);
        }
    }
    wn_copy_commit();
}

/* One half's two rows, as the A operands of a slice's 8 products. */
template <wn_type TYPE> WN_DEVICE void unpack_operands(const uint8_t *const rows[2], unsigned group, uint32_t a[8][4]) {
    WN_EACH(row, 2) {
        uint32_t pairs[16];
        wn_unpack_bf16<TYPE>(rows[row], group, pairs);
        WN_EACH(i, 16) a[i / 2][i % 2 * 2 + row] = pairs[i];
    }
}

WN_DEVICE void unpack_weights(const grouped_job *job, const uint8_t *staged, const unsigned skews[4], int slice,
                              uint32_t a[2][8][4]) {
    WN_EACH(half, 2) {
        const wn_matrix *matrix = &job->matrices[half];
        unsigned group = min(4 * slice + threadIdx.x % 4, job->groups - 1) - wn_block_group(matrix, 4 * slice);
        const uint8_t *rows[2];
        WN_EACH(i, 2) rows[i] = staged + (2 * half + i) * 8 * job->pitch + skews[2 * half + i];
        switch (matrix->type) {
#define UNPACK(name, id, values, bytes) \
    case WN_##name: unpack_operands<WN_##name>(rows, group, a[half]); break;
            WN_WEIGHT_TYPES(UNPACK)
#undef UNPACK
        default: __builtin_unreachable();
        }
    }
}

WN_DEVICE void multiply_by_warp(float sums[2][BATCH / 8][4], const uint32_t a[2][8][4], const uint8_t *stage,
                                int count) {
    unsigned lane = threadIdx.x % WN_WARP;
    WN_EACH(unit, BATCH / 16) {
        if (16 * unit >= count) break;
        WN_EACH(k, 8) {
            unsigned row = 16 * unit + lane / 16 * 8 + lane % 8, piece = k % 4 * 2 + lane / 8 % 2;
            uint32_t b[4];
            wn_load_matrices(b, stage + k / 4 * HALF_BYTES + row * 128 + (piece ^ lane % 8) * 16);
            WN_EACH(i, 4) wn_mma_bf16(sums[i / 2][2 * unit + i % 2], a[i / 2][k], b[i % 2 * 2], b[i % 2 * 2 + 1]);
        }
    }
}

#ifdef WN_HAS_WGMMA
template <int N> WN_DEVICE void multiply_by_warpgroup(float sums[2][BATCH / 8][4], uint32_t a[2][8][4], uint64_t b) {
    WN_EACH(i, 64) wn_wgmma_pin(&a[i / 32][i / 4 % 8][i % 4]);
    WN_EACH(i, N) wn_wgmma_pin(&sums[i % 2][i / 8][i / 2 % 4]);
    wn_begin_products();
    WN_EACH(k, 8) {
        WN_EACH(half, 2) wn_wgmma<N>(sums[half], a[half][k], b + (k / 4 * HALF_BYTES + k % 4 * 32) / 16);
    }
    wn_end_products();
    WN_EACH(i, N) wn_wgmma_pin(&sums[i % 2][i / 8][i / 2 % 4]);
}
#endif

template <bool WARPGROUPS>
WN_DEVICE void multiply(float sums[2][BATCH / 8][4], uint32_t a[2][8][4], const uint8_t *stage, int count) {
#ifdef WN_HAS_WGMMA
    if constexpr (WARPGROUPS) {
        uint64_t b = wn_describe_staged(*stage);
        if (count > 96) return multiply_by_warpgroup<128>(sums, a, b);
        if (count > 64) return multiply_by_warpgroup<96>(sums, a, b);
        if (count > 32) return multiply_by_warpgroup<64>(sums, a, b);
        return multiply_by_warpgroup<32>(sums, a, b);
    }
#endif
    multiply_by_warp(sums, a, stage, count);
}

/* Waits for all of the thread's copies, and lets the tensor cores see them after the next barrier. */
WN_DEVICE void settle_copies(void) {
    wn_copy_wait<0>();
#ifdef WN_HAS_WGMMA
    wn_publish_staged();
#endif
}

/* Unlike __syncthreads, warps may reach it by different paths. */
WN_DEVICE void meet(void) {
    asm volatile("barrier.sync 0;" ::: "memory");
}

WN_DEVICE void write_panel(const grouped_job *job, const batch *own, const int *choices, int panel,
                           float sums[2][BATCH / 8][4]) {
    int outputs = job->matrices[0].rows, place = lane_place(panel), first = threadIdx.x % 4 * 2;
    bool real = lane_row(job, panel, 0) < outputs;
    if (job->gated) {
        size_t stride = WN_ROUND_UP(outputs, WN_SLICE) / 2;
        uint32_t *out = (uint32_t *)job->out + (own->first + first) * stride + place;
        WN_EACH(i, BATCH / 4) {
            const float *gate = sums[0][i / 2] + i % 2, *up = sums[1][i / 2] + i % 2;
            int member = i / 2 * 8 + i % 2;
            if (first + member < own->count)
                out[member * stride] =
                    real ? wn_pack_bf16(wn_gated(gate[0], up[0], job->limit), wn_gated(gate[2], up[2], job->limit)) : 0;
        }
    } else if (real) {
        WN_EACH(i, BATCH / 4) {
            const float *low = sums[0][i / 2] + i % 2, *high = sums[1][i / 2] + i % 2;
            int member = i / 2 * 8 + i % 2;
            if (first + member < own->count) /* adding 0 keeps this order of registers from spreading to the loop */
                __stcs((float4 *)((float *)job->out + (size_t)choices[first + member] * outputs) + place,
                       make_float4(low[0] + 0.0f, low[2] + 0.0f, high[0] + 0.0f, high[2] + 0.0f));
        }
    }
}

/* The first four warps unpack before each barrier and the others after it, so that one set has the tensor cores while
 * the other unpacks. */
template <bool WARPGROUPS>
static __global__ void __launch_bounds__(MAX_WARPS *WN_WARP, 1)
    grouped_product(const __grid_constant__ grouped_job job) {
    extern __shared__ __align__(1024) uint8_t memory[];
    int *rows = (int *)(memory + 2 * STAGE_BYTES), *choices = rows + BATCH;
    uint8_t *staged = memory + FIXED_BYTES + (threadIdx.x / WN_WARP * 32 + threadIdx.x % WN_WARP / 4) * job.pitch;
    wn_kernel_begin();
    const batch own = job.batches[blockIdx.y];
    if (own.count == 0) return;
    const uint8_t *data[2] = {(const uint8_t *)wn_pointer(job.gated ? own.slot.gate : own.slot.down),
                              (const uint8_t *)wn_pointer(job.gated ? own.slot.up : own.slot.down)};
    for (int i = threadIdx.x; i < own.count; i += blockDim.x) {
        choices[i] = job.sorted[own.first + i];
        rows[table_place(i)] = job.gated ? choices[i] / job.used : own.first + i;
    }
    cursor at = {(int)blockIdx.x * job.panels_per_block, 0};
    int end = min(at.panel + job.panels_per_block, job.panels);
    bool early = threadIdx.x < 4 * WN_WARP;
    unsigned skews[4];
    stage_weights(&job, data, at, staged, skews);
    __syncthreads();
    stage_inputs(&job, rows, own.count, 0, memory);

    for (int stage = 0; at.panel < end;) {
        float sums[2][BATCH / 8][4] = {};
        do {
            cursor next = at.slice + 1 < job.slices ? cursor{at.panel, at.slice + 1} : cursor{at.panel + 1, 0};
            int next_count = next.panel < end ? own.count : 0;
            uint8_t *next_stage = memory + (stage ^ 1) * STAGE_BYTES;
            uint32_t a[2][8][4];
            if (!early) settle_copies(), meet(), stage_inputs(&job, rows, next_count, next.slice, next_stage);
            wn_copy_wait<1>(); /* the newest group is of x */
            __syncwarp();
            unpack_weights(&job, staged, skews, at.slice, a);
            __syncwarp();
            if (early) settle_copies();
            if (next_count) stage_weights(&job, data, next, staged, skews);
            if (early) meet(), stage_inputs(&job, rows, next_count, next.slice, next_stage);
            multiply<WARPGROUPS>(sums, a, memory + stage * STAGE_BYTES, own.count);
            at = next, stage ^= 1;
        } while (at.slice > 0);
        write_panel(&job, &own, choices, at.panel - 1, sums);
    }
}

static int slice_pitch(const wn_matrix *matrix) {
    return wn_staged_pitch(matrix, WN_CEIL_DIV(4, 1 << matrix->block_shift) * matrix->block_bytes);
}

/* Wide types leave room for fewer warps. */
static void launch_product(wn_cuda *cuda, grouped_job job, int cols, int batches) {
    int warps = MAX_WARPS, outputs = job.matrices[0].rows;
    job.pitch = WN_MAX(slice_pitch(&job.matrices[0]), slice_pitch(&job.matrices[1]));
    while (warps > 1 && FIXED_BYTES + (size_t)warps * 32 * job.pitch > cuda->shared_limit) warps /= 2;
    job.groups = cols / WN_GROUP, job.slices = WN_CEIL_DIV(cols, WN_SLICE);
    job.panels = WN_CEIL_DIV(job.gated ? 2 * WN_ROUND_UP(outputs, WN_SLICE) : outputs, warps * 32);
    job.panels_per_block = WN_MAX(SLICES_PER_BLOCK / job.slices, 1);
    wn_grid grid(dim3(WN_CEIL_DIV(job.panels, job.panels_per_block), batches), warps * WN_WARP,
                 FIXED_BYTES + warps * 32 * job.pitch);
    if (cuda->matrix->warpgroups && warps >= 4)
        WN_LAUNCH(cuda, grid, grouped_product<true>, job);
    else
        WN_LAUNCH(cuda, grid, grouped_product<false>, job);
}

void wn_grouped_experts(const wn_step *caller, const wn_experts_op *op) {
    wn_step step = *caller;
    wn_matrix gate = wn_matrix_of(&step, &op->gate), up = wn_matrix_of(&step, &op->up);
    wn_matrix down = wn_matrix_of(&step, &op->down);
    int choices = step.rows * op->used, batch_limit = choices / BATCH + WN_MIN(op->experts, choices);
    int stride = WN_ROUND_UP(op->gate.cols, WN_SLICE);
    int *sorted = (int *)wn_scratch_take(&step, choices * sizeof *sorted);
    batch *batches = (batch *)wn_scratch_take(&step, batch_limit * sizeof *batches);
    uint16_t *x = (uint16_t *)wn_scratch_take(&step, (size_t)step.rows * stride * sizeof *x);
    uint16_t *hidden = (uint16_t *)wn_scratch_take(&step, (size_t)choices * WN_ROUND_UP(gate.rows, WN_SLICE) * 2);
    if (!wn_step_proceed(&step)) return;

    wn_cuda *cuda = wn_cuda_of(step.backend);
    WN_LAUNCH(cuda, wn_grid(WN_MIN(WN_CEIL_DIV(choices, 2 * WN_MAX_EXPERTS), 32), WN_MAX_EXPERTS), sort_choices,
              wn_as<int32_t>(op->choices), choices, wn_as<wn_expert_slot>(op->slots), sorted, batches, batch_limit);
    WN_LAUNCH(cuda, wn_grid_over((size_t)step.rows * stride / 8), weave_rows, wn_as<float>(op->x), step.rows,
              op->gate.cols, stride, x);
    grouped_job job = {{gate, up}, true, wn_limit_of(op->limit)};
    job.used = op->used, job.batches = batches, job.sorted = sorted, job.x = x, job.out = hidden;
    launch_product(cuda, job, op->gate.cols, batch_limit);
    job.matrices[0] = job.matrices[1] = down;
    job.gated = false, job.x = hidden, job.out = wn_ref_pointer(op->out);
    launch_product(cuda, job, op->down.cols, batch_limit);
}
