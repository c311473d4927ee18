/* How a block of the solo kernel comes by its weights and its inputs. */
#ifndef WN_BACKEND_CUDA_MATRIX_SOLO_BLOCK_CUH
#define WN_BACKEND_CUDA_MATRIX_SOLO_BLOCK_CUH

#include "backend/cuda/matrix/solo_teams.cuh"
#include "backend/cuda/matrix/thin_block.cuh"

/* At most: a block's warps, and a warp's slots. */
enum { WN_SOLO_WARPS = 16, WN_SOLO_DEPTH = 4 };

/* The start of shared memory. The codebook follows, then "lines" of inputs; the slots lie at the end. */
struct __align__(128) wn_solo_header {
    uint64_t signals[WN_SOLO_WARPS][WN_SOLO_DEPTH];
    wn_solo_share share;
};

/* A tile is two "runs" of four rows: adjacent ones of down, or the same ones of gate and of up. */
struct wn_solo_job {
    wn_solo_line line;
    const float *x;
    float *out;
    unsigned rows_per_choice; /* as wn_input_row takes it */
    unsigned cols, outputs, row_bytes;
    unsigned pieces, line_bytes;     /* of an input */
    unsigned tile_bytes, copy_bytes; /* the same if a tile is copied whole, and not run by run */
    unsigned run_pitch, slot_bytes, slots_end;
    unsigned per_slot, per_row; /* one over slot_bytes, and over twice the pieces, in 2^-32 */
    int all_rows;               /* unless 0, each of so many rows of x has a line; otherwise each member has */
    int eager_warps;            /* which fetch before the members' lines are staged */
    unsigned turn_cycles;       /* from one warp's first fetch to the next's */
    unsigned delay_cycles;      /* before the first warp's, for each of the block's tiles */
    int few_tiles;              /* a block with no more than so many brings none to L2 ahead */
    float limit;
    bool bulk_copies;
};

/* ---- Fetching ---- */

/* A warp's place among the block's tiles, which count on from the first team's to the second's. */
struct wn_solo_ring {
    int tile, warps, depth, first_tiles, all_tiles;
    unsigned turn;            /* the tiles that it has done; the depth is a power of two */
    unsigned signals, memory; /* of its first slot */
};

/* The slots take what the inputs leave. If those are fewer than the warps, the last warps get no tiles. */
template <int WARPS>
WN_DEVICE wn_solo_ring wn_solo_open_ring(const wn_solo_job *job, const wn_solo_header *header, int warp,
                                         unsigned inputs_end) {
    const wn_solo_team *teams = header->share.teams;
    int slots = __umulhi(job->slots_end - inputs_end, job->per_slot);
    int depth = slots >= WN_SOLO_DEPTH * WARPS ? WN_SOLO_DEPTH : slots >= 2 * WARPS ? 2 : 1;
    int all = teams[0].tiles + teams[1].tiles;
    return {warp < slots ? warp : all,
            min(slots, WARPS),
            depth,
            teams[0].tiles,
            all,
            0,
            wn_shared_address(header->signals[warp]),
            wn_shared_address(header) + job->slots_end - (warp + 1) * depth * job->slot_bytes};
}

struct tile_runs {
    const uint8_t *first, *second;
};

WN_DEVICE tile_runs runs_of(const wn_solo_job *job, const wn_solo_share *share, const wn_solo_ring *ring, int tile) {
    bool second = tile >= ring->first_tiles;
    unsigned further = (tile - (second ? ring->first_tiles : 0)) * job->line.tile_step;
    return {share->teams[second].runs[0] + further, share->teams[second].runs[1] + further};
}

template <bool BULK> WN_DEVICE void copy_runs(const wn_solo_job *job, tile_runs runs, unsigned to, unsigned signal) {
    wn_copy_start(BULK, to, runs.first, job->copy_bytes, signal);
    if (job->copy_bytes < job->tile_bytes)
        wn_copy_start(BULK, to + job->run_pitch, runs.second, job->copy_bytes, signal);
    wn_copies_signal(BULK, signal, job->tile_bytes);
}

WN_DEVICE void fetch_tile(const wn_solo_job *job, const wn_solo_ring *ring, tile_runs runs, unsigned slot) {
    unsigned signal = ring->signals + 8 * slot, to = ring->memory + slot * job->slot_bytes;
    if (job->bulk_copies)
        copy_runs<true>(job, runs, to, signal);
    else
        copy_runs<false>(job, runs, to, signal);
}

