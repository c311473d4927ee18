/* A rig is a scene placed in one back end's memory, with an allocation for each array. Failures are left with the back
 * end, for its next wn_backend_wait. */
#ifndef WN_BACKEND_HARNESS_RIG_H
#define WN_BACKEND_HARNESS_RIG_H

#include "backend/harness/scene.h"
#include "backend/harness/transfer.h"

typedef enum wn_saves { WN_SAVES_ALL, WN_SAVES_LAST, WN_SAVES_NONE } wn_saves;

/* One way to run a scene. No way may change a byte of the results. */
typedef struct wn_trial {
    int rows;  /* the scene's first so many */
    int piece; /* rows a step */
    int context;
    wn_saves saves; /* which of the scene's saves are made */
    bool fills_absent_slots;
    bool replays;
    uint16_t scratch_pattern; /* 0 leaves scratch as it is */
} wn_trial;

wn_trial wn_whole_trial(const wn_scene *scene);
bool wn_trial_saves(const wn_scene *scene, const wn_trial *trial, int row);

/* The contents of the arrays that an op writes; NULL for the others. */
typedef struct wn_contents {
    uint8_t *arrays[WN_SCENE_ARRAYS];
} wn_contents;

bool wn_contents_new(wn_contents *contents, const wn_scene *scene, winnow_error *error);
void wn_contents_free(wn_contents *contents);

typedef struct wn_placement {
    wn_buffer buffer;
    size_t start, bytes; /* the array, or those of its rows that the step has */
    size_t stride;       /* between copies, or 0 if they share it */
} wn_placement;

typedef struct wn_rig {
    wn_scene *scene;
    wn_subject *subject;

    /* Guards of poison lie round every array. Without them, a memory checker sees where each one ends, and a back end
     * that shares RAM gets its weights mapped. */
    bool guarded;
    int copies; /* of weights and sequences, for timings to take in turn */

    /* The fields above are the caller's. */
    wn_placement arrays[WN_SCENE_ARRAYS], row_table, scratch;
    bool loaded;
} wn_rig;

/* A step of the scene's kind, with no memory. */
wn_step wn_shape_step(const wn_scene *scene, wn_backend *backend, int rows, int first_position, int context);

/* The scratch that the op takes in such a step. Needs no rig, and leaves the op bound to no memory. */
size_t wn_rehearse(wn_scene *scene, wn_step step);

/* Puts in place what outlasts a step, as it is at the start. */
void wn_rig_load(wn_rig *rig, const wn_trial *trial);

/* Puts some rows in place as a step, with exactly the scratch that it rehearsed. */
wn_step wn_rig_stage(wn_rig *rig, const wn_trial *trial, int first, int count);

/* Points the op and the step at one of the copies. The second then runs the op, or records it. */
void wn_rig_bind(wn_rig *rig, wn_step *step, int copy);
void wn_rig_call(wn_rig *rig, const wn_step *step, int copy);

/* Fetch what the op wrote: the step's rows, and at the end what outlasts them. Both look at the guards. */
void wn_rig_collect_rows(wn_rig *rig, int first, wn_contents *contents, wn_string *findings);
void wn_rig_collect_rest(wn_rig *rig, wn_contents *contents, wn_string *findings);

/* After a whole step, looks for changes to what the op may only read. */
void wn_rig_inspect_inputs(wn_rig *rig, wn_string *findings);

void wn_rig_close(wn_rig *rig);

#endif
