/* The op table: whole stages of a forward pass. backend/reference/ defines what each one computes.
 *
 * Activations are dense float32 with one row for each row of the step; shapes below leave that first axis out. Gains
 * and other vectors are float32. Outputs overlap no input unless said. Ops are ordered but may be asynchronous, and a
 * failure shows at the back end's next `wait`. No result depends on the number of threads or on timing.
 *
 * N(x; g) = g * x / sqrt(mean(x^2) + epsilon). */
#ifndef WN_BACKEND_OPS_H
#define WN_BACKEND_OPS_H

#include "backend/latent.h"

/* Limits on geometry, which models check as they load, so that kernels may rely on them. Every width and head size is
 * a multiple of 32. */
enum {
    WN_MAX_STREAMS = 8,
    WN_MAX_HEAD_DIM = 256,
    WN_MAX_DELTA_DIM = 128,
    WN_MAX_CONV_TAPS = 8,
    WN_MAX_EXPERTS = 1024,
    WN_MAX_EXPERTS_USED = 32,
    WN_MAX_SELECTED_BLOCKS = 2048,
    WN_MAX_PRODUCTS = 8,
};

/* ---- Rows and products ---- */

/* Unpacks rows of a table. */
typedef struct wn_embed_op {
    wn_weight table;
    wn_ref ids; /* int32 [count], all within the table; when absent, the table's rows in order */
    int count;  /* table rows joined into one row of the step */
    int copies;
    wn_ref out; /* [copies][count][table.cols] */
} wn_embed_op;

typedef struct wn_norm_op {
    wn_ref x, gain, out; /* [width] */
    int width;
    float epsilon;
} wn_norm_op;

typedef struct wn_product {
    wn_weight weight;
    wn_ref out; /* [weight.rows] */
} wn_product;

/* Several weights, each of its own type, times one input. */
typedef struct wn_project_op {
    wn_ref x; /* [cols], the same for every weight */
    wn_product products[WN_MAX_PRODUCTS];
    int count;
    bool accumulate; /* add to the outputs */
    int groups;      /* if above 1: there is one product, x is [groups][cols], and each has an equal run of its rows */

    /* Optional, in a decode step of a back end that has `link.find_peaks`: staging memory that gets the one product
     * too. */
    wn_ref echo;
} wn_project_op;

/* down . (silu(gate . x) * (up . x)). A `limit` above 0 caps gate . x, and bounds up . x on both sides. */
typedef struct wn_feed_forward_op {
    wn_ref x, out; /* [gate.cols], [down.rows] */
    wn_weight gate, up, down;
    wn_weight valve; /* optional, one row: the result is scaled by sigmoid(valve . x) */
    bool accumulate;
    float limit;
} wn_feed_forward_op;

/* ---- Hyper-connections ---- */

/* residual[s] += shares[s] * y */
typedef struct wn_hyper_write_op {
    wn_ref residual; /* [streams][width] */
    wn_ref y;        /* [width] */
    wn_ref shares;   /* [streams] */
    int streams, width;
} wn_hyper_write_op;

/* n[s] = N(residual[s]; gain[s]);  g = sigmoid(up . silu(down . n / streams));  x = mean over s of g[s] * n[s];
 * shares = 2 sigmoid(inject . n / streams). */
typedef struct wn_hyper_read_op {
    wn_hyper_write_op
        write;   /* names the residual; if it has a `y`, it is applied first, in the same pass over memory */
    wn_ref gain; /* [streams][width] */
    wn_weight down, up;
    wn_weight inject; /* optional */
    float epsilon;
    wn_ref x;      /* [width] */
    wn_ref shares; /* [streams], given an `inject`; may be write.shares */
} wn_hyper_read_op;

/* DeepSeek's manifold-constrained hyper-connections mix the streams too:
 * residual'[j] = post[j] * y + sum over i of C[i][j] * residual[i]. */
typedef struct wn_manifold_write_op {
    wn_ref residual; /* [streams][width] */
    wn_ref y;        /* [width] */
    wn_ref mixing;   /* post[streams], then C[streams][streams] */
    int streams, width;
} wn_manifold_write_op;

