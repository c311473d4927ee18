#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool wn_grow(void *items, size_t *capacity, size_t count, size_t item_size, winnow_error *error) {
    if (count <= *capacity) return true;
    size_t wanted = WN_MAX(WN_MAX(count, 16), *capacity * 2);
    void *old;
    memcpy(&old, items, sizeof old);
    void *grown = wanted <= SIZE_MAX / item_size ? realloc(old, wanted * item_size) : NULL;
    if (!grown)
        return WN_FAIL(error, WINNOW_ERROR_MEMORY, "out of memory for %zu items of %zu bytes", count, item_size);
    memcpy(items, &grown, sizeof grown);
    *capacity = wanted;
    return true;
}

static bool make_room(wn_string *string, size_t more) {
    string->failed = string->failed || !wn_grow(&string->data, &string->capacity, string->length + more + 1, 1, NULL);
    return !string->failed;
}

void wn_string_append(wn_string *string, const void *bytes, size_t length) {
    if (!make_room(string, length)) return;
    if (length) memcpy(string->data + string->length, bytes, length);
    string->length += length;
    string->data[string->length] = '\0';
}

void wn_string_add(wn_string *string, const char *text) {
    wn_string_append(string, text, strlen(text));
}

void wn_string_printf(wn_string *string, const char *format, ...) {
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    if (make_room(string, length)) {
        vsnprintf(string->data + string->length, length + 1, format, again);
        string->length += length;
    }
    va_end(again);
    va_end(arguments);
}

bool wn_string_check(const wn_string *string, winnow_error *error) {
    return !string->failed ||
           WN_FAIL(error, WINNOW_ERROR_MEMORY, "out of memory for a text of %zu bytes", string->length);
}

const char *wn_string_text(const wn_string *string) {
    return string->data ? string->data : "";
}

void wn_string_clear(wn_string *string) {
    string->length = 0;
    if (string->data) string->data[0] = '\0';
}

void wn_string_free(wn_string *string) {
    free(string->data);
    *string = (wn_string){0};
}

bool wn_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool wn_ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}
