/* How a block of the solo kernel comes by its weights and its inputs. */
#ifndef WN_BACKEND_CUDA_MATRIX_SOLO_BLOCK_CUH
#define WN_BACKEND_CUDA_MATRIX_SOLO_BLOCK_CUH

#include "backend/cuda/matrix/solo_teams.cuh"
#include "backend/cuda/matrix/thin_block.cuh"

/* At most: a block's warps, and a warp's slots. */
enum { WN_SOLO_WARPS = 16, WN_SOLO_DEPTH = 4 };

/* The start of shared memory. The codebook follows, then the teams' inputs; the slots lie at the end. */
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
    unsigned cols, pieces, outputs, row_bytes;
    unsigned tile_bytes, copy_bytes; /* the same if a tile is copied whole, and not run by run */
    unsigned run_pitch, slot_bytes, slots_end;
    unsigned per_slot, per_row;       /* one over slot_bytes, and over twice the pieces, in 2^-32 */
    unsigned team_bytes[WN_TEAM + 1]; /* of inputs, by members */
    int groups;                       /* of a row */
    int eager_warps;                  /* which fetch before the inputs are staged */
    float limit;
    bool bulk_copies;
};

/* The inputs of three members lie as those of four. */
WN_INLINE unsigned wn_team_size(unsigned members) {
    return members + (members == 3);
}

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
    if (ring->depth == 1 && next_tile(ring) < ring->all_tiles) {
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

WN_DEVICE void wn_solo_fill_ring(const wn_solo_job *job, const wn_solo_share *share, const wn_solo_ring *ring) {
#pragma unroll 1
    for (int slot = 0, tile = ring->tile; slot < ring->depth && tile < ring->all_tiles; slot++, tile += ring->warps)
        fetch_tile(job, ring, runs_of(job, share, ring, tile), slot);
}

/* ---- Inputs ---- */

/* One member's piece. */
struct staged_piece {
    int from;                      /* negative past the row's end */
    unsigned codes, summary, size; /* the last is the team's */
};

template <wn_input_format FORMAT>
WN_DEVICE staged_piece locate_piece(const wn_solo_job *job, const wn_solo_share *share, const unsigned inputs[2],
                                    unsigned task) {
    unsigned member = __umulhi(2 * task, job->per_row), column = (task - member * job->pieces) * WN_INPUT_PIECE;
    bool second = member >= share->teams[0].members;
    const wn_solo_team *team = &share->teams[second];
    member -= second ? share->teams[0].members : 0, column += 8 * wn_lane();
    unsigned size = wn_team_size(team->members), choice = team->choices[member];
    unsigned group = (second ? inputs[1] : inputs[0]) + wn_group_place(FORMAT, size, column / WN_GROUP);
    unsigned row = wn_input_row(choice, job->rows_per_choice);
    return {column < job->cols ? (int)(row * job->cols + column) : -1,
            group + member * WN_GROUP + wn_lane_offset(FORMAT), group + size * WN_GROUP + 4 * member, size};
}

/* Warps take the pieces of all members in turn, the last warp first, since the first ones are fetching. `inputs` are
 * the teams' offsets from the header. Unless it is `filled`, the ring is filled behind the first loads. The wait is
 * inside the loop, into which the compiler moves nothing. */
template <wn_input_format FORMAT, int WARPS>
WN_DEVICE void wn_solo_stage_inputs(const wn_solo_job *job, wn_solo_header *header, int warp, const unsigned inputs[2],
                                    const wn_solo_ring *ring, bool filled) {
    enum { IN_FLIGHT = 2 };
    const wn_solo_share *share = &header->share;
    unsigned tasks = (share->teams[0].members + share->teams[1].members) * job->pieces;
    unsigned task = WARPS - 1 - warp;
#pragma unroll 1
    do {
        staged_piece pieces[IN_FLIGHT];
        WN_EACH(i, IN_FLIGHT) {
            pieces[i] = {-1};
            if (task + i * WARPS < tasks) pieces[i] = locate_piece<FORMAT>(job, share, inputs, task + i * WARPS);
        }
        wn_hold(pieces);
        wn_await_inputs();
        wn_eight values[IN_FLIGHT] = {};
        WN_EACH(i, IN_FLIGHT) {
            if (pieces[i].from >= 0) values[i] = wn_load8(job->x + pieces[i].from);
        }
        if (!filled && task < WARPS) wn_solo_fill_ring(job, share, ring);
        WN_EACH(i, IN_FLIGHT) {
            if (task + i * WARPS >= tasks) break;
            wn_store_member(FORMAT, (uint8_t *)header + pieces[i].codes,
                            (float *)((uint8_t *)header + pieces[i].summary), pieces[i].size, values[i]);
        }
    } while ((task += IN_FLIGHT * WARPS) < tasks);
}

#endif
