#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <cmocka.h>

#include "base/random.h"
#include "engine/sampler.h"

enum { SIZE = 301, PEAKS = WN_CEIL_DIV(SIZE, WN_PEAK_BLOCK), DRAWS = 10000 };

static const winnow_sampling plain = {.temperature = 1, .top_p = 1, .repeat_penalty = 1, .seed = 5};

/* The sampler's contract, in doubles and with no regard for speed. */
static void expected_shares(const winnow_sampling *sampling, const float *logits, double *shares) {
    int ranks[SIZE] = {0};
    double best = -INFINITY, total = 0, kept = 0, weights[SIZE];
    for (int i = 0; i < SIZE; i++) {
        for (int j = 0; j < SIZE; j++) ranks[i] += logits[j] > logits[i] || (logits[j] == logits[i] && j < i);
        best = fmax(best, logits[i]);
    }
    for (int i = 0; i < SIZE; i++) {
        weights[i] =
            !sampling->top_k || ranks[i] < sampling->top_k ? exp((logits[i] - best) / sampling->temperature) : 0;
        total += weights[i];
    }
    for (int i = 0; i < SIZE; i++) {
        double before = 0;
        for (int j = 0; j < SIZE; j++) before += ranks[j] < ranks[i] ? weights[j] : 0;
        bool stays = !ranks[i] || (before < sampling->top_p * total && weights[i] >= sampling->min_p);
        shares[i] = stays ? weights[i] : 0;
        kept += shares[i];
    }
    for (int i = 0; i < SIZE; i++) shares[i] /= kept;
}

static void check_shares(const winnow_sampling *sampling, const float *logits, const uint64_t *allowed) {
    double shares[SIZE];
    int counts[SIZE] = {0};
    float masked[SIZE];
    for (int i = 0; i < SIZE; i++) masked[i] = !allowed || allowed[i / 64] >> i % 64 & 1 ? logits[i] : -INFINITY;
    expected_shares(sampling, masked, shares);
    wn_sampler *sampler = wn_sampler_new(sampling, SIZE, NULL);
    for (int position = 0; position < DRAWS; position++)
        counts[wn_sampler_pick_among(sampler, (wn_logit_row){logits, NULL}, allowed, position)]++;
    wn_sampler_free(sampler);
    for (int i = 0; i < SIZE; i++) {
        double mean = shares[i] * DRAWS;
        if (fabs(counts[i] - mean) > (mean > 0 ? 5 * sqrt(mean) + 2 : 0))
            fail_msg("token %d was drawn %d times, not about %.1f", i, counts[i], mean);
    }
}

static void draws_follow_the_filtered_distribution(void **state) {
    (void)state;
    static const winnow_sampling cases[] = {
        {.temperature = 1, .top_p = 1, .repeat_penalty = 1, .seed = 1},
        {.temperature = 0.6f, .top_k = 20, .top_p = 1, .repeat_penalty = 1, .seed = 2},
        {.temperature = 1, .top_k = 20, .top_p = 0.8f, .repeat_penalty = 1, .seed = 3},
        {.temperature = 1.5f, .top_p = 0.7f, .repeat_penalty = 1, .seed = 4},
        {.temperature = 1, .top_p = 1, .min_p = 0.05f, .repeat_penalty = 1, .seed = 5},
        {.temperature = 2, .top_k = 100, .top_p = 0.9f, .min_p = 0.2f, .repeat_penalty = 1, .seed = 6},
        {.temperature = 1, .repeat_penalty = 1, .seed = 7},
        {.temperature = 1, .top_k = 1000, .top_p = 0.95f, .min_p = 1, .repeat_penalty = 1, .seed = 8},
        {.temperature = 1e-5f, .top_p = 1, .repeat_penalty = 1, .seed = 9},
    };
    float smooth[SIZE], tied[SIZE];
    for (int i = 0; i < SIZE; i++) {
        smooth[i] = 2 * wn_random_normal(1, i);
        tied[i] = floorf(smooth[i] / 2);
    }
    for (size_t i = 0; i < WN_COUNT(cases); i++) {
        check_shares(&cases[i], smooth, NULL);
        check_shares(&cases[i], tied, NULL);
        check_shares(&cases[i], smooth, (const uint64_t[]){0, UINT64_MAX, 0x0123456789abcdef, 0, UINT64_MAX});
        check_shares(&cases[i], tied, (const uint64_t[]){0, 0, 0x8000000000000001, 0, 1ull << 44});
    }
}

