/* What the expert cache's files share. */
#ifndef WN_ENGINE_EXPERTS_PARTS_H
#define WN_ENGINE_EXPERTS_PARTS_H

#include <pthread.h>

#include "base/buffer.h"
#include "engine/experts/cpu_share.h"
#include "engine/experts/experts.h"
#include "engine/experts/pinned.h"
#include "engine/experts/store.h"
#include "engine/report.h"

enum { WN_WAVE_TABLES = 8, WN_MOST_FORECASTS = 4, WN_MOST_SPARES = 1024 };

/* What it costs a layer to stop for the host, where the device could fetch by itself. */
#define WN_HOST_TURN_SECONDS 25e-6

/* Staging memory through which a layer's routing reaches the host, and its slots the device. */
typedef struct wn_exchange {
    wn_buffer buffer;
    wn_ref choices, forecast; /* int32 [rows][used] */
    wn_ref x, outputs;        /* for the CPU's share: [wn_cpu_share_choices][width] */

    /* Of wn_expert_slot [experts]. A layer's early waves use the first ones in turn. Its last has one that never moves,
     * so that sending it can be recorded; the next routing shows that it has been read. */
    wn_ref tables[WN_WAVE_TABLES], last_table;
    wn_ticket table_users[WN_WAVE_TABLES];
    unsigned waves;
    wn_ref directory; /* see fetch.c; only with a link */
} wn_exchange;

/* Running the next layer's router early costs time, so it goes on only while its guesses save more. */
typedef struct wn_forecasts {
    bool allowed, on;
    int steps; /* since the last verdict */
    int right, wrong;
    int fetched[WN_MOST_FORECASTS], count; /* for the layer to come */
} wn_forecasts;

/* Decode steps in which the device fetches by itself. */
typedef struct wn_fetching {
    bool allowed;
    int next_checked;     /* the expert whose arrival in RAM is awaited */
    uint64_t homes_as_of; /* store.ram.emptied, when the directory's homes were listed */
    double miss_rate;     /* of recent layers' choices; a repeated miss counts once */
    double waves_saving;  /* seconds that waves would save such a layer, but for the host's turn */
    wn_slot *spares[WN_MOST_SPARES];
} wn_fetching;

typedef struct wn_ranked {
    double score;
    int expert;
} wn_ranked;

/* Two walks down the experts, the best first, which fill slots that are free. */
typedef struct wn_refill {
    wn_ranked *ranking; /* [store.experts] */
    bool stale;         /* slots have come back since the ranking */
    int next_upload, next_read[WN_SLOT_SIZES];
    int quota;      /* transfers that fit between two layers of a decode step, as far as is known */
    wn_ticket last; /* of those */
} wn_refill;

/* The CPU's share of a layer. */
typedef struct wn_cpu_job {
    wn_expert_slot table[WN_MAX_EXPERTS];
    int32_t choices[WN_DECODE_ROWS * WN_MAX_EXPERTS_USED];
    int places[WN_DECODE_ROWS * WN_MAX_EXPERTS_USED], count; /* of those, among the step's */
    wn_ticket inputs;                                        /* of a prompt */
} wn_cpu_job;

/* The layer that is being computed. */
typedef struct wn_layer_job {
    const wn_step *step;
    const wn_experts_op *op;
    int layer;
    int counts[WN_MAX_EXPERTS]; /* choices, by the expert's number within the layer; zeros between layers */
    int wanted[WN_MAX_EXPERTS]; /* hits, then misses, then the CPU's share */
    int hits, count, cpu_count; /* `count` leaves that share out */
    int arriving;               /* of the misses, at the routing */
    int asked;                  /* the wanted experts below this are on their way */
    bool from_disk;
    wn_slot *wave[WN_MAX_EXPERTS];
    int held;
    wn_cpu_job on_cpu;
    int32_t forecast[WN_DECODE_ROWS * WN_MAX_EXPERTS_USED];
} wn_layer_job;

