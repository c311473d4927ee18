/* Random blocks and the encoders. Decoding is checked against the gguf package, in tests/e2e/test_types.py. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "base/random.h"
#include "format/types.h"

#define TYPE_ITEM(name, id, values, bytes) WN_##name,
static const wn_type TYPES[] = {WN_WEIGHT_TYPES(TYPE_ITEM)};

enum { VALUES = 1 << 18 };
static uint8_t blocks[4 * VALUES + 1], other_blocks[4 * VALUES + 2];
static float values[VALUES], decoded[VALUES];

static size_t block_count(wn_type type) {
    return VALUES / (size_t)wn_type_describe(type)->block_values;
}

static void types_are_found_by_name_and_id(void **state) {
    (void)state;
    wn_type type = WN_F32;
    assert_true(wn_type_parse("iq4_Xs", &type) && type == WN_IQ4_XS);
    assert_false(wn_type_parse("Q4", &type));
    assert_string_equal(wn_type_describe(42)->name, "Q2_0");
    assert_null(wn_type_describe(4));
    assert_null(wn_type_describe(UINT32_MAX));
    assert_int_equal(wn_type_bytes(WN_IQ4_NL, 160), 90);
}

static void random_blocks_have_the_asked_moments(void **state) {
    (void)state;
    static const float scales[] = {0.001f, 0.02f, 1, 30};
    for (size_t t = 0; t < WN_COUNT(TYPES); t++) {
        for (size_t s = 0; s < WN_COUNT(scales); s++) {
            wn_random_blocks(TYPES[t], s, scales[s], 0, block_count(TYPES[t]), blocks + 1);
            wn_unpack(TYPES[t], blocks + 1, VALUES, values);
            double sum = 0, squares = 0;
            for (size_t i = 0; i < VALUES; i++) {
                sum += values[i];
                squares += (double)values[i] * values[i];
            }
            /* Groups share a scale and an offset, so there are only some thousands of independent draws. */
            double mean = sum / VALUES / scales[s], rms = sqrt(squares / VALUES) / scales[s];
            if (!(fabs(mean) < 0.03 && fabs(rms - 1) < 0.03))
                fail_msg("%s at %g: mean %g and RMS %g of that", wn_type_describe(TYPES[t])->name, scales[s], mean,
                         rms);
        }
    }
}

static void random_blocks_are_finite_at_any_scale(void **state) {
    (void)state;
    static const float scales[] = {0, 1e-30f, 1e30f};
    for (size_t t = 0; t < WN_COUNT(TYPES); t++) {
        for (size_t s = 0; s < WN_COUNT(scales); s++) {
            wn_random_blocks(TYPES[t], 1, scales[s], 0, block_count(TYPES[t]) / 16, blocks);
            wn_unpack(TYPES[t], blocks, VALUES / 16, values);
            for (size_t i = 0; i < VALUES / 16; i++) assert_true(fabsf(values[i]) <= 100 * scales[s] + 1e-30f);
        }
    }
}

static void any_piece_of_a_stream_is_the_same_bytes(void **state) {
    (void)state;
    for (size_t t = 0; t < WN_COUNT(TYPES); t++) {
        size_t bytes = (size_t)wn_type_describe(TYPES[t])->block_bytes, total = block_count(TYPES[t]);
        wn_random_blocks(TYPES[t], 7, 1, 0, total, blocks);
        for (size_t first = 0, count = 0; first + count <= total; first += count, count = 3 * count + 1) {
            other_blocks[count * bytes] = 0x5a;
            wn_random_blocks(TYPES[t], 7, 1, first, count, other_blocks);
            assert_memory_equal(other_blocks, blocks + first * bytes, count * bytes);
            assert_int_equal(other_blocks[count * bytes], 0x5a);
        }
        wn_random_blocks(TYPES[t], 8, 1, 0, total, other_blocks);
        assert_memory_not_equal(other_blocks, blocks, 64);
    }
}

static void packing_errs_by_no_more_than_its_step(void **state) {
    (void)state;
    /* As a share of the block's largest magnitude: half a level and the scale's own rounding. In Q4_0 a value as large
     * as the extreme, of the other sign, is a whole level off. */
    static const struct {
        wn_type type;
        float bound;
    } cases[] = {{WN_F32, 0},
                 {WN_F16, 0x1p-11f},
                 {WN_BF16, 0x1p-8f},
                 {WN_Q8_0, 0.5f / 127 + 0x1p-11f},
                 {WN_Q4_0, 0.125f + 0x1p-11f}};
    for (size_t i = 0; i < VALUES; i++) values[i] = i < 32 ? 0 : wn_random_normal(3, i);
    for (size_t c = 0; c < WN_COUNT(cases); c++) {
        assert_true(wn_can_pack(cases[c].type));
        wn_pack(cases[c].type, values, VALUES, blocks + 1);
        wn_unpack(cases[c].type, blocks + 1, VALUES, decoded);
        for (size_t block = 0; block < VALUES; block += 32) {
            float largest = 0;
            for (size_t i = block; i < block + 32; i++) largest = fmaxf(largest, fabsf(values[i]));
            for (size_t i = block; i < block + 32; i++)
                assert_true(fabsf(decoded[i] - values[i]) <= cases[c].bound * largest);
        }
    }
    assert_false(wn_can_pack(WN_IQ2_S));
}

static void q4_0_rounds_to_the_nearest_level(void **state) {
    (void)state;
    for (int i = 0; i < 32; i++) values[i] = (float)(i % 16 - 8) * 0.25f + (i % 16 == 3 ? 0.1f : 0);
    wn_pack(WN_Q4_0, values, 32, blocks);
    wn_unpack(WN_Q4_0, blocks, 32, decoded);
    for (int i = 0; i < 32; i++) assert_true(decoded[i] == (float)(i % 16 - 8) * 0.25f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(types_are_found_by_name_and_id),
        cmocka_unit_test(random_blocks_have_the_asked_moments),
        cmocka_unit_test(random_blocks_are_finite_at_any_scale),
        cmocka_unit_test(any_piece_of_a_stream_is_the_same_bytes),
        cmocka_unit_test(packing_errs_by_no_more_than_its_step),
        cmocka_unit_test(q4_0_rounds_to_the_nearest_level),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
