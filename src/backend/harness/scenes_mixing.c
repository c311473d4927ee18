/* Scenes for the ops on a residual of several streams, and for the gated delta net.
 *
 * Words: streams=N width=N describe the residual, and taps=N a convolution. */
#include <math.h>

#include "backend/harness/scene.h"
#include "base/random.h"

static wn_array *add_residual(wn_scene *scene, wn_ref *ref, int *streams, int *width, bool written, double bound) {
    *streams = wn_word_int(scene, "streams", 4);
    *width = wn_word_int(scene, "width", 256);
    wn_scene_require(scene, *streams <= WN_MAX_STREAMS && *width % 32 == 0, "no model has such a residual");
    wn_array *residual = wn_add_rows(scene, "residual", ref, written ? WN_UPDATED : WN_READ, *streams * *width);
    if (written) wn_expect_rows(scene, residual, bound, 0);
    return residual;
}

/* Each stream has a size of its own, so that a norm over the wrong span shows. */
static void fill_streams(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    int width = scene->id == WN_OP_hyper_read ? scene->op.hyper_read.write.width : scene->op.manifold_read.write.width;
    wn_fill_normal(scene, array, unit, seed, out);
    for (size_t i = 0; i < array->unit_bytes / sizeof(float); i++)
        ((float *)out)[i] *= 0.5f * (float)(1 + i / width % 3);
}

/* Returns the shares. */
static wn_array *add_write(wn_scene *scene, wn_hyper_write_op *op) {
    wn_add_rows(scene, "y", &op->y, WN_READ, op->width);
    return wn_add_rows(scene, "shares", &op->shares, WN_READ, op->streams);
}

void wn_declare_hyper_write(wn_scene *scene) {
    wn_hyper_write_op *op = &scene->op.hyper_write;
    add_residual(scene, &op->residual, &op->streams, &op->width, true, WN_BOUND_FLOAT);
    add_write(scene, op);
}

/* rank=N down=T up=T inject=T; `write` applies a write first, whose shares the new ones replace unless `apart`. */
void wn_declare_hyper_read(wn_scene *scene) {
    wn_hyper_read_op *op = &scene->op.hyper_read;
    wn_hyper_write_op *write = &op->write;
    bool writes = wn_word_has(scene, "write");
    add_residual(scene, &write->residual, &write->streams, &write->width, writes, WN_BOUND_FLOAT)->fill = fill_streams;
    wn_array *shares = writes ? add_write(scene, write) : NULL;
    int flat = write->streams * write->width, rank = wn_word_int(scene, "rank", 32);
    op->epsilon = 1e-3f;
    wn_add_gain(scene, "gain", &op->gain, flat);
    wn_add_weight(scene, "down", &op->down, wn_word_type(scene, "down", WN_F32), rank, flat, (float)write->streams);
    wn_add_weight(scene, "up", &op->up, wn_word_type(scene, "up", op->down.type), flat, rank, 2);

    /* The sigmoid halves the relative error of the two products before it. */
    wn_expect_rows(scene, wn_add_rows(scene, "x", &op->x, WN_WRITTEN, write->width),
                   fmax(wn_product_bound(op->down.type), wn_product_bound(op->up.type)), 0);
    if (!wn_word_has(scene, "inject")) return;
    wn_add_weight(scene, "inject", &op->inject, wn_word_type(scene, "inject", WN_F32), write->streams, flat,
                  (float)write->streams);
    if (shares && !wn_word_has(scene, "apart")) {
        shares->refs[1] = &op->shares;
        shares->role = WN_UPDATED;
    } else {
        shares = wn_add_rows(scene, "new shares", &op->shares, WN_WRITTEN, write->streams);
    }
    wn_expect_rows(scene, shares, wn_product_bound(op->inject.type), 1);
}

/* Returns the mixing. */
static wn_array *add_manifold_write(wn_scene *scene, wn_manifold_write_op *op) {
    wn_add_rows(scene, "y", &op->y, WN_READ, op->width);
    return wn_add_rows(scene, "mixing", &op->mixing, WN_READ, op->streams * (1 + op->streams));
}

void wn_declare_manifold_write(wn_scene *scene) {
    wn_manifold_write_op *op = &scene->op.manifold_write;
    add_residual(scene, &op->residual, &op->streams, &op->width, true, WN_BOUND_FLOAT);
    add_manifold_write(scene, op);
}

