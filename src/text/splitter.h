/* The pre-tokenizers: each cuts text into the pieces that merges may not cross. */
#ifndef WN_TEXT_SPLITTER_H
#define WN_TEXT_SPLITTER_H

#include "base/error.h"

#define WN_MAX_SPLITS 3

typedef struct wn_split_rules {
    const char *name;                    /* as in tokenizer.ggml.pre */
    const char *patterns[WN_MAX_SPLITS]; /* each cuts the pieces of the one before into matches and gaps */
    bool nfc;                            /* the text is normalized first */
    bool whole_pieces;                   /* a piece that is a token skips the merges */
    bool start_token;                    /* what tokenizer.ggml.add_bos_token is, if the file does not say */
} wn_split_rules;

typedef struct wn_splitter wn_splitter;

wn_splitter *wn_splitter_new(const char *name, winnow_error *error);
void wn_splitter_free(wn_splitter *splitter);
const wn_split_rules *wn_splitter_rules(const wn_splitter *splitter);

/* False ends the split, and has described its failure. */
typedef bool wn_piece_fn(void *context, const char *piece, size_t length);

/* Hands over each piece of valid UTF-8 `text` in turn. None is empty. */
bool wn_splitter_run(const wn_splitter *splitter, const char *text, size_t length, wn_piece_fn *take, void *context,
                     winnow_error *error);

#endif
