/* What the ops that choose blocks share: scores for some rows at a time, and the exact top-k of each. */
#ifndef WN_BACKEND_CUDA_SELECT_CUH
#define WN_BACKEND_CUDA_SELECT_CUH

#include "backend/cuda/mixers.cuh"

/* A step is scored in parts, of a multiple of this many rows. Rows of scores are padded to a multiple of it too. */
enum { WN_SCORE_TILE = 64 };

/* Some adjacent rows of a step. */
struct wn_selection {
    wn_rows rows;
    float *scores; /* [rows][stride] */
    int stride;
    int block; /* 0 if every row has `stride` scores, and no entry in a table */
    int top;
    int unscored;    /* a row that sees at most this many blocks needs no scores */
    int32_t *chosen; /* [rows][top] */
};

WN_DEVICE int wn_visible_blocks(const wn_selection &selection, int row) {
    return selection.block ? (selection.rows.table[row].position + 1) / selection.block : selection.stride;
}

/* Scores a part that starts at row `first` of the step. None of its rows sees more than `widest` blocks. */
typedef void wn_scorer(const void *job, const wn_selection *part, int first, int widest);

/* The rest of a select op. It takes scratch, and launches nothing in a rehearsal. `shown` is optional. */
void wn_select(wn_step *step, int block, int top, wn_ref chosen, wn_ref shown, wn_scorer *score, const void *job);

/* How many blocks of threads stride over each row's keys, given how many would take one turn each. In all there are a
 * few for each multiprocessor, since in a recorded step most may find nothing to do. */
static inline int wn_striding_blocks(const wn_cuda *cuda, int rows, int turns, int each) {
    return WN_MIN(WN_MAX(each * cuda->multiprocessors / rows, 8), turns);
}

void wn_top_k(wn_cuda *cuda, const wn_selection *selection);

#endif
