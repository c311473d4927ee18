#include "backend/backend.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Steps through a list of words that commas separate. */
static bool next_word(const char **list, const char **word, size_t *length) {
    if (!*list) return false;
    *word = *list + strspn(*list, ", ");
    *length = strcspn(*word, ", ");
    *list = *word + *length;
    return *length > 0;
}

static bool is_word(const char *name, const char *word, size_t length) {
    return strlen(name) == length && memcmp(name, word, length) == 0;
}

bool wn_switched_off(const wn_backend_options *options, const char *name) {
    const char *list = options->disable, *word;
    for (size_t length; next_word(&list, &word, &length);) {
        if (is_word(name, word, length)) return true;
    }
    return false;
}

const wn_switch wn_common_switches[] = {
    {"trained-rounding", "DeepSeek's FP8 and FP4 rounding of cached rows and index queries, as it was trained"},
    {"packed-cache", "DeepSeek's rounded rows kept packed, not as f16"},
    {"expert-forecast", "fetch the experts that the next layer's router picks when it runs early (the same bytes)"},
    {"shared-prompts", "the CPU computes some of the experts that a GPU lacks for a short prompt (other bytes)"},
    {"prompt-guesses", "a short prompt fetches the next layer's likeliest experts early (the same bytes)"},
    {"device-fetch", "while decoding, a GPU takes the experts that it lacks from RAM by itself (the same bytes)"},
    {"measured-depth", "try only the drafts that should pay, and not all that --spec allows (the same text)"},
    {0},
};

static bool is_among(const wn_switch *known, const char *word, size_t length) {
    while (known->name && !is_word(known->name, word, length)) known++;
    return known->name != NULL;
}

static bool is_switch(const char *word, size_t length) {
    for (const wn_backend_kind *const *kind = wn_backend_kinds(); *kind; kind++) {
        if (is_among((*kind)->switches, word, length)) return true;
    }
    return is_among(wn_common_switches, word, length);
}

bool wn_check_switches(const char *list, winnow_error *error) {
    const char *word;
    for (size_t length; next_word(&list, &word, &length);) {
        if (!is_switch(word, length))
            return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "this build has no switch '%.*s'; `winnow doctor` lists them",
                           (int)length, word);
    }
    return true;
}

static wn_backend *open_best(const wn_backend_options *options, winnow_error *error) {
    const wn_backend_kind *const *kind = wn_backend_kinds();
    for (; kind[1]; kind++) {
        winnow_error why;
        wn_backend *backend = (*kind)->open(options, &why);
        if (backend) return backend;
        wn_log(WINNOW_LOG_WARNING, "not using %s: %s", (*kind)->name, why.message);
    }
    return (*kind)->open(options, error);
}

wn_backend *wn_backend_open(winnow_device device, const wn_backend_options *options, winnow_error *error) {
    static const char *const names[] = {"auto", "cpu", "cuda", "metal"};
    if (!wn_check_switches(options->disable, error)) return NULL;
    if (device == WINNOW_DEVICE_AUTO) return open_best(options, error);
    const char *name = (size_t)device < WN_COUNT(names) ? names[device] : "such";
    for (const wn_backend_kind *const *kind = wn_backend_kinds(); *kind; kind++) {
        if (strcmp((*kind)->name, name) == 0) return (*kind)->open(options, error);
    }
    wn_error_set(error, WINNOW_ERROR_UNSUPPORTED, "this build has no %s back end; %s", name,
                 device == WINNOW_DEVICE_CUDA ? "rebuild with `make CUDA=1`" : "use --device cpu");
    return NULL;
}

void wn_backend_close(wn_backend *backend) {
    if (backend) backend->device.close(backend);
}

bool wn_backend_wait(wn_backend *backend, winnow_error *error) {
    backend->device.wait(backend);
    if (backend->failure.status == WINNOW_OK) return true;
    if (error) *error = backend->failure;
    backend->failure.status = WINNOW_OK;
    return false;
}

void wn_backend_fail(wn_backend *backend, winnow_status status, const char *format, ...) {
    if (backend->failure.status != WINNOW_OK) return;
    backend->failure.status = status;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(backend->failure.message, sizeof backend->failure.message, format, arguments);
    va_end(arguments);
}
