/* utf8proc decomposes and composes. The ordering between those steps is ours, since its own takes quadratic time on a
 * long run of marks. */
#include "text/nfc.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum {
    FIRST_MARK_LEAD = 0xcc,     /* characters below U+0300 are composed already and join nothing before them */
    HANGUL_FINAL_BASE = 0x11a7, /* no final consonant, but utf8proc 2.8 takes it for one and drops it */
    LONGEST_DECOMPOSITION = 4,
    SHORT_RUN = 32,
};

static const utf8proc_option_t options = UTF8PROC_STABLE | UTF8PROC_COMPOSE;

typedef struct characters {
    int32_t *items;
    size_t count, capacity;
} characters;

static int combining_class(int32_t character) {
    return utf8proc_get_property(character)->combining_class;
}

/* Both sorts are stable. */
static void insertion_sort(int32_t *marks, size_t count) {
    for (size_t i = 1; i < count; i++) {
        int32_t mark = marks[i];
        size_t at = i;
        for (; at > 0 && combining_class(marks[at - 1]) > combining_class(mark); at--) marks[at] = marks[at - 1];
        marks[at] = mark;
    }
}

static void counting_sort(int32_t *marks, size_t count, int32_t *spare) {
    size_t starts[257] = {0};
    for (size_t i = 0; i < count; i++) starts[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i < WN_COUNT(starts); i++) starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++) spare[starts[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, spare, count * sizeof *marks);
}

static void order_marks(characters *run) {
    for (size_t start = 0, end; start < run->count; start = end + 1) {
        for (end = start; end < run->count && combining_class(run->items[end]);) end++;
        if (end - start <= SHORT_RUN)
            insertion_sort(run->items + start, end - start);
        else
            counting_sort(run->items + start, end - start, run->items + run->count);
    }
}

/* Decomposes from `*at` up to the next character that joins nothing before it. Leaves as much room again to spare. */
static bool decompose(const uint8_t *bytes, size_t length, size_t *at, characters *run, winnow_error *error) {
    run->count = 0;
    do {
        int32_t character;
        size_t size = (size_t)utf8proc_iterate(bytes + *at, (utf8proc_ssize_t)(length - *at), &character);
        if (character == HANGUL_FINAL_BASE && run->count) break;
        size_t room = 2 * (run->count + LONGEST_DECOMPOSITION);
        if (!wn_grow(&run->items, &run->capacity, room, sizeof *run->items, error)) return false;
        run->count +=
            (size_t)utf8proc_decompose_char(character, run->items + run->count, LONGEST_DECOMPOSITION, options, NULL);
        *at += size;
    } while (*at < length && bytes[*at] >= FIRST_MARK_LEAD);
    return true;
}

bool wn_nfc(const char *text, size_t length, wn_string *out, winnow_error *error) {
    const uint8_t *bytes = (const uint8_t *)text;
    characters run = {0};
    bool ok = true;
    for (size_t at = 0; ok && at < length;) {
        size_t end = at;
        while (end < length && bytes[end] < FIRST_MARK_LEAD) end++;
        /* The character before a mark may compose with it. */
        if (end > at && end < length) do
                end--;
            while ((bytes[end] & 0xc0) == 0x80);
        wn_string_append(out, text + at, end - at);
        at = end;
        if (at == length) break;
        ok = decompose(bytes, length, &at, &run, error);
        if (!ok) break;
        order_marks(&run);
        wn_string_append(out, run.items, (size_t)utf8proc_reencode(run.items, (utf8proc_ssize_t)run.count, options));
    }
    free(run.items);
    return ok && wn_string_check(out, error);
}
