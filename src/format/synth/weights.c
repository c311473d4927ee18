/* Tensors whose rows are made on demand. */
#include <string.h>

#include "base/random.h"
#include "format/synth/family.h"

typedef struct random_source {
    uint64_t seed;
    float rms;
} random_source;

typedef struct uniform_source {
    uint64_t seed;
    float low, high;
} uniform_source;

static uint64_t seed_of(const char *name) {
    uint64_t seed = 0;
    for (; *name; name++) seed = wn_random(seed, (uint8_t)*name);
    return seed;
}

static wn_type type_for_rows(wn_type type, int64_t row_length) {
    if (row_length % wn_type_describe(type)->block_values == 0) return type;
    switch (type) {
    case WN_Q2_0:
    case WN_Q2_K:
    case WN_Q3_K: return WN_Q4_0;
    case WN_Q4_K: return WN_Q5_0;
    case WN_Q5_K: return WN_Q5_1;
    case WN_Q6_K: return WN_Q8_0;
    default: return WN_IQ4_NL;
    }
}

static void make_random_rows(const wn_tensor *tensor, size_t first, size_t count, void *out) {
    const random_source *source = tensor->source;
    size_t blocks = (size_t)(tensor->shape[0] / wn_type_describe(tensor->type)->block_values);
    wn_random_blocks(tensor->type, source->seed, source->rms, first * blocks, count * blocks, out);
}

void wn_synth_add_random(wn_gguf *gguf, const char *name, wn_type type, const int64_t shape[4], float rms) {
    random_source source = {seed_of(name), rms};
    wn_gguf_add_tensor(gguf, name, type_for_rows(type, shape[0]), shape, make_random_rows, &source, sizeof source);
}

static void make_uniform_rows(const wn_tensor *tensor, size_t first, size_t count, void *out) {
    const uniform_source *source = tensor->source;
    size_t length = (size_t)tensor->shape[0];
    for (size_t i = 0; i < count * length; i++) {
        float value =
            source->low + (source->high - source->low) * (float)wn_random_uniform(source->seed, first * length + i);
        memcpy((char *)out + i * sizeof value, &value, sizeof value);
    }
}

void wn_synth_add_uniform(wn_gguf *gguf, const char *name, int length, float low, float high) {
    uniform_source source = {seed_of(name), low, high};
    wn_gguf_add_tensor(gguf, name, WN_F32, (int64_t[]){length, 1, 1, 1}, make_uniform_rows, &source, sizeof source);
}
