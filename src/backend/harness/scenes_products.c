/* Scenes for the ops on rows, and for matrix products, the experts' included.
 *
 * Words: cols=N is the input's width. `padded` stores weights with a spare block in each row, `outliers` is as
 * wn_fill_normal says, and `accumulate` is the op's own. */
#include <math.h>

#include "backend/harness/scene.h"
#include "backend/reference/reference.h"
#include "base/random.h"

enum { CHECKED_EXPERT_BYTES = 8 << 20 }; /* a check's slots name the same weights again once they exceed this */

enum { TABLE_TOKENS = 101 };

#define TYPICAL_HIDDEN 0.6 /* of silu(a) * b, for unit-normal a and b */

/* Draws the table's last row too. */
static void fill_ids(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)array;
    const wn_embed_op *op = &scene->op.embed;
    for (int i = 0; i < op->count; i++)
        ((int32_t *)out)[i] = unit + i == 1 ? op->table.rows - 1 : (int32_t)(wn_random(seed, i) % op->table.rows);
}

/* type=T table=ROWS count=N copies=N; `ordered` gives no ids, and makes the table a part of each row. */
void wn_declare_embed(wn_scene *scene) {
    wn_embed_op *op = &scene->op.embed;
    int cols = wn_word_int(scene, "cols", 256);
    bool ordered = wn_word_has(scene, "ordered");
    op->count = wn_word_int(scene, "count", 1);
    op->copies = wn_word_int(scene, "copies", 1);
    int rows = ordered ? scene->rows * op->count : wn_word_int(scene, "table", 50);
    wn_array *table = wn_add_weight(scene, "table", &op->table, wn_word_type(scene, "type", WN_F32), rows, cols, 1);
    table->traffic = (double)op->table.row_bytes * scene->rows * op->count;
    scene->flops = 0;
    if (ordered) {
        table->per_row = true;
        table->units = scene->rows;
        table->unit_bytes *= op->count;
    } else {
        wn_add_rows(scene, "ids", &op->ids, WN_READ, op->count)->fill = fill_ids;
    }
    wn_expect_rows(scene, wn_add_rows(scene, "out", &op->out, WN_WRITTEN, op->copies * op->count * cols),
                   WN_BOUND_FLOAT, 0);
}

void wn_declare_norm(wn_scene *scene) {
    wn_norm_op *op = &scene->op.norm;
    op->width = wn_word_int(scene, "cols", 256);
    op->epsilon = 1e-3f; /* large enough to be missed */
    wn_add_rows(scene, "x", &op->x, WN_READ, op->width);
    wn_add_gain(scene, "gain", &op->gain, op->width);
    wn_expect_rows(scene, wn_add_rows(scene, "out", &op->out, WN_WRITTEN, op->width), WN_BOUND_FLOAT, 0);
}

/* out=N,N,... types=T,T,...: a weight for each `out`, of the type before it if the list of types has ended. groups=N is
 * the op's own. */
void wn_declare_project(wn_scene *scene) {
    static const char *const names[WN_MAX_PRODUCTS][2] = {
        {"weight 0", "out 0"}, {"weight 1", "out 1"}, {"weight 2", "out 2"}, {"weight 3", "out 3"},
        {"weight 4", "out 4"}, {"weight 5", "out 5"}, {"weight 6", "out 6"}, {"weight 7", "out 7"}};
    wn_project_op *op = &scene->op.project;
    int cols = wn_word_int(scene, "cols", 256);
    op->accumulate = wn_word_has(scene, "accumulate");
    op->groups = wn_word_int(scene, "groups", 0);
    wn_add_rows(scene, "x", &op->x, WN_READ, WN_MAX(op->groups, 1) * cols);
    wn_type type = WN_F32;
    for (int i = 0; i < WN_MAX_PRODUCTS; i++) {
        int rows = wn_word_int_at(scene, "out", i, i ? 0 : cols);
        if (!rows) break;
        wn_scene_require(scene, !op->groups || (i == 0 && rows % op->groups == 0), "groups divide one weight");
        wn_product *product = &op->products[op->count++];
        type = wn_word_type_at(scene, "types", i, type);
        wn_add_weight(scene, names[i][0], &product->weight, type, rows, cols, 1);
        wn_array *out = wn_add_rows(scene, names[i][1], &product->out, op->accumulate ? WN_UPDATED : WN_WRITTEN, rows);
        wn_expect_rows(scene, out, wn_product_bound(type), 1);
    }
}

