#include "backend/harness/judge.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/half.h"

enum {
    FEW_VALUES = 1024, /* the mean of fewer errors than this is itself uncertain */
    ROWS_TO_SHOW = 3,
};

/* One output under judgement. */
typedef struct hearing {
    const wn_scene *scene;
    const wn_expectation *output;
    const wn_truth *truth;
    const uint8_t *got, *want;
    double bound;
    wn_string *findings;
} hearing;

static const uint8_t *contents_of(const wn_scene *scene, const wn_contents *contents, const wn_expectation *output) {
    return contents->arrays[output->array - scene->arrays];
}

static double value_at(const wn_expectation *output, const uint8_t *line, int col) {
    switch (output->format) {
    case WN_AS_F32: return ((const float *)line)[col];
    case WN_AS_F16: return wn_from_f16(((const uint16_t *)line)[col]);
    case WN_AS_INT8: return ((const int8_t *)line)[col];
    default: return ((const int32_t *)line)[col];
    }
}

static bool is_unwritten(const wn_expectation *output, const uint8_t *line, int col) {
    if (output->format == WN_AS_INT8) return false;
    if (output->format == WN_AS_F16) return ((const uint16_t *)line)[col] == WN_UNWRITTEN;
    return ((const uint32_t *)line)[col] == WN_UNWRITTEN * 0x10001u;
}

/* ---- Where the faults lie ---- */

typedef struct place {
    int row, line, col;
} place;

/* Their extent tells a wrong tile, tail or head from a wrong formula. */
typedef struct faults {
    size_t count;
    place least, most;
    place shown;
    double got, want;
} faults;

static void add_fault(faults *all, place at) {
    if (all->count++ == 0) all->least = all->most = at;
    all->least =
        (place){WN_MIN(all->least.row, at.row), WN_MIN(all->least.line, at.line), WN_MIN(all->least.col, at.col)};
    all->most = (place){WN_MAX(all->most.row, at.row), WN_MAX(all->most.line, at.line), WN_MAX(all->most.col, at.col)};
}

static void show_fault(faults *all, place at, double got, double want) {
    all->shown = at;
    all->got = got;
    all->want = want;
}

static void describe_faults(const wn_scene *scene, const wn_expectation *output, const faults *all, const char *which,
                            wn_string *findings) {
    bool lines = output->lines > 1;
    if (all->count) {
        wn_string_printf(findings, "  %zu wrong, in rows %d-%d, ", all->count, all->least.row, all->most.row);
        if (lines) wn_string_printf(findings, "lines %d-%d of %d, ", all->least.line, all->most.line, output->lines);
        wn_string_printf(findings, "columns %d-%d of %d\n", all->least.col, all->most.col, output->cols);
    }
    wn_string_printf(findings, "  %s: row %d (position %d), ", which, all->shown.row,
                     wn_position_of(scene, all->shown.row));
    if (lines) wn_string_printf(findings, "line %d, ", all->shown.line);
    wn_string_printf(findings, "column %d: got %.9g, want %.9g\n", all->shown.col, all->got, all->want);
}

/* ---- Numbers ---- */

typedef struct errors {
    size_t compared, unwritten, not_finite;
    double squares, worst; /* relative, over the finite ones */
    double got_want, want_want;
    faults faults;
} errors;

static double line_scale(const wn_expectation *output, const uint8_t *want) {
    double squares = 0;
    for (int col = 0; col < output->cols; col++) squares += value_at(output, want, col) * value_at(output, want, col);
    return fmax(sqrt(squares / output->cols), fmax(output->typical, 1e-30));
}

/* With no `want`, any finite number will do. */
static void judge_line(const hearing *h, place at, const uint8_t *got, const uint8_t *want, errors *sum) {
    double scale = want ? line_scale(h->output, want) : 1;
    for (at.col = 0; at.col < h->output->cols; at.col++) {
        double actual = value_at(h->output, got, at.col), wanted = want ? value_at(h->output, want, at.col) : actual;
        if (h->output->may_be_nan && !isfinite(wanted)) continue;
        double distance = INFINITY;
        if (!isfinite(actual) || !isfinite(wanted)) {
            bool unwritten = is_unwritten(h->output, got, at.col);
            sum->unwritten += unwritten;
            sum->not_finite += !unwritten;
        } else if (want) {
            double error = (actual - wanted) / scale;
            sum->compared++;
            sum->squares += error * error;
            sum->got_want += actual * wanted / (scale * scale);
            sum->want_want += wanted * wanted / (scale * scale);
            distance = fabs(actual - wanted) / (fabs(wanted) > scale ? fabs(wanted) : scale);
        } else {
            continue;
        }
        if (distance > WN_BOUND_ELEMENT_FACTOR * h->bound) add_fault(&sum->faults, at);
        if (distance <= sum->worst) continue;
        sum->worst = distance;
        show_fault(&sum->faults, at, actual, wanted);
    }
}

