/* Keys and their values: parsing, and the getters. */
#include <stdlib.h>
#include <string.h>

#include "format/gguf_internal.h"

size_t wn_value_bytes(wn_value_type type) {
    static const uint8_t bytes[] = {[WN_VALUE_U8] = 1,  [WN_VALUE_I8] = 1,  [WN_VALUE_BOOL] = 1, [WN_VALUE_U16] = 2,
                                    [WN_VALUE_I16] = 2, [WN_VALUE_U32] = 4, [WN_VALUE_I32] = 4,  [WN_VALUE_F32] = 4,
                                    [WN_VALUE_U64] = 8, [WN_VALUE_I64] = 8, [WN_VALUE_F64] = 8};
    return bytes[type];
}

/* ---- Parsing ---- */

static bool read_type(wn_cursor *cursor, wn_key *key) {
    uint32_t id;
    if (!wn_cursor_read(cursor, &id, sizeof id)) return false;
    if (id > WN_VALUE_F64)
        return WN_DAMAGED(cursor->error, "key '%.*s' has the unknown value type %u", WN_SHOW(key->name), id);
    key->type = (wn_value_type)id;
    return true;
}

static bool read_array_header(wn_cursor *cursor, wn_key *key) {
    return read_type(cursor, key) &&
           wn_cursor_count(cursor, "length of an array", WN_GGUF_MAX_ARRAY_ITEMS, &key->count);
}

