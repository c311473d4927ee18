/* The engine: one network on one back end, the owner of all its memory, and the steps that run on it. */
#ifndef WN_ENGINE_ENGINE_H
#define WN_ENGINE_ENGINE_H

#include "engine/model.h"
#include "engine/plan.h"
#include "engine/routing.h"
#include "model/network.h"

/* The numbers below a limit that are free. */
typedef struct wn_free_list {
    int *items;
    int count;
} wn_free_list;

#define WN_NO_STATE (-1)

enum { WN_DEFAULT_DRAFTS = 4, WN_MOST_DRAFTS = 15 }; /* a pass, for one sequence */

struct winnow_sequence {
    winnow_model *model; /* NULL while nobody has this sequence */
    int index;
    int length;
    int state;
    winnow_token *tokens; /* [plan.context] */
    int *pages;           /* [page_count] */
    int page_count;
    float *logits; /* [vocabulary] */
    bool has_logits;
    uint32_t stream; /* of synthetic routing: the index, until the state comes from another sequence */
    uint64_t origin; /* see stages/stages.h; 0 in a single process */
};

enum { WN_MAX_CHUNK = 32768, WN_MAX_ANNEXES = 4 };

/* How a step gets its experts from a cache. */
typedef enum wn_expert_way {
    WN_EXPERTS_IN_WAVES, /* the host sees each layer's routing; and for resident experts */
    WN_EXPERTS_FORECAST, /* the same, and the pass runs each next layer's router early */
    WN_EXPERTS_FETCHED,  /* the device takes them from RAM by itself */
    WN_EXPERT_WAYS
} wn_expert_way;

typedef struct wn_experts wn_experts;
typedef struct wn_head_recordings wn_head_recordings;
typedef struct wn_lookups wn_lookups;
typedef struct wn_prefixes wn_prefixes;
typedef struct wn_profile wn_profile;
typedef struct wn_stages wn_stages;
typedef struct wn_stretch wn_stretch;

struct wn_engine {
    wn_pool *pool;
    wn_backend *backend;
    wn_network *network;
    wn_plan plan;
    bool synthetic_routing;
    wn_routing *routing; /* if that is so, once loaded */
    bool loaded;
    wn_profile *profile; /* or NULL */
    wn_stages *stages;   /* NULL in a single process */

    /* Weights. A matrix that the device can use where the file is mapped has a buffer in `mapped`. */
    wn_buffer dense, experts, expert_table;
    wn_buffer embedding; /* in RAM, where a GPU is short of memory */
    wn_buffer *mapped;
    size_t mapped_count;
    wn_lookups *lookups; /* or NULL */
    wn_experts *cache;   /* or NULL */

    /* States, pages, scratch and the cache's slots: see arena.h. */
    wn_buffer arena, annexes[WN_MAX_ANNEXES];
    bool *pages_taken; /* [plan.pages] */
    int pages_in_use;
    bool *states_claimed; /* [plan.states] */
    int drafting;         /* steps for which free states stay claimed */

    /* Sequences. */
    wn_buffer page_tables, staged_page_tables;
    wn_free_list free_states;
    winnow_sequence *sequences;
    int *page_users;    /* [plan.pages]: how many sequences share each */
    int sequence_pages; /* those that have any */
    wn_prefixes *prefixes;

    /* Steps. */
    wn_buffer inputs, logits, peaks;
    wn_stretch *recordings[WN_EXPERT_WAYS][WN_DECODE_ROWS]; /* by the number of rows less one */
    wn_head_recordings *head_recordings;                    /* or NULL */
};

/* Opens the device, binds the network and plans the memory. Reads no weights. `spare_states` are for checkpoints. */
wn_engine *wn_engine_new(const wn_gguf *gguf, const winnow_options *options, int spare_states, winnow_error *error);

/* Allocates what was planned. A plan that does not fit fails only here, so that it can be shown. */
bool wn_engine_allocate(wn_engine *engine, const wn_gguf *gguf, const winnow_options *options, winnow_error *error);

/* Loads the weights, unless that has been done. */
bool wn_model_load(winnow_model *model, const winnow_monitor *monitor, winnow_error *error);

/* For before and after a step: fails if a file has shrunk or failed under its mapping, which then gave zeros. */
bool wn_model_check(const winnow_model *model, winnow_error *error);
void wn_engine_free(wn_engine *engine);

/* As winnow_model_open, for a model that is already a wn_gguf, which it takes over even on failure. */
winnow_model *wn_model_new(wn_gguf *gguf, const winnow_options *options, int spare_states,
                           const winnow_monitor *monitor, winnow_error *error);

/* ---- The engine's parts ---- */

/* weights.c: gives every weight a handle, and sizes the buffers. */
bool wn_weights_place(wn_engine *engine, winnow_error *error);
bool wn_weights_stay_mapped(const wn_engine *engine, const wn_tensor *tensor);

/* load.c: fills them, but for experts that the cache fetches. */
bool wn_weights_load(wn_engine *engine, const winnow_monitor *monitor, winnow_error *error);

/* The staging memory that wn_weights_load holds while it runs. */
#define WN_LOAD_STAGING ((size_t)128 << 20)

/* state.c */
bool wn_sequences_create(wn_engine *engine, winnow_error *error);
void wn_sequences_destroy(wn_engine *engine);

static inline size_t wn_page_table_bytes(int context) {
    return WN_ROUND_UP(WN_CEIL_DIV((size_t)context, WN_PAGE_TOKENS) * sizeof(wn_address), WN_ALIGN);
}

#endif
