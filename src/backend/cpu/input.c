#include "backend/cpu/input.h"

#include <string.h>

enum {
    TILED_FROM = 6,     /* inputs */
    MATRICES_FROM = 24, /* with fewer, widening the codes takes longer than the matrix units save */
};

wn_method wn_method_for(const wn_step *step, int inputs) {
    if (step->kind != WN_STEP_PROMPT || inputs < TILED_FROM) return WN_BY_ROWS;
    bool matrices = wn_kernels_of(step)->bf16_tile && !step->backend->precise && inputs >= MATRICES_FROM;
    return matrices ? WN_BY_MATRICES : WN_BY_TILES;
}

unsigned wn_forms_for(const wn_step *step, const wn_weight *weight) {
    bool matrices = wn_suits_matrices(weight->type) && wn_method_for(step, step->rows) == WN_BY_MATRICES;
    if (wn_is_float(weight->type)) return matrices ? WN_AS_BF16 | WN_WITH_REST : 0;
    return step->backend->precise ? 0 : WN_AS_CODES | (matrices ? WN_AS_BF16 : 0);
}

wn_input wn_input_take(wn_step *step, float *floats, int rows, int cols, unsigned forms) {
    wn_input input = {.rows = rows, .cols = cols, .floats = floats};
    if (forms & WN_AS_CODES) input.spans = wn_scratch_take(step, rows * wn_span_count(cols) * sizeof *input.spans);
    if (forms & WN_AS_BF16) input.bf16[0] = wn_scratch_take(step, rows * wn_bf16_stride(cols) * sizeof(uint16_t));
    if (forms & WN_WITH_REST) input.bf16[1] = wn_scratch_take(step, rows * wn_bf16_stride(cols) * sizeof(uint16_t));
    return input;
}

wn_input wn_input_take_for(wn_step *step, const wn_weight *weight, int rows) {
    unsigned forms = wn_forms_for(step, weight);
    float *floats = forms & WN_AS_CODES ? NULL : wn_scratch_take(step, (size_t)rows * weight->cols * sizeof(float));
    return wn_input_take(step, floats, rows, weight->cols, forms);
}

void wn_input_set(const wn_step *step, const wn_input *input, size_t row, int first, int count, const float *values) {
    float *place = input->floats ? input->floats + row * input->cols + first : NULL;
    if (place && place != values) memcpy(place, values, count * sizeof *values);
    if (input->spans)
        wn_kernels_of(step)->quantize(values, first, count, input->cols,
                                      input->spans + row * wn_span_count(input->cols));
    size_t at = row * wn_bf16_stride(input->cols) + first;
    if (input->bf16[0])
        wn_kernels_of(step)->narrow_bf16(values, count, input->bf16[0] + at,
                                         input->bf16[1] ? input->bf16[1] + at : NULL);
}

typedef struct quantize_job {
    const wn_step *step;
    const wn_input *input;
} quantize_job;

static void quantize_row(void *context, int row, int thread) {
    (void)thread;
    const quantize_job *job = context;
    int cols = job->input->cols;
    wn_input_set(job->step, job->input, row, 0, cols, job->input->floats + (size_t)row * cols);
}

void wn_input_quantize(const wn_step *step, const wn_input *input) {
    if (input->spans || input->bf16[0])
        wn_cpu_for(wn_cpu_of(step), input->rows, (size_t)4 * input->cols, quantize_row, &(quantize_job){step, input});
}
