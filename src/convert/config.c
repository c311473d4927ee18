#include "convert/config.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

typedef struct family {
    const char *model_type, *architecture;
    unsigned features;
    double rotary_share; /* transformers' default partial_rotary_factor */
} family;

static const family families[] = {
    {"llama", "llama", WN_HAS_LLAMA | WN_HAS_DENSE, 1},
    {"qwen3_5", "qwen35", WN_HAS_HYBRID | WN_HAS_QWEN35 | WN_HAS_DENSE, 0.25},
    {"qwen3_5_moe", "qwen35moe", WN_HAS_HYBRID | WN_HAS_QWEN35 | WN_HAS_EXPERTS, 0.25},
    {"qwen4_exp", "qwen4exp", WN_HAS_HYBRID | WN_HAS_QWEN4 | WN_HAS_EXPERTS, 1},
};

/* Each size's name in config.json and in GGUF; either may be absent. */
static const struct {
    wn_dim dim;
    wn_feature feature;
    const char *json, *gguf;
    int usual; /* transformers' default, where all families share one */
} sizes[] = {
    {WN_DIM_LAYERS, WN_HAS_TRUNK, "num_hidden_layers", "block_count", 0},
    {WN_DIM_CONTEXT, WN_HAS_TRUNK, "max_position_embeddings", "context_length", 0},
    {WN_DIM_VOCABULARY, WN_HAS_TRUNK, "vocab_size", "vocab_size", 0},
    {WN_DIM_WIDTH, WN_HAS_TRUNK, "hidden_size", "embedding_length", 0},
    {WN_DIM_HEADS, WN_HAS_TRUNK, "num_attention_heads", "attention.head_count", 0},
    {WN_DIM_KV_HEADS, WN_HAS_TRUNK, "num_key_value_heads", "attention.head_count_kv", 0},
    {WN_DIM_HEAD, WN_HAS_TRUNK, "head_dim", "attention.key_length", 0},
    {WN_DIM_HEAD, WN_HAS_TRUNK, NULL, "attention.value_length", 0},
    {WN_DIM_ROTARY, WN_HAS_TRUNK, NULL, "rope.dimension_count", 0},
    {WN_DIM_FFN, WN_HAS_DENSE, "intermediate_size", "feed_forward_length", 0},
    {WN_DIM_EXPERTS, WN_HAS_EXPERTS, "num_experts", "expert_count", 0},
    {WN_DIM_CHOSEN, WN_HAS_EXPERTS, "num_experts_per_tok", "expert_used_count", 0},
    {WN_DIM_EXPERT_FFN, WN_HAS_EXPERTS, "moe_intermediate_size", "expert_feed_forward_length", 512},
    {WN_DIM_SHARED_FFN, WN_HAS_EXPERTS, "shared_expert_intermediate_size", "expert_shared_feed_forward_length", 512},
    {WN_DIM_DELTA_CONV, WN_HAS_HYBRID, "linear_conv_kernel_dim", "ssm.conv_kernel", 4},
    {WN_DIM_DELTA_KEY_HEADS, WN_HAS_HYBRID, "linear_num_key_heads", "ssm.group_count", 16},
    {WN_DIM_DELTA_HEADS, WN_HAS_HYBRID, "linear_num_value_heads", "ssm.time_step_rank", 32},
    {WN_DIM_DELTA_KEY_HEAD, WN_HAS_HYBRID, "linear_key_head_dim", "ssm.state_size", 128},
    {WN_DIM_DELTA_HEAD, WN_HAS_HYBRID, "linear_value_head_dim", NULL, 128},
    {WN_DIM_DELTA_VALUES, WN_HAS_HYBRID, NULL, "ssm.inner_size", 0},
    {WN_DIM_STREAMS, WN_HAS_QWEN4, "hc_count", "hyper_connection.count", 4},
    {WN_DIM_LOW_RANK, WN_HAS_QWEN4, "hc_lowrank", "hyper_connection.low_rank", 320},
    {WN_DIM_INDEX_HEADS, WN_HAS_QWEN4, "indexer_n_heads", "attention.indexer.head_count", 0},
    {WN_DIM_INDEX_HEAD, WN_HAS_QWEN4, "indexer_head_dim", "attention.indexer.key_length", 0},
    {WN_DIM_INDEX_BUDGET, WN_HAS_QWEN4, "indexer_budget", "attention.indexer.top_k", 0},
    {WN_DIM_INDEX_BLOCK, WN_HAS_QWEN4, "indexer_compress_ratio", NULL, 0},
    {WN_DIM_NGRAM, WN_HAS_QWEN4, "ngram_size", "ple.ngram_size", 3},
    {WN_DIM_HEADS_PER_NGRAM, WN_HAS_QWEN4, "heads_per_ngram", "ple.heads_per_ngram", 8},
    {WN_DIM_NGRAM_WIDTH, WN_HAS_QWEN4, "ple_embed_dim", NULL, 0},
    {WN_DIM_NGRAM_CONV, WN_HAS_QWEN4, "ple_conv_kernel_size", "ple.conv_kernel", 4},
    {WN_DIM_NGRAM_ROW, WN_HAS_QWEN4, NULL, "embedding_length_per_layer_input", 0},
};

