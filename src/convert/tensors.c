#include "convert/tensors.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "convert/rules.h"

enum { MAX_HASH_ITEMS = 1024 };

typedef struct planner {
    wn_checkpoint *checkpoint;
    const wn_config *config;
    wn_type type;
    wn_gguf *gguf;
    wn_recipe *recipe; /* the one being made, with room for a piece a stored tensor */
    wn_unfit_tensor *unfit;
    char stored_prefix[64], gguf_prefix[32]; /* of the current layer */
    winnow_error *error;
} planner;

/* The contiguous axis last, as stored tensors have it. */
typedef struct extent {
    int64_t stack, rows, columns;
} extent;

typedef struct name_text {
    char text[WN_STORED_MAX_NAME + 1];
} name_text;

WN_PRINTF(1, 2) static name_text name_of(const char *format, ...) {
    name_text name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return name;
}

/* ---- Stored tensors ---- */

static wn_stored *find(const planner *plan, const char *name) {
    return wn_checkpoint_find(plan->checkpoint, name_of("%s%s", plan->stored_prefix, name).text);
}

/* Axes of length 1 are left out, which is how shapes are compared too: a convolution is stored as [C, 1, K]. */
static name_text shape_text(const int64_t *shape, int axes) {
    name_text text = {""};
    for (int i = 0; i < axes; i++) {
        if (shape[i] != 1) text = name_of("%s%s%" PRId64, text.text, *text.text ? ", " : "", shape[i]);
    }
    return name_of("[%s]", *text.text ? text.text : "1");
}

static const wn_stored *take(const planner *plan, const char *name, extent wanted) {
    wn_stored *stored = find(plan, name);
    if (!stored) {
        wn_error_set(plan->error, WINNOW_ERROR_FORMAT, "%s: tensor %s%s is missing", plan->checkpoint->folder,
                     plan->stored_prefix, name);
        return NULL;
    }
    name_text has = shape_text(stored->shape, stored->axes);
    name_text needs = shape_text((const int64_t[]){wanted.stack, wanted.rows, wanted.columns}, 3);
    if (strcmp(has.text, needs.text) != 0) {
        wn_error_set(plan->error, WINNOW_ERROR_FORMAT, "%s: tensor %s has the shape %s, but config.json implies %s",
                     stored->file, stored->name, has.text, needs.text);
        return NULL;
    }
    stored->used = true;
    return stored;
}

static bool add_piece(planner *plan, const char *name, extent wanted, int64_t first_row) {
    const wn_stored *stored = take(plan, name, wanted);
    if (!stored) return false;
    wn_type type;
    if (!wn_type_parse(stored->dtype, &type) || (type != WN_F32 && type != WN_F16 && type != WN_BF16))
        return WN_FAIL(plan->error, WINNOW_ERROR_UNSUPPORTED,
                       "%s: tensor %s is %s; convert an unquantized checkpoint, in BF16, F16 or F32", stored->file,
                       stored->name, stored->dtype);
    plan->recipe->pieces[plan->recipe->piece_count++] = (wn_piece){stored, type, (size_t)first_row};
    return true;
}

/* ---- GGUF tensors ---- */

static void begin_tensor(planner *plan) {
    *plan->recipe = (wn_recipe){.period = 1, .keep = 1, .unfit = plan->unfit};
}

static wn_type choose_type(wn_type asked, unsigned flags, int64_t columns) {
    if (flags & WN_RULE_F32) return WN_F32;
    int block = wn_type_describe(asked)->block_values;
    if (columns % block) return WN_F16;
    return block > 1 && flags & WN_RULE_8_BITS ? WN_Q8_0 : asked;
}

static void end_tensor(planner *plan, const char *name, extent size, unsigned flags) {
    wn_gguf_add_tensor(plan->gguf, name, choose_type(plan->type, flags, size.columns),
                       (const int64_t[4]){size.columns, size.rows, size.stack, 1}, wn_recipe_rows, plan->recipe,
                       sizeof(wn_recipe) + plan->recipe->piece_count * sizeof(wn_piece));
}

/* The value heads end an axis of this kind, after any query and key heads. */
static wn_transposition tile_value_heads(const int64_t *dim, wn_dim axis) {
    int64_t unit = axis == WN_DIM_DELTA_HEADS ? 1 : dim[WN_DIM_DELTA_HEAD];
    int64_t heads = dim[WN_DIM_DELTA_HEADS], key_heads = dim[WN_DIM_DELTA_KEY_HEADS];
    return (wn_transposition){(size_t)(dim[axis] - heads * unit), (size_t)unit, (size_t)key_heads,
                              (size_t)(heads / key_heads)};
}

