/* Hyper-connections: the write, and the read of many rows. */
#include "backend/cuda/matrix/hyper.cuh"

static __global__ void write_residual(wn_hyper hyper, int rows) {
    wn_kernel_begin();
    size_t stream = wn_item() / (hyper.width / 4);
    if (stream >= (size_t)rows * hyper.streams) return;
    int column = wn_item() % (hyper.width / 4) * 4;
    wn_store4(hyper.residual + 4 * wn_item(),
              wn_hyper_written(&hyper, (int)stream / hyper.streams, (int)stream % hyper.streams, column));
}

void wn_cuda_hyper_write(const wn_step *step, const wn_hyper_write_op *op) {
    if (!wn_step_proceed(step)) return;
    wn_hyper_read_op read = {*op};
    WN_LAUNCH(wn_cuda_of(step->backend), wn_grid_over((size_t)step->rows * op->streams * op->width / 4), write_residual,
              wn_hyper_of(&read), step->rows);
}

/* A block for each stream of each row. */
static __global__ void write_and_normalize(wn_hyper hyper, uint16_t *normed) {
    extern __shared__ float4 held[];
    wn_kernel_begin();
    wn_hyper_normalize(&hyper, blockIdx.x / hyper.streams, blockIdx.x % hyper.streams, hyper.residual, normed,
                       (float *)held);
}

/* A block for each row. */
static __global__ void activate_low(wn_hyper hyper, const float *products, uint16_t *low) {
    wn_kernel_begin();
    size_t row = blockIdx.x;
    products += row * wn_hyper_low_stride(&hyper);
    for (int column = 4 * threadIdx.x; column < hyper.low; column += 4 * blockDim.x)
        wn_store4(low + row * hyper.low + column,
                  wn_silu4(wn_scale4(wn_load4(products + column), 1.0f / hyper.streams)));
    if (hyper.shares && threadIdx.x < hyper.streams)
        hyper.shares[row * hyper.streams + threadIdx.x] =
            2 * wn_sigmoid(products[hyper.low + threadIdx.x] / hyper.streams);
}

/* A thread for every 8 values of x. */
static __global__ void mix_streams(wn_hyper hyper, const uint16_t *normed, const uint16_t *gates, int rows) {
    wn_kernel_begin();
    size_t row = wn_item() / (hyper.width / 8), column = wn_item() % (hyper.width / 8) * 8;
    if (row >= (size_t)rows) return;
    float sums[8] = {};
#pragma unroll 4
    for (int stream = 0; stream < hyper.streams; stream++) {
        size_t at = wn_hyper_stream(&hyper, (int)row, stream) + column;
        uint32_t values[4], logits[4];
        read_words<4, 16>(values, normed + at);
        read_words<4, 16>(logits, gates + at);
        WN_EACH(i, 4) {
            float2 value = wn_widen_bf16(values[i]), logit = wn_widen_bf16(logits[i]);
            sums[2 * i] += value.x * wn_sigmoid(logit.x);
            sums[2 * i + 1] += value.y * wn_sigmoid(logit.y);
        }
    }
    WN_EACH(i, 2) {
        float4 four = make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
        wn_store4(hyper.x + 8 * wn_item() + 4 * i, wn_scale4(four, 1.0f / hyper.streams));
    }
}

static void wide_hyper_read(const wn_step *caller, const wn_hyper_read_op *op) {
    wn_step step = *caller;
    wn_cuda *cuda = wn_cuda_of(step.backend);
    wn_hyper hyper = wn_hyper_of(op);
    wn_matrix first[] = {wn_matrix_of(&step, &op->down), wn_optional_matrix_of(&step, &op->inject)};
    wn_matrix up = wn_matrix_of(&step, &op->up);
    size_t rows = step.rows, flat = (size_t)hyper.streams * hyper.width, low_stride = wn_hyper_low_stride(&hyper);
    uint16_t *normed = (uint16_t *)wn_scratch_take(&step, rows * flat * sizeof *normed);
    uint16_t *low = (uint16_t *)wn_scratch_take(&step, rows * hyper.low * sizeof *low);
    float *products = (float *)wn_scratch_take(&step, rows * low_stride * sizeof *products);

    if (wn_step_proceed(&step))
        WN_LAUNCH(cuda, wn_grid(step.rows * hyper.streams, 256, hyper.width * sizeof(float)), write_and_normalize,
                  hyper, normed);
    wn_dense_project(&step, first, 2, {normed, (int)flat, products, low_stride});
    if (wn_step_proceed(&step)) WN_LAUNCH(cuda, wn_grid(step.rows, 96), activate_low, hyper, products, low);
    if (wn_hyper_gates_fit(cuda, &hyper)) return wn_hyper_gate(step, &hyper, &up, low, normed);
    uint16_t *gates = (uint16_t *)wn_scratch_take(&step, rows * flat * sizeof *gates);
    wn_dense_project(&step, &up, 1, {low, hyper.low, gates, flat, WN_WRITE_BF16});
    if (wn_step_proceed(&step))
        WN_LAUNCH(cuda, wn_grid_over(rows * hyper.width / 8), mix_streams, hyper, normed, gates, step.rows);
}

void wn_cuda_hyper_read(const wn_step *step, const wn_hyper_read_op *op) {
    WN_THIN_OR_WIDE(step, op, wn_thin_hyper_read, wide_hyper_read);
}
