/* The kernel behind a decode step's products, but for the experts that solo.cu takes.
 *
 * A block multiplies some "tiles" of 8 weight rows by a "team" of up to 4 or 8 rows of the step. One warp fetches the
 * tiles into a ring in shared memory, a "stage" at a time, starting while earlier kernels still run. The others stage
 * the team's inputs, and then each takes every so-many-th stride of one tile of each stage. A tile's sums are added in
 * order at the end. How many warps share a tile depends on shapes alone, so a row's result depends on no other row.
 *
 * A lone warp takes about 8 cycles an instruction, so addresses are worked out before the wait if they can be.
 *
 * A JOB is a struct with a `wn_thin_plan plan`, a constant PAIRS (true if it may be a feed-forward), and these
 * functions. Whole warps call the last two, so `result` may be past the last.
 *
 *     bool begin<KIT>(job, wn_thin_block *)      may wait, then change the block's share or end the block
 *     wn_thin_run run(job, block, index)         the block's tiles that are at this place in their bundles
 *     bool settle(job, wn_thin_block *)          may wait, then move the runs or end the block
 *     S source(job, block, member, column)       where eight inputs are
 *     wn_eight input(job, S, columns)            those, or the ones so many columns further on
 *     P narrowed(job, block, member)             where inputs are that were narrowed; only a job with PAIRS has one
 *     void look_ahead(job)                       likewise: for the fetching warp, once it has asked for all weights
 *     unsigned results<KIT>(job, block)          how many threads' work there is at the end
 *     T fetch<KIT>(job, block, result)           loads what `finish` needs, while other warps still multiply
 *     void finish<KIT>(job, block, T)            reads wn_thin_sum and writes the result */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_CUH

#include "backend/cuda/matrix/thin_fetch.cuh"
#include "backend/cuda/matrix/thin_loops.cuh"
#include "backend/cuda/matrix/thin_work.cuh"

WN_DEVICE void clear_sums(const wn_thin_plan *plan, const wn_thin_block *block) {
#pragma unroll 1
    for (int at = WN_THIN_SUMS + 16 * threadIdx.x; at < plan->codebooks[0]; at += 16 * WN_WORKER_THREADS)
        *wn_shared_at<uint4>(block->memory + at) = {};
}

/* Warps take pieces of the inputs in turn. The wait is inside the loop, into which the compiler moves nothing. */
template <wn_thin_form FORM, int MEMBERS, typename JOB>
WN_DEVICE void stage_members(const JOB *job, const wn_thin_block *block, int which) {
    constexpr int TEAM = wn_team_of(FORM), PIECES = MEMBERS < WN_TEAM && JOB::PAIRS ? 2 : 1;
    constexpr unsigned APART = WN_THIN_WORKERS * WN_INPUT_PIECE;
    const wn_thin_plan *plan = &job->plan;
    const wn_thin_part *part = &plan->parts[block->part];
    wn_input_format format = part[which].weights.format;
    unsigned step = wn_group_place(format, TEAM, APART / WN_GROUP), cols = plan->cols;
    unsigned place =
        block->memory + plan->inputs[which] + wn_group_place(format, TEAM, threadIdx.x / 4) + wn_lane_offset(format);
    unsigned column = 8 * threadIdx.x - block->first_column % (WN_GROUP << part->weights.matrix.block_shift);
    int left = (part->pieces - block->warp) * WN_INPUT_PIECE;
    decltype(source(job, block, 0, 0)) sources[MEMBERS];
    WN_EACH(i, MEMBERS) sources[i] = source(job, block, min(i, block->members - 1), column);
    wn_hold(sources), wn_hold(place);
#pragma unroll 1
    for (int done = 0; done < left; done += PIECES * APART) {
        wn_await_inputs();
        wn_eight values[PIECES][MEMBERS] = {};
        WN_EACH(piece, PIECES) {
            if (column + done + piece * APART >= cols) continue;
            WN_EACH(i, MEMBERS) values[piece][i] = input(job, sources[i], done + piece * APART);
        }
        WN_EACH(piece, PIECES) {
            if (piece == 0 || done + piece * APART < left)
                wn_store_inputs<FORM == WN_THIN_PRECISE, TEAM, MEMBERS>(format, wn_shared_at<uint8_t>(place),
                                                                        part->input_pitch, values[piece]);
            place += step;
        }
    }
}

