/* The runs of a step, and inputs that reach back before it. */
#ifndef WN_BACKEND_CUDA_HISTORY_CUH
#define WN_BACKEND_CUDA_HISTORY_CUH

#include "backend/cuda/mixers.cuh"

/* How many rows may start a run. */
static inline int wn_possible_runs(const wn_step *step) {
    return step->kind == WN_STEP_DECODE ? step->rows : 1;
}

/* The row after the run that starts at `first`. */
WN_DEVICE int wn_run_end(wn_rows rows, int first) {
    if (rows.table[rows.count - 1].behind == rows.count - 1 - first) return rows.count;
    int end = first + 1;
    while (rows.table[end].behind) end++;
    return end;
}

/* The rows of an input, continued into the past by a history in the fixed state. */
struct wn_history {
    const float *rows; /* [step rows][width] */
    int width, depth;
    size_t offset;
};

/* The input `back` rows before row `row`, whose entry is `at`, as far back as the history reaches. */
WN_DEVICE const float *wn_history_row(const wn_history &history, const wn_row &at, int row, int back) {
    if (back <= at.behind) return history.rows + (size_t)(row - back) * history.width;
    const float *kept = (const float *)wn_pointer(at.state + history.offset);
    return kept + (size_t)(history.depth - (back - at.behind)) * history.width;
}

/* A warp saves a strip of a history: this many channels. */
enum { WN_HISTORY_STRIP = 4 * WN_WARP };

WN_INLINE int wn_history_strips(const wn_history &history) {
    return WN_CEIL_DIV(history.width, WN_HISTORY_STRIP);
}

/* For adjacent rows from `first` on, of which each lane has one's `save`. Each input is read once for all of them. The
 * oldest move first, so a row that saves over its own state loses nothing unread. A lone warp is slow, so the first
 * batch's addresses are worked out before the wait. */
template <typename LOADED>
WN_DEVICE void wn_save_channels(const wn_history &history, wn_rows rows, int first, wn_address save, int channel,
                                LOADED loaded) {
    enum { BATCH = 6 };
    unsigned saving = __ballot_sync(WN_ALL_LANES, save != 0);
    int last = 31 - __clz(saving), own = min(channel, history.width - 4);
    ptrdiff_t pitch = history.width * (ptrdiff_t)sizeof(float);
    wn_row at = rows.table[first + last];
#pragma unroll 1
    for (int input = __ffs(saving) - history.depth; input <= last; input += BATCH) {
        const float *from[BATCH];
        int place = history.depth - 1 - (wn_lane() - input); /* of the batch's first, in the lane's row's history */
        unsigned wanted = 0;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            from[i] = wn_history_row(history, at, first + last, max(last - input - i, 0)) + own;
            wanted |= ((unsigned)(place + i) < (unsigned)history.depth) << i;
        }
        wn_address start = save + history.offset + place * pitch;
        float4 values[BATCH];
#pragma unroll 1
        for (unsigned lanes = saving; lanes; lanes &= lanes - 1) {
            wn_address to = wn_from_lane(start, __ffs(lanes) - 1) + own * sizeof(float);
            unsigned stored = wn_from_lane(wanted, __ffs(lanes) - 1) * (channel == own);
            if (lanes == saving) {
                wn_kernel_begin();
#pragma unroll
                for (int i = 0; i < BATCH; i++) values[i] = __ldcg((const float4 *)from[i]);
                loaded();
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++, to += pitch) {
                asm("" : "+l"(to)); /* or each address is worked out anew, behind its predicate */
                if (stored >> i & 1) __stwb((float4 *)wn_pointer(to), values[i]);
            }
        }
    }
}

/* A whole warp writes one strip wherever a row of the run that starts at `first` saves, in the rows' order. It waits
 * for the kernel's inputs when it needs them, and calls `loaded` before each batch of stores, if there are any. By
 * then, nobody else may still be reading that strip from the run's state. */
template <typename LOADED>
WN_DEVICE void wn_save_strip(const wn_history &history, wn_rows rows, int first, int strip, LOADED loaded) {
    enum { BATCH = 8 }; /* entries that a lane has in flight: a prompt has thousands to look through */
    int end = wn_run_end(rows, first), channel = strip * WN_HISTORY_STRIP + 4 * wn_lane();
    for (int start = first; start < end; start += BATCH * WN_WARP) {
        unsigned saving = 0;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int row = start + i * WN_WARP + wn_lane();
            saving |= (unsigned)((rows.table[min(row, end - 1)].save != 0) & (row < end)) << i;
        }
        for (unsigned turns = __reduce_or_sync(WN_ALL_LANES, saving); turns; turns &= turns - 1) {
            int base = start + (__ffs(turns) - 1) * WN_WARP, row = base + wn_lane();
            wn_save_channels(history, rows, base, row < end ? rows.table[row].save : 0, channel, loaded);
        }
    }
}

/* One of the wn_possible_runs * wn_history_strips jobs that save a whole step's history, for a whole warp. */
WN_DEVICE void wn_save_history(const wn_history &history, wn_rows rows, int runs, int job) {
    int first = job / wn_history_strips(history);
    if (first < runs && rows.table[first].behind == 0)
        wn_save_strip(history, rows, first, job % wn_history_strips(history), [] {});
    wn_kernel_begin();
}

#endif
