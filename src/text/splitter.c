#include "text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"

/* Unicode's White_Space, which the models' patterns mean by \s. PCRE2's \s also takes U+180E. */
#define SPACE "\\t-\\r\\x{85}\\p{Z}"
#define SPACES "[" SPACE "]+(?![^" SPACE "])|[" SPACE "]+"
#define LINES_OR_SPACES "[" SPACE "]*[\\r\\n]+|" SPACES

#define GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^" SPACE "\\p{L}\\p{N}]+|" SPACES

/* GPT-4's pattern, which others vary in what a word is made of and in how many digits go together. */
#define GPT4(letters, digits)                                                                         \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[" letters "]+|" digits "| ?[^" SPACE letters \
    "\\p{N}]+[\\r\\n]*|" LINES_OR_SPACES

/* DeepSeek's cuts out digits, then Chinese and Japanese, and only then words. */
#define HAN_AND_KANA "[\\x{4e00}-\\x{9fa5}\\x{3040}-\\x{30ff}]+"
#define DEEPSEEK_WORDS                                                        \
    "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| " \
    "?[\\p{P}\\p{S}]+[\\r\\n]*|" LINES_OR_SPACES

static const wn_split_rules known_rules[] = {
    {"qwen35", {GPT4("\\p{L}\\p{M}", "\\p{N}")}, .nfc = true},
    {"qwen2", {GPT4("\\p{L}", "\\p{N}")}, .nfc = true},
    {"joyai-llm", {"\\p{N}{1,3}", HAN_AND_KANA, DEEPSEEK_WORDS}, .nfc = false},
    {"deepseek-v3", {"\\p{N}{1,3}", HAN_AND_KANA, DEEPSEEK_WORDS}, .nfc = false},
    {"llama-bpe", {GPT4("\\p{L}", "\\p{N}{1,3}")}, .whole_pieces = true, .start_token = true},
    {"smollm", {"\\p{N}", GPT2}, .nfc = false},
    {"gpt-2", {GPT2}, .nfc = false},
    {"default", {GPT2}, .nfc = false},
};

struct wn_splitter {
    const wn_split_rules *rules;
    pcre2_code *codes[WN_MAX_SPLITS];
    int count;
    bool jit; /* a system may forbid executable memory; then PCRE2 interprets */
    pcre2_match_context *limits;
};

static bool fail_pcre2(winnow_error *error, int code) {
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(code, reason, sizeof reason);
    return WN_FAIL(error, WINNOW_ERROR_UNSUPPORTED, "the pre-tokenizer failed: %s", (const char *)reason);
}

static const wn_split_rules *find_rules(const char *name, winnow_error *error) {
    for (size_t i = 0; i < WN_COUNT(known_rules); i++)
        if (strcmp(known_rules[i].name, name) == 0) return &known_rules[i];
    wn_string names = {0};
    for (size_t i = 0; i < WN_COUNT(known_rules); i++)
        wn_string_printf(&names, "%s%s", i ? ", " : "", known_rules[i].name);
    wn_error_set(error, WINNOW_ERROR_UNSUPPORTED, "the pre-tokenizer '%.64s' is not supported (only %s)", name,
                 wn_string_text(&names));
    wn_string_free(&names);
    return NULL;
}

static bool compile(wn_splitter *splitter, winnow_error *error) {
    splitter->limits = pcre2_match_context_create(NULL);
    if (!splitter->limits) return fail_pcre2(error, PCRE2_ERROR_NOMEMORY);
    pcre2_set_match_limit(splitter->limits, UINT32_MAX); /* a run of spaces takes a step each, however long */
    splitter->jit = true;
    for (; splitter->count < WN_MAX_SPLITS && splitter->rules->patterns[splitter->count]; splitter->count++) {
        int code;
        PCRE2_SIZE offset;
        pcre2_code *compiled = pcre2_compile((PCRE2_SPTR)splitter->rules->patterns[splitter->count],
                                             PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_UCP, &code, &offset, NULL);
        if (!compiled) return fail_pcre2(error, code);
        splitter->codes[splitter->count] = compiled;
        if (pcre2_jit_compile(compiled, PCRE2_JIT_COMPLETE) != 0) splitter->jit = false;
    }
    return true;
}

wn_splitter *wn_splitter_new(const char *name, winnow_error *error) {
    const wn_split_rules *rules = find_rules(name, error);
    wn_splitter *splitter = rules ? wn_calloc(1, sizeof *splitter, error) : NULL;
    if (!splitter) return NULL;
    splitter->rules = rules;
    if (compile(splitter, error)) return splitter;
    wn_splitter_free(splitter);
    return NULL;
}

void wn_splitter_free(wn_splitter *splitter) {
    if (!splitter) return;
    for (int i = 0; i < splitter->count; i++) pcre2_code_free(splitter->codes[i]);
    pcre2_match_context_free(splitter->limits);
    free(splitter);
}

const wn_split_rules *wn_splitter_rules(const wn_splitter *splitter) {
    return splitter->rules;
}

typedef struct splitting {
    const wn_splitter *splitter;
    pcre2_match_data *match;
    const PCRE2_SIZE *bounds; /* of the last match */
    wn_piece_fn *take;
    void *context;
    winnow_error *error;
} splitting;

/* NOLINTNEXTLINE(misc-no-recursion): one level a pattern */
static bool split(const splitting *job, int level, const char *text, size_t length) {
    const wn_splitter *splitter = job->splitter;
    if (!length) return true;
    if (level == splitter->count) return job->take(job->context, text, length);
    for (size_t at = 0; at < length;) {
        int found = (splitter->jit ? pcre2_jit_match : pcre2_match)(
            splitter->codes[level], (PCRE2_SPTR)text, length, at, PCRE2_NO_UTF_CHECK, job->match, splitter->limits);
        if (found == PCRE2_ERROR_NOMATCH) return split(job, level + 1, text + at, length - at);
        if (found < 0) return fail_pcre2(job->error, found);
        size_t start = job->bounds[0], end = job->bounds[1];
        if (!split(job, level + 1, text + at, start - at) || !split(job, level + 1, text + start, end - start))
            return false;
        at = end;
    }
    return true;
}

bool wn_splitter_run(const wn_splitter *splitter, const char *text, size_t length, wn_piece_fn *take, void *context,
                     winnow_error *error) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    if (!match) return fail_pcre2(error, PCRE2_ERROR_NOMEMORY);
    bool ok =
        split(&(splitting){splitter, match, pcre2_get_ovector_pointer(match), take, context, error}, 0, text, length);
    pcre2_match_data_free(match);
    return ok;
}
