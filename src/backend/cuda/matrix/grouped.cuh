/* The experts of many rows, as grouped products.
 *
 * The choices are sorted by expert and cut into "batches" of up to 128. A block multiplies one batch by "panels" of its
 * expert's rows, 32 rows a warp, one slice at a time. The packed bytes go to shared memory, and a warp unpacks its own
 * straight into A operands: lane 4r + t takes group t of four rows, two in each "half". That puts pair p of group t at
 * place 4p + t of the slice, so the activations are stored in that "woven" order, as bf16, with zeros up to a whole
 * slice. */
#ifndef WN_BACKEND_CUDA_MATRIX_GROUPED_CUH
#define WN_BACKEND_CUDA_MATRIX_GROUPED_CUH

#include "backend/cuda/matrix/products.cuh"

enum {
    WN_BATCH = 128,
    WN_BATCH_UNIT = 16,
    WN_HALF_SLICE_BYTES = WN_BATCH * WN_SLICE, /* of a batch: rows of 128 bytes, as wgmma.cuh lays them out */
    WN_SLICE_BYTES = 2 * WN_HALF_SLICE_BYTES,
    WN_TASK_SLICES = 25, /* about so many at once hide a block's start */
};

struct wn_choice_batch {
    wn_expert_slot slot;
    int first, count; /* within the sorted choices; a spare batch has none */
};

struct wn_grouped_job {
    wn_matrix matrices[2]; /* for the two halves: gate and up, or down twice */
    bool gated;            /* then x has a row for every `used` choices, and `out` is woven and sorted; else x is */
    bool narrow;           /* without a gate, `out` is bf16 */
    float limit;
    int used, groups, slices, batch_limit;
    const wn_choice_batch *batches;
    const int *sorted;
    const uint16_t *x;
    void *out;
    unsigned *tickets; /* a counter that starts at 0 */
    int panels, task_panels, pitch;
};

void wn_multiply_by_warps(wn_cuda *cuda, wn_grouped_job job);

/* False if the card, the build or the types' width rule it out. */
bool wn_multiply_by_warpgroups(wn_cuda *cuda, wn_grouped_job job);

/* Sets `panels` and `task_panels`. Returns the tasks of a batch. */
static inline int wn_cut_panels(wn_grouped_job *job, int warps) {
    int outputs = job->matrices[0].rows;
    job->panels = WN_CEIL_DIV(job->gated ? 2 * WN_ROUND_UP(outputs, WN_SLICE) : outputs, warps * 32);
    job->task_panels = WN_MAX(WN_TASK_SLICES / job->slices, 1);
    return WN_CEIL_DIV(job->panels, job->task_panels);
}

/* The column, within its row, of a woven pair's first value. */
WN_DEVICE unsigned wn_woven_column(unsigned place) {
    return place / 64 * WN_SLICE + place % 4 * WN_GROUP + place % 64 / 4 * 2;
}

WN_DEVICE const uint8_t *wn_half_data(const wn_grouped_job *job, const wn_expert_slot *slot, int half) {
    return (const uint8_t *)wn_pointer(!job->gated ? slot->down : half ? slot->up : slot->gate);
}

/* Each four lanes have a "place". With a gate, their rows make that woven pair of the output, and otherwise that four
 * of it. This is the first of their two adjacent rows in one half. It may be past the last. */
WN_DEVICE int wn_place_row(const wn_grouped_job *job, int place, int half) {
    return job->gated ? wn_woven_column(place) : 4 * place + 2 * half;
}

/* A half's two rows, as the A operands of a slice's 8 products. */
template <wn_type TYPE, typename BOOK>
WN_DEVICE void wn_unpack_operands(const uint8_t *const rows[2], unsigned group, BOOK codebook, uint32_t a[8][4]) {
    WN_EACH(row, 2) {
        uint32_t pairs[16];
        wn_unpack_bf16<TYPE>(rows[row], group, pairs, codebook);
        WN_EACH(i, 16) a[i / 2][i % 2 * 2 + row] = pairs[i];
    }
}

/* Lane t has members 2t and 2t + 1 of each eight. The batch starts at `first`. */
WN_DEVICE void wn_write_hidden(const wn_grouped_job *job, int first, int count, int place,
                               float sums[2][WN_BATCH / 8][4]) {
    unsigned outputs = job->matrices[0].rows, stride = WN_ROUND_UP(outputs, WN_SLICE) / 2, own = threadIdx.x % 4 * 2;
    bool real = wn_woven_column(place) < outputs;
    uint32_t *out = (uint32_t *)job->out + (size_t)(first + own) * stride + place;
    WN_EACH(i, WN_BATCH / 4) {
        const float *gate = sums[0][i / 2] + i % 2, *up = sums[1][i / 2] + i % 2;
        int member = i / 2 * 8 + i % 2;
        if (member % WN_BATCH_UNIT == 0 && member >= count) break;
        uint32_t pair = wn_pack_bf16(wn_gated(gate[0], up[0], job->limit), wn_gated(gate[2], up[2], job->limit));
        asm volatile(WN_IF_WANTED("st.global.b32 [%1], %2")::"r"((int)(member < count - (int)own)),
                     "l"(out + member * stride), "r"(real ? pair : 0));
    }
}

/* Adding 0 keeps this order of registers from spreading to the loop. */
WN_DEVICE void wn_stream_if(bool wanted, float4 *to, float4 four) {
    asm volatile(WN_IF_WANTED("st.global.cs.v4.f32 [%1], {%2, %3, %4, %5}")::"r"((int)wanted), "l"(to),
                 "f"(four.x + 0.0f), "f"(four.y + 0.0f), "f"(four.z + 0.0f), "f"(four.w + 0.0f));
}

WN_DEVICE void wn_stream_if(bool wanted, uint2 *to, float4 four) {
    uint2 pairs = wn_pack_bf16(four);
    asm volatile(WN_IF_WANTED("st.global.cs.v2.b32 [%1], {%2, %3}")::"r"((int)wanted), "l"(to), "r"(pairs.x),
                 "r"(pairs.y));
}

/* `choices` are the batch's members. */
template <typename FOUR>
WN_DEVICE void wn_write_outputs(const wn_grouped_job *job, const int *choices, int count, int place,
                                float sums[2][WN_BATCH / 8][4]) {
    unsigned row_bytes = job->matrices[0].rows / 4 * sizeof(FOUR), own = threadIdx.x % 4 * 2;
    int left = 4 * place < job->matrices[0].rows ? count - own : 0;
    uint8_t *out = (uint8_t *)((FOUR *)job->out + place);
    WN_EACH(unit, WN_BATCH / 32) {
        if (32 * unit >= count) break;
        uint32_t rows[8];
        WN_EACH(i, 4) read_words<2, 8>(rows + 2 * i, choices + 32 * unit + 8 * i + own);
        WN_EACH(i, 8) {
            const float *low = sums[0][4 * unit + i / 2] + i % 2, *high = sums[1][4 * unit + i / 2] + i % 2;
            wn_stream_if(32 * unit + i / 2 * 8 + i % 2 < left, (FOUR *)(out + (size_t)rows[i] * row_bytes),
                         {low[0], low[2], high[0], high[2]});
        }
    }
}

WN_DEVICE void wn_write_panel(const wn_grouped_job *job, int first, int count, const int *choices, int place,
                              float sums[2][WN_BATCH / 8][4]) {
    if (job->gated)
        wn_write_hidden(job, first, count, place, sums);
    else if (job->narrow)
        wn_write_outputs<uint2>(job, choices, count, place, sums);
    else
        wn_write_outputs<float4>(job, choices, count, place, sums);
}

#endif
