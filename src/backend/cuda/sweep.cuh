/* The running softmax of many queries that share staged cells, each with a mask of its own.
 *
 * Each query head of each row is a "query". A warp keeps 16 of one cache head in registers, with their sums. A turn
 * scores one stretch of cells and sums the values of the stretch before, and then takes the softmax. */
#ifndef WN_BACKEND_CUDA_SWEEP_CUH
#define WN_BACKEND_CUDA_SWEEP_CUH

#include "backend/cuda/attend.cuh"
#include "backend/cuda/warpgroup.cuh"

enum { WN_SWEEP_STAGES = 3 };

/* The widest heads leave few registers for scores. */
WN_INLINE constexpr int wn_stretch_cells(int dim) {
    return dim == 256 ? 32 : 64;
}

/* What one turn needs. */
template <int DIM> struct wn_sweep_stage { wn_staged<wn_stretch_cells(DIM), DIM> keys, values; };

/* The running softmax of a lane's two queries. `total` covers the lane's own cells only. */
template <int DIM> struct wn_sweep {
    enum { TILES = wn_stretch_cells(DIM) / WN_TILE, DIM_TILES = DIM / WN_TILE };
    uint32_t queries[DIM_TILES][4];
    uint32_t shares[TILES][4]; /* of the cells whose values are not in the sums yet */
    float dots[TILES][WN_TILE_SUMS];
    float most[2], total[2], sums[DIM_TILES][WN_TILE_SUMS];
};

/* Turns dot products into shares, and says by how much earlier ones shrink. `masks` has a word for each two tiles. */
template <int DIM>
WN_DEVICE void wn_share_out(wn_sweep<DIM> &run, const uint32_t masks[][2], float scale, float shrink[2]) {
    float most[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < run.TILES * WN_TILE_SUMS; i++) {
        int tile = i / WN_TILE_SUMS, e = i % WN_TILE_SUMS, side = wn_sum_side(e);
        uint32_t bit = 1u << (tile % 2 * WN_TILE + e % 2 + e / 4 * 8);
        if (!(masks[tile / 2][side] >> wn_sum_column(0) & bit)) run.dots[tile][e] = -INFINITY;
        most[side] = fmaxf(most[side], run.dots[tile][e]);
    }
#pragma unroll
    for (int side = 0; side < 2; side++) {
        /* Shares of up to 2^slack are as good as any, so the sums seldom need scaling. */
        const float slack = 6;
        float found = wn_warp_max<4>(most[side]) * scale;
        most[side] = found > run.most[side] + slack ? found : run.most[side];
        shrink[side] = wn_exp2(run.most[side] - most[side]);
        run.most[side] = most[side];
        run.total[side] *= shrink[side];
    }
#pragma unroll
    for (int i = 0; i < run.TILES * WN_TILE_SUMS; i++) {
        float *dot = &run.dots[i / WN_TILE_SUMS][i % WN_TILE_SUMS];
        run.total[wn_sum_side(i)] += *dot = wn_exp2(fmaf(*dot, scale, -most[wn_sum_side(i)]));
    }
}

