#include "backend/harness/judge.h"

#include <math.h>
#include <string.h>

#include "backend/reference/reference.h"
#include "base/half.h"

enum {
    FEW_VALUES = 1024, /* the mean of fewer errors than this is itself uncertain */
};

static const uint8_t *contents_of(const wn_scene *scene, const wn_contents *contents, const wn_expectation *output) {
    return contents->arrays[output->array - scene->arrays];
}

/* A line of an output, ready to be read. */
typedef struct numbers {
    const uint8_t *bytes;
    const float *floats; /* the bytes, or a latent row's values */
    int count;
    float latent[WN_MAX_LATENT_DIM];
} numbers;

static void open_line(const wn_scene *scene, const wn_expectation *output, int row, const uint8_t *bytes,
                      numbers *line) {
    line->bytes = bytes;
    line->floats = (const float *)bytes;
    line->count = output->format == WN_AS_SCORES ? scene->candidates(scene, row) : output->cols;
    if (!output->latent) return;
    wn_latent_load(output->latent, bytes, line->latent);
    line->floats = line->latent;
}

static double value_at(const wn_expectation *output, const numbers *line, int col) {
    switch (output->format) {
    case WN_AS_F32:
    case WN_AS_LATENT:
    case WN_AS_SCORES: return line->floats[col];
    case WN_AS_F16: return wn_from_f16(((const uint16_t *)line->bytes)[col]);
    case WN_AS_INT8: return ((const int8_t *)line->bytes)[col];

    default: return ((const int32_t *)line->bytes)[col];
    }
}

/* The column that a byte of a line belongs to; in a packed row, roughly. */
static int column_of(const wn_expectation *output, size_t byte) {
    return (int)(byte * output->cols / wn_line_bytes(output));
}

static bool is_unwritten(const wn_expectation *output, const numbers *line, int col) {
    size_t pair = col * wn_line_bytes(output) / output->cols / 2;
    return ((const uint16_t *)line->bytes)[pair] == WN_UNWRITTEN;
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
    size_t compared, unwritten, not_finite, tipped, mispacked;
    double squares, worst; /* relative, over the finite ones */
    double got_want, want_want;
    faults faults;
} errors;

static double line_scale(const wn_expectation *output, const numbers *want) {
    double squares = 0, largest = 0;
    for (int col = 0; col < want->count; col++) {
        double square = value_at(output, want, col) * value_at(output, want, col);
        squares += square;
        largest = square > largest ? square : largest;
    }
    return fmax(sqrt(output->format == WN_AS_SCORES ? largest : squares / want->count), fmax(output->typical, 1e-30));
}

/* Whether two values of a rounded row can be neighbouring steps. FP4 has even steps below a typical value. */
static bool is_tipped(const wn_hearing *h, double a, double b, double scale) {
    if (!h->output->latent || !h->output->latent->rounding || h->bound == 0 || a == b) return false;
    double size = fmax(fabs(a), fabs(b));
    return fabs(a - b) <= (h->output->latent->rounding == WN_ROUND_FP4 ? fmax(size / 2, scale) : size / 8);
}

/* With no `want`, any finite number will do. */
static void judge_line(const wn_hearing *h, place at, const numbers *got, const numbers *want, errors *sum) {
    double scale = want ? line_scale(h->output, want) : 1;
    double limit = h->output->format == WN_AS_SCORES ? h->bound : WN_BOUND_ELEMENT_FACTOR * h->bound;
    for (at.col = 0; at.col < got->count; at.col++) {
        double actual = value_at(h->output, got, at.col), wanted = want ? value_at(h->output, want, at.col) : actual;
        if (h->output->may_be_nan && !isfinite(wanted)) continue;
        double distance = INFINITY;
        if (!isfinite(actual) || !isfinite(wanted)) {
            bool unwritten = is_unwritten(h->output, got, at.col);
            sum->unwritten += unwritten;
            sum->not_finite += !unwritten;
        } else if (!want) {
            continue;
        } else if (is_tipped(h, actual, wanted, scale)) {
            sum->tipped++;
            if (sum->worst == 0) show_fault(&sum->faults, at, actual, wanted);
            continue;
        } else {
            double error = (actual - wanted) / scale;
            sum->compared++;
            sum->squares += error * error;
            sum->got_want += actual * wanted / (scale * scale);
            sum->want_want += wanted * wanted / (scale * scale);
            distance = fabs(actual - wanted) / (fabs(wanted) > scale ? fabs(wanted) : scale);
        }
        if (distance > limit) add_fault(&sum->faults, at);
        if (distance <= sum->worst) continue;
        sum->worst = distance;
        show_fault(&sum->faults, at, actual, wanted);
    }
}

