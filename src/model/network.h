/* A network: a file's tensors bound to a family's forward pass. It says what must be in memory; the engine puts it
 * there. */
#ifndef WN_MODEL_NETWORK_H
#define WN_MODEL_NETWORK_H

#include "backend/backend.h"
#include "format/gguf.h"

enum { WN_MAX_LAYERS = 512, WN_MAX_LOOKUPS = 64, WN_MAX_FIGURES = 24, WN_MAX_HEAD_TAPS = 4 };

typedef struct wn_network wn_network;

/* Consecutive rows of a tensor. */
typedef struct wn_slice {
    const wn_tensor *tensor;
    size_t first, rows;
} wn_slice;

static inline size_t wn_slice_bytes(wn_slice slice) {
    return slice.rows * slice.tensor->row_bytes;
}

typedef enum wn_use {
    WN_USE_MATRIX,    /* multiplied with every token */
    WN_USE_HEAD,      /* multiplied only where logits are wanted */
    WN_USE_EMBEDDING, /* one row a token */
    WN_USE_VECTOR,    /* wanted as float32, whatever the file has */
} wn_use;

/* Data that every token may need. The engine finds it a place, and stores the handle in `home`. */
typedef struct wn_dense {
    wn_use use;
    wn_slice slice;      /* it has no tensor when... */
    const float *values; /* ...this vector was computed */
    size_t bytes;        /* in its place */
    size_t skipped;      /* of each row, if `bytes` leave room only for some of a matrix's columns */
    wn_ref *home;
    int layer; /* in the whole model, or -1 */
} wn_dense;

static inline bool wn_dense_is_cut(const wn_dense *dense) {
    return dense->use != WN_USE_VECTOR && dense->bytes < wn_slice_bytes(dense->slice);
}

/* One matrix of every expert of a layer: expert e's is `slice`, moved on by e * stride rows. */
typedef struct wn_expert_matrix {
    wn_slice slice;
    size_t stride;
} wn_expert_matrix;

enum { WN_EXPERT_GATE, WN_EXPERT_UP, WN_EXPERT_DOWN, WN_EXPERT_MATRICES };

/* A table too large for the device. The host gathers each token's rows, which follow from the tokens alone. */
typedef struct wn_lookup {
    const wn_tensor *table; /* or NULL */
    int count;              /* rows a token */
    void (*choose)(const wn_network *network, const winnow_token *tokens, int position, size_t *rows);
    int layer; /* that reads them, in the whole model */
} wn_lookup;

/* The engine's part in a mixture of experts. */
typedef struct wn_provider {
    /* Right after routing, so that experts can travel while the shared one computes. It may change `op`. `forecast` is
     * optional: the choices that the next layer's router makes from this layer's input. */
    void (*routed)(void *context, const wn_step *step, int layer, wn_experts_op *op, wn_ref forecast);

    /* Runs `op` for all its choices, in as many parts as it likes. */
    void (*compute)(void *context, const wn_step *step, int layer, const wn_experts_op *op);
    void *context;
    bool wants_forecasts;
} wn_provider;

/* Asks for a copy of the residual after a layer. */
typedef struct wn_tap {
    int layer;
    wn_ref out; /* [rows][residual_width] */
} wn_tap;

typedef struct wn_pass {
    wn_step step;
    int first_layer, end_layer;
    wn_ref residual; /* [rows][residual_width]: made from the tokens if first_layer is 0, else given; then updated */
    wn_ref tokens;   /* int32 [rows] */
    wn_ref lookups;  /* [rows][lookup.count] packed rows of lookup.table */
    wn_provider provider;
    const wn_tap *taps;
    int tap_count;
    int *next_layer; /* optional: follows the pass, as it issues its ops */
} wn_pass;

/* One step of drafting, for several sequences at once. Its pass is a decode step on a private copy of the head's part
 * of each fixed state, and its residual is [sequences][memory_width], which lasts from one depth to the next.
 *
 * At depth 0, each sequence has a run of `block` rows from the position of its next token: that token, then fillers.
 * At each later depth it has one row, a position further on, whose token is the draft before. */
typedef struct wn_draft {
    int depth, sequences;
    wn_ref lone_rows; /* the step's rows once more, each as a run of its own that saves nothing */
    int vocabulary;   /* only so many of the first tokens are candidates */
    wn_ref logits;    /* [sequences][vocabulary]: for the draft of this depth */
} wn_draft;

