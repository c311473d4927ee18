#include "text/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#include "base/system.h"

#define KEY_TOKENS "tokenizer.ggml.tokens"
#define KEY_TYPES "tokenizer.ggml.token_type"
#define KEY_MERGES "tokenizer.ggml.merges"

enum { TYPE_NORMAL = 1, TYPE_UNKNOWN, TYPE_CONTROL, TYPE_USER_DEFINED, TYPE_UNUSED, TYPE_BYTE };

/* Indexing waits on memory, so it goes in batches: ask for a batch's cache lines, then use them. */
enum { BATCH = 16 };

/* Files spell bytes in GPT-2's alphabet: a printable byte is itself, and the 68 others count up from U+0100. */
static void make_alphabet(wn_vocabulary *vocabulary) {
    for (int letter = 0; letter < WN_LETTERS; letter++) vocabulary->byte_of_letter[letter] = -1;
    for (int byte = 0, next = 0x100; byte < 0x100; byte++) {
        bool printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
        vocabulary->byte_of_letter[printable ? byte : next++] = (int16_t)byte;
    }
}

/* Writes the bytes that `spelling` stands for, which are no more than its own, and counts them. Text from outside
 * the alphabet stands for itself. */
static size_t unspell(const wn_vocabulary *vocabulary, wn_text spelling, char *out) {
    const uint8_t *bytes = (const uint8_t *)spelling.data;
    size_t length = 0;
    for (size_t i = 0; i < spelling.length; i++) {
        int letter = bytes[i];
        if (letter >= 0x80) {
            bool whole = letter >= 0xc2 && letter <= 0xc5 && ++i < spelling.length && (bytes[i] & 0xc0) == 0x80;
            letter = whole ? (letter & 0x1f) << 6 | (bytes[i] & 0x3f) : 0;
        }
        if (vocabulary->byte_of_letter[letter] < 0) {
            memcpy(out, spelling.data, spelling.length);
            return spelling.length;
        }
        out[length++] = (char)vocabulary->byte_of_letter[letter];
    }
    return length;
}

uint64_t wn_vocabulary_hash(const wn_vocabulary *vocabulary, const char *text, size_t length) {
    uint64_t hash = vocabulary->seed + length, word;
    for (; length > sizeof word; text += sizeof word, length -= sizeof word) {
        memcpy(&word, text, sizeof word);
        hash = wn_random(hash, word);
    }
    /* The last bytes are read as parts that may overlap, which takes no loop. */
    uint32_t head = 0, tail = 0;
    if (length >= sizeof head) {
        memcpy(&head, text, sizeof head);
        memcpy(&tail, text + length - sizeof tail, sizeof tail);
    } else if (length) {
        head = (uint32_t)((uint8_t)text[0] << 16 | (uint8_t)text[length / 2] << 8 | (uint8_t)text[length - 1]);
    }
    word = (uint64_t)tail << 32 | head;
    return wn_random(hash, word);
}

/* The text's slot, or the empty one where it would go. */
static uint32_t *find_slot(const wn_vocabulary *vocabulary, wn_text text, uint64_t hash) {
    for (size_t index = hash;; index++) {
        uint32_t *slot = &vocabulary->by_text.slots[index & vocabulary->by_text.mask];
        if (!*slot) return slot;
        if ((*slot ^ wn_slot_tag(hash)) > WN_SLOT_NUMBER) continue;
        wn_text held = wn_vocabulary_text(vocabulary, wn_slot_number(*slot));
        if (held.length == text.length && memcmp(held.data, text.data, text.length) == 0) return slot;
    }
}

winnow_token wn_vocabulary_find(const wn_vocabulary *vocabulary, const char *text, size_t length) {
    return wn_slot_number(
        *find_slot(vocabulary, (wn_text){text, length}, wn_vocabulary_hash(vocabulary, text, length)));
}

