/* Where each warp and lane of the thin kernel reads and writes. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_WORK_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_WORK_CUH

#include "backend/cuda/matrix/thin_block.cuh"

/* A tile's twin is the second of its pair, whose matrix lies `apart` from the first, or else the next tile. */
WN_DEVICE void place_twin(wn_thin_work *work, const wn_thin_part *part, ptrdiff_t apart) {
    const wn_thin_weights *w = &part->weights;
    bool pair = part->bundle > 1;
    work->first.twin = pair ? part->run_bytes : WN_TILE_ROWS * (w->pitch ? w->pitch : w->matrix.row_bytes);
    work->twin_skew = pair ? (unsigned)apart : w->pitch ? WN_TILE_ROWS * w->matrix.row_bytes : 0;
    work->first.member_pitch = part->input_pitch;
}

WN_DEVICE void park(wn_thin_work *work, const wn_thin_block *block) {
    static_assert(WN_THIN_PARKED + WN_THIN_WORKERS * sizeof work->warp <= WN_THIN_SUMS, "there is room");
    work->parked = block->memory + WN_THIN_PARKED + threadIdx.x / WN_WARP * sizeof work->warp;
    *wn_shared_at<wn_warp_work>(work->parked) = work->warp, work->warp = {};
}

/* Warps are numbered by bundle of the stage, then by place in the bundle, then by split. */
template <wn_thin_form FORM, typename JOB>
WN_DEVICE wn_thin_work plan_work(const JOB *job, const wn_thin_block *block, const wn_thin_weights **weights,
                                 bool *later_run) {
    const wn_thin_plan *plan = &job->plan;
    const wn_thin_part *part = &plan->parts[block->part];
    unsigned crew = wn_quotient<unsigned>(block->warp, part->splits), split = block->warp - crew * part->splits;
    unsigned tile = crew << (FORM == WN_THIN_WIDE ? part->twins : 0),
             bundle = wn_quotient<unsigned>(tile, block->bundle);
    unsigned place = tile - bundle * block->bundle;
    wn_thin_run own = run(job, block, place);
    const wn_thin_weights *w = *weights = own.weights;
    run_bytes bytes = bytes_of(own, block, plan->cols);
    *later_run = place > 0;
    bool second = w != &part->weights, floats = FORM != WN_THIN_PRECISE && w->format == WN_INPUT_BF16;
    unsigned lane = threadIdx.x % WN_WARP, t = lane % 4, row = bundle * WN_TILE_ROWS + lane / 4;
    unsigned block_bytes = w->matrix.block_bytes;
    auto lane_place = [&](unsigned lanes) {
        return wn_group_place(w->format, wn_team_of(FORM), lanes * w->lane_groups);
    };
    unsigned stride_bytes = lane_place(4), step = part->splits * stride_bytes;
    unsigned inputs = block->memory + plan->inputs[second] + split * stride_bytes;
    unsigned strides =
        WN_CEIL_DIV((block->first_column % (WN_GROUP << w->matrix.block_shift) + plan->cols) / WN_GROUP, 4);
    strides = (strides + w->lane_groups - 1) >> w->lane_groups / 2;

    unsigned start = place * part->run_bytes + row * (w->pitch ? w->pitch : w->matrix.row_bytes);
    wn_thin_result result = {bundle, t, lane / 4};
    wn_thin_work work = {.first = {start + ((4 * split + t) >> w->lane_shift) * block_bytes,
                                   start + bytes.length - block_bytes, inputs + lane_place(t),
                                   inputs + lane_place(t) + wn_team_of(FORM) * WN_GROUP},
                         .skew = wn_skew(bytes.start) + (w->pitch ? row * w->matrix.row_bytes : 0)};
    if (floats) {
        work.first.weights = start + 4 * split * block_bytes + t * block_bytes / 4,
        work.first.last_weights += t * block_bytes / 4;
        work.first.x = inputs + min((int)lane / 4, block->members - 1) * part->input_pitch + 16 * t;
        result = {bundle, lane / 4, 2 * t};
    } else if (FORM != WN_THIN_PRECISE) {
        work.first.x += lane / 4 % 2 * (FORM == WN_THIN_WIDE ? part->input_pitch : 16);
    }
    if (FORM == WN_THIN_WIDE && !floats) {
        place_twin(&work, part, block->bundle > 1 ? run(job, block, 1).data - own.data : 0);
        result = {bundle, t / 2, lane / 4}, place = t % 2;
    }
    work.sums = wn_thin_sums_at(block, result) + place * wn_thin_tile_sums(block) + split * sizeof(float);

    int bundles = block->bundles - (int)bundle;
    unsigned rounds =
        bundle < part->per_stage && bundles > 0 ? wn_quotient<unsigned>(bundles - 1, part->per_stage) + 1 : 0;
    work.warp = {
        .slot = {block->memory, block->memory + plan->ring, block->bundle * part->run_bytes,
                 (unsigned)wn_from_lane(w->chunk_bytes, 0)},
        .chunk = {wn_from_lane(split < strides ? (int)wn_quotient<unsigned>(strides - split - 1, part->splits) + 1 : 0,
                               0),
                  wn_from_lane((int)w->chunk_strides, 0),
                  wn_from_lane((4 * part->splits >> w->lane_shift) * block_bytes, 0), wn_from_lane(step, 0)},
        .next = {part->slots, part->chunks, wn_from_lane(part->per_stage * WN_TILE_ROWS * w->matrix.row_bytes, 0),
                 part->per_stage * block->bundle * wn_thin_tile_sums(block)},
        .all = {wn_from_lane(rounds, 0), (unsigned)block->members,
                wn_from_lane(block->memory + plan->codebooks[second], 0),
                FORM == WN_THIN_PRECISE ? part->input_pitch : block->sum_pitch}};
    if (FORM != WN_THIN_LEAN) park(&work, block);
    wn_hold(work);
    return work;
}

#endif
