#include "hub/repo.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

wn_path wn_path_of(const char *format, ...) {
    wn_path path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

bool wn_revision_add(wn_revision *revision, const wn_repo_file *file, winnow_error *error) {
    if (revision->count == WN_HUB_MAX_FILES)
        return WN_FAIL(error, WINNOW_ERROR_UNSUPPORTED, "has more files than the limit of %d", WN_HUB_MAX_FILES);
    if (!wn_grow(&revision->files, &revision->capacity, revision->count + 1, sizeof *file, error)) return false;
    size_t bytes = strlen(file->path) + 1;
    char *path = wn_calloc(bytes, 1, error);
    if (!path) return false;
    wn_repo_file *copy = &revision->files[revision->count++];
    *copy = *file;
    copy->path = memcpy(path, file->path, bytes);
    return true;
}

void wn_revision_free(wn_revision *revision) {
    for (size_t i = 0; i < revision->count; i++) free(revision->files[i].path);
    free(revision->files);
    *revision = (wn_revision){0};
}

uint64_t wn_revision_bytes(const wn_revision *revision) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < revision->count; i++) bytes += revision->files[i].bytes;
    return bytes;
}

bool wn_is_hex(const char *text, size_t digits) {
    return strspn(text, "0123456789abcdef") == digits && !text[digits];
}

const char *wn_base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}
