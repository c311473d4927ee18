#include "convert/recipe.h"

#include <float.h>
#include <math.h>

#include "base/half.h"

enum { SPAN = 1024 }; /* values made at a time: whole blocks of every type */

static size_t source_index(const wn_transposition *order, size_t index) {
    if (!order->unit || index < order->first) return index;
    size_t item = (index - order->first) / order->unit, j = item % (order->across * order->down);
    size_t source = item - j + j % order->across * order->down + j / order->across;
    return order->first + source * order->unit + (index - order->first) % order->unit;
}

static const wn_piece *find_piece(const wn_recipe *recipe, size_t row) {
    size_t low = 0, high = recipe->piece_count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if (recipe->pieces[middle].first_row <= row)
            low = middle;
        else
            high = middle;
    }
    return &recipe->pieces[low];
}

static void gather(const wn_transposition *order, wn_type type, const uint8_t *row, size_t first, size_t count,
                   float *values) {
    for (size_t done = 0, run; done < count; done += run) {
        size_t column = first + done;
        run = order->unit ? WN_MIN(count - done, order->unit - column % order->unit) : count;
        wn_unpack(type, row + wn_type_bytes(type, source_index(order, column)), run, values + done);
    }
}

static void change_values(wn_value_change change, float *values, size_t count) {
    if (change == WN_AS_STORED) return;
    for (size_t i = 0; i < count; i++) values[i] = change == WN_PLUS_ONE ? values[i] + 1 : -expf(values[i]);
}

/* F16's range stands for the block types' too, whose scales are F16. */
static bool all_fit(wn_type type, const float *values, size_t count) {
    float most = type == WN_F32 || type == WN_BF16 ? FLT_MAX : WN_F16_MAX;
    size_t fitting = 0;
    for (size_t i = 0; i < count; i++) fitting += fabsf(values[i]) <= most;
    return fitting == count;
}

static void make_row(const wn_tensor *tensor, size_t index, uint8_t *out) {
    const wn_recipe *recipe = tensor->source;
    size_t width = (size_t)tensor->shape[0], kept = source_index(&recipe->rows, index);
    size_t row = kept / recipe->keep * recipe->period + recipe->skip + kept % recipe->keep;
    const wn_piece *piece = find_piece(recipe, row);
    const uint8_t *stored = piece->stored->data + (row - piece->first_row) * wn_type_bytes(piece->type, width);
    for (size_t first = 0; first < width; first += SPAN) {
        float values[SPAN];
        size_t count = WN_MIN((size_t)SPAN, width - first);
        gather(&recipe->columns, piece->type, stored, first, count, values);
        change_values(recipe->change, values, count);
        if (!all_fit(tensor->type, values, count)) {
            atomic_store(recipe->unfit, piece->stored);
            memset(values, 0, sizeof values);
        }
        wn_pack(tensor->type, values, count, out + wn_type_bytes(tensor->type, first));
    }
}

void wn_recipe_rows(const wn_tensor *tensor, size_t first, size_t count, void *out) {
    for (size_t i = 0; i < count; i++) make_row(tensor, first + i, (uint8_t *)out + i * tensor->row_bytes);
}