/* Choices that GGUF has no key for, so that any other value would give a file that runs and is wrong. */
static const struct {
    wn_feature feature;
    const char *key, *wanted, *usual; /* as JSON */
} fixed_choices[] = {
    {WN_HAS_TRUNK, "hidden_act", "\"silu\"", "\"silu\""}, {WN_HAS_TRUNK, "attention_bias", "false", "false"},
    {WN_HAS_LLAMA, "mlp_bias", "false", "false"},         {WN_HAS_QWEN4, "output_gate_type", "\"sigmoid\"", "\"silu\""},
    {WN_HAS_QWEN4, "norm_topk_prob", "true", "true"},     {WN_HAS_QWEN4, "indexer_kv_heads", "1", "1"},
};

/* ---- Reading ---- */

static bool refuse(const char *key, json_object *value, const char *wanted, winnow_error *error) {
    return WN_FAIL(error, WINNOW_ERROR_UNSUPPORTED, "%s is %.200s; it must be %s", key,
                   value ? wn_json_show(value) : "missing", wanted);
}

static const family *find_family(json_object *root, winnow_error *error) {
    const char *type = wn_json_string(root, "model_type");
    for (size_t i = 0; type && i < WN_COUNT(families); i++) {
        size_t length = strlen(families[i].model_type);
        if (strncmp(type, families[i].model_type, length) != 0) continue;
        if (!type[length] || strcmp(type + length, "_text") == 0) return &families[i];
    }
    refuse("model_type", wn_json_get(root, "model_type"), "llama, qwen3_5, qwen3_5_moe or qwen4_exp", error);
    return NULL;
}

static bool check_unquantized(json_object *part, winnow_error *error) {
    json_object *quantization = wn_json_get(part, "quantization_config");
    if (!quantization) return true;
    const char *method = wn_json_string(quantization, "quant_method");
    return WN_FAIL(error, WINNOW_ERROR_UNSUPPORTED,
                   "the checkpoint is quantized (%.40s); convert the original, in BF16, F16 or F32",
                   method ? method : "it has a quantization_config");
}

static bool check_choices(const wn_config *config, winnow_error *error) {
    for (size_t i = 0; i < WN_COUNT(fixed_choices); i++) {
        if (!(config->features & fixed_choices[i].feature)) continue;
        json_object *value = wn_json_get(config->text, fixed_choices[i].key);
        if (strcmp(value ? wn_json_show(value) : fixed_choices[i].usual, fixed_choices[i].wanted) != 0)
            return refuse(fixed_choices[i].key, value, fixed_choices[i].wanted, error);
    }
    return true;
}

/* Defaults that depend on sizes read earlier; 0 where there is none. */
static int64_t implied_size(const wn_config *config, wn_dim which) {
    const int64_t *dim = config->dim;
    if (which == WN_DIM_NGRAM_WIDTH) return dim[WN_DIM_WIDTH];
    if (!(config->features & WN_HAS_LLAMA)) return 0;
    if (which == WN_DIM_KV_HEADS) return dim[WN_DIM_HEADS];
    return which == WN_DIM_HEAD ? dim[WN_DIM_WIDTH] / dim[WN_DIM_HEADS] : 0;
}

