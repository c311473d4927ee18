/* Runs a scene on the reference. Rows that have no past are steps of their own, so that threads can share them. */
#include <stdlib.h>

#include "backend/harness/judge.h"
#include "base/random.h"

typedef struct job {
    wn_truth *truth;
    const wn_scene *scene; /* bound to the rig */
    wn_step step;
    wn_buffer scratch; /* the step's, for each thread */
} job;

/* The first row, the last, and one from each of equal spans between them. */
static int sampled_row(const wn_scene *scene, int index) {
    int spans = scene->reference_rows - 2, between = scene->rows - 2;
    if (index == 0 || index > spans) return index ? scene->rows - 1 : 0;
    int first = (int)((int64_t)(index - 1) * between / spans), end = (int)((int64_t)index * between / spans);
    return 1 + first + (int)(wn_random_uniform(scene->context, index) * (end - first));
}

static int computed_row(const wn_scene *scene, int index) {
    return scene->pages ? sampled_row(scene, index) : index;
}

/* Makes `alone` a copy of the scene whose op begins at this row. */
static void single_out(const wn_scene *scene, int row, wn_scene *alone) {
    *alone = *scene;
    for (const wn_array *array = scene->arrays; array < scene->arrays + scene->array_count; array++) {
        for (size_t i = 0; array->per_row && i < WN_COUNT(array->refs) && array->refs[i]; i++) {
            wn_ref *ref = (wn_ref *)((char *)alone + ((const char *)array->refs[i] - (const char *)scene));
            ref->offset += row * array->unit_bytes;
        }
    }
}

static void compute_row(void *context, int task, int thread) {
    const job *work = context;
    int row = computed_row(work->scene, task);
    wn_scene alone;
    single_out(work->scene, row, &alone);
    wn_step step = work->step;
    step.rows = 1;
    step.first_position += row;
    step.row_table.offset += row * sizeof(wn_row);
    step.scratch = (wn_ref){&work->scratch, thread * step.scratch_limit};
    double *scores = work->truth->scores[row];
    if (scores) alone.score(&alone, &step, scores);
    if (!scores || alone.expectation_count > 1) wn_scene_call(&alone, &step); /* scores alone can judge a choice */
}

static bool compute_rows(job *work, wn_pool *pool, winnow_error *error) {
    const wn_scene *scene = work->scene;
    for (int i = 0; scene->score && i < scene->reference_rows; i++) {
        int row = computed_row(scene, i);
        work->truth->scores[row] = wn_calloc(scene->candidates(scene, row), sizeof(double), error);
        if (!work->truth->scores[row]) return false;
    }
    void *scratch = wn_calloc(wn_pool_threads(pool), work->step.scratch_limit, error);
    work->scratch.address = (uintptr_t)scratch;
    if (scratch) wn_pool_run(pool, scene->reference_rows, compute_row, work);
    free(scratch);
    return scratch != NULL;
}

static void compute_piece(wn_truth *truth, wn_rig *rig, const wn_trial *trial, int first, int count) {
    wn_step step = wn_rig_stage(rig, trial, first, count);
    wn_rig_call(rig, &step, 0);
    wn_rig_collect_rows(rig, first, &truth->contents, NULL);
}

/* Rows that have a past come in order. Those between the sampled ones only carry the state forward. */
static void compute_in_order(wn_truth *truth, wn_rig *rig, const wn_trial *trial) {
    wn_scene *scene = rig->scene;
    if (scene->reference_rows == scene->rows) {
        compute_piece(truth, rig, trial, 0, scene->rows);
        return;
    }
    const wn_scene whole = *scene;
    for (int i = 0, next = 0; next < scene->rows; i++) {
        int row = i < scene->reference_rows ? sampled_row(scene, i) : scene->rows;
        scene->keep_state_only(scene);
        if (row > next) compute_piece(truth, rig, trial, next, row - next);
        scene->op = whole.op;
        if (row < scene->rows) compute_piece(truth, rig, trial, row, 1);
        next = row + 1;
    }
}

static bool compute(wn_truth *truth, wn_rig *rig, wn_pool *pool, winnow_error *error) {
    const wn_scene *scene = rig->scene;
    wn_trial trial = wn_whole_trial(scene);
    wn_rig_load(rig, &trial);
    if (scene->states) {
        compute_in_order(truth, rig, &trial);
    } else {
        job work = {
            truth, scene, wn_rig_stage(rig, &trial, 0, scene->pages ? scene->rows : scene->reference_rows), {0}};
        if (!wn_backend_wait(work.step.backend, error)) return false;
        wn_rig_bind(rig, &work.step, 0);
        if (!compute_rows(&work, pool, error)) return false;
        wn_rig_collect_rows(rig, 0, &truth->contents, NULL);
    }
    wn_rig_collect_rest(rig, &truth->contents, NULL);
    return wn_backend_wait(rig->subject->backend, error);
}

bool wn_truth_find(wn_truth *truth, wn_scene *scene, wn_subject *reference, wn_pool *pool, winnow_error *error) {
    truth->sources = wn_calloc(scene->rows, sizeof *truth->sources, error);
    truth->scores = (double **)wn_calloc(scene->rows, sizeof *truth->scores, error);
    if (!truth->sources || !truth->scores || !wn_contents_new(&truth->contents, scene, error)) return false;
    for (int row = 0; row < scene->rows; row++) truth->sources[row] = scene->pages ? -1 : row % scene->reference_rows;
    for (int i = 0; i < scene->reference_rows; i++) truth->sources[computed_row(scene, i)] = computed_row(scene, i);
    wn_rig rig = {.scene = scene, .subject = reference, .copies = 1};
    bool found = compute(truth, &rig, pool, error);
    wn_rig_close(&rig);
    return found;
}

void wn_truth_free(wn_truth *truth, const wn_scene *scene) {
    for (int row = 0; truth->scores && row < scene->rows; row++) free(truth->scores[row]);
    free((void *)truth->scores);
    free(truth->sources);
    wn_contents_free(&truth->contents);
}