static void a_draw_depends_on_seed_and_position_alone(void **state) {
    (void)state;
    const float logits[SIZE] = {0};
    winnow_sampling other = plain;
    other.seed++;
    wn_sampler *used = wn_sampler_new(&plain, SIZE, NULL), *reseeded = wn_sampler_new(&other, SIZE, NULL);
    int differences = 0;
    for (int position = 0; position < 50; position++) {
        wn_sampler *fresh = wn_sampler_new(&plain, SIZE, NULL);
        winnow_token token = wn_sampler_pick(used, logits, position);
        assert_int_equal(wn_sampler_pick(fresh, logits, position), token);
        differences += wn_sampler_pick(reseeded, logits, position) != token;
        wn_sampler_free(fresh);
    }
    assert_true(differences > 45);
    wn_sampler_free(used);
    wn_sampler_free(reseeded);
}

/* A seed's text must not change between releases: these are the first one's draws. The nuclei hold from a few tokens
 * to most of them, and with a grid, thousands tie at their edge. */
static void top_p_keeps_its_draws_on_a_large_vocabulary(void **state) {
    (void)state;
    enum { LARGE = 248077, POSITIONS = 5 };
    static const struct {
        float spread, grid, top_p, min_p;
        winnow_token draws[POSITIONS];
    } cases[] = {
        {3, 0, 0.95f, 0, {96854, 186614, 58243, 25176, 47258}},
        {10, 0, 0.95f, 0, {97569, 185006, 58373, 25266, 47735}},
        {40, 0, 0.9f, 0, {81432, 156534, 54804, 40407, 54804}},
        {10, 1, 0.6f, 0, {95942, 184121, 56728, 21765, 46172}},
        {10, 0, 0.99f, 0.001f, {97356, 185006, 58371, 25302, 47735}},
        {10, 0, 1, 0.01f, {97569, 185006, 58575, 25422, 47820}},
    };
    static float logits[LARGE];
    for (size_t c = 0; c < WN_COUNT(cases); c++) {
        for (int i = 0; i < LARGE; i++) {
            logits[i] =
                cases[c].spread * (float)(wn_random_uniform(1, i) + wn_random_uniform(2, i) + wn_random_uniform(3, i));
            if (cases[c].grid > 0) logits[i] = floorf(logits[i] / cases[c].grid);
        }
        winnow_sampling sampling = plain;
        sampling.top_p = cases[c].top_p, sampling.min_p = cases[c].min_p;
        wn_sampler *sampler = wn_sampler_new(&sampling, LARGE, NULL);
        for (int position = 0; position < POSITIONS; position++)
            assert_int_equal(wn_sampler_pick(sampler, logits, position), cases[c].draws[position]);
        wn_sampler_free(sampler);
    }
}

static void the_likeliest_is_the_first_of_equals(void **state) {
    (void)state;
    float logits[SIZE] = {0}, peaks[PEAKS];
    assert_int_equal(wn_likeliest((wn_logit_row){logits, NULL}, SIZE), 0);
    for (int i = SIZE - 1; i >= 0; i--) {
        logits[i] = 1;
        wn_find_peaks(logits, SIZE, peaks);
        assert_int_equal(wn_likeliest((wn_logit_row){logits, NULL}, SIZE), i);
        assert_int_equal(wn_likeliest((wn_logit_row){logits, peaks}, SIZE), i);
    }
}

static void a_long_row_hides_its_likeliest_in_no_block_of_peaks(void **state) {
    (void)state;
    enum { SPAN = WN_PEAK_BLOCK * WN_PEAK_BLOCK, LONG = 3 * SPAN + 70 };
    static const int places[] = {0, SPAN - 1, SPAN, 2 * SPAN - 1, 2 * SPAN, 2 * SPAN + 64, 3 * SPAN, LONG - 1};
    static float logits[LONG], peaks[WN_CEIL_DIV(LONG, WN_PEAK_BLOCK)];
    for (size_t i = 0; i < WN_COUNT(places); i++) {
        logits[places[i]] = 1;
        wn_find_peaks(logits, LONG, peaks);
        assert_int_equal(wn_likeliest((wn_logit_row){logits, peaks}, LONG), places[i]);
        logits[places[i]] = 0;
    }
}

