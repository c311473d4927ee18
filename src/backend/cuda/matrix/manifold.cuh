/* Manifold-constrained hyper-connections. The mixer has so few rows that registers hold them. A block of the first
 * kernel owns a "slab", the same few columns of every stream: it applies the write there, and leaves that slab's part
 * of the logits and of the sum of squares. What follows adds the slabs up. MOST is the number of streams if that is 4,
 * and otherwise 8. */
#ifndef WN_BACKEND_CUDA_MATRIX_MANIFOLD_CUH
#define WN_BACKEND_CUDA_MATRIX_MANIFOLD_CUH

#include "backend/cuda/matrix/products.cuh"

struct manifold {
    float *residual;
    const float *y, *y_mixing; /* optional */
    int rows, streams, width;

    wn_matrix mixer;
    const float *base, *scales, *gain;
    float epsilon, floor;
    int iterations, slabs, block_rows;
    float *partial; /* for each row and slab: the logits and the squares */
    float *x, *mixing;
};

/* manifold_prompt.cu: for many rows of four streams, up to this wide. */
enum { WN_MANY_ROWS_WIDTH = 4096 };
void wn_read_many_rows(wn_step step, manifold m);

template <int MOST> WN_DEVICE int streams_of(const manifold *m) {
    return MOST == 4 ? 4 : m->streams;
}

/* Four columns of every stream of a row. */
template <int MOST> struct stream_columns { float4 streams[MOST]; };

template <int MOST> WN_DEVICE stream_columns<MOST> load_columns(const manifold *m, size_t row, int column) {
    stream_columns<MOST> own;
    const float *from = m->residual + row * streams_of<MOST>(m) * m->width + min(column, m->width - 4);
    WN_EACH(i, MOST) own.streams[i] = wn_load4(from + min(i, streams_of<MOST>(m) - 1) * m->width);
    return own;
}

/* Stream j after the write. `mixing` gives an entry of the row's. */
template <int MOST, typename MIXING>
WN_DEVICE float4 written_stream(const manifold *m, const stream_columns<MOST> &before, float4 y, int j, MIXING mixing) {
    int streams = streams_of<MOST>(m);
    float4 sum = wn_scale4(y, mixing(j));
    WN_EACH(i, MOST) sum = wn_fma4(before.streams[i], i < streams ? mixing((1 + i) * streams + j) : 0, sum);
    return sum;
}

WN_DEVICE float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

/* Dividing a row or a column only changes its factor: C[i][j] = row factor i * K[i][j] * column factor j. This gives a
 * lane the next divisor of its `line` of K, from the other side's factors. */
template <int MOST> WN_DEVICE float next_divisor(const float line[MOST], float other_factor, float floor_share) {
    float sums[2] = {floor_share};
    WN_EACH(j, MOST) sums[j % 2] = fmaf(line[j], __shfl_sync(WN_ALL_LANES, other_factor, j), sums[j % 2]);
    return sums[0] + sums[1];
}

/* Run by one warp, whose lane i has row i of K, the softmaxed matrix, and column i. */
template <int MOST> WN_DEVICE void write_mixing(const manifold *m, const float *logits, float *mixing) {
    int streams = streams_of<MOST>(m), lane = wn_lane();
    bool real = lane < streams;
    float row[MOST], column[MOST] = {}, largest = -INFINITY, sum = 0, floor = real ? m->floor : 1;
    WN_EACH(j, MOST) {
        row[j] = real && j < streams ? logits[(2 + lane) * streams + j] : -INFINITY;
        largest = fmaxf(largest, row[j]);
    }
    WN_EACH(j, MOST) sum += row[j] = expf(row[j] - largest);
    WN_EACH(j, MOST) row[j] = real && j < streams ? fmaf(row[j], reciprocal(sum), m->floor) : 0;
    WN_EACH(i, MOST * MOST) {
        float entry = __shfl_sync(WN_ALL_LANES, row[i % MOST], i / MOST);
        if (lane == i % MOST) column[i / MOST] = entry;
    }
    float row_divisor = 1, column_divisor = 1;
    if (m->iterations > 0) column_divisor = next_divisor<MOST>(column, 1, floor);
#pragma unroll 1
    for (int iteration = 1; iteration < m->iterations; iteration++) {
        row_divisor = next_divisor<MOST>(row, reciprocal(column_divisor), floor * row_divisor);
        column_divisor = next_divisor<MOST>(column, reciprocal(row_divisor), floor * column_divisor);
    }
    WN_EACH(j, MOST) row[j] *= reciprocal(row_divisor) * __shfl_sync(WN_ALL_LANES, reciprocal(column_divisor), j);
    if (!real) return;
    mixing[lane] = 2 * wn_sigmoid(logits[streams + lane]);
    WN_EACH(j, MOST) {
        if (j < streams) mixing[(1 + lane) * streams + j] = row[j];
    }
}

#endif
