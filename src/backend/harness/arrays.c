/* The kinds of array and of output that most ops have. */
#include <math.h>
#include <string.h>

#include "backend/harness/scene.h"
#include "base/random.h"

void wn_fill_pattern(void *to, size_t bytes, uint16_t pattern) {
    memcpy(to, &pattern, WN_MIN(bytes, sizeof pattern));
    for (size_t done = sizeof pattern; done < bytes; done *= 2)
        memcpy((uint8_t *)to + done, to, WN_MIN(done, bytes - done));
}

void wn_fill_normal(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    float *values = out;
    size_t count = array->unit_bytes / sizeof(float);
    for (size_t i = 0; i < count; i++) values[i] = array->mean + array->spread * wn_random_normal(seed, i);
    if (!scene->outliers || !array->per_row || array->role != WN_READ) return;
    if (unit % 4 == 2) memset(out, 0, array->unit_bytes);
    if (unit % 4 != 1) return;
    for (size_t i = wn_random(seed, count) % 29; i < count; i += 29) values[i] *= 2e7f;
}

void wn_fill_small_integers(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)scene;
    size_t count = array->unit_bytes / sizeof(float);
    const size_t nonzero[] = {count, 3, 0, 16};
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = wn_random(seed, i);
        ((float *)out)[i] = (bits >> 32) % count < nonzero[unit % 4] ? (float)(bits % 3) - 1 : 0;
    }
}

/* Padding gets values too, which no result may depend on. */
static void fill_weight_row(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)scene, (void)unit;
    wn_random_blocks(array->type, seed, array->spread, 0,
                     array->unit_bytes / wn_type_describe(array->type)->block_bytes, out);
}

wn_array *wn_add_array(wn_scene *scene, wn_array array) {
    scene->arrays[scene->array_count] = array;
    return &scene->arrays[scene->array_count++];
}

const wn_array *wn_array_named(const wn_scene *scene, const char *name) {
    const wn_array *array = scene->arrays;
    while (strcmp(array->name, name) != 0) array++;
    return array;
}

wn_array *wn_add_rows(wn_scene *scene, const char *name, wn_ref *ref, wn_role role, int cols) {
    return wn_add_array(scene, (wn_array){.name = name,
                                          .refs = {ref},
                                          .role = role,
                                          .units = scene->rows,
                                          .unit_bytes = cols * sizeof(float),
                                          .per_row = true,
                                          .fill = role == WN_WRITTEN ? NULL : wn_fill_normal,
                                          .spread = 1});
}

wn_array *wn_add_vector(wn_scene *scene, const char *name, wn_ref *ref, int count, float mean, float spread) {
    return wn_add_array(scene, (wn_array){.name = name,
                                          .refs = {ref},
                                          .units = 1,
                                          .unit_bytes = count * sizeof(float),
                                          .fill = wn_fill_normal,
                                          .mean = mean,
                                          .spread = spread});
}

void wn_add_gain(wn_scene *scene, const char *name, wn_ref *ref, int count) {
    wn_add_vector(scene, name, ref, count, 1, 0.2f);
}

wn_weight wn_shape_weight(wn_scene *scene, wn_type type, int rows, int cols) {
    wn_scene_require(scene, cols % 32 == 0, "a weight's rows are a multiple of 32 long");
    size_t unit = WN_MAX(wn_type_describe(type)->block_values, 32);
    size_t stored = WN_ROUND_UP(cols, unit) + (wn_word_has(scene, "padded") ? unit : 0);
    return (wn_weight){.type = type, .rows = rows, .cols = cols, .row_bytes = wn_type_bytes(type, stored)};
}

wn_array *wn_add_weight(wn_scene *scene, const char *name, wn_weight *weight, wn_type type, int rows, int cols,
                        float gain) {
    *weight = wn_shape_weight(scene, type, rows, cols);
    scene->flops += 2.0 * scene->rows * rows * cols;
    return wn_add_array(scene, (wn_array){.name = name,
                                          .refs = {&weight->data},
                                          .units = rows,
                                          .unit_bytes = weight->row_bytes,
                                          .mappable = true,
                                          .fill = fill_weight_row,
                                          .spread = gain / sqrtf((float)cols),
                                          .type = type});
}

double wn_product_bound(wn_type type) {
    return wn_type_describe(type)->block_values == 1 ? WN_BOUND_FLOAT_PRODUCT : WN_BOUND_PACKED_PRODUCT;
}

size_t wn_line_bytes(const wn_expectation *expectation) {
    if (expectation->format == WN_AS_LATENT) return wn_latent_bytes(expectation->latent);
    size_t value_bytes = expectation->format == WN_AS_INT8 ? 1 : expectation->format == WN_AS_F16 ? 2 : 4;
    return expectation->cols * value_bytes;
}

size_t wn_locate_in_rows(const wn_scene *scene, const wn_expectation *expectation, int row, int line) {
    (void)scene;
    return row * expectation->array->unit_bytes + line * wn_line_bytes(expectation);
}

wn_expectation *wn_expect(wn_scene *scene, wn_expectation expectation) {
    scene->expectations[scene->expectation_count] = expectation;
    return &scene->expectations[scene->expectation_count++];
}

wn_expectation *wn_expect_rows(wn_scene *scene, const wn_array *array, double bound, double typical) {
    return wn_expect(scene, (wn_expectation){.name = array->name,
                                             .array = array,
                                             .lines = 1,
                                             .cols = (int)(array->unit_bytes / sizeof(float)),
                                             .locate = wn_locate_in_rows,
                                             .bound = bound,
                                             .typical = typical});
}
