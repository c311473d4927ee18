/* Reads past the page cache that one thread has in flight together, or waits for without sleeping. */
#ifndef WN_BASE_AIO_H
#define WN_BASE_AIO_H

#include <sys/uio.h>

#include "base/common.h"

#define WN_AIO_DEPTH 128

/* Starts as {0}, which is closed. One thread uses it at a time. */
typedef struct wn_aio {
    unsigned long context; /* the kernel's */
    double spin_seconds;   /* for which a wait keeps its core awake */
} wn_aio;

typedef struct wn_aio_read {
    size_t offset;
    const struct iovec *parts;
    int count;
    ssize_t got; /* out: as from preadv; negative also if it was not tried */
} wn_aio_read;

/* For up to `depth` reads at once. False where the system has no such reads. */
bool wn_aio_open(wn_aio *aio, int depth);

/* May sleep for some tens of milliseconds. */
void wn_aio_close(wn_aio *aio);

/* Returns once all have ended. A failure may leave it closed. */
void wn_aio_read_all(wn_aio *aio, int descriptor, wn_aio_read *reads, int count);

#endif
