/* Reads rows of tensors into any memory while the caller does other work: from the file, many pieces at once and past
 * the page cache, or from make_rows. Any thread may call; a group has one owner at a time. */
#ifndef WN_FORMAT_READER_H
#define WN_FORMAT_READER_H

#include <stdatomic.h>

#include "base/disk.h"
#include "format/gguf.h"

typedef struct wn_reader wn_reader;

/* Reads that are waited for together. It starts as {0}, must stay in place until it is done, and can then be used
 * again. The fields are the reader's. */
typedef struct wn_reads {
    atomic_size_t pending;             /* bytes */
    struct wn_read_span *first, *last; /* what no thread has taken yet */
    struct wn_reads *previous, *next;  /* in a queue, while there is some */
    const wn_tensor *failed;           /* the first that could not be read */
    int outcome;
    bool urgent;
} wn_reads;

/* Zeros ask for the defaults. */
typedef struct wn_reader_options {
    int depth; /* the most pieces in flight, each on a thread; background reads get half */
    size_t piece_bytes;
    int listeners;    /* threads that stay awake for a moment in and after an urgent read; negative: none */
    bool fills_cache; /* reads through the page cache after all */
} wn_reader_options;

wn_reader *wn_reader_new(int depth, winnow_error *error);
wn_reader *wn_reader_new_tuned(const wn_reader_options *options, winnow_error *error);

/* Drops what has not begun. Groups with reads in flight, and the memory that they fill, must outlive this call. */
void wn_reader_free(wn_reader *reader);

/* The most RAM that wn_reader_new's reader takes. */
size_t wn_reader_bytes(int depth);

/* The bytes that have arrived so far. */
uint64_t wn_reader_served(const wn_reader *reader);

/* Groups are served in order, the urgent ones first; one urgent read makes its whole group urgent. Allocates nothing,
 * and waits only while WN_READER_SPANS calls are unserved. */
#define WN_READER_SPANS 81920
void wn_reader_add(wn_reader *reader, wn_reads *reads, const wn_tensor *tensor, size_t first_row, size_t rows, void *to,
                   bool urgent);

/* Takes no lock. A group that failed is done too: wn_reader_wait then tells, at once. */
static inline bool wn_reads_done(const wn_reads *reads) {
    return atomic_load_explicit(&reads->pending, memory_order_acquire) == 0;
}

/* Makes the group urgent. */
void wn_reader_hurry(wn_reader *reader, wn_reads *reads);

/* Hurries, waits, then reports and clears the group's failure, after which all its memory is arbitrary. */
bool wn_reader_wait(wn_reader *reader, wn_reads *reads, winnow_error *error);

/* Drops what has not begun and waits for the rest. The group's memory is then arbitrary. */
void wn_reader_cancel(wn_reader *reader, wn_reads *reads);

/* Rows of a file arrive without a copy where they lie so far into a WN_DISK_SECTOR. */
static inline size_t wn_reader_lead(const wn_tensor *tensor, size_t row) {
    return ((uintptr_t)tensor->data + row * tensor->row_bytes) % WN_DISK_SECTOR; /* mappings start on a page */
}

/* Takes a tensor out of the page cache, which the system counts as free but may not give up in time for a pin. */
void wn_tensor_drop_cache(const wn_tensor *tensor);

/* The disk's sequential rate past the page cache, measured for about a second. 0 for a model with no file. */
bool wn_disk_ceiling(const wn_gguf *gguf, double *bytes_per_second, winnow_error *error);

#endif
