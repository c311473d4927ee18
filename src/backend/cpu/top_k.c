/* Exact top-k: a selection, behind a sieve that leaves it little more than the winners. */
#include "backend/cpu/top_k.h"

#include <string.h>

enum { SETS_PER_WINNER = 2, MOST_SETS = SETS_PER_WINNER * WN_MAX_SELECTED_BLOCKS };

/* Deals the scores into sets. The `top` best of the sets' maxima are scores too, so no winner is below them. Fails if
 * ties let too many through, or NaN too few. */
static bool select_by_sieve(const wn_cpu_kernels *kernels, const float *scores, int count, int top, int sets,
                            int32_t *chosen) {
    float kept[MOST_SETS];
    int32_t places[MOST_SETS];
    memcpy(kept, scores, sets * sizeof *kept);
    for (int first = sets; first + sets <= count; first += sets) kernels->keep_larger(scores + first, sets, kept);
    kernels->select_top(kept, sets, top, places);
    float bar = INFINITY;
    for (int i = 0; i < top; i++) bar = WN_MIN(bar, kept[places[i]]);
    int found = kernels->find_at_least(scores, count, bar, MOST_SETS, places);
    if (found < top || found > MOST_SETS) return false;
    for (int i = 0; i < found; i++) kept[i] = scores[places[i]];
    kernels->select_top(kept, found, top, chosen);
    for (int i = 0; i < top; i++) chosen[i] = places[chosen[i]];
    return true;
}

void wn_choose_top(const wn_cpu_kernels *kernels, const float *scores, int count, int top, int32_t *chosen) {
    int sets = WN_ROUND_UP(SETS_PER_WINNER * top, WN_GROUP);
    if (count <= top)
        for (int i = 0; i < top; i++) chosen[i] = i < count ? i : -1;
    else if (count < 3 * sets || sets > MOST_SETS || !select_by_sieve(kernels, scores, count, top, sets, chosen))
        kernels->select_top(scores, count, top, chosen);
}

static void choose_row(void *context, int row, int thread) {
    (void)thread;
    const wn_op_job *job = context;
    const wn_top_k_op *op = job->op;
    wn_choose_top(wn_kernels_of(job->step), wn_floats(op->scores, row, op->width), op->width, op->top,
                  (int32_t *)wn_ref_pointer(op->chosen) + (size_t)row * op->top);
}

void wn_cpu_top_k(const wn_step *step, const wn_top_k_op *op) {
    wn_cpu_for_rows(step, op, (size_t)4 * op->width + (size_t)64 * op->top, choose_row);
}
