/* The inner loops that mix tokens or streams: softmaxes, the gated delta rule, and hyper-connections. */
#include <math.h>

#include "backend/cpu/kernels/simd.h"

static float soften(float *scores, int count, float *most) {
    for (; count % LANES; count++) scores[count] = -INFINITY;
    floats peaks = splat(*most), total = {0};
    for (int i = 0; i < count; i += LANES) peaks = larger(peaks, load(scores + i));
    float peak = peaks[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) peak = WN_MAX(peak, peaks[lane]);
    for (int i = 0; i < count; i += LANES) {
        floats shares = exponential(load(scores + i) - peak);
        store(scores + i, shares);
        total += shares;
    }
    *most = peak;
    return sum_lanes(total);
}

#define EACH_LANE_RUN UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++)

static void hide_later_cells(const wn_softmax_panel *state, float *scores, int first, int cells) {
    for (int cell = WN_MAX(state->positions[0] + 1 - first, 0); cell < cells; cell++) {
        EACH_LANE_RUN {
            float *at = scores + (size_t)cell * PANEL + v * LANES;
            store(at, choose(load_ints(state->positions + v * LANES) < first + cell, splat(-INFINITY), load(at)));
        }
    }
}

static void soften_panel(wn_softmax_panel *state, float *scores, int first, int cells, float *sums, int dim) {
    hide_later_cells(state, scores, first, cells);
    float *end = scores + (size_t)cells * PANEL;
    floats most[PANEL_VECTORS], total[PANEL_VECTORS] = {{0}}, fade[PANEL_VECTORS];
    EACH_LANE_RUN most[v] = load(state->most + v * LANES);
    for (const float *at = scores; at < end; at += PANEL) EACH_LANE_RUN most[v] = larger(most[v], load(at + v * LANES));
    for (float *at = scores; at < end; at += PANEL) {
        EACH_LANE_RUN {
            floats shares = exponential(load(at + v * LANES) - most[v]);
            store(at + v * LANES, shares);
            total[v] += shares;
        }
    }
    EACH_LANE_RUN {
        fade[v] = exponential(load(state->most + v * LANES) - most[v]);
        store(state->most + v * LANES, most[v]);
        store(state->total + v * LANES, multiply_add(load(state->total + v * LANES), fade[v], total[v]));
    }
    for (int i = 0; i < dim; i++, sums += PANEL)
        EACH_LANE_RUN store(sums + v * LANES, load(sums + v * LANES) * fade[v]);
}

/* One pass reads S^T k and S^T q and another updates S; the new S^T q follows from the old, as the update has rank 1.
 */
static void delta_rule(const wn_delta_strip *strip) {
#define EACH_COLUMN UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++)
    size_t dim = strip->dim;
    floats *matrix = (floats *)strip->matrix;
    for (size_t row = 0; row < (size_t)strip->rows; row++) {
        const float *q = strip->q + row * dim, *k = strip->k + row * dim;
        floats recalled[GROUP_VECTORS] = {{0}}, read[GROUP_VECTORS] = {{0}}, correction[GROUP_VECTORS];
        for (size_t i = 0; i < dim; i++) {
            EACH_COLUMN {
                recalled[v] = multiply_add(matrix[i * GROUP_VECTORS + v], splat(k[i]), recalled[v]);
                read[v] = multiply_add(matrix[i * GROUP_VECTORS + v], splat(q[i]), read[v]);
            }
        }
        floats decay = splat(strip->decay[row]);
        EACH_COLUMN {
            size_t at = row * dim + v * LANES;
            correction[v] = multiply_add(-decay, recalled[v], load(strip->v + at)) * strip->beta[row];
            store(strip->out + at, multiply_add(decay, read[v], correction[v] * strip->overlap[row]));
        }
        for (size_t i = 0; i < dim; i++) {
            floats key = splat(k[i]), *line = matrix + i * GROUP_VECTORS;
            EACH_COLUMN line[v] = multiply_add(key, correction[v], decay * line[v]);
        }
    }
}

static void blend_slots(const wn_gated_slot *slots, int count, int dim, float *out) {
    for (int i = 0; i < dim; i += LANES) {
        floats most = splat(-INFINITY), total = {0}, sum = {0};
        for (int s = 0; s < count; s++) most = larger(most, load(slots[s].gates + i) + load(slots[s].biases + i));
        for (int s = 0; s < count; s++) {
            floats share = exponential(load(slots[s].gates + i) - most + load(slots[s].biases + i));
            total += share;
            sum = multiply_add(share, load(slots[s].values + i), sum);
        }
        store(out + i, sum / total);
    }
}

INLINE void mix_streams_of(int streams, const float *restrict mixing, const float *y, int width,
                           float *restrict residual) {
    for (int at = 0; at < width; at += LANES) {
        floats old[WN_MAX_STREAMS];
        for (int i = 0; i < streams; i++) old[i] = load(residual + i * width + at);
        for (int j = 0; j < streams; j++) {
            floats sum = load(y + at) * mixing[j];
            for (int i = 0; i < streams; i++) sum = multiply_add(old[i], splat(mixing[(1 + i) * streams + j]), sum);
            store(residual + j * width + at, sum);
        }
    }
}

static void mix_streams(const float *mixing, const float *y, int streams, int width, float *residual) {
    if (streams == 4)
        mix_streams_of(4, mixing, y, width, residual);
    else
        mix_streams_of(streams, mixing, y, width, residual);
}

void FOR_ISA(wn_fill_mixers)(wn_cpu_kernels *kernels) {
    kernels->soften = soften;
    kernels->soften_panel = soften_panel;
    kernels->delta_rule = delta_rule;
    kernels->blend_slots = blend_slots;
    kernels->mix_streams = mix_streams;
}
