/* The tensors of synthetic Qwen3.8-Flash-Next. A matrix's `gain` is the RMS of its output for an input of RMS 1. */
#include <math.h>
#include <stdio.h>

#include "format/synth/qwen.h"

typedef struct full_name {
    char text[64];
} full_name;

typedef struct maker {
    wn_gguf *gguf;
    const qwen_geometry *g;
    const qwen_mix *mix;
    float branch;     /* the RMS that each branch should add to the residual, so that all together add about 1 */
    full_name prefix; /* "blk.7." */
} maker;

static full_name name_of(const maker *m, const char *name, const char *suffix) {
    full_name full;
    snprintf(full.text, sizeof full.text, "%.20s%s%s", m->prefix.text, name, suffix);
    return full;
}

static void add_stack(const maker *m, const char *name, wn_type type, int inputs, int outputs, int count, float gain) {
    wn_synth_add_random(m->gguf, name_of(m, name, ".weight").text, type, (int64_t[]){inputs, outputs, count, 1},
                        gain / sqrtf((float)inputs));
}

static void add_matrix(const maker *m, const char *name, wn_type type, int inputs, int outputs, float gain) {
    add_stack(m, name, type, inputs, outputs, 1, gain);
}

/* Rows that are looked up, with RMS 1. */
static void add_table(const maker *m, const char *name, wn_type type, int width, int rows) {
    add_matrix(m, name, type, width, rows, sqrtf((float)width));
}

static void add_norm(const maker *m, const char *name, int length, float gain) {
    wn_synth_add_uniform(m->gguf, name_of(m, name, ".weight").text, length, 0.8f * gain, 1.2f * gain);
}

/* The norm's gain of 2 makes up for the sigmoid gates that follow it. */
static void add_hyper_connection(const maker *m, const char *name, bool injects) {
    maker within = {.gguf = m->gguf, .prefix = name_of(m, name, "_")};
    int wide = QWEN_STREAMS * m->g->width;
    add_norm(&within, "norm", wide, 2);
    add_matrix(&within, "down", m->mix->mixer, wide, m->g->low_rank, 2);
    add_matrix(&within, "up", m->mix->mixer, m->g->low_rank, wide, 1.5f);
    if (injects) add_matrix(&within, "inject", m->mix->small, wide, QWEN_STREAMS, 1);
}

static void add_delta_net(const maker *m) {
    const qwen_geometry *g = m->g;
    int values = g->value_heads * g->state_size, channels = 2 * g->key_heads * g->state_size + values;
    add_matrix(m, "attn_qkv", m->mix->delta_qkv, g->width, channels, 1);
    add_matrix(m, "attn_gate", m->mix->delta_gate, g->width, values, 1);
    add_matrix(m, "ssm_alpha", m->mix->small, g->width, g->value_heads, 1);
    add_matrix(m, "ssm_beta", m->mix->small, g->width, g->value_heads, 1);
    add_matrix(m, "ssm_conv1d", WN_F32, QWEN_CONV_TAPS, channels, 1);
    /* Heads forget in anything from one token to a thousand. */
    wn_synth_add_uniform(m->gguf, name_of(m, "ssm_a", "").text, g->value_heads, -16, -1);
    wn_synth_add_uniform(m->gguf, name_of(m, "ssm_dt", ".bias").text, g->value_heads, logf(0.001f), logf(0.1f));
    add_norm(m, "ssm_norm", g->state_size, 1);
    add_matrix(m, "ssm_out", m->mix->delta_out, values, g->width, 2 * m->branch);
}

