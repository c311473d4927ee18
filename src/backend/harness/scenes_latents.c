/* Scenes for making latent rows, choosing among them and attending to them. latent_rows.c has the words for their
 * format, and block=N is the tokens that one stands for. */
#include <math.h>
#include <string.h>

#include "backend/harness/latent_rows.h"
#include "backend/reference/reference.h"
#include "base/half.h"
#include "base/random.h"

#define EPSILON 1e-3f /* large enough to be missed */

static const wn_latent_layout *layout_of(const wn_scene *scene) {
    return scene->id == WN_OP_compress         ? &scene->op.compress.latents
           : scene->id == WN_OP_select_latents ? &scene->op.select_latents.keys
                                               : &scene->op.attend_latents.latents;
}

static void fill_page(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    const wn_latent_layout *layout = layout_of(scene);
    wn_fill_pattern(out, array->unit_bytes, WN_POISON);
    for (int i = 0; layout->block && i < wn_page_positions(scene, unit) / layout->block; i++)
        wn_draw_stored_latent(scene, &layout->format, wn_random(seed, i),
                              (uint8_t *)out + layout->rows + i * wn_latent_bytes(&layout->format));
}

static void add_pages(wn_scene *scene, wn_latent_layout *layout, int dim, int block, bool read) {
    *layout = (wn_latent_layout){wn_read_latent_format(scene, dim), wn_word_int(scene, "block", block), WN_ALIGN};
    wn_scene_require(scene, layout->block != 1 && layout->block <= 128 && (layout->block & (layout->block - 1)) == 0,
                     "a block is a power of two from 2 to 128");
    size_t bytes = layout->block ? WN_PAGE_TOKENS / layout->block * wn_latent_bytes(&layout->format) : 0;
    wn_add_pages(scene, layout->rows + WN_ROUND_UP(bytes, WN_ALIGN) + WN_ALIGN, read ? fill_page : NULL);
}

/* ---- With `exact`, a row's values are the gains or their negatives, so that a back end has the reference's very
 * numbers to round. Many of them lie halfway between two steps. ---- */

static void fill_signs(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)unit;
    if (scene->id == WN_OP_compress) seed = 0; /* every token of a block must agree */
    for (size_t i = 0; i < array->unit_bytes / sizeof(float); i++)
        ((float *)out)[i] = wn_random(seed, i % layout_of(scene)->format.dim) % 2 ? 1 : -1;
}

/* Groups differ in size, so that their scales do. */
static void fill_gain(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)unit;
    for (size_t i = 0; i < array->unit_bytes / sizeof(float); i++) {
        float gain = (i / WN_FP8_GROUP % 2 ? 1.35f : 0.55f) * (1 + 0.2f * wn_random_normal(seed, i));
        float coarse =
            (float)(1 + wn_random(seed, i) % 1024) * 0x1p-9f * (i % 7 || i % WN_FP8_GROUP > 31 ? 1 : 0x1p-13f);
        ((float *)out)[i] = !scene->exact                                       ? gain
                            : layout_of(scene)->format.rounding == WN_ROUND_FP4 ? rintf(gain * 64) / 64
                                                                                : coarse;
    }
}

/* ---- Compression ---- */

static size_t locate_latent(const wn_scene *scene, const wn_expectation *latents, int row, int line) {
    (void)line;
    const wn_latent_layout *layout = layout_of(scene);
    int position = wn_position_of(scene, row);
    if ((position + 1) % layout->block != 0) return WN_NOWHERE;
    return wn_page_of(scene, row) + layout->rows + position % WN_PAGE_TOKENS / layout->block * wn_line_bytes(latents);
}

/* `overlap`; sharp=N scales the gates. An `exact` case starts at position 0. */
void wn_declare_compress(wn_scene *scene) {
    wn_compress_op *op = &scene->op.compress;
    const wn_latent_format *format = &op->latents.format;
    add_pages(scene, &op->latents, WN_MAX_LATENT_DIM, 4, false);
    op->overlap = wn_word_has(scene, "overlap");
    op->epsilon = scene->exact ? 0 : EPSILON;
    int width = op->overlap ? 2 * format->dim : format->dim, block = op->latents.block;
    float spread = scene->exact ? 0 : (float)wn_word_int(scene, "sharp", 1);

    wn_add_latent_frequencies(scene, &op->frequencies, format);
    wn_add_vector(scene, "gain", &op->gain, format->dim, 0, 0)->fill = fill_gain;
    wn_add_vector(scene, "bias", &op->bias, block * width, 0, spread);
    wn_add_rows(scene, "values", &op->values, WN_READ, width)->fill = scene->exact ? fill_signs : wn_fill_normal;
    wn_add_rows(scene, "gates", &op->gates, WN_READ, width)->spread = spread;
    wn_expectation *latents = wn_expect(scene, wn_latent_expectation(scene, "latents", format, 1));
    latents->array = scene->pages;
    latents->locate = locate_latent;
    scene->pages->traffic = (double)wn_line_bytes(latents) * scene->rows / block;

    op->ring.capacity = op->overlap ? 2 * block : block;
    op->ring.offset =
        wn_add_state(scene, (wn_expectation){.name = "ring", .lines = op->ring.capacity, .cols = 2 * width});
    scene->states->traffic = 2.0 * WN_MIN(scene->rows, op->ring.capacity) * 2 * width * sizeof(float);
}

