/* Attention: the choice of kernels, the plain one for any shape, and the merging of splits. */
#include <math.h>

#include "backend/cuda/attend.cuh"
#include "backend/cuda/matrix/chained.cuh"

enum { WARPS = 4, THREADS = WARPS * WN_WARP };

/* ---- Any shape, in float32 ---- */

/* A lane's slots of one cell. */
WN_DEVICE void load_cell(const wn_kv_layout &kv, size_t plane, int head, wn_cell cell, float values[WN_HEAD_SLOTS]) {
    const uint8_t *start = cell.page + plane, *stored = start + wn_kv_cell(&kv, head, cell.position);
    const __half *scales = (const __half *)(start + wn_kv_scales(&kv, head, cell.position));
#pragma unroll
    for (int s = 0; s < WN_HEAD_SLOTS; s++) {
        int i = WN_WARP * s + wn_lane();
        float value = i >= kv.dim               ? 0
                      : kv.type == WN_CACHE_F32 ? ((const float *)stored)[i]
                      : kv.type == WN_CACHE_F16 ? __half2float(((const __half *)stored)[i])
                                                : (float)((const int8_t *)stored)[i] * __half2float(scales[s]);
        values[s] = cell.valid ? value : 0;
    }
}

/* Takes 32 cells, one from each lane, into a running softmax. They are summed apart first, which keeps the rounding
 * error of a long row small. */
WN_DEVICE void attend_to_cells(const wn_attention &attention, int kv_head, const wn_cell *cells,
                               const float query[WN_HEAD_SLOTS], float2 &measure, float sums[WN_HEAD_SLOTS]) {
    float values[WN_HEAD_SLOTS], added[WN_HEAD_SLOTS] = {}, score = -INFINITY;
#pragma unroll 2
    for (int c = 0; c < WN_WARP; c++) {
        load_cell(attention.kv, attention.kv.keys, kv_head, cells[c], values);
        float dot = 0;
#pragma unroll
        for (int s = 0; s < WN_HEAD_SLOTS; s++) dot = fmaf(query[s], values[s], dot);
        dot = wn_warp_sum(dot);
        if (c == wn_lane() && cells[c].valid) score = dot * attention.scale;
    }
    float most = fmaxf(measure.x, wn_warp_max(score)), shrink = wn_exp2(measure.x - most),
          share = wn_exp2(score - most);
    measure = {most, fmaf(measure.y, shrink, wn_warp_sum(share))};
#pragma unroll 2
    for (int c = 0; c < WN_WARP; c++) {
        load_cell(attention.kv, attention.kv.values, kv_head, cells[c], values);
        float weight = __shfl_sync(WN_ALL_LANES, share, c);
#pragma unroll
        for (int s = 0; s < WN_HEAD_SLOTS; s++) added[s] = fmaf(weight, values[s], added[s]);
    }
#pragma unroll
    for (int s = 0; s < WN_HEAD_SLOTS; s++) sums[s] = fmaf(sums[s], shrink, added[s]);
}

/* A warp for each row, head and split. */
static __global__ void __launch_bounds__(THREADS) attend_plainly(wn_attention attention) {
    __shared__ wn_cell cells[WARPS][WN_WARP];
    const wn_queries &queries = attention.queries;
    int row = wn_grid_warp() / queries.heads, head = wn_grid_warp() % queries.heads, dim = attention.kv.dim;
    wn_kernel_begin();
    if (row >= queries.rows.count) return;
    wn_row at = queries.rows.table[row];
    wn_cell_list list = wn_list_cells(attention, at.position);
    int start = blockIdx.y * list.split_slots, end = min(start + list.split_slots, list.count);
    if (start >= end) return;

    float query[WN_HEAD_SLOTS], sums[WN_HEAD_SLOTS] = {};
    float2 measure = {WN_NO_SCORE, 0};
    wn_prepare_head(queries.prep, wn_plan_head(queries.prep, at.position),
                    wn_load_head(queries.prep, wn_query(queries, row, head)), query);
    for (int first = start; first < end; first += WN_WARP) {
        int slot = first + wn_lane(), id = wn_slot_block(attention, row, list, slot);
        cells[wn_warp()][wn_lane()] = wn_find_cell(at, wn_slot_position(attention, list, slot, id));
        __syncwarp();
        attend_to_cells(attention, head / attention.group, cells[wn_warp()], query, measure, sums);
        __syncwarp();
    }
    if (attention.splits) {
        size_t split = wn_split_index(attention, row, head, blockIdx.y);
        if (wn_lane() == 0) attention.measures[split] = measure;
        return wn_store_head(attention.sums + split * dim, dim, sums);
    }
#pragma unroll
    for (int s = 0; s < WN_HEAD_SLOTS; s++) {
        sums[s] /= measure.y;
        if (attention.gated && WN_WARP * s < dim)
            sums[s] *= wn_sigmoid(wn_gates(attention, row, head)[WN_WARP * s + wn_lane()]);
    }
    wn_store_head(wn_result(attention, row, head), dim, sums);
}

