/* Exact top-k, with a block of threads for each row. Every step keeps the order of the places, so the lower one wins a
 * tie and the result ascends. A NaN counts as minus infinity.
 *
 * Up to 2,048 scores fit in the registers of four warps, which find the lowest winner by bisection. A longer row is
 * read once, to list the scores that reach a bound which a sample suggests. If those are too few or too many, and as
 * the baseline, three histograms of the whole row find the lowest winner instead. */
#include "backend/cuda/select.cuh"

enum { TEAM = 128, HELD = 16, SHORTLIST = TEAM * HELD, WIDE_THREADS = 1024, BINS = 2048 };

struct scores {
    const float *values;
    int count;
};

/* Keys order as unsigned integers. */
WN_DEVICE uint32_t key_of(float score) {
    uint32_t bits = __float_as_uint(__fadd_rn(fmaxf(score, -INFINITY), 0)); /* adding 0 turns -0 into 0 */
    return bits ^ ((uint32_t)((int32_t)bits >> 31) | 0x80000000u);
}

WN_DEVICE float score_of(uint32_t key) {
    const uint32_t lowest = 0x007fffff; /* minus infinity */
    return __uint_as_float(key >> 31 ? key ^ 0x80000000u : ~max(key, lowest));
}

/* The four scores from a multiple of four on. Past the end they are anything. */
WN_DEVICE float4 load_scores(scores from, int first) {
    const float *at = from.values + (first < from.count ? first : 0);
    if ((uintptr_t)from.values % sizeof(float4) == 0) return wn_load4(at);
    int last = from.count - 1 - (int)(at - from.values);
    return {at[0], at[min(1, last)], at[min(2, last)], at[min(3, last)]};
}

/* A bit for each of the 32 places from `first` on that holds a score. */
WN_DEVICE unsigned present(scores from, int first) {
    return __funnelshift_lc(~0u, 0, max(from.count - first, 0));
}

/* How many scores, so far, lie above the lowest winner's and at it. */
struct tally {
    int above, equal;
};

/* Each thread has bits for some places from `first` on. Lists the `higher` ones, and the `level` ones while fewer than
 * `room` came before, as ids[place] or as places. A negative `room` means whatever the higher ones leave of -room. */
template <int THREADS>
WN_DEVICE void list_round(unsigned higher, unsigned level, int first, int room, const int32_t *ids, tally &so_far,
                          int32_t *chosen) {
    unsigned total, before = wn_block_scan<THREADS>(__popc(higher) | __popc(level) << 16, &total);
    if (room < 0) room = -room - (int)(total & 0xffff);
    int tie = so_far.equal + (int)(before >> 16), place = so_far.above + (int)(before & 0xffff) + min(tie, room);
    for (; level && tie < room; level &= level - 1, tie++) higher |= level & -level;
    for (; higher; higher &= higher - 1) {
        int i = first + __ffs(higher) - 1;
        chosen[place++] = ids ? ids[i] : i;
    }
    so_far.above += (int)(total & 0xffff), so_far.equal += (int)(total >> 16);
}

/* ---- In the team's registers ---- */

/* A score that `rank` to `rank + slack` of those held reach or, if ties allow none, the one of that rank. A NaN here
 * marks an empty place. */
WN_DEVICE float bisect(const float held[HELD], int rank, int slack) {
    __shared__ uint4 counts[2]; /* a word for each warp */
    uint32_t key = 0;
#pragma unroll 2
    for (int bit = 31; bit >= 0; bit--) {
        float pivot = score_of(key | 1u << bit), reached[2] = {};
#pragma unroll
        for (int i = 0; i < HELD; i++) reached[i % 2] += held[i] >= pivot ? 1.0f : 0.0f;
        unsigned count = __reduce_add_sync(WN_ALL_LANES, (unsigned)(reached[0] + reached[1]));
        if (wn_lane() == 0) ((unsigned *)&counts[bit % 2])[wn_warp()] = count;
        wn_meet<TEAM>();
        uint4 each = counts[bit % 2];
        int spare = (int)(each.x + each.y + each.z + each.w) - rank;
        if (spare >= 0) key |= 1u << bit;
        if (spare >= 0 && spare <= slack) break;
    }
    return score_of(key);
}

