/* Where a step's time goes. The device is waited for after every op, so launches are counted in full and nothing
 * overlaps: the sum is more than an ordinary step takes, most of all in a GPU's decode step. */
#ifndef WN_ENGINE_PROFILE_H
#define WN_ENGINE_PROFILE_H

#include "engine/engine.h"

struct wn_profile {
    double op_seconds[WN_OP_COUNT];
    double layer_seconds[WN_MAX_LAYERS + 1]; /* the head comes after the last layer */
    int layer;                               /* now running */
    wn_ops ops;                              /* the back end's own */
    wn_chain_calls chains;                   /* and these, which would hide their ops */
};

const char *wn_op_name(wn_op_id op);

/* Between the two, the calling thread's steps on this engine add to `profile`. */
void wn_profile_start(wn_engine *engine, wn_profile *profile);
void wn_profile_stop(wn_engine *engine);

#endif
