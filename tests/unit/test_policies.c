/* What the scheduler decides from the clock, on simulated machines: the size of pieces, and the depth of drafts. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include "base/random.h"
#include "engine/scheduler/guesses.h"
#include "engine/scheduler/pace.h"

#include <cmocka.h>

/* ---- Pieces of a prompt ---- */

typedef struct machine {
    int chunk;
    double a_piece, a_row;
    double streaming; /* of every expert; a row touches 2% of them */
    double rarer;     /* more, of experts that only many rows touch */
} machine;

static double piece_seconds(machine m, int rows) {
    return m.a_piece + m.a_row * rows + m.streaming * (1 - pow(0.98, rows)) + m.rarer * cbrt(fmin(rows / 4096.0, 1));
}

typedef struct reading {
    double share;            /* of the rate in whole chunks */
    double longest, settled; /* pieces: of all, and the last */
} reading;

/* After a short prompt on a cold device. Times vary by a tenth either way. */
static reading read_beside_a_stream(machine m, int stall_at) {
    enum { TOKENS = 100000 };
    wn_pace pace = {0};
    wn_pace_note(&pace, 30, 2 + piece_seconds(m, 30));
    reading r = {0};
    double total = 0;
    int done = 0;
    for (int piece = 0; done < TOKENS; piece++) {
        int rows = wn_pace_rows(&pace, m.chunk, WN_PAUSE_SECONDS - 0.005);
        assert_in_range(rows, 1, m.chunk);
        r.settled = piece_seconds(m, rows) * (0.9 + 0.2 * wn_random_uniform(1, piece));
        wn_pace_note(&pace, rows, piece == stall_at ? 5 : r.settled);
        r.longest = fmax(r.longest, r.settled);
        total += r.settled;
        done += rows;
    }
    r.share = done / total / (m.chunk / piece_seconds(m, m.chunk));
    return r;
}

static void fast_machines_never_pause_long(void **state) {
    (void)state;
    static const machine machines[] = {{8192, 0.005, 1 / 25000.0, 0.01, 0},
                                       {8192, 0.01, 1 / 11000.0, 0.02, 0},
                                       {4096, 0.01, 1 / 3000.0, 0.04, 0},
                                       {8192, 0.005, 1 / 30000.0, 0.01, 0.04}};
    for (size_t i = 0; i < WN_COUNT(machines); i++) {
        reading r = read_beside_a_stream(machines[i], -1);
        assert_true(r.longest < 0.24 && r.share > 0.7);
    }
}

static void slow_machines_keep_half_their_rate(void **state) {
    (void)state;
    static const machine machines[] = {
        {512, 0.03, 1 / 100.0, 0.4, 0},      /* a CPU */
        {8192, 0.01, 1 / 20000.0, 0.17, 0},  /* some experts come from RAM */
        {16384, 0.01, 1 / 25000.0, 0, 0.25}, /* the CPU shares those, so that a few hundred rows just fit */
        {8192, 0.01, 1 / 20000.0, 0.6, 0},   /* all do */
        {8192, 0.01, 1 / 20000.0, 15, 0},    /* from a disk */
    };
    for (size_t i = 0; i < WN_COUNT(machines); i++) {
        reading r = read_beside_a_stream(machines[i], -1);
        if (r.share < 0.4) fail_msg("machine %zu reads at %.2f of its rate", i, r.share);
        if (i == 0) assert_true(r.settled < 1);
    }
}

static void one_stall_is_forgotten(void **state) {
    (void)state;
    for (int piece = 0; piece < 8; piece++) {
        reading r = read_beside_a_stream((machine){8192, 0.005, 1 / 25000.0, 0.01, 0}, piece);
        assert_true(r.share > 0.8 && r.settled > 0.1 && r.settled < 0.24);
    }
}

/* ---- Drafts ---- */

enum { TEXT = 3000, VOCABULARY = 1000, MOST = 4 };