/* hidden=N gate=T up=T down=T; types default to the gate's. Returns the bound. */
static double shape_feed_forward(wn_scene *scene, wn_weight *gate, wn_weight *up, wn_weight *down) {
    int cols = wn_word_int(scene, "cols", 256), hidden = wn_word_int(scene, "hidden", 256);
    *gate = wn_shape_weight(scene, wn_word_type(scene, "gate", WN_F32), hidden, cols);
    *up = wn_shape_weight(scene, wn_word_type(scene, "up", gate->type), hidden, cols);
    *down = wn_shape_weight(scene, wn_word_type(scene, "down", gate->type), cols, hidden);
    return WN_BOUND_FEED_FORWARD_FACTOR *
           fmax(fmax(wn_product_bound(gate->type), wn_product_bound(up->type)), wn_product_bound(down->type));
}

/* valve=T limit=N. All but x. */
static void add_feed_forward(wn_scene *scene, wn_feed_forward_op *op) {
    double bound = shape_feed_forward(scene, &op->gate, &op->up, &op->down);
    int cols = op->gate.cols, hidden = op->gate.rows;
    op->limit = (float)wn_word_int(scene, "limit", 0);
    op->accumulate = wn_word_has(scene, "accumulate");
    wn_add_weight(scene, "gate", &op->gate, op->gate.type, hidden, cols, 1);
    wn_add_weight(scene, "up", &op->up, op->up.type, hidden, cols, 1);
    wn_add_weight(scene, "down", &op->down, op->down.type, cols, hidden, 1);
    if (wn_word_has(scene, "valve"))
        wn_add_weight(scene, "valve", &op->valve, wn_word_type(scene, "valve", WN_F32), 1, cols, 1);
    wn_expect_rows(scene, wn_add_rows(scene, "out", &op->out, op->accumulate ? WN_UPDATED : WN_WRITTEN, cols), bound,
                   TYPICAL_HIDDEN / 2);
}

void wn_declare_feed_forward(wn_scene *scene) {
    wn_add_rows(scene, "x", &scene->op.feed_forward.x, WN_READ, wn_word_int(scene, "cols", 256));
    add_feed_forward(scene, &scene->op.feed_forward);
}

/* ---- Routing ---- */

static void fill_ternary_row(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)unit;
    for (int i = 0; i < scene->op.route.router.cols; i++) {
        float value = (float)(wn_random(seed, i) % 3) - 1;
        wn_pack(array->type, &value, 1, (uint8_t *)out + wn_type_bytes(array->type, i));
    }
}

static void fill_with_nan(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    wn_fill_normal(scene, array, unit, seed, out);
    if (unit % 3 != 2) ((float *)out)[seed % scene->op.route.router.cols] = unit % 3 ? INFINITY : NAN;
}

static int count_experts(const wn_scene *scene, int row) {
    (void)row;
    return scene->op.route.router.rows;
}

static void score_experts(const wn_scene *scene, const wn_step *step, double *scores) {
    (void)step;
    const wn_route_op *op = &scene->op.route;
    const float *bias = wn_ref_pointer(op->bias);
    float logits[WN_MAX_EXPERTS];
    wn_reference_multiply(&op->router, wn_ref_pointer(op->router.data), wn_ref_pointer(op->x), logits);
    for (int i = 0; i < op->router.rows; i++)
        scores[i] = op->scale > 0 ? sqrt(wn_softplus(logits[i])) + (bias ? bias[i] : 0) : logits[i];
}

static void fill_indices(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)unit;
    int limit = array->per_row ? TABLE_TOKENS : scene->op.route.router.rows;
    for (size_t i = 0; i < array->unit_bytes / sizeof(int32_t); i++)
        ((int32_t *)out)[i] = (int32_t)(wn_random(seed, i) % limit);
}

