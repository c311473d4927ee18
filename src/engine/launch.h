/* A step on its way to the device: its inputs are staged, and its ops issued for real, into a recording, or as a
 * rehearsal. */
#ifndef WN_ENGINE_LAUNCH_H
#define WN_ENGINE_LAUNCH_H

#include "engine/batch.h"

/* Offsets of a step's inputs. They are staged on the host and travel in one copy, which a recording repeats. */
typedef struct wn_input_layout {
    size_t rows, tokens, lookups, choices, bytes;
} wn_input_layout;

typedef struct wn_launch {
    wn_engine *engine;
    const wn_batch *batch;
    wn_step step;
    wn_input_layout layout;
    wn_ref inputs, residual;
    wn_tap head_taps[WN_MAX_HEAD_TAPS];
    wn_expert_way way;
    wn_ref directory;     /* of an expert cache */
    wn_stretch *recorded; /* while recording: the stretch that is open */
} wn_launch;

/* `step` has its scratch. */
wn_launch wn_launch_prepare(wn_engine *engine, const wn_batch *batch, wn_step step);
bool wn_launch_stage(const wn_launch *launch, winnow_error *error);

/* The layers, the head for as many of the wanted rows as it takes at once, and a draft head's following. */
void wn_launch_issue(wn_launch *launch);
void wn_launch_head(const wn_launch *launch, int first, int rows);

/* The scratch of a step of this many rows that ends at `context`. A refusal is left in the back end's failure. */
size_t wn_launch_rehearse(wn_engine *engine, wn_step_kind kind, int rows, int context);

/* The staging memory that a step's inputs take. */
size_t wn_launch_input_bytes(const wn_engine *engine, int rows);
void wn_launch_discard_recordings(wn_engine *engine);

#endif
