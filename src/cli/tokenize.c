#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/input.h"
#include "engine/model.h"
#include "text/utf8.h"

typedef struct settings {
    const char *model;
    cli_input input;
    bool plain, pieces, count;
} settings;

/* In quotes, with C's escapes for control characters and for parts of characters. */
static void print_piece(const char *text, size_t length) {
    static const char special[] = "\"\\\n\r\t", letters[] = "\"\\nrt";
    putchar('"');
    for (size_t i = 0, valid_end = 0; i < length; i++) {
        uint8_t byte = (uint8_t)text[i];
        if (i >= valid_end) valid_end = i + wn_utf8_valid(text + i, length - i);
        if (byte == 0xc2 && i < valid_end && (uint8_t)text[i + 1] < 0xa0) valid_end = i; /* a C1 control */
        const char *found = memchr(special, byte, sizeof special - 1);
        if (found)
            printf("\\%c", letters[found - special]);
        else if (i >= valid_end || byte < ' ' || byte == 0x7f)
            printf("\\x%02x", byte);
        else
            putchar(byte);
    }
    puts("\"");
}

static bool print_tokens(const settings *chosen, const wn_tokenizer *tokenizer, const winnow_tokens *tokens,
                         winnow_error *error) {
    if (chosen->count) {
        printf("%zu\n", tokens->count);
    } else if (chosen->pieces) {
        for (size_t i = 0; i < tokens->count; i++) {
            size_t length;
            const char *text = wn_tokenizer_text(tokenizer, tokens->ids[i], &length);
            printf("%d\t", tokens->ids[i]);
            print_piece(text, length);
        }
    } else {
        for (size_t i = 0; i < tokens->count; i++) printf("%s%d", i ? " " : "", tokens->ids[i]);
        putchar('\n');
    }
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           WN_FAIL(error, WINNOW_ERROR_FILE, "standard output: cannot write: %s", strerror(errno));
}

static bool tokenize(const settings *chosen, const wn_string *text, winnow_error *error) {
    wn_gguf *gguf = wn_model_source(chosen->model, WN_HUB_MISSING, cli_monitor(), error);
    if (!gguf) return false;
    wn_tokenizer *tokenizer = wn_tokenizer_new(gguf, error);
    winnow_tokens tokens = {0};
    bool ok = tokenizer && wn_tokenizer_encode(tokenizer, text->data, text->length, !chosen->plain, &tokens, error) &&
              print_tokens(chosen, tokenizer, &tokens, error);
    winnow_tokens_free(&tokens);
    wn_tokenizer_free(tokenizer);
    wn_gguf_close(gguf);
    return ok;
}

static int run(int argc, char **argv) {
    settings chosen = {0};
    const cli_flag flags[] = {
        {"--model", 'm', CLI_TEXT, &chosen.model, "MODEL",
         "the model whose vocabulary to use; its weights are not read", 0, 0},
        {"--prompt", 'p', CLI_TEXT, &chosen.input.text, "TEXT", "the text; it follows a file or piped input", 0, 0},
        {"--file", 'f', CLI_TEXT, &chosen.input.file, "FILE", "read the text from a file", 0, 0},
        {"--plain", 0, CLI_SWITCH, &chosen.plain, NULL, "keep markers such as <|im_end|> as text, as chats do", 0, 0},
        {"--pieces", 0, CLI_SWITCH, &chosen.pieces, NULL, "one token a line, with its text", 0, 0},
        {"--count", 0, CLI_SWITCH, &chosen.count, NULL, "only the number of tokens", 0, 0},
        {0},
    };
    cli_parse(&cli_tokenize, argc, argv, flags, NULL);
    if (!chosen.model) return cli_wrong_call(&cli_tokenize, "name a model with -m");
    if (!cli_input_exists(&chosen.input))
        return cli_wrong_call(&cli_tokenize, "give a text with -p or -f, or pipe one in");

    winnow_error error;
    wn_string text = {0};
    bool ok = cli_input_read(&chosen.input, &text, &error) && tokenize(&chosen, &text, &error);
    wn_string_free(&text);
    return ok ? CLI_OK : cli_fail(&error);
}

const cli_command cli_tokenize = {"tokenize", "-m MODEL [-p TEXT | -f FILE] [FLAGS]", "Print the token ids of a text",
                                  "winnow tokenize -m model.gguf -p 'Hello, world' --pieces", run};
