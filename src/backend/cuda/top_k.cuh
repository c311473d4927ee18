/* The exact top-k of rows of block scores. */
#ifndef WN_BACKEND_CUDA_TOP_K_CUH
#define WN_BACKEND_CUDA_TOP_K_CUH

#include "backend/cuda/mixers.cuh"

/* Rows of scores are padded to a multiple of this, with anything. */
enum { WN_SCORE_PADDING = 64 };

/* Some adjacent rows of a step. A row that sees at most `top` blocks needs no scores. */
struct wn_selection {
    wn_rows rows;
    float *scores; /* [rows][stride], none of them negative or NaN */
    int stride, block, top;
    int32_t *chosen; /* [rows][top] */
};

WN_DEVICE int wn_visible_blocks(const wn_selection &selection, int row) {
    return (selection.rows.table[row].position + 1) / selection.block;
}

void wn_top_k(wn_cuda *cuda, const wn_selection *selection);

#endif
