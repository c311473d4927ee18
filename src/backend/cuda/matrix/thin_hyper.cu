/* A hyper-connection read as two jobs of the thin kernel.
 *
 * The first multiplies each stream apart, before its norm, which is only a factor; blocks of their own find the norms
 * meanwhile. The second joins the streams' products as it loads them. Many blocks of the first read the residual and
 * the shares, so it is the second that changes them. */
#include "backend/cuda/matrix/hyper.cuh"
#include "backend/cuda/matrix/thin_kits.cuh"

struct hyper_job {
    enum { PAIRS = false };
    wn_hyper hyper;
    float *written, *normed; /* [rows][streams][width] */
    float *scales;           /* [rows][streams]: one over the root mean square and over the number of streams */
    float *partial;          /* [rows][streams][wn_hyper_low_stride] */
    wn_thin_plan plan;
};

WN_DEVICE int row_of(const wn_thin_block *block, int member) {
    return (block->team << block->team_shift) + member;
}

WN_DEVICE bool settle(const hyper_job *, wn_thin_block *) {
    return true;
}

/* ---- Down and inject. A layer is a stream. ---- */

struct down_job : hyper_job {};

template <typename> WN_DEVICE bool begin(const down_job *job, wn_thin_block *block) {
    const wn_hyper *hyper = &job->hyper;
    int stream = block->layer;
    block->first_column = stream * hyper->width;
    if (block->part < WN_MAX_PRODUCTS) return true;
    wn_release_next();
    if (block->index >= block->members) return false;
    for (int column = 8 * threadIdx.x; column < hyper->width; column += 8 * WN_THIN_THREADS)
        wn_prefetch_line(hyper->gain + block->first_column + column);
    wn_await_inputs();
    int row = row_of(block, block->index);
    float scale = wn_hyper_normalize(hyper, row, stream, job->written, job->normed, wn_shared_at<float>(block->memory));
    if (threadIdx.x == 0) job->scales[row * hyper->streams + stream] = scale / hyper->streams;
    return false;
}

WN_DEVICE wn_thin_run run(const down_job *job, const wn_thin_block *block, int) {
    const wn_thin_weights *weights = &job->plan.parts[block->part].weights;
    return {weights, weights->matrix.data, block->first_bundle * WN_TILE_ROWS};
}

/* Indices into the arrays of these names. */
struct down_source {
    int gain, residual, y, share;
};

WN_DEVICE down_source source(const down_job *job, const wn_thin_block *block, int member, int column) {
    const wn_hyper *hyper = &job->hyper;
    int row = row_of(block, member), stream = row * hyper->streams + block->layer;
    if (member == 0 && (unsigned)column < hyper->width) wn_prefetch_line(hyper->gain + block->first_column + column);
    return {block->first_column + column, stream * hyper->width + column, row * hyper->width + column, stream};
}

WN_DEVICE wn_eight input(const down_job *job, down_source source, int further) {
    const wn_hyper *hyper = &job->hyper;
    wn_eight values = wn_load8(hyper->residual + source.residual + further), y = {};
    float share = 0;
    if (hyper->y) y = wn_load8(hyper->y + source.y + further), share = hyper->y_shares[source.share];
    wn_eight gains = wn_load8(hyper->gain + source.gain + further);
    return {wn_times4(wn_add_share(values.low, share, y.low), gains.low),
            wn_times4(wn_add_share(values.high, share, y.high), gains.high)};
}

template <typename> WN_DEVICE unsigned results(const down_job *, const wn_thin_block *block) {
    return wn_thin_results(block);
}

struct down_output {
    unsigned sums; /* 0 if the thread has no result */
    unsigned index;
};

