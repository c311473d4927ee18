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

/* ROWS rows of WIDTH f16 values in shared memory, cut into "lines" of 64. Each row orders a line's 16-byte pieces in
 * its own way, so that the same piece of eight rows lies in different banks. Hopper's products read this layout too. */
template <int ROWS, int WIDTH> struct alignas(128) wn_staged { uint4 pieces[WIDTH / 64][ROWS][8]; };

/* Of row `base + row`, where `base` is a multiple of 8: a constant there costs nothing. */
template <typename S> WN_DEVICE uint4 *wn_piece(S &staged, int base, int row, int line, int piece) {
    return &staged.pieces[line][base + row][piece ^ (row & 7)];
}

template <typename S> WN_DEVICE __half *wn_staged_value(S &staged, int base, int row, int column) {
    return (__half *)wn_piece(staged, base, row, column / 64, column / 8 % 8) + column % 8;
}

/* The left or right half of one row of tile (down, across). */
template <typename S> WN_DEVICE uint4 *wn_tile_piece(S &staged, int down, int across, int row, int half) {
    return wn_piece(staged, WN_TILE * down, row, across / 4, across % 4 * 2 + half);
}

/* Tile (down, across) as a left operand, as a right one, or transposed as a right one. */
template <typename S> WN_DEVICE void wn_load_left(uint32_t out[4], S &staged, int down, int across) {
    wn_load_matrices(out, wn_tile_piece(staged, down, across, wn_lane() % 16, wn_lane() / 16));
}

template <typename S> WN_DEVICE void wn_load_right(uint32_t out[4], S &staged, int down, int across) {
    wn_load_matrices_transposed(out, wn_tile_piece(staged, down, across, wn_lane() % 16, wn_lane() / 16));
}

template <typename S> WN_DEVICE void wn_load_transposed(uint32_t out[4], S &staged, int down, int across) {
    wn_load_matrices(out, wn_tile_piece(staged, down, across, wn_lane() % 8 + wn_lane() / 16 * 8, wn_lane() / 8 % 2));
}

/* A block's dynamic shared memory. */
template <typename T> WN_DEVICE T *wn_shared_as(void) {
    extern __shared__ __align__(1024) uint8_t wn_tile_memory[];
    return (T *)wn_tile_memory;
}

#endif
