#include "text/text_file.h"

#include <string.h>

#include "base/file.h"
#include "text/utf8.h"

typedef struct encoding {
    const char *name;
    size_t unit; /* bytes */
    bool big_endian;
    const char *mark;
    size_t mark_bytes;
} encoding;

/* UTF-32LE's mark starts with UTF-16LE's, so it is tried first. */
static const encoding encodings[] = {
    {"UTF-8", 1, false, "\xef\xbb\xbf", 3},   {"UTF-32LE", 4, false, "\xff\xfe\0\0", 4},
    {"UTF-32BE", 4, true, "\0\0\xfe\xff", 4}, {"UTF-16LE", 2, false, "\xff\xfe", 2},
    {"UTF-16BE", 2, true, "\xfe\xff", 2},
};

static uint32_t unit_at(const encoding *form, const char *bytes) {
    uint32_t value = 0;
    for (size_t i = 0; i < form->unit; i++)
        value = value << 8 | (uint8_t)bytes[form->big_endian ? i : form->unit - 1 - i];
    return value;
}

/* Reads the UTF-16 or UTF-32 character at `*at` and moves past it. 0, without moving, if there is none. */
static int32_t next_wide(const encoding *form, const wn_string *file, size_t *at) {
    size_t left = file->length - *at, size = form->unit;
    if (left < size) return 0;
    uint32_t value = unit_at(form, file->data + *at);
    if (size == 2 && value >> 10 == 0xd800 >> 10 && left >= 4) {
        uint32_t low = unit_at(form, file->data + *at + 2);
        if (low >> 10 != 0xdc00 >> 10) return 0;
        value = 0x10000 + ((value & 0x3ff) << 10 | (low & 0x3ff));
        size = 4;
    }
    if (!value || value > 0x10ffff || value >> 11 == 0xd800 >> 11) return 0;
    *at += size;
    return (int32_t)value;
}

/* Valid, free of odd control characters, and mostly Latin-1: chance gives that to no other kind of file. */
static bool is_unmistakably(const encoding *form, const wn_string *file) {
    size_t characters = 0, latin = 0;
    for (size_t at = 0; at < file->length; characters++) {
        int32_t character = next_wide(form, file, &at);
        if (character < ' ' && (character < '\t' || character > '\r') && character != '\033') return false;
        latin += character < 0x100;
    }
    return latin * 2 >= characters;
}

/* Sets `*start` to the offset of the text. */
static const encoding *detect(const wn_string *file, size_t *start) {
    for (const encoding *form = encodings; form < encodings + WN_COUNT(encodings); form++) {
        *start = form->mark_bytes;
        if (file->length >= *start && memcmp(file->data, form->mark, *start) == 0) return form;
    }
    *start = 0;
    if (strlen(file->data) == file->length) return encodings;
    for (const encoding *form = encodings + 1; form < encodings + WN_COUNT(encodings); form++)
        if (is_unmistakably(form, file)) return form;
    return encodings;
}

static bool append_wide(const char *name, const encoding *form, const wn_string *file, size_t at, wn_string *text,
                        winnow_error *error) {
    while (at < file->length) {
        int32_t character = next_wide(form, file, &at);
        if (!character)
            return WN_FAIL(error, WINNOW_ERROR_FORMAT, "%s: is not valid %s text at offset %zu; save it again as UTF-8",
                           name, form->name, at);
        wn_utf8_append(text, character);
    }
    return true;
}

static size_t line_of(const wn_string *file, size_t offset) {
    size_t line = 1;
    for (size_t i = 0; i < offset; i++) line += file->data[i] == '\n';
    return line;
}

static bool append_utf8(const char *name, const wn_string *file, size_t start, wn_string *text, winnow_error *error) {
    size_t nul = strlen(file->data), valid = wn_utf8_valid(file->data, file->length);
    if (nul < file->length)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT,
                       "%s: is not a text file: it has a NUL byte at offset %zu; give text, saved as UTF-8", name, nul);
    if (valid < file->length)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT,
                       "%s: is not UTF-8 text: byte 0x%02X at offset %zu (line %zu); save it as UTF-8, or convert it "
                       "with iconv",
                       name, (uint8_t)file->data[valid], valid, line_of(file, valid));
    wn_string_append(text, file->data + start, file->length - start);
    return true;
}

bool wn_text_file_read(const char *path, wn_string *text, winnow_error *error) {
    const char *name = strcmp(path, "-") == 0 ? "standard input" : path;
    wn_string file = {0};
    bool ok = wn_file_read(path, WN_TEXT_FILE_LIMIT, &file, error);
    wn_string_add(text, ""); /* an empty file gives an empty string, not NULL */
    if (ok) {
        size_t start;
        const encoding *form = detect(&file, &start);
        ok = form->unit == 1 ? append_utf8(name, &file, start, text, error)
                             : append_wide(name, form, &file, start, text, error);
    }
    wn_string_free(&file);
    return ok && wn_string_check(text, error);
}
