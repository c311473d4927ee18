/* Qwen3.8-Flash-Next (qwen4exp), and the architectures that are made of some of its parts:
 *
 *                residual     mixers                                  feed-forward
 *   qwen4exp     4 streams    delta net; gated, sparse attention      experts; an n-gram table
 *   qwen35moe    plain        delta net; gated attention              experts
 *   qwen35       plain        delta net; gated attention              dense
 *   llama        plain        attention                               dense
 *
 * A layer holds its ops with their weights, geometry and state filled in. The forward pass adds the activations. */
#ifndef WN_MODEL_QWEN_H
#define WN_MODEL_QWEN_H

#include "model/mtp.h"

enum { WN_MAX_NGRAM = 8 };

typedef struct wn_qwen_geometry {
    int width;
    float epsilon;
    int streams, low_rank; /* a plain residual has no rank */
    int heads, kv_heads, head_dim, rope_pairs;
    bool gated_attention, adjacent_rope;
    int index_heads, index_dim, index_budget; /* the budget is in tokens */
    int key_heads, value_heads, delta_dim, conv_taps;
    bool sigmoid_gate;
    int hidden; /* of the dense feed-forward, or the shared expert */
    int expert_hidden;
} wn_qwen_geometry;

/* How a sublayer reads the residual: a hyper-connection, or a norm with `gain` alone. */
typedef wn_hyper_read_op wn_qwen_reader;

typedef struct wn_qwen_delta {
    wn_weight qkv, gate, alpha, beta, out;
    wn_delta_net_op net;
} wn_qwen_delta;

typedef struct wn_qwen_attention {
    wn_weight q, k, v, out;
    wn_append_kv_op append;
    wn_attend_op attend;
    bool sparse;
    wn_weight index_q, index_k;
    wn_append_index_op append_index;
    wn_select_blocks_op select;
} wn_qwen_attention;

typedef struct wn_qwen_layer {
    wn_qwen_reader mixer_reader, feed_reader;
    bool recurrent;
    wn_qwen_delta delta;
    wn_qwen_attention attention;
    wn_mixture mixture;
} wn_qwen_layer;

typedef struct wn_qwen_ngram {
    int layer; /* -1: none */
    int size, heads_per_size;
    winnow_token boundary;
    uint64_t multipliers[WN_MAX_NGRAM], offsets[WN_MAX_LOOKUPS], moduli[WN_MAX_LOOKUPS];
    wn_weight key, value;
    wn_ngram_mix_op mix;
} wn_qwen_ngram;

/* Its block is the layer after the trunk's last. */
typedef struct wn_qwen_mtp {
    wn_mtp_input input;
    wn_qwen_reader output_reader;
} wn_qwen_mtp;

typedef struct wn_qwen {
    wn_network network;
    wn_qwen_geometry geometry;
    float frequency_values[WN_MAX_HEAD_DIM / 2];
    wn_ref frequencies;
    wn_ends ends;
    wn_qwen_reader output_reader;
    wn_qwen_ngram ngram;
    wn_qwen_mtp mtp;
    wn_qwen_layer layers[WN_MAX_LAYERS];
} wn_qwen;

void wn_qwen_bind(wn_binder *binder);
void wn_qwen_bind_mtp(wn_binder *binder);

void wn_qwen_read_geometry(wn_binder *binder, wn_qwen *qwen);
void wn_qwen_bind_ngram(wn_binder *binder, wn_qwen *qwen);
void wn_qwen_forward(const wn_network *network, const wn_pass *pass);
void wn_qwen_head(const wn_network *network, wn_step step, wn_ref residual, wn_ref logits, wn_ref echo);
void wn_qwen_follow(const wn_network *network, const wn_pass *pass);
void wn_qwen_draft(const wn_network *network, const wn_pass *pass, const wn_draft *draft);

#endif
