/* The family's keys. Early community files lack some, which their tensors then stand in for. */
#include <math.h>
#include <string.h>

#include "model/deepseek/deepseek.h"

enum { MAX_HEADS = 256, MAX_WINDOW = 1024, MAX_ITERATIONS = 100, SQRT_SOFTPLUS_GATING = 4 };

/* An axis of a layer's tensor, or 0 if the layer lacks it. */
static int axis_of(wn_binder *binder, int layer, const char *name, int axis) {
    binder->layer = layer;
    const wn_tensor *tensor = wn_bind_find(binder, name);
    binder->layer = -1;
    return tensor ? (int)WN_MIN(tensor->shape[axis], WN_MAX_VOCABULARY) : 0;
}

static float positive_or(wn_binder *binder, const char *key, float absent) {
    return wn_bind_has(binder, key) ? wn_bind_positive(binder, key) : absent;
}

static void read_trunk(wn_binder *binder, wn_deepseek_geometry *g) {
    wn_network *network = binder->network;
    wn_bind_layer_count(binder);
    network->context = wn_bind_int(binder, "context_length", 1, WN_MAX_CONTEXT);
    g->width = wn_bind_width(binder, "embedding_length", WN_MAX_WIDTH);
    g->epsilon = wn_bind_positive(binder, "attention.layer_norm_rms_epsilon");
    g->streams = wn_bind_int_or(binder, "hyper_connection.count", 1, WN_MAX_STREAMS, 4);
    g->iterations = wn_bind_int_or(binder, "hyper_connection.sinkhorn_iterations", 1, MAX_ITERATIONS, 20);
    g->floor = positive_or(binder, "hyper_connection.epsilon", 1e-6f);
    network->residual_width = g->streams * g->width;
}

static wn_latent_format read_format(wn_binder *binder, const char *key, int rotated, wn_rounding rounding) {
    int dim = wn_bind_int(binder, key, rotated, WN_MAX_LATENT_DIM);
    if ((dim & (dim - 1)) != 0)
        wn_bind_fail(binder, WINNOW_ERROR_UNSUPPORTED, "%s is %d, but must be a power of two",
                     wn_bind_key(binder, key).text, dim);
    bool rounded = !wn_switched_off(binder->options, "trained-rounding"),
         packed = rounded && !wn_switched_off(binder->options, "packed-cache");
    wn_latent_storage storage = binder->cache == WN_CACHE_F32 ? WN_LATENT_F32
                                : packed                      ? WN_LATENT_PACKED
                                                              : WN_LATENT_F16;
    return (wn_latent_format){storage, rounded ? rounding : WN_ROUND_NONE, dim, rotated};
}

static void read_attention(wn_binder *binder, wn_deepseek_geometry *g) {
    if (binder->cache == WN_CACHE_INT8)
        wn_bind_fail(binder, WINNOW_ERROR_ARGUMENT,
                     "--kv int8 is not for DeepSeek, whose cache is already packed as it was trained");
    int rotated = wn_bind_int(binder, "rope.dimension_count", WN_FP8_GROUP, WN_MAX_LATENT_DIM);
    wn_bind_divides(binder, "a group of values", WN_FP8_GROUP, "rope.dimension_count", rotated);
    g->latent = read_format(binder, "attention.key_length", rotated, WN_ROUND_FP8);
    g->index_key = read_format(binder, "attention.indexer.key_length", rotated, WN_ROUND_FP4);
    g->heads = wn_bind_int(binder, "attention.head_count", 1, MAX_HEADS);
    wn_bind_int_or(binder, "attention.head_count_kv", 1, 1, 1);
    g->window = wn_bind_int(binder, "attention.sliding_window", 1, MAX_WINDOW);
    g->query_rank = wn_bind_width(binder, "attention.q_lora_rank", WN_MAX_WIDTH);
    g->index_heads = wn_bind_int(binder, "attention.indexer.head_count", 1, MAX_HEADS);
    g->top = wn_bind_int(binder, "attention.indexer.top_k", 1, WN_MAX_SELECTED_BLOCKS);

    int group_cols = axis_of(binder, 0, "attn_output_a.weight", 0),
        groups = group_cols ? g->heads * g->latent.dim / group_cols : 1;
    g->groups = wn_bind_int_or(binder, "attention.output_group_count", 1, g->heads, WN_MAX(groups, 1));
    wn_bind_divides(binder, "the output groups", g->groups, "the attention heads", g->heads);
    g->group_rank = wn_bind_int_or(binder, "attention.output_lora_rank", 1, WN_MAX_WIDTH,
                                   axis_of(binder, 0, "attn_output_a.weight", 1) / g->groups);
    wn_bind_divides(binder, "32", 32, "attention.output_lora_rank", g->group_rank);
}

