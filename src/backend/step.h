/* What every op is given: handles to memory, the batch of rows, and the layout of a sequence's state. */
#ifndef WN_BACKEND_STEP_H
#define WN_BACKEND_STEP_H

#include "format/types.h"

WN_BEGIN_C

typedef struct wn_backend wn_backend;

/* ---- Memory ---- */

/* A place as the back end's kernels see it. Tables in device memory hold these. 0 is no place. */
typedef uint64_t wn_address;

/* Activations, vectors, pages, parts of the state and copied weights all start at a multiple of this, and a buffer
 * that a back end allocated may be read up to the next multiple. Mapped weights promise neither. */
#define WN_ALIGN 256

typedef enum wn_memory {
    WN_MEMORY_DEVICE,
    WN_MEMORY_STAGING, /* RAM that the device copies from and to at full speed */
    WN_MEMORY_MAPPED,  /* the caller's read-only memory, used in place */
} wn_memory;

typedef struct wn_buffer {
    wn_memory kind;
    size_t bytes;
    wn_address address;
    uint8_t *host; /* NULL where the host cannot reach it */
} wn_buffer;

/* A handle. An optional one is absent when it has no buffer. */
typedef struct wn_ref {
    const wn_buffer *buffer;
    size_t offset;
} wn_ref;

static inline wn_ref wn_ref_at(wn_ref ref, size_t bytes) {
    ref.offset += bytes;
    return ref;
}

static inline wn_address wn_ref_address(wn_ref ref) {
    return ref.buffer ? ref.buffer->address + ref.offset : 0;
}

/* For back ends whose addresses are pointers. */
WN_INLINE void *wn_pointer(wn_address address) {
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}

static inline void *wn_ref_pointer(wn_ref ref) {
    return wn_pointer(wn_ref_address(ref));
}

/* A matrix in the file's own packing. `cols` is a multiple of 32; it may end inside a block, and rows may be padded. */
typedef struct wn_weight {
    wn_ref data;
    wn_type type;
    int rows, cols;
    size_t row_bytes;
} wn_weight;

/* ---- State ----
 *
 * A sequence has a fixed-size state, all zeros at first, and a table of pages for the rows that only grow. Ops get
 * their parts of each as byte offsets. What a page holds for positions not yet written is arbitrary, NaN included.
 *
 * A "history" is a part of the fixed state: the last few rows of some input, as float32, the oldest first. */

#define WN_PAGE_TOKENS 256

typedef enum wn_cache_type { WN_CACHE_F32, WN_CACHE_F16, WN_CACHE_INT8 } wn_cache_type;

/* Values that share a scale in an int8 cache: scale = f16(max |value| / 127), code = round(value / scale). */
#define WN_INT8_GROUP 32

/* One layer's keys, or its values, within a page: [heads][WN_PAGE_TOKENS][dim]. An int8 plane goes on with f16 scales,
 * [heads][WN_PAGE_TOKENS][dim / WN_INT8_GROUP]. Narrowing to f16 saturates. */
typedef struct wn_kv_layout {
    wn_cache_type type;
    int heads, dim;
    size_t keys, values; /* the planes' offsets */
} wn_kv_layout;

WN_INLINE size_t wn_cache_value_bytes(wn_cache_type type) {
    return type == WN_CACHE_F32 ? 4 : type == WN_CACHE_F16 ? 2 : 1;
}

/* These three count from the start of a plane. */
WN_INLINE size_t wn_kv_cell(const wn_kv_layout *kv, int head, int position) {
    return (size_t)(head * WN_PAGE_TOKENS + position % WN_PAGE_TOKENS) * kv->dim * wn_cache_value_bytes(kv->type);
}

WN_INLINE size_t wn_kv_scales(const wn_kv_layout *kv, int head, int position) {
    return wn_kv_cell(kv, kv->heads, 0) + wn_kv_cell(kv, head, position) / WN_INT8_GROUP * 2;
}

WN_INLINE size_t wn_kv_plane_bytes(const wn_kv_layout *kv) {
    return kv->type == WN_CACHE_INT8 ? wn_kv_scales(kv, kv->heads, 0) : wn_kv_cell(kv, kv->heads, 0);
}

/* One layer's index keys within a page, one for each block of tokens: [WN_PAGE_TOKENS / block][dim], f32 or f16. */
typedef struct wn_index_layout {
    wn_cache_type type;
    int block, dim;
    size_t keys;
} wn_index_layout;

/* From the start of the page that holds position index * block. */
WN_INLINE size_t wn_index_key(const wn_index_layout *layout, int index) {
    size_t key_bytes = layout->dim * wn_cache_value_bytes(layout->type);
    return layout->keys + (size_t)(index % (WN_PAGE_TOKENS / layout->block)) * key_bytes;
}

/* ---- Steps ---- */

/* One token of a step, in device memory. A sequence's rows are adjacent and in order: a "run".
 *
 * No op changes `state` unless `save` points there. Normally the last row of a run saves over its own state. Any
 * other row may save elsewhere, which makes a checkpoint; and a run that saves each row elsewhere lets the caller
 * commit as many of them as it likes afterwards. Saving never changes any other result. */
typedef struct wn_row {
    wn_address state; /* the sequence's fixed state before the run */
    wn_address save;  /* where the fixed state after this row goes, or 0 */
    wn_address pages; /* wn_address[]: the page of position p is entry p / WN_PAGE_TOKENS */
    int32_t position;
    int32_t behind; /* rows of the same run before this one */
} wn_row;

WN_INLINE uint8_t *wn_row_page(const wn_row *row, int position) {
    return (uint8_t *)wn_pointer(((const wn_address *)wn_pointer(row->pages))[position / WN_PAGE_TOKENS]);
}

#define WN_DECODE_ROWS 64

/* A decode step has up to WN_DECODE_ROWS rows of any sequences. A row's bytes depend on that row and its sequence
 * alone: not on the other rows, their number, or `context`. It may be recorded and replayed with another row table. A
 * prompt step is one run of any length, and is never recorded. */
typedef enum wn_step_kind { WN_STEP_DECODE, WN_STEP_PROMPT } wn_step_kind;

typedef struct wn_step {
    wn_backend *backend;
    wn_step_kind kind;
    int rows;
    wn_ref row_table;   /* wn_row[rows] */
    int first_position; /* prompt steps only */
    int context;        /* every position is below this */

    /* An op's private memory, with arbitrary contents. */
    wn_ref scratch;
    size_t scratch_used, scratch_limit;

    /* Set in a rehearsal, where no buffer has memory yet. An op then only takes its scratch, which raises this figure,
     * or refuses its parameters. The planner rehearses the largest steps: a smaller one must not need more. */
    size_t *scratch_peak;
} wn_step;

/* An op takes scratch from its own copy of the step, and hands that copy to the ops that it calls:
 *
 *     wn_step step = *caller;
 *     float *scores = wn_scratch_take(&step, bytes);
 *     if (!wn_step_proceed(&step)) return;
 */
void *wn_scratch_take(wn_step *step, size_t bytes);
wn_ref wn_scratch_take_ref(wn_step *step, size_t bytes);

/* False in a rehearsal, and once the back end has failed. */
bool wn_step_proceed(const wn_step *step);

WN_END_C

#endif