/* ---- Merging ---- */

/* A warp for each row, head and 32 columns. Eight lanes take every fourth split, with all their loads in flight. */
static __global__ void __launch_bounds__(THREADS) merge_splits(wn_attention attention, wn_narrowed copy) {
    enum { OWN = WN_MOST_SPLITS / 4 };
    int dim = attention.kv.dim, row = blockIdx.y, head = wn_grid_warp() / (dim / 32);
    int column = wn_grid_warp() % (dim / 32) * 32 + 4 * (wn_lane() % 8), quarter = wn_lane() / 8;
    int splits = wn_list_cells(attention, attention.queries.rows.table[row].position).splits;
    if (head >= attention.queries.heads) return;
    size_t first = wn_split_index(attention, row, head, 0);
    wn_kernel_begin_releasing();

    float2 measures[OWN];
    float4 parts[OWN], sum = {};
    float4 gates = attention.gated ? wn_load4(wn_gates(attention, row, head) + column) : float4{};
    float most = WN_NO_SCORE, total = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        int split = 4 * i + quarter;
        measures[i] = split < splits ? attention.measures[first + split] : float2{WN_NO_SCORE, 0};
        parts[i] = split < splits ? wn_load4(attention.sums + (first + split) * dim + column) : float4{};
    }
#pragma unroll
    for (int i = 0; i < OWN; i++) most = fmaxf(most, measures[i].x);
    most = wn_warp_max(most);
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        float weight = wn_exp2(measures[i].x - most);
        total = fmaf(measures[i].y, weight, total);
        sum = wn_fma4(parts[i], weight, sum);
    }
    sum = wn_scale4(wn_sum_quarters(sum), 1 / wn_sum_quarters({total}).x);
    if (attention.gated) sum = wn_times4(sum, wn_sigmoid4(gates));
    if (quarter == 0) wn_store4(wn_result(attention, row, head) + column, sum);
    if (copy.codes)
        wn_store_narrowed(copy, row, head * dim + column / 32 * 32 + wn_lane() % 4 * 8, wn_gather_eight<4>(&sum.x));
}

/* ---- The op ---- */

static wn_attention describe(const wn_step *step, const wn_attend_op *op) {
    enum { LISTED_SPLITS = 17 }; /* two batches each of the usual list and its tail, so that eight rows make one wave */
    int dim = op->kv.dim;
    return {.queries = {wn_rows_of(step), wn_as<float>(op->q), op->heads, op->gated ? 2 * dim : dim,
                        wn_prep_of(&op->prep, dim)},
            .kv = op->kv,
            .group = op->heads / op->kv.heads,
            .gated = op->gated,
            .scale = (float)(M_LOG2E / sqrt(dim)),
            .blocks = wn_as<int32_t>(op->blocks),
            .top = op->blocks.buffer ? op->top : 0,
            .block = op->block,
            .most_splits = op->blocks.buffer ? LISTED_SPLITS : (int)WN_MOST_SPLITS,
            .out = wn_as<float>(op->out)};
}

/* No row has more splits than this. */
static int most_splits(const wn_attention *attention, int context) {
    int cells = attention->top ? WN_MIN(context, (attention->top + 1) * attention->block - 1) : context;
    return WN_MIN(WN_CEIL_DIV(cells, WN_BATCH_CELLS), attention->most_splits);
}

/* The position at which the rows of a prompt stop sweeping. */
static int sweep_limit(const wn_cuda *cuda, const wn_attention *attention, bool pools, int context) {
    enum { ADVANTAGE_OVER_POOLS = 3 };
    if (!attention->top) return context;
    int advantage = pools ? ADVANTAGE_OVER_POOLS : wn_sweep_advantage(cuda, attention);
    return cuda->masked_attention ? WN_MIN(context, advantage * attention->top * attention->block) : 0;
}

/* Scratch for prepared queries, which are `wanted` if the rows are few and go to tensor cores. */
static __half *take_prepared(wn_step *step, const wn_attention *attention, bool *wanted) {
    bool tiled = ((wn_cuda *)step->backend)->tiled_attention && wn_tiles_fit(attention);
    size_t values = (size_t)WN_MIN(step->rows, WN_DECODE_ROWS) * attention->queries.heads * attention->kv.dim;
    *wanted = tiled && step->rows <= WN_DECODE_ROWS;
    return (__half *)wn_scratch_take(step, values * sizeof(__half));
}