template <int DIM> WN_DEVICE void wn_end_turn(wn_sweep<DIM> &run, const uint32_t masks[][2], float scale) {
    float shrink[2];
    wn_share_out(run, masks, scale, shrink);
#pragma unroll
    for (int tile = 0; tile < run.TILES; tile++) wn_round_tile(run.shares[tile], run.dots[tile]);
    if (__all_sync(WN_ALL_LANES, shrink[0] == 1 && shrink[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < run.DIM_TILES * WN_TILE_SUMS; i++)
        run.sums[i / WN_TILE_SUMS][i % WN_TILE_SUMS] *= shrink[wn_sum_side(i)];
}

/* A turn's products, by each warp alone. */
template <int DIM> WN_DEVICE void wn_multiply_alone(wn_sweep<DIM> &run, wn_sweep_stage<DIM> &cells) {
    uint32_t operand[4];
#pragma unroll
    for (int i = 0; i < run.TILES * run.DIM_TILES; i++) {
        wn_load_right(operand, cells.values, i / run.DIM_TILES, i % run.DIM_TILES);
        wn_multiply_tiles(run.sums[i % run.DIM_TILES], run.shares[i / run.DIM_TILES], operand);
    }
#pragma unroll
    for (int i = 0; i < run.TILES * WN_TILE_SUMS; i++) run.dots[i / WN_TILE_SUMS][i % WN_TILE_SUMS] = 0;
#pragma unroll
    for (int i = 0; i < run.DIM_TILES * run.TILES; i++) {
        wn_load_transposed(operand, cells.keys, i % run.TILES, i / run.TILES);
        wn_multiply_tiles(run.dots[i % run.TILES], run.queries[i / run.TILES], operand);
    }
}

/* The same by each four warps together. */
template <int DIM> WN_DEVICE void wn_multiply_together(wn_sweep<DIM> &run, wn_sweep_stage<DIM> &cells) {
    static_assert(DIM == 256, "two tiles of cells, and four lines");
    uint64_t keys = wn_describe_staged(cells.keys), values = wn_describe_staged(cells.values);
    wn_pin_sums(run.sums);
    wn_begin_products();
#pragma unroll
    for (int s = 0; s < run.DIM_TILES; s++) {
        wn_start_two_transposed(run.dots, run.queries[s], keys + wn_tile_distance(cells.keys, 0, s), s > 0);
        int tile = s / 8, n = s / 2 % 4 * 4; /* these go between those, which wait for one another */
        if (s % 2) wn_start_four(run.sums + n, run.shares[tile], values + wn_tile_distance(cells.values, tile, n));
    }
    wn_end_products();
    wn_pin_sums(run.dots);
    wn_pin_sums(run.sums);
}

template <bool TOGETHER, int DIM> WN_DEVICE void wn_multiply_stage(wn_sweep<DIM> &run, wn_sweep_stage<DIM> &cells) {
    if constexpr (TOGETHER)
        wn_multiply_together(run, cells);
    else
        wn_multiply_alone(run, cells);
}

/* Every warp calls this once for each turn. After it that turn's stage is full, and the one before is free. */
template <int THREADS, bool TOGETHER> WN_DEVICE void wn_await_stage(void) {
    wn_copy_wait<WN_SWEEP_STAGES - 2>();
    if constexpr (TOGETHER) wn_publish_staged();
    wn_meet<THREADS>();
}

/* A lane's two queries. One that is not `real` stands in for a query of the last row. */
struct wn_sweep_queries {
    int rows[2], heads[2];
    bool real[2];
};

/* In a block that starts at query `first_query` of the `rows` rows from `first_row` on. */
WN_DEVICE wn_sweep_queries wn_queries_of_lane(const wn_attention &attention, int kv_head, int first_row, int rows,
                                              int first_query) {
    wn_sweep_queries own;
#pragma unroll
    for (int side = 0; side < 2; side++) {
        int query = first_query + wn_warp() * WN_TILE + wn_sum_row(2 * side);
        own.real[side] = query / attention.group < rows;
        own.rows[side] = first_row + min(query / attention.group, rows - 1);
        own.heads[side] = kv_head * attention.group + query % attention.group;
    }
    return own;
}

/* `prepared` is [rows][heads][DIM]. */
template <int DIM>
WN_DEVICE void wn_begin_sweep(wn_sweep<DIM> &run, const wn_attention &attention, const wn_sweep_queries &own,
                              const __half *prepared) {
    run = {};
#pragma unroll
    for (int side = 0; side < 2; side++) {
        size_t head = (size_t)own.rows[side] * attention.queries.heads + own.heads[side];
        const uint32_t *pairs = (const uint32_t *)(prepared + head * DIM + wn_sum_column(0));
#pragma unroll
        for (int i = 0; i < DIM / 8; i++) run.queries[i / 2][i % 2 * 2 + side] = pairs[4 * i];
        run.most[side] = WN_NO_SCORE;
    }
}

template <int DIM>
WN_DEVICE void wn_end_sweep(const wn_sweep<DIM> &run, const wn_attention &attention, const wn_sweep_queries &own) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float total = wn_warp_sum<4>(run.total[side]);
        if (own.real[side])
            wn_write_tiles<DIM / WN_TILE>(attention, own.rows[side], own.heads[side], 0, run.sums, side, total);
    }
}

#endif
