#include "convert/vocabulary.h"

#include <stdlib.h>
#include <string.h>

enum { TOKEN_NORMAL = 1, TOKEN_CONTROL = 3, TOKEN_USER_DEFINED = 4, TOKEN_UNUSED = 5 };

typedef struct vocabulary {
    size_t size;
    wn_text *tokens;
    int32_t *types;
    char (*fillers)[16]; /* the names of ids that the tokenizer does not use */
} vocabulary;

/* ---- The pre-tokenizer: GGUF keeps only its name, so all that the name stands for must match ---- */

#define SPLIT(letter, letters, digits)                                                                      \
    "Split((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?" letter "+|\\p{N}" digits "| ?[^\\s" letters \
    "\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+)"

static const struct {
    const char *name, *steps;
} pre_tokenizers[] = {
    {"qwen35", " NFC " SPLIT("[\\p{L}\\p{M}]", "\\p{L}\\p{M}", "") " ByteLevel"},
    {"qwen2", " NFC " SPLIT("\\p{L}", "\\p{L}", "") " ByteLevel"},
    {"llama-bpe", " " SPLIT("\\p{L}", "\\p{L}", "{1,3}") " ByteLevel ignore_merges"},
    {"smollm", " Digits individual_digits ByteLevel use_regex"},
    {"gpt-2", " ByteLevel use_regex"},
};

static void describe_option(json_object *step, const char *option, wn_string *steps) {
    if (wn_json_true(step, option)) wn_string_printf(steps, " %s", option);
}

static void describe_step(json_object *step, wn_string *steps) {
    const char *type = wn_json_string(step, "type"), *regex = wn_json_string(wn_json_get(step, "pattern"), "Regex");
    wn_string_printf(steps, " %s", type ? type : "?");
    if (regex && wn_json_is(step, "behavior", "Isolated")) wn_string_printf(steps, "(%s)", regex);
    describe_option(step, "invert", steps);
    describe_option(step, "individual_digits", steps);
    describe_option(step, "add_prefix_space", steps);
    if (wn_json_is(step, "type", "ByteLevel") && (!wn_json_get(step, "use_regex") || wn_json_true(step, "use_regex")))
        wn_string_add(steps, " use_regex");
}

/* A stage of the tokenizer is absent, one step, or a sequence of steps under the key `list`. */
static json_object *step_at(json_object *stage, const char *list, size_t index) {
    if (wn_json_is(stage, "type", "Sequence")) return wn_json_at(wn_json_get(stage, list), index);
    return index == 0 ? stage : NULL;
}

static void describe_stage(json_object *stage, const char *list, wn_string *steps) {
    for (size_t i = 0; step_at(stage, list, i); i++) describe_step(step_at(stage, list, i), steps);
}

static bool add_pre_tokenizer(json_object *tokenizer, wn_gguf *gguf, winnow_error *error) {
    json_object *model = wn_json_get(tokenizer, "model");
    if (!wn_json_get(model, "merges") || wn_json_true(model, "byte_fallback"))
        return WN_FAIL(error, WINNOW_ERROR_UNSUPPORTED, "is not byte-level BPE, the only kind that is supported");
    wn_string steps = {0};
    describe_stage(wn_json_get(tokenizer, "normalizer"), "normalizers", &steps);
    describe_stage(wn_json_get(tokenizer, "pre_tokenizer"), "pretokenizers", &steps);
    describe_option(model, "ignore_merges", &steps);
    const char *name = NULL;
    for (size_t i = 0; i < WN_COUNT(pre_tokenizers); i++) {
        if (strcmp(wn_string_text(&steps), pre_tokenizers[i].steps) == 0) name = pre_tokenizers[i].name;
    }
    if (name) {
        wn_gguf_set_string(gguf, "tokenizer.ggml.model", "gpt2");
        wn_gguf_set_string(gguf, "tokenizer.ggml.pre", name);
    } else {
        wn_error_set(error, WINNOW_ERROR_UNSUPPORTED,
                     "its pre-tokenizer is none of qwen35, qwen2, llama-bpe, smollm and gpt-2:%.500s",
                     steps.length ? steps.data : " it has none");
    }
    wn_string_free(&steps);
    return name != NULL;
}

/* ---- Tokens and merges ---- */

static bool place_token(vocabulary *words, const char *text, json_object *id, int32_t type, winnow_error *error) {
    int64_t index;
    if (!text || !*text) return WN_FAIL(error, WINNOW_ERROR_FORMAT, "token %.40s has no text", wn_json_show(id));
    if (!wn_json_int(id, 0, (int64_t)words->size - 1, &index))
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, "token %.80s has the id %.40s, but the model has %zu tokens", text,
                       wn_json_show(id), words->size);
    if (words->tokens[index].data && strcmp(words->tokens[index].data, text) != 0)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, "tokens %.80s and %.80s share the id %d", words->tokens[index].data,
                       text, (int)index);
    words->tokens[index] = (wn_text){text, strlen(text)};
    words->types[index] = type;
    return true;
}