static void add_attention(const maker *m) {
    const qwen_geometry *g = m->g;
    add_matrix(m, "attn_q", m->mix->query, g->width, 2 * g->heads * g->head_size, 1);
    add_matrix(m, "attn_k", m->mix->key_value, g->width, g->kv_heads * g->head_size, 1);
    add_matrix(m, "attn_v", m->mix->key_value, g->width, g->kv_heads * g->head_size, 1);
    add_matrix(m, "attn_output", m->mix->attention_out, g->heads * g->head_size, g->width, 3 * m->branch);
    add_norm(m, "attn_q_norm", g->head_size, 1.5f);
    add_norm(m, "attn_k_norm", g->head_size, 1);
    add_matrix(m, "indexer.q_proj", WN_BF16, g->width, QWEN_INDEX_HEADS * g->index_head_size, 1);
    add_matrix(m, "indexer.k_proj", WN_BF16, g->width, g->index_head_size, 1);
    add_norm(m, "indexer.q_norm", g->index_head_size, 1);
    add_norm(m, "indexer.k_norm", g->index_head_size, 1);
}

static void add_ngram_mixer(const maker *m) {
    int width = m->g->width, wide = QWEN_STREAMS * width;
    add_matrix(m, "ple_key", m->mix->ngram_projection, width, wide, 1);
    add_matrix(m, "ple_value", m->mix->ngram_projection, width, width, 0.5f);
    add_matrix(m, "ple_conv1d", m->mix->ngram_conv, QWEN_CONV_TAPS, wide, 0.3f);
    add_norm(m, "ple_norm_key", wide, 1);
    add_norm(m, "ple_norm_query", wide, 1);
    add_norm(m, "ple_norm_conv", wide, 1);
}

static wn_type type_in_layer(const qwen_layer_types *choice, int layer) {
    return choice->types[choice->digits[layer] ? choice->digits[layer] - '0' : 0];
}

static void add_experts(const maker *m, int layer) {
    const qwen_geometry *g = m->g;
    wn_type in = type_in_layer(&m->mix->experts_in, layer), out = type_in_layer(&m->mix->experts_out, layer);
    add_matrix(m, "ffn_gate_inp", m->mix->small, g->width, g->experts, 1);
    add_matrix(m, "ffn_gate_inp_shexp", m->mix->small, g->width, 1, 1);
    add_matrix(m, "ffn_gate_shexp", m->mix->shared_in, g->width, g->expert_width, 1);
    add_matrix(m, "ffn_up_shexp", m->mix->shared_in, g->width, g->expert_width, 1);
    add_matrix(m, "ffn_down_shexp", m->mix->shared_out, g->expert_width, g->width, 2 * m->branch);
    add_stack(m, "ffn_gate_exps", in, g->width, g->expert_width, g->experts, 1);
    add_stack(m, "ffn_up_exps", in, g->width, g->expert_width, g->experts, 1);
    add_stack(m, "ffn_down_exps", out, g->expert_width, g->width, g->experts, 3 * m->branch);
}

static void add_layer(maker m, int layer) {
    snprintf(m.prefix.text, sizeof m.prefix.text, "blk.%d.", layer);
    if (layer == QWEN_NGRAM_LAYER) add_ngram_mixer(&m);
    add_hyper_connection(&m, "hc_attn", true);
    if (qwen_is_attention_layer(layer)) {
        add_attention(&m);
    } else {
        add_delta_net(&m);
    }
    add_hyper_connection(&m, "hc_ffn", true);
    add_experts(&m, layer);
}

void wn_synth_qwen_tensors(wn_gguf *gguf, const qwen_geometry *g, const qwen_mix *mix, int layers, int ngram_rows) {
    maker m = {gguf, g, mix, 1 / sqrtf(2 * (float)g->layers), {""}};
    add_table(&m, "token_embd", mix->embedding, g->width, g->vocabulary);
    for (int layer = 0; layer < layers; layer++) add_layer(m, layer);
    add_hyper_connection(&m, "output_hc", false);
    add_matrix(&m, "output", mix->head, g->width, g->vocabulary, 2);
    add_table(&m, "per_layer_token_embd", WN_IQ4_NL, g->width / g->ngram_heads, WN_ROUND_UP(ngram_rows, 128));
}
