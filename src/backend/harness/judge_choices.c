/* Judges outputs that are indices of the best candidates. */
#include <math.h>
#include <stdio.h>

#include "backend/harness/judge.h"

enum { ROWS_TO_SHOW = 3 };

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
        if ((uint32_t)got[i] == WN_UNWRITTEN * 0x10001u)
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

double wn_judge_choices(const wn_hearing *h) {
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
