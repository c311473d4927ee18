/* Scenes for the paged caches, block selection and attention.
 *
 * Words: `f32`, `f16` or `int8` is the cache's type, dim=N a head's size, and block=N the tokens of a block. Heads are
 * normed given `gain`, and rotated given pairs=N, which may be `adjacent`. */
#include <math.h>
#include <string.h>

#include "backend/harness/scene.h"
#include "backend/reference/reference.h"
#include "base/half.h"
#include "base/random.h"

static wn_cache_type read_cache_type(wn_scene *scene) {
    wn_cache_type type = wn_word_has(scene, "f16")    ? WN_CACHE_F16
                         : wn_word_has(scene, "int8") ? WN_CACHE_INT8
                                                      : WN_CACHE_F32;
    scene->needs_precise = type == WN_CACHE_F32 && wn_word_has(scene, "f32");
    scene->needs_fast = type != WN_CACHE_F32;
    wn_scene_require(scene, scene->needs_precise || scene->needs_fast, "the case names no type of cache");
    return type;
}

static int read_dim(wn_scene *scene) {
    int dim = wn_word_int(scene, "dim", 64);
    wn_scene_require(scene, dim % 32 == 0 && dim <= WN_MAX_HEAD_DIM, "no model has such heads");
    return dim;
}

static int read_block(wn_scene *scene) {
    int block = wn_word_int(scene, "block", 4);
    wn_scene_require(scene, block > 1 && WN_PAGE_TOKENS % block == 0, "blocks must divide a page");
    return block;
}

/* A gap before and after each plane catches what strays from it. */
static size_t lay_out_kv(wn_scene *scene, wn_kv_layout *kv, int heads) {
    *kv = (wn_kv_layout){.type = read_cache_type(scene), .heads = heads, .dim = read_dim(scene), .keys = WN_ALIGN};
    size_t plane = WN_ROUND_UP(wn_kv_plane_bytes(kv), WN_ALIGN) + WN_ALIGN;
    kv->values = kv->keys + plane;
    return kv->values + plane;
}

static size_t lay_out_index(wn_scene *scene, wn_index_layout *index) {
    *index = (wn_index_layout){read_cache_type(scene), read_block(scene), read_dim(scene), WN_ALIGN};
    wn_scene_require(scene, index->type != WN_CACHE_INT8, "index keys are f32 or f16");
    size_t bytes = (size_t)(WN_PAGE_TOKENS / index->block) * index->dim * wn_cache_value_bytes(index->type);
    return index->keys + WN_ROUND_UP(bytes, WN_ALIGN) + WN_ALIGN;
}

/* Returns whether it changes a head. */
static bool add_prep(wn_scene *scene, wn_head_prep *prep, int dim) {
    bool gain = wn_word_has(scene, "gain");
    prep->epsilon = 1e-3f;
    prep->pairs = wn_word_int(scene, "pairs", 0);
    prep->adjacent = wn_word_has(scene, "adjacent");
    wn_scene_require(scene, 2 * prep->pairs <= dim, "more pairs than a head has");
    if (gain) wn_add_gain(scene, "gain", &prep->gain, dim);
    if (prep->pairs)
        wn_add_vector(scene, "frequencies", &prep->frequencies, prep->pairs, 0, 0)->fill = wn_fill_frequencies;
    return gain || prep->pairs;
}

static void fill_exact_in_f16(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    wn_fill_normal(scene, array, unit, seed, out);
    for (float *value = out; value < (float *)out + array->unit_bytes / sizeof(float); value++)
        *value = wn_from_f16(wn_to_f16(*value));
}

static void fill_cache(const wn_scene *scene, wn_cache_type type, uint64_t seed, size_t count, void *out) {
    for (size_t i = 0; i < count; i++) {
        float value = scene->ties ? (float)(wn_random(seed, i) % 3) - 1 : wn_random_normal(seed, i);
        if (type == WN_CACHE_F32)
            ((float *)out)[i] = value;
        else if (type == WN_CACHE_F16)
            ((uint16_t *)out)[i] = wn_to_f16(value);
        else
            ((int8_t *)out)[i] = (int8_t)(value * 36); /* the normal draws stay within 3.5 */
    }
}

