/* Moves bytes to and from a back end through staging memory, as a device that the host cannot reach needs.
 * Failures are left with the back end, for its next wn_backend_wait. */
#ifndef WN_BACKEND_HARNESS_TRANSFER_H
#define WN_BACKEND_HARNESS_TRANSFER_H

#include "backend/harness/harness.h"

/* A back end under test. */
typedef struct wn_subject {
    wn_backend *backend;
    wn_buffer staging;
    size_t staged; /* bytes that copies under way may still need */
} wn_subject;

/* On failure the subject needs no closing, though it allows it. */
bool wn_subject_open(wn_subject *subject, const wn_harness *harness, const wn_backend_options *options,
                     winnow_error *error);
void wn_subject_close(wn_subject *subject);

/* After a failure: whether the device can still do the simplest work. */
bool wn_subject_answers(wn_subject *subject);

void wn_upload(wn_subject *subject, wn_ref to, const void *from, size_t bytes);
void wn_upload_pattern(wn_subject *subject, wn_ref to, size_t bytes, uint16_t pattern);

/* Repeats the first `made` bytes at `start` until there are `bytes`. */
void wn_repeat(wn_subject *subject, wn_ref start, size_t made, size_t bytes);

/* These wait for the device. The second returns the offset of the first byte that differs, or `bytes`. */
void wn_download(wn_subject *subject, void *to, wn_ref from, size_t bytes);
size_t wn_compare(wn_subject *subject, wn_ref actual, const void *expected, size_t bytes);

size_t wn_first_difference(const void *a, const void *b, size_t bytes);

#endif
