/* Text files, in the encodings that editors and shells write. */
#ifndef WN_TEXT_TEXT_FILE_H
#define WN_TEXT_TEXT_FILE_H

#include "base/buffer.h"

#define WN_TEXT_FILE_LIMIT ((size_t)64 << 20) /* bytes, as stored */

/* Appends a file to `text` as UTF-8 with no NUL and no leading byte-order mark; "-" is standard input. The file is
 * UTF-8, UTF-16 or UTF-32; the last two need a byte-order mark unless half the text is Latin-1. Line ends are kept. */
bool wn_text_file_read(const char *path, wn_string *text, winnow_error *error);

#endif
