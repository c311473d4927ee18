/* Linux AIO, rather than io_uring, which containers commonly forbid. */
#include "base/aio.h"

#ifdef __linux__

#include <errno.h>
#include <linux/aio_abi.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/system.h"

bool wn_aio_open(wn_aio *aio, int depth) {
    return syscall(SYS_io_setup, (long)depth, &aio->context) == 0;
}

void wn_aio_close(wn_aio *aio) {
    if (aio->context) syscall(SYS_io_destroy, aio->context);
    aio->context = 0;
}

static void await(wn_aio *aio, wn_aio_read *reads, long left) {
    struct io_event events[WN_AIO_DEPTH];
    for (double sleep_from = wn_seconds() + aio->spin_seconds; left > 0;) {
        struct timespec *patience = wn_seconds() < sleep_from ? &(struct timespec){0} : NULL;
        long got = syscall(SYS_io_getevents, aio->context, left, left, events, patience);
        if (got < 0 && errno != EINTR) {
            wn_aio_close(aio); /* which waits for what is in flight */
            return;
        }
        if (got == 0) sched_yield();
        for (long i = 0; i < got; i++, left--) reads[events[i].data].got = (ssize_t)events[i].res;
    }
}

void wn_aio_read_all(wn_aio *aio, int descriptor, wn_aio_read *reads, int count) {
    struct iocb requests[WN_AIO_DEPTH], *list[WN_AIO_DEPTH];
    for (int i = 0; i < count; i++) {
        reads[i].got = -1;
        requests[i] = (struct iocb){.aio_data = (uint64_t)i,
                                    .aio_lio_opcode = IOCB_CMD_PREADV,
                                    .aio_fildes = (uint32_t)descriptor,
                                    .aio_buf = (uintptr_t)reads[i].parts,
                                    .aio_nbytes = (uint64_t)reads[i].count,
                                    .aio_offset = (int64_t)reads[i].offset};
        list[i] = &requests[i];
    }
    if (count > 0) await(aio, reads, syscall(SYS_io_submit, aio->context, (long)count, list));
}

#else

bool wn_aio_open(wn_aio *aio, int depth) {
    (void)aio, (void)depth;
    return false;
}

void wn_aio_close(wn_aio *aio) {
    (void)aio;
}

void wn_aio_read_all(wn_aio *aio, int descriptor, wn_aio_read *reads, int count) {
    (void)aio, (void)descriptor;
    for (int i = 0; i < count; i++) reads[i].got = -1;
}

#endif
