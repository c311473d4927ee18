/* A hyper-connection read as two jobs of the thin kernel.
 *
 * The first multiplies each stream apart, before its norm, which is only a factor; blocks of their own find the norms
 * meanwhile. The second joins the streams' products as it loads them. Many blocks of the first read the residual and
 * the shares, so it is the second that changes them. */
#include "backend/cuda/matrix/hyper.cuh"
#include "backend/cuda/matrix/thin.cuh"

struct hyper_job {
    wn_thin_plan plan;
    wn_hyper hyper;
    float *written, *normed; /* [rows][streams][width] */
    float *scales;           /* [rows][streams] */
    float *partial;          /* [rows][streams][wn_hyper_low_stride] */
};

/* ---- Down and inject. blockIdx.y is the stream. ---- */

struct down_job : hyper_job {
    enum { IN_FLIGHT = 3 };
    int first_norm_block;
};

WN_DEVICE bool begin(const down_job *job, wn_thin_block *block) {
    const wn_hyper *hyper = &job->hyper;
    int stream = blockIdx.y, member = blockIdx.x / job->plan.teams - job->first_norm_block;
    wn_release_next();
    block->first_column = stream * hyper->width;
    if (blockIdx.x == 0 && threadIdx.x == 0) wn_prefetch(hyper->gain + block->first_column, hyper->width * 4);
    if (member < 0) return true;
    wn_kernel_begin();
    if (member >= block->members) return false;
    int row = wn_thin_member(block, member);
    float scale = wn_hyper_normalize(hyper, row, stream, job->written, job->normed, block->sums);
    if (threadIdx.x == 0) job->scales[row * hyper->streams + stream] = scale;
    return false;
}

WN_DEVICE wn_matrix tile(const down_job *job, const wn_thin_block *block, int index) {
    return wn_thin_rows(job->plan.parts[block->part].matrix, (block->index * block->tiles + index) * WN_TILE_ROWS);
}

WN_DEVICE void staged(const hyper_job *, const wn_thin_block *) {
}

WN_DEVICE float4 input(const down_job *job, const wn_thin_block *block, int member, int column) {
    return wn_times(wn_hyper_written(&job->hyper, wn_thin_member(block, member), blockIdx.y, column),
                    wn_load4(job->hyper.gain + block->first_column + column));
}

WN_DEVICE void finish(const down_job *job, const wn_thin_block *block) {
    const wn_hyper *hyper = &job->hyper;
    int per_block = block->tiles * WN_TILE_ROWS, shift = 31 - __clz(per_block);
    for (int item = threadIdx.x; item < block->members * per_block; item += blockDim.x) {
        int member = item >> shift, own = item & (per_block - 1), output = block->index * per_block + own;
        if (output >= job->plan.parts[block->part].matrix.rows) continue;
        size_t stream = (size_t)wn_thin_member(block, member) * hyper->streams + blockIdx.y;
        job->partial[stream * wn_hyper_low_stride(hyper) + block->part * hyper->low + output] =
            wn_thin_sum(block, own / WN_TILE_ROWS, member, own % WN_TILE_ROWS);
    }
}

/* ---- Up and mix. A bundle of tiles is the same 8 columns of every stream. ---- */

struct up_job : hyper_job {
    enum { IN_FLIGHT = 1 };
    int bundles; /* in a block */
};

WN_DEVICE bool begin(const up_job *job, wn_thin_block *) {
    wn_release_next();
    return true;
}

WN_DEVICE wn_matrix tile(const up_job *job, const wn_thin_block *block, int index) {
    const wn_hyper *hyper = &job->hyper;
    int bundle = index / hyper->streams, column = (block->index * job->bundles + bundle) * WN_TILE_ROWS;
    wn_matrix rows = wn_thin_rows(job->plan.parts[0].matrix, index % hyper->streams * hyper->width + column);
    if (bundle >= job->bundles || column >= hyper->width) rows.rows = 0;
    return rows;
}

/* Four of a row's products with the whole normed residual, over the number of streams. */
WN_DEVICE float4 joined(const up_job *job, int row, int column) {
    int streams = job->hyper.streams;
    float4 sum = {};
    for (int first = 0; first < streams; first += 4) {
        WN_EACH(i, 4) {
            size_t stream = (size_t)row * streams + min(first + i, streams - 1);
            float4 four = wn_load4(job->partial + stream * wn_hyper_low_stride(&job->hyper) + column);
            float scale = job->scales[stream];
            sum = wn_add_share(sum, first + i < streams ? scale : 0, four);
        }
    }
    return wn_times(sum, __frcp_rn(streams));
}

WN_DEVICE float4 input(const up_job *job, const wn_thin_block *block, int member, int column) {
    return wn_silu4(joined(job, wn_thin_member(block, member), column));
}

WN_DEVICE void write_shares(const up_job *job, const wn_thin_block *block, int item) {
    const wn_hyper *hyper = &job->hyper;
    int member = item / WN_MAX_STREAMS, stream = item % WN_MAX_STREAMS;
    if (member >= block->members || stream >= hyper->streams) return;
    int row = wn_thin_member(block, member);
    float4 four = joined(job, row, hyper->low + stream / 4 * 4);
    float own = stream & 2 ? (stream & 1 ? four.w : four.z) : (stream & 1 ? four.y : four.x);
    hyper->shares[row * hyper->streams + stream] = 2 * wn_sigmoid(own);
}

/* Eight adjacent lanes take the streams of one column of one member. */
WN_DEVICE void finish(const up_job *job, const wn_thin_block *block) {
    const wn_hyper *hyper = &job->hyper;
    int columns = job->bundles * WN_TILE_ROWS, stream = threadIdx.x % WN_MAX_STREAMS;
    int from_last = blockDim.x - 1 - threadIdx.x;
    if (block->index == 0 && hyper->shares) write_shares(job, block, from_last);
    for (int item = threadIdx.x / WN_MAX_STREAMS; item < block->members * columns;
         item += blockDim.x / WN_MAX_STREAMS) {
        int member = item / columns, own = item % columns, column = block->index * columns + own;
        int row = wn_thin_member(block, member);
        float mixed = 0;
        if (stream < hyper->streams && column < hyper->width) {
            size_t at = wn_hyper_stream(hyper, row, stream) + column;
            float normed = job->normed[at];
            if (hyper->y) hyper->residual[at] = job->written[at];
            int index = own / WN_TILE_ROWS * hyper->streams + stream;
            mixed = normed * wn_sigmoid(wn_thin_sum(block, index, member, own % WN_TILE_ROWS));
        }
        mixed = wn_warp_sum<WN_MAX_STREAMS>(mixed) * __frcp_rn(hyper->streams);
        if (stream == 0 && column < hyper->width) hyper->x[(size_t)row * hyper->width + column] = mixed;
    }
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

    job.plan = wn_thin_make_plan(&step, {&second, 1, job.hyper.low, streams, 1, false});
    up_job up = {job, job.plan.parts[0].tiles / streams};
    wn_thin_launch(&step, &up);
}