struct wn_experts {
    wn_engine *engine;
    wn_store store;
    wn_pinned *pinned;       /* the memory of store.ram */
    wn_cpu_share *cpu_share; /* or NULL */
    bool shares_prompts, guesses_prompts;
    int guesses; /* that fit between two layers of a short prompt, as far as is known */
    wn_exchange exchange;
    wn_forecasts forecasts;
    wn_fetching fetching;
    wn_refill refill;
    double pinned_rate, pageable_rate; /* of the link, in bytes a second */
    int spare_slots;                   /* kept free, so that a miss waits for no eviction */

    double clock; /* what one use now scores */
    float *uses;  /* [store.experts]: for the hot set, without decay */
    wn_string hot_set;

    /* Of the step that runs. */
    int first_layer, end_layer;
    wn_layer_job job;
    int asked_ahead; /* a long prompt has asked for the experts below this one */

    wn_expert_report counts, published;
    pthread_mutex_t publishing;
};

/* refill.c: `rank` puts the best first. `upload` returns how many transfers it began, `read` whether any is under way.
 */
void wn_rank(wn_ranked *ranking, int count);
int wn_refill_upload(wn_experts *cache, int most);
bool wn_refill_read(wn_experts *cache);

/* hot_set.c: a file that is missing, damaged or cannot be written costs only speed. */
void wn_hot_set_load(wn_experts *cache, const wn_gguf *gguf, const char *folder);
void wn_hot_set_save(const wn_experts *cache);

/* usage.c: `note` expects the experts of the job's choices, which it has counted, and scores a prompt's. A token's are
 * scored one by one as they are released, when the device no longer waits. */
void wn_usage_begin(wn_experts *cache, const wn_step *step);
void wn_usage_note(wn_experts *cache, const int32_t *choices);
void wn_usage_score(wn_experts *cache, int expert);

/* Scores `count` choices, which weigh so much after fading, and expects nothing. */
void wn_usage_add(wn_experts *cache, int expert, int count, double weight);

/* fetch.c: `possible` says whether RAM is ready for it; `begin` whether this step does it, and then prepares that.
 * Every layer of a decode step is noted, whichever way it runs. */
void wn_fetch_open(wn_experts *cache, bool allowed);
bool wn_fetch_possible(wn_experts *cache);
bool wn_fetch_begin(wn_experts *cache, const wn_step *step);
void wn_fetch_note(wn_experts *cache, const wn_step *step, int layer, int misses);

/* on_cpu.c: `choose` puts the CPU's share first among the misses that are `in_ram`, holds them, and counts them.
 * `begin` comes before the layer's waves, which the inputs would otherwise queue behind. */
bool wn_on_cpu_possible(const wn_experts *cache, const wn_step *step);
int wn_on_cpu_choose(wn_experts *cache, int *in_ram, int count);
void wn_on_cpu_begin(wn_experts *cache);
void wn_on_cpu_compute(wn_experts *cache);

/* ahead.c: what travels while the device computes other things. A prompt `streams` if all it lacks does. */
bool wn_ahead_streams(const wn_experts *cache, const wn_step *step);
void wn_ahead_begin(wn_experts *cache, const wn_step *step);
void wn_ahead_of_prompt(wn_experts *cache, const wn_step *step, int next_layer);

void wn_ahead_of_token(wn_experts *cache);

static inline void *wn_host_of(wn_ref ref) {
    return ref.buffer->host + ref.offset;
}

static inline bool wn_ram_is_pinned(const wn_experts *cache) {
    return cache->pinned && wn_pinned_settled(cache->pinned) && !wn_pinned_refused(cache->pinned);
}

static inline double wn_experts_link_rate(const wn_experts *cache) {
    return wn_ram_is_pinned(cache) ? cache->pinned_rate : cache->pageable_rate;
}

/* Slots of the device that are not lent, as far as RAM can feed them. */
static inline int wn_usable_slots(wn_store *store) {
    return WN_MIN(store->device.count - store->device.in_state[WN_SLOT_BORROWED], wn_store_lowest(store)->count);
}

#endif
