/* An expert's logit is the sum of five independent normal terms, whose shares of the variance were fitted to published
 * statistics of each family's routers. */
#include "engine/routing.h"

#include <math.h>

#include "base/buffer.h"
#include "base/random.h"
#include "base/system.h"

enum { FIXED, TOPIC, SLOW, FAST, WHITE, TERMS };

typedef struct fitted_term {
    float share;
    float memory; /* the correlation between one draw and the next */
} fitted_term;

static const fitted_term qwen_fit[TERMS] = {{0.18f, 0}, {0.26f, 0}, {0.14f, 0.94f}, {0.29f, 0.39f}, {0.13f, 0}};
static const fitted_term deepseek_fit[TERMS] = {{0.15f, 0}, {0.20f, 0}, {0.19f, 0.96f}, {0.29f, 0.57f}, {0.17f, 0}};
static const int tokens_between_draws[TERMS] = {
    [FIXED] = INT32_MAX, [TOPIC] = 1500, [SLOW] = 1, [FAST] = 1, [WHITE] = 1};

struct wn_routing {
    size_t bytes;
    const fitted_term *fit;
    uint64_t seed;
    int layers, experts, used, context;
    int drawn, wanted; /* positions */
    float *values;     /* [layers][TERMS][experts], at the last position drawn */
    int32_t *choices;  /* [layers][context][used] */
};

static size_t value_count(const wn_network *network) {
    return (size_t)network->layers * TERMS * network->experts;
}

size_t wn_routing_bytes(const wn_network *network, int context) {
    return sizeof(wn_routing) + value_count(network) * sizeof(float) +
           sizeof(int32_t) * network->layers * context * network->experts_used;
}

wn_routing *wn_routing_new(const wn_network *network, int sequence, int context, winnow_error *error) {
    size_t bytes = wn_routing_bytes(network, context);
    wn_routing *routing = wn_pages_map(bytes, error);
    if (!routing) return NULL;
    *routing = (wn_routing){.bytes = bytes,
                            .fit = wn_starts_with(network->architecture, "deepseek") ? deepseek_fit : qwen_fit,
                            .seed = wn_random(1, sequence),
                            .layers = network->layers,
                            .experts = network->experts,
                            .used = network->experts_used,
                            .context = context,
                            .values = (float *)(routing + 1)};
    routing->choices = (int32_t *)(routing->values + value_count(network));
    return routing;
}

void wn_routing_free(wn_routing *routing) {
    if (routing) wn_pages_unmap(routing, routing->bytes);
}

static int32_t *choices_at(const wn_routing *routing, int layer, int position) {
    return routing->choices + ((size_t)layer * routing->context + position) * routing->used;
}

const int32_t *wn_routing_choices(const wn_routing *routing, int layer, int position) {
    return choices_at(routing, layer, position);
}

static void draw_logits(const wn_routing *routing, int layer, int position, float *logits) {
    for (int term = 0; term < TERMS; term++) {
        float *values = routing->values + ((size_t)layer * TERMS + term) * routing->experts;
        if (position % tokens_between_draws[term] == 0) {
            /* A model's favourite experts are the same in every sequence. */
            uint64_t seed =
                wn_random(wn_random(term == FIXED ? 0 : routing->seed, (uint64_t)layer * TERMS + term), position);
            float memory = position ? routing->fit[term].memory : 0,
                  scale = sqrtf(routing->fit[term].share * (1 - memory * memory));
            for (int e = 0; e < routing->experts; e++)
                values[e] = memory * values[e] + scale * wn_random_normal(seed, e);
        }
        for (int e = 0; e < routing->experts; e++) logits[e] += values[e];
    }
}

static void keep_largest(const float *logits, int experts, int used, int32_t *choices) {
    for (int e = 0; e < experts; e++) {
        int place = WN_MIN(e, used);
        for (; place > 0 && logits[e] > logits[choices[place - 1]]; place--) {
            if (place < used) choices[place] = choices[place - 1];
        }
        if (place < used) choices[place] = e;
    }
}

static void extend_layer(void *context, int layer, int thread) {
    (void)thread;
    const wn_routing *routing = context;
    for (int position = routing->drawn; position < routing->wanted; position++) {
        float logits[WN_MAX_EXPERTS] = {0};
        draw_logits(routing, layer, position, logits);
        keep_largest(logits, routing->experts, routing->used, choices_at(routing, layer, position));
    }
}

void wn_routing_extend(wn_routing *routing, int end, wn_pool *pool) {
    if (end <= routing->drawn) return;
    routing->wanted = end;
    wn_pool_run(pool, routing->layers, extend_layer, routing);
    routing->drawn = end;
}
