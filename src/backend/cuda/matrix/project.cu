/* Embeddings, projections and the plain feed-forward. */
#include "backend/cuda/matrix/chained.cuh"

/* A thread for each group of the output. */
static __global__ void embed_rows(wn_matrix table, unsigned groups, const int32_t *ids, unsigned count, unsigned copies,
                                  size_t items, float *out) {
    wn_kernel_begin();
    if (wn_item() >= items) return;
    unsigned part = wn_item() / groups, at = part / (count * copies) * count + part % count;
    float values[WN_GROUP];
    wn_unpack_f32(table.type, table.data + (size_t)(ids ? ids[at] : at) * table.row_bytes, wn_item() % groups, values);
    WN_EACH(i, WN_GROUP / 4) {
        wn_store4(out + wn_item() * WN_GROUP + 4 * i,
                  make_float4(values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]));
    }
}

void wn_cuda_embed(const wn_step *step, const wn_embed_op *op) {
    wn_matrix table = wn_matrix_of(step, &op->table);
    if (!wn_step_proceed(step)) return;
    int groups = op->table.cols / WN_GROUP;
    size_t items = (size_t)step->rows * op->copies * op->count * groups;
    WN_LAUNCH(wn_cuda_of(step->backend), wn_grid_over(items), embed_rows, table, groups, wn_as<int32_t>(op->ids),
              op->count, op->copies, items, wn_as<float>(op->out));
}

void wn_project_bf16(const wn_step *step, const wn_project_op *op, const uint16_t *x) {
    int cols = op->products[0].weight.cols, groups = WN_MAX(op->groups, 1);
    for (const wn_product *product = op->products; product < op->products + op->count; product++) {
        wn_matrix matrix = wn_matrix_of(step, &product->weight);
        wn_dense_ends ends = {
            x, cols, NULL, (size_t)matrix.rows, op->accumulate ? WN_ADD_F32 : WN_WRITE_F32, (size_t)groups * cols};
        matrix.rows /= groups;
        for (int group = 0; group < groups; group++) {
            ends.out = wn_as<float>(product->out) + group * matrix.rows;
            wn_dense_project(step, &matrix, 1, ends);
            ends.x += cols, matrix.data += (size_t)matrix.rows * matrix.row_bytes;
        }
    }
}

static void wide_project(const wn_step *caller, const wn_project_op *op) {
    wn_step step = *caller;
    int cols = op->products[0].weight.cols * WN_MAX(op->groups, 1);
    wn_project_bf16(&step, op, wn_dense_narrow(&step, wn_as<float>(op->x), cols));
}

bool wn_projects_bf16(const wn_step *step) {
    return wn_step_is_wide(step) && !step->scratch_peak;
}

void wn_cuda_project(const wn_step *step, const wn_project_op *op) {
    WN_THIN_OR_WIDE(step, op, wn_thin_project, wide_project);
}

/* A row of `products` is gate, up and, if `valved`, the valve. A thread for every 4 hidden values. */
static __global__ void activate_hidden(const float *products, size_t stride, int rows, int width, bool valved,
                                       float limit, uint16_t *hidden) {
    wn_kernel_begin();
    size_t row = wn_item() / (width / 4), column = wn_item() % (width / 4) * 4;
    if (row >= (size_t)rows) return;
    products += row * stride;
    float4 gate = wn_load4(products + column), up = wn_load4(products + width + column);
    float4 four = make_float4(wn_gated(gate.x, up.x, limit), wn_gated(gate.y, up.y, limit),
                              wn_gated(gate.z, up.z, limit), wn_gated(gate.w, up.w, limit));
    wn_store4(hidden + 4 * wn_item(), wn_scale4(four, valved ? wn_sigmoid(products[2 * width]) : 1));
}

static void wide_feed_forward(const wn_step *caller, const wn_feed_forward_op *op) {
    wn_step step = *caller;
    wn_matrix first[] = {wn_matrix_of(&step, &op->gate), wn_matrix_of(&step, &op->up),
                         wn_optional_matrix_of(&step, &op->valve)};
    wn_matrix down = wn_matrix_of(&step, &op->down);
    int width = op->gate.rows;
    size_t rows = step.rows, stride = 2 * width + WN_GROUP;
    float *products = (float *)wn_scratch_take(&step, rows * stride * sizeof *products);
    uint16_t *hidden = (uint16_t *)wn_scratch_take(&step, rows * width * sizeof *hidden);
    const uint16_t *x = wn_dense_narrow(&step, wn_as<float>(op->x), op->gate.cols);
    wn_dense_project(&step, first, 3, {x, op->gate.cols, products, stride});
    if (wn_step_proceed(&step))
        WN_LAUNCH(wn_cuda_of(step.backend), wn_grid_over(rows * width / 4), activate_hidden, products, stride,
                  step.rows, width, first[2].rows > 0, wn_limit_of(op->limit), hidden);
    wn_dense_project(
        &step, &down, 1,
        {hidden, width, wn_as<float>(op->out), (size_t)down.rows, op->accumulate ? WN_ADD_F32 : WN_WRITE_F32});
}

void wn_cuda_feed_forward(const wn_step *step, const wn_feed_forward_op *op) {
    WN_THIN_OR_WIDE(step, op, wn_thin_feed_forward, wide_feed_forward);
}
