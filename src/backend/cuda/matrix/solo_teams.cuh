/* A block's share of the solo kernel's work. How much there is shows only on the device: rows share experts, and some
 * experts have no slot. So every block makes the same teams of the choices, lines their tiles up by cost, and takes its
 * part of the line. */
#ifndef WN_BACKEND_CUDA_MATRIX_SOLO_TEAMS_CUH
#define WN_BACKEND_CUDA_MATRIX_SOLO_TEAMS_CUH

#include "backend/cuda/matrix/thin_plan.cuh"

enum { WN_SOLO_CHOICES = 4 * WN_WARP }; /* at once */

/* What a team's first, second and third member add to the time of a tile, as measured. A fourth adds nothing. */
WN_INLINE constexpr unsigned member_cost(int member) {
    return member == 0 ? 18 : member == 1 ? 6 : 14;
}

/* No member costs more than the first, and the grid has a block for each choice. So a part is no longer than any team's
 * tiles, and meets at most two teams. */
struct wn_solo_line {
    const int32_t *choices;
    const wn_expert_slot *slots;
    unsigned count, experts;
    int tiles;          /* of an expert */
    unsigned tile_step; /* in bytes, from a tile to the next */
    unsigned per_block; /* one over the grid, in 2^-32 and rounded up */
    bool paired;        /* gate and up, not down */
};

/* What a block does for up to WN_TEAM choices of one expert. Without tiles, all of it is zeros. */
struct __align__(16) wn_solo_team {
    const uint8_t *runs[2]; /* of the block's first tile */
    int first_tile, tiles, members;
    uint8_t choices[WN_TEAM];
};

struct wn_solo_share {
    wn_solo_team teams[2];
    uint4 warp_costs;
    unsigned keys[2]; /* as in wn_solo_choice */
    unsigned found;   /* the clock when the teams were */
};

/* What a thread knows of its choice. */
struct wn_solo_choice {
    unsigned key; /* tells its team from all others; 0 if it has none */
    unsigned member;
};

/* `choosers` has a bit for each expert and choice. A barrier must follow. */
WN_DEVICE void wn_solo_clear(const wn_solo_line *line, wn_solo_share *share, uint4 *choosers) {
    if (threadIdx.x < sizeof *share / 16) ((uint4 *)share)[threadIdx.x] = {};
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < line->experts; i += blockDim.x) choosers[i] = {};
    unsigned spread = blockIdx.x * blockDim.x + threadIdx.x;
    if (4 * spread < line->experts) wn_prefetch_line(line->slots + 4 * spread);
    if (8 * spread < line->count) wn_prefetch_line(line->choices + 8 * spread);
}

/* The sum of those that belong to warps before the thread's. */
WN_DEVICE unsigned of_earlier_warps(uint4 each) {
    return (wn_warp() > 0 ? each.x : 0) + (wn_warp() > 1 ? each.y : 0) + (wn_warp() > 2 ? each.z : 0);
}

WN_DEVICE unsigned sum_of(uint4 each) {
    return each.x + each.y + each.z + each.w;
}

/* The tiles of a team that start before a place in the line. */
WN_DEVICE int tiles_before(const wn_solo_line *line, int place, int start, int cost) {
    return wn_quotient(min(max(place - start, 0), line->tiles * cost) + cost - 1, cost);
}

/* For the first WN_SOLO_CHOICES threads, each with a choice. A team's first member sets all but its `choices`. */
WN_DEVICE wn_solo_choice wn_solo_find_teams(const wn_solo_line *line, wn_solo_share *share, uint4 *choosers) {
    unsigned expert = __ldcg(line->choices + min(threadIdx.x, line->count - 1)), below = (1u << wn_lane()) - 1;
    unsigned *peers = &choosers[expert].x + wn_warp();
    if (threadIdx.x < line->count) atomicOr(peers, below + 1);
    const wn_expert_slot *found = line->slots + expert;
    wn_expert_slot slot = {__ldcg(&found->gate), __ldcg(&found->up), __ldcg(&found->down)};
    wn_meet<WN_SOLO_CHOICES>();

    uint4 all = choosers[expert], counts = make_uint4(__popc(all.x), __popc(all.y), __popc(all.z), __popc(all.w));
    unsigned rank = of_earlier_warps(counts) + __popc(*peers & below), cost = 0, start = 0;
    bool present = threadIdx.x < line->count && slot.gate;
    unsigned members = present && rank % WN_TEAM == 0 ? min(sum_of(counts) - rank, WN_TEAM) : 0;
    WN_EACH(i, 3) {
        cost += members > i ? member_cost(i) : 0;
        start += __popc(__ballot_sync(WN_ALL_LANES, members > i) & below) * member_cost(i);
    }
    if (wn_lane() == WN_WARP - 1) (&share->warp_costs.x)[wn_warp()] = start + cost;
    wn_meet<WN_SOLO_CHOICES>();

    wn_solo_choice own = {present ? 1 + expert * WN_SOLO_CHOICES + rank / WN_TEAM : 0, rank % WN_TEAM};
    start = (start + of_earlier_warps(share->warp_costs)) * line->tiles;
    unsigned length = sum_of(share->warp_costs) * line->tiles, from = __umulhi(length * blockIdx.x, line->per_block);
    int first = tiles_before(line, from, start, cost),
        end = tiles_before(line, __umulhi(length * (blockIdx.x + 1), line->per_block), start, cost);
    if (!members || first == end) return own;
    unsigned skipped = first * line->tile_step;
    share->keys[start > from] = own.key;
    share->teams[start > from] = {
        {(const uint8_t *)((line->paired ? slot.gate : slot.down) + skipped),
         (const uint8_t *)((line->paired ? slot.up : slot.down + line->tile_step / 2) + skipped)},
        first,
        end - first,
        (int)members};
    return own;
}

/* After a barrier; and another must follow. */
WN_DEVICE void wn_solo_join_team(wn_solo_share *share, wn_solo_choice own) {
    WN_EACH(i, 2) {
        if (own.key && own.key == share->keys[i]) share->teams[i].choices[own.member] = (uint8_t)threadIdx.x;
    }
}

#endif
