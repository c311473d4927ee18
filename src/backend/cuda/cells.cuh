/* Keys and values on their way from an f16 or int8 cache, through shared memory, to the operands of tile products. */
#ifndef WN_BACKEND_CUDA_CELLS_CUH
#define WN_BACKEND_CUDA_CELLS_CUH

#include "backend/cuda/tiles.cuh"

/* An invalid cell still has a place that may be read, though what is there must not be used. */
struct alignas(16) wn_cell {
    const uint8_t *page;
    int position, valid;
};

/* The keys, or the values, of one cache head. */
struct wn_plane {
    size_t offset;
    int heads, head;
};

template <int DIM, bool INT8> WN_DEVICE const uint8_t *wn_cell_data(wn_plane plane, wn_cell cell) {
    const wn_kv_layout kv = {INT8 ? WN_CACHE_INT8 : WN_CACHE_F16, plane.heads, DIM};
    return cell.page + plane.offset + wn_kv_cell(&kv, plane.head, cell.position & (WN_PAGE_TOKENS - 1));
}

template <int DIM> WN_DEVICE const __half *wn_cell_scales(wn_plane plane, wn_cell cell) {
    const wn_kv_layout kv = {WN_CACHE_INT8, plane.heads, DIM};
    return (const __half *)(cell.page + plane.offset +
                            wn_kv_scales(&kv, plane.head, cell.position & (WN_PAGE_TOKENS - 1)));
}

/* 127 times the scale of a group that saturated would round to infinity. */
WN_DEVICE __half2 wn_safe_scales(__half low, __half high) {
    return __hmin2(__halves2half2(low, high), __float2half2_rn(515.5f));
}

/* Codes LOW and HIGH of a word, times their scales. A byte below 0x64 is the f16 of 1024 plus that byte. */
template <int LOW, int HIGH> WN_DEVICE uint32_t wn_widen_codes(uint32_t codes, __half2 scales) {
    uint32_t biased = __byte_perm(codes ^ 0x80808080u, 0x64, 0x4040 | HIGH << 8 | LOW);
    __half2 values = __hmul2(__hsub2(*(const __half2 *)&biased, __float2half2_rn(1024 + 128)), scales);
    return *(const uint32_t *)&values;
}

/* ---- Staging ----
 *
 * Eight adjacent lanes take each of COUNT cells, to evenly spaced rows from threadIdx.x / 8 on. Invalid cells become
 * zeros. The caller commits the copies. */

/* As they are stored, asynchronously. */
template <int DIM, bool INT8, int COUNT, int ROWS, int WIDTH>
WN_DEVICE void wn_copy_cells(wn_staged<ROWS, WIDTH> &rows, wn_plane plane, const wn_cell (&cells)[COUNT]) {
    enum { PIECES = DIM / (INT8 ? 16 : 8) };
    int row = threadIdx.x / 8, piece = threadIdx.x % 8;
#pragma unroll
    for (int c = 0; c < COUNT; c++) {
        const uint4 *from = (const uint4 *)wn_cell_data<DIM, INT8>(plane, cells[c]) + piece;
#pragma unroll
        for (int line = 0; line < WIDTH / 64; line++) {
            if (piece < PIECES)
                wn_copy_async(wn_piece(rows, c * ROWS / COUNT, row, line, piece), from + 8 * line, cells[c].valid);
        }
    }
}

/* From int8 to f16, at once: for cells that many warps will read. */
template <int COUNT, int ROWS, int DIM>
WN_DEVICE void wn_widen_cells(wn_staged<ROWS, DIM> &rows, wn_plane plane, const wn_cell (&cells)[COUNT]) {
    enum { LINES = DIM / 64 };
    int row = threadIdx.x / 8, piece = threadIdx.x % 8;
    uint2 codes[COUNT * LINES];
    __half scales[COUNT * LINES];
#pragma unroll
    for (int i = 0; i < COUNT * LINES; i++) {
        codes[i] = ((const uint2 *)wn_cell_data<DIM, true>(plane, cells[i / LINES]))[i % LINES * 8 + piece];
        scales[i] = wn_cell_scales<DIM>(plane, cells[i / LINES])[i % LINES * 2 + piece / 4];
    }
#pragma unroll
    for (int i = 0; i < COUNT * LINES; i++) {
        __half2 scale = cells[i / LINES].valid ? wn_safe_scales(scales[i], scales[i]) : __float2half2_rn(0);
        *wn_piece(rows, i / LINES * ROWS / COUNT, row, i % LINES,
                  piece) = {wn_widen_codes<0, 1>(codes[i].x, scale), wn_widen_codes<2, 3>(codes[i].x, scale),
                            wn_widen_codes<0, 1>(codes[i].y, scale), wn_widen_codes<2, 3>(codes[i].y, scale)};
    }
}

