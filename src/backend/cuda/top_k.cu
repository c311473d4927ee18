/* Exact top-k by radix selection, a block for each row.
 *
 * The bits of a score that is not negative order as an integer: its "key". Up to three histograms, each within one bin
 * of the last, find the lowest winning key. A long row moves to shared memory as soon as few enough of its keys are
 * left, which is usually after the first. Every move keeps the order, so the lower index wins a tie and the result
 * ascends. */
#include "backend/cuda/top_k.cuh"

enum { BINS = 2048, SHORTLIST = 2048, NARROW_THREADS = 256, WIDE_THREADS = 1024 };

/* `count` keys, readable up to a multiple of 8. Without `ids`, a key's id is its place. */
struct candidates {
    const uint32_t *keys;
    const int32_t *ids;
    int count;
};

/* The bin that holds the lowest winner. */
struct cut {
    uint32_t floor; /* its lowest key */
    int size;       /* the keys in it */
    int room;       /* how many of them win */
};

/* The sum over the threads before this one. It is a barrier. */
template <int THREADS> WN_DEVICE unsigned block_scan(unsigned value, unsigned *total) {
    __shared__ unsigned sums[WN_WARP];
    unsigned within = wn_warp_scan(value);
    __syncthreads();
    if (wn_lane() == WN_WARP - 1) sums[wn_warp()] = within;
    __syncthreads();
    unsigned sum = wn_lane() < THREADS / WN_WARP ? sums[wn_lane()] : 0;
    *total = __reduce_add_sync(WN_ALL_LANES, sum);
    return __reduce_add_sync(WN_ALL_LANES, wn_lane() < wn_warp() ? sum : 0) + within - value;
}

/* Counts the keys from `floor` to `floor + span` in bins of 2^shift. */
template <int THREADS>
WN_DEVICE void count_keys(const candidates &from, uint32_t floor, uint32_t span, int shift, unsigned *bins) {
    enum { BATCH = 4 };
    for (int first = 4 * threadIdx.x; first < from.count; first += 4 * THREADS * BATCH) {
        uint4 loaded[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; b++)
            loaded[b] =
                *(const uint4 *)(from.keys + (first + 4 * THREADS * b < from.count ? first + 4 * THREADS * b : 0));
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            uint32_t keys[4] = {loaded[b].x, loaded[b].y, loaded[b].z, loaded[b].w};
            int left = from.count - first - 4 * THREADS * b;
            if (left <= 0) break;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (i < left && keys[i] - floor < span) atomicAdd(&bins[(keys[i] - floor) >> shift], 1);
            }
        }
    }
}

/* Splits the bin of `coarse`, which is `span` wide, into bins of 2^shift. `bins` is zeros before and after. */
template <int THREADS>
WN_DEVICE cut refine(const candidates &from, cut coarse, uint32_t span, int shift, unsigned *bins) {
    enum { OWN = BINS / THREADS };
    __shared__ cut fine;
    count_keys<THREADS>(from, coarse.floor, span, shift, bins);
    __syncthreads();

    int highest = BINS - 1 - OWN * threadIdx.x;
    unsigned sizes[OWN], sum = 0, total;
#pragma unroll
    for (int i = 0; i < OWN; i++) sum += sizes[i] = bins[highest - i], bins[highest - i] = 0;
    int room = coarse.room - (int)block_scan<THREADS>(sum, &total);
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        if (room > 0 && room <= (int)sizes[i])
            fine = {coarse.floor + ((uint32_t)(highest - i) << shift), (int)sizes[i], room};
        room -= (int)sizes[i];
    }
    __syncthreads();
    return fine;
}

/* Lists, in order, the ids of the keys above `floor` and of the first `ties` that equal it. */
template <int THREADS> WN_DEVICE void keep(const candidates &from, uint32_t floor, int ties, int32_t *ids) {
    enum { OWN = 8, ROUND = OWN * THREADS };
    static_assert(ROUND < 1 << 16, "a round's two counts share a word");
    int above = 0, equal = 0; /* in earlier rounds */
    const uint4 *vectors = (const uint4 *)from.keys;
    int last = (from.count - 1) / OWN, next = min((int)threadIdx.x, last);
    uint4 low = vectors[2 * next], high = vectors[2 * next + 1];
    for (int start = 0; start < from.count; start += ROUND) {
        int first = start + OWN * threadIdx.x;
        uint32_t keys[OWN] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        next = min(next + THREADS, last);
        low = vectors[2 * next], high = vectors[2 * next + 1];

        unsigned higher = 0, level = 0, present = (1u << min(max(from.count - first, 0), (int)OWN)) - 1, total;
#pragma unroll
        for (int i = 0; i < OWN; i++) higher |= (keys[i] > floor) << i, level |= (keys[i] == floor) << i;
        higher &= present, level &= present;
        unsigned before = block_scan<THREADS>(__popc(higher) | __popc(level) << 16, &total);
        int tie = equal + (int)(before >> 16), place = above + (int)(before & 0xffff) + min(tie, ties);
        for (unsigned left = higher | level; left; left &= left - 1) {
            int i = __ffs(left) - 1;
            if (level >> i & 1 && tie++ >= ties) continue;
            ids[place++] = from.ids ? from.ids[first + i] : first + i;
        }
        above += (int)(total & 0xffff), equal += (int)(total >> 16);
    }
}

template <int THREADS> static __global__ void __launch_bounds__(THREADS) choose(wn_selection selection) {
    __shared__ unsigned bins[BINS];
    __shared__ __align__(16) uint32_t short_keys[SHORTLIST];
    __shared__ int32_t short_ids[SHORTLIST];
    int row = blockIdx.x, top = selection.top, visible = wn_visible_blocks(selection, row);
    candidates from = {(uint32_t *)selection.scores + (size_t)row * selection.stride, NULL, visible};
    int32_t *chosen = selection.chosen + (size_t)row * top;
    for (int i = threadIdx.x; i < BINS; i += THREADS) bins[i] = 0;
    __syncthreads();
    wn_kernel_begin();
    if (visible <= top) {
        for (int i = threadIdx.x; i < top; i += THREADS) chosen[i] = i < visible ? i : -1;
        return;
    }

    cut lowest = {0, visible, top};
    uint32_t span = 1u << 31;
#pragma unroll 1
    for (int shift = 20; shift >= 0 && lowest.size > lowest.room; span = 1u << shift, shift -= 10) {
        int left = top - lowest.room + lowest.size;
        if (from.count > 2 * SHORTLIST && left <= SHORTLIST) {
            keep<THREADS>(from, lowest.floor, left, short_ids);
            __syncthreads();
            for (int i = threadIdx.x; i < left; i += THREADS) short_keys[i] = from.keys[short_ids[i]];
            __syncthreads();
            from = {short_keys, short_ids, left};
        }
        lowest = refine<THREADS>(from, lowest, span, shift, bins);
    }
    keep<THREADS>(from, lowest.floor, lowest.room, chosen);
}

/* Many short rows fill the GPU with small blocks. Otherwise a row gets as many threads as it can. */
void wn_top_k(wn_cuda *cuda, const wn_selection *selection) {
    int rows = selection->rows.count;
    if (rows > cuda->multiprocessors && selection->stride <= 64 * NARROW_THREADS)
        WN_LAUNCH(cuda, wn_grid(rows, NARROW_THREADS), choose<NARROW_THREADS>, *selection);
    else
        WN_LAUNCH(cuda, wn_grid(rows, WIDE_THREADS), choose<WIDE_THREADS>, *selection);
}
