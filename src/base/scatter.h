/* Many small reads of one file, all in flight at once from one thread, past the page cache. */
#ifndef WN_BASE_SCATTER_H
#define WN_BASE_SCATTER_H

#include "base/disk.h"

#define WN_SCATTER_DEPTH WN_AIO_DEPTH

typedef struct wn_scatter wn_scatter;

/* For reads of `item_bytes` each. One thread uses it at a time. */
wn_scatter *wn_scatter_new(const wn_disk_file *file, size_t item_bytes, winnow_error *error);

/* May sleep for some tens of milliseconds. */
void wn_scatter_free(wn_scatter *scatter);

/* WN_SCATTER_DEPTH; or 1 where the system has no asynchronous reads, and depth takes threads. */
int wn_scatter_depth(const wn_scatter *scatter);

/* The RAM that one takes at this depth. */
size_t wn_scatter_bytes(int depth, size_t item_bytes);

/* Reads up to wn_scatter_depth items, as wn_disk_read would each, and sets items[i] to the bytes at offsets[i], which
 * last until the next call. Returns the first bad outcome, or 0. */
int wn_scatter_read(wn_scatter *scatter, const size_t *offsets, int count, const uint8_t **items);

#endif
