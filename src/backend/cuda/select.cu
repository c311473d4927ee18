/* Choosing blocks for as many rows at a time as a fixed amount of scratch holds. */
#include "backend/cuda/select.cuh"

enum {
    SCORE_BYTES = 256 << 20, /* unless one tile of rows alone takes more */
    MOST_PART_ROWS = 32768,  /* a grid's second axis is short */
    THREADS = 256,
};

/* A block for each row. */
static __global__ void __launch_bounds__(THREADS) show_scores(wn_selection part, float *shown, int width) {
    wn_kernel_begin();
    for (int i = threadIdx.x; i < wn_visible_blocks(part, blockIdx.x); i += THREADS)
        shown[(size_t)blockIdx.x * width + i] = part.scores[(size_t)blockIdx.x * part.stride + i];
}

/* The most blocks that any of the step's first `rows` rows sees. */
static int widest_row(const wn_step *step, int rows, int block) {
    return (step->kind == WN_STEP_PROMPT ? step->first_position + rows : step->context) / block;
}

static int score_stride(int width) {
    return WN_ROUND_UP(WN_MAX(width, 1), WN_SCORE_TILE);
}

void wn_select(wn_step *step, int block, int top, wn_ref chosen, wn_ref shown, wn_scorer *score, const void *job) {
    int width = step->context / block;
    size_t row_bytes = score_stride(width) * sizeof(float);
    size_t bytes = WN_MIN(step->rows * row_bytes, WN_MAX((size_t)SCORE_BYTES, WN_SCORE_TILE * row_bytes));
    float *scores = (float *)wn_scratch_take(step, bytes);
    if (!wn_step_proceed(step)) return;

    wn_cuda *cuda = wn_cuda_of(step->backend);
    int stride = score_stride(widest_row(step, step->rows, block));
    int part_rows = (int)WN_MIN(bytes / (stride * sizeof(float)), (size_t)MOST_PART_ROWS);
    if (part_rows < step->rows) part_rows -= part_rows % WN_SCORE_TILE;
    for (int first = 0; first < step->rows; first += part_rows) {
        wn_selection part = {.rows = {wn_rows_of(step).table + first, WN_MIN(part_rows, step->rows - first)},
                             .scores = scores,
                             .stride = stride,
                             .block = block,
                             .top = top,
                             .unscored = shown.buffer ? 0 : top,
                             .chosen = wn_as<int32_t>(chosen) + (size_t)first * top};
        int widest = widest_row(step, first + part.rows.count, block);
        if (widest > part.unscored) score(job, &part, first, widest);
        if (shown.buffer)
            WN_LAUNCH(cuda, wn_grid(part.rows.count, THREADS), show_scores, part,
                      wn_as<float>(shown) + (size_t)first * width, width);
        wn_top_k(cuda, &part);
    }
}

void wn_cuda_top_k(const wn_step *step, const wn_top_k_op *op) {
    if (!wn_step_proceed(step)) return;
    wn_selection all = {.rows = {NULL, step->rows},
                        .scores = wn_as<float>(op->scores),
                        .stride = op->width,
                        .top = op->top,
                        .chosen = wn_as<int32_t>(op->chosen)};
    wn_top_k(wn_cuda_of(step->backend), &all);
}