static bool make_index(wn_index *index, size_t entries, winnow_error *error) {
    size_t slots = 16;
    while (slots <= entries + entries / 2) slots *= 2;
    *index = (wn_index){wn_calloc(slots, sizeof *index->slots, error), slots - 1};
    return index->slots;
}

static uint64_t prefetch_slot(const wn_index *index, uint64_t hash) {
    __builtin_prefetch(&index->slots[hash & index->mask]);
    return hash;
}

static uint64_t prefetch_text(const wn_vocabulary *vocabulary, wn_text text) {
    return prefetch_slot(&vocabulary->by_text, wn_vocabulary_hash(vocabulary, text.data, text.length));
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
            length = unspell(vocabulary, spellings[i], vocabulary->bytes + at);
        else
            memcpy(vocabulary->bytes + at, spellings[i].data, length);
        at += length;
        vocabulary->bytes[at++] = '\0';
        vocabulary->starts[i + 1] = (uint32_t)at;
    }
    return true;
}

static void index_text(wn_vocabulary *vocabulary, winnow_token token, uint64_t hash) {
    wn_text text = wn_vocabulary_text(vocabulary, token);
    uint32_t *slot = find_slot(vocabulary, text, hash);
    if (*slot && vocabulary->kinds[wn_slot_number(*slot)] == WN_TOKEN_TEXT) return;
    *slot = wn_slot_tag(hash) | (uint32_t)(token + 1);
    if (text.length == 1 && vocabulary->kinds[token] == WN_TOKEN_TEXT)
        vocabulary->of_byte[(uint8_t)text.data[0]] = token;
}

static bool index_texts(wn_vocabulary *vocabulary, winnow_error *error) {
    if (!make_index(&vocabulary->by_text, (size_t)vocabulary->size, error)) return false;
    for (int byte = 0; byte < 256; byte++) vocabulary->of_byte[byte] = WN_NO_TOKEN;
    for (winnow_token first = 0; first < vocabulary->size; first += BATCH) {
        int count = WN_MIN(BATCH, vocabulary->size - first);
        uint64_t hashes[BATCH];
        for (int i = 0; i < count; i++)
            hashes[i] = prefetch_text(vocabulary, wn_vocabulary_text(vocabulary, first + i));
        for (int i = 0; i < count; i++) index_text(vocabulary, first + i, hashes[i]);
    }
    return true;
}

static bool fail_merge(size_t index, wn_text line, const char *fault, winnow_error *error) {
    return WN_FAIL(error, WINNOW_ERROR_FORMAT, "merge %zu ('%.*s') %s", index, (int)WN_MIN(line.length, 64), line.data,
                   fault);
}

/* Looks up to 3 * BATCH texts. A search reads a slot, then an offset, then bytes: each is fetched for all in turn. */
static void find_all(const wn_vocabulary *vocabulary, const wn_text *texts, size_t count, winnow_token *tokens) {
    uint64_t hashes[3 * BATCH];
    for (size_t i = 0; i < count; i++) hashes[i] = prefetch_text(vocabulary, texts[i]);
    for (size_t i = 0; i < count; i++) {
        winnow_token guess = wn_slot_number(vocabulary->by_text.slots[hashes[i] & vocabulary->by_text.mask]);
        tokens[i] = WN_MAX(guess, 0);
        __builtin_prefetch(&vocabulary->starts[tokens[i]]);
    }
    for (size_t i = 0; i < count; i++) __builtin_prefetch(vocabulary->bytes + vocabulary->starts[tokens[i]]);
    for (size_t i = 0; i < count; i++) tokens[i] = wn_slot_number(*find_slot(vocabulary, texts[i], hashes[i]));
}

/* Gives the left half, the right half and the whole, all within `bytes`. */
static bool split_merge(const wn_vocabulary *vocabulary, wn_text line, char bytes[WN_MAX_TOKEN_BYTES], wn_text *parts) {
    const char *space =
        line.length && line.length <= WN_MAX_TOKEN_BYTES + 1 ? memchr(line.data, ' ', line.length) : NULL;
    if (!space) return false;
    size_t cut = (size_t)(space - line.data);
    size_t left = unspell(vocabulary, (wn_text){line.data, cut}, bytes);
    size_t right = unspell(vocabulary, (wn_text){space + 1, line.length - cut - 1}, bytes + left);
    parts[0] = (wn_text){bytes, left};
    parts[1] = (wn_text){bytes + left, right};
    parts[2] = (wn_text){bytes, left + right};
    return true;
}

