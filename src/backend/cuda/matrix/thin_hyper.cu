/* A hyper-connection read as two jobs of the thin kernel.
 *
 * The first multiplies each stream apart, before its norm, which is only a factor; blocks of their own find the norms
 * meanwhile. The second joins the streams' products as it loads them. Many blocks of the first read the residual and
 * the shares, so it is the second that changes them. */
#include "backend/cuda/matrix/hyper.cuh"
#include "backend/cuda/matrix/thin.cuh"

struct hyper_job {
    enum { PAIRS = false };
    wn_hyper hyper;
    float *written, *normed; /* [rows][streams][width] */
    float *scales;           /* [rows][streams]: one over the root mean square and over the number of streams */
    float *partial;          /* [rows][streams][wn_hyper_low_stride] */
    wn_thin_plan plan;
};

WN_DEVICE int row_of(const wn_thin_block *block, int member) {
    return block->team * WN_TEAM + member;
}

/* ---- Down and inject. blockIdx.y is the stream. ---- */

struct down_job : hyper_job {
    int first_norm_block;
};

WN_DEVICE bool begin(const down_job *job, wn_thin_block *block) {
    const wn_hyper *hyper = &job->hyper;
    int stream = blockIdx.y, member = job->plan.parts[block->part].first_block + block->index - job->first_norm_block;
    wn_release_next();
    block->first_column = stream * hyper->width;
    if (blockIdx.x == 0 && threadIdx.x == 0) wn_prefetch(hyper->gain + block->first_column, hyper->width * 4);
    if (member < 0) return true;
    wn_kernel_begin();
    if (member >= block->members) return false;
    int row = row_of(block, member);
    float scale = wn_hyper_normalize(hyper, row, stream, job->written, job->normed, block->sums);
    if (threadIdx.x == 0) job->scales[row * hyper->streams + stream] = scale / hyper->streams;
    return false;
}

WN_DEVICE wn_thin_tile tile(const down_job *job, const wn_thin_block *block, int index) {
    return wn_thin_plain_tile(&job->plan, block, index);
}

WN_DEVICE wn_eight input(const down_job *job, const wn_thin_block *block, int member, unsigned column) {
    const wn_hyper *hyper = &job->hyper;
    int row = row_of(block, member);
    wn_eight gains = wn_load8(hyper->gain + block->first_column + column);
    wn_eight values = wn_load8(hyper->residual + wn_hyper_stream(hyper, row, blockIdx.y) + column);
    if (hyper->y) {
        float share = hyper->y_shares[row * hyper->streams + blockIdx.y];
        wn_eight y = wn_load8(hyper->y + (size_t)row * hyper->width + column);
        values = {wn_add_share(values.low, share, y.low), wn_add_share(values.high, share, y.high)};
    }
    return {wn_times(values.low, gains.low), wn_times(values.high, gains.high)};
}

/* Where the thread's result goes, or NULL. A warp finishes a tile. */
WN_DEVICE float *fetch(const down_job *job, const wn_thin_block *block) {
    const wn_hyper *hyper = &job->hyper;
    int warp = block->warp, member = threadIdx.x % WN_WARP / WN_TILE_ROWS;
    int output = (block->index * block->tiles + warp) * WN_TILE_ROWS + threadIdx.x % WN_TILE_ROWS;
    if (warp >= block->tiles || member >= block->members || output >= job->plan.parts[block->part].matrix.rows)
        return NULL;
    size_t stream = row_of(block, member) * hyper->streams + blockIdx.y;
    return job->partial + stream * wn_hyper_low_stride(hyper) + block->part * hyper->low + output;
}

WN_DEVICE void finish(const down_job *, const wn_thin_block *block, float *place) {
    if (place) *place = wn_thin_sum(block, block->warp, threadIdx.x % WN_WARP);
}

/* ---- Up and mix. A bundle of tiles is the same 8 columns of every stream. ---- */

struct up_job : hyper_job {
    int bundles; /* in a block, which has at least WN_TEAM warps for each */
};

/* Eight of a row's products with the whole normed residual, over the number of streams. */
WN_DEVICE wn_eight joined(const up_job *job, int row, int column) {
    int streams = job->hyper.streams;
    unsigned stride = wn_hyper_low_stride(&job->hyper);
    const float *partial = job->partial + (size_t)row * streams * stride + column,
                *scales = job->scales + row * streams;
    wn_eight sum = {};
#pragma unroll 1
    for (int first = 0; first < streams; first += 4) {
        WN_EACH(i, 4) {
            unsigned stream = min(first + i, streams - 1); /* no branch, so that the loads overlap */
            wn_eight eight = wn_load8(partial + stream * stride);
            float scale = scales[stream] * (first + i < streams);
            sum = {wn_add_scaled(sum.low, scale, eight.low), wn_add_scaled(sum.high, scale, eight.high)};
        }
    }
    return sum;
}