static bool place_ordinary_tokens(vocabulary *words, json_object *ids, winnow_error *error) {
    if (!json_object_is_type(ids, json_type_object)) return WN_FAIL(error, WINNOW_ERROR_FORMAT, "has no model.vocab");
    json_object_iter entry;
    json_object_object_foreachC(ids, entry) {
        if (!place_token(words, entry.key, entry.val, TOKEN_NORMAL, error)) return false;
    }
    return true;
}

/* Published GGUF files count every <|name|> as a control token, marked special or not. */
static int32_t added_type(json_object *token, const char *text) {
    bool control = wn_json_true(token, "special") || (text && wn_starts_with(text, "<|") && wn_ends_with(text, "|>"));
    return control ? TOKEN_CONTROL : TOKEN_USER_DEFINED;
}

static bool place_added_tokens(vocabulary *words, json_object *added, winnow_error *error) {
    for (size_t i = 0; i < wn_json_length(added); i++) {
        json_object *token = wn_json_at(added, i);
        const char *text = wn_json_string(token, "content");
        if (!place_token(words, text, wn_json_get(token, "id"), added_type(token, text), error)) return false;
    }
    return true;
}

/* An id that tokenizer.json leaves free may be listed in tokenizer_config.json, whose tokens transformers adds too. */
static void fill_free_ids(vocabulary *words, json_object *listed) {
    for (size_t id = 0; id < words->size; id++) {
        if (words->tokens[id].data) continue;
        char key[16];
        snprintf(key, sizeof key, "%u", (unsigned)id);
        snprintf(words->fillers[id], sizeof words->fillers[id], "[PAD%u]", (unsigned)id);
        json_object *token = wn_json_get(listed, key);
        const char *text = wn_json_string(token, "content");
        bool unused = !text || !*text;
        if (unused) text = words->fillers[id];
        words->tokens[id] = (wn_text){text, strlen(text)};
        words->types[id] = unused ? TOKEN_UNUSED : added_type(token, text);
    }
}

/* A merge is "left right", or since version 0.20 of the tokenizers package ["left", "right"]. */
static bool append_merge(json_object *merge, wn_string *joined, size_t *length, winnow_error *error) {
    const char *left = wn_json_text(wn_json_at(merge, 0)), *right = wn_json_text(wn_json_at(merge, 1));
    size_t start = joined->length;
    if (left && right && wn_json_length(merge) == 2)
        wn_string_printf(joined, "%s %s", left, right);
    else
        wn_string_add(joined, wn_json_text(merge) ? wn_json_text(merge) : "");
    if (!wn_string_check(joined, error)) return false;
    *length = joined->length - start;
    const char *space = strchr(joined->data + start, ' ');
    return (space && !strchr(space + 1, ' ')) ||
           WN_FAIL(error, WINNOW_ERROR_FORMAT, "the merge %.200s is not a pair of tokens", wn_json_show(merge));
}

static bool add_merges(json_object *list, wn_gguf *gguf, winnow_error *error) {
    size_t count = wn_json_length(list);
    wn_text *merges = wn_calloc(count, sizeof *merges, error);
    wn_string joined = {0};
    bool ok = merges != NULL;
    for (size_t i = 0; ok && i < count; i++) ok = append_merge(wn_json_at(list, i), &joined, &merges[i].length, error);
    for (size_t i = 0, start = 0; ok && i < count; start += merges[i++].length) merges[i].data = joined.data + start;
    if (ok) wn_gguf_set_array(gguf, "tokenizer.ggml.merges", WN_VALUE_STRING, merges, count);
    wn_string_free(&joined);
    free(merges);
    return ok;
}

/* ---- Special ids, each -1 where there is none ---- */

static int64_t find_token(const vocabulary *words, const char *text) {
    for (size_t id = 0; text && id < words->size; id++) {
        if (strcmp(words->tokens[id].data, text) == 0) return (int64_t)id;
    }
    return -1;
}

/* The first id other than `except` in a number or a list. */
static int64_t first_id(const vocabulary *words, json_object *ids, int64_t except) {
    for (size_t i = 0; i < WN_MAX(wn_json_length(ids), 1); i++) {
        int64_t id;
        json_object *item = wn_json_length(ids) ? wn_json_at(ids, i) : ids;
        if (wn_json_int(item, 0, (int64_t)words->size - 1, &id) && id != except) return id;
    }
    return -1;
}

