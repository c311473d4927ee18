/* Preparing a head of a query or key with one warp. Slot s of lane l is value 32 s + l. */
#ifndef WN_BACKEND_CUDA_HEADS_CUH
#define WN_BACKEND_CUDA_HEADS_CUH

#include "backend/cuda/mixers.cuh"

enum { WN_HEAD_SLOTS = WN_MAX_HEAD_DIM / WN_WARP };

/* wn_head_prep as kernels see it. */
struct wn_prep {
    const float *gain, *frequencies;
    float epsilon;
    int dim, pairs;
    bool adjacent;
};

static inline wn_prep wn_prep_of(const wn_head_prep *prep, int dim) {
    return {wn_as<float>(prep->gain), wn_as<float>(prep->frequencies), prep->epsilon, dim, prep->pairs, prep->adjacent};
}

/* A lane's values with those that they rotate with; or, as a "plan", what to multiply each by. */
struct wn_head {
    float own[WN_HEAD_SLOTS], partner[WN_HEAD_SLOTS];
};

WN_DEVICE int wn_head_partner(const wn_prep &prep, int i) {
    return prep.adjacent ? i ^ 1 : i < prep.pairs ? i + prep.pairs : i - prep.pairs;
}

/* Whole turns go first, against two words of 1 / 2 pi: angles reach the hundreds of thousands. */
WN_DEVICE void wn_sin_cos(float angle, float *sine, float *cosine) {
    const float high = 0x1.45f306p-3f, low = 0x1.b93910p-28f;
    float turns = fmaf(angle, low, fmaf(angle, high, -rintf(angle * high)));
    sincospif(2 * turns, sine, cosine);
}

/* Gains and rotation for all heads at one position. It reads weights alone, so it may precede wn_await_inputs. */
WN_DEVICE wn_head wn_plan_head(const wn_prep &prep, int position) {
    wn_head plan;
    float frequency[WN_HEAD_SLOTS];
#pragma unroll
    for (int s = 0; s < WN_HEAD_SLOTS; s++) {
        int i = WN_WARP * s + wn_lane(), partner = wn_head_partner(prep, i);
        bool rotates = i < 2 * prep.pairs;
        plan.own[s] = prep.gain && i < prep.dim ? prep.gain[i] : 1;
        plan.partner[s] = prep.gain && rotates ? prep.gain[partner] : (float)rotates;
        frequency[s] = rotates ? prep.frequencies[prep.adjacent ? i / 2 : min(i, partner)] : 0;
    }
#pragma unroll
    for (int s = 0; s < WN_HEAD_SLOTS; s++) {
        int i = WN_WARP * s + wn_lane();
        if (i >= 2 * prep.pairs) continue;
        float sine, cosine;
        wn_sin_cos(__fmul_rn((float)position, frequency[s]), &sine, &cosine);
        plan.own[s] *= cosine;
        plan.partner[s] *= i < wn_head_partner(prep, i) ? -sine : sine;
    }
    return plan;
}

WN_DEVICE wn_head wn_load_head(const wn_prep &prep, const float *values) {
    wn_head head;
#pragma unroll
    for (int s = 0; s < WN_HEAD_SLOTS; s++) {
        int i = WN_WARP * s + wn_lane();
        head.own[s] = i < prep.dim ? values[i] : 0;
        head.partner[s] = i < 2 * prep.pairs ? values[wn_head_partner(prep, i)] : 0;
    }
    return head;
}

/* Slots past the head's end get zeros. */
WN_DEVICE void wn_prepare_head(const wn_prep &prep, const wn_head &plan, const wn_head &head,
                               float out[WN_HEAD_SLOTS]) {
    float squares = 0;
#pragma unroll
    for (int s = 0; s < WN_HEAD_SLOTS; s++) squares = fmaf(head.own[s], head.own[s], squares);
    float factor = prep.gain ? wn_norm_factor(wn_warp_sum(squares), prep.dim, prep.epsilon) : 1;
#pragma unroll
    for (int s = 0; s < WN_HEAD_SLOTS; s++)
        out[s] = factor * fmaf(plan.own[s], head.own[s], plan.partner[s] * head.partner[s]);
}

template <typename T> WN_DEVICE void wn_store_head(T *to, int dim, const float values[WN_HEAD_SLOTS]) {
#pragma unroll
    for (int s = 0; s < WN_HEAD_SLOTS; s++) {
        if (WN_WARP * s < dim) wn_store1(to + WN_WARP * s + wn_lane(), values[s]);
    }
}

/* The queries of a step. */
struct wn_queries {
    wn_rows rows;
    const float *values; /* [rows][heads][stride] */
    int heads, stride;
    wn_prep prep;
};

WN_DEVICE const float *wn_query(const wn_queries &queries, int row, int head) {
    return queries.values + ((size_t)row * queries.heads + head) * queries.stride;
}

/* A warp prepares COUNT heads of a row, or as many as are left, into their place in out[rows][heads][dim]. */
template <int COUNT, typename T>
WN_DEVICE void wn_write_queries(const wn_queries &queries, const wn_head &plan, int row, int first, T *out) {
    wn_head heads[COUNT];
    int dim = queries.prep.dim;
#pragma unroll
    for (int h = 0; h < COUNT; h++)
        heads[h] = wn_load_head(queries.prep, wn_query(queries, row, min(first + h, queries.heads - 1)));
#pragma unroll
    for (int h = 0; h < COUNT; h++) {
        float values[WN_HEAD_SLOTS];
        wn_prepare_head(queries.prep, plan, heads[h], values);
        if (first + h < queries.heads)
            wn_store_head(out + ((size_t)row * queries.heads + first + h) * dim, dim, values);
    }
}

/* Prepares the first `rows` rows into out[rows][heads][dim], of float or __half. */
template <typename T> void wn_prepare_queries(wn_cuda *cuda, const wn_queries *queries, int rows, T *out);

/* Both appends and, in decoding, the same for all rows, in one kernel. There must be an append; the rest may be NULL.
 */
void wn_append(const wn_step *step, const wn_append_kv_op *kv, const wn_append_index_op *index,
               const wn_queries *queries, __half *prepared);

#endif
