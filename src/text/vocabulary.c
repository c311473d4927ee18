#include "text/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#include "base/system.h"

#define KEY_TOKENS "tokenizer.ggml.tokens"
#define KEY_TYPES "tokenizer.ggml.token_type"
#define KEY_MERGES "tokenizer.ggml.merges"

enum { TYPE_NORMAL = 1, TYPE_UNKNOWN, TYPE_CONTROL, TYPE_USER_DEFINED, TYPE_UNUSED, TYPE_BYTE };
enum { TOKEN_BITS = 22, TOKEN_MASK = (1 << TOKEN_BITS) - 1 };

/* Files spell bytes in GPT-2's alphabet: a printable byte is itself, and the 68 others count up from U+0100. */
static int byte_of_letter(int letter) {
    if (letter < 0x100) return (letter > 0x20 && letter < 0x7f) || (letter > 0xa0 && letter != 0xad) ? letter : -1;
    int index = letter - 0x100;
    return index <= 0x20 ? index : index <= 0x42 ? index - 0x21 + 0x7f : index == 0x43 ? 0xad : -1;
}

/* Writes the bytes that `spelling` stands for, which are no more than its own, and counts them. Text from outside
 * the alphabet stands for itself. */
static size_t unspell(wn_text spelling, char *out) {
    const uint8_t *bytes = (const uint8_t *)spelling.data;
    size_t length = 0;
    for (size_t i = 0; i < spelling.length; i++) {
        int letter = bytes[i];
        if (letter >= 0x80) {
            bool whole = letter >= 0xc2 && letter < 0xe0 && ++i < spelling.length && (bytes[i] & 0xc0) == 0x80;
            letter = whole ? (letter & 0x1f) << 6 | (bytes[i] & 0x3f) : 0;
        }
        int byte = byte_of_letter(letter);
        if (byte < 0) {
            memcpy(out, spelling.data, spelling.length);
            return spelling.length;
        }
        out[length++] = (char)byte;
    }
    return length;
}

uint64_t wn_vocabulary_hash(const wn_vocabulary *vocabulary, const char *text, size_t length) {
    uint64_t hash = vocabulary->seed + length, word;
    for (; length > sizeof word; text += sizeof word, length -= sizeof word) {
        memcpy(&word, text, sizeof word);
        hash = wn_random(hash, word);
    }
    for (word = 0; length; length--) word = word << 8 | (uint8_t)text[length - 1];
    return wn_random(hash, word);
}

static uint32_t hash_tag(uint64_t hash) {
    return (uint32_t)(hash >> 32) & ~(uint32_t)TOKEN_MASK;
}

static winnow_token slot_token(uint32_t slot) {
    return (winnow_token)(slot & TOKEN_MASK) - 1;
}

/* The text's slot, or the empty one where it would go. */
static uint32_t *find_slot(const wn_vocabulary *vocabulary, wn_text text, uint64_t hash) {
    for (size_t index = hash;; index++) {
        uint32_t *slot = &vocabulary->by_text[index & vocabulary->by_text_mask];
        if (!*slot) return slot;
        if ((*slot ^ hash_tag(hash)) > TOKEN_MASK) continue;
        wn_text held = wn_vocabulary_text(vocabulary, slot_token(*slot));
        if (held.length == text.length && memcmp(held.data, text.data, text.length) == 0) return slot;
    }
}

winnow_token wn_vocabulary_find(const wn_vocabulary *vocabulary, const char *text, size_t length) {
    return slot_token(*find_slot(vocabulary, (wn_text){text, length}, wn_vocabulary_hash(vocabulary, text, length)));
}

static size_t table_mask(size_t entries) {
    size_t slots = 2;
    while (slots <= entries + entries / 2) slots *= 2;
    return slots - 1;
}

static bool read_kinds(wn_vocabulary *vocabulary, const wn_gguf *gguf, winnow_error *error) {
    size_t size = (size_t)vocabulary->size;
    vocabulary->kinds = wn_calloc(size, 1, error);
    if (!vocabulary->kinds) return false;
    if (!wn_gguf_has(gguf, KEY_TYPES)) return true;
    if (wn_gguf_length(gguf, KEY_TYPES) != size)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, KEY_TYPES " has %zu entries for %zu tokens",
                       wn_gguf_length(gguf, KEY_TYPES), size);
    for (size_t i = 0; i < size; i++) {
        int64_t type;
        if (!wn_gguf_int_at(gguf, KEY_TYPES, i, &type) || type < 0 || type > TYPE_BYTE)
            return WN_FAIL(error, WINNOW_ERROR_FORMAT, KEY_TYPES " gives token %zu no known type", i);
        if (type == TYPE_UNUSED) vocabulary->kinds[i] = WN_TOKEN_UNUSED;
        if (type == TYPE_CONTROL || type == TYPE_USER_DEFINED || type == TYPE_UNKNOWN)
            vocabulary->kinds[i] = WN_TOKEN_MARKER;
    }
    return true;
}

