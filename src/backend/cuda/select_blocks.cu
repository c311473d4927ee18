/* Index scores of a few heads over block keys.
 *
 * A dot product does not care in which order it takes its terms. So on tensor cores a lane loads 16 adjacent bytes of a
 * query and the same 16 of a key, and uses them as its share of two products. */
#include "backend/cuda/heads.cuh"
#include "backend/cuda/mma.cuh"
#include "backend/cuda/select.cuh"

enum {
    WARPS = 4,
    THREADS = WARPS * WN_WARP,
    HEADS = 4, /* the shape that tensor cores take */
    DIM = 128,
    PIECES = DIM / 8,
    LANE_PIECES = PIECES / 4,
};

WN_DEVICE const uint8_t *block_key(const wn_row &at, const wn_index_layout &index, int block) {
    return wn_row_page(&at, block * index.block) + wn_index_key(&index, block);
}

/* ---- Any shape, in float32: a warp for each key ---- */

template <typename T>
static __global__ void __launch_bounds__(THREADS)
    score_plainly(wn_selection selection, wn_index_layout index, const float *queries, int heads) {
    int row = blockIdx.y, visible = wn_visible_blocks(selection, row);
    wn_row at = selection.rows.table[row];
    wn_kernel_begin();
    if (visible <= selection.unscored) return;
    for (int block = wn_grid_warp(); block < visible; block += gridDim.x * WARPS) {
        const T *key = (const T *)block_key(at, index, block);
        float score = 0;
        for (int head = 0; head < heads; head++) {
            const float *query = queries + ((size_t)row * heads + head) * index.dim;
            float dot = 0;
            for (int i = 4 * wn_lane(); i < index.dim; i += 4 * WN_WARP)
                dot = wn_dot4(wn_load4(query + i), wn_load4(key + i), dot);
            score += fmaxf(wn_warp_sum(dot), 0);
        }
        if (wn_lane() == 0) selection.scores[(size_t)row * selection.stride + block] = score;
    }
}

/* ---- Tensor cores ---- */

/* sums[16][8] += the terms that these pieces hold, of two rows on the left and a column on the right. */
WN_DEVICE void multiply_pieces(float sums[4], uint4 upper, uint4 lower, uint4 right) {
    uint32_t first[4] = {upper.x, lower.x, upper.y, lower.y}, second[4] = {upper.z, lower.z, upper.w, lower.w};
    wn_mma_f16(sums, first, right.x, right.y);
    wn_mma_f16(sums, second, right.z, right.w);
}

WN_DEVICE int lane_piece(int i) {
    return 4 * i + wn_lane() % 4;
}

/* Decoding: keys go from memory straight to the left of the product, and one row's heads are its columns. */

enum { LANE_KEYS = 4, WARP_KEYS = 8 * LANE_KEYS };

WN_DEVICE void find_keys(const uint4 *places[LANE_KEYS], const wn_row &at, const wn_index_layout &index, int first,
                         int visible) {
#pragma unroll
    for (int k = 0; k < LANE_KEYS; k++)
        places[k] = (const uint4 *)block_key(at, index, min(first + 8 * k + wn_lane() / 4, visible - 1));
}

WN_DEVICE void load_keys(uint4 keys[LANE_KEYS][LANE_PIECES], const uint4 *const places[LANE_KEYS]) {
#pragma unroll
    for (int i = 0; i < LANE_KEYS * LANE_PIECES; i++)
        keys[i / LANE_PIECES][i % LANE_PIECES] = places[i / LANE_PIECES][lane_piece(i % LANE_PIECES)];
}