static void a_likeliest_of_zero_is_found_where_subnormals_are_flushed(void **state) {
    (void)state;
#ifdef __x86_64__
    enum { LONG = 2 * WN_PEAK_BLOCK * WN_PEAK_BLOCK, FLUSHING = 0x8040 };
    static float logits[LONG], peaks[LONG / WN_PEAK_BLOCK];
    for (int i = 0; i < LONG; i++) logits[i] = i == 777 ? 0 : -5;
    wn_find_peaks(logits, LONG, peaks);
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | FLUSHING);
    winnow_token token = wn_likeliest((wn_logit_row){logits, peaks}, LONG);
    _mm_setcsr(mode);
    assert_int_equal(token, 777);
#else
    print_message("only x86-64's way to set that mode is written\n");
    skip();
#endif
}

enum { BLOCKS = 2 * WN_PEAK_BLOCK + 9 };

static void compare_picks(int size, int trials) {
    uint64_t allowed[BLOCKS];
    float logits[BLOCKS * WN_PEAK_BLOCK], peaks[BLOCKS];
    for (int i = 0; i < BLOCKS; i++) allowed[i] = (uint64_t[]){0x5555, 0, UINT64_MAX, 1, 0xff00}[i % 5];
    for (int trial = 0; trial < trials; trial++) {
        for (int i = 0; i < size; i++) logits[i] = floorf(4 * wn_random_normal(trial, i)) / 2 - 3;
        wn_find_peaks(logits, size, peaks);
        winnow_sampling sampling = plain;
        sampling.top_k = (int[]){1, 20, 70, 0}[trial % 4], sampling.top_p = trial < trials / 2 ? 0.9f : 1;
        sampling.presence_penalty = (float[]){0, 1.5f, -4}[trial % 3];
        wn_sampler *sampler = wn_sampler_new(&sampling, size, NULL);
        for (int position = 0; position < 10; position++) {
            const uint64_t *mask = trial % 5 ? NULL : allowed;
            winnow_token token = wn_sampler_pick_among(sampler, (wn_logit_row){logits, NULL}, mask, position);
            assert_int_equal(wn_sampler_pick_among(sampler, (wn_logit_row){logits, peaks}, mask, position), token);
            wn_sampler_note(sampler, token, true);
        }
        wn_sampler_free(sampler);
    }
}

/* Only the longer row has enough peaks to set a bar from. */
static void peaks_change_no_pick(void **state) {
    (void)state;
    compare_picks(SIZE, 1200);
    compare_picks(BLOCKS * WN_PEAK_BLOCK - 19, 240);
}

static void peaks_show_any_logit_that_is_not_finite(void **state) {
    (void)state;
    float logits[SIZE] = {0}, peaks[PEAKS];
    for (int i = 0; i < 3 * SIZE; i++) {
        wn_find_peaks(logits, SIZE, peaks);
        assert_true(wn_all_finite(peaks, PEAKS));
        logits[i / 3] = (float[]){NAN, INFINITY, -INFINITY}[i % 3];
        wn_find_peaks(logits, SIZE, peaks);
        assert_false(wn_all_finite(peaks, PEAKS));
        logits[i / 3] = -3e38f;
    }
}

/* Token 0 is in the prompt, and token 1 was generated twice. */
static winnow_token pick_with_penalties(float presence, float frequency, float repeat, const float logits[3]) {
    wn_sampler *sampler = wn_sampler_new(
        &(winnow_sampling){
            .top_p = 1, .presence_penalty = presence, .frequency_penalty = frequency, .repeat_penalty = repeat},
        3, NULL);
    wn_sampler_note(sampler, 0, false);
    wn_sampler_note(sampler, 1, true);
    wn_sampler_note(sampler, 1, true);
    winnow_token token = wn_sampler_pick(sampler, logits, 0);
    wn_sampler_free(sampler);
    return token;
}

static void penalties_count_what_they_should(void **state) {
    (void)state;
    assert_int_equal(pick_with_penalties(5, 5, 1, (float[]){2, 0, 1}), 0);
    assert_int_equal(pick_with_penalties(0.9f, 0, 1, (float[]){0, 2, 1}), 1);
    assert_int_equal(pick_with_penalties(1.1f, 0, 1, (float[]){0, 2, 1}), 2);
    assert_int_equal(pick_with_penalties(0, 0.4f, 1, (float[]){0, 2, 1}), 1);
    assert_int_equal(pick_with_penalties(0, 0.6f, 1, (float[]){0, 2, 1}), 2);
    assert_int_equal(pick_with_penalties(-2, 0, 1, (float[]){0, 0, 1}), 1);
    assert_int_equal(pick_with_penalties(0, 0, 0.4f, (float[]){0, 1, 2}), 1);
    assert_int_equal(pick_with_penalties(0, 0, 1.9f, (float[]){0, 2, 1}), 1);
    assert_int_equal(pick_with_penalties(0, 0, 2.1f, (float[]){2, 2, 1}), 2);
    assert_int_equal(pick_with_penalties(0, 0, 2.1f, (float[]){-1, -1, -2}), 2);
}

