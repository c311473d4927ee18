/* Unicode normalization form C. */
#ifndef WN_TEXT_NFC_H
#define WN_TEXT_NFC_H

#include "base/buffer.h"

/* Appends the composed form of valid UTF-8 `text` to `out`. */
bool wn_nfc(const char *text, size_t length, wn_string *out, winnow_error *error);

#endif
