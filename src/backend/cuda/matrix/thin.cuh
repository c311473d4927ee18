/* The one kernel behind every product of a decode step.
 *
 * A block multiplies some "tiles" of 8 weight rows by a "team" of up to 4 rows of the step. One warp fetches the tiles
 * into a ring in shared memory, a "stage" at a time, starting while earlier kernels still run. The others stage the
 * team's inputs, and then each takes every so-many-th stride of one tile of each stage. A tile's sums are added in
 * order at the end. How many warps share a tile depends on shapes alone, so a row's result depends on no other row.
 *
 * A lone warp takes about 8 cycles an instruction, so every address is worked out before the wait, and held there.
 *
 * A JOB is a struct with a `wn_thin_plan plan`, a constant PAIRS (true if it may be a feed-forward), and these
 * functions. Whole warps call the last two, so `result` may be past the last.
 *
 *     bool begin(job, wn_thin_block *)           false ends the block
 *     wn_thin_run run(job, block, index)         the block's tiles that are at this place in their bundles
 *     bool settle(job, wn_thin_block *)          may wait, then move the runs and change the team, or end the block
 *     S source(job, block, member, column)       where eight inputs are
 *     wn_eight input(job, S, columns)            those, or the ones so many columns further on
 *     unsigned results(job, block)               how many threads' work there is at the end
 *     T fetch(job, block, result)                loads what `finish` needs, while other warps still multiply
 *     void finish(job, block, T)                 reads wn_thin_sum and writes the result */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_CUH

#include "backend/cuda/matrix/thin_fetch.cuh"

WN_DEVICE void clear_memory(const wn_thin_plan *plan, const wn_thin_block *block) {
    if (16 * threadIdx.x < WN_THIN_ZERO_BYTES) *wn_shared_at<uint4>(block->memory + 16 * threadIdx.x) = {};
#pragma unroll 1
    for (int at = WN_THIN_SUMS + 16 * threadIdx.x; at < plan->codebooks[0]; at += 16 * WN_WORKER_THREADS)
        *wn_shared_at<uint4>(block->memory + at) = {};
}

/* Exact for the few warps that there are. */
WN_DEVICE unsigned divide_warps(unsigned warps, unsigned by) {
    return (unsigned)__fdividef(warps + 0.5f, by);
}

