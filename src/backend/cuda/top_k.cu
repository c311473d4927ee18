/* Exact top-k, with a block of threads for each row. Every step keeps the order of the places, so the lower one wins a
 * tie and the result ascends. A NaN counts as minus infinity.
 *
 * Three histograms, each within one bin of the last, find the lowest winner: that alone is the baseline. A long row
 * is thinned first to the scores that reach a bound, which a sample or the first histogram gives. Where there are many
 * rows, four warps instead keep up to 2,048 scores in registers and bisect, which is less work but takes longer.
 * Where there are few, one histogram of even steps mostly leaves so few scores in doubt that they can be ranked. */
#include "backend/cuda/select.cuh"

enum { NARROW = 128, HELD = 16, SHORTLIST = NARROW * HELD, WIDE = 512, BIN_BITS = 11, BINS = 1 << BIN_BITS };

struct scores {
    const float *values;
    const int32_t *ids; /* without them, a score's id is its place */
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

/* Fours of scores from `first` on: the two of a pair are `near` apart, and pairs `far`, all multiples of four. Past the
 * end they are anything. */
template <int COUNT> WN_DEVICE void load_several(scores from, int first, int near, int far, float4 (&fours)[COUNT]) {
    int last = from.count - 1;
    if ((uintptr_t)from.values % sizeof(float4) == 0) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            fours[i] = wn_load4(from.values + min(first + i / 2 * far + i % 2 * near, last & ~3));
        return;
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        int at = first + i / 2 * far + i % 2 * near;
        fours[i] = {from.values[min(at, last)], from.values[min(at + 1, last)], from.values[min(at + 2, last)],
                    from.values[min(at + 3, last)]};
    }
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

/* ---- In registers ---- */

/* A score that `rank` to `rank + slack` of those held reach or, if ties allow none, the one of that rank. A NaN here
 * marks an empty place. */
template <int THREADS> WN_DEVICE float bisect(const float *held, int rank, int slack) {
    __shared__ __align__(16) unsigned counts[2][THREADS / WN_WARP];
    uint32_t key = 0;
#pragma unroll 2
    for (int bit = 31; bit >= 0; bit--) {
        float pivot = score_of(key | 1u << bit), reached[2] = {};
#pragma unroll
        for (int i = 0; i < SHORTLIST / THREADS; i++) reached[i % 2] += held[i] >= pivot ? 1.0f : 0.0f;
        unsigned count = __reduce_add_sync(WN_ALL_LANES, (unsigned)(reached[0] + reached[1]));
        unsigned *each = counts[bit % 2];
        if (wn_lane() == 0) each[wn_warp()] = count;
        __syncthreads();
        count = THREADS == NARROW
                    ? each[0] + each[1] + each[2] + each[3]
                    : __reduce_add_sync(WN_ALL_LANES, wn_lane() < THREADS / WN_WARP ? each[wn_lane()] : 0);
        int spare = (int)count - rank;
        if (spare >= 0) key |= 1u << bit;
        if (spare >= 0 && spare <= slack) break;
    }
    return score_of(key);
}

/* For at least `top` and at most SHORTLIST scores. */
WN_DEVICE void choose_held(scores from, int top, int32_t *chosen) {
    int first = HELD * threadIdx.x;
    float4 fours[HELD / 4];
    float held[HELD];
    load_several(from, first, 4, 8, fours);
#pragma unroll
    for (int i = 0; i < HELD; i++) held[i] = first + i < from.count ? fmaxf(((const float *)fours)[i], -INFINITY) : NAN;
    float lowest = bisect<NARROW>(held, top, 0);
    unsigned higher = 0, level = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) higher |= (held[i] > lowest) << i, level |= (held[i] == lowest) << i;
    tally so_far = {};
    list_round<NARROW>(higher, level, first, -top, from.ids, so_far, chosen);
}

/* ---- From a sample ---- */

/* The rank in a sample that all `top` of the row nearly surely reach, if it holds this share of the row. */
WN_DEVICE int safe_rank(int top, float share) {
    float expected = (float)top * share;
    return (int)(expected + 4 * sqrtf(expected)) + 3;
}

/* A score that most likely a little over twice `top` of a long row reach, and nearly surely `top`. It samples at least
 * a 32nd of the row, in fours that share a read of memory. Where that is more than fits, a place keeps its greatest. */