static bool read_sizes(wn_config *config, winnow_error *error) {
    for (int i = 0; i < WN_DIM_COUNT; i++) config->dim[i] = 1;
    for (size_t i = 0; i < WN_COUNT(sizes); i++) {
        if (!sizes[i].json || !(config->features & sizes[i].feature)) continue;
        int64_t size = sizes[i].usual ? sizes[i].usual : implied_size(config, sizes[i].dim);
        int most = sizes[i].dim == WN_DIM_LAYERS ? WN_CONFIG_MAX_LAYERS : WN_CONFIG_MAX_SIZE;
        json_object *value = wn_json_get(config->text, sizes[i].json);
        if (value ? !wn_json_int(value, 1, most, &size) : size == 0) {
            char range[64];
            snprintf(range, sizeof range, "a whole number from 1 to %d", most);
            return refuse(sizes[i].json, value, range, error);
        }
        config->dim[sizes[i].dim] = size;
    }
    return true;
}

static bool check_multiple(const char *name, int64_t size, const char *unit_name, int64_t unit, winnow_error *error) {
    return (unit > 0 && size % unit == 0) ||
           WN_FAIL(error, WINNOW_ERROR_FORMAT, "%s (%" PRId64 ") is not a multiple of %s (%" PRId64 ")", name, size,
                   unit_name, unit);
}

static bool derive_sizes(int64_t *dim, winnow_error *error) {
    dim[WN_DIM_QUERIES] = dim[WN_DIM_HEADS] * dim[WN_DIM_HEAD];
    dim[WN_DIM_GATED_QUERIES] = 2 * dim[WN_DIM_QUERIES];
    dim[WN_DIM_KEYS] = dim[WN_DIM_KV_HEADS] * dim[WN_DIM_HEAD];
    dim[WN_DIM_DELTA_VALUES] = dim[WN_DIM_DELTA_HEADS] * dim[WN_DIM_DELTA_HEAD];
    dim[WN_DIM_DELTA_QKV] = 2 * dim[WN_DIM_DELTA_KEY_HEADS] * dim[WN_DIM_DELTA_KEY_HEAD] + dim[WN_DIM_DELTA_VALUES];
    dim[WN_DIM_RESIDUAL] = dim[WN_DIM_STREAMS] * dim[WN_DIM_WIDTH];
    dim[WN_DIM_INDEX_QUERIES] = dim[WN_DIM_INDEX_HEADS] * dim[WN_DIM_INDEX_HEAD];
    dim[WN_DIM_NGRAM_HEADS] = (dim[WN_DIM_NGRAM] - 1) * dim[WN_DIM_HEADS_PER_NGRAM];
    if (dim[WN_DIM_CHOSEN] > dim[WN_DIM_EXPERTS])
        return WN_FAIL(error, WINNOW_ERROR_FORMAT,
                       "num_experts_per_tok (%" PRId64 ") exceeds num_experts (%" PRId64 ")", dim[WN_DIM_CHOSEN],
                       dim[WN_DIM_EXPERTS]);
    return check_multiple("num_attention_heads", dim[WN_DIM_HEADS], "num_key_value_heads", dim[WN_DIM_KV_HEADS],
                          error) &&
           check_multiple("linear_num_value_heads", dim[WN_DIM_DELTA_HEADS], "linear_num_key_heads",
                          dim[WN_DIM_DELTA_KEY_HEADS], error);
}

/* Looks in `part`, then in the text model's own keys; `number` holds the default. */
static bool read_positive(const wn_config *config, json_object *part, const char *key, double *number,
                          winnow_error *error) {
    json_object *value = wn_json_get(part, key);
    if (!value) value = wn_json_get(config->text, key);
    return !value || (wn_json_number(value, number) && *number >= FLT_MIN && *number <= FLT_MAX) ||
           refuse(key, value, "a positive number", error);
}

