/* Inputs that reach back before the step, and the causal convolution over them. */
#include <string.h>

#include "backend/reference/reference.h"

const float *wn_history_row(const wn_step *step, const wn_history *history, int row, int back) {
    const wn_row *at = wn_step_row(step, row);
    if (back <= at->behind) return history->rows + (size_t)(row - back) * history->width;
    const float *kept = wn_pointer(at->state + history->offset);
    return kept + (size_t)(history->depth - (back - at->behind)) * history->width;
}

/* Only a run's last row may save over its own state, and the oldest row moves first, so nothing is lost unread. */
void wn_history_save(const wn_step *step, const wn_history *history) {
    for (int row = 0; row < step->rows; row++) {
        wn_address save = wn_step_row(step, row)->save;
        for (int i = 0; save && i < history->depth; i++)
            memcpy((float *)wn_pointer(save + history->offset) + (size_t)i * history->width,
                   wn_history_row(step, history, row, history->depth - 1 - i), history->width * sizeof(float));
    }
}

void wn_reference_convolve(const wn_step *step, const wn_history *history, int row, const float *conv, int dilation,
                           float *out) {
    int taps = history->depth / dilation + 1;
    for (int channel = 0; channel < history->width; channel++) {
        double sum = 0;
        for (int tap = 0; tap < taps; tap++)
            sum += (double)conv[channel * taps + tap] *
                   wn_history_row(step, history, row, (taps - 1 - tap) * dilation)[channel];
        out[channel] = (float)wn_silu(sum);
    }
}

static size_t ring_slot(const wn_ring_input *input, int position) {
    return input->ring.offset + position % input->ring.capacity * input->row_bytes;
}

const void *wn_ring_row(const wn_step *step, const wn_ring_input *input, int row, int back) {
    const wn_row *at = wn_step_row(step, row);
    if (back <= at->behind) return input->rows + (row - back) * input->row_bytes;
    return wn_pointer(at->state + ring_slot(input, at->position - back));
}

void wn_ring_save(const wn_step *step, const wn_ring_input *input) {
    const wn_ring *ring = &input->ring;
    for (int row = 0; row < step->rows; row++) {
        const wn_row *at = wn_step_row(step, row);
        if (!at->save) continue;
        if (at->save != at->state)
            memcpy(wn_pointer(at->save + ring->offset), wn_pointer(at->state + ring->offset),
                   ring->capacity * input->row_bytes);
        for (int back = 0; back <= at->behind && back < ring->capacity; back++)
            memcpy(wn_pointer(at->save + ring_slot(input, at->position - back)), wn_ring_row(step, input, row, back),
                   input->row_bytes);
    }
}
