/* One safetensors file: a 64-bit length, a JSON header of that length, then the tensors' bytes. */
#ifndef WN_CONVERT_SAFETENSORS_H
#define WN_CONVERT_SAFETENSORS_H

#include "base/error.h"

/* Limits. A header may be as long as WN_JSON_MAX_BYTES. */
enum {
    WN_STORED_MAX_AXES = 8,
    WN_STORED_MAX_NAME = 255,        /* bytes */
    WN_STORED_MAX_TENSORS = 1 << 20, /* in all of a checkpoint's files */
    WN_STORED_MAX_FILES = 4096,
};
#define WN_STORED_MAX_VALUES ((int64_t)1 << 48) /* in one tensor */

typedef struct wn_stored {
    char *name;
    const char *dtype; /* as the format spells it: "BF16" */
    int axes;
    int64_t shape[WN_STORED_MAX_AXES]; /* the contiguous axis last */
    const uint8_t *data;               /* need not be aligned */
    size_t bytes;
    const char *file;
    bool used; /* for the reader's own book-keeping */
} wn_stored;

/* Starts as {0}. */
typedef struct wn_stored_list {
    wn_stored *items;
    size_t count, capacity;
} wn_stored_list;

/* Appends the tensors of a file's bytes, each checked to lie inside them. They borrow `bytes` and the name `file`. */
bool wn_safetensors_parse(const char *file, const uint8_t *bytes, size_t length, wn_stored_list *list,
                          winnow_error *error);
void wn_stored_list_free(wn_stored_list *list);

#endif
