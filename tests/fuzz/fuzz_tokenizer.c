/* The input is a vocabulary and a text at once. Of its lines, one with a space is a merge, and any other is a token,
 * whose first byte gives its type. The vocabulary is refused with a message, or it encodes the whole input. */
#include <stdlib.h>
#include <string.h>

#include "text/tokenizer.h"

enum { MAX_LINES = 256 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void set_vocabulary(wn_gguf *gguf, const char *text, size_t size) {
    static const char *const names[] = {"qwen35", "llama-bpe", "smollm"};
    wn_text tokens[MAX_LINES], merges[MAX_LINES];
    int32_t types[MAX_LINES];
    size_t token_count = 0, merge_count = 0;
    for (size_t at = 0, length; at < size && token_count + merge_count < MAX_LINES; at += length + 1) {
        const char *line = text + at, *end = memchr(line, '\n', size - at);
        length = end ? (size_t)(end - line) : size - at;
        if (memchr(line, ' ', length)) {
            merges[merge_count++] = (wn_text){line, length};
        } else if (length) {
            types[token_count] = (uint8_t)line[0] % 7;
            tokens[token_count++] = (wn_text){line + 1, length - 1};
        }
    }
    wn_gguf_set_string(gguf, "tokenizer.ggml.model", "gpt2");
    wn_gguf_set_string(gguf, "tokenizer.ggml.pre", names[size % WN_COUNT(names)]);
    wn_gguf_set_array(gguf, "tokenizer.ggml.tokens", WN_VALUE_STRING, tokens, token_count);
    wn_gguf_set_array(gguf, "tokenizer.ggml.token_type", WN_VALUE_I32, types, token_count);
    wn_gguf_set_array(gguf, "tokenizer.ggml.merges", WN_VALUE_STRING, merges, merge_count);
}

static void encode(const wn_tokenizer *tokenizer, const char *text, size_t size, bool control) {
    winnow_tokens tokens = {0};
    if (!wn_tokenizer_encode(tokenizer, text, size, control, &tokens, NULL)) abort();
    for (size_t i = 0; i < tokens.count; i++) {
        wn_token_kind kind = wn_tokenizer_kind(tokenizer, tokens.ids[i]);
        if (kind == WN_TOKEN_UNUSED || (kind != WN_TOKEN_TEXT && !control)) abort();
    }
    winnow_tokens_free(&tokens);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    winnow_error error = {0};
    wn_gguf *gguf = wn_gguf_new("input", &error);
    set_vocabulary(gguf, (const char *)data, size);
    wn_tokenizer *tokenizer = wn_gguf_finish(gguf, &error) ? wn_tokenizer_new(gguf, &error) : NULL;
    if (tokenizer) {
        encode(tokenizer, (const char *)data, size, false);
        encode(tokenizer, (const char *)data, size, true);
    } else if (error.status == WINNOW_OK) {
        abort();
    }
    wn_tokenizer_free(tokenizer);
    wn_gguf_close(gguf);
    return 0;
}