/* [pre | post | C] = scale * mixer . N(the whole residual; 1) + base, each part with its own scale.
 * x = N(sum over i of (sigmoid(pre[i]) + floor) * residual[i]; gain);  post = 2 sigmoid(post).
 * C's rows are softmaxed and `floor` is added. Then its columns, rows, columns and so on are each divided by their sum
 * plus `floor`, until the columns have been `iterations` times. */
typedef struct wn_manifold_read_op {
    wn_manifold_write_op write; /* as in wn_hyper_read_op */
    wn_weight mixer;            /* streams * (2 + streams) rows; or `streams` rows, for `pre` alone */
    wn_ref base;                /* [mixer.rows] */
    wn_ref scales;              /* [3], or [1] */
    wn_ref gain;                /* [width] */
    float epsilon, floor;
    int iterations;
    wn_ref x;      /* [width] */
    wn_ref mixing; /* written unless there is `pre` alone; may be write.mixing */
} wn_manifold_read_op;

/* Mixes a row's n-gram embedding, already projected, into the residual. For each stream:
 * s = N(key; key_gain) . N(residual; query_gain) / sqrt(width);  v = sigmoid(sign(s) sqrt(max(|s|, 1e-6))) * value;
 * residual += v + silu(causal convolution of N(v; conv_gain)). */
typedef struct wn_ngram_mix_op {
    wn_ref residual, key;                   /* [streams][width] */
    wn_ref value;                           /* [width] */
    wn_ref key_gain, query_gain, conv_gain; /* [streams][width] */
    wn_ref conv;                            /* [streams * width][taps], the oldest tap first */
    int streams, width, taps, dilation;
    float epsilon;
    size_t history; /* [(taps - 1) * dilation][streams * width] */
} wn_ngram_mix_op;

/* ---- Gated delta net ---- */

/* [q | k | v] = silu(causal convolution of qkv);  q and k are divided by sqrt(sum of squares + 1e-6), q by sqrt(dim)
 * too. Value head j uses key head j mod key_heads:  S *= exp(rate * softplus(alpha + rate_bias)); S += k (sigmoid(beta)
 * (v - S^T k))^T;  out = N(S^T q; gain) * (sigmoid or silu)(gate). */
typedef struct wn_delta_net_op {
    wn_ref qkv;             /* [2 * key_heads + value_heads][dim]: the "channels" */
    wn_ref gate, out;       /* [value_heads][dim] */
    wn_ref alpha, beta;     /* [value_heads] */
    wn_ref conv;            /* [channels][taps], the oldest tap first */
    wn_ref rate, rate_bias; /* [value_heads]; rates are negative */
    wn_ref gain;            /* [dim] */
    int key_heads, value_heads, dim, taps;
    bool sigmoid_gate;
    float epsilon;
    size_t history; /* [taps - 1][channels] */
    size_t matrix;  /* S in the fixed state: float32 [value_heads][dim of k][dim of v] */
} wn_delta_net_op;

/* ---- Attention ---- */

/* What is done to each head of a query or key: N(head; gain), then rotation. The angle of pair i is the float32 product
 * position * frequencies[i], and can be large. */
typedef struct wn_head_prep {
    wn_ref gain; /* optional, [dim] */
    float epsilon;
    wn_ref frequencies; /* [pairs] */
    int pairs;          /* may be 0 */
    bool adjacent;      /* pair i is (2i, 2i + 1), not (i, i + pairs) */
} wn_head_prep;

/* Writes each row's cell. */
typedef struct wn_append_kv_op {
    wn_ref k, v; /* [kv.heads][kv.dim] */
    wn_head_prep prep;
    wn_kv_layout kv;
} wn_append_kv_op;

/* A row that ends a block writes the block's key: the mean of its rows' keys, prepared at its first position. */
typedef struct wn_append_index_op {
    wn_ref k; /* [index.dim] */
    wn_head_prep prep;
    wn_index_layout index;
    size_t history; /* [index.block - 1][index.dim] */
} wn_append_index_op;

/* A row sees (position + 1) / index.block whole blocks. score = sum over heads of relu(q . key); the best `top` are
 * kept, and the lower index wins a tie. Queries may be rounded to the keys' type. Scratch must not grow with rows *
 * context. */
