#include <inttypes.h>
#include <string.h>

#include "format/gguf_internal.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Headers and weights are read in place, which takes a little-endian machine"
#endif

bool wn_cursor_skip(wn_cursor *cursor, uint64_t bytes) {
    if (bytes > WN_GGUF_MAX_HEADER_BYTES - cursor->at)
        return WN_DAMAGED(cursor->error, "its header is larger than the limit of %s",
                          wn_size(WN_GGUF_MAX_HEADER_BYTES).text);
    if (bytes > cursor->length - cursor->at)
        return WN_FAIL(cursor->error, WINNOW_ERROR_FORMAT,
                       "is truncated: it ends inside its header after %zu bytes, and at least %" PRIu64
                       " more are missing; " WN_DOWNLOAD_AGAIN,
                       cursor->length, cursor->at + bytes - cursor->length);
    cursor->at += bytes;
    return true;
}

bool wn_cursor_read(wn_cursor *cursor, void *out, size_t bytes) {
    if (!wn_cursor_skip(cursor, bytes)) return false;
    memcpy(out, cursor->data + cursor->at - bytes, bytes);
    return true;
}

bool wn_cursor_count(wn_cursor *cursor, const char *what, size_t limit, size_t *count) {
    uint64_t value;
    if (!wn_cursor_read(cursor, &value, sizeof value)) return false;
    if (value > limit)
        return WN_DAMAGED(cursor->error, "the %s at byte %zu is %" PRIu64 ", and the limit is %zu", what,
                          cursor->at - sizeof value, value, limit);
    *count = value;
    return true;
}

bool wn_cursor_text(wn_cursor *cursor, const char *what, size_t limit, wn_text *text) {
    if (!wn_cursor_count(cursor, what, limit, &text->length)) return false;
    text->data = (const char *)cursor->data + cursor->at;
    return wn_cursor_skip(cursor, text->length);
}