static wn_expectation *expect_stored(wn_scene *scene, const char *name, wn_cache_type type, int lines, int cols) {
    static const wn_expectation manners[] = {
        [WN_CACHE_F32] = {.format = WN_AS_F32, .bound = WN_BOUND_FLOAT},
        [WN_CACHE_F16] = {.format = WN_AS_F16, .bound = WN_BOUND_STORED_F16},
        [WN_CACHE_INT8] = {.format = WN_AS_INT8, .bound = WN_BOUND_STORED_INT8, .typical = WN_TYPICAL_INT8},
    };
    wn_expectation *stored = wn_expect(scene, manners[type]);
    stored->name = name;
    stored->array = scene->pages;
    stored->lines = lines;
    stored->cols = cols;
    scene->pages->traffic += (double)wn_line_bytes(stored) * lines * scene->rows;
    return stored;
}

/* ---- Appending ---- */

static size_t locate_cell(const wn_scene *scene, const wn_expectation *plane, int row, int head) {
    const wn_kv_layout *kv = &scene->op.append_kv.kv;
    int position = wn_position_of(scene, row);
    size_t cell = plane->cols == kv->dim ? wn_kv_cell(kv, head, position) : wn_kv_scales(kv, head, position);
    return wn_page_of(scene, row) + plane->offset + cell;
}

/* heads=N */
void wn_declare_append_kv(wn_scene *scene) {
    static const char *const names[] = {"keys", "values", "keys' scales", "values' scales"};
    wn_append_kv_op *op = &scene->op.append_kv;
    const wn_kv_layout *kv = &op->kv;
    wn_add_pages(scene, lay_out_kv(scene, &op->kv, wn_word_int(scene, "heads", 2)), NULL);
    add_prep(scene, &op->prep, kv->dim);
    wn_add_rows(scene, "k", &op->k, WN_READ, kv->heads * kv->dim);
    wn_add_rows(scene, "v", &op->v, WN_READ, kv->heads * kv->dim);
    for (int i = 0; i < (kv->type == WN_CACHE_INT8 ? 4 : 2); i++) {
        wn_expectation *plane = i < 2
                                    ? expect_stored(scene, names[i], kv->type, kv->heads, kv->dim)
                                    : expect_stored(scene, names[i], WN_CACHE_F16, kv->heads, kv->dim / WN_INT8_GROUP);
        plane->offset = i % 2 ? kv->values : kv->keys;
        plane->locate = locate_cell;
    }
}

static size_t locate_index_key(const wn_scene *scene, const wn_expectation *keys, int row, int line) {
    (void)keys, (void)line;
    const wn_index_layout *index = &scene->op.append_index.index;
    int position = wn_position_of(scene, row);
    if ((position + 1) % index->block != 0) return WN_NOWHERE;
    return wn_page_of(scene, row) + wn_index_key(index, position / index->block);
}

void wn_declare_append_index(wn_scene *scene) {
    wn_append_index_op *op = &scene->op.append_index;
    wn_add_pages(scene, lay_out_index(scene, &op->index), NULL);
    add_prep(scene, &op->prep, op->index.dim);
    wn_add_rows(scene, "k", &op->k, WN_READ, op->index.dim);
    expect_stored(scene, "keys", op->index.type, 1, op->index.dim)->locate = locate_index_key;
    scene->pages->traffic /= op->index.block;
    op->history =
        wn_add_state(scene, (wn_expectation){.name = "history", .lines = op->index.block - 1, .cols = op->index.dim});
}

/* ---- Selection ---- */

static void fill_index_page(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    const wn_index_layout *index = &scene->op.select_blocks.index;
    size_t keys = wn_page_positions(scene, unit) / index->block;
    wn_fill_pattern(out, array->unit_bytes, WN_POISON);
    fill_cache(scene, index->type, seed, keys * index->dim, (uint8_t *)out + index->keys);
}

static int count_blocks(const wn_scene *scene, int row) {
    return (wn_position_of(scene, row) + 1) / scene->op.select_blocks.index.block;
}

static void score_blocks(const wn_scene *scene, const wn_step *step, double *scores) {
    wn_reference_block_scores(step, &scene->op.select_blocks, 0, scores);
}

