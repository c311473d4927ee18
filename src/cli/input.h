/* The text that a command works on: from -p, from -f, or piped in. */
#ifndef WN_CLI_INPUT_H
#define WN_CLI_INPUT_H

#include "base/buffer.h"

typedef struct cli_input {
    const char *text, *file; /* the values of -p and -f, or NULL */
} cli_input;

/* False when there are no flags and standard input is a terminal. */
bool cli_input_exists(const cli_input *input);

/* The file, or else what is piped in; then a blank line, if there are both; then the text of -p. */
bool cli_input_read(const cli_input *input, wn_string *text, winnow_error *error);

#endif