/* The tokenizer's word counts first: a chat model's config.json often keeps its base model's end token. */
static int64_t special_id(const vocabulary *words, const wn_checkpoint *checkpoint, const wn_config *config,
                          const char *text_key, const char *id_key) {
    json_object *token = wn_json_get(checkpoint->tokenizer_config, text_key);
    int64_t id = find_token(words, wn_json_text(token) ? wn_json_text(token) : wn_json_string(token, "content"));
    if (id < 0) id = first_id(words, wn_json_get(checkpoint->generation_config, id_key), -1);
    return id < 0 ? first_id(words, wn_json_get(config->text, id_key), -1) : id;
}

/* The token that the post-processor puts before a text. */
static int64_t leading_id(const vocabulary *words, json_object *stage) {
    for (size_t i = 0; step_at(stage, "processors", i); i++) {
        json_object *first = wn_json_at(wn_json_get(step_at(stage, "processors", i), "single"), 0);
        const char *text = wn_json_string(wn_json_get(first, "SpecialToken"), "id");
        if (text) return find_token(words, text);
    }
    return -1;
}

static void set_id(wn_gguf *gguf, const char *key, int64_t id) {
    if (id >= 0) wn_gguf_set_u32(gguf, key, (uint32_t)id);
}

static void add_special_ids(const vocabulary *words, const wn_checkpoint *checkpoint, const wn_config *config,
                            wn_gguf *gguf) {
    int64_t leading = leading_id(words, wn_json_get(checkpoint->tokenizer, "post_processor"));
    int64_t eos = special_id(words, checkpoint, config, "eos_token", "eos_token_id");
    set_id(gguf, "tokenizer.ggml.bos_token_id",
           leading >= 0 ? leading : special_id(words, checkpoint, config, "bos_token", "bos_token_id"));
    set_id(gguf, "tokenizer.ggml.eos_token_id", eos);
    set_id(gguf, "tokenizer.ggml.eot_token_id",
           first_id(words, wn_json_get(checkpoint->generation_config, "eos_token_id"), eos));
    set_id(gguf, "tokenizer.ggml.padding_token_id", special_id(words, checkpoint, config, "pad_token", "pad_token_id"));
    wn_gguf_set_bool(gguf, "tokenizer.ggml.add_bos_token", leading >= 0);
}

/* Its own file, or in tokenizer_config.json a string or a list of named templates. */
static void add_chat_template(const wn_checkpoint *checkpoint, wn_gguf *gguf) {
    json_object *configured = wn_json_get(checkpoint->tokenizer_config, "chat_template");
    const char *text = checkpoint->chat_template.length ? checkpoint->chat_template.data : wn_json_text(configured);
    for (size_t i = 0; !text && i < wn_json_length(configured); i++) {
        if (wn_json_is(wn_json_at(configured, i), "name", "default"))
            text = wn_json_string(wn_json_at(configured, i), "template");
    }
    if (text) wn_gguf_set_string(gguf, "tokenizer.chat_template", text);
}

static bool add_all(vocabulary *words, const wn_checkpoint *checkpoint, const wn_config *config, wn_gguf *gguf,
                    winnow_error *error) {
    json_object *tokenizer = checkpoint->tokenizer, *model = wn_json_get(tokenizer, "model");
    if (!add_pre_tokenizer(tokenizer, gguf, error) ||
        !place_ordinary_tokens(words, wn_json_get(model, "vocab"), error) ||
        !place_added_tokens(words, wn_json_get(tokenizer, "added_tokens"), error) ||
        !add_merges(wn_json_get(model, "merges"), gguf, error))
        return WN_FAIL_IN(error, "%s/tokenizer.json", checkpoint->folder);
    fill_free_ids(words, wn_json_get(checkpoint->tokenizer_config, "added_tokens_decoder"));
    wn_gguf_set_array(gguf, "tokenizer.ggml.tokens", WN_VALUE_STRING, words->tokens, words->size);
    wn_gguf_set_array(gguf, "tokenizer.ggml.token_type", WN_VALUE_I32, words->types, words->size);
    add_special_ids(words, checkpoint, config, gguf);
    add_chat_template(checkpoint, gguf);
    return true;
}

bool wn_convert_vocabulary(const wn_checkpoint *checkpoint, const wn_config *config, wn_gguf *gguf,
                           winnow_error *error) {
    vocabulary words = {.size = (size_t)config->dim[WN_DIM_VOCABULARY]};
    words.tokens = wn_calloc(words.size, sizeof *words.tokens, error);
    words.types = wn_calloc(words.size, sizeof *words.types, error);
    words.fillers = wn_calloc(words.size, sizeof *words.fillers, error);
    bool ok = words.tokens && words.types && words.fillers && add_all(&words, checkpoint, config, gguf, error);
    free(words.tokens);
    free(words.types);
    free(words.fillers);
    return ok;
}