static double judge_numbers(const hearing *h) {
    const wn_expectation *output = h->output;
    errors sum = {0};
    for (int row = 0; row < h->scene->rows; row++) {
        int source = h->truth->sources[row];
        for (int line = 0; line < output->lines; line++) {
            size_t offset = output->locate(h->scene, output, row, line);
            if (offset == WN_NOWHERE) continue;
            const uint8_t *want = source < 0 ? NULL : h->want + output->locate(h->scene, output, source, line);
            judge_line(h, (place){row, line, 0}, h->got + offset, want, &sum);
        }
    }
    double count = (double)WN_MAX(sum.compared, 1), error = sqrt(sum.squares / count);
    if (!sum.faults.count && error <= h->bound * (count < FEW_VALUES ? 1 + 4 / sqrt(count) : 1)) return error;
    wn_string_printf(
        h->findings, "%s: error %.2e, bound %.2e, over %zu values; got / want is about %.4g; %zu unwritten, ",
        output->name, error, h->bound, sum.compared, sum.got_want / fmax(sum.want_want, 1e-30), sum.unwritten);
    wn_string_printf(h->findings, "%zu NaN or infinite\n", sum.not_finite);
    describe_faults(h->scene, output, &sum.faults, "worst", h->findings);
    return error;
}

/* ---- Choices ---- */

typedef struct complaint {
    char text[200];
} complaint;

static int index_of(const int32_t *choices, int count, int wanted) {
    int at = 0;
    while (at < count && choices[at] != wanted) at++;
    return at;
}

static bool are_well_formed(const wn_expectation *output, const int32_t *got, int candidates, complaint *why) {
    for (int i = 0; i < output->cols; i++) {
        const char *fault = NULL;
        if (is_unwritten(output, (const uint8_t *)got, i))
            fault = "unwritten";
        else if (i >= candidates)
            fault = got[i] == -1 ? NULL : "not the padding, -1";
        else if (got[i] < 0 || got[i] >= candidates)
            fault = "out of range";
        else if (output->format == WN_AS_ASCENDING)
            fault = i == 0 || got[i] > got[i - 1] ? NULL : "not above the one before";
        else if (index_of(got, i, got[i]) < i)
            fault = "a repeat";
        if (!fault) continue;
        snprintf(why->text, sizeof why->text, "column %d is %d: %s", i, got[i], fault);
        return false;
    }
    return true;
}

/* The most by which a candidate beats one that was put before it, relative to the row's largest score. */
static double widest_inversion(const wn_expectation *output, const int32_t *got, const double *scores, int candidates,
                               complaint *why) {
    int kept = WN_MIN(output->cols, candidates), weakest = kept ? got[0] : 0, pair[2] = {0, 0};
    double scale = fmax(output->typical, 1e-30), widest = 0;
    for (int i = 1; i < kept; i++) {
        if (output->format == WN_AS_RANKED && scores[got[i]] - scores[weakest] > widest)
            widest = scores[pair[0] = got[i]] - scores[pair[1] = weakest];
        if (scores[got[i]] < scores[weakest]) weakest = got[i];
    }
    for (int i = 0; i < candidates; i++) {
        if (!isfinite(scores[i])) return 0;
        scale = fmax(scale, fabs(scores[i]));
        if (scores[i] - scores[weakest] > widest && index_of(got, kept, i) == kept)
            widest = scores[pair[0] = i] - scores[pair[1] = weakest];
    }
    if (widest > 0)
        snprintf(why->text, sizeof why->text, "%d (score %.9g) lost to %d (score %.9g)", pair[0], scores[pair[0]],
                 pair[1], scores[pair[1]]);
    return widest / scale;
}

static bool are_the_same(const int32_t *got, const int32_t *want, int count, complaint *why) {
    int at = (int)(wn_first_difference(got, want, count * sizeof *got) / sizeof *got);
    if (at < count)
        snprintf(why->text, sizeof why->text, "column %d: got %d, want %d, where scores are exact and tie often", at,
                 got[at], want[at]);
    return at == count;
}