static bool add_merges(wn_vocabulary *vocabulary, const wn_text *lines, size_t first, size_t count,
                       winnow_error *error) {
    char bytes[BATCH * WN_MAX_TOKEN_BYTES], *free_bytes = bytes;
    wn_text parts[3 * BATCH] = {0};
    winnow_token tokens[3 * BATCH] = {0};
    uint64_t hashes[BATCH];
    for (size_t i = 0; i < count; free_bytes += parts[3 * i++ + 2].length)
        if (!split_merge(vocabulary, lines[first + i], free_bytes, parts + 3 * i))
            return fail_merge(first + i, lines[first + i], "is not two tokens with a space between", error);
    find_all(vocabulary, parts, 3 * count, tokens);
    wn_merge *merges = vocabulary->merges + first;
    for (size_t i = 0; i < count; i++) {
        merges[i] = (wn_merge){tokens[3 * i], tokens[3 * i + 1], tokens[3 * i + 2]};
        if (merges[i].left == WN_NO_TOKEN || merges[i].right == WN_NO_TOKEN || merges[i].result == WN_NO_TOKEN)
            return fail_merge(first + i, lines[first + i], "needs a token that the vocabulary lacks", error);
        hashes[i] = prefetch_slot(&vocabulary->by_pair, wn_pair_hash(vocabulary, merges[i].left, merges[i].right));
    }
    for (size_t i = 0; i < count; i++) {
        if (vocabulary->kinds[merges[i].result] != WN_TOKEN_TEXT) continue; /* text must never merge into a marker */
        vocabulary->pair_filter[hashes[i] & vocabulary->filter_mask] |= wn_filter_bits(hashes[i]);
        *wn_pair_slot(vocabulary, merges[i].left, merges[i].right, hashes[i]) =
            wn_slot_tag(hashes[i]) | (uint32_t)(first + i + 1);
    }
    return true;
}

static bool read_merges(wn_vocabulary *vocabulary, const wn_gguf *gguf, winnow_error *error) {
    const wn_text *lines;
    size_t count;
    if (!wn_gguf_texts(gguf, KEY_MERGES, &lines, &count))
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, KEY_MERGES " is missing, or is no list of strings");
    if (count > WN_MAX_MERGES)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, "there are %zu merges; the limit is %d", count, WN_MAX_MERGES);
    if (!make_index(&vocabulary->by_pair, count, error)) return false;
    vocabulary->filter_mask = vocabulary->by_pair.mask / 16;
    vocabulary->pair_filter = wn_calloc(vocabulary->filter_mask + 1, sizeof *vocabulary->pair_filter, error);
    vocabulary->merges = wn_calloc(count, sizeof *vocabulary->merges, error);
    if (!vocabulary->pair_filter || !vocabulary->merges) return false;
    for (size_t first = 0; first < count; first += BATCH)
        if (!add_merges(vocabulary, lines, first, WN_MIN(BATCH, count - first), error)) return false;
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
    make_alphabet(vocabulary);
    return read_kinds(vocabulary, gguf, error) && read_texts(vocabulary, spellings, error) &&
           index_texts(vocabulary, error) && read_merges(vocabulary, gguf, error) && index_markers(vocabulary, error);
}

void wn_vocabulary_free(wn_vocabulary *vocabulary) {
    free(vocabulary->bytes);
    free(vocabulary->starts);
    free(vocabulary->kinds);
    free(vocabulary->by_text.slots);
    free(vocabulary->by_pair.slots);
    free(vocabulary->pair_filter);
    free(vocabulary->merges);
    free(vocabulary->markers);
}
