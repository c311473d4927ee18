/* DeepSeek V4 Flash (deepseek4). Every layer attends to a window of tokens, and most to compressed blocks too: to all
 * of them where blocks are long, and to those that an indexer picks where they are short.
 *
 * A layer holds its ops with their weights, geometry and state filled in. The forward pass adds the activations. */
#ifndef WN_MODEL_DEEPSEEK_H
#define WN_MODEL_DEEPSEEK_H

#include "model/mtp.h"

enum { WN_INDEXED_BLOCK = 4 }; /* layers with blocks this long have an indexer, and overlap their blocks */

typedef struct wn_deepseek_geometry {
    int width, streams, iterations;
    float epsilon, floor;
    int heads, window, query_rank, groups, group_rank;
    wn_latent_format latent, index_key;
    int index_heads, top;
    int hash_layers, expert_hidden, shared_hidden;
    float expert_scale;
} wn_deepseek_geometry;

typedef struct wn_deepseek_compressor {
    wn_weight values, gates;
    wn_compress_op op;
} wn_deepseek_compressor;

typedef struct wn_deepseek_layer {
    int block; /* tokens a compressed row; 0 for the window alone */
    wn_manifold_read_op attention_reader, feed_reader;
    wn_weight query_down, query_up, kv, out_groups, out;
    wn_ref query_gain;
    wn_attend_latents_op attend;
    wn_deepseek_compressor compressor, index_compressor;
    wn_weight index_query, index_weights;
    wn_select_latents_op select;
    wn_mixture mixture;
} wn_deepseek_layer;

enum { WN_CONSTANT_WIDTH = 32 }; /* the narrowest row that ops take */

/* DSpark drafts a block of tokens in one pass through its stages, whose windows are made from some of the trunk's
 * layers: the "targets". */
typedef struct wn_dspark {
    int targets;
    wn_weight from_targets[WN_MAX_HEAD_TAPS];
    wn_ref target_gain;
    wn_weight markov_in, markov_out;       /* [vocabulary][rank] */
    float share_values[WN_CONSTANT_WIDTH]; /* each 1 / streams */
    wn_ref share;
} wn_dspark;

typedef struct wn_deepseek {
    wn_network network;
    wn_deepseek_geometry geometry;
    float frequency_values[2][WN_MAX_LATENT_DIM / 2]; /* for layers without compressed rows, and with them */
    wn_ref frequencies[2];
    wn_ends ends;
    wn_manifold_read_op output_reader, draft_reader;
    wn_mtp_input mtp;
    wn_dspark dspark;
    wn_deepseek_layer layers[WN_MAX_LAYERS]; /* the trunk's, then its draft head's */
} wn_deepseek;

void wn_deepseek_bind(wn_binder *binder);
void wn_deepseek_bind_drafts(wn_binder *binder);

/* All of a reader but its gain. */
void wn_deepseek_bind_mixer(wn_binder *binder, const wn_deepseek_geometry *g, wn_manifold_read_op *reader,
                            const char *stem, bool writes_back);

/* All of a layer but the limits on its experts. */
void wn_deepseek_bind_layer(wn_binder *binder, const wn_deepseek_geometry *g, wn_deepseek_layer *layer, int window,
                            bool hashed);

void wn_deepseek_read_geometry(wn_binder *binder, wn_deepseek *deepseek);
void wn_deepseek_forward(const wn_network *network, const wn_pass *pass);
void wn_deepseek_head(const wn_network *network, wn_step step, wn_ref residual, wn_ref logits, wn_ref echo);
void wn_deepseek_mtp_follow(const wn_network *network, const wn_pass *pass);
void wn_deepseek_mtp_draft(const wn_network *network, const wn_pass *pass, const wn_draft *draft);
void wn_dspark_follow(const wn_network *network, const wn_pass *pass);
void wn_dspark_draft(const wn_network *network, const wn_pass *pass, const wn_draft *draft);

#endif