/* Only a decode step may have a `copy`. */
static void attend(const wn_step *caller, wn_attention attention, wn_narrowed copy) {
    wn_step step = *caller;
    wn_cuda *cuda = wn_cuda_of(step.backend);
    int heads = attention.queries.heads;
    bool tiled = cuda->tiled_attention && wn_tiles_fit(&attention), shares = tiled && step.kind == WN_STEP_PROMPT;
    bool pools = shares && wn_pools_fit(cuda, &attention);
    int dim = attention.kv.dim, splits = most_splits(&attention, step.context);
    int limit = shares ? sweep_limit(cuda, &attention, pools, step.context) : 0;

    /* A step takes what any smaller one would, wherever it starts. */
    size_t partials = (size_t)WN_MIN(step.rows, WN_DECODE_ROWS) * heads * splits, sweepers = WN_MIN(step.rows, limit);
    attention.sums = (float *)wn_scratch_take(&step, partials * dim * sizeof(float));
    attention.measures = (float2 *)wn_scratch_take(&step, partials * sizeof(float2));
    __half *queries = (__half *)wn_scratch_take(&step, (pools ? step.rows : sweepers) * heads * dim * sizeof(__half));
    uint32_t *masks =
        (uint32_t *)wn_scratch_take(&step, attention.top ? sweepers * wn_mask_words(limit) * sizeof(uint32_t) : 0);
    void *plans = wn_scratch_take(&step, pools ? wn_pooling_bytes(&attention, step.rows) : 0);
    if (!wn_step_proceed(&step)) return;

    if (step.rows <= WN_DECODE_ROWS) {
        attention.splits = splits;
    } else if (limit > step.first_position) {
        attention.first_row = WN_MIN(step.rows, limit - step.first_position);
        wn_attend_swept(cuda, &attention, attention.first_row, step.first_position, queries, masks);
    }
    if (pools && !attention.splits) wn_attend_pooled(cuda, &attention, step.first_position, queries, plans);
    if (tiled)
        wn_attend_gathered(cuda, &attention);
    else
        WN_LAUNCH(cuda, wn_grid(dim3(WN_CEIL_DIV(step.rows * heads, WARPS), WN_MAX(attention.splits, 1)), THREADS),
                  attend_plainly, attention);
    if (attention.splits)
        WN_LAUNCH(cuda, wn_grid(dim3(WN_CEIL_DIV(heads * dim, THREADS), step.rows), THREADS), merge_splits, attention,
                  copy);
}

void wn_cuda_attend(const wn_step *caller, const wn_attend_op *op) {
    wn_step step = *caller;
    wn_attention attention = describe(&step, op);
    bool prepares;
    __half *prepared = take_prepared(&step, &attention, &prepares);
    if (prepares && wn_step_proceed(&step))
        wn_prepare_queries(wn_cuda_of(step.backend), &attention.queries, step.rows, prepared);
    attention.prepared = prepared;
    attend(&step, attention, {});
}

static bool run_prompt_chain(const wn_step *step, const wn_cell_chain *chain) {
    if (!chain->attend || !wn_projects_bf16(step) || step->rows <= WN_DECODE_ROWS) return false;
    wn_attention attention = describe(step, chain->attend);
    if (!((wn_cuda *)step->backend)->tiled_attention || !wn_tiles_fit(&attention)) return false;
    attention.narrow = true;
    wn_cell_chain before = *chain;
    before.attend = NULL;
    wn_run_cell_chain(step, &before);
    attend(step, attention, {});
    wn_project_bf16(step, chain->out, (const uint16_t *)attention.out);
    return true;
}

bool wn_cuda_cell_chain(const wn_step *caller, const wn_cell_chain *chain) {
    if (caller->kind == WN_STEP_PROMPT) return run_prompt_chain(caller, chain);
    wn_step step = *caller;
    wn_project_ahead_of(&step, chain->in, 0, 0, chain->attend ? chain->out : NULL);
    wn_attention attention = chain->attend ? describe(&step, chain->attend) : wn_attention{};
    bool prepares = false;
    __half *prepared = chain->attend ? take_prepared(&step, &attention, &prepares) : NULL;
    wn_append(&step, chain->append_kv, chain->append_index, prepares ? &attention.queries : NULL, prepared);
    attention.prepared = prepared;
    if (chain->select) wn_cuda_select_blocks(&step, chain->select);
    if (!chain->attend) return true;
    wn_narrowed copy = wn_narrowed_for(&step, chain->out);
    attend(&step, attention, copy);
    wn_project_narrowed(&step, chain->out, copy);
    return true;
}
