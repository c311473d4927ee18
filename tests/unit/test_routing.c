/* Synthetic routing has the locality that it was fitted to, and is a function of the position alone. */
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "engine/routing.h"

#include <cmocka.h>

enum { EXPERTS = 512, USED = 10, POSITIONS = 6400 };

static const wn_network network = {.architecture = "qwen4exp", .layers = 2, .experts = EXPERTS, .experts_used = USED};

static double distinct_experts(const wn_routing *routing, int window) {
    int total = 0;
    for (int first = 0; first < POSITIONS; first += window) {
        bool seen[EXPERTS] = {false};
        const int32_t *choices = wn_routing_choices(routing, 1, first);
        for (int i = 0; i < window * USED; i++) {
            total += !seen[choices[i]];
            seen[choices[i]] = true;
        }
    }
    return (double)total * window / POSITIONS;
}

/* Measured on the real model: 28.4 in 4 tokens and 69.4 in 16. Independent draws would give 38.8 and 138.6. */
static void neighbouring_tokens_share_experts(void **state) {
    (void)state;
    wn_routing *routing = wn_routing_new(&network, 0, POSITIONS, NULL);
    wn_routing_extend(routing, POSITIONS, NULL);
    assert_float_equal(distinct_experts(routing, 1), USED, 0);
    assert_float_equal(distinct_experts(routing, 4), 28.4, 1.5);
    assert_float_equal(distinct_experts(routing, 16), 69.4, 6);
    wn_routing_free(routing);
}

static void choices_depend_on_the_sequence_and_not_on_the_pieces(void **state) {
    (void)state;
    enum { COUNT = 1600, BYTES = sizeof(int32_t) * COUNT * USED };
    wn_routing *whole = wn_routing_new(&network, 0, COUNT, NULL),
               *pieces = wn_routing_new(&network, 0, POSITIONS, NULL);
    wn_routing *other = wn_routing_new(&network, 1, COUNT, NULL);
    wn_routing_extend(whole, COUNT, NULL);
    wn_routing_extend(other, COUNT, NULL);
    for (int end = 1; end < COUNT + 97; end += 97) wn_routing_extend(pieces, end, NULL);
    assert_memory_equal(wn_routing_choices(whole, 1, 0), wn_routing_choices(pieces, 1, 0), BYTES);
    assert_memory_not_equal(wn_routing_choices(whole, 1, 0), wn_routing_choices(other, 1, 0), BYTES);
    assert_memory_not_equal(wn_routing_choices(whole, 1, 0), wn_routing_choices(whole, 0, 0), BYTES);
    wn_routing_free(whole);
    wn_routing_free(pieces);
    wn_routing_free(other);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(neighbouring_tokens_share_experts),
        cmocka_unit_test(choices_depend_on_the_sequence_and_not_on_the_pieces),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