typedef struct wn_select_blocks_op {
    wn_ref q; /* [heads][index.dim] */
    int heads, top;
    wn_head_prep prep;
    wn_index_layout index;
    wn_ref blocks; /* int32 [top], ascending, then -1 as padding */
    wn_ref scores; /* optional, for checks: [step.context / index.block], of which those seen are written */
} wn_select_blocks_op;

/* softmax(q . k / sqrt(dim)) v over cells that append_kv has written. Query head h uses cache head
 * h / (heads / kv.heads). The cells are all those up to the row's own or, given `blocks`, those of the listed blocks
 * and the (position + 1) mod block cells after the last whole block. */
typedef struct wn_attend_op {
    wn_ref q; /* [heads][dim]; if gated, [heads][q | gate], and the result is scaled by sigmoid(gate) */
    int heads;
    bool gated;
    wn_head_prep prep;
    wn_kv_layout kv;
    wn_ref blocks; /* optional, as select_blocks leaves it */
    int top, block;
    wn_ref out; /* [heads][dim] */
} wn_attend_op;

/* ---- Attention over latent rows ----
 *
 * Rotation takes `frequencies` [rotated / 2], with angles as in wn_head_prep. A latent row is always used as it is
 * stored, in the step that makes it too. */

/* A row that ends a block writes the block's latent row. Channel by channel, it is the sum of the slots' values under
 * the softmax of their gate + bias[position mod block]; then N(.; gain), rotated to the block's first position, and
 * rounded. The slots are the block's tokens. With `overlap`, a token has two halves: the slots are the first halves of
 * the block before, if there is one, and the second halves of this block. */
typedef struct wn_compress_op {
    wn_ref values, gates; /* [width], which is dim, or twice that with `overlap` */
    wn_ref bias;          /* [latents.block][width] */
    wn_ref gain;          /* [dim] */
    float epsilon;
    wn_ref frequencies;
    bool overlap;
    wn_latent_layout latents;
    wn_ring ring; /* of float32 [values | gates]; it holds one block, or two with `overlap` */
} wn_compress_op;

/* As wn_select_blocks_op, with score = sum over heads of weights[h] * relu(q[h] . key), which may be negative.
 * Queries are rotated, and then rounded and narrowed as the keys were. */
typedef struct wn_select_latents_op {
    wn_ref q;       /* [heads][dim] */
    wn_ref weights; /* [heads] */
    int heads, top;
    wn_ref frequencies;
    wn_latent_layout keys;
    wn_ref blocks, scores;
} wn_select_latents_op;

/* The selection of both select ops by itself, so that it can be held to scores that differ in one bit. -0 equals 0. */
typedef struct wn_top_k_op {
    wn_ref scores; /* [width] */
    int width, top;
    wn_ref chosen; /* int32 [top], ascending, then -1 as padding */
} wn_top_k_op;

/* A token's latent row is N(kv; kv_gain), rotated and rounded; a head's query is N(q; 1), rotated. One softmax of
 * query . row / sqrt(dim) covers the last window.capacity tokens, the row's own included; the listed blocks or, with no
 * list, all (position + 1) / block of them; and the head's sink, a logit that has no row. The result is rotated back.
 */
typedef struct wn_attend_latents_op {
    wn_ref q, out;  /* [heads][dim] */
    wn_ref kv;      /* [dim] */
    wn_ref kv_gain; /* [dim] */
    wn_ref sinks;   /* [heads] */
    int heads;
    float epsilon;
    wn_ref frequencies;
    wn_latent_layout latents; /* its format is the window's too; a block of 0 means the window alone */
    wn_ring window;
    wn_ref blocks; /* optional, as select_latents leaves it */
    int top;
} wn_attend_latents_op;

/* ---- Experts ---- */

/* The `used` largest of router . x, the largest first and the lower index winning a tie, and their softmax. Choices
 * are valid and distinct whatever x holds, NaN included. */
typedef struct wn_route_op {
    wn_ref x; /* [router.cols] */
    wn_weight router;
    int used;
    wn_ref choices; /* int32 [used] */
    wn_ref shares;  /* [used] */

    /* DeepSeek's form, if `scale` is above 0: p = sqrt(softplus(router . x)). The choices are the largest p + bias, or
     * the token's row of `table`, which may repeat an expert. Shares are scale * p / (the choices' sum of p + 1e-20).
     */
    float scale;
    wn_ref bias;   /* optional, [router.rows] */
    wn_ref table;  /* optional, int32 [vocabulary][used], all valid */
    wn_ref tokens; /* int32, one a row */

    /* Absent if its gate has no rows: the shared expert, with the same x. A back end may run it beside the router. */
    wn_feed_forward_op shared;
} wn_route_op;

