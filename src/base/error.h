/* Errors, the log, and the monitor of a long call. */
#ifndef WN_BASE_ERROR_H
#define WN_BASE_ERROR_H

#include "base/common.h"
#include "winnow.h"

WN_BEGIN_C

/* Fills `error`, unless it is NULL. Control characters, which names from files may hold, become '?'. */
void wn_error_set(winnow_error *error, winnow_status status, const char *format, ...) WN_PRINTF(3, 4);

/* Puts "CONTEXT: " before the message. */
void wn_error_prefix(winnow_error *error, const char *format, ...) WN_PRINTF(2, 3);

/* Both are false, for `return WN_FAIL(...)`. Macros, so that compilers and analysers see that. */
#define WN_FAIL(...) (wn_error_set(__VA_ARGS__), false)
#define WN_FAIL_IN(...) (wn_error_prefix(__VA_ARGS__), false)

/* calloc that explains its failure. A count of zero is fine. */
void *wn_calloc(size_t count, size_t size, winnow_error *error);

void wn_log(winnow_log_level level, const char *format, ...) WN_PRINTF(2, 3);

/* Reports progress. False, with WINNOW_CANCELLED, when the caller wants to stop. */
bool wn_progress(const winnow_monitor *monitor, winnow_stage stage, uint64_t done, uint64_t total, winnow_error *error);
bool wn_cancelled(const winnow_monitor *monitor);

/* A size for people, as in printf("%s", wn_size(bytes).text): "512 B", "11.8 GiB". */
typedef struct wn_size_text {
    char text[16];
} wn_size_text;
wn_size_text wn_size(uint64_t bytes);

WN_END_C

#endif