static void read_blocks(wn_binder *binder, wn_deepseek *deepseek) {
    bool listed = wn_bind_has(binder, "attention.compress_ratios");
    int hash_layers = 0;
    for (int i = 0; i < deepseek->network.layers; i++) {
        int block = listed ? (int)wn_bind_item(binder, "attention.compress_ratios", i, 0, INT32_MAX)
                           : axis_of(binder, i, "attn_compressor_ape.weight", 1);
        if (block == 1 || block > WN_PAGE_TOKENS / 2 || (block & (block - 1)) != 0)
            wn_bind_fail(binder, WINNOW_ERROR_UNSUPPORTED,
                         "layer %d compresses by %d, but must by 0 or a power of two from 2 to %d", i, block,
                         WN_PAGE_TOKENS / 2);
        deepseek->layers[i].block = binder->failed ? 0 : block;
        hash_layers += axis_of(binder, i, "ffn_gate_tid2eid.weight", 0) > 0;
    }
    deepseek->geometry.hash_layers = wn_bind_int_or(binder, "hash_layer_count", 0, WN_MAX_LAYERS, hash_layers);
}

/* The pair that turns `turns` times over the original context. */
static double pair_with_turns(double turns, int context, float base, int rotated) {
    return rotated * log(context / (turns * 2 * M_PI)) / (2 * log((double)base));
}

/* YaRN slows the slow pairs, in layers with compressed rows only. Its factor on magnitudes is never applied. */
static void read_rope(wn_binder *binder, wn_deepseek *deepseek) {
    int rotated = deepseek->geometry.latent.rotated;
    float plain_base = wn_bind_positive(binder, "rope.freq_base");
    float base =
        positive_or(binder, "attention.compress_rope_freq_base", positive_or(binder, "rope.freq_base_swa", 160000));
    const char *scaling = wn_gguf_string(binder->gguf, wn_bind_key(binder, "rope.scaling.type").text);
    if (scaling && strcmp(scaling, "yarn") != 0)
        wn_bind_fail(binder, WINNOW_ERROR_UNSUPPORTED,
                     "RoPE scaling '%.32s' is not supported: this model was trained with yarn", scaling);
    float factor = wn_bind_positive(binder, "rope.scaling.factor");
    int context = wn_bind_int(binder, "rope.scaling.original_context_length", 1, WN_MAX_CONTEXT);
    float first = (float)fmax(
        floor(pair_with_turns(positive_or(binder, "rope.scaling.yarn_beta_fast", 32), context, base, rotated)), 0);
    float last = (float)fmin(
        ceil(pair_with_turns(positive_or(binder, "rope.scaling.yarn_beta_slow", 1), context, base, rotated)),
        rotated - 1);
    for (int i = 0; i < rotated / 2; i++) {
        float power = (float)(2 * i) / (float)rotated, period = powf(base, power);
        float kept = 1 - fminf(fmaxf(((float)i - first) / fmaxf(last - first, 0.001f), 0), 1);
        deepseek->frequency_values[0][i] = 1 / powf(plain_base, power);
        deepseek->frequency_values[1][i] = 1 / (factor * period) * (1 - kept) + 1 / period * kept;
    }
    for (int i = 0; i < 2; i++)
        wn_bind_computed(binder, &deepseek->frequencies[i], deepseek->frequency_values[i], rotated / 2);
}

static void read_experts(wn_binder *binder, wn_deepseek_geometry *g) {
    wn_bind_expert_counts(binder);
    g->expert_hidden = wn_bind_width(binder, "expert_feed_forward_length", WN_MAX_WIDTH);
    g->shared_hidden = g->expert_hidden * wn_bind_int_or(binder, "expert_shared_count", 1, 8, 1);
    g->expert_scale = wn_bind_positive(binder, "expert_weights_scale");
    wn_bind_int_or(binder, "expert_gating_func", SQRT_SOFTPLUS_GATING, SQRT_SOFTPLUS_GATING, 0);
    wn_bind_int_or(binder, "expert_weights_norm", true, true, true);
}

static void list_figures(wn_binder *binder, const wn_deepseek *deepseek) {
    const wn_deepseek_geometry *g = &deepseek->geometry;
    int compressed = 0, indexed = 0;
    for (int i = 0; i < deepseek->network.layers; i++) {
        compressed += deepseek->layers[i].block > 0;
        indexed += deepseek->layers[i].block == WN_INDEXED_BLOCK;
    }
    wn_bind_figures(binder, (const wn_figure[]){{"width", g->width},
                                                {"streams", g->streams},
                                                {"heads", g->heads},
                                                {"head_size", g->latent.dim},
                                                {"window", g->window},
                                                {"compressed_layers", compressed},
                                                {"indexed_layers", indexed},
                                                {"attended_blocks", g->top},
                                                {"hash_layers", g->hash_layers},
                                                {"experts", deepseek->network.experts},
                                                {"experts_used", deepseek->network.experts_used},
                                                {"expert_width", g->expert_hidden},
                                                {0}});
}

void wn_deepseek_read_geometry(wn_binder *binder, wn_deepseek *deepseek) {
    read_trunk(binder, &deepseek->geometry);
    read_attention(binder, &deepseek->geometry);
    read_blocks(binder, deepseek);
    read_rope(binder, deepseek);
    read_experts(binder, &deepseek->geometry);
    list_figures(binder, deepseek);
}