/* A draft head: layers after the trunk's, which guess the tokens to come. Its state lies after the trunk's, in the
 * fixed state and in each page. At any position it depends on no later token, so it is shared, saved and rewound with
 * the rest. Its experts are those of the layers from network.layers on. */
typedef struct wn_draft_head {
    const char *kind; /* for people; NULL if there is no head */
    int layers;
    int most_drafts; /* 0 if each draft leads to another */
    int block;
    winnow_token filler;
    int memory_width;

    /* A head that lags takes each token with the residual of the token before it, zeros for the first. The engine
     * carries that in the fixed state, at `carried`. It is what `follow` gets, and what a draft's memory starts as. */
    bool lags;
    size_t carried;
    int taps[WN_MAX_HEAD_TAPS], tap_count; /* layers before the last whose residuals `follow` gets too */

    /* Adds a step of the trunk to the head's state. The pass has that step's rows and tokens, the last layer's residual
     * and the taps, in order. Only a head that lags may write to the residual. */
    void (*follow)(const wn_network *network, const wn_pass *pass);
    void (*draft)(const wn_network *network, const wn_pass *pass, const wn_draft *draft);
} wn_draft_head;

/* A number that describes the geometry to people. */
typedef struct wn_figure {
    const char *name;
    int value;
} wn_figure;

/* A network's totals without its draft head. */
typedef struct wn_trunk {
    size_t state_bytes, page_bytes, dense_count;
} wn_trunk;

/* The first member of each family's own struct. */
struct wn_network {
    const char *architecture;
    int layers, vocabulary, context, residual_width;
    size_t state_bytes, page_bytes;

    /* A part of a model has so many layers before and after its own. To the engine it is a network like any other,
     * whose layers count from 0; but only the first part has an embedding, and only the last a head. */
    int first_layer, later_layers;
    wn_dense unused_embedding; /* which a draft head would need */

    wn_dense *dense;
    size_t dense_count, dense_capacity;
    int experts, experts_used; /* in each layer; 0 in a dense model */
    wn_expert_matrix expert_matrices[WN_MAX_LAYERS][WN_EXPERT_MATRICES];
    wn_lookup lookup;
    wn_figure figures[WN_MAX_FIGURES];
    int figure_count;

    wn_draft_head drafts;
    wn_trunk trunk;

    void (*forward)(const wn_network *network, const wn_pass *pass);

    /* From [rows][residual_width] after the last layer to [rows][vocabulary]. Uses no row table. `echo` is as in
     * wn_project_op. */
    void (*head)(const wn_network *network, wn_step step, wn_ref residual, wn_ref logits, wn_ref echo);
};

/* Checks the geometry and every tensor's shape; reads no weights. `gguf` must outlive the result. */
wn_network *wn_network_bind(const wn_gguf *gguf, wn_cache_type cache, const char *disable, winnow_error *error);
void wn_network_free(wn_network *network);

/* The same for the layers from `first` to before `end`. An `end` of 0 means all that follow. */
wn_network *wn_network_bind_part(const wn_gguf *gguf, wn_cache_type cache, const char *disable, int first, int end,
                                 winnow_error *error);

/* Binds the draft head in `gguf`, which is the network's own file or one beside it. It is no failure if there is none.
 */
bool wn_network_add_drafts(wn_network *network, const wn_gguf *gguf, wn_cache_type cache, const char *disable,
                           winnow_error *error);
void wn_network_drop_drafts(wn_network *network);

static inline wn_slice wn_expert_slice(const wn_network *network, int layer, int expert, int matrix) {
    const wn_expert_matrix *all = &network->expert_matrices[layer][matrix];
    return (wn_slice){all->slice.tensor, all->slice.first + expert * all->stride, all->slice.rows};
}

/* What one token costs in the weights alone: attention and recurrent state are left out. */
typedef struct wn_cost {
    double decode_bytes, prompt_flops;
} wn_cost;

wn_cost wn_network_cost(const wn_network *network);

/* For forward passes: room for an activation, which lasts as long as this copy of the step. */
static inline wn_ref wn_activation(wn_step *step, size_t width) {
    return wn_scratch_take_ref(step, step->rows * width * sizeof(float));
}

#endif