/* Exact rows must agree in every byte, and others in their padding. */
static void judge_packing(const wn_hearing *h, place at, const uint8_t *got, const uint8_t *want, errors *sum) {
    const wn_latent_format *format = h->output->latent;
    if (!format || format->storage != WN_LATENT_PACKED) return;
    int scales =
        format->rounding == WN_ROUND_FP8 ? (format->dim - format->rotated) / WN_FP8_GROUP : format->dim / WN_FP4_GROUP;
    size_t first = h->bound == 0 ? 0 : wn_latent_scales(format) + scales, bytes = wn_latent_bytes(format);
    size_t byte = first + wn_first_difference(got + first, want + first, bytes - first);
    if (byte < bytes && sum->mispacked++ == 0)
        wn_string_printf(h->findings, "%s: row %d, line %d: byte %zu of the packed row is 0x%02x, not 0x%02x\n",
                         h->output->name, at.row, at.line, byte, got[byte], want[byte]);
}

/* The row of the reference's that a row must match, or -1. */
static int source_of(const wn_hearing *h, int row) {
    const wn_expectation *given = h->output->given;
    int source = h->output->array == h->scene->states ? row : h->truth->sources[row];
    if (!given || source < 0) return source;
    size_t bytes = wn_line_bytes(given);
    const uint8_t *got = contents_of(h->scene, h->contents, given),
                  *want = contents_of(h->scene, &h->truth->contents, given);
    return memcmp(got + row * bytes, want + source * bytes, bytes) == 0 ? source : -1;
}

static void judge_row(const wn_hearing *h, int row, errors *sum) {
    const wn_expectation *output = h->output;
    int source = source_of(h, row);
    for (place at = {row, 0, 0}; at.line < output->lines; at.line++) {
        size_t offset = output->locate(h->scene, output, row, at.line);
        if (offset == WN_NOWHERE) continue;
        numbers got, want;
        open_line(h->scene, output, row, h->got + offset, &got);
        if (source >= 0) {
            open_line(h->scene, output, row, h->want + output->locate(h->scene, output, source, at.line), &want);
            judge_packing(h, at, got.bytes, want.bytes, sum);
        }
        judge_line(h, at, &got, source < 0 ? NULL : &want, sum);
    }
}

static double judge_numbers(const wn_hearing *h) {
    const wn_expectation *output = h->output;
    errors sum = {0};
    for (int row = 0; row < h->scene->rows; row++) judge_row(h, row, &sum);
    double count = (double)WN_MAX(sum.compared, 1);
    double error = output->format == WN_AS_SCORES ? sum.worst : sqrt(sum.squares / count);
    bool close = error <= h->bound * (count < FEW_VALUES ? 1 + 4 / sqrt(count) : 1);
    if (close && !sum.faults.count && (double)sum.tipped <= 2 + WN_BOUND_TIPPED * count) return error;
    wn_string_printf(h->findings, "%s: error %.2e, bound %.2e, over %zu values; got / want is about %.4g; ",
                     output->name, error, h->bound, sum.compared, sum.got_want / fmax(sum.want_want, 1e-30));
    if (sum.tipped) wn_string_printf(h->findings, "%zu more are a step of rounding off; ", sum.tipped);
    wn_string_printf(h->findings, "%zu unwritten, %zu NaN or infinite\n", sum.unwritten, sum.not_finite);
    describe_faults(h->scene, output, &sum.faults, "worst", h->findings);
    return error;
}

void wn_judge_accuracy(const wn_scene *scene, const wn_truth *truth, const wn_contents *got, bool precise,
                       wn_outcome *outcome, wn_string *findings) {
    for (int i = 0; i < scene->expectation_count; i++) {
        const wn_expectation *output = &scene->expectations[i];
        wn_hearing h = {.scene = scene,
                        .output = output,
                        .truth = truth,
                        .contents = got,
                        .got = contents_of(scene, got, output),
                        .want = contents_of(scene, &truth->contents, output),
                        .bound = precise ? fmin(output->bound, WN_BOUND_FLOAT) : output->bound,
                        .findings = findings};
        double error = output->format >= WN_AS_RANKED ? wn_judge_choices(&h) : judge_numbers(&h);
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

static void compare_line(const wn_scene *scene, const wn_expectation *output, place at, const uint8_t *got,
                         const uint8_t *want, faults *all) {
    if (memcmp(got, want, wn_line_bytes(output)) == 0) return;
    numbers actual, wanted;
    open_line(scene, output, at.row, got, &actual);
    open_line(scene, output, at.row, want, &wanted);
    at.col = -1;
    for (size_t byte = 0; column_of(output, byte) < actual.count; byte++) {
        if (got[byte] == want[byte] || column_of(output, byte) == at.col) continue;
        at.col = column_of(output, byte);
        if (!all->count) show_fault(all, at, value_at(output, &actual, at.col), value_at(output, &wanted, at.col));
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
                compare_line(scene, output, at, contents_of(scene, got, output) + offset,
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