/* The speed with prompt lookup against that without, for a text whose second half is generated. */
static double speed_up(const winnow_token *text, double window_cost, double row_cost) {
    wn_drafter *drafter = wn_lookup_drafter_new(TEXT, NULL);
    winnow_sequence sequence = {.tokens = (winnow_token *)text, .length = TEXT / 2};
    wn_pass_costs costs = {0};
    double seconds = 0;
    while (sequence.length < TEXT - MOST - 1) {
        wn_proposal proposal;
        drafter->propose(drafter, &sequence, text[sequence.length], MOST, &proposal);
        wn_trim_proposals(&costs, &proposal, 1, MOST);
        double cost = 1 + (proposal.count ? window_cost : 0) + row_cost * proposal.count;
        wn_pass_costs_note(&costs, 1, proposal.count, cost * (0.85 + 0.3 * wn_random_uniform(3, sequence.length)));
        seconds += cost;
        sequence.length++;
        for (int i = 0; i < proposal.count && proposal.tokens[i] == text[sequence.length]; i++) sequence.length++;
    }
    drafter->free(drafter);
    return (sequence.length - TEXT / 2.0) / seconds;
}

/* The second half copies the first, but for one token in `period`. */
static const winnow_token *edited_copy(int period) {
    static winnow_token text[TEXT];
    for (int i = 0; i < TEXT; i++)
        text[i] = i >= TEXT / 2 && i % period ? text[i - TEXT / 2] : (winnow_token)(wn_random(2, i) % VOCABULARY);
    return text;
}

static void lookup_speeds_up_an_edit(void **state) {
    (void)state;
    assert_true(speed_up(edited_copy(60), 0, 0.15) > 2.3);
    assert_true(speed_up(edited_copy(60), 0, 0.4) > 1.5);
    assert_true(speed_up(edited_copy(60), 0.8, 0.2) > 1.5); /* one draft never pays, and four do */
}

static void drafts_that_do_not_pay_are_given_up(void **state) {
    (void)state;
    static const double costs[] = {0.1, 0.4, 1, 1.2};
    static const int periods[] = {1, 4, 5, 6, 9, 60}; /* with 4, every guess is wrong */
    for (size_t c = 0; c < WN_COUNT(costs); c++) {
        for (size_t p = 0; p < WN_COUNT(periods); p++) {
            double speed = speed_up(edited_copy(periods[p]), 0, costs[c]);
            if (speed < 0.97) fail_msg("at a cost of %g and a period of %d: %.3f", costs[c], periods[p], speed);
        }
    }
}

static void scarce_rows_go_to_the_likeliest_drafts(void **state) {
    (void)state;
    wn_pass_costs costs = {0};
    wn_pass_costs_note(&costs, 3, 0, 1);
    wn_proposal proposals[] = {{.chances = {0.8f, 0.6f}, .count = 2},
                               {.chances = {0.1f}, .count = 1},
                               {.chances = {0.95f, 0.9f, 0.7f}, .count = 3}};
    wn_trim_proposals(&costs, proposals, 3, 3);
    assert_true(proposals[0].count == 1 && proposals[1].count == 0 && proposals[2].count == 2);
}

/* ---- Draft heads ---- */

/* Costs are in plain passes. The head's confidence is a guess's true chance if it is `candid`, else always high. */
typedef struct head {
    double rate, first_step, later_step, row;
    bool candid;
} head;

static double draw(uint64_t stream, int position) {
    return wn_random_uniform(stream, position);
}

/* One pass, as decode.c and head_drafter.c run it. Gives its time. */
static double run_pass(head h, wn_head_client client, wn_proposal *proposal, wn_pass_costs *costs) {
    const winnow_sequence *sequence = client.sequence;
    double seconds = 0, noise = 0.85 + 0.3 * draw(3, sequence->length);
    wn_guesses_score(&client, costs);
    for (int depth = 0; wn_guess_is_wanted(&client, proposal, 1, MOST, depth, costs); depth++) {
        int at = sequence->length + depth + 1;
        double chance = pow(draw(4, at), 1 / h.rate - 1), step = depth ? h.later_step : h.first_step;
        winnow_token guess = draw(5, at) < chance ? sequence->tokens[at] : VOCABULARY;
        wn_guess_add(client.record, proposal, depth, guess, h.candid ? (float)chance : 0.95f);
        wn_head_costs_note(costs, depth, step * noise);
        seconds += step;
    }
    wn_trim_proposals(costs, proposal, 1, MOST);
    wn_pass_costs_note(costs, 1, proposal->count, (1 + h.row * proposal->count) * noise);
    return seconds + 1 + h.row * proposal->count;
}

