/* Exact top-k: a radix selection, behind a vectorised sieve that leaves it little more than the winners. */
#include "backend/cpu/top_k.h"

#include <string.h>

#include "base/half.h"

enum {
    DIGIT_BITS = 8,
    SETS_PER_WINNER = 2,
    MOST_SETS = SETS_PER_WINNER * WN_MAX_SELECTED_BLOCKS,
    SIGN = INT32_MIN,
};

/* An integer that ranks as the score does. Adding zero makes -0 positive. */
static uint32_t rank_of(float score) {
    uint32_t bits = wn_float_bits(score + 0.0f);
    return bits ^ ((uint32_t)((int32_t)bits >> 31) | (uint32_t)SIGN);
}

static float score_of(uint32_t rank) {
    return wn_bits_float(rank & (uint32_t)SIGN ? rank ^ (uint32_t)SIGN : ~rank);
}

/* The rank of the lowest of the best `top`, found a digit at a time; and how many of that rank are among them. */
static uint32_t lowest_winner(const float *scores, int count, int top, int *ties) {
    uint32_t found = 0;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int counts[1 << DIGIT_BITS] = {0};
        uint32_t digit = 1 << DIGIT_BITS;
        for (int i = 0; i < count; i++) {
            uint32_t place = (rank_of(scores[i]) - found) >> shift;
            if (place < digit) counts[place]++;
        }
        while (counts[--digit] < top) top -= counts[digit];
        found |= digit << shift;
    }
    *ties = top;
    return found;
}

static void select_by_radix(const float *scores, int count, int top, int32_t *chosen) {
    int ties;
    uint32_t lowest = lowest_winner(scores, count, top, &ties);
    for (int i = 0, kept = 0; kept < top; i++) {
        uint32_t rank = rank_of(scores[i]);
        chosen[kept] = i;
        kept += rank == lowest ? ties-- > 0 : rank > lowest;
    }
}

/* Deals the scores into sets. The `top` best of the sets' maxima are scores too, so no winner is below them. Fails if
 * ties let too many through, or NaN too few. */
static bool select_by_sieve(const wn_cpu_kernels *kernels, const float *scores, int count, int top, int sets,
                            int32_t *chosen) {
    float kept[MOST_SETS];
    int32_t places[MOST_SETS];
    memcpy(kept, scores, sets * sizeof *kept);
    for (int first = sets; first + sets <= count; first += sets) kernels->keep_larger(scores + first, sets, kept);
    float bar = score_of(lowest_winner(kept, sets, top, &(int){0}));
    int found = kernels->find_at_least(scores, count, bar, MOST_SETS, places);
    if (found < top || found > MOST_SETS) return false;
    for (int i = 0; i < found; i++) kept[i] = scores[places[i]];
    select_by_radix(kept, found, top, chosen);
    for (int i = 0; i < top; i++) chosen[i] = places[chosen[i]];
    return true;
}

void wn_choose_top(const wn_cpu_kernels *kernels, const float *scores, int count, int top, int32_t *chosen) {
    int sets = WN_ROUND_UP(SETS_PER_WINNER * top, WN_GROUP);
    if (count <= top)
        for (int i = 0; i < top; i++) chosen[i] = i < count ? i : -1;
    else if (count < 3 * sets || sets > MOST_SETS || !select_by_sieve(kernels, scores, count, top, sets, chosen))
        select_by_radix(scores, count, top, chosen);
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
