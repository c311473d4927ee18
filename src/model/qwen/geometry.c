/* The family's keys. */
#include <math.h>
#include <string.h>

#include "model/qwen/qwen.h"

enum { MAX_HEADS = 256 };

static bool is(const wn_binder *binder, const char *architecture) {
    return strcmp(binder->network->architecture, architecture) == 0;
}

static void read_trunk(wn_binder *binder, wn_qwen_geometry *g) {
    wn_network *network = binder->network;
    wn_bind_layer_count(binder);
    network->context = wn_bind_int(binder, "context_length", 1, WN_MAX_CONTEXT);
    g->width = wn_bind_width(binder, "embedding_length", WN_MAX_WIDTH);
    g->epsilon = wn_bind_positive(binder, "attention.layer_norm_rms_epsilon");
    g->streams = 1;
    if (is(binder, "qwen4exp")) {
        g->streams = wn_bind_int(binder, "hyper_connection.count", 1, WN_MAX_STREAMS);
        g->low_rank = wn_bind_width(binder, "hyper_connection.low_rank", WN_MAX_WIDTH);
    }
    network->residual_width = g->streams * g->width;
}

static void read_attention(wn_binder *binder, wn_qwen_geometry *g) {
    g->heads = wn_bind_int(binder, "attention.head_count", 1, MAX_HEADS);
    g->kv_heads = wn_bind_int_or(binder, "attention.head_count_kv", 1, g->heads, g->heads);
    wn_bind_divides(binder, "the key/value heads", g->kv_heads, "the attention heads", g->heads);
    g->head_dim = wn_bind_int_or(binder, "attention.key_length", 1, WN_MAX_WIDTH, g->width / g->heads);
    if (g->head_dim < 32 || g->head_dim > WN_MAX_HEAD_DIM || g->head_dim % 32 != 0) {
        wn_bind_fail(binder, WINNOW_ERROR_UNSUPPORTED,
                     "attention heads have %d values (attention.key_length), but must have a multiple of 32 up to %d",
                     g->head_dim, WN_MAX_HEAD_DIM);
        g->head_dim = 32;
    }
    wn_bind_int_or(binder, "attention.value_length", g->head_dim, g->head_dim, 0);
    g->gated_attention = !is(binder, "llama");
    g->adjacent_rope = is(binder, "llama");
    if (!is(binder, "qwen4exp")) return;
    g->index_heads = wn_bind_int(binder, "attention.indexer.head_count", 1, MAX_HEADS);
    g->index_dim = wn_bind_width(binder, "attention.indexer.key_length", WN_MAX_HEAD_DIM);
    g->index_budget = wn_bind_int(binder, "attention.indexer.top_k", 1, WN_MAX_CONTEXT);
}

/* In float32, step by step as transformers has it: far into a long context, one bit of a frequency shows. */
static void read_rope(wn_binder *binder, wn_qwen *qwen) {
    wn_qwen_geometry *g = &qwen->geometry;
    const char *scaling = wn_gguf_string(binder->gguf, wn_bind_key(binder, "rope.scaling.type").text);
    if (scaling && strcmp(scaling, "none") != 0)
        wn_bind_fail(binder, WINNOW_ERROR_UNSUPPORTED, "RoPE scaling '%.32s' is not supported; use a file without it",
                     scaling);
    int most = g->index_dim ? WN_MIN(g->head_dim, g->index_dim) : g->head_dim;
    bool optional = is(binder, "llama"); /* its oldest files have neither key */
    int rotated = optional && !wn_bind_has(binder, "rope.dimension_count")
                      ? most
                      : wn_bind_int(binder, "rope.dimension_count", 2, most);
    wn_bind_divides(binder, "a pair", 2, "rope.dimension_count", rotated);
    g->rope_pairs = rotated / 2;
    float base =
        optional && !wn_bind_has(binder, "rope.freq_base") ? 10000 : wn_bind_positive(binder, "rope.freq_base");
    for (int i = 0; i < g->rope_pairs; i++) qwen->frequency_values[i] = 1 / powf(base, (float)(2 * i) / (float)rotated);

    const wn_tensor *divisors = wn_bind_find(binder, "rope_freqs.weight")
                                    ? wn_bind_tensor(binder, "rope_freqs.weight", g->rope_pairs, 1, 1)
                                    : NULL;
    if (divisors) {
        float packed[WN_MAX_HEAD_DIM / 2], values[WN_MAX_HEAD_DIM / 2];
        wn_tensor_read(divisors, 0, 1, packed, NULL);
        wn_unpack(divisors->type, packed, g->rope_pairs, values);
        for (int i = 0; i < g->rope_pairs; i++) qwen->frequency_values[i] /= values[i];
    }
    wn_bind_computed(binder, &qwen->frequencies, qwen->frequency_values, g->rope_pairs);
}

