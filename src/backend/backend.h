/* A back end: a device, its memory, and its ops. It allocates when told, and frees nothing by itself. */
#ifndef WN_BACKEND_BACKEND_H
#define WN_BACKEND_BACKEND_H

#include "backend/chains.h"
#include "base/threads.h"

WN_BEGIN_C

typedef struct wn_backend_options {
    wn_pool *pool;       /* borrowed; may be NULL */
    bool precise;        /* float32 arithmetic throughout */
    const char *disable; /* rollback switches, separated by commas; may be NULL; read only while opening */
    int place;           /* among the processes of one job on this host, which take the GPUs in turn */
} wn_backend_options;

/* Ops and copies, recorded once to be replayed. */
typedef struct wn_recording wn_recording;

/* The most that the device can do, measured now. */
typedef struct wn_ceilings {
    double bytes_per_second; /* through its memory, reads and writes both counted */
    double flops;            /* in a large dense matrix product, on the units that prompts use */
} wn_ceilings;

typedef struct wn_device_calls {
    void (*close)(wn_backend *backend);
    uint64_t (*free_bytes)(wn_backend *backend);

    /* Gives memory to a buffer whose `kind` and `bytes` are set, and `host` too if it is mapped, which only a back
     * end with `shares_ram` is asked for. Contents are arbitrary. Releasing a buffer with no memory does nothing. */
    bool (*allocate)(wn_backend *backend, wn_buffer *buffer, winnow_error *error);
    void (*release)(wn_backend *backend, wn_buffer *buffer);

    /* In order with the ops. The host must leave staging memory alone until the next `wait`. */
    void (*copy)(wn_backend *backend, wn_ref to, wn_ref from, size_t bytes);
    void (*zero)(wn_backend *backend, wn_ref to, size_t bytes);

    /* Waits for all work; a failure goes to wn_backend_fail. Callers use wn_backend_wait. */
    void (*wait)(wn_backend *backend);

    /* Optional, for a device that gathers work before it starts any: starts it now, and does not wait. */
    void (*submit)(wn_backend *backend);

    /* Optional, all or none. Between `record` and `finish_recording`, ops and copies are kept and not run. */
    void (*record)(wn_backend *backend);
    wn_recording *(*finish_recording)(wn_backend *backend); /* NULL after a failure */
    void (*replay)(wn_backend *backend, wn_recording *recording);
    void (*discard)(wn_backend *backend, wn_recording *recording);

    /* Takes about a second, and at most 1 GiB for that time. */
    bool (*measure)(wn_backend *backend, wn_ceilings *ceilings, winnow_error *error);
} wn_device_calls;

/* Work in one lane is ordered; lanes run side by side. Ops, `copy` and `zero` are in the first, which alone is recorded
 * and alone is meant by `wait`. */
typedef enum wn_lane_id { WN_LANE_OPS, WN_LANE_IN, WN_LANE_OUT, WN_LANES } wn_lane_id;

/* A point in a lane's work. Marks rise from 1, and 0 has always been reached. */
typedef uint64_t wn_mark;

/* Whole words, between staging memory and the device's. */
typedef struct wn_span {
    wn_ref to, from;
    size_t bytes;
} wn_span;

enum { WN_FETCH_CHOICES = 128, WN_NO_SPARE = -1 };

typedef struct wn_fetched {
    int32_t expert, spare; /* the second is WN_NO_SPARE for a hit */
} wn_fetched;

/* The device brings in the experts that a layer chose and it lacks, with no help from the host. They take the spare
 * slots from `taken[0]` on, in the order in which they are first chosen. All handles are to the device's memory. */
typedef struct wn_fetch {
    wn_ref choices; /* int32 [count] */
    int count;      /* at most WN_FETCH_CHOICES */
    wn_ref places;  /* wn_address [experts]: its slot, or 0 */
    wn_ref homes;   /* wn_address [experts]: where it lies in pinned RAM */
    wn_ref spares;  /* wn_address [], of slots */
    size_t bytes;   /* of an expert; this and the addresses are multiples of WN_ALIGN */

    /* int32 [2]. The second is lowered to the first plus the misses, so the next layer reuses any spares past it. */
    wn_ref taken;

    wn_expert_slot offsets; /* of the matrices in a slot */
    wn_ref slots;           /* out: wn_expert_slot [experts], for the chosen ones alone */
    wn_ref log;             /* out: wn_fetched [count] */
} wn_fetch;

#define WN_PEAK_BLOCK 64

