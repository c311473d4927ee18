/* Latent attention for a decode step, once wn_make_latents has made the step's own rows. A row's slots come in tiles of
 * 16. The first kernel deals out the tiles: it unpacks them, and finds each head's shares of them. The second deals out
 * the columns, and sums each over all tiles. So no sums have to be joined between blocks, and their order depends on
 * the row's position alone. Further blocks of both kernels save rings, which so takes no kernel of its own.
 *
 * In both grids, the second axis is for groups of 16 heads and the third for rows. */
#ifndef WN_BACKEND_CUDA_LATENT_DECODE_CUH
#define WN_BACKEND_CUDA_LATENT_DECODE_CUH

#include "backend/cuda/latent/attend.cuh"
#include "backend/cuda/tiles.cuh"

enum { WN_LATENT_BANDS = WN_LATENT_DIM / WN_GROUP, WN_NO_POWER = -(1 << 30) };

/* A tile's rows as right operands. A band has 32 adjacent columns, which is a group for the product after. */
struct wn_tile_values {
    uint4 bands[WN_LATENT_BANDS][2][WN_WARP];
};

/* What 16 heads take of a tile, as a left operand. */
struct wn_tile_shares {
    uint4 shares[WN_WARP];
    int2 powers[WN_TILE / 2]; /* of two, which a head's shares are relative to: for heads g and g + 8 */
};

/* Some adjacent rows of a step. */
struct wn_decode_part {
    int first_row, rows, most_tiles;
    wn_tile_values *values; /* [rows][most_tiles] */
    wn_tile_shares *shares; /* [rows][groups of heads][most_tiles] */
};

WN_DEVICE wn_tile_values *wn_values_of(const wn_decode_part &part) {
    return part.values + blockIdx.z * part.most_tiles;
}

WN_DEVICE wn_tile_shares *wn_shares_of(const wn_decode_part &part) {
    return part.shares + (blockIdx.z * gridDim.y + blockIdx.y) * part.most_tiles;
}

/* A grid with `used` blocks along its first axis and, in a step's last part, at least `savers` further ones. */
static inline dim3 wn_decode_blocks(const wn_latent_attention *attention, const wn_decode_part &part, int used,
                                    int savers) {
    int groups = WN_CEIL_DIV(attention->heads, WN_TILE);
    bool last = part.first_row + part.rows == attention->window.rows.count;
    return dim3(used + (last ? WN_CEIL_DIV(savers, groups * part.rows) : 0), groups, part.rows);
}

/* Numbers those further blocks. */
WN_DEVICE int wn_further_block(int used) {
    return ((blockIdx.x - used) * gridDim.y + blockIdx.y) * gridDim.z + blockIdx.z;
}

/* The first kernel, which also saves the `others`. */
void wn_share_latents(wn_cuda *cuda, const wn_latent_attention *attention, wn_decode_part part,
                      const wn_ring_rows others[2]);

#endif
