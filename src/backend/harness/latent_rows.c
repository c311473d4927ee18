/* Latent rows as inputs, and the words that describe them: `f32`, `f16` or `packed` is their storage, `fp8` or `fp4`
 * their rounding, and dim=N rotated=N their shape. With `exact`, nothing is rotated by more than an angle of 0. */
#include <math.h>
#include <string.h>

#include "backend/harness/latent_rows.h"
#include "backend/reference/reference.h"
#include "base/random.h"

wn_latent_format wn_read_latent_format(wn_scene *scene, int dim) {
    wn_latent_format format = {.dim = wn_word_int(scene, "dim", dim), .rotated = wn_word_int(scene, "rotated", 64)};
    format.rounding = wn_word_has(scene, "fp8")   ? WN_ROUND_FP8
                      : wn_word_has(scene, "fp4") ? WN_ROUND_FP4
                                                  : WN_ROUND_NONE;
    format.storage = wn_word_has(scene, "packed") ? WN_LATENT_PACKED
                     : wn_word_has(scene, "f16")  ? WN_LATENT_F16
                                                  : WN_LATENT_F32;
    scene->needs_precise = format.storage == WN_LATENT_F32 && wn_word_has(scene, "f32");
    scene->needs_fast = format.storage != WN_LATENT_F32;
    scene->exact = wn_word_has(scene, "exact") || wn_word_has(scene, "ties");
    wn_scene_require(scene, scene->needs_precise || scene->needs_fast, "the case names no storage");
    wn_scene_require(scene, format.storage != WN_LATENT_PACKED || format.rounding, "packing needs a rounding");
    wn_scene_require(scene,
                     format.dim <= WN_MAX_LATENT_DIM && (format.dim & (format.dim - 1)) == 0 &&
                         format.rotated <= format.dim && format.rotated % WN_FP8_GROUP == 0,
                     "no model has such latent rows");
    return format;
}

void wn_add_latent_frequencies(wn_scene *scene, wn_ref *ref, const wn_latent_format *format) {
    wn_array *frequencies = wn_add_vector(scene, "frequencies", ref, format->rotated / 2, 0, 0);
    if (!scene->exact) frequencies->fill = wn_fill_frequencies;
}

/* FP4 rounds in the basis of this transform, which is its own inverse. */
static void to_or_from_rounding_basis(const wn_latent_format *format, float *values) {
    for (int half = 1; format->rounding == WN_ROUND_FP4 && half < format->dim; half *= 2) {
        for (int i = 0; i < format->dim; i += (i + 1) % half ? 1 : half + 1) {
            double a = values[i], b = values[i + half];
            values[i] = (float)((a + b) * M_SQRT1_2);
            values[i + half] = (float)((a - b) * M_SQRT1_2);
        }
    }
}

/* Half of the groups are smaller than the others, by up to 2^uneven, and one row in eight is zeros. */
static float uneven_size(const wn_scene *scene, uint64_t seed, int group) {
    uint64_t bits = wn_random(seed + 1, group);
    return seed % 8 == 0 ? 0 : bits % 2 ? 8 : ldexpf(8, -(int)(bits / 2 % (scene->uneven + 1)));
}

void wn_draw_latent(const wn_scene *scene, const wn_latent_format *format, uint64_t seed, float *values) {
    static const float sizes[] = {0.35f, 0.7f, 1, 1.55f};
    int group = format->rounding == WN_ROUND_FP4 ? WN_FP4_GROUP : WN_FP8_GROUP;
    for (int i = 0; i < format->dim; i++) {
        values[i] = scene->ties ? (float)(wn_random(seed, i) % 3) - 1
                                : wn_random_normal(seed, i) * sizes[wn_random(~seed, i / group) % WN_COUNT(sizes)];
        if (scene->uneven) values[i] *= uneven_size(scene, seed, i / group);
    }
    to_or_from_rounding_basis(format, values);
}

void wn_draw_stored_latent(const wn_scene *scene, const wn_latent_format *format, uint64_t seed, void *stored) {
    float values[WN_MAX_LATENT_DIM];
    wn_draw_latent(scene, format, seed, values);
    wn_latent_store(format, values, stored);
}

void wn_settle_latent(const wn_latent_format *format, float *values) {
    float stored[WN_MAX_LATENT_DIM], rounded[WN_MAX_LATENT_DIM];
    wn_latent_store(format, values, stored);
    wn_latent_load(format, stored, rounded);
    to_or_from_rounding_basis(format, rounded);
    for (int i = 0; i < format->dim; i++) values[i] += 0.2f * (rounded[i] - values[i]);
}

void wn_rotate_latent(const wn_scene *scene, const wn_latent_format *format, int position, float *values) {
    const wn_buffer frequencies = {.address = (uintptr_t)wn_array_named(scene, "frequencies")->image};
    wn_latent_rotate(format, (wn_ref){&frequencies, 0}, position, values);
}

wn_expectation wn_latent_expectation(const wn_scene *scene, const char *name, const wn_latent_format *format,
                                     int lines) {
    double bound = format->rounding                   ? WN_BOUND_FLOAT
                   : format->storage == WN_LATENT_F16 ? WN_BOUND_STORED_F16
                                                      : WN_BOUND_FLOAT;
    return (wn_expectation){.name = name,
                            .format = WN_AS_LATENT,
                            .latent = format,
                            .lines = lines,
                            .cols = format->dim,
                            .bound = scene->exact ? 0 : bound};
}