/* Returns whether a table makes the choices. */
static bool add_scaled_routing(wn_scene *scene, wn_route_op *op) {
    op->scale = 1.5f;
    if (wn_word_has(scene, "bias")) wn_add_vector(scene, "bias", &op->bias, op->router.rows, 0, 0.3f);
    if (!wn_word_has(scene, "table")) return false;
    wn_add_vector(scene, "table", &op->table, TABLE_TOKENS * op->used, 0, 0)->fill = fill_indices;
    wn_add_rows(scene, "tokens", &op->tokens, WN_READ, 1)->fill = fill_indices;
    return true;
}

static void read_experts(wn_scene *scene, int *experts, int *used) {
    *experts = wn_word_int(scene, "of", 32);
    *used = wn_word_int(scene, "used", 2);
    wn_scene_require(scene, *used <= WN_MIN(*experts, WN_MAX_EXPERTS_USED) && *experts <= WN_MAX_EXPERTS,
                     "too many experts");
}

/* used=N of=EXPERTS type=T; `ties` makes the logits small integers, and `nan` spoils two rows in three. `scaled` is
 * DeepSeek's form, with a `bias` or a `table`. A feed-forward's words, with its `gate`, add a shared expert. */
void wn_declare_route(wn_scene *scene) {
    wn_route_op *op = &scene->op.route;
    int cols = wn_word_int(scene, "cols", 256), experts;
    read_experts(scene, &experts, &op->used);
    bool ties = wn_word_has(scene, "ties"), spoilt = wn_word_has(scene, "nan");
    wn_array *x = wn_add_rows(scene, "x", &op->x, WN_READ, cols);
    wn_array *router =
        wn_add_weight(scene, "router", &op->router, wn_word_type(scene, "type", WN_F32), experts, cols, 1);
    if (spoilt) x->fill = fill_with_nan;
    if (ties) x->fill = wn_fill_small_integers, router->fill = fill_ternary_row;
    wn_scene_require(scene, !ties || wn_type_describe(router->type)->block_values == 1, "ties need a float router");
    scene->candidates = count_experts;
    bool listed = wn_word_has(scene, "scaled") && add_scaled_routing(scene, op), exact = ties || listed;
    scene->score = exact ? NULL : score_experts;

    /* Two logits may change places across four times the bound on one. Without a bias, that hardly changes the share of
     * either rank. */
    double bound = wn_product_bound(router->type);
    wn_expectation *choices =
        wn_expect_rows(scene, wn_add_rows(scene, "choices", &op->choices, WN_WRITTEN, op->used), exact ? 0 : bound, 4);
    choices->format = listed ? WN_AS_INT32 : WN_AS_RANKED;
    wn_expectation *shares = wn_expect_rows(scene, wn_add_rows(scene, "shares", &op->shares, WN_WRITTEN, op->used),
                                            ties ? WN_BOUND_FAST_MATH : bound, 0);
    shares->may_be_nan = spoilt;
    shares->given = op->scale > 0 ? choices : NULL;
    if (!wn_word_has(scene, "gate")) return;
    x->refs[1] = &op->shared.x;
    add_feed_forward(scene, &op->shared);
}

/* ---- Experts: a unit of their weights is one expert's gate, up and down ---- */

static size_t matrix_bytes(const wn_weight *weight) {
    return WN_ROUND_UP(weight->rows * weight->row_bytes, WN_ALIGN);
}

static void fill_expert(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)unit;
    const wn_experts_op *op = &scene->op.experts;
    const wn_weight *weights[] = {&op->gate, &op->up, &op->down};
    wn_fill_pattern(out, array->unit_bytes, WN_POISON);
    for (size_t i = 0, at = 0; i < WN_COUNT(weights); at += matrix_bytes(weights[i++])) {
        size_t blocks = weights[i]->rows * weights[i]->row_bytes / wn_type_describe(weights[i]->type)->block_bytes;
        wn_random_blocks(weights[i]->type, wn_random(seed, i), 1 / sqrtf((float)weights[i]->cols), 0, blocks,
                         (uint8_t *)out + at);
    }
}

static bool is_absent(const wn_scene *scene, size_t expert) {
    return scene->absent && expert % 3 == 1;
}

