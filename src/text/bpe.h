/* Byte-pair merging of one piece. */
#ifndef WN_TEXT_BPE_H
#define WN_TEXT_BPE_H

#include "text/vocabulary.h"

/* Working memory, kept from piece to piece. Starts as {0}. */
typedef struct wn_bpe {
    struct wn_symbol *symbols;
    uint64_t *tree;
    size_t symbol_capacity, tree_capacity;
} wn_bpe;

/* Appends the piece's tokens, in O(n log n). A byte that has no token is left out. */
bool wn_bpe_encode(wn_bpe *bpe, const wn_vocabulary *vocabulary, const char *piece, size_t length,
                   winnow_tokens *tokens, winnow_error *error);
void wn_bpe_free(wn_bpe *bpe);

#endif
