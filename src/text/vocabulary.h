/* A model's tokens and merges, checked and indexed. */
#ifndef WN_TEXT_VOCABULARY_H
#define WN_TEXT_VOCABULARY_H

#include "base/random.h"
#include "text/tokenizer.h"

enum {
    WN_MAX_TOKENS = 1 << 21,
    WN_MAX_MERGES = 1 << 21,
    WN_MAX_TOKEN_BYTES = 2048, /* as the file spells it */
    WN_MAX_MARKER_BYTES = 256,
    WN_LETTERS = 0x180, /* code points that hold the alphabet of spellings */
};

/* An open-addressed table of numbers, at most two thirds full. A slot is 0, or holds number + 1 below a part of its
 * key's hash, so that a search seldom compares a wrong key. */
typedef struct wn_index {
    uint32_t *slots;
    size_t mask;
} wn_index;

enum { WN_SLOT_NUMBER = (1 << 22) - 1 };

typedef struct wn_merge {
    winnow_token left, right, result;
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

    int16_t byte_of_letter[WN_LETTERS]; /* or -1 */
    wn_merge *merges;                   /* by rank, which keeps the common ones together in the cache */

    uint64_t seed; /* of the hashes, so that a file cannot choose its collisions */
    wn_index by_text, by_pair;
    uint64_t *pair_filter; /* two bits a merge; most pairs have none, and this is small enough to say so quickly */
    size_t filter_mask;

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

static inline uint32_t wn_slot_tag(uint64_t hash) {
    return (uint32_t)(hash >> 32) & ~(uint32_t)WN_SLOT_NUMBER;
}

static inline int32_t wn_slot_number(uint32_t slot) {
    return (int32_t)(slot & WN_SLOT_NUMBER) - 1;
}

static inline uint64_t wn_pair_hash(const wn_vocabulary *vocabulary, winnow_token left, winnow_token right) {
    return wn_random(vocabulary->seed, (uint64_t)left << 32 | (uint32_t)right);
}

static inline uint64_t wn_filter_bits(uint64_t hash) {
    return 1ull << (hash >> 32 & 63) | 1ull << (hash >> 38 & 63);
}

/* The pair's slot, or the empty one where it would go. */
static inline uint32_t *wn_pair_slot(const wn_vocabulary *vocabulary, winnow_token left, winnow_token right,
                                     uint64_t hash) {
    for (size_t index = hash;; index++) {
        uint32_t *slot = &vocabulary->by_pair.slots[index & vocabulary->by_pair.mask];
        if (!*slot) return slot;
        if ((*slot ^ wn_slot_tag(hash)) > WN_SLOT_NUMBER) continue;
        const wn_merge *merge = &vocabulary->merges[wn_slot_number(*slot)];
        if (merge->left == left && merge->right == right) return slot;
    }
}

/* The rank of the pair's merge, or -1. The lowest merges first. */
static inline int32_t wn_vocabulary_rank(const wn_vocabulary *vocabulary, winnow_token left, winnow_token right) {
    uint64_t hash = wn_pair_hash(vocabulary, left, right);
    if (wn_filter_bits(hash) & ~vocabulary->pair_filter[hash & vocabulary->filter_mask]) return -1;
    return wn_slot_number(*wn_pair_slot(vocabulary, left, right, hash));
}

#endif