/* ---- Selection ---- */

static void fill_index_queries(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)array;
    const wn_select_latents_op *op = &scene->op.select_latents;
    const wn_latent_format *format = &op->keys.format;
    for (int head = 0; head < op->heads; head++) {
        float *query = (float *)out + (size_t)head * format->dim;
        wn_draw_latent(scene, format, wn_random(seed, head), query);
        wn_settle_latent(format, query);
        wn_rotate_latent(scene, format, -wn_position_of(scene, (int)unit), query);
    }
}

static int count_keys(const wn_scene *scene, int row) {
    return (wn_position_of(scene, row) + 1) / scene->op.select_latents.keys.block;
}

static void score_keys(const wn_scene *scene, const wn_step *step, double *scores) {
    wn_reference_latent_scores(step, &scene->op.select_latents, 0, scores);
}

/* heads=N top=N `scores`; `ties` makes the scores small integers, and uneven=N sets the groups' sizes further apart. */
void wn_declare_select_latents(wn_scene *scene) {
    wn_select_latents_op *op = &scene->op.select_latents;
    const wn_latent_format *format = &op->keys.format;
    op->heads = wn_word_int(scene, "heads", 32);
    op->top = wn_read_top(scene, 16);
    scene->ties = wn_word_has(scene, "ties");
    scene->uneven = wn_word_int(scene, "uneven", 0);
    add_pages(scene, &op->keys, 128, 4, true);
    wn_add_latent_frequencies(scene, &op->frequencies, format);
    wn_add_rows(scene, "q", &op->q, WN_READ, op->heads * format->dim)->fill = fill_index_queries;
    wn_add_rows(scene, "weights", &op->weights, WN_READ, op->heads)->fill =
        scene->ties ? wn_fill_small_integers : wn_fill_normal;
    scene->candidates = count_keys;
    scene->score = score_keys;
    double bound = scene->ties                                      ? 0
                   : scene->uneven && scene->kind == WN_STEP_PROMPT ? WN_BOUND_FP8_SCORE
                                                                    : WN_BOUND_SCORE;
    wn_expect_selection(
        scene, &(wn_selection){&op->blocks, &op->scores, op->top, op->keys.block, op->heads, format->dim, bound});
}

enum { UNIQUE, TIES, EQUAL, BITS, SIGNS, NORMAL };
static const char *const score_patterns[] = {"unique", "ties", "equal", "bits", "signs"};

static float draw_score(int pattern, size_t row, uint64_t seed, int width, int i) {
    static const float extremes[] = {0.0f, -0.0f, 0.0f, -0.0f, -1, -0x1p-149f, -INFINITY, -0x1p127f};
    uint64_t bits = wn_random(seed, i);
    switch (pattern) {
    case UNIQUE: return (float)((seed % width + (uint64_t)i * 4194319) % width) - 0.75f * (float)width; /* a prime */
    case TIES: return (float)(bits % (3 + 10 * (row % 4)));
    case EQUAL: return 1.5f * (float)(row % 4) - 1.5f;
    case BITS:
        return wn_bits_float((row % 2 ? 0xbf7fff00u : 0x3f7fff00u) + (uint32_t)(bits % (row % 4 < 2 ? 2 : width)));
    case SIGNS: return bits % 1024 == 0 ? INFINITY : bits % 1024 == 1 ? 0x1p-149f : extremes[bits >> 61];
    default: return wn_random_normal(seed, i);
    }
}

static void fill_scores(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)array;
    int width = scene->op.top_k.width;
    for (int i = 0; i < width; i++) ((float *)out)[i] = draw_score(scene->pattern, unit, seed, width, i);
}

static int count_scores(const wn_scene *scene, int row) {
    (void)row;
    return scene->op.top_k.width;
}

/* width=N top=N. Scores are normal, or: `unique`; small integers, with `ties`; all `equal`; `bits` apart; or, with
 * `signs`, zeros of both signs among the largest and the smallest magnitudes. */
