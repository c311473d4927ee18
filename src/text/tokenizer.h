/* Byte-level BPE, from a model's own vocabulary. Safe to share between threads. */
#ifndef WN_TEXT_TOKENIZER_H
#define WN_TEXT_TOKENIZER_H

#include "format/gguf.h"

typedef struct wn_tokenizer wn_tokenizer;

/* Refuses other kinds of tokenizer by name. `gguf` must outlive the result. */
wn_tokenizer *wn_tokenizer_new(const wn_gguf *gguf, winnow_error *error);
void wn_tokenizer_free(wn_tokenizer *tokenizer);
int wn_tokenizer_size(const wn_tokenizer *tokenizer);

/* As winnow_tokenize and winnow_token_text. */
bool wn_tokenizer_encode(const wn_tokenizer *tokenizer, const char *text, size_t length, bool control,
                         winnow_tokens *tokens, winnow_error *error);
const char *wn_tokenizer_text(const wn_tokenizer *tokenizer, winnow_token token, size_t *length);

#endif
