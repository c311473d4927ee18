#include "backend/cpu/cpu.h"

void wn_convolution_start(wn_convolution *conv, const wn_history *history, const float *weights, int dilation,
                          int first, int count) {
    int taps = history->depth / dilation + 1;
    conv->history = history;
    conv->first = first, conv->count = count, conv->taps = taps, conv->dilation = dilation;
    weights += (size_t)first * taps;
    for (int tap = 0; tap < taps; tap++) {
        for (int i = 0; i < count; i++) conv->weights[tap * count + i] = weights[i * taps + tap];
    }
}

void wn_convolution_row(const wn_step *step, const wn_convolution *conv, int row, float *out) {
    const float *inputs[WN_MAX_CONV_TAPS];
    for (int tap = 0; tap < conv->taps; tap++)
        inputs[tap] = wn_history_row(step, conv->history, row, (conv->taps - 1 - tap) * conv->dilation) + conv->first;
    wn_kernels_of(step)->convolve(inputs, conv->weights, conv->taps, conv->count, out);
}
