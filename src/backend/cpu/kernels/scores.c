/* Index scores, and sieving them. */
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

void FOR_ISA(wn_fill_scores)(wn_cpu_kernels *kernels) {
    kernels->sum_positive = sum_positive;
    kernels->keep_larger = keep_larger;
    kernels->find_at_least = find_at_least;
}