/* ---- Cells that are read once, and so stay as they are stored ----
 *
 * Matrix loads move bytes in pairs, which gives a lane other int8 codes than its share of a tile. Rather than move
 * them, queries are laid out to match the keys, and sums are put in order at the end. */

template <int ROWS, int DIM, bool INT8> struct wn_stored_cells { wn_staged<ROWS, DIM> rows; };

template <int ROWS, int DIM> struct wn_stored_cells<ROWS, DIM, true> {
    wn_staged<ROWS, WN_MAX(DIM / 2, 64)> rows;
    __half scales[ROWS][DIM / WN_INT8_GROUP];
};

template <int COUNT, int ROWS, int DIM, bool INT8>
WN_DEVICE void wn_fetch_cells(wn_stored_cells<ROWS, DIM, INT8> &to, wn_plane plane, const wn_cell *listed) {
    wn_cell cells[COUNT];
#pragma unroll
    for (int c = 0; c < COUNT; c++) cells[c] = listed[c * ROWS / COUNT + threadIdx.x / 8];
    wn_copy_cells<DIM, INT8>(to.rows, plane, cells);
    if constexpr (INT8) {
        if (threadIdx.x >= ROWS) return;
        wn_cell cell = listed[threadIdx.x];
        constexpr int bytes = sizeof to.scales[0];
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(wn_shared_address(to.scales[threadIdx.x])),
                     "l"(wn_cell_scales<DIM>(plane, cell)), "n"(bytes), "r"(cell.valid ? bytes : 0)
                     : "memory");
    }
}

/* Where value i of a query goes, to meet that of a key. */
template <bool INT8> WN_DEVICE int wn_query_column(int i) {
    return INT8 ? (i & ~15) + i / 4 % 4 * 2 + i % 2 + i / 2 % 2 * 8 : i;
}

/* Tiles (down, 2 * pair) and (down, 2 * pair + 1), transposed as right operands. */
template <int ROWS, int DIM, bool INT8>
WN_DEVICE void wn_load_keys(uint32_t out[2][4], wn_stored_cells<ROWS, DIM, INT8> &keys, int down, int pair) {
    if constexpr (INT8) {
        uint32_t codes[4];
        wn_load_transposed(codes, keys.rows, down, pair);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            __half scale = keys.scales[down * WN_TILE + wn_sum_row(i)][pair];
            out[i % 2][i / 2 * 2] = wn_widen_codes<0, 1>(codes[i], wn_safe_scales(scale, scale));
            out[i % 2][i / 2 * 2 + 1] = wn_widen_codes<2, 3>(codes[i], wn_safe_scales(scale, scale));
        }
    } else {
        wn_load_transposed(out[0], keys.rows, down, 2 * pair);
        wn_load_transposed(out[1], keys.rows, down, 2 * pair + 1);
    }
}

/* TILES tiles of row `down` as right operands, from tile `across` on, which is a multiple of TILES. From int8, a
 * tile's even columns come first. */
template <int TILES, int ROWS, int DIM, bool INT8>
WN_DEVICE void wn_load_values(uint32_t (&out)[TILES][4], wn_stored_cells<ROWS, DIM, INT8> &values, int down,
                              int across) {
#pragma unroll
    for (int n = 0; n < TILES; n += INT8 ? 2 : 1) {
        if constexpr (INT8) {
            uint32_t codes[4];
            int group = (across + n) / 2;
            wn_load_right(codes, values.rows, down, group);
            if (TILES == 1 && across % 2) codes[0] = codes[2], codes[1] = codes[3];
#pragma unroll
            for (int i = 0; i < 2 * min(TILES, 2); i++) {
                int cell = down * WN_TILE + wn_sum_column(i % 2 * 4);
                __half2 scales = wn_safe_scales(values.scales[cell][group], values.scales[cell + 1][group]);
                out[n + i / 2][i % 2] = wn_widen_codes<0, 2>(codes[i], scales);
                out[n + i / 2][i % 2 + 2] = wn_widen_codes<1, 3>(codes[i], scales);
            }
        } else {
            wn_load_right(out[n], values.rows, down, across + n);
        }
    }
}

/* Puts sums over int8 values in their usual order. Lane t of four has columns 4t to 4t + 3. */
WN_DEVICE void wn_order_sums(float sums[WN_TILE_SUMS]) {
    float ordered[WN_TILE_SUMS];
#pragma unroll
    for (int e = 0; e < WN_TILE_SUMS; e++) {
        int holder = wn_sum_column(e) / 4, first = e % 2 * 4 + 2 * wn_sum_side(e);
        float early = __shfl_sync(WN_ALL_LANES, sums[first], holder, 4),
              late = __shfl_sync(WN_ALL_LANES, sums[first + 1], holder, 4);
        ordered[e] = wn_lane() % 2 ? late : early;
    }
#pragma unroll
    for (int e = 0; e < WN_TILE_SUMS; e++) sums[e] = ordered[e];
}

#endif