/* For at least `top` and at most SHORTLIST scores. */
WN_DEVICE void choose_held(scores from, const int32_t *ids, int top, int32_t *chosen) {
    int first = HELD * threadIdx.x;
    float held[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i += 4) {
        float4 four = load_scores(from, first + i);
        held[i] = four.x, held[i + 1] = four.y, held[i + 2] = four.z, held[i + 3] = four.w;
    }
#pragma unroll
    for (int i = 0; i < HELD; i++) held[i] = first + i < from.count ? fmaxf(held[i], -INFINITY) : NAN;
    float lowest = bisect(held, top, 0);
    unsigned higher = 0, level = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) higher |= (held[i] > lowest) << i, level |= (held[i] == lowest) << i;
    tally so_far = {};
    list_round<TEAM>(higher, level, first, -top, ids, so_far, chosen);
}

/* ---- From a sample ---- */

/* A score that most likely a little over twice `top` of a long row reach, and nearly surely `top`. It samples at least
 * a 32nd of the row, in fours that share a read of memory. Where that is more than fits, a place keeps its greatest. */
WN_DEVICE float guess_bound(scores from, int top) {
    int layers = WN_CEIL_DIV(from.count, 32 * SHORTLIST), fours = layers * SHORTLIST / 4;
    float apart = (float)from.count / (float)fours, held[HELD];
    int within = min((int)apart / 4, 5) * (threadIdx.x % 4);
#pragma unroll
    for (int i = 0; i < HELD; i++) held[i] = -INFINITY;
    for (int first = threadIdx.x / 4; first < fours; first += SHORTLIST / 4) {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            held[i] =
                fmaxf(held[i], from.values[min((int)((float)(first + i * TEAM / 4) * apart) + within, from.count - 1)]);
    }
    float expected = (float)top * 4 / apart; /* winners in the sample */
    int rank = (int)(expected + 4 * sqrtf(expected)) + 3;
    return bisect(held, rank, rank / 8);
}

struct shortlist {
    float values[SHORTLIST];
    int32_t places[SHORTLIST];
};

/* Lists the scores that reach `bound`, as far as they fit, and counts them. A warp reads 1,024 in whole lines, and its
 * lanes then trade bits so that each has those of 32 adjacent scores. */
template <int THREADS> WN_DEVICE int list_survivors(scores from, float bound, shortlist *list) {
    unsigned count = 0;
    for (int start = 0; start < from.count && count <= SHORTLIST; start += 32 * THREADS) {
        float4 loaded[8];
        int lane_start = start + 1024 * wn_warp() + 8 * wn_lane(), first = start + 32 * threadIdx.x;
        if ((uintptr_t)from.values % sizeof(float4) == 0) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                loaded[i] = wn_load4(from.values + min(lane_start + i / 2 * 256 + i % 2 * 4, (from.count - 1) & ~3));
        } else {
#pragma unroll
            for (int i = 0; i < 8; i++) loaded[i] = load_scores(from, lane_start + i / 2 * 256 + i % 2 * 4);
        }
        unsigned read = 0, own = 0, total;
#pragma unroll
        for (int i = 0; i < 8; i++)
            read |= (unsigned)((loaded[i].x >= bound) | (loaded[i].y >= bound) << 1 | (loaded[i].z >= bound) << 2 |
                               (loaded[i].w >= bound) << 3)
                    << 4 * i;
#pragma unroll
        for (int i = 0; i < 4; i++)
            own |= (__shfl_sync(WN_ALL_LANES, read, wn_lane() % 8 * 4 + i) >> wn_lane() / 8 * 8 & 0xff) << 8 * i;
        own &= present(from, first);
        for (unsigned i = count + wn_block_scan<THREADS>(__popc(own), &total); own && i < SHORTLIST;
             own &= own - 1, i++) {
            list->places[i] = first + __ffs(own) - 1;
            wn_copy_word_async(&list->values[i], from.values + first + __ffs(own) - 1);
        }
        count += total;
    }
    wn_copy_commit();
    wn_copy_wait<0>();
    __syncthreads();
    return (int)count;
}

/* ---- By histograms ---- */

/* The keys that share their high bits with the lowest winner's. */
struct cut {
    uint32_t prefix;
    int room; /* how many of them win */
};