/* The speed against that without drafts, when the text's second half comes as so many requests. */
static double speed_with(head h, const winnow_token *text, int requests, wn_pass_costs *costs) {
    wn_drafter *lookup = wn_lookup_drafter_new(TEXT, NULL);
    winnow_sequence sequence = {.tokens = (winnow_token *)text, .length = TEXT / 2};
    double seconds = 0;
    for (int request = 1; request <= requests; request++) {
        wn_head_record record = {0};
        while (sequence.length < TEXT / 2 + TEXT / 2 * request / requests - MOST - 1) {
            wn_proposal proposal;
            lookup->propose(lookup, &sequence, text[sequence.length], MOST, &proposal);
            seconds += run_pass(h, (wn_head_client){&sequence, text[sequence.length], MOST, &record}, &proposal, costs);
            sequence.length++;
            for (int i = 0; i < proposal.count && proposal.tokens[i] == text[sequence.length]; i++) sequence.length++;
        }
    }
    lookup->free(lookup);
    return (sequence.length - TEXT / 2.0) / seconds;
}

/* That of the best fixed depth, with no prompt lookup. */
static double best_fixed_speed(head h) {
    double best = 1, tokens = 1;
    for (int depth = 1; depth <= MOST; depth++) {
        tokens += pow(h.rate, depth);
        best = fmax(best, tokens / (1 + h.first_step + (depth - 1) * h.later_step + depth * h.row));
    }
    return best;
}

static void a_head_comes_near_the_best_fixed_depth(void **state) {
    (void)state;
    /* MTP on a GPU, on a CPU, and beside an expert cache; then DSpark, whose first step makes the block. */
    static const head machines[] = {{.first_step = 0.08, .later_step = 0.08, .row = 0.15},
                                    {.first_step = 0.12, .later_step = 0.12, .row = 0.4},
                                    {.first_step = 0.03, .later_step = 0.03, .row = 0.9},
                                    {.first_step = 0.3, .later_step = 0.01, .row = 0.15}};
    static const double rates[] = {0.001, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95};
    for (size_t i = 0; i < WN_COUNT(machines) * WN_COUNT(rates) * 4; i++) {
        head h = machines[i / 4 / WN_COUNT(rates)];
        h.rate = rates[i / 4 % WN_COUNT(rates)];
        h.candid = i & 1;
        double speed = speed_with(h, edited_copy(1), i & 2 ? 25 : 1, &(wn_pass_costs){0});
        if (speed < fmax(h.rate < 0.2 ? 0.98 : 0.97, 0.9 * best_fixed_speed(h)))
            fail_msg("case %zu has a speed of %.3f, and a fixed depth %.3f", i, speed, best_fixed_speed(h));
    }
}

static void a_head_that_was_given_up_is_taken_up_again(void **state) {
    (void)state;
    wn_pass_costs costs = {0};
    head h = {0.001, 0.08, 0.08, 0.15, true};
    assert_true(speed_with(h, edited_copy(1), 1, &costs) > 0.99);
    h.rate = 0.85;
    assert_true(speed_with(h, edited_copy(1), 1, &costs) > 0.8 * best_fixed_speed(h));
}

static void a_head_takes_nothing_from_lookup(void **state) {
    (void)state;
    for (int period = 6; period <= 60; period *= 10) {
        double alone = speed_up(edited_copy(period), 0, 0.15);
        head poor = {0.001, 0.08, 0.08, 0.15, false}, good = {0.8, 0.08, 0.08, 0.15, true};
        assert_true(speed_with(poor, edited_copy(period), 1, &(wn_pass_costs){0}) > 0.98 * alone);
        assert_true(speed_with(good, edited_copy(period), 1, &(wn_pass_costs){0}) > alone);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fast_machines_never_pause_long),
        cmocka_unit_test(slow_machines_keep_half_their_rate),
        cmocka_unit_test(one_stall_is_forgotten),
        cmocka_unit_test(lookup_speeds_up_an_edit),
        cmocka_unit_test(drafts_that_do_not_pay_are_given_up),
        cmocka_unit_test(scarce_rows_go_to_the_likeliest_drafts),
        cmocka_unit_test(a_head_comes_near_the_best_fixed_depth),
        cmocka_unit_test(a_head_that_was_given_up_is_taken_up_again),
        cmocka_unit_test(a_head_takes_nothing_from_lookup),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