template <typename> WN_DEVICE down_output fetch(const down_job *job, const wn_thin_block *block, unsigned result) {
    const wn_hyper *hyper = &job->hyper;
    wn_thin_result at = wn_thin_result_at(block, result);
    int output = (block->first_bundle + at.bundle) * WN_TILE_ROWS + at.row;
    if (at.bundle >= block->bundles || at.member >= block->members ||
        output >= job->plan.parts[block->part].weights.matrix.rows)
        return {};
    unsigned stream = row_of(block, at.member) * hyper->streams + block->layer;
    return {wn_thin_sums_at(block, at), stream * wn_hyper_low_stride(hyper) + block->part * hyper->low + output};
}

template <typename> WN_DEVICE void finish(const down_job *job, const wn_thin_block *block, down_output output) {
    if (output.sums) job->partial[output.index] = wn_thin_sum(block, output.sums);
}

/* ---- Up and mix. A bundle of tiles is the same 8 columns of every stream. ---- */

struct up_job : hyper_job {};

/* Indices into the arrays of these names, for the first stream. */
struct up_source {
    unsigned partial, scales;
};

WN_DEVICE up_source source(const up_job *job, const wn_thin_block *block, int member, int column) {
    unsigned first = row_of(block, member) * job->hyper.streams;
    return {first * wn_hyper_low_stride(&job->hyper) + column, first};
}

/* Eight of a row's products with the whole normed residual, over the number of streams. */
WN_DEVICE wn_eight joined(const up_job *job, up_source source, int further) {
    int streams = job->hyper.streams;
    unsigned stride = wn_hyper_low_stride(&job->hyper);
    wn_eight sum = {};
#pragma unroll 1
    for (int first = 0; first < streams; first += 4) {
        WN_EACH(i, 4) {
            unsigned stream = min(first + i, streams - 1); /* no branch, so that the loads overlap */
            wn_eight eight = wn_load8(job->partial + (source.partial + further + stream * stride));
            float scale = job->scales[source.scales + stream] * (first + i < streams);
            sum = {wn_fma4(eight.low, scale, sum.low), wn_fma4(eight.high, scale, sum.high)};
        }
    }
    return sum;
}