static void read_delta_net(wn_binder *binder, wn_qwen *qwen) {
    wn_qwen_geometry *g = &qwen->geometry;
    g->delta_dim = wn_bind_width(binder, "ssm.state_size", WN_MAX_DELTA_DIM);
    g->key_heads = wn_bind_int(binder, "ssm.group_count", 1, MAX_HEADS);
    g->value_heads = wn_bind_int(binder, "ssm.time_step_rank", 1, MAX_HEADS);
    wn_bind_divides(binder, "ssm.group_count", g->key_heads, "ssm.time_step_rank", g->value_heads);
    wn_bind_int(binder, "ssm.inner_size", g->value_heads * g->delta_dim, g->value_heads * g->delta_dim);
    g->conv_taps = wn_bind_int(binder, "ssm.conv_kernel", 2, WN_MAX_CONV_TAPS);
    g->sigmoid_gate = is(binder, "qwen4exp"); /* no key says so */

    bool listed = wn_bind_has(binder, "attention.recurrent_layers");
    int interval = listed ? 1 : wn_bind_int(binder, "full_attention_interval", 1, WN_MAX_LAYERS);
    for (int i = 0; i < qwen->network.layers; i++)
        qwen->layers[i].recurrent =
            listed ? wn_bind_item(binder, "attention.recurrent_layers", i, 0, 1) : (i + 1) % interval != 0;
}

static void read_feed_forward(wn_binder *binder, wn_qwen_geometry *g) {
    wn_network *network = binder->network;
    if (is(binder, "llama") || is(binder, "qwen35")) {
        if (wn_bind_int_or(binder, "expert_count", 0, INT32_MAX, 0))
            wn_bind_fail(binder, WINNOW_ERROR_UNSUPPORTED, "%s with experts is not supported", network->architecture);
        g->hidden = wn_bind_width(binder, "feed_forward_length", WN_MAX_WIDTH);
        return;
    }
    wn_bind_expert_counts(binder);
    g->expert_hidden = wn_bind_width(binder, "expert_feed_forward_length", WN_MAX_WIDTH);
    g->hidden = wn_bind_width(binder, "expert_shared_feed_forward_length", WN_MAX_WIDTH);
}

static void list_figures(wn_binder *binder, const wn_qwen *qwen) {
    const wn_qwen_geometry *g = &qwen->geometry;
    int recurrent = 0;
    for (int i = 0; i < qwen->network.layers; i++) recurrent += qwen->layers[i].recurrent;
    const wn_figure figures[] = {
        {"width", g->width},
        {"streams", g->streams},
        {"attention_layers", qwen->network.layers - recurrent},
        {"heads", g->heads},
        {"kv_heads", g->kv_heads},
        {"head_size", g->head_dim},
        {"attended_tokens", g->index_budget},
        {"recurrent_layers", recurrent},
        {"recurrent_heads", g->value_heads},
        {"feed_forward_width", g->hidden},
        {"experts", qwen->network.experts},
        {"experts_used", qwen->network.experts_used},
        {"expert_width", g->expert_hidden},
        {0},
    };
    wn_bind_figures(binder, figures);
}

void wn_qwen_read_geometry(wn_binder *binder, wn_qwen *qwen) {
    read_trunk(binder, &qwen->geometry);
    read_attention(binder, &qwen->geometry);
    read_rope(binder, qwen);
    if (!is(binder, "llama")) read_delta_net(binder, qwen);
    read_feed_forward(binder, &qwen->geometry);
    list_figures(binder, qwen);
}