/* How a device with memory of its own moves weights while it computes. One that shares the RAM has none of these. */
typedef struct wn_link_calls {
    /* Makes the caller's page-aligned memory, named by `host` and `bytes`, a staging buffer. Any thread may pin. */
    bool (*pin)(wn_backend *backend, wn_buffer *buffer, winnow_error *error);
    void (*unpin)(wn_backend *backend, wn_buffer *buffer);

    /* Between staging memory and the device's, in WN_LANE_IN or WN_LANE_OUT. */
    void (*transfer)(wn_backend *backend, wn_lane_id lane, wn_ref to, wn_ref from, size_t bytes);

    wn_mark (*mark)(wn_backend *backend, wn_lane_id lane);
    void (*follow)(wn_backend *backend, wn_lane_id lane, wn_lane_id other,
                   wn_mark mark); /* for the lane's later work */

    /* The lane's last mark that has been reached, once that is `least` or more. A failure reaches them all. */
    wn_mark (*reached)(wn_backend *backend, wn_lane_id lane, wn_mark least);

    /* Small copies in the ops' lane, which never queue behind transfers. If they are announced, `receive` waits for
     * them and not for the ops after them. Each announcement, recorded or not, is received before the next one runs. */
    void (*relay)(wn_backend *backend, const wn_span *spans, int count, bool announce);
    void (*receive)(wn_backend *backend);

    /* In the ops' lane, and may be recorded: relays those entries of a table of wn_expert_slot that `choices`, which is
     * int32 [count] on the device, name. */
    void (*relay_chosen)(wn_backend *backend, wn_ref to, wn_ref from, wn_ref choices, int count);

    /* In the ops' lane, and may be recorded. */
    void (*fetch)(wn_backend *backend, const wn_fetch *fetch);

    /* Likewise, and optional. For float32 [rows][width], writes to staging memory the largest of each WN_PEAK_BLOCK
     * of a row, or NaN if any of those is not finite. */
    void (*find_peaks)(wn_backend *backend, wn_ref peaks, wn_ref from, int rows, int width);
} wn_link_calls;

/* The first member of each back end's own struct. */
struct wn_backend {
    wn_ops ops;
    wn_chain_calls chains;
    wn_device_calls device;
    wn_link_calls link;
    char description[160]; /* "NVIDIA H200 (CUDA, sm_90, 139.8 GiB)" */
    bool precise;
    bool shares_ram;      /* device memory is RAM, which the host can reach */
    int preferred_chunk;  /* prompt rows a step, given the memory */
    size_t buffer_limit;  /* the largest buffer; 0 if only the memory limits it */
    bool lost;            /* set with a failure that only a new process can get past */
    winnow_error failure; /* the first since the last wn_backend_wait */
};

/* For a `route` that runs its shared expert as an op of its own. */
static inline void wn_run_shared_expert(const wn_step *step, const wn_route_op *op) {
    if (op->shared.gate.rows) step->backend->ops.feed_forward(step, &op->shared);
}

/* An optional fast path, which --disable turns off. */
typedef struct wn_switch {
    const char *name;
    const char *meaning;
} wn_switch;

/* Those that mean the same on every device. */
extern const wn_switch wn_common_switches[];

typedef struct wn_backend_kind {
    const char *name;          /* as --device spells it */
    const wn_switch *switches; /* ends with {0} */
    wn_backend *(*open)(const wn_backend_options *options, winnow_error *error);
} wn_backend_kind;

extern const wn_backend_kind wn_reference_kind, wn_cpu_kind, wn_cuda_kind, wn_metal_kind;

/* The kinds in this build, the preferred one first, then NULL. The reference is not among them. */
const wn_backend_kind *const *wn_backend_kinds(void);

/* Refuses a list with a name that is no switch of this build. */
bool wn_check_switches(const char *list, winnow_error *error);

/* Refuses unknown switches. WINNOW_DEVICE_AUTO takes the first kind that opens, and logs why it passed a GPU over. */
wn_backend *wn_backend_open(winnow_device device, const wn_backend_options *options, winnow_error *error);
void wn_backend_close(wn_backend *backend);

/* Waits, then reports and clears the first failure. */
bool wn_backend_wait(wn_backend *backend, winnow_error *error);

/* For back ends. An op refuses what it cannot run with WINNOW_ERROR_UNSUPPORTED, in a rehearsal too. */
void wn_backend_fail(wn_backend *backend, winnow_status status, const char *format, ...) WN_PRINTF(3, 4);
bool wn_switched_off(const wn_backend_options *options, const char *name);

WN_END_C

#endif
