/* Embeddings, norms and matrix products, the experts' included. */
#include <string.h>

#include "backend/reference/reference.h"

enum { PIECE = 256 }; /* values unpacked at a time: whole blocks of every type */

/* Values `first` to `first + PIECE` of a packed row, or as many as it has. */
static int unpack_piece(const wn_weight *weight, const uint8_t *row, int first, float values[PIECE]) {
    int count = WN_MIN(PIECE, weight->cols - first), block = wn_type_describe(weight->type)->block_values;
    wn_unpack(weight->type, row + wn_type_bytes(weight->type, first), (size_t)WN_CEIL_DIV(count, block) * block,
              values);
    return count;
}

double wn_reference_dot(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static double row_dot(const wn_weight *weight, const void *data, int row, const float *x) {
    double sum = 0;
    for (int first = 0; first < weight->cols; first += PIECE) {
        float values[PIECE];
        int count = unpack_piece(weight, (const uint8_t *)data + row * weight->row_bytes, first, values);
        sum += wn_reference_dot(values, x + first, count);
    }
    return sum;
}

void wn_reference_multiply(const wn_weight *weight, const void *data, const float *x, float *out) {
    for (int row = 0; row < weight->rows; row++) out[row] = (float)row_dot(weight, data, row, x);
}

void wn_reference_normalize(const float *x, const float *gain, int width, float epsilon, float *out) {
    double scale = 1 / sqrt(wn_reference_dot(x, x, width) / width + epsilon);
    for (int i = 0; i < width; i++) out[i] = (float)((gain ? gain[i] : 1) * scale * x[i]);
}

void wn_reference_embed(const wn_step *step, const wn_embed_op *op) {
    if (!wn_step_proceed(step)) return;
    const int32_t *ids = wn_ref_pointer(op->ids);
    const uint8_t *table = wn_ref_pointer(op->table.data);
    float *out = wn_ref_pointer(op->out);
    for (int row = 0; row < step->rows; row++) {
        for (int part = 0; part < op->copies * op->count; part++) {
            int at = row * op->count + part % op->count, id = ids ? ids[at] : at;
            for (int first = 0; first < op->table.cols; first += PIECE) {
                float values[PIECE];
                int count = unpack_piece(&op->table, table + id * op->table.row_bytes, first, values);
                memcpy(out, values, count * sizeof *out);
                out += count;
            }
        }
    }
}

void wn_reference_norm(const wn_step *step, const wn_norm_op *op) {
    if (!wn_step_proceed(step)) return;
    for (int row = 0; row < step->rows; row++)
        wn_reference_normalize(wn_floats(op->x, row, op->width), wn_ref_pointer(op->gain), op->width, op->epsilon,
                               wn_floats(op->out, row, op->width));
}

void wn_reference_project(const wn_step *step, const wn_project_op *op) {
    if (!wn_step_proceed(step)) return;
    int groups = WN_MAX(op->groups, 1);
    for (const wn_product *product = op->products; product < op->products + op->count; product++) {
        const wn_weight *weight = &product->weight;
        for (int row = 0; row < step->rows; row++) {
            float *out = wn_floats(product->out, row, weight->rows);
            for (int i = 0; i < weight->rows; i++) {
                const float *x = wn_floats(op->x, (size_t)row * groups + i / (weight->rows / groups), weight->cols);
                out[i] = (float)((op->accumulate ? out[i] : 0) + row_dot(weight, wn_ref_pointer(weight->data), i, x));
            }
        }
    }
}

static void gated_hidden(const wn_weight *gate, const wn_weight *up, const wn_expert_slot *at, float limit,
                         const float *x, float *hidden) {
    for (int i = 0; i < gate->rows; i++) {
        double g = row_dot(gate, wn_pointer(at->gate), i, x), u = row_dot(up, wn_pointer(at->up), i, x);
        if (limit > 0 && g > limit) g = limit;
        if (limit > 0 && fabs(u) > limit) u = copysign(limit, u);
        hidden[i] = (float)(wn_silu(g) * u);
    }
}

void wn_reference_feed_forward(const wn_step *caller, const wn_feed_forward_op *op) {
    wn_step step = *caller;
    float *hidden = wn_scratch_take(&step, op->gate.rows * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    wn_expert_slot at = {wn_ref_address(op->gate.data), wn_ref_address(op->up.data), wn_ref_address(op->down.data)};
    for (int row = 0; row < step.rows; row++) {
        const float *x = wn_floats(op->x, row, op->gate.cols);
        float *out = wn_floats(op->out, row, op->down.rows);
        gated_hidden(&op->gate, &op->up, &at, op->limit, x, hidden);
        double valve =
            op->valve.data.buffer ? wn_sigmoid(row_dot(&op->valve, wn_ref_pointer(op->valve.data), 0, x)) : 1;
        for (int i = 0; i < op->down.rows; i++)
            out[i] =
                (float)((op->accumulate ? out[i] : 0) + valve * row_dot(&op->down, wn_pointer(at.down), i, hidden));
    }
}

static void choose_experts(const double *ranks, int experts, int used, int32_t *choices) {
    bool taken[WN_MAX_EXPERTS] = {false};
    for (int i = 0; i < used; i++) {
        int best = 0;
        while (taken[best]) best++;
        for (int expert = best + 1; expert < experts; expert++) {
            if (!taken[expert] && ranks[expert] > ranks[best]) best = expert;
        }
        taken[choices[i] = best] = true;
    }
}

static void route_row(const wn_route_op *op, int row, const float *logits) {
    int32_t *choices = (int32_t *)wn_ref_pointer(op->choices) + (size_t)row * op->used;
    const int32_t *table = wn_ref_pointer(op->table), *tokens = wn_ref_pointer(op->tokens);
    const float *bias = wn_ref_pointer(op->bias);
    bool softmax = !(op->scale > 0);
    double ranks[WN_MAX_EXPERTS] = {0}, weights[WN_MAX_EXPERTS_USED], total = softmax ? 0 : 1e-20;
    for (int e = 0; e < op->router.rows; e++)
        ranks[e] = softmax ? logits[e] : sqrt(wn_softplus(logits[e])) + (bias ? bias[e] : 0);
    if (table)
        memcpy(choices, table + (size_t)tokens[row] * op->used, op->used * sizeof *choices);
    else
        choose_experts(ranks, op->router.rows, op->used, choices);
    for (int i = 0; i < op->used; i++) {
        double logit = logits[choices[i]];
        total += weights[i] = softmax ? exp(logit - logits[choices[0]]) : sqrt(wn_softplus(logit));
    }
    for (int i = 0; i < op->used; i++)
        wn_floats(op->shares, row, op->used)[i] = (float)((softmax ? 1 : op->scale) * weights[i] / total);
}

void wn_reference_route(const wn_step *caller, const wn_route_op *op) {
    wn_run_shared_expert(caller, op);
    wn_step step = *caller;
    float *logits = wn_scratch_take(&step, op->router.rows * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    for (int row = 0; row < step.rows; row++) {
        wn_reference_multiply(&op->router, wn_ref_pointer(op->router.data), wn_floats(op->x, row, op->router.cols),
                              logits);
        route_row(op, row, logits);
    }
}

void wn_reference_experts(const wn_step *caller, const wn_experts_op *op) {
    wn_step step = *caller;
    float *hidden = wn_scratch_take(&step, op->gate.rows * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    const int32_t *choices = wn_ref_pointer(op->choices);
    const wn_expert_slot *slots = wn_ref_pointer(op->slots);
    for (int choice = 0; choice < step.rows * op->used; choice++) {
        const wn_expert_slot *slot = &slots[choices[choice]];
        if (!slot->gate) continue;
        gated_hidden(&op->gate, &op->up, slot, op->limit, wn_floats(op->x, choice / op->used, op->gate.cols), hidden);
        wn_reference_multiply(&op->down, wn_pointer(slot->down), hidden, wn_floats(op->out, choice, op->down.rows));
    }
}

void wn_reference_sum_experts(const wn_step *step, const wn_sum_experts_op *op) {
    if (!wn_step_proceed(step)) return;
    const float *shares = wn_ref_pointer(op->shares);
    for (int choice = 0; choice < step->rows * op->used; choice++) {
        const float *output = wn_floats(op->outputs, choice, op->width);
        float *y = wn_floats(op->y, choice / op->used, op->width);
        for (int i = 0; i < op->width; i++) y[i] += shares[choice] * output[i];
    }
}
