/* Products of 16 x 16 tiles on tensor cores, a warp at a time.
 *
 * A lane holds eight sums of a tile. Rounded in pairs they are a left operand, so one product can feed the next
 * without leaving registers. */
#ifndef WN_BACKEND_CUDA_TILES_CUH
#define WN_BACKEND_CUDA_TILES_CUH

#include "backend/cuda/mixers.cuh"
#include "backend/cuda/mma.cuh"

enum { WN_TILE = 16, WN_TILE_SUMS = 8 };

/* Which of a lane's two rows sum e is in, and where that is in the tile. */
WN_DEVICE int wn_sum_side(int e) {
    return e / 2 % 2;
}

WN_DEVICE int wn_sum_row(int e) {
    return wn_lane() / 4 + 8 * wn_sum_side(e);
}

WN_DEVICE int wn_sum_column(int e) {
    return 2 * (wn_lane() % 4) + e % 2 + 8 * (e / 4);
}

WN_DEVICE void wn_round_tile(uint32_t left[4], const float sums[WN_TILE_SUMS]) {
#pragma unroll
    for (int i = 0; i < 4; i++) left[i] = wn_pack_f16(sums[2 * i], sums[2 * i + 1]);
}

/* sums += left . right */
WN_DEVICE void wn_multiply_tiles(float sums[WN_TILE_SUMS], const uint32_t left[4], const uint32_t right[4]) {
    wn_mma_f16(sums, left, right[0], right[1]);
    wn_mma_f16(sums + 4, left, right[2], right[3]);
}

/* Rows of WIDTH f16 values in shared memory, a multiple of 64. Each row orders its 16-byte pieces in its own way, so
 * that the same piece of eight rows lies in eight different banks. */
template <int WIDTH> struct alignas(128) wn_staged_row { uint4 pieces[WIDTH / 8]; };

/* Piece 8 * line + piece of a row. */
template <int WIDTH> WN_DEVICE uint4 *wn_piece(wn_staged_row<WIDTH> *rows, int row, int line, int piece) {
    return rows[row].pieces + 8 * line + (piece ^ (row & 7));
}

template <int WIDTH> WN_DEVICE __half *wn_staged_value(wn_staged_row<WIDTH> *rows, int row, int column) {
    return (__half *)wn_piece(rows, row, column / 64, column / 8 % 8) + column % 8;
}

/* Tile (down, across) of staged rows as a left operand, as a right one, or transposed as a right one. */
template <int WIDTH> WN_DEVICE void wn_load_left(uint32_t out[4], wn_staged_row<WIDTH> *rows, int down, int across) {
    wn_load_matrices(out, wn_piece(rows + WN_TILE * down, wn_lane() % 16, across / 4, across % 4 * 2 + wn_lane() / 16));
}

template <int WIDTH> WN_DEVICE void wn_load_right(uint32_t out[4], wn_staged_row<WIDTH> *rows, int down, int across) {
    wn_load_matrices_transposed(
        out, wn_piece(rows + WN_TILE * down, wn_lane() % 16, across / 4, across % 4 * 2 + wn_lane() / 16));
}

template <int WIDTH>
WN_DEVICE void wn_load_transposed(uint32_t out[4], wn_staged_row<WIDTH> *rows, int down, int across) {
    int row = wn_lane() % 8 + wn_lane() / 16 * 8;
    wn_load_matrices(out, wn_piece(rows + WN_TILE * down, row, across / 4, across % 4 * 2 + wn_lane() / 8 % 2));
}

/* A block's dynamic shared memory. */
template <typename T> WN_DEVICE T *wn_shared_as(void) {
    extern __shared__ __align__(128) uint8_t wn_tile_memory[];
    return (T *)wn_tile_memory;
}

#endif