static bool read_sections(wn_config *config, json_object *sections, winnow_error *error) {
    for (size_t i = 0; i < 3; i++) {
        int64_t pairs = i < 2 ? 11 : 10;
        if (sections && !wn_json_int(wn_json_at(sections, i), 0, WN_CONFIG_MAX_SIZE, &pairs))
            return refuse("mrope_section", sections, "three whole numbers", error);
        config->rope_sections[i] = (int32_t)pairs;
    }
    return true;
}

static bool read_rope(wn_config *config, double share, winnow_error *error) {
    json_object *rope = wn_json_get(config->text, "rope_scaling");
    if (!rope) rope = wn_json_get(config->text, "rope_parameters");
    const char *type = wn_json_string(rope, wn_json_get(rope, "rope_type") ? "rope_type" : "type");
    if (type && strcmp(type, "default") != 0)
        return WN_FAIL(error, WINNOW_ERROR_UNSUPPORTED, "RoPE scaling of type \"%.40s\" is not supported", type);
    config->rope_base = 10000;
    if (!read_positive(config, rope, "rope_theta", &config->rope_base, error)) return false;
    if (config->features & WN_HAS_HYBRID && !read_positive(config, rope, "partial_rotary_factor", &share, error))
        return false;
    config->dim[WN_DIM_ROTARY] = share <= 1 ? (int64_t)((double)config->dim[WN_DIM_HEAD] * share) : 0;
    if (config->dim[WN_DIM_ROTARY] == 0 || config->dim[WN_DIM_ROTARY] % 2)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, "RoPE cannot turn a share of %g of a head of %" PRId64 " in pairs",
                       share, config->dim[WN_DIM_HEAD]);
    return read_sections(config, wn_json_get(rope, "mrope_section"), error);
}

static bool read_layer_types(wn_config *config, winnow_error *error) {
    json_object *types = wn_json_get(config->text, "layer_types");
    json_object *every = wn_json_get(config->text, "full_attention_interval");
    int64_t interval = 4, layers = config->dim[WN_DIM_LAYERS];
    if (every && !wn_json_int(every, 1, WN_CONFIG_MAX_SIZE, &interval))
        return refuse("full_attention_interval", every, "a positive whole number", error);
    if (types && wn_json_length(types) != (size_t)layers)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, "layer_types has %zu entries for %" PRId64 " layers",
                       wn_json_length(types), layers);
    for (int64_t i = 0; i < layers; i++) {
        json_object *entry = wn_json_at(types, (size_t)i);
        const char *type = wn_json_text(entry) ? wn_json_text(entry) : "";
        config->recurrent[i] = types ? strcmp(type, "linear_attention") == 0 : (i + 1) % interval != 0;
        if (types && !config->recurrent[i] && strcmp(type, "full_attention") != 0 &&
            strcmp(type, "qwen_sparse_attention") != 0)
            return refuse("an entry of layer_types", entry, "linear_attention or full_attention", error);
    }
    return true;
}

static bool read_ngrams(wn_config *config, winnow_error *error) {
    int64_t *dim = config->dim;
    json_object *layers = wn_json_get(config->text, "ple_layer_ids"), *eos = wn_json_get(config->text, "eos_token_id");
    if (wn_json_length(layers) != 1 || !wn_json_int(wn_json_at(layers, 0), 1, dim[WN_DIM_LAYERS], &config->ngram_layer))
        return refuse("ple_layer_ids", layers, "a list of one layer, counted from 1", error);
    config->ngram_layer--;
    if (!wn_json_int(wn_json_length(eos) ? wn_json_at(eos, 0) : eos, 0, dim[WN_DIM_VOCABULARY] - 1, &config->ngram_eos))
        return refuse("eos_token_id", eos, "a token of the vocabulary", error);
    if (!check_multiple("ple_embed_dim", dim[WN_DIM_NGRAM_WIDTH], "the n-gram heads", dim[WN_DIM_NGRAM_HEADS], error))
        return false;
    dim[WN_DIM_NGRAM_ROW] = dim[WN_DIM_NGRAM_WIDTH] / dim[WN_DIM_NGRAM_HEADS];
    return true;
}