/* Warps are numbered by bundle of the stage, then by place in the bundle, then by split. */
template <wn_thin_form FORM, typename JOB>
WN_DEVICE wn_thin_work plan_work(const JOB *job, const wn_thin_block *block, const wn_thin_weights **weights,
                                 bool *later_run) {
    const wn_thin_plan *plan = &job->plan;
    const wn_thin_part *part = &plan->parts[block->part];
    unsigned crew = divide_warps(block->warp, part->splits), bundle = divide_warps(crew, block->bundle);
    unsigned split = block->warp - crew * part->splits, place = crew - bundle * block->bundle;
    wn_thin_run own = run(job, block, place);
    const wn_thin_weights *w = *weights = own.weights;
    run_bytes bytes = bytes_of(own, block, plan->cols);
    *later_run = place > 0;
    bool second = w != &part->weights, floats = FORM != WN_THIN_PRECISE && w->format == WN_INPUT_BF16;
    unsigned lane = threadIdx.x % WN_WARP, t = lane % 4, row = bundle * WN_TILE_ROWS + lane / 4;
    unsigned block_bytes = w->matrix.block_bytes;
    unsigned group_bytes = wn_input_step<wn_team_of(FORM)>(w->format), lane_bytes = w->lane_groups * group_bytes;
    unsigned inputs = block->memory + plan->inputs[second] + 4 * split * lane_bytes,
             step = 4 * part->splits * lane_bytes;
    unsigned strides =
        WN_CEIL_DIV((block->first_column % (WN_GROUP << w->matrix.block_shift) + plan->cols) / WN_GROUP, 4);
    strides = (strides + w->lane_groups - 1) >> w->lane_groups / 2;

    unsigned start = place * part->run_bytes + row * (w->pitch ? w->pitch : w->matrix.row_bytes);
    wn_thin_result result = {bundle, t, lane / 4};
    wn_thin_work work = {.first = {start + ((4 * split + t) >> w->lane_shift) * block_bytes,
                                   start + bytes.length - block_bytes, inputs + t * lane_bytes,
                                   inputs + t * lane_bytes + wn_team_of(FORM) * WN_GROUP},
                         .x_step = step,
                         .skew = wn_skew(bytes.start) + (w->pitch ? row * w->matrix.row_bytes : 0)};
    if (floats) {
        work.first.weights = start + 4 * split * block_bytes + t * block_bytes / 4,
        work.first.last_weights += t * block_bytes / 4;
        work.first.x = inputs + lane / 4 % WN_TEAM * plan->input_pitch + 16 * t;
        result = {bundle, lane / 4, 2 * t};
    } else if (FORM != WN_THIN_PRECISE && lane / 8 == t) {
        work.first.x += lane / 4 % 2 * 16;
    } else if (FORM != WN_THIN_PRECISE) { /* the others read zeros, from banks that those leave free */
        work.first.x = block->memory + (inputs + lane / 8 * lane_bytes + WN_GROUP - block->memory) % 128,
        work.x_step = 0;
    }
    work.sums = wn_thin_sums_at(block, result) + place * wn_thin_tile_sums(block) + split * sizeof(float);

    int bundles = block->bundles - (int)bundle;
    work.rounds =
        from_lane(bundle < part->per_stage && bundles > 0 ? divide_warps(bundles - 1, part->per_stage) + 1 : 0, 0);
    work.strides = from_lane(split < strides ? divide_warps(strides - split - 1, part->splits) + 1 : 0, 0);
    work.chunks = part->chunks, work.chunk_strides = from_lane(w->chunk_strides, 0);
    work.weight_step = from_lane((4 * part->splits >> w->lane_shift) * block_bytes, 0);
    work.summary_step = from_lane(step, 0);
    work.chunk_bytes = from_lane(w->chunk_bytes, 0);
    work.round_skew = from_lane(part->per_stage * WN_TILE_ROWS * w->matrix.row_bytes, 0);
    work.round_sums = part->per_stage * block->bundle * wn_thin_tile_sums(block);
    work.signals = block->memory + WN_THIN_ZERO_BYTES, work.ring = block->memory + plan->ring;
    work.slot_bytes = block->bundle * part->run_bytes, work.slots = part->slots;
    work.codebook = from_lane(block->memory + plan->codebooks[second], 0);
    work.input_pitch = plan->input_pitch, work.sum_pitch = block->sum_pitch;
    wn_hold(work);
    return work;
}

/* Warps take pieces of the inputs in turn. The wait is inside the loop, into which the compiler moves nothing. */
template <wn_thin_form FORM, typename JOB>
WN_DEVICE void stage_inputs(const JOB *job, const wn_thin_block *block, int which) {
    constexpr int TEAM = wn_team_of(FORM), PIECES = TEAM == 1 && JOB::PAIRS ? 2 : 1;
    constexpr unsigned APART = WN_THIN_WORKERS * WN_INPUT_PIECE;
    const wn_thin_plan *plan = &job->plan;
    const wn_thin_part *part = &plan->parts[block->part];
    wn_input_format format = part[which].weights.format;
    unsigned step = wn_input_step<TEAM>(format), cols = plan->cols;
    unsigned place = block->memory + plan->inputs[which] + threadIdx.x / 4 * step + wn_lane_offset(format);
    unsigned column = 8 * threadIdx.x - block->first_column % (WN_GROUP << part->weights.matrix.block_shift);
    int left = (part->pieces - block->warp) * WN_INPUT_PIECE;
    decltype(source(job, block, 0, 0)) sources[TEAM];
    WN_EACH(i, TEAM) sources[i] = source(job, block, min(i, block->members - 1), column);
    wn_hold(sources), wn_hold(place);
#pragma unroll 1
    for (int done = 0; done < left; done += PIECES * APART) {
        wn_await_inputs();
        wn_eight values[PIECES][TEAM] = {};
        WN_EACH(piece, PIECES) {
            if (column + done + piece * APART >= cols) continue;
            WN_EACH(i, TEAM) values[piece][i] = input(job, sources[i], done + piece * APART);
        }
        WN_EACH(piece, PIECES) {
            if (piece == 0 || done + piece * APART < left)
                wn_store_inputs<FORM == WN_THIN_PRECISE, TEAM>(format, place, plan->input_pitch, values[piece]);
            place += APART / WN_GROUP * step;
        }
    }
}