/* Where one expert's matrices are: each on a multiple of 16 bytes, if its size is such a multiple. With no `gate`, the
 * expert is left out. */
typedef struct wn_expert_slot {
    wn_address gate, up, down;
} wn_expert_slot;

/* The feed-forward of each choice whose expert has a slot; other outputs stay as they are. An output's bytes do not
 * depend on which other experts have slots. */
typedef struct wn_experts_op {
    wn_ref x;       /* [gate.cols] */
    wn_ref choices; /* int32 [used] */
    wn_ref slots;   /* wn_expert_slot[experts], for the whole step */
    int experts, used;
    wn_weight gate, up, down; /* one expert's shapes and types; their `data` is absent */
    wn_ref out;               /* [used][down.rows] */
    float limit;              /* as in wn_feed_forward_op */
    bool only_summed;         /* `out` goes to a sum_experts that says so too. In a prompt it may then be bf16 */
} wn_experts_op;

/* y += shares[i] * outputs[i], in the order of choice. */
typedef struct wn_sum_experts_op {
    wn_ref outputs; /* [used][width] */
    wn_ref shares;  /* [used] */
    int used, width;
    wn_ref y;         /* [width] */
    bool only_summed; /* as in the wn_experts_op that made the outputs */
} wn_sum_experts_op;

typedef struct wn_ops {
    void (*embed)(const wn_step *step, const wn_embed_op *op);
    void (*norm)(const wn_step *step, const wn_norm_op *op);
    void (*project)(const wn_step *step, const wn_project_op *op);
    void (*feed_forward)(const wn_step *step, const wn_feed_forward_op *op);
    void (*hyper_write)(const wn_step *step, const wn_hyper_write_op *op);
    void (*hyper_read)(const wn_step *step, const wn_hyper_read_op *op);
    void (*manifold_write)(const wn_step *step, const wn_manifold_write_op *op);
    void (*manifold_read)(const wn_step *step, const wn_manifold_read_op *op);
    void (*ngram_mix)(const wn_step *step, const wn_ngram_mix_op *op);
    void (*delta_net)(const wn_step *step, const wn_delta_net_op *op);
    void (*append_kv)(const wn_step *step, const wn_append_kv_op *op);
    void (*append_index)(const wn_step *step, const wn_append_index_op *op);
    void (*select_blocks)(const wn_step *step, const wn_select_blocks_op *op);
    void (*attend)(const wn_step *step, const wn_attend_op *op);
    void (*compress)(const wn_step *step, const wn_compress_op *op);
    void (*select_latents)(const wn_step *step, const wn_select_latents_op *op);
    void (*top_k)(const wn_step *step, const wn_top_k_op *op);
    void (*attend_latents)(const wn_step *step, const wn_attend_latents_op *op);
    void (*route)(const wn_step *step, const wn_route_op *op);
    void (*experts)(const wn_step *step, const wn_experts_op *op);
    void (*sum_experts)(const wn_step *step, const wn_sum_experts_op *op);
} wn_ops;

/* Every op, in the order of wn_ops. */
#define WN_EACH_OP(X) \
    X(embed)          \
    X(norm)           \
    X(project)        \
    X(feed_forward)   \
    X(hyper_write)    \
    X(hyper_read)     \
    X(manifold_write) \
    X(manifold_read)  \
    X(ngram_mix)      \
    X(delta_net)      \
    X(append_kv)      \
    X(append_index)   \
    X(select_blocks)  \
    X(attend)         \
    X(compress)       \
    X(select_latents) \
    X(top_k)          \
    X(attend_latents) \
    X(route)          \
    X(experts)        \
    X(sum_experts)

#define WN_OP_ID(name) WN_OP_##name,
typedef enum wn_op_id { WN_EACH_OP(WN_OP_ID) WN_OP_COUNT } wn_op_id;
#undef WN_OP_ID

#endif
