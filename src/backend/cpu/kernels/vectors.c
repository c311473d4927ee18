/* Passes over rows of activations. */
#include <float.h>

#include "backend/cpu/kernels/simd.h"

static void quantize(const float *values, int first, int count, int cols, wn_input_span *row) {
    for (unsigned at = first; at < (unsigned)(first + count); at += WN_GROUP, values += WN_GROUP) {
        wn_input_span *span = &row[at / WN_SPAN];
        unsigned g = at % WN_SPAN / WN_GROUP;
        float step = group_magnitude(values) * (1.0f / 127);
        int sums[2];
        round_group(values, step >= FLT_MIN ? 1 / step : 0, span->codes + at % WN_SPAN, sums);
        span->scales[g] = step;
        span->sums[g] = step * (float)(sums[0] + sums[1]);
        for (int half = 0; half < 2; half++) span->half_sums[half][g] = step * (float)sums[half];
    }
    if (first + count < cols || cols % WN_SPAN == 0) return;
    wn_input_span *last = &row[cols / WN_SPAN];
    memset(last->codes + cols % WN_SPAN, 0, WN_SPAN - cols % WN_SPAN);
    for (int g = cols % WN_SPAN / WN_GROUP; g < WN_SPAN_GROUPS; g++)
        last->scales[g] = last->sums[g] = last->half_sums[0][g] = last->half_sums[1][g] = 0;
}

static float dot(const float *a, const float *b, int count) {
    floats sums[GROUP_VECTORS] = {{0}};
    for (int first = 0; first < count; first += WN_GROUP, a += WN_GROUP, b += WN_GROUP) {
        UNROLL for (size_t v = 0; v < GROUP_VECTORS; v++) sums[v] =
            multiply_add(load(a + v * LANES), load(b + v * LANES), sums[v]);
    }
    UNROLL for (int v = 1; v < GROUP_VECTORS; v++) sums[0] += sums[v];
    return sum_lanes(sums[0]);
}

static void scale(const float *x, const float *gain, float factor, int count, float *out) {
    if (gain)
        for (int i = 0; i < count; i += LANES) store(out + i, load(x + i) * factor * load(gain + i));
    else
        for (int i = 0; i < count; i += LANES) store(out + i, load(x + i) * factor);
}

static void add_scaled(const float *x, float factor, int count, float *out) {
    int i = 0;
    for (; i + LANES <= count; i += LANES) store(out + i, load(out + i) + load(x + i) * factor);
    for (; i < count; i++) out[i] += x[i] * factor;
}

static void clamp(float low, float high, int count, float *x) {
    for (int i = 0; i < count; i += LANES) store(x + i, clamped(load(x + i), low, high));
}

static void gate(const float *x, const float *gates, bool silu, int count, float *out) {
    for (int i = 0; i < count; i += LANES) {
        floats g = load(gates + i), factor = sigmoid(g);
        store(out + i, load(x + i) * (silu ? g * factor : factor));
    }
}

static void convolve(const float *const *inputs, const float *weights, int taps, int count, float *out) {
    for (int i = 0; i < count; i += LANES) {
        floats sum = {0};
        for (int tap = 0; tap < taps; tap++)
            sum = multiply_add(load(&weights[tap * count + i]), load(inputs[tap] + i), sum);
        store(out + i, sum * sigmoid(sum));
    }
}

/* ---- Rotation ---- */

/* Angles reach 10^6, so whole quarter turns are taken off in float64. Taylor series do the rest. */
static void angles(int position, const float *frequencies, int pairs, float *cosines, float *sines) {
    typedef double doubles __attribute__((vector_size(8 * LANES)));
    for (int first = 0; first < pairs; first += LANES) {
        floats rates = {0};
        if (first + LANES <= pairs)
            rates = load(frequencies + first);
        else
            memcpy(&rates, frequencies + first, (pairs - first) * sizeof(float));
        doubles exact = __builtin_convertvector(rates * (float)position, doubles) * 0.63661977236758134;
        doubles whole = exact + 0x1.8p52 - 0x1.8p52;
        ints quarters = __builtin_convertvector(whole, ints);
        floats x = __builtin_convertvector((exact - whole) * 1.5707963267948966, floats), square = x * x;
        floats sine = splat(1), cosine = splat(1);
        UNROLL for (int n = 10; n > 0; n -= 2) {
            sine = multiply_add(square * (-1.0f / (float)(n * (n + 1))), sine, splat(1));
            cosine = multiply_add(square * (-1.0f / (float)(n * (n - 1))), cosine, splat(1));
        }
        sine *= x;
        ints odd = (quarters & 1) != 0, flipped = (quarters & 2) != 0;
        floats c = choose(odd, -sine, cosine), s = choose(odd, cosine, sine);
        store(cosines + first, choose(flipped, -c, c));
        store(sines + first, choose(flipped, -s, s));
    }
}

INLINE void rotate_pairs(const float *restrict cosines, const float *restrict sines, size_t pairs, size_t stride,
                         size_t partner, float *restrict head) {
    for (size_t i = 0; i < pairs; i++) {
        float a = head[i * stride], b = head[i * stride + partner];
        head[i * stride] = a * cosines[i] - b * sines[i];
        head[i * stride + partner] = a * sines[i] + b * cosines[i];
    }
}

static void rotate(const float *cosines, const float *sines, int pairs, bool adjacent, float *head) {
    if (adjacent)
        rotate_pairs(cosines, sines, pairs, 2, 1, head);
    else
        rotate_pairs(cosines, sines, pairs, 1, pairs, head);
}

void FOR_ISA(wn_fill_vectors)(wn_cpu_kernels *kernels) {
    kernels->quantize = quantize;
    kernels->dot = dot;
    kernels->scale = scale;
    kernels->add_scaled = add_scaled;

    kernels->clamp = clamp;
    kernels->gate = gate;
    kernels->convolve = convolve;
    kernels->angles = angles;
    kernels->rotate = rotate;
}
