/* Turns a model's tokens into events: whole characters, with thinking apart from text. */
#ifndef WN_CHAT_PARSER_H
#define WN_CHAT_PARSER_H

#include "text/tokenizer.h"
#include "text/utf8.h"

typedef struct wn_parser {
    const wn_tokenizer *tokenizer;
    const winnow_request *request;
    winnow_token open_thought, close_thought; /* or WN_NO_TOKEN */
    bool thinking;
    bool padded; /* the format puts newlines next to a thought's markers, as Qwen's does and DeepSeek's does not */
    bool spoke;  /* an event has been sent */
    bool skips_newlines;
    wn_utf8_stream characters;
    wn_string pending;
} wn_parser;

/* The reply starts inside a thought if the prompt ends in one. Events go to `request`. */
wn_parser wn_parser_start(const wn_tokenizer *tokenizer, const winnow_token *prompt, size_t count,
                          const winnow_request *request);
bool wn_parser_add(wn_parser *parser, winnow_token token, winnow_error *error);

/* Sends what was held back, and frees the parser's memory. */
void wn_parser_end(wn_parser *parser);

#endif