static void fill_slot(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)seed;
    const wn_experts_op *op = &scene->op.experts;
    size_t stored = array->target->units - 1 - unit % array->target->units;
    wn_address gate =
        (is_absent(scene, unit) ? WN_ENTRY_ABSENT : WN_ENTRY_PRESENT) + stored * array->target->unit_bytes;
    wn_address up = gate + matrix_bytes(&op->gate);
    *(wn_expert_slot *)out = (wn_expert_slot){gate, up, up + matrix_bytes(&op->up)};
}

static bool is_among(const int32_t *choices, int count, int expert) {
    while (count > 0 && choices[count - 1] != expert) count--;
    return count > 0;
}

static void fill_choices(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)array;
    const wn_experts_op *op = &scene->op.experts;
    int32_t *choices = out;
    for (int i = 0; i < op->used; i++) {
        int expert = (int)(pow(wn_random_uniform(seed, i), scene->skewed ? 8 : 1) * op->experts);
        if (scene->timing && scene->kind == WN_STEP_DECODE) expert = (int)((unit * op->used + i) % op->experts);
        while (!scene->repeats && is_among(choices, i, expert)) expert = (expert + 1) % op->experts;
        choices[i] = expert;
    }
}

static size_t locate_expert_output(const wn_scene *scene, const wn_expectation *expectation, int row, int line) {
    const int32_t *choices = (const int32_t *)scene->arrays[0].image;
    if (is_absent(scene, choices[(size_t)row * expectation->lines + line])) return WN_NOWHERE;
    return wn_locate_in_rows(scene, expectation, row, line);
}

/* used=N of=EXPERTS limit=N; `skewed` sends most rows to a few experts, `repeats` lets a row choose one twice, and
 * `absent` leaves a third without a slot. In a timed decode step no two rows share an expert. */
void wn_declare_experts(wn_scene *scene) {
    wn_experts_op *op = &scene->op.experts;
    double bound = shape_feed_forward(scene, &op->gate, &op->up, &op->down);
    read_experts(scene, &op->experts, &op->used);
    op->limit = (float)wn_word_int(scene, "limit", 0);
    scene->repeats = wn_word_has(scene, "repeats");
    scene->skewed = wn_word_has(scene, "skewed");
    scene->absent = wn_word_has(scene, "absent");
    scene->flops = 6.0 * scene->rows * op->used * op->gate.rows * op->gate.cols;

    wn_array *choices = wn_add_rows(scene, "choices", &op->choices, WN_READ, op->used); /* the first array */
    choices->fill = fill_choices;
    choices->never_repeats = true;
    wn_add_rows(scene, "x", &op->x, WN_READ, op->gate.cols);
    size_t bytes = matrix_bytes(&op->gate) + matrix_bytes(&op->up) + matrix_bytes(&op->down);
    size_t most = scene->timing ? (size_t)scene->rows * op->used : WN_MAX(CHECKED_EXPERT_BYTES / bytes, 3) | 1;
    const wn_array *weights = wn_add_array(scene, (wn_array){.name = "weights",
                                                             .units = WN_MIN((size_t)op->experts, most),
                                                             .unit_bytes = bytes,
                                                             .mappable = true,
                                                             .fill = fill_expert});
    wn_add_array(scene, (wn_array){.name = "slots",
                                   .refs = {&op->slots},
                                   .units = op->experts,
                                   .unit_bytes = sizeof(wn_expert_slot),
                                   .target = weights,
                                   .fill = fill_slot});
    wn_expectation *out = wn_expect_rows(
        scene, wn_add_rows(scene, "out", &op->out, WN_WRITTEN, op->used * op->down.rows), bound, TYPICAL_HIDDEN / 2);
    out->lines = op->used;
    out->cols = op->down.rows;
    out->locate = locate_expert_output;
}

/* used=N */
void wn_declare_sum_experts(wn_scene *scene) {
    wn_sum_experts_op *op = &scene->op.sum_experts;
    op->width = wn_word_int(scene, "cols", 256);
    op->used = wn_word_int(scene, "used", 2);
    wn_add_rows(scene, "outputs", &op->outputs, WN_READ, op->used * op->width);
    wn_add_rows(scene, "shares", &op->shares, WN_READ, op->used);
    wn_expect_rows(scene, wn_add_rows(scene, "y", &op->y, WN_UPDATED, op->width), WN_BOUND_FLOAT, 0);
}
