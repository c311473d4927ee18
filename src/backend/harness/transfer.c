#include "backend/harness/transfer.h"

#include <string.h>

#include "backend/harness/scene.h"

enum { STAGING_BYTES = 2 << 20, PATTERN_BYTES = 256 << 10 };

bool wn_subject_open(wn_subject *subject, const wn_harness *harness, const wn_backend_options *options,
                     winnow_error *error) {
    *subject = (wn_subject){.staging = {.kind = WN_MEMORY_STAGING, .bytes = STAGING_BYTES}};
    subject->backend =
        harness->kind ? harness->kind->open(options, error) : wn_backend_open(harness->device, options, error);
    if (!subject->backend) return false;
    if (subject->backend->device.allocate(subject->backend, &subject->staging, error)) return true;
    wn_subject_close(subject);
    return false;
}

void wn_subject_close(wn_subject *subject) {
    if (!subject->backend) return;
    subject->backend->device.release(subject->backend, &subject->staging);
    wn_backend_close(subject->backend);
    subject->backend = NULL;
}

static void wait_for_copies(wn_subject *subject) {
    subject->backend->device.wait(subject->backend);
    subject->staged = 0;
}

static wn_ref take_staging(wn_subject *subject, size_t bytes) {
    if (subject->staged + bytes > STAGING_BYTES) wait_for_copies(subject);
    wn_ref taken = {&subject->staging, subject->staged};
    subject->staged += WN_ROUND_UP(bytes, WN_ALIGN);
    return taken;
}

bool wn_subject_answers(wn_subject *subject) {
    wn_backend *backend = subject->backend;
    wn_buffer probe = {.kind = WN_MEMORY_DEVICE, .bytes = WN_ALIGN};
    wn_backend_wait(backend, NULL);
    if (!backend->device.allocate(backend, &probe, NULL)) return false;
    backend->device.zero(backend, (wn_ref){&probe, 0}, probe.bytes);
    bool answers = wn_backend_wait(backend, NULL);
    backend->device.release(backend, &probe);
    return answers;
}

void wn_upload(wn_subject *subject, wn_ref to, const void *from, size_t bytes) {
    for (size_t done = 0; done < bytes; done += STAGING_BYTES) {
        size_t piece = WN_MIN(bytes - done, STAGING_BYTES);
        wn_ref staged = take_staging(subject, piece);
        memcpy(subject->staging.host + staged.offset, (const uint8_t *)from + done, piece);
        subject->backend->device.copy(subject->backend, wn_ref_at(to, done), staged, piece);
    }
}

void wn_upload_pattern(wn_subject *subject, wn_ref to, size_t bytes, uint16_t pattern) {
    size_t piece = WN_MIN(bytes, PATTERN_BYTES);
    if (!piece) return;
    wn_ref staged = take_staging(subject, piece);
    wn_fill_pattern(subject->staging.host + staged.offset, piece, pattern);
    subject->backend->device.copy(subject->backend, to, staged, piece);
    wn_repeat(subject, to, piece, bytes);
}

void wn_repeat(wn_subject *subject, wn_ref start, size_t made, size_t bytes) {
    for (; made < bytes; made *= 2)
        subject->backend->device.copy(subject->backend, wn_ref_at(start, made), start, WN_MIN(made, bytes - made));
}

/* The bytes stay in staging memory until it is next used. */
static const uint8_t *fetch(wn_subject *subject, wn_ref from, size_t bytes) {
    wn_ref staged = take_staging(subject, bytes);
    subject->backend->device.copy(subject->backend, staged, from, bytes);
    wait_for_copies(subject);
    return subject->staging.host + staged.offset;
}

void wn_download(wn_subject *subject, void *to, wn_ref from, size_t bytes) {
    for (size_t done = 0; done < bytes; done += STAGING_BYTES) {
        size_t piece = WN_MIN(bytes - done, STAGING_BYTES);
        memcpy((uint8_t *)to + done, fetch(subject, wn_ref_at(from, done), piece), piece);
    }
}

size_t wn_first_difference(const void *a, const void *b, size_t bytes) {
    if (memcmp(a, b, bytes) == 0) return bytes;
    size_t at = 0;
    while (((const uint8_t *)a)[at] == ((const uint8_t *)b)[at]) at++;
    return at;
}

size_t wn_compare(wn_subject *subject, wn_ref actual, const void *expected, size_t bytes) {
    for (size_t done = 0; done < bytes; done += STAGING_BYTES) {
        size_t piece = WN_MIN(bytes - done, STAGING_BYTES);
        const uint8_t *fetched = fetch(subject, wn_ref_at(actual, done), piece);
        if (subject->backend->failure.status != WINNOW_OK) break; /* nothing arrived */
        size_t at = wn_first_difference(fetched, (const uint8_t *)expected + done, piece);
        if (at < piece) return done + at;
    }
    return bytes;
}