static void set_changes(wn_recipe *recipe, const wn_rule *rule, const int64_t *dim) {
    if (rule->flags & WN_RULE_PLUS_ONE) recipe->change = WN_PLUS_ONE;
    if (rule->flags & WN_RULE_MINUS_EXP) recipe->change = WN_MINUS_EXP;
    if (rule->flags & WN_RULE_TILE_ROWS) recipe->rows = tile_value_heads(dim, rule->rows);
    if (rule->flags & WN_RULE_TILE_COLUMNS) recipe->columns = tile_value_heads(dim, rule->columns);
    if (rule->flags & WN_RULE_PAIR_ROWS) recipe->rows = (wn_transposition){0, 1, 2, (size_t)dim[WN_DIM_HEAD] / 2};
}

static bool add_one_piece(planner *plan, const wn_rule *rule, extent size) {
    if (rule->flags & (WN_RULE_FIRST_PART | WN_RULE_SECOND_PART)) {
        int64_t others = plan->config->dim[rule->other_rows];
        plan->recipe->keep = (size_t)size.rows;
        plan->recipe->skip = rule->flags & WN_RULE_SECOND_PART ? (size_t)others : 0;
        size.rows += others;
        plan->recipe->period = (size_t)size.rows;
    }
    return add_piece(plan, rule->stored, size, 0);
}

static name_text expert_name(const wn_rule *rule, int64_t expert) {
    return name_of("mlp.experts.%" PRId64 ".%s.weight", expert, rule->of_expert);
}

static bool add_separate_experts(planner *plan, const wn_rule *rule, extent size) {
    for (int64_t i = 0; i < size.stack; i++) {
        if (!add_piece(plan, expert_name(rule, i).text, (extent){1, size.rows, size.columns}, i * size.rows))
            return false;
    }
    return true;
}

static bool apply_rule(planner *plan, const wn_rule *rule) {
    const int64_t *dim = plan->config->dim;
    extent size = {rule->of_expert ? dim[WN_DIM_EXPERTS] : 1, dim[rule->rows], dim[rule->columns]};
    begin_tensor(plan);
    bool separate = rule->of_expert && find(plan, expert_name(rule, 0).text);
    if (!(separate ? add_separate_experts(plan, rule, size) : add_one_piece(plan, rule, size))) return false;
    set_changes(plan->recipe, rule, dim);
    end_tensor(plan, name_of("%s%s", plan->gguf_prefix, rule->gguf).text, size, rule->flags);
    return true;
}

/* ---- The parts of a model ---- */

static bool belongs(const wn_config *config, wn_place place, int64_t layer) {
    if (layer < 0) return place == WN_IN_MODEL;
    if (place == WN_IN_NGRAM_LAYER) return layer == config->ngram_layer;
    return place == WN_IN_EVERY_LAYER || place == (config->recurrent[layer] ? WN_IN_DELTA_NET : WN_IN_ATTENTION);
}

/* Layer -1 is the model's own level. */
static void enter(planner *plan, const char *root, int64_t layer) {
    bool top = layer < 0;
    snprintf(plan->stored_prefix, sizeof plan->stored_prefix, top ? "%s" : "%slayers.%d.", root, (int)layer);
    snprintf(plan->gguf_prefix, sizeof plan->gguf_prefix, top ? "%s" : "%s%d.", top ? "" : "blk.", (int)layer);
}

static bool add_layer(planner *plan, const char *root, int64_t layer) {
    enter(plan, root, layer);
    for (const wn_rule_group *group = wn_rule_groups; group->rules; group++) {
        if (!(plan->config->features & group->feature) || !belongs(plan->config, group->place, layer)) continue;
        for (const wn_rule *rule = group->rules; rule->gguf; rule++) {
            if (!apply_rule(plan, rule)) return false;
        }
    }
    return true;
}

/* A tied head is left out, unless the checkpoint has one that differs from the embedding: transformers uses that. */
static bool add_head(planner *plan, const wn_stored *embedding) {
    static const wn_rule rule = {"output.weight", "lm_head.weight", WN_DIM_WIDTH, WN_DIM_VOCABULARY,
                                 WN_RULE_8_BITS,  WN_DIM_ONE,       NULL};
    enter(plan, "", -1);
    wn_stored *head = find(plan, rule.stored);
    if (head) head->used = true;
    bool same = !head || (head->bytes == embedding->bytes && memcmp(head->data, embedding->data, head->bytes) == 0);
    return (plan->config->tied && same) || apply_rule(plan, &rule);
}

