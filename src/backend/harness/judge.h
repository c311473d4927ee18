/* Compares what an op wrote with what it should have. Each fault becomes a line of `findings`. */
#ifndef WN_BACKEND_HARNESS_JUDGE_H
#define WN_BACKEND_HARNESS_JUDGE_H

#include "backend/harness/rig.h"

/* What the reference makes of a scene. */
typedef struct wn_truth {
    wn_contents contents;
    int *sources;    /* for each row, the one that the reference computed and that it must equal, or -1 */
    double **scores; /* for each such row, if the scene has a `score` */
} wn_truth;

/* Starts from {0}; free it even after a failure. */
bool wn_truth_find(wn_truth *truth, wn_scene *scene, wn_subject *reference, wn_pool *pool, winnow_error *error);
void wn_truth_free(wn_truth *truth, const wn_scene *scene);

/* Sets the outcome's error and bound. */
void wn_judge_accuracy(const wn_scene *scene, const wn_truth *truth, const wn_contents *got, bool precise,
                       wn_outcome *outcome, wn_string *findings);

/* The outputs of a trial must be the bytes of the first run's. */
void wn_judge_sameness(const wn_scene *scene, const wn_trial *trial, const wn_contents *first, const wn_contents *got,
                       wn_string *findings);

/* A whole step must leave all but its outputs as they were. Overwrites the outputs in `got`. */
void wn_judge_strays(const wn_scene *scene, const wn_trial *trial, wn_contents *got, wn_string *findings);

/* One output under judgement. */
typedef struct wn_hearing {
    const wn_scene *scene;
    const wn_expectation *output;
    const wn_truth *truth;
    const wn_contents *contents;
    const uint8_t *got, *want; /* the output's array */
    double bound;
    wn_string *findings;
} wn_hearing;

/* The part of wn_judge_accuracy for indices. Returns the widest gap across which two changed places. */
double wn_judge_choices(const wn_hearing *h);

#endif