static bool read_texts(wn_vocabulary *vocabulary, const wn_text *spellings, winnow_error *error) {
    size_t total = 0, at = 0;
    for (int i = 0; i < vocabulary->size; i++) {
        size_t limit = vocabulary->kinds[i] == WN_TOKEN_MARKER ? WN_MAX_MARKER_BYTES : WN_MAX_TOKEN_BYTES;
        if (spellings[i].length > limit)
            return WN_FAIL(error, WINNOW_ERROR_FORMAT, "token %d has %zu bytes; the limit is %zu", i,
                           spellings[i].length, limit);
        total += spellings[i].length + 1;
    }
    if (total > UINT32_MAX) return WN_FAIL(error, WINNOW_ERROR_FORMAT, "the tokens take %zu bytes, over 4 GiB", total);
    vocabulary->bytes = wn_calloc(total, 1, error);
    vocabulary->starts = wn_calloc((size_t)vocabulary->size + 1, sizeof *vocabulary->starts, error);
    if (!vocabulary->bytes || !vocabulary->starts) return false;
    for (int i = 0; i < vocabulary->size; i++) {
        size_t length = spellings[i].length;
        if (!length)
            vocabulary->kinds[i] = WN_TOKEN_UNUSED;
        else if (vocabulary->kinds[i] == WN_TOKEN_TEXT)
            length = unspell(spellings[i], vocabulary->bytes + at);
        else
            memcpy(vocabulary->bytes + at, spellings[i].data, length);
        at += length;
        vocabulary->bytes[at++] = '\0';
        vocabulary->starts[i + 1] = (uint32_t)at;
    }
    return true;
}

static bool index_texts(wn_vocabulary *vocabulary, winnow_error *error) {
    vocabulary->by_text_mask = table_mask((size_t)vocabulary->size);
    vocabulary->by_text = wn_calloc(vocabulary->by_text_mask + 1, sizeof *vocabulary->by_text, error);
    if (!vocabulary->by_text) return false;
    for (int byte = 0; byte < 256; byte++) vocabulary->of_byte[byte] = WN_NO_TOKEN;
    for (winnow_token token = 0; token < vocabulary->size; token++) {
        wn_text text = wn_vocabulary_text(vocabulary, token);
        uint64_t hash = wn_vocabulary_hash(vocabulary, text.data, text.length);
        uint32_t *slot = find_slot(vocabulary, text, hash);
        if (*slot && vocabulary->kinds[slot_token(*slot)] == WN_TOKEN_TEXT) continue;
        *slot = hash_tag(hash) | (uint32_t)(token + 1);
        if (text.length == 1 && vocabulary->kinds[token] == WN_TOKEN_TEXT)
            vocabulary->of_byte[(uint8_t)text.data[0]] = token;
    }
    return true;
}

static bool fail_merge(size_t index, wn_text line, const char *fault, winnow_error *error) {
    return WN_FAIL(error, WINNOW_ERROR_FORMAT, "merge %zu ('%.*s') %s", index, (int)WN_MIN(line.length, 64), line.data,
                   fault);
}

static bool add_merge(wn_vocabulary *vocabulary, size_t index, wn_text line, winnow_error *error) {
    char bytes[WN_MAX_TOKEN_BYTES];
    const char *space = line.length && line.length <= sizeof bytes + 1 ? memchr(line.data, ' ', line.length) : NULL;
    if (!space) return fail_merge(index, line, "is not two tokens with a space between", error);
    size_t cut = (size_t)(space - line.data);
    size_t left = unspell((wn_text){line.data, cut}, bytes);
    size_t right = unspell((wn_text){space + 1, line.length - cut - 1}, bytes + left);
    wn_merge merge = {wn_vocabulary_find(vocabulary, bytes, left), wn_vocabulary_find(vocabulary, bytes + left, right),
                      wn_vocabulary_find(vocabulary, bytes, left + right), (uint32_t)index + 1};
    if (merge.left == WN_NO_TOKEN || merge.right == WN_NO_TOKEN || merge.result == WN_NO_TOKEN)
        return fail_merge(index, line, "needs a token that the vocabulary lacks", error);
    /* Text must never merge into a marker. */
    if (vocabulary->kinds[merge.result] == WN_TOKEN_TEXT)
        *wn_vocabulary_merge(vocabulary, merge.left, merge.right) = merge;
    return true;
}

