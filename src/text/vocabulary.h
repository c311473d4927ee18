/* A model's tokens and merges, checked and indexed. */
#ifndef WN_TEXT_VOCABULARY_H
#define WN_TEXT_VOCABULARY_H

#include "base/random.h"
#include "text/tokenizer.h"

enum {
    WN_MAX_TOKENS = 1 << 21,
    WN_MAX_MERGES = 1 << 22,
    WN_MAX_TOKEN_BYTES = 2048, /* as the file spells it */
    WN_MAX_MARKER_BYTES = 256,
};

/* `left` then `right` make `result`. The lowest rank merges first; rank 0 is an empty slot. */
typedef struct wn_merge {
    winnow_token left, right, result;
    uint32_t rank;
} wn_merge;

typedef struct wn_marker_entry {
    wn_text text;
    winnow_token token;
} wn_marker_entry;

typedef struct wn_vocabulary {
    int size;
    char *bytes;               /* every token's text, each followed by a NUL */
    uint32_t *starts;          /* [size + 1], into `bytes` */
    uint8_t *kinds;            /* [size] of wn_token_kind */
    winnow_token of_byte[256]; /* or WN_NO_TOKEN */

    /* Two open-addressed tables, at most two thirds full. The seed keeps a file from choosing its collisions. */
    uint64_t seed;
    uint32_t *by_text; /* part of the hash, over token + 1 */
    size_t by_text_mask;
    wn_merge *merges;
    size_t merge_mask;

    wn_marker_entry *markers; /* in the order of their bytes */
    size_t marker_count;
} wn_vocabulary;

/* Free it after a failure too. */
bool wn_vocabulary_load(wn_vocabulary *vocabulary, const wn_gguf *gguf, winnow_error *error);
void wn_vocabulary_free(wn_vocabulary *vocabulary);

uint64_t wn_vocabulary_hash(const wn_vocabulary *vocabulary, const char *text, size_t length);

/* The token with these bytes, an ordinary one if there is a choice; or WN_NO_TOKEN. */
winnow_token wn_vocabulary_find(const wn_vocabulary *vocabulary, const char *text, size_t length);

/* The longest marker that `text` starts with, or NULL. */
const wn_marker_entry *wn_vocabulary_marker(const wn_vocabulary *vocabulary, const char *text, size_t length);

static inline wn_text wn_vocabulary_text(const wn_vocabulary *vocabulary, winnow_token token) {
    const uint32_t *start = vocabulary->starts + token;
    return (wn_text){vocabulary->bytes + start[0], start[1] - start[0] - 1};
}

/* The pair's merge, or the empty slot where it would go. */
static inline wn_merge *wn_vocabulary_merge(const wn_vocabulary *vocabulary, winnow_token left, winnow_token right) {
    size_t slot = wn_random(vocabulary->seed, (uint64_t)left << 32 | (uint32_t)right);
    for (;; slot++) {
        wn_merge *merge = &vocabulary->merges[slot & vocabulary->merge_mask];
        if (!merge->rank || (merge->left == left && merge->right == right)) return merge;
    }
}

#endif
