/* Runs a scene on the reference. */
#include <stdlib.h>

#include "backend/harness/judge.h"
#include "base/random.h"

static bool compute(wn_truth *truth, wn_rig *rig, const wn_trial *trial, int first, int count, winnow_error *error) {
    const wn_scene *scene = rig->scene;
    wn_step step = wn_rig_stage(rig, trial, first, count);
    wn_rig_call(rig, &step, 0);
    wn_rig_collect_rows(rig, first, &truth->contents, NULL);
    if (!wn_backend_wait(step.backend, error)) return false;
    step.row_table = (wn_ref){&rig->row_table.buffer, rig->row_table.start};
    for (int row = first; row < first + count; row++) {
        truth->sources[row] = row;
        if (!scene->score) continue;
        truth->scores[row] = wn_calloc(scene->candidates(scene, row), sizeof(double), error);
        if (!truth->scores[row]) return false;
        scene->score(scene, &step, row - first, truth->scores[row]);
    }
    return true;
}

/* The first row, the last, and one from each of equal spans between them. */
static int sampled_row(const wn_scene *scene, int index) {
    int spans = scene->reference_rows - 2, between = scene->rows - 2;
    if (index == 0 || index > spans) return index ? scene->rows - 1 : 0;
    int first = (int)((int64_t)(index - 1) * between / spans), end = (int)((int64_t)index * between / spans);
    return 1 + first + (int)(wn_random(scene->context, index) % (end - first));
}

static bool compute_rows(wn_truth *truth, wn_rig *rig, winnow_error *error) {
    const wn_scene *scene = rig->scene;
    bool sampled = scene->pages && scene->reference_rows < scene->rows;
    for (int row = 0; row < scene->rows; row++) truth->sources[row] = sampled ? -1 : row % scene->reference_rows;
    wn_trial trial = wn_whole_trial(scene);
    wn_rig_load(rig, &trial);
    if (!sampled && !compute(truth, rig, &trial, 0, scene->reference_rows, error)) return false;
    for (int i = 0; sampled && i < scene->reference_rows; i++) {
        if (!compute(truth, rig, &trial, sampled_row(scene, i), 1, error)) return false;
    }
    wn_rig_collect_rest(rig, &truth->contents, NULL);
    return true;
}

bool wn_truth_find(wn_truth *truth, wn_scene *scene, wn_subject *reference, winnow_error *error) {
    truth->sources = wn_calloc(scene->rows, sizeof *truth->sources, error);
    truth->scores = (double **)wn_calloc(scene->rows, sizeof *truth->scores, error);
    if (!truth->sources || !truth->scores || !wn_contents_new(&truth->contents, scene, error)) return false;
    wn_rig rig = {.scene = scene, .subject = reference, .copies = 1};
    bool found = compute_rows(truth, &rig, error);
    wn_rig_close(&rig);
    return found;
}

void wn_truth_free(wn_truth *truth, const wn_scene *scene) {
    for (int row = 0; truth->scores && row < scene->rows; row++) free(truth->scores[row]);
    free((void *)truth->scores);
    free(truth->sources);
    wn_contents_free(&truth->contents);
}