bool wn_config_read(wn_config *config, json_object *root, winnow_error *error) {
    const family *found = find_family(root, error);
    if (!found) return false;
    json_object *text = wn_json_get(root, "text_config") ? wn_json_get(root, "text_config") : root;
    *config = (wn_config){
        .architecture = found->architecture,
        .features = found->features | WN_HAS_TRUNK,
        .root = root,
        .text = text,
        .tied = wn_json_true(root, "tie_word_embeddings") || wn_json_true(text, "tie_word_embeddings"),
        .epsilon = 1e-6,
        .ngram_layer = -1,
    };
    return check_unquantized(root, error) && check_unquantized(text, error) && check_choices(config, error) &&
           read_sizes(config, error) && derive_sizes(config->dim, error) &&
           read_positive(config, text, "rms_norm_eps", &config->epsilon, error) &&
           read_rope(config, found->rotary_share, error) &&
           (!(config->features & WN_HAS_HYBRID) || read_layer_types(config, error)) &&
           (!(config->features & WN_HAS_QWEN4) || read_ngrams(config, error));
}

/* ---- Writing ---- */

typedef struct key_text {
    char text[96];
} key_text;

static key_text key(const wn_config *config, const char *name) {
    key_text full;
    snprintf(full.text, sizeof full.text, "%s.%s", config->architecture, name);
    return full;
}

/* The interval is what every reader knows; the list, which wins, is written only where the interval falls short. */
static void write_layer_types(const wn_config *config, wn_gguf *gguf) {
    size_t layers = (size_t)config->dim[WN_DIM_LAYERS], interval = 1;
    while (interval <= layers && config->recurrent[interval - 1]) interval++;
    bool regular = true;
    for (size_t i = 0; i < layers; i++) regular = regular && config->recurrent[i] == ((i + 1) % interval != 0);
    wn_gguf_set_u32(gguf, key(config, "full_attention_interval").text, (uint32_t)interval);
    if (!regular)
        wn_gguf_set_array(gguf, key(config, "attention.recurrent_layers").text, WN_VALUE_BOOL, config->recurrent,
                          layers);
}

static void write_qwen4(const wn_config *config, wn_gguf *gguf) {
    size_t layers = (size_t)config->dim[WN_DIM_LAYERS];
    int32_t ratios[WN_CONFIG_MAX_LAYERS] = {0}, ngram_layer = (int32_t)config->ngram_layer;
    for (size_t i = 0; i < layers; i++) ratios[i] = config->recurrent[i] ? 0 : (int32_t)config->dim[WN_DIM_INDEX_BLOCK];
    wn_gguf_set_array(gguf, key(config, "attention.compress_ratios").text, WN_VALUE_I32, ratios, layers);
    wn_gguf_set_array(gguf, key(config, "ple.layers").text, WN_VALUE_I32, &ngram_layer, 1);
    wn_gguf_set_u32(gguf, key(config, "ple.eos_token_id").text, (uint32_t)config->ngram_eos);
    int64_t image;
    if (wn_json_int(wn_json_get(config->root, "image_token_id"), 0, config->dim[WN_DIM_VOCABULARY] - 1, &image))
        wn_gguf_set_u32(gguf, key(config, "ple.image_token_id").text, (uint32_t)image);
}

void wn_config_write(const wn_config *config, wn_gguf *gguf) {
    for (size_t i = 0; i < WN_COUNT(sizes); i++) {
        if (sizes[i].gguf && config->features & sizes[i].feature)
            wn_gguf_set_u32(gguf, key(config, sizes[i].gguf).text, (uint32_t)config->dim[sizes[i].dim]);
    }
    wn_gguf_set_f32(gguf, key(config, "attention.layer_norm_rms_epsilon").text, (float)config->epsilon);
    wn_gguf_set_f32(gguf, key(config, "rope.freq_base").text, (float)config->rope_base);
    if (config->features & WN_HAS_HYBRID) {
        wn_gguf_set_array(gguf, key(config, "rope.dimension_sections").text, WN_VALUE_I32, config->rope_sections, 4);
        write_layer_types(config, gguf);
    }
    if (config->features & WN_HAS_QWEN4) write_qwen4(config, gguf);
}