template <int THREADS> WN_DEVICE float guess_bound(scores from, int top) {
    enum { OWN = SHORTLIST / THREADS };
    int layers = WN_CEIL_DIV(from.count, 32 * SHORTLIST), fours = layers * SHORTLIST / 4;
    float apart = (float)from.count / (float)fours, held[OWN];
    int within = min((int)apart / 4, 5) * (threadIdx.x % 4);
#pragma unroll
    for (int i = 0; i < OWN; i++) held[i] = -INFINITY;
    for (int first = threadIdx.x / 4; first < fours; first += SHORTLIST / 4) {
#pragma unroll
        for (int i = 0; i < OWN; i++)
            held[i] = fmaxf(held[i],
                            from.values[min((int)((float)(first + i * THREADS / 4) * apart) + within, from.count - 1)]);
    }
    int rank = safe_rank(top, 4 / apart);
    return bisect<THREADS>(held, rank, rank / 8);
}

struct shortlist {
    float values[SHORTLIST];
    int32_t places[SHORTLIST];
};

/* The scores that reach `bound`, in `list`; or all as they were, if those are too few or too many. A warp reads 1,024
 * in whole lines, and its lanes then trade bits so that each has those of 32 adjacent scores. */
template <int THREADS> WN_DEVICE scores thin_out(scores from, float bound, int top, shortlist *list) {
    unsigned count = 0;
    for (int start = 0; start < from.count && count <= SHORTLIST; start += 32 * THREADS) {
        float4 loaded[8];
        int first = start + 32 * threadIdx.x;
        load_several(from, start + 1024 * wn_warp() + 8 * wn_lane(), 4, 256, loaded);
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
    return (int)count >= top && count <= SHORTLIST ? scores{list->values, list->places, (int)count} : from;
}

/* ---- By histograms ---- */

/* The keys that share their high bits with the lowest winner's. */
struct cut {
    uint32_t prefix;
    int size, room; /* how many there are, and how many of them win */
};

/* Keys outside the cut go to a spare bin, which costs less than a branch: the hardware adds up a warp's increments of
 * one address at once. */
template <int THREADS> WN_DEVICE void count_keys(scores from, uint32_t prefix, int shift, int bits, unsigned *bins) {
    enum { BATCH = 4 };
    for (int first = 4 * threadIdx.x; first < from.count; first += 4 * THREADS * BATCH) {
        float4 loaded[BATCH];
        load_several(from, first, 4 * THREADS, 8 * THREADS, loaded);
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            float four[4] = {loaded[b].x, loaded[b].y, loaded[b].z, loaded[b].w};
            int left = from.count - first - 4 * THREADS * b;
            if (left <= 0) break;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t bin = (key_of(four[i]) ^ prefix) >> shift;
                atomicAdd(&bins[i < left && bin < 1u << bits ? bin : BINS], 1);
            }
        }
    }
}

/* Finds `bits` more bits of the lowest winner, down to bit `shift`. `bins` is zeros before and after. */
template <int THREADS> WN_DEVICE cut refine(scores from, cut coarse, int shift, int bits, unsigned *bins) {
    enum { OWN = BINS / THREADS };
    __shared__ cut fine;
    count_keys<THREADS>(from, coarse.prefix, shift, bits, bins);
    __syncthreads();

    int highest = BINS - 1 - OWN * threadIdx.x;
    unsigned sizes[OWN], sum = 0, total;
#pragma unroll
    for (int i = 0; i < OWN; i++) sum += sizes[i] = bins[highest - i], bins[highest - i] = 0;
    int room = coarse.room - (int)wn_block_scan<THREADS>(sum, &total);
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        if (room > 0 && room <= (int)sizes[i])
            fine = {coarse.prefix | (uint32_t)(highest - i) << shift, (int)sizes[i], room};
        room -= (int)sizes[i];
    }
    __syncthreads();
    return fine;
}

template <int THREADS> WN_DEVICE void list_winners(scores from, cut lowest, int32_t *chosen) {
    tally so_far = {};
    for (int start = 0; start < from.count; start += 4 * THREADS) {
        int first = start + 4 * threadIdx.x;
        float4 four[1];
        load_several(from, first, 0, 0, four);
        uint32_t keys[4] = {key_of(four[0].x), key_of(four[0].y), key_of(four[0].z), key_of(four[0].w)};
        unsigned higher = 0, level = 0, real = present(from, first);
#pragma unroll
        for (int i = 0; i < 4; i++) higher |= (keys[i] > lowest.prefix) << i, level |= (keys[i] == lowest.prefix) << i;
        list_round<THREADS>(higher & real, level & real, first, lowest.room, from.ids, so_far, chosen);
    }
}

