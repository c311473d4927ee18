/* Random weights of any type. Every bit pattern is a valid code, so a block is random bytes with its scale replaced.
 * Scales take either sign, which makes the mean 0 even where the levels are lopsided. */
#include <math.h>

#include "base/half.h"
#include "base/random.h"
#include "format/blocks/layouts.h"

enum { SCALE_CHOICES = 16, BATCH_BYTES = 8192 };

typedef struct recipe {
    float unit_rms; /* of random codes and group scales, with d = 1 */
    size_t d_at;    /* the offset of d */
    float centre;   /* the field after d, as a multiple of d, that centres the levels; 0 if there is none */
} recipe;

static const recipe RECIPES[WN_TYPE_LIMIT] = {
    [WN_Q2_0] = {1.225f, 0, 0},
    [WN_Q4_0] = {4.64f, 0, 0},
    [WN_Q4_1] = {4.61f, 0, -7.5f},
    [WN_Q5_0] = {9.24f, 0, 0},
    [WN_Q5_1] = {9.23f, 0, -15.5f},
    [WN_Q8_0] = {73.9f, 0, 0},
    [WN_IQ4_NL] = {67.4f, 0, 0},
    [WN_MXFP4] = {5.85f, 0, 0},
    [WN_Q2_K] = {13.9f, offsetof(wn_block_q2_k, d), 1.5f},
    [WN_Q3_K] = {43.5f, offsetof(wn_block_q3_k, d), 0},
    [WN_Q4_K] = {258, 0, 7.5f},
    [WN_Q5_K] = {527, 0, 15.5f},
    [WN_Q6_K] = {1360, offsetof(wn_block_q6_k, d), 0},
    [WN_IQ1_S] = {7.19f, 0, 0},
    [WN_IQ1_M] = {7.19f, 0, 0},
    [WN_IQ2_XXS] = {53.4f, 0, 0},
    [WN_IQ2_XS] = {56, 0, 0},
    [WN_IQ2_S] = {56.4f, 0, 0},
    [WN_IQ3_XXS] = {142, 0, 0},
    [WN_IQ3_S] = {140, 0, 0},
    [WN_IQ4_XS] = {1240, 0, 0},
};

/* Bytes `start` to `start + length - 1` of the seed's stream. */
static void random_bytes(uint64_t seed, size_t start, size_t length, uint8_t *out) {
    for (; length && start % 8; length--, start++) *out++ = (uint8_t)(wn_random(seed, start / 8) >> 8 * (start % 8));
    for (size_t i = 0; i < length / 8; i++) {
        uint64_t word = wn_random(seed, start / 8 + i);
        memcpy(out + 8 * i, &word, sizeof word);
    }
    uint64_t tail = wn_random(seed, (start + length) / 8);
    memcpy(out + length / 8 * 8, &tail, length % 8);
}

static uint16_t finite_f16(float value) {
    return wn_to_f16(WN_MAX(-WN_F16_MAX, WN_MIN(value, WN_F16_MAX)));
}

/* The scale fields that a block may get. Its own random bits choose among them. */
typedef struct scale_choices {
    uint16_t fields[SCALE_CHOICES][2];
    int exponent, larger_below; /* MXFP4: exponent + 1 if the random byte is below this */
} scale_choices;

static scale_choices choose_scales(const recipe *r, float rms) {
    scale_choices choices;
    float scale = rms / r->unit_rms;
    for (int i = 0; i < SCALE_CHOICES; i++) {
        float d = scale * (i & 1 ? -1.0f : 1.0f) * (0.7f + 0.0807f * (float)(i >> 1)); /* these factors have RMS 1 */
        choices.fields[i][0] = finite_f16(d);
        choices.fields[i][1] = finite_f16(d * r->centre);
    }
    /* scale = ratio * 2^(power - 1). A share p of doubled scales gives a mean square of 1 + 3p. */
    int power;
    float ratio = 2 * frexpf(WN_MAX(scale, 0x1p-126f), &power);
    choices.exponent = WN_MIN(power + 127, 250);
    choices.larger_below = (int)((ratio * ratio - 1) / 3 * 256);
    return choices;
}

static void set_iq1_m_scales(const scale_choices *choices, size_t count, wn_block_iq1_m *blocks) {
    for (wn_block_iq1_m *b = blocks; b < blocks + count; b++) {
        uint16_t d = choices->fields[b->scales[0] >> 12][0];
        for (int i = 0; i < 4; i++) b->scales[i] = (uint16_t)((b->scales[i] & 0xfff) | (d >> 4 * i & 15) << 12);
    }
}

static void set_scales(wn_type type, const scale_choices *choices, size_t count, void *blocks) {
    size_t stride = (size_t)wn_type_describe(type)->block_bytes;
    uint8_t *field = (uint8_t *)blocks + RECIPES[type].d_at;
    if (type == WN_IQ1_M) {
        set_iq1_m_scales(choices, count, blocks);
    } else if (type == WN_MXFP4) {
        for (; count--; field += stride) *field = (uint8_t)(choices->exponent + (*field < choices->larger_below));
    } else if (RECIPES[type].centre != 0) {
        for (; count--; field += stride) memcpy(field, choices->fields[*field % SCALE_CHOICES], 2 * sizeof(uint16_t));
    } else {
        for (; count--; field += stride) memcpy(field, choices->fields[*field % SCALE_CHOICES], sizeof(uint16_t));
    }
}

static void random_scalars(wn_type type, uint64_t seed, float rms, size_t first, size_t count, uint8_t *out) {
    float values[BATCH_BYTES / sizeof(float)];
    if (type == WN_F16) rms = WN_MIN(rms, WN_F16_MAX / 4); /* no draw is beyond 3.5 */
    for (size_t done = 0; done < count; done += WN_COUNT(values)) {
        size_t batch = WN_MIN(count - done, WN_COUNT(values));
        for (size_t i = 0; i < batch; i++) values[i] = rms * wn_random_normal(seed, first + done + i);
        wn_pack(type, values, batch, out + wn_type_bytes(type, done));
    }
}

void wn_random_blocks(wn_type type, uint64_t seed, float rms, size_t first, size_t count, void *blocks) {
    const wn_type_info *info = wn_type_describe(type);
    if (info->block_values == 1) {
        random_scalars(type, seed, rms, first, count, blocks);
        return;
    }
    scale_choices choices = choose_scales(&RECIPES[type], rms);
    size_t bytes = (size_t)info->block_bytes, most = BATCH_BYTES / bytes; /* so that both passes run in the L1 cache */
    for (size_t done = 0; done < count; done += most) {
        size_t batch = WN_MIN(count - done, most);
        uint8_t *out = (uint8_t *)blocks + done * bytes;
        random_bytes(seed, (first + done) * bytes, batch * bytes, out);
        set_scales(type, &choices, batch, out);
    }
}
