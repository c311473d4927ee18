/* A row of logits is up to a megabyte that no cache holds. Its peaks, the largest of each WN_PEAK_BLOCK, let the host
 * check it and sample from it after reading a few percent. */
#ifndef WN_ENGINE_PEAKS_H
#define WN_ENGINE_PEAKS_H

#include "backend/backend.h"

typedef struct wn_logit_row {
    const float *logits;
    const float *peaks; /* optional */
} wn_logit_row;

static inline size_t wn_peak_count(size_t vocabulary) {
    return WN_CEIL_DIV(vocabulary, WN_PEAK_BLOCK);
}

/* The largest of WN_PEAK_BLOCK values, leaving NaNs out. */
float wn_block_best(const float *block);

/* The peak of a block that holds anything but finite values is NaN. */
void wn_find_peaks(const float *logits, size_t count, float *peaks);

bool wn_all_finite(const float *values, size_t count);

#endif