/* Given a `list`, a long row moves there once few enough of its scores are left. */
template <int THREADS>
WN_DEVICE void choose_by_histograms(scores from, int top, unsigned *bins, shortlist *list, int32_t *chosen) {
    cut lowest = {0, from.count, top};
    for (int i = threadIdx.x; i < BINS; i += THREADS) bins[i] = 0;
    __syncthreads();
#pragma unroll 1
    for (int end = 32; end > 0 && lowest.size > lowest.room; end -= BIN_BITS) {
        lowest = refine<THREADS>(from, lowest, max(end - BIN_BITS, 0), min(end, (int)BIN_BITS), bins);
        if (list && from.count > 2 * SHORTLIST && top - lowest.room + lowest.size <= SHORTLIST)
            from = thin_out<THREADS>(from, score_of(lowest.prefix), top, list);
    }
    list_winners<THREADS>(from, lowest, chosen);
}

/* ---- By even steps ---- */

enum { STEPS = WN_WARP * WN_WARP, STEPPED = 4 * WIDE };

/* Steps count from the highest scores down. */
struct steps_memory {
    int sizes[STEPS], runs[WN_WARP]; /* of each step, and of 32 adjacent ones */
    alignas(16) float doubtful[WN_WARP];
    unsigned lowest, highest, listed, winners[WN_WARP];
    bool gave_up;
};

WN_DEVICE void clear_steps(steps_memory *shared) {
    __syncthreads();
    for (int i = threadIdx.x; i < STEPS; i += WIDE) shared->sizes[i] = 0;
    if (threadIdx.x < WN_WARP) shared->runs[threadIdx.x] = 0, shared->doubtful[threadIdx.x] = NAN;
    if (threadIdx.x == 0) shared->lowest = ~0u, shared->highest = shared->listed = 0, shared->gave_up = false;
    __syncthreads();
}

WN_DEVICE void meet(int threads) {
    asm volatile("barrier.sync 1, %0;" ::"r"(threads) : "memory");
}

/* A thread's four scores, and the steps that they fall in. */
struct stepped {
    float scores[4];
    unsigned steps[4];
    float ceiling, density;
};

/* For the block's first `threads`, each with the scores from `first` on: counts them by step. An infinity puts all in
 * one. */
WN_DEVICE stepped count_steps(steps_memory *shared, scores from, int first, int threads) {
    stepped own;
    float lowest = INFINITY, highest = -INFINITY;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        own.scores[i] = fmaxf(from.values[min(first + i, from.count - 1)], -INFINITY);
        lowest = fminf(lowest, own.scores[i]), highest = fmaxf(highest, own.scores[i]);
    }
    atomicMin(&shared->lowest, key_of(lowest)), atomicMax(&shared->highest, key_of(highest));
    meet(threads);
    own.ceiling = score_of(shared->highest),
    own.density = __fdividef(STEPS - 1, own.ceiling - score_of(shared->lowest));
#pragma unroll
    for (int i = 0; i < 4; i++) {
        own.steps[i] = min(__float2uint_rz((own.ceiling - own.scores[i]) * own.density), STEPS - 1u);
        atomicAdd(&shared->sizes[own.steps[i]], first + i < from.count);
        atomicAdd(&shared->runs[own.steps[i] / WN_WARP], first + i < from.count);
    }
    meet(threads);
    return own;
}

/* With one warp: the step of the score of this rank, as a cut's prefix. */
WN_DEVICE cut find_step(const steps_memory *shared, int rank) {
    cut found = {0, 0, rank};
#pragma unroll
    for (int level = 0; level < 2; level++) {
        int size = level ? shared->sizes[found.prefix * WN_WARP + wn_lane()] : shared->runs[wn_lane()];
        int room = found.room - (wn_warp_scan(size) - size), lane = __popc(__ballot_sync(WN_ALL_LANES, room > 0) >> 1);
        found = {found.prefix * WN_WARP + lane, __shfl_sync(WN_ALL_LANES, size, lane),
                 __shfl_sync(WN_ALL_LANES, room, lane)};
    }
    return found;
}

/* As guess_bound, and sooner, for a row of which STEPPED scores are a 32nd or more. */
WN_DEVICE float guess_by_steps(steps_memory *shared, scores from, int top) {
    stepped own = count_steps(shared, from, from.count * threadIdx.x / STEPPED * 4, WIDE);
    cut last = find_step(shared, safe_rank(top, (float)STEPPED / (float)from.count));
    clear_steps(shared);
    return own.ceiling - (float)(last.prefix + 1) / own.density;
}

/* For the `threads` that have any of more than `top` scores, four each. It gives up if more than 32 share the lowest
 * winner's step, or that winner ties with a loser. */
