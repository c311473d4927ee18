/* Bringing weights to shared memory. They are read once a token, so L2 is told to drop them first, and keeps code and
 * activations instead. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_COPY_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_COPY_CUH

#include "backend/cuda/matrix/blocks.cuh"
#include "backend/cuda/mixers.cuh"
#include "backend/cuda/signals.cuh"

/* Shared memory is named by addresses here. Keeping one costs a register; forming it anew costs tens of cycles. */
template <typename T> WN_DEVICE T *wn_shared_at(unsigned address) {
    return (T *)__cvta_shared_to_generic(address);
}

/* ---- Copies. All lanes of one warp call these, with the same arguments. ---- */

WN_DEVICE unsigned wn_skew(const void *address) {
    return (unsigned)(uintptr_t)address % 16;
}

WN_DEVICE uint64_t wn_evict_first(void) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

/* Of whole aligned 16s. */
WN_DEVICE void wn_copy_start(bool bulk, unsigned to, const uint8_t *from, unsigned bytes, unsigned signal) {
#if __CUDA_ARCH__ == 900
    if (bulk) {
        asm volatile(WN_ONE_LANE("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                                 "[%0], [%1], %2, [%3], %4")::"r"(to),
                     "l"(from), "r"(bytes), "r"(signal), "l"(wn_evict_first())
                     : "memory");
        return;
    }
#endif
#pragma unroll 2
    for (unsigned at = threadIdx.x % WN_WARP * 16; at < bytes; at += 16 * WN_WARP)
        wn_copy_async(wn_shared_at<uint8_t>(to + at), from + at);
}

/* The signal, which was made for wn_copy_arrivals, is given once those copies are done. */
WN_DEVICE void wn_copies_signal(bool bulk, unsigned signal, unsigned bytes) {
#if __CUDA_ARCH__ == 900
    if (bulk) {
        asm volatile(WN_ONE_LANE("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1")::"r"(signal), "r"(bytes)
                     : "memory");
        return;
    }
#endif
    wn_signal_after_copies(signal);
}

WN_DEVICE unsigned wn_copy_arrivals(bool bulk) {
    return bulk ? 1 : WN_WARP;
}

/* Orders a thread's earlier use of shared memory, signals included, before the copy engine's. */
WN_DEVICE void wn_before_bulk_copies(void) {
#if __CUDA_ARCH__ == 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* Asking for everything at once would fill the memory system's queues, and every load of the kernel that is running
 * would wait behind them. So what is fetched early starts no faster than memory can serve it. */
struct wn_pacer {
    unsigned due, cycles; /* the clock at which the next copy may start; and what 256 bytes add to that */
};

WN_DEVICE unsigned clock_now(void) {
    unsigned now;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(now));
    return now;
}

WN_DEVICE wn_pacer wn_pace_from_now(unsigned cycles) {
    return {clock_now(), cycles};
}

/* Sleeps until the clock is nearly there, and returns it. */
WN_DEVICE unsigned wn_await_clock(unsigned due) {
    enum { AHEAD = 600 }; /* cycles' worth of copies that may start at once */
    unsigned now = clock_now();
    for (; (int)(due - now) > AHEAD; now = clock_now()) __nanosleep(40);
    return now;
}

/* Waits until it is time to ask for so many more bytes. */
WN_DEVICE void wn_keep_pace(wn_pacer *pace, unsigned bytes) {
    unsigned now = wn_await_clock(pace->due);
    pace->due = now + max((int)(pace->due - now), 0) + bytes * pace->cycles / 256;
}

/* Asks L2 for whole aligned 16s that will soon be read. */
WN_DEVICE void wn_prefetch(const void *start, unsigned bytes) {
#if __CUDA_ARCH__ == 900
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(start), "r"(bytes),
                 "l"(wn_evict_first()));
#endif
}

/* The same, for a whole warp. */
WN_DEVICE void wn_warp_prefetch(const void *start, unsigned bytes) {
#if __CUDA_ARCH__ == 900
    asm volatile(WN_ONE_LANE("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2")::"l"(start), "r"(bytes),
                 "l"(wn_evict_first()));
#else
    for (unsigned at = 128 * (threadIdx.x % WN_WARP); at < bytes; at += 128 * WN_WARP)
        wn_prefetch_line((const uint8_t *)start + at);
#endif
}

/* `threads` start to copy a type's codebook, if it has one, to shared memory, which serves a warp's scattered reads
 * faster than L1 does. */
WN_DEVICE void wn_codebook_start(int type, uint8_t *to, int threads) {
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < wn_codebook_bytes(type); at += 16 * threads)
        wn_copy_async(to + at, wn_codebook(type) + at);
    wn_copy_commit();
}

#endif
