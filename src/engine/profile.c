#include "engine/profile.h"

#include "base/system.h"

/* Ops are given no context of their caller's. */
static _Thread_local wn_profile *running;
static _Thread_local int depth; /* an op may call others through the table */

const char *wn_op_name(wn_op_id op) {
#define NAME(name) #name,
    static const char *const names[] = {WN_EACH_OP(NAME)};
    return names[op];
}

static double enter(const wn_step *step) {
    if (depth++ == 0) step->backend->device.wait(step->backend);
    return wn_seconds();
}

static void leave(const wn_step *step, wn_op_id op, double entered) {
    if (--depth > 0) return;
    step->backend->device.wait(step->backend);
    double seconds = wn_seconds() - entered;
    running->op_seconds[op] += seconds;
    running->layer_seconds[running->layer] += seconds;
}

#define TIMED(name)                                                           \
    static void timed_##name(const wn_step *step, const wn_##name##_op *op) { \
        double entered = enter(step);                                         \
        running->ops.name(step, op);                                          \
        leave(step, WN_OP_##name, entered);                                   \
    }
WN_EACH_OP(TIMED)

void wn_profile_start(wn_engine *engine, wn_profile *profile) {
    *profile = (wn_profile){.ops = engine->backend->ops, .chains = engine->backend->chains};
    engine->backend->chains = (wn_chain_calls){0};
    running = engine->profile = profile;
#define SLOT(name) .name = timed_##name,
    engine->backend->ops = (wn_ops){WN_EACH_OP(SLOT)};
}

void wn_profile_stop(wn_engine *engine) {
    engine->backend->ops = engine->profile->ops;
    engine->backend->chains = engine->profile->chains;
    running = engine->profile = NULL;
}