WN_DEVICE void choose_by_steps(steps_memory *shared, scores from, int top, int threads, int32_t *chosen) {
    int first = 4 * threadIdx.x, own = from.count - first;
    stepped four = count_steps(shared, from, first, threads);
    cut last = find_step(shared, top);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (i < own && four.steps[i] == last.prefix)
            shared->doubtful[atomicInc(&shared->listed, WN_WARP - 1)] = four.scores[i];
    }
    meet(threads);

    /* Each warp finds the lowest winner for itself. */
    float mine = shared->doubtful[wn_lane()];
    int reaching = 0;
#pragma unroll 1
    for (int start = 0; start < min(last.size, WN_WARP); start += 8) {
#pragma unroll
        for (int i = start; i < start + 8; i++) reaching += shared->doubtful[i] >= mine;
    }
    unsigned holders = __ballot_sync(WN_ALL_LANES, reaching == last.room), place = 0, count = 0;
    if (!holders || last.size > WN_WARP) {
        shared->gave_up = true;
        return;
    }
    float lowest = __shfl_sync(WN_ALL_LANES, mine, __ffs(holders) - 1);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        unsigned winning = __ballot_sync(WN_ALL_LANES, i < own && four.scores[i] >= lowest);
        place += __popc(winning & ((1u << wn_lane()) - 1)), count += __popc(winning);
    }
    shared->winners[wn_warp()] = count;
    meet(threads);

    place += __reduce_add_sync(WN_ALL_LANES, wn_lane() < wn_warp() ? shared->winners[wn_lane()] : 0);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int id = from.ids && i < own ? from.ids[first + i] : first + i;
        if (i < own && four.scores[i] >= lowest) chosen[place++] = id;
    }
}

/* ---- The kernels: a block for each row ---- */

struct choice {
    scores from;
    int32_t *chosen;
};

WN_DEVICE choice find_choice(const wn_selection &selection) {
    return {{selection.scores + (size_t)blockIdx.x * selection.stride, NULL, wn_visible_blocks(selection, blockIdx.x)},
            selection.chosen + (size_t)blockIdx.x * selection.top};
}

WN_DEVICE void choose_all(choice row, int top) {
    wn_await_inputs();
    for (int i = threadIdx.x; i < top; i += blockDim.x) row.chosen[i] = i < row.from.count ? i : -1;
}

static __global__ void __launch_bounds__(NARROW, 8) choose_narrowly(wn_selection selection, bool thinning) {
    __shared__ __align__(16) shortlist list;
    __shared__ unsigned bins[BINS + 1];
    choice row = find_choice(selection);
    int top = selection.top;
    wn_kernel_begin();
    if (row.from.count <= top) return choose_all(row, top);
    if (thinning && row.from.count > SHORTLIST)
        row.from = thin_out<NARROW>(row.from, guess_bound<NARROW>(row.from, top), top, &list);
    if (thinning && row.from.count <= SHORTLIST) return choose_held(row.from, top, row.chosen);
    choose_by_histograms<NARROW>(row.from, top, bins, thinning ? &list : NULL, row.chosen);
}

static __global__ void __launch_bounds__(WIDE, 2) choose_widely(wn_selection selection, bool thinning) {
    __shared__ __align__(16) shortlist list;
    __shared__ unsigned bins[BINS + 1];
    __shared__ steps_memory steps;
    wn_release_next();
    choice row = find_choice(selection);
    int top = selection.top;
    if (row.from.count <= top) return choose_all(row, top);
    clear_steps(&steps);
    wn_await_inputs();
    if (thinning && row.from.count > STEPPED) {
        float bound =
            row.from.count > 32 * STEPPED ? guess_bound<WIDE>(row.from, top) : guess_by_steps(&steps, row.from, top);
        row.from = thin_out<WIDE>(row.from, bound, top, &list);
    }
    if (thinning && row.from.count <= STEPPED) {
        int threads = WN_ROUND_UP(WN_CEIL_DIV(row.from.count, 4), WN_WARP);
        if (threadIdx.x < threads) choose_by_steps(&steps, row.from, top, threads, row.chosen);
        __syncthreads();
        if (!steps.gave_up) return;
    }
    choose_by_histograms<WIDE>(row.from, top, bins, thinning ? &list : NULL, row.chosen);
}

/* A row gets many threads if there are too few rows to fill the GPU otherwise. */
void wn_top_k(wn_cuda *cuda, const wn_selection *selection) {
    int rows = selection->rows.count;
    if (rows > 3 * cuda->multiprocessors)
        WN_LAUNCH(cuda, wn_grid(rows, NARROW), choose_narrowly, *selection, cuda->thinned_top_k);
    else
        WN_LAUNCH(cuda, wn_grid(rows, WIDE), choose_widely, *selection, cuda->thinned_top_k);
}