/* Finds `bits` more bits of the lowest winner, down to bit `shift`. */
template <int THREADS> WN_DEVICE cut refine(scores from, cut coarse, int shift, int bits, unsigned *bins) {
    enum { OWN = BINS / THREADS };
    __shared__ cut fine;
    for (int i = threadIdx.x; i < BINS; i += THREADS) bins[i] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < from.count; i += THREADS) {
        uint32_t bin = (key_of(from.values[i]) ^ coarse.prefix) >> shift;
        if (bin >> bits == 0) atomicAdd(&bins[bin], 1);
    }
    __syncthreads();

    int highest = BINS - 1 - OWN * threadIdx.x;
    unsigned sum = 0, total;
    for (int i = 0; i < OWN; i++) sum += bins[highest - i];
    int room = coarse.room - (int)wn_block_scan<THREADS>(sum, &total);
    for (int i = 0; i < OWN && room > 0; room -= (int)bins[highest - i++]) {
        if (room <= (int)bins[highest - i]) fine = {coarse.prefix | (uint32_t)(highest - i) << shift, room};
    }
    __syncthreads();
    return fine;
}

template <int THREADS> WN_DEVICE void choose_by_histograms(scores from, int top, unsigned *bins, int32_t *chosen) {
    cut lowest = {0, top};
#pragma unroll 1
    for (int end = 32; end > 0; end -= 11) lowest = refine<THREADS>(from, lowest, max(end - 11, 0), min(end, 11), bins);
    tally so_far = {};
    for (int first = 4 * threadIdx.x; first - 4 * (int)threadIdx.x < from.count; first += 4 * THREADS) {
        float4 four = load_scores(from, first);
        uint32_t keys[4] = {key_of(four.x), key_of(four.y), key_of(four.z), key_of(four.w)};
        unsigned higher = 0, level = 0, real = present(from, first);
#pragma unroll
        for (int i = 0; i < 4; i++) higher |= (keys[i] > lowest.prefix) << i, level |= (keys[i] == lowest.prefix) << i;
        list_round<THREADS>(higher & real, level & real, first, lowest.room, NULL, so_far, chosen);
    }
}

template <int THREADS>
static __global__ void __launch_bounds__(THREADS, THREADS == TEAM ? 8 : 1)
    choose(wn_selection selection, bool bisecting) {
    __shared__ __align__(16) union {
        shortlist list;
        unsigned bins[BINS];
    } shared;
    __shared__ float bound;
    int row = blockIdx.x, top = selection.top;
    scores from = {selection.scores + (size_t)row * selection.stride, wn_visible_blocks(selection, row)};
    int32_t *chosen = selection.chosen + (size_t)row * top;
    const int32_t *ids = NULL;
    wn_kernel_begin();
    if (from.count <= top) {
        for (int i = threadIdx.x; i < top; i += THREADS) chosen[i] = i < from.count ? i : -1;
        return;
    }
    if (bisecting && from.count > SHORTLIST) {
        float guess = threadIdx.x < TEAM ? guess_bound(from, top) : 0;
        if (threadIdx.x == 0) bound = guess;
        __syncthreads();
        int count = list_survivors<THREADS>(from, bound, &shared.list);
        if (count >= top && count <= SHORTLIST) from = {shared.list.values, count}, ids = shared.list.places;
    }
    if (!bisecting || from.count > SHORTLIST)
        choose_by_histograms<THREADS>(from, top, shared.bins, chosen);
    else if (threadIdx.x < TEAM)
        choose_held(from, ids, top, chosen);
}

/* A row gets many threads only if it may be long, and there are too few rows to fill the GPU otherwise. */
void wn_top_k(wn_cuda *cuda, const wn_selection *selection) {
    int rows = selection->rows.count;
    if (rows > 3 * cuda->multiprocessors || selection->stride <= SHORTLIST)
        WN_LAUNCH(cuda, wn_grid(rows, TEAM), choose<TEAM>, *selection, cuda->sampled_top_k);
    else
        WN_LAUNCH(cuda, wn_grid(rows, WIDE_THREADS), choose<WIDE_THREADS>, *selection, cuda->sampled_top_k);
}