/* The tile that takes a slot next, if there is one. */
WN_DEVICE int next_tile(const wn_solo_ring *ring) {
    return ring->tile + ring->depth * ring->warps;
}

/* Waits for the warp's tile, and returns its address. With one slot, the next can only be brought as far as L2. */
WN_DEVICE unsigned wn_solo_take_tile(const wn_solo_job *job, const wn_solo_share *share, const wn_solo_ring *ring) {
    unsigned slot = ring->turn & (ring->depth - 1);
    wn_signal_await(ring->signals + 8 * slot, (ring->turn & ring->depth) != 0);
    if (ring->all_tiles > job->few_tiles && ring->depth == 1 && next_tile(ring) < ring->all_tiles) {
        tile_runs runs = runs_of(job, share, ring, next_tile(ring));
        wn_warp_prefetch(runs.first, job->line.tile_step);
        if (job->line.paired) wn_warp_prefetch(runs.second, job->line.tile_step);
    }
    return ring->memory + slot * job->slot_bytes;
}

/* Once all lanes have read the tile. */
WN_DEVICE void wn_solo_refill(const wn_solo_job *job, const wn_solo_share *share, const wn_solo_ring *ring) {
    if (next_tile(ring) < ring->all_tiles)
        fetch_tile(job, ring, runs_of(job, share, ring, next_tile(ring)), ring->turn & (ring->depth - 1));
}

/* Tiles that are asked for at once all arrive at the end, and then memory rests while all warps multiply. So warps take
 * turns, counted from the clock's `start`. */
WN_DEVICE void wn_solo_await_turn(const wn_solo_job *job, const wn_solo_ring *ring, unsigned start) {
    if (ring->tile < ring->all_tiles) wn_await_clock(start + ring->tile * job->turn_cycles);
}

WN_DEVICE void wn_solo_fill_ring(const wn_solo_job *job, const wn_solo_share *share, const wn_solo_ring *ring) {
#pragma unroll 1
    for (int slot = 0, tile = ring->tile; slot < ring->depth && tile < ring->all_tiles; slot++, tile += ring->warps)
        fetch_tile(job, ring, runs_of(job, share, ring, tile), slot);
}

/* ---- Inputs ---- */

/* Warps take the pieces of all lines in turn: `task`, and every so-many-th. `row_of` gives a line's row of x. `behind`
 * is called after each round of loads. The wait is inside the loop, into which the compiler moves nothing. */
template <wn_input_format FORMAT, int WARPS, int IN_FLIGHT, typename ROW, typename BEHIND>
WN_DEVICE void wn_solo_stage(const wn_solo_job *job, uint8_t *inputs, unsigned lines, unsigned task, ROW row_of,
                             BEHIND behind) {
    unsigned tasks = lines * job->pieces;
#pragma unroll 1
    do {
        struct {
            int from; /* negative past the row's end */
            unsigned group;
        } pieces[IN_FLIGHT];
        WN_EACH(i, IN_FLIGHT) {
            unsigned own = min(task + i * WARPS, tasks - 1), line = __umulhi(2 * own, job->per_row);
            unsigned column = (own - line * job->pieces) * WN_INPUT_PIECE + 8 * wn_lane();
            bool wanted = column < job->cols && task + i * WARPS < tasks;
            pieces[i] = {wanted ? (int)(row_of(line) * job->cols + column) : -1,
                         line * job->line_bytes + wn_group_place(FORMAT, 1, column / WN_GROUP)};
        }
        wn_hold(pieces);
        wn_await_inputs();
        wn_eight values[IN_FLIGHT] = {};
        WN_EACH(i, IN_FLIGHT) {
            if (pieces[i].from >= 0) values[i] = wn_load8(job->x + pieces[i].from);
        }
        behind();
        WN_EACH(i, IN_FLIGHT) {
            if (task + i * WARPS >= tasks) break;
            uint8_t *group = inputs + pieces[i].group;
            wn_store_member(FORMAT, group + wn_lane_offset(FORMAT), (float *)(group + WN_GROUP), 1, values[i]);
        }
    } while ((task += IN_FLIGHT * WARPS) < tasks);
}

#endif