template <typename JOB> WN_DEVICE void start_codebooks(const JOB *job, const wn_thin_block *block) {
    const wn_thin_plan *plan = &job->plan;
    const wn_thin_part *part = &plan->parts[block->part];
    int count = 1 + (JOB::PAIRS && plan->paired && block->part == 0 &&
                     part[0].weights.matrix.type != part[1].weights.matrix.type);
#pragma unroll 1
    for (int i = 0; plan->inputs[0] > plan->codebooks[0] && i < count; i++)
        wn_codebook_start(part[i].weights.matrix.type, wn_shared_at<uint8_t>(block->memory + plan->codebooks[i]),
                          WN_WORKER_THREADS);
}

/* Two blocks fill a multiprocessor: one computes, while the next kernel's fetches its weights. */
template <wn_thin_form FORM, typename JOB>
static __global__ void __launch_bounds__(WN_THIN_THREADS, 2) thin_product(const __grid_constant__ JOB job) {
    extern __shared__ __align__(128) uint8_t thin_memory[];
    __shared__ wn_thin_block kept; /* so that it takes no registers while warps multiply */
    const wn_thin_plan *plan = &job.plan;
    wn_thin_block block = locate_block(plan, thin_memory);
    bool fetches = block.warp == WN_THIN_WORKERS;
    if (block.part < WN_MAX_PRODUCTS && fetches) make_signals(plan, &block);
    if (block.part < WN_MAX_PRODUCTS && !fetches) clear_memory(plan, &block);
    if (!begin(&job, &block)) return;
    if (fetches) {
        if (!(plan->bulk_copies ? fetch_stages<true>(&job, &block, &kept) : fetch_stages<false>(&job, &block, &kept)))
            return;
    } else {
        start_codebooks(&job, &block);
        const wn_thin_weights *weights;
        bool later_run;
        wn_thin_work work = plan_work<FORM>(&job, &block, &weights, &later_run);
        int type = from_lane(weights->matrix.type, 0),
            buffers = 1 + (JOB::PAIRS && block.part == 0 && plan->inputs[1] != plan->inputs[0]);
        if (!settle(&job, &block)) return wn_copy_wait<0>();
        work.members = block.members, work.skew += (unsigned)(later_run ? block.bases[1] : block.bases[0]);
#pragma unroll 1
        for (int which = 0; which < buffers; which++) stage_inputs<FORM>(&job, &block, which);
        wn_copy_wait<0>();
        wn_meet<WN_THIN_THREADS>();
        if (work.rounds) wn_thin_multiply<FORM, JOB::PAIRS>(weights, type, &work);
    }

    /* The last warps are the likeliest to be idle by now. */
    __syncwarp();
    block = kept;
    unsigned all = results(&job, &block), first = (WN_THIN_WORKERS - threadIdx.x / WN_WARP) * WN_WARP;
    if (first >= all) {
        asm volatile("barrier.arrive 2, %0;" ::"n"((int)WN_THIN_THREADS) : "memory");
        return;
    }
    wn_await_inputs();
#pragma unroll 1
    for (; first < all; first += WN_THIN_THREADS) {
        auto fetched = fetch(&job, &block, first + threadIdx.x % WN_WARP);
        if (first < WN_THIN_THREADS) asm volatile("barrier.sync 2, %0;" ::"n"((int)WN_THIN_THREADS) : "memory");
        finish(&job, &block, fetched);
    }
}

template <typename JOB> static void wn_thin_launch(const wn_step *step, const JOB *job) {
    const wn_thin_plan *plan = &job->plan;
    void (*const kernels[])(JOB) = {thin_product<WN_THIN_LEAN, JOB>, thin_product<WN_THIN_LONG, JOB>,
                                    thin_product<WN_THIN_GENERAL, JOB>, thin_product<WN_THIN_PRECISE, JOB>};
    if (!wn_step_proceed(step)) return;
    wn_launch(wn_cuda_of(step->backend), wn_grid(plan->grid, WN_THIN_THREADS, plan->shared_bytes), "thin_product",
              kernels[plan->form], *job);
}

#endif
