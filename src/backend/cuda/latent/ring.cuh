/* Saving a ring of the fixed state. A warp owns a "span" of one slot for a whole run, and takes the run's saves in
 * order: so the last row, which alone may overwrite the ring, does so after the others have copied it. A prompt has too
 * many rows for that, and its checkpoints go first, in a kernel of their own. */
#ifndef WN_BACKEND_CUDA_LATENT_RING_CUH
#define WN_BACKEND_CUDA_LATENT_RING_CUH

#include "backend/cuda/mixers.cuh"

/* A ring and the step's own rows for it, which may come in two equal parts. */
struct wn_ring_rows {
    wn_rows rows;
    bool one_run;
    wn_ring ring;
    const uint8_t *parts[2];
    int part_bytes, row_bytes; /* multiples of 16 */
};

enum { WN_RING_SPAN = WN_WARP * sizeof(uint4) };

static inline wn_ring_rows wn_ring_rows_of(const wn_step *step, wn_ring ring, size_t part_bytes, const void *first,
                                           const void *second = NULL) {
    return {
        wn_rows_of(step), step->kind == WN_STEP_PROMPT,      ring, {(const uint8_t *)first, (const uint8_t *)second},
        (int)part_bytes,  (int)part_bytes * (second ? 2 : 1)};
}

WN_INLINE int wn_ring_spans(const wn_ring_rows &input) {
    return input.ring.capacity * WN_CEIL_DIV(input.row_bytes, WN_RING_SPAN);
}

/* How many warps must call wn_save_ring. More may. */
static inline int wn_ring_warps(const wn_ring_rows &input) {
    return wn_ring_spans(input) * (input.one_run ? 1 : input.rows.count);
}

/* A part of the input `back` tokens before a row, from the step or from the ring. */
WN_DEVICE const uint8_t *wn_ring_part(const wn_ring_rows &input, const wn_row &at, int row, int back, int part) {
    if (back <= at.behind) return (part ? input.parts[1] : input.parts[0]) + (size_t)(row - back) * input.part_bytes;
    unsigned slot = (unsigned)(at.position - back + input.ring.capacity) % input.ring.capacity;
    return (const uint8_t *)wn_pointer(at.state) + input.ring.offset + slot * input.row_bytes + part * input.part_bytes;
}

WN_DEVICE void wn_save_span(const wn_ring_rows &input, int row, int span) {
    wn_row at = input.rows.table[row];
    int slot = span % input.ring.capacity, byte = span / input.ring.capacity * WN_RING_SPAN + wn_lane() * sizeof(uint4);
    int back = (at.position + input.ring.capacity - slot) % input.ring.capacity, part = byte >= input.part_bytes;
    if (byte >= input.row_bytes || (back > at.behind && at.save == at.state)) return;
    *(uint4 *)wn_pointer(at.save + input.ring.offset + slot * input.row_bytes + byte) =
        *(const uint4 *)(wn_ring_part(input, at, row, back, part) + byte - part * input.part_bytes);
}

/* A bit for each of the 32 rows from `first` that is before `end` and saves. */
WN_DEVICE unsigned wn_saving_rows(const wn_rows &rows, int first, int end) {
    return __ballot_sync(WN_ALL_LANES, first + wn_lane() < end && rows.table[first + wn_lane()].save);
}

/* All the saves of a decode step, or that of a prompt's last row. It begins the kernel too. */
WN_DEVICE void wn_save_ring(const wn_ring_rows &input, int warp) {
    const wn_row *table = input.rows.table;
    int count = input.rows.count, last = warp / wn_ring_spans(input) + (input.one_run ? count - 1 : 0);
    bool ends_run = last == count - 1 || (last < count && table[last + 1].behind == 0);
    int first = !ends_run ? last + 1 : input.one_run ? last : last - table[last].behind;
    uint64_t saving = wn_saving_rows(input.rows, first, last + 1) |
                      (uint64_t)wn_saving_rows(input.rows, first + WN_WARP, last + 1) << WN_WARP;
    static_assert(WN_DECODE_ROWS <= 2 * WN_WARP, "a run's rows are bits of one word");
    wn_kernel_begin();
    for (; saving; saving &= saving - 1) wn_save_span(input, first + __ffsll(saving) - 1, warp % wn_ring_spans(input));
}

/* All the saves of any step, in kernels of their own. */
void wn_cuda_save_ring(wn_cuda *cuda, const wn_ring_rows *input);

#endif