static __global__ void __launch_bounds__(THREADS)
    score_row(wn_selection selection, wn_index_layout index, wn_queries queries) {
    static_assert(WARPS == HEADS, "a warp prepares each head");
    __shared__ uint4 prepared[HEADS][PIECES];
    wn_release_next();
    int row = blockIdx.y, visible = wn_visible_blocks(selection, row), first = wn_grid_warp() * WARP_KEYS;
    if (visible <= selection.unscored || blockIdx.x * WARPS * WARP_KEYS >= visible) {
        if (blockIdx.x == 0) wn_await_inputs();
        return;
    }
    wn_row at = selection.rows.table[row];
    const uint4 *places[LANE_KEYS];
    find_keys(places, at, index, first, visible);
#pragma unroll
    for (int k = 0; k < LANE_KEYS; k++) wn_prefetch_line(places[k] + 4 * (wn_lane() % 4));
    queries.prep.dim = DIM;
    wn_head plan = wn_plan_head(queries.prep, at.position);
    wn_await_inputs();

    wn_head head = wn_load_head(queries.prep, wn_query(queries, row, wn_warp()));
    uint4 keys[LANE_KEYS][LANE_PIECES], query[LANE_PIECES];
    load_keys(keys, places);
    float values[WN_HEAD_SLOTS];
    wn_prepare_head(queries.prep, plan, head, values);
    wn_store_head((__half *)prepared[wn_warp()], DIM, values);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < LANE_PIECES; i++) query[i] = prepared[wn_lane() / 4 % HEADS][lane_piece(i)];

    while (first < visible) {
        float *scores = selection.scores + (size_t)row * selection.stride + first + wn_lane() / 4;
#pragma unroll
        for (int k = 0; k < LANE_KEYS; k += 2) {
            float dots[4] = {};
#pragma unroll
            for (int i = 0; i < LANE_PIECES; i++) multiply_pieces(dots, keys[k][i], keys[k + 1][i], query[i]);
            float upper = wn_warp_sum<2>(fmaxf(dots[0], 0) + fmaxf(dots[1], 0));
            float lower = wn_warp_sum<2>(fmaxf(dots[2], 0) + fmaxf(dots[3], 0));
            if (wn_lane() % 4 == 0) scores[8 * k] = upper, scores[8 * k + 8] = lower;
        }
        first += gridDim.x * WARPS * WARP_KEYS;
        if (first >= visible) break;
        find_keys(places, at, index, first, visible);
        load_keys(keys, places);
    }
}

/* Prompts: a warp keeps all heads of 16 rows in registers, and the block's warps share staged keys. */

enum { BLOCK_ROWS = 16 * WARPS, STAGE_KEYS = WN_SCORE_TILE, SPAN_KEYS = 8 * STAGE_KEYS };

/* Half a line of padding puts the pieces that eight lanes read together in different banks. */
typedef uint4 staged_keys[STAGE_KEYS][PIECES + 4];

WN_DEVICE void stage_keys(staged_keys to, const wn_row &at, const wn_index_layout &index, int first, int visible) {
    enum { KEYS_APART = THREADS / 8 };
    const uint4 *keys[STAGE_KEYS / KEYS_APART];
#pragma unroll
    for (int k = 0; k < STAGE_KEYS / KEYS_APART; k++)
        keys[k] = (const uint4 *)block_key(at, index, min(first + k * KEYS_APART + (int)threadIdx.x / 8, visible - 1));
#pragma unroll
    for (int k = 0; k < STAGE_KEYS / KEYS_APART; k++) {
#pragma unroll
        for (int line = 0; line < PIECES; line += 8)
            wn_copy_async(&to[k * KEYS_APART + threadIdx.x / 8][line + threadIdx.x % 8],
                          keys[k] + line + threadIdx.x % 8);
    }
    wn_copy_commit();
}

/* The scores of a lane's two rows, each for two of eight keys. */
WN_DEVICE float4 score_eight(const uint4 queries[2][HEADS][LANE_PIECES], const uint4 *key) {
    float dots[HEADS][4] = {};
#pragma unroll
    for (int i = 0; i < LANE_PIECES; i++) {
        uint4 piece = key[lane_piece(i)];
#pragma unroll
        for (int h = 0; h < HEADS; h++) multiply_pieces(dots[h], queries[0][h][i], queries[1][h][i], piece);
    }
    float scores[4];
#pragma unroll
    for (int e = 0; e < 4; e++)
        scores[e] = (fmaxf(dots[0][e], 0) + fmaxf(dots[1][e], 0)) + (fmaxf(dots[2][e], 0) + fmaxf(dots[3][e], 0));
    return {scores[0], scores[1], scores[2], scores[3]};
}

