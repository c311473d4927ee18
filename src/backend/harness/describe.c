/* Outcomes as text, for the programs that print them. */
#include <string.h>

#include "backend/harness/harness.h"

void wn_describe_device(const wn_backend *backend, const wn_ceilings *ceilings, wn_string *text) {
    wn_string_printf(text, "%s\n", backend->description);
    if (!ceilings) return;
    wn_string_printf(text, "Ceilings: %.0f GB/s, %.2f TFLOP/s. Synthetic weights.\n", ceilings->bytes_per_second / 1e9,
                     ceilings->flops / 1e12);
    wn_string_printf(text, "%10s %10s %6s %7s %8s %5s  case\n", "us", "floor us", "share", "GB/s", "TFLOP/s", "rows");
}

static void add_indented(wn_string *text, const char *lines) {
    while (*lines) {
        size_t length = strcspn(lines, "\n");
        wn_string_printf(text, "       %.*s\n", (int)length, lines);
        lines += length + (lines[length] == '\n');
    }
}

void wn_describe_outcome(const wn_outcome *outcome, wn_string *text) {
    double seconds = outcome->seconds;
    if (outcome->verdict != WN_PASSED) {
        wn_string_printf(text, "%s %s\n", outcome->verdict == WN_FAILED ? "FAIL" : "skip", outcome->name);
        add_indented(text, outcome->detail);
    } else if (seconds > 0) {
        wn_string_printf(text, "%10.2f %10.2f %5.0f%% %7.1f %8.3f %5d  %s\n", seconds * 1e6,
                         outcome->floor_seconds * 1e6, 100 * outcome->floor_seconds / seconds,
                         outcome->bytes / seconds / 1e9, outcome->flops / seconds / 1e12, outcome->rows, outcome->name);
    } else {
        wn_string_printf(text, "ok   %s: error %.1e, bound %.1e\n", outcome->name, outcome->error, outcome->bound);
    }
}

/* A case that ran has no character in its name that JSON escapes. */
void wn_describe_timing_as_json(const wn_outcome *outcome, wn_string *text) {
    wn_string_printf(text,
                     "{\"kernel\": \"%s\", \"rows\": %d, \"seconds\": %.4g, \"floor_seconds\": %.4g, \"bytes\": %.0f, "
                     "\"flops\": %.0f, \"synthetic\": true}\n",
                     outcome->name, outcome->rows, outcome->seconds, outcome->floor_seconds, outcome->bytes,
                     outcome->flops);
}
