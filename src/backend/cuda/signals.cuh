/* Signals: barriers in shared memory, named by their addresses there. */
#ifndef WN_BACKEND_CUDA_SIGNALS_CUH
#define WN_BACKEND_CUDA_SIGNALS_CUH

#include "backend/cuda/mma.cuh"

WN_DEVICE void wn_signal_init(unsigned signal, unsigned arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(signal), "r"(arrivals) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define WN_CHOOSE_LANE "elect.sync _|one, 0xffffffff;\n"
#define WN_SIGNAL_TEST "mbarrier.try_wait.parity.shared.b64" /* which sleeps */
#else
#define WN_CHOOSE_LANE \
    "bar.warp.sync 0xffffffff;\n.reg .b32 lane;\nmov.u32 lane, %%laneid;\nsetp.eq.u32 one, lane, 0;\n"
#define WN_SIGNAL_TEST "mbarrier.test_wait.parity.shared.b64"
#endif

/* A whole warp meets, and one of its lanes executes the instruction. */
#define WN_ONE_LANE(instruction) "{\n.reg .pred one;\n" WN_CHOOSE_LANE "@one " instruction ";\n}"

/* Once for a whole warp. */
WN_DEVICE void wn_signal_arrive(unsigned signal) {
    asm volatile(WN_ONE_LANE("mbarrier.arrive.shared.b64 _, [%0]")::"r"(signal) : "memory");
}

/* Once for each thread. */
WN_DEVICE void wn_signal_arrive_each(unsigned signal) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(signal) : "memory");
}

/* `parity` is that of the number of times that the signal was given before. */
WN_DEVICE void wn_signal_await(unsigned signal, unsigned parity) {
    asm volatile("{\n.reg .pred done;\nagain:\n" WN_SIGNAL_TEST " done, [%0], %1;\n@!done bra again;\n}" ::"r"(signal),
                 "r"(parity)
                 : "memory");
}

/* One arrival for each thread, once the asynchronous copies that it has started are done. */
WN_DEVICE void wn_signal_after_copies(unsigned signal) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(signal) : "memory");
}

#endif