/* A block for each span of keys and 64 rows. */
static __global__ void __launch_bounds__(THREADS, 2)
    score_tiles(wn_selection selection, wn_index_layout index, const __half *prepared) {
    __shared__ __align__(128) staged_keys stages[2];
    int rows = selection.rows.count, last_row = min((int)(blockIdx.y + 1) * BLOCK_ROWS, rows) - 1;
    int visible = wn_visible_blocks(selection, last_row), start = blockIdx.x * SPAN_KEYS,
        end = min(start + SPAN_KEYS, visible);
    wn_row at = selection.rows.table[last_row];
    wn_kernel_begin();
    if (visible <= selection.unscored || start >= end) return;
    stage_keys(stages[0], at, index, start, visible);

    int row = blockIdx.y * BLOCK_ROWS + 16 * wn_warp() + wn_lane() / 4;
    uint4 queries[2][HEADS][LANE_PIECES];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const uint4 *pieces = (const uint4 *)prepared + (size_t)min(row + 8 * side, last_row) * HEADS * PIECES;
#pragma unroll
        for (int i = 0; i < HEADS * LANE_PIECES; i++)
            queries[side][i / LANE_PIECES][i % LANE_PIECES] = pieces[lane_piece(i)];
    }

    for (int first = start, stage = 0; first < end; first += STAGE_KEYS, stage ^= 1) {
        wn_copy_wait<0>();
        __syncthreads();
        if (first + STAGE_KEYS < end) stage_keys(stages[stage ^ 1], at, index, first + STAGE_KEYS, visible);
        float *upper = selection.scores + (size_t)row * selection.stride + first + 2 * (wn_lane() % 4);
        float *lower = upper + (size_t)8 * selection.stride;
#pragma unroll
        for (int k = 0; k < STAGE_KEYS; k += 8) {
            float4 scores = score_eight(queries, stages[stage][k + wn_lane() / 4]);
            if (row < rows) *(float2 *)(upper + k) = {scores.x, scores.y};
            if (row + 8 < rows) *(float2 *)(lower + k) = {scores.z, scores.w};
        }
    }
}

/* ---- The op ---- */

struct scoring {
    const wn_step *step;
    const wn_select_blocks_op *op;
    bool tiled;
    void *prepared; /* [rows][heads][dim]; a decode step on tensor cores prepares its own */
};

static void score(const void *context, const wn_selection *part, int first, int widest) {
    const scoring *job = (const scoring *)context;
    const wn_select_blocks_op *op = job->op;
    wn_cuda *cuda = wn_cuda_of(job->step->backend);
    int rows = part->rows.count, dim = op->index.dim;
    wn_queries queries = {part->rows, wn_as<float>(op->q) + (size_t)first * op->heads * dim, op->heads, dim,
                          wn_prep_of(&op->prep, dim)};
    wn_grid striding(dim3(wn_striding_blocks(cuda, rows, WN_CEIL_DIV(widest, WARPS * WARP_KEYS), 8), rows), THREADS);
    if (!job->tiled) {
        wn_prepare_queries(cuda, &queries, rows, (float *)job->prepared);
        wn_launch(cuda, striding, "score_plainly",
                  op->index.type == WN_CACHE_F32 ? score_plainly<float> : score_plainly<__half>, *part, op->index,
                  (const float *)job->prepared, op->heads);
    } else if (job->step->kind == WN_STEP_DECODE) {
        WN_LAUNCH(cuda, striding, score_row, *part, op->index, queries);
    } else {
        dim3 blocks(WN_CEIL_DIV(widest, SPAN_KEYS), WN_CEIL_DIV(rows, BLOCK_ROWS));
        wn_prepare_queries(cuda, &queries, rows, (__half *)job->prepared);
        WN_LAUNCH(cuda, wn_grid(blocks, THREADS), score_tiles, *part, op->index, (const __half *)job->prepared);
    }
}

void wn_cuda_select_blocks(const wn_step *caller, const wn_select_blocks_op *op) {
    wn_step step = *caller;
    bool fits = op->index.type == WN_CACHE_F16 && op->heads == HEADS && op->index.dim == DIM;
    scoring job = {&step, op, wn_cuda_of(step.backend)->tiled_scores && fits};
    size_t values = (size_t)step.rows * op->heads * op->index.dim;
    job.prepared = wn_scratch_take(&step, values * (job.tiled ? sizeof(__half) : sizeof(float)));
    wn_select(&step, op->index.block, op->top, op->blocks, op->scores, score, &job);
}
