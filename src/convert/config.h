/* What config.json says of a model, checked, and the GGUF keys that say the same. */
#ifndef WN_CONVERT_CONFIG_H
#define WN_CONVERT_CONFIG_H

#include "convert/json.h"
#include "format/gguf.h"

enum { WN_CONFIG_MAX_LAYERS = 512, WN_CONFIG_MAX_SIZE = 1 << 24 };

/* A family is a set of these, and every size, key and tensor belongs to one. */
typedef enum wn_feature {
    WN_HAS_TRUNK = 1 << 0,
    WN_HAS_LLAMA = 1 << 1,   /* plain attention and gains */
    WN_HAS_HYBRID = 1 << 2,  /* gated delta net between gated attention; gains stored less 1 */
    WN_HAS_QWEN35 = 1 << 3,  /* one residual stream, with norms */
    WN_HAS_QWEN4 = 1 << 4,   /* hyper-connections, the indexer and the n-gram table */
    WN_HAS_DENSE = 1 << 5,   /* one feed-forward network */
    WN_HAS_EXPERTS = 1 << 6, /* routed experts and a shared one */
} wn_feature;

typedef enum wn_dim {
    WN_DIM_ONE,
    /* Read from the file. */
    WN_DIM_LAYERS,
    WN_DIM_CONTEXT,
    WN_DIM_VOCABULARY,
    WN_DIM_WIDTH,
    WN_DIM_HEADS,
    WN_DIM_KV_HEADS,
    WN_DIM_HEAD,
    WN_DIM_FFN,
    WN_DIM_EXPERTS,
    WN_DIM_CHOSEN,
    WN_DIM_EXPERT_FFN,
    WN_DIM_SHARED_FFN,
    WN_DIM_DELTA_CONV,
    WN_DIM_DELTA_KEY_HEADS,
    WN_DIM_DELTA_HEADS,
    WN_DIM_DELTA_KEY_HEAD,
    WN_DIM_DELTA_HEAD,
    WN_DIM_STREAMS,
    WN_DIM_LOW_RANK,
    WN_DIM_INDEX_HEADS,
    WN_DIM_INDEX_HEAD,
    WN_DIM_INDEX_BUDGET,
    WN_DIM_INDEX_BLOCK,
    WN_DIM_NGRAM,
    WN_DIM_HEADS_PER_NGRAM,
    WN_DIM_NGRAM_WIDTH,
    WN_DIM_NGRAM_CONV,
    /* Derived. */
    WN_DIM_ROTARY,
    WN_DIM_QUERIES,
    WN_DIM_GATED_QUERIES,
    WN_DIM_KEYS,
    WN_DIM_DELTA_VALUES,
    WN_DIM_DELTA_QKV,
    WN_DIM_RESIDUAL,
    WN_DIM_INDEX_QUERIES,
    WN_DIM_NGRAM_HEADS,
    WN_DIM_NGRAM_ROW,
    WN_DIM_COUNT
} wn_dim;

typedef struct wn_config {
    const char *architecture; /* GGUF's name */
    unsigned features;
    json_object *root, *text; /* the whole file, and its text model's part; borrowed */
    int64_t dim[WN_DIM_COUNT];
    bool recurrent[WN_CONFIG_MAX_LAYERS];
    bool tied; /* the embedding may serve as the output head */
    double epsilon, rope_base;
    int32_t rope_sections[4];
    int64_t ngram_layer, ngram_eos; /* the layer counts from 0, and is -1 where there is none */
} wn_config;

bool wn_config_read(wn_config *config, json_object *root, winnow_error *error);
void wn_config_write(const wn_config *config, wn_gguf *gguf);

#endif
