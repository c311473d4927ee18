/* The kernels that do nothing but save a ring. In a prompt, a warp saves a "span" of one slot at a time. */
#include "backend/cuda/latent/ring.cuh"

enum { WARPS = 8, THREADS = WARPS * WN_WARP, SPAN = WN_WARP * sizeof(uint4), CHECKPOINT_SLICES = 32 };

WN_INLINE int count_spans(const wn_ring_rows &input) {
    return input.ring.capacity * WN_CEIL_DIV(input.row_bytes, SPAN);
}

WN_DEVICE void save_span(const wn_ring_rows &input, int row, int span) {
    wn_row at = input.rows.table[row];
    int slot = span % input.ring.capacity, byte = span / input.ring.capacity * SPAN + wn_lane() * sizeof(uint4);
    int back = (at.position + input.ring.capacity - slot) % input.ring.capacity, part = byte >= input.part_bytes;
    if (!at.save || byte >= input.row_bytes || (back > at.behind && at.save == at.state)) return;
    *(uint4 *)wn_pointer(at.save + input.ring.offset + slot * input.row_bytes + byte) =
        *(const uint4 *)(wn_ring_part(input, at, row, back, part) + byte - part * input.part_bytes);
}

/* A warp looks at 32 of a prompt's rows, and copies some spans for each that saves, but for the last row. */
static __global__ void save_checkpoints(wn_ring_rows input) {
    int first = wn_grid_warp() * WN_WARP, own = first + wn_lane();
    unsigned saving = __ballot_sync(WN_ALL_LANES, own < input.rows.count - 1 && input.rows.table[own].save);
    wn_kernel_begin();
    for (; saving; saving &= saving - 1) {
        for (int span = blockIdx.y; span < count_spans(input); span += CHECKPOINT_SLICES)
            save_span(input, first + __ffs(saving) - 1, span);
    }
}

static __global__ void save_last_row(wn_ring_rows input) {
    wn_kernel_begin();
    save_span(input, input.rows.count - 1, wn_grid_warp());
}

static __global__ void __launch_bounds__(WN_SAVER_THREADS) save_slices(wn_ring_rows input) {
    wn_release_next();
    wn_save_slice(input, blockIdx.x);
    if (blockIdx.x == 0) wn_await_inputs();
}

void wn_cuda_save_ring(const wn_step *step, const wn_ring_rows *input) {
    wn_cuda *cuda = wn_cuda_of(step->backend);
    if (step->kind == WN_STEP_DECODE)
        return WN_LAUNCH(cuda, wn_grid(wn_ring_savers(*input), WN_SAVER_THREADS), save_slices, *input);
    WN_LAUNCH(cuda, wn_grid(dim3(WN_CEIL_DIV(input->rows.count - 1, THREADS), CHECKPOINT_SLICES), THREADS),
              save_checkpoints, *input);
    WN_LAUNCH(cuda, wn_grid(WN_CEIL_DIV(count_spans(*input), WARPS), THREADS), save_last_row, *input);
}