/* One more block than the product needs writes the shares, a thread for each member. */
WN_DEVICE bool begin(const up_job *job, wn_thin_block *block) {
    const wn_hyper *hyper = &job->hyper;
    wn_release_next();
    if (block->index < job->plan.blocks - 1) return true;
    wn_kernel_begin();
    int row = row_of(block, threadIdx.x);
    if (!hyper->shares || threadIdx.x >= block->members) return false;
    auto [low, high] = joined(job, row, hyper->low);
    const float logits[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    WN_EACH(i, WN_MAX_STREAMS) {
        if (i < hyper->streams) hyper->shares[row * hyper->streams + i] = 2 * wn_sigmoid(logits[i]);
    }
    return false;
}

WN_DEVICE wn_thin_tile tile(const up_job *job, const wn_thin_block *block, int index) {
    const wn_hyper *hyper = &job->hyper;
    const wn_thin_part *part = &job->plan.parts[0];
    int column = (block->index * job->bundles + index / hyper->streams) * WN_TILE_ROWS;
    return {part, part->matrix.data,
            column < hyper->width ? index % hyper->streams * hyper->width + column : part->matrix.rows};
}

WN_DEVICE wn_eight input(const up_job *job, const wn_thin_block *block, int member, unsigned column) {
    auto [low, high] = joined(job, row_of(block, member), column);
    return {wn_silu4(low), wn_silu4(high)};
}

/* A warp finishes a bundle for a member: lane 8s + c takes column c of streams s and s + 4. The last warps do it, as
 * they have no inputs to load. */
struct up_output {
    int bundle, member, column; /* `bundle` is negative if the warp has none */
    float normed[2], written[2];
};

WN_DEVICE int lane_stream(int i) {
    return threadIdx.x % WN_WARP / WN_TILE_ROWS + 4 * i;
}

WN_DEVICE up_output fetch(const up_job *job, const wn_thin_block *block) {
    const wn_hyper *hyper = &job->hyper;
    int warp = job->plan.warps - 1 - block->warp;
    up_output own = {warp / WN_TEAM, warp % WN_TEAM};
    own.column = (block->index * job->bundles + own.bundle) * WN_TILE_ROWS + threadIdx.x % WN_TILE_ROWS;
    if (own.bundle >= job->bundles || own.member >= block->members || own.column >= hyper->width) return {-1};
    WN_EACH(i, 2) {
        if (lane_stream(i) >= hyper->streams) break;
        size_t at = wn_hyper_stream(hyper, row_of(block, own.member), lane_stream(i)) + own.column;
        own.normed[i] = job->normed[at];
        if (hyper->y) own.written[i] = job->written[at];
    }
    return own;
}

WN_DEVICE void finish(const up_job *job, const wn_thin_block *block, up_output own) {
    const wn_hyper *hyper = &job->hyper;
    if (own.bundle < 0) return;
    int row = row_of(block, own.member), place = own.member * WN_TILE_ROWS + threadIdx.x % WN_TILE_ROWS;
    float mixed = 0;
    WN_EACH(i, 2) {
        if (lane_stream(i) >= hyper->streams) break;
        mixed += own.normed[i] * wn_sigmoid(wn_thin_sum(block, own.bundle * hyper->streams + lane_stream(i), place));
        if (hyper->y) hyper->residual[wn_hyper_stream(hyper, row, lane_stream(i)) + own.column] = own.written[i];
    }
    WN_EACH(i, 2) mixed += __shfl_xor_sync(WN_ALL_LANES, mixed, WN_TILE_ROWS << i);
    if (lane_stream(0) == 0) hyper->x[(size_t)row * hyper->width + own.column] = __fdividef(mixed, hyper->streams);
}

void wn_thin_hyper_read(const wn_step *caller, const wn_hyper_read_op *op) {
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
    if (!wn_step_proceed(&step)) return;

    job.plan = wn_thin_make_plan(&step, {first, first[1].rows ? 2 : 1, width, 1, streams, false});
    down_job down = {job, job.plan.blocks};
    down.plan.blocks += WN_MIN(step.rows, WN_TEAM);
    down.plan.shared_bytes = WN_MAX(down.plan.shared_bytes, width * (int)sizeof(float));
    wn_thin_launch(&step, &down, streams);

    job.plan = wn_thin_make_plan(
        &step, {&second, 1, job.hyper.low, streams, 1, false, false, WN_THIN_MAX_WARPS / WN_TEAM * streams});
    up_job up = {job, job.plan.parts[0].tiles / streams};
    up.plan.blocks++;
    int more_warps = WN_MAX(up.bundles * WN_TEAM - up.plan.warps, 0);
    up.plan.warps += more_warps, up.plan.shared_bytes += more_warps * WN_WARP * sizeof(float);
    wn_thin_launch(&step, &up);
}
