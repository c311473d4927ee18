/* What a family of synthetic models provides, and the tools that it has. */
#ifndef WN_FORMAT_SYNTH_FAMILY_H
#define WN_FORMAT_SYNTH_FAMILY_H

#include "format/gguf.h"

/* Indices into a family's lists. */
typedef struct wn_synth_choice {
    int size, mix;
    int layers; /* 0 for the size's own number */
} wn_synth_choice;

typedef struct wn_synth_family {
    const char *const *sizes, *const *mixes; /* the NAMEs and MIXes of a spec; both end with NULL */
    int least_layers, most_layers;
    bool (*build)(wn_gguf *gguf, wn_synth_choice choice, winnow_error *error);
} wn_synth_family;

extern const wn_synth_family wn_synth_qwen;

/* ---- weights.c. A tensor's contents depend on its name and these arguments alone. ---- */

/* Mean 0. Where rows are not whole blocks of `type`, takes the smaller block that quantizers would. */
void wn_synth_add_random(wn_gguf *gguf, const char *name, wn_type type, const int64_t shape[4], float rms);

/* A float32 vector, uniform between two bounds. */
void wn_synth_add_uniform(wn_gguf *gguf, const char *name, int length, float low, float high);

/* ---- vocabulary.c ---- */

typedef struct wn_synth_token {
    const char *text;
    bool control; /* as opposed to a mark that is shown, such as <think> */
} wn_synth_token;

/* A byte-level BPE: 256 bytes, then words, up to `ordinary` tokens; then `added`; then padding up to `size`. */
typedef struct wn_synth_vocabulary {
    int ordinary, size;
    const wn_synth_token *added;
    int added_count;
} wn_synth_vocabulary;

/* Sets the tokenizer's model, tokens, token types and merges. */
bool wn_synth_set_vocabulary(wn_gguf *gguf, const wn_synth_vocabulary *vocabulary, winnow_error *error);

#endif