/* Members that lie apart have warps of their own. */
template <wn_thin_form FORM, typename JOB> WN_DEVICE void copy_narrowed(const JOB *job, const wn_thin_block *block) {
    const wn_thin_part *part = &job->plan.parts[block->part];
    unsigned together = wn_rows_together(FORM, part->weights.format);
    unsigned warps = together > 1               ? WN_THIN_WORKERS
                     : block->members > WN_TEAM ? WN_THIN_WORKERS / WN_WIDE_TEAM
                                                : WN_THIN_WORKERS / WN_TEAM;
    unsigned member = wn_quotient<unsigned>(block->warp, warps);
    if (member >= block->members) return;
    unsigned first = 16 * (threadIdx.x - member * warps * WN_WARP),
             end = wn_input_bytes(part->weights.format, part->pieces, together);
    const uint8_t *from = narrowed(job, block, member);
    unsigned to = block->memory + job->plan.inputs[0] + member * part->input_pitch;
    wn_hold(from), wn_hold(to);
    wn_await_inputs();
#pragma unroll 4
    for (unsigned at = first; at < end; at += 16 * warps * WN_WARP)
        wn_copy_async(wn_shared_at<uint8_t>(to + at), from + at);
    wn_copy_commit();
}

template <typename KIT, typename JOB>
WN_DEVICE void stage_inputs(const JOB *job, const wn_thin_block *block, int which) {
    constexpr wn_thin_form FORM = KIT::FORM;
    if constexpr (FORM == WN_THIN_GENERAL && JOB::PAIRS) {
        if (job->narrowed[0]) return copy_narrowed<FORM>(job, block);
        if (KIT::WHOLE && block->members == 1) return stage_members<FORM, 1>(job, block, which);
        if (KIT::WHOLE && block->members == 2) return stage_members<FORM, 2>(job, block, which);
    }
    if constexpr (FORM == WN_THIN_WIDE)
        copy_narrowed<FORM>(job, block);
    else
        stage_members<FORM, KIT::MEMBERS ? KIT::MEMBERS : wn_team_of(FORM)>(job, block, which);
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

/* So that C++17 takes the jobs' for templates. */
template <typename> WN_DEVICE void begin(void);
template <typename> WN_DEVICE void results(void);
template <typename> WN_DEVICE void fetch(void);
template <typename> WN_DEVICE void finish(void);

template <typename KIT, typename JOB> WN_DEVICE void run_block(const JOB &job) {
    constexpr wn_thin_form FORM = KIT::FORM;
    extern __shared__ __align__(128) uint8_t thin_memory[];
    __shared__ wn_thin_block kept; /* so that it takes no registers while warps multiply */
    const wn_thin_plan *plan = &job.plan;
    wn_thin_block block = locate_block(plan, thin_memory);
    bool fetches = block.warp == WN_THIN_WORKERS;
    if (block.part < WN_MAX_PRODUCTS && fetches) make_signals(plan, &block);
    if (block.part < WN_MAX_PRODUCTS && !fetches) clear_sums(plan, &block);
    if (!begin<KIT>(&job, &block)) return;
    if (FORM < WN_THIN_GENERAL) block.members = 1, block.team_shift = 0;
    if (fetches) {
        if (!(!KIT::WHOLE || plan->bulk_copies ? fetch_stages<true>(&job, &block, &kept)
                                               : fetch_stages<false>(&job, &block, &kept)))
            return;
        if constexpr (JOB::PAIRS && FORM >= WN_THIN_GENERAL) look_ahead(&job);
    } else {
        start_codebooks(&job, &block);
        const wn_thin_weights *weights;
        bool later_run;
        wn_thin_work work = plan_work<FORM>(&job, &block, &weights, &later_run);
        int loop = wn_from_lane(weights->loop, 0),
            buffers = 1 + (JOB::PAIRS && block.part == 0 && plan->inputs[1] != plan->inputs[0]);
        if (!settle(&job, &block)) return wn_copy_wait<0>();
        work.skew += (unsigned)(later_run ? block.bases[1] : block.bases[0]);
#pragma unroll 1
        for (int which = 0; which < buffers; which++) stage_inputs<KIT>(&job, &block, which);
        wn_copy_wait<0>();
        wn_meet<WN_THIN_THREADS>();
        wn_thin_multiply<KIT, JOB::PAIRS>(weights, loop, &work);
    }

    /* The last warps are the likeliest to be idle by now. */
    __syncwarp();
    block = kept;
    unsigned all = results<KIT>(&job, &block), first = (WN_THIN_WORKERS - threadIdx.x / WN_WARP) * WN_WARP;
    if (first >= all) {
        asm volatile("barrier.arrive 2, %0;" ::"n"((int)WN_THIN_THREADS) : "memory");
        return;
    }
    wn_await_inputs();
#pragma unroll 1
    for (; first < all; first += WN_THIN_THREADS) {
        auto fetched = fetch<KIT>(&job, &block, first + threadIdx.x % WN_WARP);
        if (first < WN_THIN_THREADS) asm volatile("barrier.sync 2, %0;" ::"n"((int)WN_THIN_THREADS) : "memory");
        finish<KIT>(&job, &block, fetched);
    }
}

/* Two blocks fill a multiprocessor: one computes, while the next kernel's fetches its weights. */
template <typename KIT, typename JOB>
static __global__ void __launch_bounds__(WN_THIN_THREADS, 2) thin_product(const __grid_constant__ JOB job) {
    if constexpr (KIT::COMPILED) run_block<KIT>(job);
}

/* It leaves registers for a block of the kernel that narrows its inputs. */
#if CUDART_VERSION >= 12040
#define WN_WIDE_BOUNDS __maxnreg__(120)
#else
#define WN_WIDE_BOUNDS __launch_bounds__(WN_THIN_THREADS, 1)
#endif
template <typename KIT, typename JOB>
static __global__ void WN_WIDE_BOUNDS wide_product(const __grid_constant__ JOB job) {
    if constexpr (KIT::COMPILED) run_block<KIT>(job);
}

template <typename JOB> using wn_thin_kernel = void(JOB);

template <typename KIT, typename JOB> static wn_thin_kernel<JOB> *wn_kernel_of(void) {
    if constexpr (KIT::FORM == WN_THIN_WIDE)
        return wide_product<KIT, JOB>;
    else
        return thin_product<KIT, JOB>;
}

/* With every loop, for any form but the wide. */
template <typename JOB> static wn_thin_kernel<JOB> *wn_whole_kernel(wn_thin_form form) {
    wn_thin_kernel<JOB> *const kernels[] = {
        thin_product<wn_kit<WN_THIN_LEAN>, JOB>, thin_product<wn_kit<WN_THIN_LONG>, JOB>,
        thin_product<wn_kit<WN_THIN_GENERAL>, JOB>, thin_product<wn_kit<WN_THIN_PRECISE>, JOB>};
    return kernels[form];
}

template <typename JOB> static void wn_thin_launch(const wn_step *step, const JOB *job, wn_thin_kernel<JOB> *kernel) {
    const wn_thin_plan *plan = &job->plan;
    if (!wn_step_proceed(step)) return;
    wn_cuda *cuda = wn_cuda_of(step->backend);
    wn_grid grid(plan->grid, WN_THIN_THREADS, plan->shared_bytes);
    grid.whole = plan->form == WN_THIN_WIDE;
    wn_launch(cuda, wn_alternate(cuda, grid), "thin_product", kernel, *job);
}

#endif
