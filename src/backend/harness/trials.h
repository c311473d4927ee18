/* Everything that is asked of one back end in one scene. */
#ifndef WN_BACKEND_HARNESS_TRIALS_H
#define WN_BACKEND_HARNESS_TRIALS_H

#include "backend/harness/judge.h"

typedef struct wn_examination {
    wn_scene *scene;
    const wn_truth *truth;
    wn_subject *subject;
    wn_subject *twin; /* the same with other threads, or the subject itself */
    bool precise;

    /* A digest of results that have stood every trial, or 0; may be NULL. A subject that gives these very bytes is
     * taken to run the same code, and is spared the repeats. */
    uint64_t *proven;

    wn_outcome *outcome; /* gets the error, the bound and `device_lost` */
    wn_string *findings; /* stays empty if all is well */
} wn_examination;

void wn_examine(const wn_examination *examination);

#endif
