#include "engine/experts/cpu_share.h"

#include <math.h>
#include <stdlib.h>

#include "base/system.h"

enum { MEASURED_COUNTS = 8, FIRST_TRIES = 8 };

/* Besides the bytes: starting and ending a transfer; and sending outputs back, and launching what follows them. */
#define LINK_LATENCY 10e-6
#define RETURN_LATENCY 12e-6

/* A figure that is not used sinks by this much a layer, so that one slow run does not rule a count out for good. */
#define DOUBT 1e-4
#define SMOOTHING 0.1

/* In a prompt, an expert takes twice as long for this many more rows than one. A layer there takes far longer than a
 * token's, so the CPU's first try is a careful one, at a quarter of the link's rate. Each layer without a share then
 * discounts its cost, up to a limit, until it has one again. */
#define DOUBLING_ROWS 4.0
#define FIRST_SLOWNESS 4.0
#define DISCOUNT 0.01
#define MOST_DISCOUNT 0.9

/* It starts as the best of a few tries, since the first meet cold caches. Until then, a token's counts as free. */
typedef struct cost {
    double seconds_a_byte;
    int tries;
} cost;

struct wn_cpu_share {
    wn_backend *cpu;
    wn_pool *pool;
    wn_buffer scratch;

    /* By the number of experts at once, less one: threads take as long to start for one as for many. */
    cost costs[MEASURED_COUNTS];
    cost prompt_cost;
    double discount;

    /* A share's time counts from here, since the link is already at work while this thread launches the hits. */
    double chosen_at, chosen_bytes;
    cost *chosen_cost;
};

/* Rehearses the widest shares on every layer. */
static size_t scratch_bytes(wn_backend *cpu, const wn_network *network) {
    size_t peak = 0;
    for (int layer = 0; layer < network->layers; layer++) {
        wn_experts_op op = {.experts = network->experts, .used = network->experts_used};
        wn_weight *weights[WN_EXPERT_MATRICES] = {&op.gate, &op.up, &op.down};
        for (int matrix = 0; matrix < WN_EXPERT_MATRICES; matrix++) {
            wn_slice slice = network->expert_matrices[layer][matrix].slice;
            *weights[matrix] = (wn_weight){.type = slice.tensor->type,
                                           .rows = (int)slice.rows,
                                           .cols = (int)slice.tensor->shape[0],
                                           .row_bytes = slice.tensor->row_bytes};
        }
        wn_buffer nowhere = {0};
        wn_step step = {cpu, WN_STEP_DECODE, WN_DECODE_ROWS, .scratch = {&nowhere, 0}, .scratch_peak = &peak};
        cpu->ops.experts(&step, &op);
        step.kind = WN_STEP_PROMPT, step.rows = wn_cpu_share_choices(network), op.used = 1;
        cpu->ops.experts(&step, &op);
    }
    return peak;
}

size_t wn_cpu_share_bytes(const wn_network *network, const wn_backend_options *options) {
    wn_backend *cpu = wn_cpu_kind.open(options, NULL);
    size_t bytes = cpu ? scratch_bytes(cpu, network) : 0;
    wn_backend_close(cpu);
    return bytes;
}

wn_cpu_share *wn_cpu_share_new(const wn_network *network, const wn_backend_options *options, winnow_error *error) {
    wn_cpu_share *share = wn_calloc(1, sizeof *share, error);
    if (!share) return NULL;
    share->pool = options->pool;
    share->cpu = wn_cpu_kind.open(options, error);
    if (share->cpu) share->scratch.bytes = scratch_bytes(share->cpu, network);
    if (share->cpu && share->cpu->device.allocate(share->cpu, &share->scratch, error)) return share;
    wn_cpu_share_free(share);
    return NULL;
}

void wn_cpu_share_free(wn_cpu_share *share) {
    if (!share) return;
    if (share->cpu) share->cpu->device.release(share->cpu, &share->scratch);
    wn_backend_close(share->cpu);
    free(share);
}

static cost *cost_of(wn_cpu_share *share, int count) {
    return &share->costs[WN_MIN(count, MEASURED_COUNTS) - 1];
}

