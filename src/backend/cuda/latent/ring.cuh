/* Saving a ring of the fixed state. A run's last row alone may overwrite the ring, so it must save after the others
 * have copied it. In a decode step one thread takes a piece of the ring through all of a run's saves. A prompt has too
 * many rows for that, and its checkpoints go first, in a kernel of their own. */
#ifndef WN_BACKEND_CUDA_LATENT_RING_CUH
#define WN_BACKEND_CUDA_LATENT_RING_CUH

#include "backend/cuda/mixers.cuh"

/* A ring and the step's own rows for it, which may come in two equal parts. */
struct wn_ring_rows {
    wn_rows rows;
    wn_ring ring;
    const uint8_t *parts[2];
    int part_bytes, row_bytes; /* multiples of 16 */
};

static inline wn_ring_rows wn_ring_rows_of(const wn_step *step, wn_ring ring, size_t part_bytes, const void *first,
                                           const void *second = NULL) {
    return {wn_rows_of(step),
            ring,
            {(const uint8_t *)first, (const uint8_t *)second},
            (int)part_bytes,
            (int)part_bytes * (second ? 2 : 1)};
}

/* A part of the input `back` tokens before a row, from the step or from the ring. */
WN_DEVICE const uint8_t *wn_ring_part(const wn_ring_rows &input, const wn_row &at, int row, int back, int part) {
    if (back <= at.behind) return (part ? input.parts[1] : input.parts[0]) + (size_t)(row - back) * input.part_bytes;
    unsigned slot = (unsigned)(at.position - back + input.ring.capacity) % input.ring.capacity;
    return (const uint8_t *)wn_pointer(at.state) + input.ring.offset + slot * input.row_bytes + part * input.part_bytes;
}

/* ---- In a decode step, blocks of any later kernel can do the saving: one for each row and "slice" of the ring ---- */

enum {
    WN_SAVER_THREADS = 256,
    WN_SAVER_PIECES = 4,
    WN_SLICE_BYTES = WN_SAVER_THREADS * WN_SAVER_PIECES * sizeof(uint4)
};

/* 0 for a ring that is all zeros. */
WN_INLINE int wn_ring_savers(const wn_ring_rows &input) {
    return WN_CEIL_DIV(input.ring.capacity * input.row_bytes, WN_SLICE_BYTES) * input.rows.count;
}

/* For a whole block, numbered `saver`. It waits for the kernel's inputs only if it has something to write. */
WN_DEVICE void wn_save_slice(const wn_ring_rows &input, int saver) {
    __shared__ wn_address saves[WN_DECODE_ROWS];
    int first = saver % input.rows.count, own = first + threadIdx.x, capacity = input.ring.capacity;
    wn_row at = input.rows.table[first], entry = input.rows.table[min(own, input.rows.count - 1)];
    if (at.behind) return;
    bool in_run = own < input.rows.count && entry.behind == threadIdx.x;
    if (in_run) saves[threadIdx.x] = entry.save;
    int count = __syncthreads_count(in_run);
    bool copies = __syncthreads_or(in_run && entry.save && entry.save != at.state);

    int start = saver / input.rows.count * WN_SLICE_BYTES + threadIdx.x * sizeof(uint4),
        apart = WN_SLICE_BYTES / WN_SAVER_PIECES;
    const uint8_t *ring = (const uint8_t *)wn_pointer(at.state) + input.ring.offset + start, *coming[WN_SAVER_PIECES];
    int takers[WN_SAVER_PIECES]; /* the first row of the run to take over each piece's slot */
    bool wanted[WN_SAVER_PIECES], any = false;
#pragma unroll
    for (int i = 0; i < WN_SAVER_PIECES; i++) {
        int slot = (start + i * apart) / input.row_bytes, byte = (start + i * apart) % input.row_bytes,
            part = byte >= input.part_bytes;
        takers[i] = (slot + capacity - at.position % capacity) % capacity;
        coming[i] = (part ? input.parts[1] : input.parts[0]) + (first + takers[i] - part) * input.part_bytes + byte;
        any |= wanted[i] = slot < capacity && (copies || takers[i] < count);
        if (wanted[i] && copies) wn_prefetch_line(ring + i * apart);
    }
    if (!any) return;
    wn_await_inputs();

    uint4 held[WN_SAVER_PIECES] = {}, next[WN_SAVER_PIECES] = {};
#pragma unroll
    for (int i = 0; i < WN_SAVER_PIECES; i++) {
        if (wanted[i] && copies) held[i] = *(const uint4 *)(ring + i * apart);
        if (wanted[i] && takers[i] < count) next[i] = *(const uint4 *)coming[i];
    }
    for (int row = 0; row < count; row++) {
        uint8_t *to = (uint8_t *)wn_pointer(saves[row]) + input.ring.offset + start;
#pragma unroll
        for (int i = 0; i < WN_SAVER_PIECES; i++) {
            if (wanted[i] && row == takers[i]) {
                held[i] = next[i], takers[i] += capacity;
                if (takers[i] < count) next[i] = *(const uint4 *)(coming[i] += capacity * input.part_bytes);
            }
            if (wanted[i] && saves[row]) *(uint4 *)(to + i * apart) = held[i];
        }
    }
}

/* All the saves of any step, in kernels of their own. */
void wn_cuda_save_ring(const wn_step *step, const wn_ring_rows *input);

#endif
