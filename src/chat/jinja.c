#include "chat/jinja.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

/* The size of the space that the text starts with, or 0. */
static size_t space_size(const char *text, size_t length) {
    int32_t c;
    utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)length, &c);
    if (size <= 0) return 0;
    bool space =
        (c >= '\t' && c <= '\r') || (c >= 0x1c && c <= 0x1f) || c == 0x85 || utf8proc_category_string(c)[0] == 'Z';
    return space ? (size_t)size : 0;
}

wn_text wn_jinja_trim(wn_text text) {
    for (size_t size; (size = space_size(text.data, text.length));)
        text = (wn_text){text.data + size, text.length - size};
    while (text.length) {
        size_t last = text.length - 1;
        while (last && (text.data[last] & 0xc0) == 0x80) last--;
        if (space_size(text.data + last, text.length - last) != text.length - last) break;
        text.length = last;
    }
    return text;
}

static void write_quoted(wn_string *out, const char *text, size_t length) {
    static const char special[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    wn_string_add(out, "\"");
    for (size_t i = 0; i < length; i++) {
        const char *found = memchr(special, text[i], sizeof special - 1);
        if (found)
            wn_string_printf(out, "\\%c", letters[found - special]);
        else if ((uint8_t)text[i] < ' ')
            wn_string_printf(out, "\\u%04x", text[i]);
        else
            wn_string_append(out, text + i, 1);
    }
    wn_string_add(out, "\"");
}

/* The fewest digits that read back as `magnitude`. Returns the power of ten of the first. */
static int shortest_digits(double magnitude, char *digits) {
    char text[32];
    for (int precision = 0; precision <= 16; precision++) {
        snprintf(text, sizeof text, "%.*e", precision, magnitude);
        if (strtod(text, NULL) == magnitude) break;
    }
    const char *at = text;
    for (; *at != 'e'; at++)
        if (isdigit((unsigned char)*at)) *digits++ = *at;
    *digits = '\0';
    return (int)strtol(at + 1, NULL, 10);
}

/* As Python's repr, whatever the locale. */
static void write_double(wn_string *out, double value) {
    static const char zeros[] = "000000000000000";
    if (signbit(value) && !isnan(value)) wn_string_add(out, "-");
    if (!isfinite(value)) {
        wn_string_add(out, isnan(value) ? "NaN" : "Infinity");
        return;
    }
    char digits[32];
    int power = shortest_digits(fabs(value), digits), count = (int)strlen(digits);
    if (power < -4 || power >= 16)
        wn_string_printf(out, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, power);
    else if (power < 0)
        wn_string_printf(out, "0.%.*s%s", -power - 1, zeros, digits);
    else if (count <= power + 1)
        wn_string_printf(out, "%s%.*s.0", digits, power + 1 - count, zeros);
    else
        wn_string_printf(out, "%.*s.%s", power + 1, digits, digits + power + 1);
}

/* NOLINTNEXTLINE(misc-no-recursion): json-c's parser limits the depth */
void wn_jinja_json(wn_string *out, json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_null: wn_string_add(out, "null"); break;
    case json_type_boolean: wn_string_add(out, json_object_get_boolean(value) ? "true" : "false"); break;
    case json_type_double: write_double(out, json_object_get_double(value)); break;
    case json_type_int:
        if (json_object_get_int64(value) < 0)
            wn_string_printf(out, "%" PRId64, json_object_get_int64(value));
        else
            wn_string_printf(out, "%" PRIu64, json_object_get_uint64(value));
        break;
    case json_type_string:
        write_quoted(out, json_object_get_string(value), (size_t)json_object_get_string_len(value));
        break;
    case json_type_array:
        wn_string_add(out, "[");
        for (size_t i = 0; i < json_object_array_length(value); i++) {
            wn_string_add(out, i ? ", " : "");
            wn_jinja_json(out, json_object_array_get_idx(value, i));
        }
        wn_string_add(out, "]");
        break;
    case json_type_object: {
        const char *separator = "";
        json_object_iter member;
        wn_string_add(out, "{");
        json_object_object_foreachC(value, member) {
            wn_string_add(out, separator);
            write_quoted(out, member.key, strlen(member.key));
            wn_string_add(out, ": ");
            wn_jinja_json(out, member.val);
            separator = ", ";
        }
        wn_string_add(out, "}");
        break;
    }
    }
}

void wn_jinja_string(wn_string *out, json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_null: wn_string_add(out, "None"); break;
    case json_type_boolean: wn_string_add(out, json_object_get_boolean(value) ? "True" : "False"); break;
    case json_type_string:
        wn_string_append(out, json_object_get_string(value), (size_t)json_object_get_string_len(value));
        break;
    default: wn_jinja_json(out, value);
    }
}