/* A member's extra block writes its shares. */
template <typename> WN_DEVICE bool begin(const up_job *job, wn_thin_block *block) {
    const wn_hyper *hyper = &job->hyper;
    if (block->part < WN_MAX_PRODUCTS) return true;
    wn_release_next();
    if (block->index >= block->members || threadIdx.x > 0) return false;
    wn_await_inputs();
    int row = row_of(block, block->index);
    auto [low, high] = joined(job, source(job, block, block->index, hyper->low), 0);
    const float logits[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    WN_EACH(i, WN_MAX_STREAMS) {
        if (i < hyper->streams) hyper->shares[row * hyper->streams + i] = 2 * wn_sigmoid(logits[i]);
    }
    return false;
}

WN_DEVICE wn_thin_run run(const up_job *job, const wn_thin_block *block, int stream) {
    const wn_thin_weights *weights = &job->plan.parts[0].weights;
    return {weights, weights->matrix.data, stream * job->hyper.width + block->first_bundle * WN_TILE_ROWS};
}

WN_DEVICE wn_eight input(const up_job *job, up_source source, int further) {
    auto [low, high] = joined(job, source, further);
    return {wn_silu4(low), wn_silu4(high)};
}

/* A warp finishes a bundle for a member: lane 8s + c takes column c of streams s and s + 4. */
template <typename> WN_DEVICE unsigned results(const up_job *, const wn_thin_block *block) {
    return block->bundles * WN_WARP << block->team_shift;
}

struct up_output {
    unsigned sums;        /* 0 if the warp has no results */
    unsigned residual, x; /* indices */
    float normed[2], written[2];
};

WN_DEVICE int lane_stream(int i) {
    return threadIdx.x % WN_WARP / WN_TILE_ROWS + 4 * i;
}

template <typename> WN_DEVICE up_output fetch(const up_job *job, const wn_thin_block *block, unsigned result) {
    const wn_hyper *hyper = &job->hyper;
    wn_thin_result at = wn_thin_result_at(block, result / WN_WARP * WN_TILE_ROWS + result % WN_TILE_ROWS);
    if (at.bundle >= block->bundles || at.member >= block->members) return {};
    unsigned row = row_of(block, at.member), column = (block->first_bundle + at.bundle) * WN_TILE_ROWS + at.row;
    up_output own = {wn_thin_sums_at(block, at) + lane_stream(0) * wn_thin_tile_sums(block),
                     (unsigned)wn_hyper_stream(hyper, row, lane_stream(0)) + column, row * hyper->width + column};
    WN_EACH(i, 2) {
        if (lane_stream(i) >= hyper->streams) break;
        own.normed[i] = job->normed[own.residual + 4 * i * hyper->width];
        if (hyper->y) own.written[i] = job->written[own.residual + 4 * i * hyper->width];
    }
    return own;
}

template <typename> WN_DEVICE void finish(const up_job *job, const wn_thin_block *block, up_output own) {
    const wn_hyper *hyper = &job->hyper;
    if (!own.sums) return;
    float mixed = 0;
    WN_EACH(i, 2) {
        if (lane_stream(i) >= hyper->streams) break;
        mixed += own.normed[i] * wn_sigmoid(wn_thin_sum(block, own.sums + 4 * i * wn_thin_tile_sums(block)));
        if (hyper->y) hyper->residual[own.residual + 4 * i * hyper->width] = own.written[i];
    }
    WN_EACH(i, 2) mixed += __shfl_xor_sync(WN_ALL_LANES, mixed, WN_TILE_ROWS << i);
    if (lane_stream(0) == 0) hyper->x[own.x] = __fdividef(mixed, hyper->streams);
}

template <typename JOB> static void launch(const wn_step *step, const JOB *job) {
    const wn_thin_plan *plan = &job->plan;
    wn_thin_kernel<JOB> *kit = plan->form == WN_THIN_LEAN
                                   ? wn_first_kit<JOB, WN_THIN_LEAN, 1, WN_Q8_LOOPS>(plan)
                                   : wn_first_kit<JOB, WN_THIN_GENERAL, WN_TEAM, WN_Q8_LOOPS>(plan);
    wn_thin_launch(step, job,
                   kit && ((const wn_cuda *)step->backend)->matrix->kits ? kit : wn_whole_kernel<JOB>(plan->form));
}

void wn_thin_hyper_read(const wn_step *caller, const wn_hyper_read_op *op) {
    if (wn_hyper_fits_registers(caller, op)) return wn_held_hyper_read(caller, op);
    wn_step step = *caller;
    wn_matrix first[] = {wn_matrix_of(&step, &op->down), wn_optional_matrix_of(&step, &op->inject)};
    wn_matrix second = wn_matrix_of(&step, &op->up);
    hyper_job job = {};
    job.hyper = wn_hyper_of(op);
    int streams = job.hyper.streams, width = job.hyper.width;
    size_t stream_floats = (size_t)step.rows * streams * sizeof(float);
    job.written = (float *)wn_scratch_take(&step, stream_floats * width);
    job.normed = (float *)wn_scratch_take(&step, stream_floats * width);
    job.scales = (float *)wn_scratch_take(&step, stream_floats);
    job.partial = (float *)wn_scratch_take(&step, stream_floats * wn_hyper_low_stride(&job.hyper));

    down_job down = {job};
    down.plan = wn_thin_make_plan(&step, {.matrices = first,
                                          .count = first[1].rows ? 2 : 1,
                                          .cols = width,
                                          .bundle = 1,
                                          .repeats = streams,
                                          .shifted = true,
                                          .extra_bytes = width * (int)sizeof(float)});
    launch(&step, &down);

    up_job up = {job};
    up.plan = wn_thin_make_plan(&step, {.matrices = &second,
                                        .count = 1,
                                        .cols = job.hyper.low,
                                        .bundle = streams,
                                        .repeats = 1,
                                        .extra_bytes = first[1].rows > 0});
    launch(&step, &up);
}
