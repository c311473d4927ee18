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

/* Until it has been tried a few times it counts as free, and then as the best of those: the first meet cold caches. */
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

    /* A share's time counts from here, since the link is already at work while this thread launches the hits. */
    double chosen_at;
};

/* Rehearses the widest step on every layer. */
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
        cpu->ops.experts(
            &(wn_step){cpu, WN_STEP_DECODE, WN_DECODE_ROWS, .scratch = {&nowhere, 0}, .scratch_peak = &peak}, &op);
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

static double seconds_with(wn_cpu_share *share, int count, int misses, double bytes, double link_rate) {
    double on_link = count < misses ? LINK_LATENCY + (misses - count) * bytes / link_rate : 0;
    cost known = count ? *cost_of(share, count) : (cost){0};
    return fmax(on_link, known.tries == FIRST_TRIES ? RETURN_LATENCY + count * bytes * known.seconds_a_byte : 0);
}

static int best_count(wn_cpu_share *share, int misses, int most, double bytes, double link_rate) {
    int best = 0;
    double least = INFINITY;
    for (int count = 0; count <= most; count++) {
        double seconds = seconds_with(share, count, misses, bytes, link_rate);
        if (seconds < least) least = seconds, best = count;
    }
    return best;
}

int wn_cpu_share_choose(wn_cpu_share *share, int misses, int most, size_t expert_bytes, double link_rate) {
    share->chosen_at = wn_seconds();
    return best_count(share, misses, most, (double)expert_bytes, link_rate);
}

double wn_cpu_share_saving(wn_cpu_share *share, int misses, size_t expert_bytes, double link_rate) {
    for (int i = 0; i < MEASURED_COUNTS; i++) share->costs[i].seconds_a_byte *= 1 - DOUBT;
    double bytes = (double)expert_bytes;
    int best = best_count(share, misses, misses, bytes, link_rate);
    return seconds_with(share, 0, misses, bytes, link_rate) - seconds_with(share, best, misses, bytes, link_rate);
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

static void send_outputs(const wn_step *step, const wn_experts_op *op, const wn_expert_slot *table, wn_ref out) {
    enum { AT_ONCE = 64 };
    const int32_t *choices = wn_ref_pointer(op->choices);
    size_t bytes = op->down.rows * sizeof(float);
    wn_span spans[AT_ONCE];
    for (int choice = 0, count = 0, end = step->rows * op->used; choice < end; choice++) {
        if (table[choices[choice]].gate)
            spans[count++] = (wn_span){wn_ref_at(out, choice * bytes), wn_ref_at(op->out, choice * bytes), bytes};
        if (count < AT_ONCE && choice < end - 1) continue;
        step->backend->link.relay(step->backend, spans, count, false);
        count = 0;
    }
}

void wn_cpu_share_run(wn_cpu_share *share, const wn_step *step, const wn_experts_op *op, const wn_expert_slot *table,
                      int count, size_t expert_bytes, wn_ref out) {
    wn_buffer table_buffer = {.address = (uintptr_t)table};
    wn_experts_op on_cpu = *op;
    on_cpu.slots = (wn_ref){&table_buffer, 0};
    share->cpu->ops.experts(&(wn_step){share->cpu, WN_STEP_DECODE, step->rows, .scratch = {&share->scratch, 0},
                                       .scratch_limit = share->scratch.bytes},
                            &on_cpu);
    learn(cost_of(share, count), (wn_seconds() - share->chosen_at) / ((double)count * (double)expert_bytes));

    winnow_error error;
    if (wn_backend_wait(share->cpu, &error))
        send_outputs(step, op, table, out);
    else
        wn_backend_fail(step->backend, error.status, "%s", error.message);
}
