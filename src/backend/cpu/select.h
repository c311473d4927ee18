/* Scoring the blocks that each row sees and keeping the best, whatever form the queries and keys have. */
#ifndef WN_BACKEND_CPU_SELECT_H
#define WN_BACKEND_CPU_SELECT_H

#include "backend/cpu/multiply.h"

typedef struct wn_selection wn_selection;
struct wn_selection {
    const void *op;
    int heads, dim, block, top;
    bool coded;           /* queries are given as spans, not floats */
    wn_ref weights;       /* optional, [heads] */
    wn_ref blocks, shown; /* the op's outputs */

    /* Sets rows `first` to first + heads - 1 of `queries`. */
    void (*prepare)(const wn_step *step, const wn_selection *selection, int row, const wn_input *queries, size_t first);

    /* The keys of `count` blocks within one page. `spare` has room for them as floats. */
    wn_slab (*keys)(const wn_step *step, const wn_selection *selection, const wn_row *row, int first, int count,
                    void *spare);
};

void wn_select(const wn_step *caller, const wn_selection *selection);

#endif