static bool read_string(wn_cursor *cursor, wn_text *text) {
    return wn_cursor_text(cursor, "length of a string", WN_GGUF_MAX_HEADER_BYTES, text);
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static bool skip_items(wn_cursor *cursor, const wn_key *key, int depth) {
    if (wn_value_bytes(key->type)) return wn_cursor_skip(cursor, key->count * wn_value_bytes(key->type));
    if (depth > WN_GGUF_MAX_ARRAY_DEPTH)
        return WN_DAMAGED(cursor->error, "key '%.*s' nests arrays deeper than the limit of %d", WN_SHOW(key->name),
                          WN_GGUF_MAX_ARRAY_DEPTH);
    for (size_t i = 0; i < key->count; i++) {
        wn_key inner = {.name = key->name};
        wn_text text;
        bool ok = key->type == WN_VALUE_STRING
                      ? read_string(cursor, &text)
                      : read_array_header(cursor, &inner) && skip_items(cursor, &inner, depth + 1);
        if (!ok) return false;
    }
    return true;
}

/* A second pass over the strings, so that only a count that the file bears out is allocated. */
static bool list_strings(wn_cursor cursor, wn_key *key) {
    key->texts = wn_calloc(key->count, sizeof *key->texts, cursor.error);
    if (!key->texts) return false;
    for (size_t i = 0; i < key->count; i++)
        if (!read_string(&cursor, &key->texts[i])) return false;
    if (key->count != 1) return true;
    key->string = wn_calloc(key->texts->length + 1, 1, cursor.error);
    if (key->string) memcpy(key->string, key->texts->data, key->texts->length);
    return key->string != NULL;
}

static bool read_key(wn_cursor *cursor, wn_key *key) {
    size_t start = cursor->at;
    key->count = 1;
    if (!wn_cursor_text(cursor, "length of a key", WN_GGUF_MAX_KEY_BYTES, &key->name) || !read_type(cursor, key))
        return false;
    if (key->type == WN_VALUE_ARRAY && !read_array_header(cursor, key)) return false;
    wn_cursor items = *cursor;
    if (!skip_items(cursor, key, 1)) return false;
    key->items = items.data + items.at;
    key->record = (wn_text){(const char *)cursor->data + start, cursor->at - start};
    return key->type != WN_VALUE_STRING || list_strings(items, key);
}

static int compare_keys(const void *left, const void *right) {
    wn_text a = ((const wn_key *)left)->name, b = ((const wn_key *)right)->name;
    int order = memcmp(a.data, b.data, WN_MIN(a.length, b.length));
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

bool wn_metadata_read(wn_cursor *cursor, size_t count, wn_metadata *metadata) {
    wn_key *keys = wn_calloc(count, sizeof *keys, cursor->error);
    if (!keys) return false;
    *metadata = (wn_metadata){keys, 0};
    while (metadata->count < count)
        if (!read_key(cursor, &keys[metadata->count++])) return false;
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 1; i < count; i++)
        if (compare_keys(&keys[i - 1], &keys[i]) == 0)
            return WN_DAMAGED(cursor->error, "key '%.*s' appears twice", WN_SHOW(keys[i].name));
    return true;
}

void wn_metadata_free(wn_metadata *metadata) {
    for (size_t i = 0; i < metadata->count; i++) {
        free(metadata->keys[i].texts);
        free(metadata->keys[i].string);
    }
    free(metadata->keys);
}

/* ---- Getters ---- */

const wn_key *wn_metadata_find(const wn_metadata *metadata, const char *name) {
    wn_key wanted = {.name = {name, strlen(name)}};
    return metadata->count ? bsearch(&wanted, metadata->keys, metadata->count, sizeof wanted, compare_keys) : NULL;
}

bool wn_key_int_at(const wn_key *key, size_t index, int64_t *value) {
    if (!key || index >= key->count) return false;
    uint64_t bits = 0;
    memcpy(&bits, key->items + index * wn_value_bytes(key->type), wn_value_bytes(key->type));
    switch (key->type) {
    case WN_VALUE_BOOL: *value = bits != 0; return true;
    case WN_VALUE_I8: *value = (int64_t)(bits ^ 0x80) - 0x80; return true;
    case WN_VALUE_I16: *value = (int16_t)bits; return true;
    case WN_VALUE_I32: *value = (int32_t)bits; return true;
    case WN_VALUE_I64: *value = (int64_t)bits; return true;
    case WN_VALUE_U8:
    case WN_VALUE_U16:
    case WN_VALUE_U32:
    case WN_VALUE_U64:
        if (bits <= INT64_MAX) *value = (int64_t)bits;
        return bits <= INT64_MAX;
    default: return false;
    }
}

bool wn_key_int(const wn_key *key, int64_t *value) {
    return key && key->count == 1 && wn_key_int_at(key, 0, value);
}

static const wn_key *find(const wn_gguf *gguf, const char *key) {
    return wn_metadata_find(&gguf->parts->metadata, key);
}

bool wn_gguf_has(const wn_gguf *gguf, const char *key) {
    return find(gguf, key) != NULL;
}

size_t wn_gguf_length(const wn_gguf *gguf, const char *key) {
    const wn_key *found = find(gguf, key);
    return found ? found->count : 0;
}

bool wn_gguf_int(const wn_gguf *gguf, const char *key, int64_t *value) {
    return wn_key_int(find(gguf, key), value);
}

bool wn_gguf_int_at(const wn_gguf *gguf, const char *key, size_t index, int64_t *value) {
    return wn_key_int_at(find(gguf, key), index, value);
}

bool wn_gguf_number(const wn_gguf *gguf, const char *key, double *value) {
    return wn_gguf_length(gguf, key) == 1 && wn_gguf_number_at(gguf, key, 0, value);
}

bool wn_gguf_number_at(const wn_gguf *gguf, const char *key, size_t index, double *value) {
    const wn_key *found = find(gguf, key);
    if (!found || index >= found->count) return false;
    if (found->type == WN_VALUE_F64) {
        memcpy(value, found->items + index * sizeof *value, sizeof *value);
    } else if (found->type == WN_VALUE_F32) {
        float single;
        memcpy(&single, found->items + index * sizeof single, sizeof single);
        *value = single;
    } else {
        int64_t integer;
        if (!wn_key_int_at(found, index, &integer)) return false;
        *value = (double)integer;
    }
    return true;
}

bool wn_gguf_texts(const wn_gguf *gguf, const char *key, const wn_text **texts, size_t *count) {
    const wn_key *found = find(gguf, key);
    if (!found || !found->texts) return false;
    *texts = found->texts;
    *count = found->count;
    return true;
}

const char *wn_gguf_string(const wn_gguf *gguf, const char *key) {
    const wn_key *found = find(gguf, key);
    return found ? found->string : NULL;
}
