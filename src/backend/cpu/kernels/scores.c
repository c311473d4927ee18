/* Index scores, and choosing among them. */
#include "backend/cpu/kernels/simd.h"

static void sum_positive(const float *products, const float *weights, int count, float *out) {
    floats sums[WN_SLAB / LANES] = {{0}};
    for (int i = 0; i < count; i++, products += WN_SLAB) {
        floats weight = splat(weights ? weights[i] : 1);
        UNROLL for (int v = 0; v < WN_SLAB / LANES; v++) {
            floats product = load(products + v * LANES);
            sums[v] = multiply_add((floats)((product > 0.0f) & (ints)product), weight, sums[v]);
        }
    }
    UNROLL for (int v = 0; v < WN_SLAB / LANES; v++) store(out + v * LANES, sums[v]);
}

static void keep_larger(const float *x, int count, float *out) {
    for (int i = 0; i < count; i += LANES) store(out + i, larger(load(x + i), load(out + i)));
}

static int find_at_least(const float *x, int count, float bar, int room, int32_t *places) {
    int found = 0;
    for (int first = 0; first < count; first += LANES) {
        if (first + LANES <= count && !any_lane(load(x + first) >= bar)) continue;
        if (found + LANES > room) return room + 1;
        for (int i = first; i < WN_MIN(first + LANES, count); i++) {
            places[found] = i;
            found += x[i] >= bar;
        }
    }
    return found;
}

/* Integers that rank as the scores do, whatever those are. Adding zero makes -0 positive. */
INLINE ints ranks_of(floats scores) {
    ints bits = (ints)(scores + 0.0f);
    return bits ^ (bits >> 31 & INT32_MAX);
}

INLINE int32_t rank_of(float score) {
    return ranks_of(splat(score))[0];
}

static int count_above(const float *scores, int count, int32_t bar) {
    ints counts = {0};
    int i = 0, total = 0;
    for (; i + LANES <= count; i += LANES) counts -= ranks_of(load(scores + i)) > bar;
    for (; i < count; i++) total += rank_of(scores[i]) > bar;
    UNROLL for (int lane = 0; lane < LANES; lane++) total += counts[lane];
    return total;
}

/* Bisects for the lowest rank that no more than `top` scores exceed; those equal to it fill what room is left. Counting
 * has no branches to mispredict, so up to 32 passes cost less than a few with a histogram. */
static void select_top(const float *scores, int count, int top, int32_t *chosen) {
    int64_t low = INT32_MIN, bar = INT32_MAX;
    int ties = top;
    while (low < bar && ties > 0) {
        int64_t middle = low + (bar - low) / 2;
        int above = count_above(scores, count, (int32_t)middle);
        if (above > top)
            low = middle + 1;
        else
            bar = middle, ties = top - above;
    }
    for (int i = 0, kept = 0; kept < top; i++) {
        int32_t rank = rank_of(scores[i]);
        chosen[kept] = i;
        kept += rank > bar;
        if (rank == bar && ties > 0) kept++, ties--;
    }
}

void FOR_ISA(wn_fill_scores)(wn_cpu_kernels *kernels) {
    kernels->sum_positive = sum_positive;
    kernels->select_top = select_top;
    kernels->keep_larger = keep_larger;
    kernels->find_at_least = find_at_least;
}
