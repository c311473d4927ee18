/* GET requests to the hub, with redirects, time-outs and retries. */
#ifndef WN_HUB_HTTP_H
#define WN_HUB_HTTP_H

#include "hub/repo.h"

typedef struct wn_get {
    const char *url;
    int tries; /* in a row that bring nothing */

    /* A file has a known length, and is taken up again from `received`: its sink gets each later byte once, in order,
     * whatever the server makes of ranges. A document, of length 0, starts afresh at each try. */
    uint64_t length;
    uint64_t received;
    bool (*sink)(void *user, uint64_t offset, const char *bytes, size_t count, winnow_error *error);
    void *user;

    wn_path next_page; /* out: from the Link header, or empty */
    bool unreachable;  /* out: the failure was not the hub's refusal, and may pass */
} wn_get;

bool wn_http_get(const wn_repo *repo, wn_get *get, winnow_error *error);

/* Appends a path to a URL, percent-encoded. */
void wn_url_add_path(wn_string *url, const char *path);

/* Sleeps, unless the caller cancels. */
bool wn_pause(const winnow_monitor *monitor, double seconds, winnow_error *error);

#endif