static void banned_tokens_are_never_picked(void **state) {
    (void)state;
    const float logits[] = {0, 50, 0, 50, 50};
    for (int top_k = 0; top_k <= 5; top_k++) {
        winnow_sampling sampling = plain;
        sampling.top_k = top_k;
        wn_sampler *sampler = wn_sampler_new(&sampling, WN_COUNT(logits), NULL);
        for (int token = WN_COUNT(logits) - 1; token >= 0; token--)
            if (logits[token] > 0) wn_sampler_ban(sampler, token);
        for (int position = 0; position < 200; position++)
            assert_true(logits[wn_sampler_pick(sampler, logits, position)] == 0);
        wn_sampler_free(sampler);
    }
}

static void log_probabilities_are_the_models_own(void **state) {
    (void)state;
    float logits[SIZE];
    double total = 0;
    for (int i = 0; i < SIZE; i++) total += exp((logits[i] = (float)(i * 11 % SIZE) / 20 + 500) - 500.0);
    wn_sampler *sampler =
        wn_sampler_new(&(winnow_sampling){0.3f, .top_k = 2, .top_p = 1, .repeat_penalty = 2}, SIZE, NULL);
    wn_sampler_note(sampler, 5, true);
    wn_sampler_pick_among(sampler, (wn_logit_row){logits, NULL}, (const uint64_t[]){1 << 5, 0, 0, 0, 0}, 0);
    wn_logprobs logprobs;
    wn_sampler_logprobs(sampler, logits, 5, 100, &logprobs);
    assert_true(fabs(logprobs.picked.value - (logits[5] - 500 - log(total))) < 1e-5);
    assert_int_equal(logprobs.count, WN_MOST_ALTERNATIVES);
    for (int rank = 0; rank < logprobs.count; rank++) {
        wn_logprob entry = logprobs.likeliest[rank];
        assert_int_equal(entry.token * 11 % SIZE, SIZE - 1 - rank);
        assert_true(fabs(entry.value - (logits[entry.token] - 500 - log(total))) < 1e-5);
    }
    wn_sampler_free(sampler);
}

static void wild_logits_give_a_token_of_the_vocabulary(void **state) {
    (void)state;
    static const float values[] = {NAN, INFINITY, -INFINITY, 3e38f, -3e38f, 0};
    winnow_sampling sampling = plain;
    for (int i = 0; i < 6 * 6 * 6 * 4; i++) {
        const float logits[] = {values[i % 6], values[i / 6 % 6], values[i / 36 % 6]};
        sampling.top_k = i / 216 % 2 * 2;
        sampling.top_p = i / 432 ? 0.5f : 1;
        wn_sampler *sampler = wn_sampler_new(&sampling, 3, NULL);
        assert_in_range(wn_sampler_pick(sampler, logits, i), 0, 2);
        wn_sampler_free(sampler);
    }
}

static void settings_out_of_range_are_named(void **state) {
    (void)state;
    winnow_error error;
    winnow_sampling sampling = plain;
    sampling.top_p = NAN;
    assert_null(wn_sampler_new(&sampling, SIZE, &error));
    assert_non_null(strstr(error.message, "top_p"));
    assert_null(wn_sampler_new(&(winnow_sampling){0}, SIZE, &error));
    assert_non_null(strstr(error.message, "repeat_penalty is 0"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_the_filtered_distribution),
        cmocka_unit_test(a_draw_depends_on_seed_and_position_alone),
        cmocka_unit_test(top_p_keeps_its_draws_on_a_large_vocabulary),
        cmocka_unit_test(the_likeliest_is_the_first_of_equals),
        cmocka_unit_test(a_long_row_hides_its_likeliest_in_no_block_of_peaks),
        cmocka_unit_test(a_likeliest_of_zero_is_found_where_subnormals_are_flushed),
        cmocka_unit_test(peaks_change_no_pick),
        cmocka_unit_test(peaks_show_any_logit_that_is_not_finite),
        cmocka_unit_test(penalties_count_what_they_should),
        cmocka_unit_test(banned_tokens_are_never_picked),
        cmocka_unit_test(log_probabilities_are_the_models_own),
        cmocka_unit_test(wild_logits_give_a_token_of_the_vocabulary),
        cmocka_unit_test(settings_out_of_range_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
