#include "engine/estimate.h"

#include <math.h>

#include "engine/experts/traffic.h"

/* What the kernels reach, on a CPU and on a GPU alike: shares of the ceilings, and a layer's latency. */
#define SHARE_OF_FLOPS 0.35
#define SHARE_OF_BANDWIDTH 0.7
#define LAYER_SECONDS 30e-6

/* Of a token's experts, for a cache with this share of them all. Fitted to both families' published figures. */
static double miss_rate(double share) {
    return share >= 1 ? 0 : (1 - share) * (1 - share) * fmin(1, 0.06 / share);
}

static bool measure_link(wn_backend *backend, double *rate, winnow_error *error) {
    enum { SAMPLE_BYTES = 32 << 20 };
    wn_buffer to = {.bytes = SAMPLE_BYTES}, from = {.kind = WN_MEMORY_STAGING, .bytes = SAMPLE_BYTES};
    bool ok = backend->device.allocate(backend, &to, error) && backend->device.allocate(backend, &from, error);
    if (ok) *rate = wn_link_rate(backend, (wn_ref){&to, 0}, (wn_ref){&from, 0}, SAMPLE_BYTES);
    backend->device.release(backend, &to);
    backend->device.release(backend, &from);
    return ok;
}

bool wn_estimate_rates(const wn_engine *engine, wn_estimate *estimate, winnow_error *error) {
    const wn_network *network = engine->network;
    const wn_plan *plan = &engine->plan;
    wn_ceilings ceilings;
    double link = INFINITY;
    if (!engine->backend->device.measure(engine->backend, &ceilings, error) ||
        (plan->ram_slots && !measure_link(engine->backend, &link, error)))
        return false;

    double experts = network->layers * network->experts, bytes = (double)plan->all_experts;
    double on_device = plan->slots ? plan->slots / experts : 1,
           held = plan->slots ? on_device + plan->ram_slots / experts : 1;
    double token_bytes = plan->slots ? bytes * network->experts_used / network->experts : 0;
    wn_cost cost = wn_network_cost(network);
    estimate->hit_rate = 1 - miss_rate(on_device);
    estimate->decode =
        1 / (cost.decode_bytes / (SHARE_OF_BANDWIDTH * ceilings.bytes_per_second) + LAYER_SECONDS * network->layers +
             token_bytes * (miss_rate(on_device) / link + miss_rate(held) / WN_USUAL_DISK_RATE));

    /* A chunk takes the longest of computing, the link and the disk, while its scratch has some of the slots. */
    double lent = plan->slots ? (double)WN_MIN(plan->lent, plan->scratch) / bytes : 0;
    double computing = plan->chunk * cost.prompt_flops / (SHARE_OF_FLOPS * ceilings.flops);
    double moving = fmax(fmin(1 - on_device + lent, 1) / link, fmin(1 - held + lent, 1) / WN_USUAL_DISK_RATE);
    estimate->prefill = plan->chunk / fmax(computing, bytes * moving);
    return true;
}
