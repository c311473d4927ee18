/* Exact top-k by radix selection, a block for each row.
 *
 * The bits of a score that is not negative order as an integer: its "key". Up to three histograms, each within one bin
 * of the last, find the lowest winning key. A long row moves to shared memory as soon as few enough of its keys are
 * left, which is usually after the first. Every move keeps the order, so the lower index wins a tie and the result
 * ascends. */
#include "backend/cuda/top_k.cuh"

enum { BINS = 2048, SHORTLIST = 2048, NARROW_THREADS = 256, WIDE_THREADS = 1024 };

/* Asking for a full multiprocessor keeps the registers few enough for it. */
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
#define THREADS_A_MULTIPROCESSOR 2048
#else
#define THREADS_A_MULTIPROCESSOR 1024
#endif

/* `count` keys, readable up to a multiple of 4. Without `ids`, a key's id is its place. */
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

/* Keys `first` to `first + 3`. Past the end they are anything. */
WN_DEVICE uint4 load_keys(const candidates &from, int first) {
    return *(const uint4 *)(from.keys + (first < from.count ? first : 0));
}

/* Counts the keys from `floor` to `floor + span` in bins of 2^shift. The others go to one spare bin, which costs less
 * than a branch: the hardware adds up a warp's increments of one address at once. */
template <int THREADS>
WN_DEVICE void count_keys(const candidates &from, uint32_t floor, uint32_t span, int shift, unsigned *bins) {
    enum { BATCH = 4 };
    for (int first = 4 * threadIdx.x; first < from.count; first += 4 * THREADS * BATCH) {
        uint4 loaded[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; b++) loaded[b] = load_keys(from, first + 4 * THREADS * b);
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            uint32_t above[4] = {loaded[b].x - floor, loaded[b].y - floor, loaded[b].z - floor, loaded[b].w - floor};
            int left = from.count - first - 4 * THREADS * b;
            if (left <= 0) break;
#pragma unroll
            for (int i = 0; i < 4; i++) atomicAdd(&bins[i < left && above[i] < span ? above[i] >> shift : BINS], 1);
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

/* A bit for each of four keys that is at least `floor`. */
WN_DEVICE unsigned reaching(uint4 keys, uint32_t floor) {
    return (keys.x >= floor) | (keys.y >= floor) << 1 | (keys.z >= floor) << 2 | (keys.w >= floor) << 3;
}

/* A bit for each of the 32 places from `first` on that holds a key. */
WN_DEVICE unsigned present(const candidates &from, int first) {
    return __funnelshift_lc(~0u, 0, max(from.count - first, 0));
}

/* Lists, in order, the places of the keys that are at least `floor`: few, out of many. A warp reads 1,024 keys in
 * whole lines, and its lanes then trade bits so that each has those of 32 adjacent keys. */
template <int THREADS> WN_DEVICE void list_survivors(const candidates &from, uint32_t floor, int32_t *places) {
    for (int start = 0; start < from.count; start += 32 * THREADS) {
        unsigned read = 0, own = 0, total;
#pragma unroll
        for (int i = 0; i < 8; i++)
            read |=
                reaching(load_keys(from, start + 1024 * wn_warp() + 256 * (i / 2) + 8 * wn_lane() + i % 2 * 4), floor)
                << 4 * i;
#pragma unroll
        for (int i = 0; i < 4; i++)
            own |= (__shfl_sync(WN_ALL_LANES, read, wn_lane() % 8 * 4 + i) >> wn_lane() / 8 * 8 & 0xff) << 8 * i;
        int first = start + 32 * threadIdx.x;
        own &= present(from, first);
        for (unsigned i = block_scan<THREADS>(__popc(own), &total); own; own &= own - 1)
            places[i++] = first + __ffs(own) - 1;
        places += total;
    }
}

/* Lists, in order, the ids of the keys above the cut's floor and of as many that equal it as there is room for. */
template <int THREADS> WN_DEVICE void list_winners(const candidates &from, cut lowest, int32_t *ids) {
    int above = 0, equal = 0; /* in earlier rounds */
    for (int start = 0; start < from.count; start += 4 * THREADS) {
        int first = start + 4 * threadIdx.x;
        uint4 keys = load_keys(from, first);
        unsigned reach = reaching(keys, lowest.floor) & present(from, first);
        unsigned higher = reaching(keys, lowest.floor + 1) & reach, level = reach ^ higher, total;
        unsigned before = block_scan<THREADS>(__popc(higher) | __popc(level) << 16, &total);
        int tie = equal + (int)(before >> 16), place = above + (int)(before & 0xffff) + min(tie, lowest.room);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (higher >> i & 1 || (level >> i & 1 && tie++ < lowest.room))
                ids[place++] = from.ids ? from.ids[first + i] : first + i;
        }
        above += (int)(total & 0xffff), equal += (int)(total >> 16);
    }
}

template <int THREADS>
static __global__ void __launch_bounds__(THREADS, THREADS_A_MULTIPROCESSOR / THREADS) choose(wn_selection selection) {
    __shared__ unsigned bins[BINS + 1];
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
    for (int shift = 20;; span = 1u << shift, shift -= 10) {
        int left = top - lowest.room + lowest.size;
        if (from.count > 2 * SHORTLIST && left <= SHORTLIST) {
            list_survivors<THREADS>(from, lowest.floor, short_ids);
            __syncthreads();
            for (int i = threadIdx.x; i < left; i += THREADS) short_keys[i] = from.keys[short_ids[i]];
            __syncthreads();
            from = {short_keys, short_ids, left};
        }
        if (shift < 0 || lowest.size == lowest.room) break;
        lowest = refine<THREADS>(from, lowest, span, shift, bins);
    }
    list_winners<THREADS>(from, lowest, chosen);
}

/* Many short rows fill the GPU with small blocks. Otherwise a row gets as many threads as it can. */
void wn_top_k(wn_cuda *cuda, const wn_selection *selection) {
    int rows = selection->rows.count;
    if (rows > cuda->multiprocessors && selection->stride <= 64 * NARROW_THREADS)
        WN_LAUNCH(cuda, wn_grid(rows, NARROW_THREADS), choose<NARROW_THREADS>, *selection);
    else
        WN_LAUNCH(cuda, wn_grid(rows, WIDE_THREADS), choose<WIDE_THREADS>, *selection);
}