static bool read_merges(wn_vocabulary *vocabulary, const wn_gguf *gguf, winnow_error *error) {
    const wn_text *lines;
    size_t count;
    if (!wn_gguf_texts(gguf, KEY_MERGES, &lines, &count))
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, KEY_MERGES " is missing, or is no list of strings");
    if (count > WN_MAX_MERGES)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, "there are %zu merges; the limit is %d", count, WN_MAX_MERGES);
    vocabulary->merge_mask = table_mask(count);
    vocabulary->merges = wn_calloc(vocabulary->merge_mask + 1, sizeof *vocabulary->merges, error);
    if (!vocabulary->merges) return false;
    for (size_t i = 0; i < count; i++)
        if (!add_merge(vocabulary, i, lines[i], error)) return false;
    return true;
}

static int compare_markers(const void *first, const void *second) {
    const wn_marker_entry *a = first, *b = second;
    int order = memcmp(a->text.data, b->text.data, WN_MIN(a->text.length, b->text.length));
    return order                              ? order
           : a->text.length != b->text.length ? (int)a->text.length - (int)b->text.length
                                              : a->token - b->token;
}

static bool index_markers(wn_vocabulary *vocabulary, winnow_error *error) {
    size_t count = 0;
    for (int i = 0; i < vocabulary->size; i++) count += vocabulary->kinds[i] == WN_TOKEN_MARKER;
    vocabulary->markers = wn_calloc(count, sizeof *vocabulary->markers, error);
    if (!vocabulary->markers) return false;
    for (winnow_token token = 0; token < vocabulary->size; token++)
        if (vocabulary->kinds[token] == WN_TOKEN_MARKER)
            vocabulary->markers[vocabulary->marker_count++] =
                (wn_marker_entry){wn_vocabulary_text(vocabulary, token), token};
    qsort(vocabulary->markers, count, sizeof *vocabulary->markers, compare_markers);
    return true;
}

/* Among markers that agree before `depth`, the first whose byte there is `byte` or more. */
static const wn_marker_entry *first_from(const wn_marker_entry *low, const wn_marker_entry *high, size_t depth,
                                         int byte) {
    while (low < high) {
        const wn_marker_entry *middle = low + (high - low) / 2;
        if (middle->text.length > depth && (uint8_t)middle->text.data[depth] >= byte)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

const wn_marker_entry *wn_vocabulary_marker(const wn_vocabulary *vocabulary, const char *text, size_t length) {
    const wn_marker_entry *low = vocabulary->markers, *high = low + vocabulary->marker_count, *longest = NULL;
    for (size_t depth = 0; depth < length && low < high; depth++) {
        low = first_from(low, high, depth, (uint8_t)text[depth]);
        high = first_from(low, high, depth, (uint8_t)text[depth] + 1);
        if (low < high && low->text.length == depth + 1) longest = low;
    }
    return longest;
}

bool wn_vocabulary_load(wn_vocabulary *vocabulary, const wn_gguf *gguf, winnow_error *error) {
    const wn_text *spellings;
    size_t size;
    if (!wn_gguf_texts(gguf, KEY_TOKENS, &spellings, &size))
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, KEY_TOKENS " is missing, or is no list of strings");
    if (!size || size > WN_MAX_TOKENS)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, "there are %zu tokens; a vocabulary has 1 to %d", size,
                       WN_MAX_TOKENS);
    vocabulary->size = (int)size;
    vocabulary->seed = wn_random((uintptr_t)vocabulary, (uint64_t)(wn_seconds() * 1e9));
    return read_kinds(vocabulary, gguf, error) && read_texts(vocabulary, spellings, error) &&
           index_texts(vocabulary, error) && read_merges(vocabulary, gguf, error) && index_markers(vocabulary, error);
}

void wn_vocabulary_free(wn_vocabulary *vocabulary) {
    free(vocabulary->bytes);
    free(vocabulary->starts);
    free(vocabulary->kinds);
    free(vocabulary->by_text);
    free(vocabulary->merges);
    free(vocabulary->markers);
}