void wn_declare_top_k(wn_scene *scene) {
    wn_top_k_op *op = &scene->op.top_k;
    op->width = wn_word_int(scene, "width", 2048);
    op->top = wn_read_top(scene, 512);
    while (scene->pattern < NORMAL && !wn_word_has(scene, score_patterns[scene->pattern])) scene->pattern++;
    wn_add_rows(scene, "scores", &op->scores, WN_READ, op->width)->fill = fill_scores;
    scene->candidates = count_scores;
    wn_expect_rows(scene, wn_add_rows(scene, "chosen", &op->chosen, WN_WRITTEN, op->top), 0, 0)->format =
        WN_AS_ASCENDING;
}

/* ---- Attention ---- */

/* Works back from a settled latent row. The norm turns c * u into u when c^2 = epsilon / (1 - mean(u^2)). */
static void fill_kv(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)array;
    const wn_latent_format *format = &scene->op.attend_latents.latents.format;
    const float *gain = (const float *)wn_array_named(scene, "gain")->image;
    int dim = format->dim, position = wn_position_of(scene, (int)unit);
    float *kv = out;
    for (int i = 0; i < dim; i++) kv[i] = wn_random_normal(seed, i);
    wn_reference_normalize(kv, gain, dim, 0, kv);
    for (int i = 0; i < dim; i++) kv[i] *= 0.95f;
    wn_rotate_latent(scene, format, position, kv);
    wn_settle_latent(format, kv);
    wn_rotate_latent(scene, format, -position, kv);
    for (int i = 0; i < dim; i++) kv[i] /= gain[i];
    double scale = sqrt(EPSILON / (1 - wn_reference_dot(kv, kv, dim) / dim));
    for (int i = 0; i < dim; i++) kv[i] = (float)(kv[i] * scale);
}

static void fill_blocks(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)array;
    const wn_attend_latents_op *op = &scene->op.attend_latents;
    wn_draw_blocks(scene, (int)unit, op->latents.block, op->top, seed, out);
}

static void skip_heads(wn_scene *scene) {
    wn_attend_latents_op *op = &scene->op.attend_latents;
    op->heads = op->top = op->latents.block = 0;
}

static void count_attention(wn_scene *scene) {
    const wn_attend_latents_op *op = &scene->op.attend_latents;
    double window = 0, blocks = 0, bytes = (double)wn_latent_bytes(&op->latents.format);
    for (int row = 0; row < scene->rows; row++) {
        int seen = wn_position_of(scene, row) + 1, visible = op->latents.block ? seen / op->latents.block : 0;
        window += WN_MIN(seen, op->window.capacity);
        blocks += op->top ? WN_MIN(visible, op->top) : visible;
    }
    scene->flops = 4 * (window + blocks) * op->heads * op->latents.format.dim;
    scene->pages->traffic = fmin(blocks * bytes + 1, (double)wn_array_bytes(scene->pages));
    scene->states->traffic = bytes * op->window.capacity * scene->run_count;
}

/* heads=N window=N; with no block, the window alone. top=N and `shared` are as for attend. */
void wn_declare_attend_latents(wn_scene *scene) {
    wn_attend_latents_op *op = &scene->op.attend_latents;
    const wn_latent_format *format = &op->latents.format;
    op->heads = wn_word_int(scene, "heads", 4);
    op->top = wn_read_top(scene, 0);
    scene->shared = wn_word_has(scene, "shared");
    add_pages(scene, &op->latents, WN_MAX_LATENT_DIM, op->top ? 4 : 0, true);
    op->epsilon = scene->exact ? 0 : EPSILON;

    wn_add_latent_frequencies(scene, &op->frequencies, format);
    wn_add_vector(scene, "gain", &op->kv_gain, format->dim, 0, 0)->fill = fill_gain;
    wn_add_vector(scene, "sinks", &op->sinks, op->heads, 1, 1.5f);
    wn_add_rows(scene, "kv", &op->kv, WN_READ, format->dim)->fill = scene->exact ? fill_signs : fill_kv;
    wn_add_rows(scene, "q", &op->q, WN_READ, op->heads * format->dim)->spread = 0.3f;
    if (op->top) {
        wn_array *blocks = wn_add_rows(scene, "blocks", &op->blocks, WN_READ, op->top);
        blocks->fill = fill_blocks;
        blocks->never_repeats = true;
    }

    /* A line for each head, since sinks make their sizes differ. */
    wn_expectation *out = wn_expect_rows(
        scene, wn_add_rows(scene, "out", &op->out, WN_WRITTEN, op->heads * format->dim), WN_BOUND_ATTENTION, 0);
    out->lines = op->heads;
    out->cols = format->dim;
    op->window.capacity = wn_word_int(scene, "window", 128);
    op->window.offset = wn_add_state(scene, wn_latent_expectation(scene, "window", format, op->window.capacity));
    scene->keep_state_only = skip_heads;
    count_attention(scene);
}