/* heads=N top=N `scores`; `ties` makes the scores small integers, unless heads are prepared. */
void wn_declare_select_blocks(wn_scene *scene) {
    wn_select_blocks_op *op = &scene->op.select_blocks;
    op->heads = wn_word_int(scene, "heads", 4);
    op->top = wn_read_top(scene, 8);
    scene->ties = wn_word_has(scene, "ties");
    wn_add_pages(scene, lay_out_index(scene, &op->index), fill_index_page);
    bool prepared = add_prep(scene, &op->prep, op->index.dim);
    wn_add_rows(scene, "q", &op->q, WN_READ, op->heads * op->index.dim)->fill =
        scene->ties ? wn_fill_small_integers : fill_exact_in_f16;
    scene->candidates = count_blocks;
    scene->score = score_blocks;
    double bound = prepared ? WN_BOUND_ROUNDED_SCORE : scene->ties ? 0 : WN_BOUND_SCORE;
    wn_expect_selection(
        scene, &(wn_selection){&op->blocks, &op->scores, op->top, op->index.block, op->heads, op->index.dim, bound});
}

/* ---- Attention ---- */

static void fill_kv_page(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    const wn_kv_layout *kv = &scene->op.attend.kv;
    size_t count = (size_t)wn_page_positions(scene, unit) * kv->dim;
    wn_fill_pattern(out, array->unit_bytes, WN_POISON);
    for (int part = 0; part < 2 * kv->heads; part++) {
        uint8_t *plane = (uint8_t *)out + (part % 2 ? kv->values : kv->keys);
        fill_cache(scene, kv->type, wn_random(seed, part), count, plane + wn_kv_cell(kv, part / 2, 0));
        if (kv->type != WN_CACHE_INT8) continue;
        uint16_t *scales = (uint16_t *)(plane + wn_kv_scales(kv, part / 2, 0));
        for (size_t i = 0; i < count / WN_INT8_GROUP; i++)
            scales[i] = wn_to_f16((float)(0.7 + 0.6 * wn_random_uniform(seed + part + 1, i)) / 36);
    }
}

static void fill_blocks(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)array;
    wn_draw_blocks(scene, (int)unit, scene->op.attend.block, scene->op.attend.top, seed, out);
}

/* Each cell counts once, however many rows attend to it. */
static void count_attention(wn_scene *scene) {
    const wn_attend_op *op = &scene->op.attend;
    double cells = 0, stored = 0;
    for (int row = 0; row < scene->rows; row++) {
        int seen = wn_position_of(scene, row) + 1;
        cells += op->top ? WN_MIN(seen, op->top * op->block + seen % op->block) : seen;
    }
    for (int i = 0; i < scene->run_count; i++) stored += scene->runs[i].position + scene->runs[i].rows;
    scene->flops = 4 * cells * op->heads * op->kv.dim;
    scene->pages->traffic = fmin(cells, stored) * 2 * (double)wn_kv_plane_bytes(&op->kv) / WN_PAGE_TOKENS;
}

/* heads=QUERY,CACHE `gated`; top=N makes it sparse, and with `shared` a row keeps 80% of the blocks of the one before.
 * sharp=N scales the queries, and so the scores and their errors, until a few cells take all the weight. */
void wn_declare_attend(wn_scene *scene) {
    wn_attend_op *op = &scene->op.attend;
    op->heads = wn_word_int_at(scene, "heads", 0, 4);
    op->gated = wn_word_has(scene, "gated");
    op->top = wn_read_top(scene, 0);
    op->block = op->top ? read_block(scene) : 0;
    scene->shared = wn_word_has(scene, "shared");
    wn_add_pages(scene, lay_out_kv(scene, &op->kv, wn_word_int_at(scene, "heads", 1, op->heads)), fill_kv_page);
    wn_scene_require(scene, op->heads % op->kv.heads == 0, "cache heads must divide query heads");
    count_attention(scene);

    int width = op->heads * op->kv.dim, sharpness = wn_word_int(scene, "sharp", 1);
    double bound = sharpness * (op->kv.type == WN_CACHE_INT8 ? WN_BOUND_ATTENTION_INT8 : WN_BOUND_ATTENTION);
    if (add_prep(scene, &op->prep, op->kv.dim)) bound *= WN_BOUND_PREPARED_FACTOR;
    wn_array *q = wn_add_rows(scene, "q", &op->q, WN_READ, op->gated ? 2 * width : width);
    q->fill = fill_exact_in_f16;
    q->spread = (float)sharpness;
    if (op->top) {
        wn_array *blocks = wn_add_rows(scene, "blocks", &op->blocks, WN_READ, op->top);
        blocks->fill = fill_blocks;
        blocks->never_repeats = true;
    }
    wn_expect_rows(scene, wn_add_rows(scene, "out", &op->out, WN_WRITTEN, width), bound, 0);
}
