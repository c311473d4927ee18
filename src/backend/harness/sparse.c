/* What both kinds of sparse attention share. */
#include <math.h>

#include "backend/harness/scene.h"
#include "base/random.h"

int wn_read_top(wn_scene *scene, int fallback) {
    int top = wn_word_int(scene, "top", fallback);
    wn_scene_require(scene, top <= WN_MAX_SELECTED_BLOCKS, "too many blocks");
    return top;
}

void wn_fill_frequencies(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out) {
    (void)scene, (void)unit, (void)seed;
    size_t pairs = array->unit_bytes / sizeof(float);
    for (size_t i = 0; i < pairs; i++) ((float *)out)[i] = (float)pow(1e7, -(double)i / (double)pairs);
}

void wn_draw_blocks(const wn_scene *scene, int row, int block, int top, uint64_t seed, int32_t *blocks) {
    int64_t visible = (wn_position_of(scene, row) + 1) / block, kept = WN_MIN(visible, top);
    for (int i = 0; i < top; i++) blocks[i] = -1;
    for (int i = 0; i < kept; i++) {
        int64_t first = i * visible / kept, end = (i + 1) * visible / kept;
        uint64_t bits = wn_random(seed, i);
        int32_t before = scene->shared && row > 0 ? blocks[i - top] : -1;
        bool keep = before >= first && before < end && (bits >> 32) % 5 != 0;
        blocks[i] = keep ? before : (int32_t)(first + (uint32_t)bits % (end - first));
    }
}

void wn_expect_selection(wn_scene *scene, const wn_selection *selection) {
    double products = (double)selection->heads * selection->dim, bound = selection->score_bound;
    double typical = sqrt(products / 2); /* a row with a few blocks may have no score so large */
    for (int row = 0; row < scene->rows; row++) scene->flops += 2 * products * scene->candidates(scene, row);
    if (bound == 0) scene->score = NULL;

    /* Two blocks may change places across the errors of both. */
    wn_expect_rows(scene, wn_add_rows(scene, "blocks", selection->blocks, WN_WRITTEN, selection->top), 2 * bound,
                   typical)
        ->format = WN_AS_ASCENDING;
    if (!wn_word_has(scene, "scores")) return;
    int width = scene->context / selection->block;
    wn_scene_require(scene, width > 0, "no row sees a block");
    wn_expect_rows(scene, wn_add_rows(scene, "scores", selection->scores, WN_WRITTEN, width), bound, typical)->format =
        WN_AS_SCORES;
    scene->fixed_context = true;
}
