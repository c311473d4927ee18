/* Saving a ring of the fixed state. A warp owns 512 bytes of one slot for a whole run, and takes the run's saves in
 * order: so the last row, which alone may overwrite the ring, does so after the others have copied it. */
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

/* How many warps must call wn_save_ring. More may. */
static inline int wn_ring_warps(const wn_ring_rows &input) {
    return input.ring.capacity * WN_CEIL_DIV(input.row_bytes, WN_RING_SPAN) * (input.one_run ? 1 : input.rows.count);
}

/* A part of the input `back` tokens before a row, from the step or from the ring. */
WN_DEVICE const uint8_t *wn_ring_part(const wn_ring_rows &input, const wn_row &at, int row, int back, int part) {
    if (back <= at.behind) return (part ? input.parts[1] : input.parts[0]) + (size_t)(row - back) * input.part_bytes;
    unsigned slot = (unsigned)(at.position - back + input.ring.capacity) % input.ring.capacity;
    return (const uint8_t *)wn_pointer(at.state) + input.ring.offset + slot * input.row_bytes + part * input.part_bytes;
}

WN_DEVICE void wn_save_ring_piece(const wn_ring_rows &input, int row, int slot, int byte) {
    wn_row at = input.rows.table[row];
    int back = (at.position + input.ring.capacity - slot) % input.ring.capacity, part = byte >= input.part_bytes;
    if (byte >= input.row_bytes || (back > at.behind && at.save == at.state)) return;
    *(uint4 *)wn_pointer(at.save + input.ring.offset + slot * input.row_bytes + byte) =
        *(const uint4 *)(wn_ring_part(input, at, row, back, part) + byte - part * input.part_bytes);
}

/* Begins the kernel too. */
WN_DEVICE void wn_save_ring(const wn_ring_rows &input, int warp) {
    enum { AHEAD = 8 }; /* loads in flight while looking through a prompt's rows */
    const wn_row *table = input.rows.table;
    int spans = WN_CEIL_DIV(input.row_bytes, WN_RING_SPAN), slot = warp / spans % input.ring.capacity;
    int byte = warp % spans * WN_RING_SPAN + wn_lane() * sizeof(uint4), count = input.rows.count;
    int last = warp / spans / input.ring.capacity + (input.one_run ? count - 1 : 0);
    bool ends_run = last == count - 1 || (last < count && table[last + 1].behind == 0);
    int first = ends_run ? last - table[last].behind : last + 1;
    wn_kernel_begin();
    for (; first <= last; first += AHEAD * WN_WARP) {
        unsigned saving = 0;
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            int row = first + AHEAD * wn_lane() + i;
            saving |= (unsigned)((table[min(row, last)].save != 0) & (row <= last)) << i;
        }
        for (unsigned lanes = __ballot_sync(WN_ALL_LANES, saving); lanes; lanes &= lanes - 1) {
            int lane = __ffs(lanes) - 1;
            for (unsigned rows = __shfl_sync(WN_ALL_LANES, saving, lane); rows; rows &= rows - 1)
                wn_save_ring_piece(input, first + AHEAD * lane + __ffs(rows) - 1, slot, byte);
        }
    }
}

/* The same as a kernel of its own. */
void wn_cuda_save_ring(wn_cuda *cuda, const wn_ring_rows *input);

#endif