/* type=T iterations=N; `write` and `apart` are as for hyper_read, and `last` has `pre` alone. */
void wn_declare_manifold_read(wn_scene *scene) {
    wn_manifold_read_op *op = &scene->op.manifold_read;
    wn_manifold_write_op *write = &op->write;
    bool writes = wn_word_has(scene, "write"), last = wn_word_has(scene, "last");
    add_residual(scene, &write->residual, &write->streams, &write->width, writes, WN_BOUND_FLOAT)->fill = fill_streams;
    wn_array *mixing = writes ? add_manifold_write(scene, write) : NULL;
    int streams = write->streams, logits = last ? streams : streams * (2 + streams);
    op->iterations = wn_word_int(scene, "iterations", 20);
    op->epsilon = 1e-3f;
    op->floor = 0.02f; /* large enough to be missed */
    wn_add_weight(scene, "mixer", &op->mixer, wn_word_type(scene, "type", WN_F32), logits, streams * write->width, 1);
    wn_add_vector(scene, "base", &op->base, logits, 0, 1);
    wn_add_vector(scene, "scales", &op->scales, last ? 1 : 3, 0.8f, 0.2f);
    wn_add_gain(scene, "gain", &op->gain, write->width);
    double bound = wn_product_bound(op->mixer.type);
    wn_expect_rows(scene, wn_add_rows(scene, "x", &op->x, WN_WRITTEN, write->width), bound, 0);
    if (last) return;
    if (mixing && !wn_word_has(scene, "apart")) {
        mixing->refs[1] = &op->mixing;
        mixing->role = WN_UPDATED;
    } else {
        mixing = wn_add_rows(scene, "new mixing", &op->mixing, WN_WRITTEN, streams * (1 + streams));
    }
    wn_expect_rows(scene, mixing, bound, 0);
}

static int add_convolution(wn_scene *scene, wn_ref *ref, int channels) {
    int taps = wn_word_int(scene, "taps", 4);
    wn_scene_require(scene, taps >= 2 && taps <= WN_MAX_CONV_TAPS, "no model has such a convolution");
    wn_add_vector(scene, "conv", ref, channels * taps, 0, 1 / sqrtf((float)taps));
    return taps;
}

/* dilation=N */
void wn_declare_ngram_mix(wn_scene *scene) {
    wn_ngram_mix_op *op = &scene->op.ngram_mix;
    add_residual(scene, &op->residual, &op->streams, &op->width, true, WN_BOUND_FAST_MATH);
    int flat = op->streams * op->width;
    op->dilation = wn_word_int(scene, "dilation", 3);
    op->epsilon = 1e-3f;
    op->taps = add_convolution(scene, &op->conv, flat);
    wn_add_rows(scene, "key", &op->key, WN_READ, flat)->spread = 3;
    wn_add_rows(scene, "value", &op->value, WN_READ, op->width);
    wn_add_gain(scene, "key gain", &op->key_gain, flat);
    wn_add_gain(scene, "query gain", &op->query_gain, flat);
    wn_add_gain(scene, "conv gain", &op->conv_gain, flat);
    op->history = wn_add_state(scene, (wn_expectation){.name = "history",
                                                       .lines = (op->taps - 1) * op->dilation,
                                                       .cols = flat,
                                                       .bound = WN_BOUND_FAST_MATH});
}

/* From heads that remember hundreds of rows to heads whose decay over a few rows underflows. */
static void fill_rates(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)array, (void)unit;
    static const float rates[] = {0.003f, 16, 0.05f, 1, 0.3f};
    for (int head = 0; head < scene->op.delta_net.value_heads; head++)
        ((float *)out)[head] = -rates[head % WN_COUNT(rates)] * (float)(0.5 + wn_random_uniform(seed, head));
}

/* heads=KEY,VALUE dim=N; `silu` replaces the sigmoid gate. */
void wn_declare_delta_net(wn_scene *scene) {
    wn_delta_net_op *op = &scene->op.delta_net;
    op->key_heads = wn_word_int_at(scene, "heads", 0, 2);
    op->value_heads = wn_word_int_at(scene, "heads", 1, op->key_heads);
    op->dim = wn_word_int(scene, "dim", 32);
    wn_scene_require(scene, op->dim % 32 == 0 && op->dim <= WN_MAX_DELTA_DIM, "no model has such heads");
    op->sigmoid_gate = !wn_word_has(scene, "silu");
    op->epsilon = 1e-4f; /* keeps the norm from magnifying the error where q . k happens to be near 0 */
    int heads = op->value_heads, channels = (2 * op->key_heads + heads) * op->dim;
    double bound = scene->kind == WN_STEP_PROMPT ? WN_BOUND_CHUNKED_DELTA : WN_BOUND_FAST_MATH;
    scene->flops = 6.0 * scene->rows * heads * op->dim * op->dim;

    op->taps = add_convolution(scene, &op->conv, channels);
    wn_add_rows(scene, "qkv", &op->qkv, WN_READ, channels);
    wn_add_rows(scene, "gate", &op->gate, WN_READ, heads * op->dim);
    wn_add_rows(scene, "alpha", &op->alpha, WN_READ, heads);
    wn_add_rows(scene, "beta", &op->beta, WN_READ, heads);
    wn_add_vector(scene, "rate", &op->rate, heads, 0, 0)->fill = fill_rates;
    wn_add_vector(scene, "rate bias", &op->rate_bias, heads, 0, 1);
    wn_add_gain(scene, "gain", &op->gain, op->dim);
    wn_expect_rows(scene, wn_add_rows(scene, "out", &op->out, WN_WRITTEN, heads * op->dim), bound, 0);
    op->history = wn_add_state(scene, (wn_expectation){.name = "history", .lines = op->taps - 1, .cols = channels});
    op->matrix = wn_add_state(
        scene, (wn_expectation){.name = "matrix", .lines = heads, .cols = op->dim * op->dim, .bound = bound});
}