static bool add_hash_array(planner *plan, const char *name, const char *key, int64_t count, uint64_t *items) {
    const wn_stored *stored = take(plan, name_of("ple.ple_embedding.%s", name).text, (extent){1, 1, count});
    if (!stored) return false;
    if (strcmp(stored->dtype, "I64") != 0 || count > MAX_HASH_ITEMS)
        return WN_FAIL(plan->error, WINNOW_ERROR_FORMAT,
                       "%s: tensor %s must be at most %d values of I64, not %" PRId64 " of %s", stored->file,
                       stored->name, MAX_HASH_ITEMS, count, stored->dtype);
    memcpy(items, stored->data, stored->bytes);
    wn_gguf_set_array(plan->gguf, name_of("%s.ple.%s", plan->config->architecture, key).text, WN_VALUE_U64, items,
                      (size_t)count);
    return true;
}

static bool add_hash(planner *plan, uint64_t rows) {
    const int64_t *dim = plan->config->dim, heads = dim[WN_DIM_NGRAM_HEADS];
    uint64_t multipliers[MAX_HASH_ITEMS], offsets[MAX_HASH_ITEMS], sizes[MAX_HASH_ITEMS];
    if (!add_hash_array(plan, "layer_multipliers", "layer_multipliers", dim[WN_DIM_NGRAM], multipliers) ||
        !add_hash_array(plan, "ngram_heads_offsets", "head_offsets", heads, offsets) ||
        !add_hash_array(plan, "ngram_heads_vocab_sizes", "head_vocab_sizes", heads, sizes))
        return false;
    for (int i = 0; i < heads; i++) {
        if (sizes[i] == 0 || sizes[i] > rows || offsets[i] > rows - sizes[i])
            return WN_FAIL(plan->error, WINNOW_ERROR_FORMAT,
                           "%s: n-gram head %d needs %" PRIu64 " rows from row %" PRIu64 ", but the table has %" PRIu64
                           "; is one of its shards missing?",
                           plan->checkpoint->folder, i, sizes[i], offsets[i], rows);
    }
    return true;
}

/* The table is stored whole, or in shards of any number of rows, numbered from 0. */
static bool add_ngram_table(planner *plan, const char *root) {
    const char *table = "ple.ple_embedding.ngram_embedding";
    enter(plan, root, plan->config->ngram_layer);
    bool whole = find(plan, name_of("%s.weight", table).text);
    extent size = {1, 0, plan->config->dim[WN_DIM_NGRAM_ROW]};
    begin_tensor(plan);
    for (int i = 0; i == 0 || !whole; i++) {
        name_text name = whole ? name_of("%s.weight", table) : name_of("%s.shard_%d.weight", table, i);
        const wn_stored *shard = find(plan, name.text);
        if (!shard && i > 0) break;
        int64_t rows = shard ? shard->shape[0] : 0;
        if (!add_piece(plan, name.text, (extent){1, rows, size.columns}, size.rows)) return false;
        size.rows += rows;
    }
    end_tensor(plan, "per_layer_token_embd.weight", size, 0);
    return add_hash(plan, (uint64_t)size.rows);
}

/* A tensor that no rule takes would be a part of the model that we silently left out. */
static bool check_all_used(const planner *plan) {
    const wn_stored_list *list = &plan->checkpoint->tensors;
    for (size_t i = 0; i < list->count; i++) {
        const char *name = list->items[i].name;
        if (list->items[i].used || wn_starts_with(name, "model.visual.") || wn_starts_with(name, "visual.") ||
            wn_starts_with(name, "mtp.") || wn_ends_with(name, ".rotary_emb.inv_freq"))
            continue;
        return WN_FAIL(plan->error, WINNOW_ERROR_UNSUPPORTED,
                       "%s: tensor %s has no place in the %s model that config.json describes", list->items[i].file,
                       name, plan->config->architecture);
    }
    return true;
}

static bool add_model(planner *plan) {
    const wn_config *config = plan->config;
    const char *root = find(plan, "model.language_model.embed_tokens.weight") ? "model.language_model." : "model.";
    if (!add_layer(plan, root, -1) || !add_head(plan, find(plan, "embed_tokens.weight"))) return false;
    for (int64_t layer = 0; layer < config->dim[WN_DIM_LAYERS]; layer++) {
        if (!add_layer(plan, root, layer)) return false;
    }
    return (config->ngram_layer < 0 || add_ngram_table(plan, root)) && check_all_used(plan);
}

bool wn_convert_tensors(wn_checkpoint *checkpoint, const wn_config *config, wn_type type, wn_unfit_tensor *unfit,
                        wn_gguf *gguf, winnow_error *error) {
    planner plan = {
        .checkpoint = checkpoint, .config = config, .type = type, .gguf = gguf, .unfit = unfit, .error = error};
    plan.recipe = wn_calloc(1, sizeof(wn_recipe) + checkpoint->tensors.count * sizeof(wn_piece), error);
    bool ok = plan.recipe && add_model(&plan);
    free(plan.recipe);
    return ok;
}
