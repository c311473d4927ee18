/* SHA-256 (FIPS 180-4), for logits and downloads. */
#ifndef WN_BASE_SHA256_H
#define WN_BASE_SHA256_H

#include "base/error.h"

typedef struct wn_sha256 wn_sha256;

typedef struct wn_digest {
    char hex[65];
} wn_digest;

wn_sha256 *wn_sha256_new(winnow_error *error);
void wn_sha256_add(wn_sha256 *hash, const void *bytes, size_t length);

/* Frees `hash`. */
wn_digest wn_sha256_finish(wn_sha256 *hash);

#endif