static double judge_choices(const hearing *h) {
    const wn_expectation *output = h->output;
    double widest = 0;
    int wrong = 0, last = 0;
    for (int row = 0; row < h->scene->rows; row++) {
        int source = h->truth->sources[row], candidates = h->scene->candidates(h->scene, row);
        const int32_t *got = (const int32_t *)h->got + (size_t)row * output->cols;
        complaint why;
        bool right = are_well_formed(output, got, candidates, &why);
        if (right && source >= 0 && h->bound == 0) {
            const int32_t *want = (const int32_t *)h->want + (size_t)source * output->cols;
            right = are_the_same(got, want, output->cols, &why);
        } else if (right && source >= 0) {
            double inversion = widest_inversion(output, got, h->truth->scores[source], candidates, &why);
            widest = fmax(widest, inversion);
            right = inversion <= h->bound;
        }
        if (right) continue;
        last = row;
        if (wrong++ < ROWS_TO_SHOW)
            wn_string_printf(h->findings, "%s: row %d, of %d candidates: %s\n", output->name, row, candidates,
                             why.text);
    }
    if (wrong > ROWS_TO_SHOW) wn_string_printf(h->findings, "  %d rows are wrong, up to row %d\n", wrong, last);
    return widest;
}

void wn_judge_accuracy(const wn_scene *scene, const wn_truth *truth, const wn_contents *got, bool precise,
                       wn_outcome *outcome, wn_string *findings) {
    for (int i = 0; i < scene->expectation_count; i++) {
        const wn_expectation *output = &scene->expectations[i];
        hearing h = {.scene = scene,
                     .output = output,
                     .truth = truth,
                     .got = contents_of(scene, got, output),
                     .want = contents_of(scene, &truth->contents, output),
                     .bound = precise ? fmin(output->bound, WN_BOUND_FLOAT) : output->bound,
                     .findings = findings};
        double error = output->format >= WN_AS_RANKED ? judge_choices(&h) : judge_numbers(&h);
        if (outcome->bound > 0 && error * outcome->bound <= outcome->error * h.bound) continue;
        outcome->error = error;
        outcome->bound = h.bound;
    }
}

/* ---- Bytes ---- */

static size_t locate_in_trial(const wn_scene *scene, const wn_trial *trial, const wn_expectation *output, place at) {
    if (output->array == scene->states && !wn_trial_saves(scene, trial, at.row)) return WN_NOWHERE;
    return output->locate(scene, output, at.row, at.line);
}

static void compare_line(const wn_expectation *output, place at, const uint8_t *got, const uint8_t *want, faults *all) {
    size_t bytes = wn_line_bytes(output), value_bytes = bytes / output->cols;
    if (memcmp(got, want, bytes) == 0) return;
    for (at.col = 0; at.col < output->cols; at.col++) {
        if (memcmp(got + at.col * value_bytes, want + at.col * value_bytes, value_bytes) == 0) continue;
        if (!all->count) show_fault(all, at, value_at(output, got, at.col), value_at(output, want, at.col));
        add_fault(all, at);
    }
}

void wn_judge_sameness(const wn_scene *scene, const wn_trial *trial, const wn_contents *first, const wn_contents *got,
                       wn_string *findings) {
    for (int i = 0; i < scene->expectation_count; i++) {
        const wn_expectation *output = &scene->expectations[i];
        faults all = {0};
        for (int n = 0; n < trial->rows * output->lines; n++) {
            place at = {n / output->lines, n % output->lines, 0};
            size_t offset = locate_in_trial(scene, trial, output, at);
            if (offset != WN_NOWHERE)
                compare_line(output, at, contents_of(scene, got, output) + offset,
                             contents_of(scene, first, output) + offset, &all);
        }
        if (!all.count) continue;
        wn_string_printf(findings, "%s: not the bytes of the first run\n", output->name);
        describe_faults(scene, output, &all, "first", findings);
    }
}

void wn_judge_strays(const wn_scene *scene, const wn_trial *trial, wn_contents *got, wn_string *findings) {
    for (int i = 0; i < scene->expectation_count; i++) {
        const wn_expectation *output = &scene->expectations[i];
        uint8_t *contents = got->arrays[output->array - scene->arrays];
        for (int n = 0; n < scene->rows * output->lines; n++) {
            size_t offset = locate_in_trial(scene, trial, output, (place){n / output->lines, n % output->lines, 0});
            if (offset != WN_NOWHERE) memcpy(contents + offset, output->array->image + offset, wn_line_bytes(output));
        }
    }
    for (int i = 0; i < scene->array_count; i++) {
        const wn_array *array = &scene->arrays[i];
        if (!got->arrays[i]) continue;
        size_t at = wn_first_difference(got->arrays[i], array->image, wn_array_bytes(array));
        if (at < wn_array_bytes(array))
            wn_string_printf(findings,
                             "%s: written where it must stay as it was, first in number %zu, at byte %zu of %zu\n",
                             array->name, at / array->unit_bytes, at % array->unit_bytes, array->unit_bytes);
    }
}