/* Until both sides are done, if the CPU has `count` of the misses and takes so long. */
static double seconds_of_both(wn_misses misses, int count, double on_cpu) {
    double bytes = (double)(misses.count - count) * (double)misses.expert_bytes;
    return fmax(bytes > 0 ? LINK_LATENCY + bytes / misses.link_rate : 0, on_cpu > 0 ? RETURN_LATENCY + on_cpu : 0);
}

static double seconds_with(wn_cpu_share *share, wn_misses misses, int count) {
    cost known = count ? *cost_of(share, count) : (cost){0};
    double each = known.tries == FIRST_TRIES ? (double)misses.expert_bytes * known.seconds_a_byte : 0;
    return seconds_of_both(misses, count, count * each);
}

static int best_count(wn_cpu_share *share, wn_misses misses) {
    int best = 0;
    double least = INFINITY;
    for (int count = 0; count <= misses.offered; count++) {
        double seconds = seconds_with(share, misses, count);
        if (seconds < least) least = seconds, best = count;
    }
    return best;
}

int wn_cpu_share_of_tokens(wn_cpu_share *share, wn_misses misses) {
    share->chosen_at = wn_seconds();
    int count = best_count(share, misses);
    share->chosen_cost = count ? cost_of(share, count) : NULL;
    share->chosen_bytes = count * (double)misses.expert_bytes;
    return count;
}

int wn_cpu_share_of_prompt(wn_cpu_share *share, wn_misses misses, const int *rows) {
    cost *known = share->chosen_cost = &share->prompt_cost;
    double seconds_a_byte = known->tries ? known->seconds_a_byte : FIRST_SLOWNESS / misses.link_rate;
    seconds_a_byte *= 1 - share->discount;
    share->chosen_at = wn_seconds(), share->chosen_bytes = 0;
    int count = 0;
    for (double least = seconds_of_both(misses, 0, 0); count < misses.offered; count++) {
        double bytes = share->chosen_bytes + (double)misses.expert_bytes * (1 + (rows[count] - 1) / DOUBLING_ROWS);
        double seconds = seconds_of_both(misses, count + 1, bytes * seconds_a_byte);
        if (seconds >= least) break;
        least = seconds, share->chosen_bytes = bytes;
    }
    share->discount = count ? 0 : fmin(share->discount + DISCOUNT, MOST_DISCOUNT);
    return count;
}

double wn_cpu_share_saving(wn_cpu_share *share, wn_misses misses) {
    for (int i = 0; i < MEASURED_COUNTS; i++) share->costs[i].seconds_a_byte *= 1 - DOUBT;
    return seconds_with(share, misses, 0) - seconds_with(share, misses, best_count(share, misses));
}

/* A thread that was preempted says little about the next layer, so a slow run counts as twice the usual at most. */
static void learn(cost *known, double measured) {
    double before = known->seconds_a_byte;
    if (known->tries < FIRST_TRIES)
        known->seconds_a_byte = known->tries++ ? fmin(before, measured) : measured;
    else
        known->seconds_a_byte += SMOOTHING * (fmin(measured, 2 * before) - before);
}

static void do_nothing(void *context, int task, int thread) {
    (void)context, (void)task, (void)thread;
}

void wn_cpu_share_idle(wn_cpu_share *share) {
    wn_pool_run(share->pool, 2, do_nothing, NULL);
}

bool wn_cpu_share_run(wn_cpu_share *share, const wn_step *step, int rows, const wn_experts_op *op) {
    wn_step own = {share->cpu, step->kind, rows, .scratch = {&share->scratch, 0},
                   .scratch_limit = share->scratch.bytes};
    share->cpu->ops.experts(&own, op);
    learn(share->chosen_cost, (wn_seconds() - share->chosen_at) / share->chosen_bytes);

    winnow_error error;
    bool ok = wn_backend_wait(share->cpu, &error);
    if (!ok) wn_backend_fail(step->backend, error.status, "%s", error.message);
    return ok;
}
