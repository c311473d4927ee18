#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static winnow_log_fn *log_callback;
static void *log_user;

static void format_line(char *line, size_t size, const char *format, va_list arguments) {
    vsnprintf(line, size, format, arguments);
    for (char *c = line; *c; c++) {
        if ((unsigned char)*c < ' ' || *c == 0x7f) *c = '?';
    }
}

void wn_error_set(winnow_error *error, winnow_status status, const char *format, ...) {
    if (!error) return;
    winnow_error fresh = {.status = status}; /* the arguments may point into the old message */
    va_list arguments;
    va_start(arguments, format);
    format_line(fresh.message, sizeof fresh.message, format, arguments);
    va_end(arguments);
    *error = fresh;
}

void wn_error_prefix(winnow_error *error, const char *format, ...) {
    if (!error) return;
    char context[sizeof error->message / 2];
    va_list arguments;
    va_start(arguments, format);
    format_line(context, sizeof context, format, arguments);
    va_end(arguments);
    wn_error_set(error, error->status, "%s: %s", context, error->message);
}

void *wn_calloc(size_t count, size_t size, winnow_error *error) {
    void *memory = calloc(WN_MAX(count, 1), WN_MAX(size, 1));
    if (!memory) wn_error_set(error, WINNOW_ERROR_MEMORY, "out of memory for %zu items of %zu bytes", count, size);
    return memory;
}

void winnow_set_log(winnow_log_fn *log, void *user) {
    log_callback = log;
    log_user = user;
}

void wn_log(winnow_log_level level, const char *format, ...) {
    if (!log_callback) return;
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    format_line(line, sizeof line, format, arguments);
    va_end(arguments);
    log_callback(log_user, level, line);
}

bool wn_cancelled(const winnow_monitor *monitor) {
    return monitor && monitor->cancelled && monitor->cancelled(monitor->user);
}

bool wn_progress(const winnow_monitor *monitor, winnow_stage stage, uint64_t done, uint64_t total,
                 winnow_error *error) {
    if (monitor && monitor->progress) monitor->progress(monitor->user, stage, done, total);
    return !wn_cancelled(monitor) || WN_FAIL(error, WINNOW_CANCELLED, "cancelled");
}

wn_size_text wn_size(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    int unit = 0;
    for (; value >= 1024; unit++) value /= 1024;
    wn_size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit > 0, value, units[unit]);
    return size;
}
