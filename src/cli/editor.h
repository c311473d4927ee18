/* Reads messages from a terminal, with editing, history and pasted text of many lines. It draws on standard error. */
#ifndef WN_CLI_EDITOR_H
#define WN_CLI_EDITOR_H

#include "base/buffer.h"

typedef struct cli_editor cli_editor;

cli_editor *cli_editor_new(winnow_error *error);
void cli_editor_free(cli_editor *editor);

/* Replaces `message` by the next one, in UTF-8. Ctrl-C gives an empty one. False at the end of the input. */
bool cli_editor_read(cli_editor *editor, wn_string *message);

#endif
