/* A block of the thin kernel: its share of the weights, and where its sums lie. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_BLOCK_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_BLOCK_CUH

#include "backend/cuda/matrix/thin_multiply.cuh"

enum { WN_WORKER_THREADS = WN_THIN_WORKERS * WN_WARP };

struct __align__(16) wn_thin_block {
    int part;  /* WN_MAX_PRODUCTS for an extra block */
    int index; /* within the part, or the member whose extra block this is */
    int first_bundle, bundles;
    int layer, team, members, team_shift;
    int warp;         /* the thread's, in a way that tells the compiler that its lanes agree */
    int first_column; /* of the weights */
    unsigned memory;  /* the address of the dynamic shared memory */
    unsigned bundle, sum_pitch;

    wn_address bases[2]; /* added to the data of the first run, and of the others */
    uint64_t choices;    /* for thin_rows.cuh, as in wn_thin_hand */
};

/* From the second on, runs differ only in their rows, which are evenly spaced. */
struct wn_thin_run {
    const wn_thin_weights *weights;
    const uint8_t *data; /* of the whole matrix */
    int first_row;
};

/* Has a value worked out by now, and kept. */
template <typename T> WN_DEVICE void wn_hold(T &value) {
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof words);
    WN_EACH(i, (int)WN_COUNT(words)) asm volatile("" : "+r"(words[i]));
    memcpy(&value, words, sizeof words);
}

/* The row of x that a choice reads. The factor is in 2^-32, and 0 stands for 1. */
WN_DEVICE unsigned wn_input_row(unsigned choice, unsigned rows_per_choice) {
    return rows_per_choice ? __umulhi(choice, rows_per_choice) : choice;
}

/* ---- Results ---- */

/* A thread's place among a block's results, if each bundle gives WN_TILE_ROWS for each member. */
struct wn_thin_result {
    unsigned bundle, member, row;
};

WN_DEVICE unsigned wn_thin_results(const wn_thin_block *block) {
    return block->bundles * WN_TILE_ROWS << block->team_shift;
}

WN_DEVICE wn_thin_result wn_thin_result_at(const wn_thin_block *block, unsigned result) {
    return {result / WN_TILE_ROWS >> block->team_shift, result / WN_TILE_ROWS & ((1u << block->team_shift) - 1),
            result % WN_TILE_ROWS};
}

/* From a tile's sums to those of the next in its bundle. */
WN_DEVICE unsigned wn_thin_tile_sums(const wn_thin_block *block) {
    return block->sum_pitch * WN_TILE_ROWS * block->members;
}

/* For the first tile of the bundle. */
WN_DEVICE unsigned wn_thin_sums_at(const wn_thin_block *block, wn_thin_result at) {
    return block->memory + WN_THIN_SUMS + at.bundle * block->bundle * wn_thin_tile_sums(block) +
           (at.member * WN_TILE_ROWS + at.row) * block->sum_pitch;
}

WN_DEVICE float wn_thin_sum(const wn_thin_block *block, unsigned address) {
    static_assert(WN_THIN_WORKERS <= 16, "a result has at most four fours");
    float fours[4];
    WN_EACH(i, 4) {
        float4 four = i == 0 || 16 * i < block->sum_pitch ? wn_shared_at<float4>(address)[i] : float4{};
        fours[i] = (four.x + four.y) + (four.z + four.w);
    }
    return (fours[0] + fours[1]) + (fours[2] + fours[3]);
}

/* ---- A block's share ---- */

WN_DEVICE wn_thin_block locate_block(const wn_thin_plan *plan, const void *memory) {
    wn_thin_block block = {};
    int index = blockIdx.x, all = plan->blocks * plan->teams * plan->layers;
    if (index >= all) index -= all;
    if (plan->teams > 1)
        block.team = index % plan->teams, index /= plan->teams; /* those that share weights run together */
    if (plan->layers > 1) block.layer = index % plan->layers, index /= plan->layers;
    block.index = index;
    if (index >= plan->ends[0]) {
        WN_EACH(i, WN_MAX_PRODUCTS) block.part += index >= plan->ends[i];
        block.index -= plan->ends[block.part - 1];
    }
    const wn_thin_part *part = &plan->parts[block.part % WN_MAX_PRODUCTS];
    block.first_bundle = block.index * part->bundles + min(block.index, part->longer);
    block.bundles = part->bundles + (block.index < part->longer);
    block.team_shift = plan->team_shift;
    block.members = min(plan->rows - (block.team << block.team_shift), 1 << block.team_shift);
    block.warp = wn_from_lane(threadIdx.x / WN_WARP, 0), block.memory = wn_from_lane(wn_shared_address(memory), 0);
    block.bundle = part->bundle, block.sum_pitch = wn_sum_pitch(part);
    return block;
}

/* A run's bytes. Each row's start with the packed block that holds the job's first column. */
struct run_bytes {
    const uint8_t *start;
    unsigned length; /* of a row's */
};

WN_DEVICE run_bytes bytes_of(wn_thin_run run, const wn_thin_block *block, unsigned cols) {
    const wn_matrix *matrix = &run.weights->matrix;
    unsigned start = wn_block_start(matrix, block->first_column / WN_GROUP);
    return {run.data + (size_t)run.first_row * matrix->row_bytes + start,
            wn_block_end(matrix, (block->first_column + cols) / WN_GROUP - 1) - start};
}

#endif
