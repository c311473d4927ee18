#include "hub/http.h"

#include <ctype.h>
#include <curl/curl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

#include "base/system.h"

enum { MAX_REDIRECTS = 10, MAX_CONNECT_SECONDS = 15, MAX_PAUSE_SECONDS = 60, BUFFER_BYTES = 512 << 10 };

typedef enum outcome { DONE, REDIRECTED, TRY_AGAIN, FAILED } outcome;

/* One request and its response. */
typedef struct exchange {
    const wn_repo *repo;
    wn_get *get;
    const char *url;
    winnow_error *error;
    bool failed, stalled; /* why a callback stopped the transfer */
    double last_heard;
    long status;
    uint64_t offset, length; /* of the next byte and of the whole, as the server says; the length is 0 if it does not */
    uint64_t retry_after;
    bool gated;
    char detail[200]; /* the hub's own explanation */
} exchange;

static pthread_once_t curl_once = PTHREAD_ONCE_INIT;

static void start_curl(void) {
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

/* The length of "https://host:port". */
static size_t origin_length(const char *url) {
    size_t scheme = strcspn(url, ":") + strlen("://");
    return scheme + strcspn(url + scheme, "/?#");
}

/* The host, for messages: without a password, and without the signature that a file's address carries. */
static wn_path host_of(const char *url) {
    wn_path origin = wn_path_of("%.*s", (int)origin_length(url), url);
    const char *at = strrchr(origin.text, '@');
    return wn_path_of("%s", at ? at + 1 : wn_base_name(origin.text));
}

static bool is_at_hub(const wn_repo *repo, const char *url) {
    size_t length = origin_length(repo->endpoint.text);
    return origin_length(url) == length && strncasecmp(url, repo->endpoint.text, length) == 0;
}

static bool may_follow(const wn_repo *repo, const char *url) {
    return wn_starts_with(url, "https://") ||
           (wn_starts_with(url, "http://") && wn_starts_with(repo->endpoint.text, "http://"));
}

/* ---- The response, as it arrives ---- */

static const char *header_value(const char *line, const char *name) {
    size_t length = strlen(name);
    if (strncasecmp(line, name, length) != 0 || line[length] != ':') return NULL;
    return line + length + 1 + strspn(line + length + 1, " \t");
}

/* <URL>; rel="next", among other links */
static void read_links(const char *links, wn_path *next) {
    const char *end = strstr(links, "rel=\"next\""), *start = end;
    while (start && start > links && *start != '<') start--;
    if (start && *start == '<') *next = wn_path_of("%.*s", (int)strcspn(start + 1, ">"), start + 1);
}

/* bytes FIRST-LAST/LENGTH */
static void read_range(exchange *x, const char *range) {
    const char *slash = strchr(range, '/');
    x->offset = strtoull(range + strcspn(range, "0123456789"), NULL, 10);
    x->length = slash ? strtoull(slash + 1, NULL, 10) : 0;
}

static size_t on_header(char *bytes, size_t size, size_t count, void *user) {
    exchange *x = user;
    wn_path header = wn_path_of("%.*s", (int)(size * count), bytes);
    char *line = header.text;
    line[strcspn(line, "\r\n")] = '\0';
    x->last_heard = wn_seconds();
    if (wn_starts_with(line, "HTTP/")) x->status = strtol(line + strcspn(line, " "), NULL, 10);

    const char *value = header_value(line, x->status == 206 ? "Content-Range" : "Content-Length");
    if (value && x->status == 206) read_range(x, value);
    if (value && x->status == 200) x->length = strtoull(value, NULL, 10);
    value = header_value(line, "Link");
    if (value && x->status == 200) read_links(value, &x->get->next_page);
    value = header_value(line, "Retry-After");
    if (value) x->retry_after = strtoull(value, NULL, 10);
    value = header_value(line, "X-Error-Code");
    if (value) x->gated = strcmp(value, "GatedRepo") == 0;
    value = header_value(line, "X-Error-Message");
    if (value) snprintf(x->detail, sizeof x->detail, ": %.190s", value);
    return size * count;
}

/* Keeps what is not the file, such as a hotel's login page, away from the bytes that we have. */
static bool check_extent(const exchange *x, size_t count) {
    const wn_get *get = x->get;
    if (get->length && ((x->length && x->length != get->length) || x->offset + count > get->length))
        return WN_FAIL(x->error, WINNOW_ERROR_NETWORK, "%s sent something other than the %llu bytes that the hub lists",
                       host_of(x->url).text, (unsigned long long)get->length);
    if (x->offset > get->received)
        return WN_FAIL(x->error, WINNOW_ERROR_NETWORK, "%s sent a range that starts at byte %llu, not %llu",
                       host_of(x->url).text, (unsigned long long)x->offset, (unsigned long long)get->received);
    return true;
}

static bool deliver(exchange *x, const char *bytes, size_t count) {
    wn_get *get = x->get;
    if (!check_extent(x, count)) return false;
    size_t known = WN_MIN(get->received - x->offset, count);
    x->offset += count;
    if (known == count) return true;
    if (!get->sink(get->user, get->received, bytes + known, count - known, x->error)) return false;
    get->received = x->offset;
    return true;
}

static bool has_content(const exchange *x) {
    return x->status == 200 || x->status == 206;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *user) {
    exchange *x = user;
    if (!has_content(x)) return size * count; /* an error page; one without end counts as a stall */
    x->failed = !deliver(x, bytes, size * count);
    x->last_heard = wn_seconds();
    return x->failed ? 0 : size * count;
}

/* Called about once a second, even when nothing arrives. */
static int on_tick(void *user, curl_off_t to_get, curl_off_t got, curl_off_t to_send, curl_off_t sent) {
    (void)to_get, (void)got, (void)to_send, (void)sent;
    exchange *x = user;
    if (wn_cancelled(x->repo->monitor)) x->failed = !WN_FAIL(x->error, WINNOW_CANCELLED, "cancelled");
    x->stalled = wn_seconds() - x->last_heard > x->repo->stall_seconds;
    return x->failed || x->stalled;
}

/* ---- One request ---- */

/* libcurl reads the proxy variables itself, but not these. */
static void set_authorities(CURL *curl) {
    static const char *const bundles[] = {"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"};
    for (size_t i = 0; i < WN_COUNT(bundles); i++) {
        const char *bundle = getenv(bundles[i]);
        if (!bundle || !*bundle) continue;
        curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
        curl_easy_setopt(curl, CURLOPT_PROXY_CAINFO, bundle);
        break;
    }
    const char *folder = getenv("SSL_CERT_DIR");
    if (folder && *folder) curl_easy_setopt(curl, CURLOPT_CAPATH, folder);
}

static void set_options(CURL *curl, exchange *x) {
    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, x->url);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, wn_path_of("winnow/%s", winnow_version()).text);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)MAX_CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, x);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, x);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, x);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    set_authorities(curl);
    if (x->get->received)
        curl_easy_setopt(curl, CURLOPT_RANGE, wn_path_of("%llu-", (unsigned long long)x->get->received).text);
    /* Redirects are followed here and not by libcurl, so that this test alone decides who sees the token. */
    if (x->repo->token.text[0] && is_at_hub(x->repo, x->url)) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, x->repo->token.text);
    }
}

static const char *advice(const exchange *x) {
    bool has_token = x->repo->token.text[0];
    if (!is_at_hub(x->repo, x->url)) return "try again later";
    if (x->gated)
        return has_token ? "the model is gated: accept its terms on the hub, with the token's account"
                         : "the model is gated: accept its terms on the hub, and set HF_TOKEN";
    if (x->status == 404) return "it has nothing of that name: check the spelling";
    if (x->status != 401 && x->status != 403) return "try again later";
    if (has_token) return "check the name, and that the token in HF_TOKEN or the token file may read it";
    return x->status == 401 ? "check the name, or set HF_TOKEN if the model is private"
                            : "it does not give this model out, or wants a token in HF_TOKEN";
}

static outcome judge_status(const exchange *x) {
    wn_error_set(x->error, WINNOW_ERROR_NETWORK, "%s answered HTTP %ld%s; %s", host_of(x->url).text, x->status,
                 x->detail, advice(x));
    return x->status == 408 || x->status == 429 || x->status >= 500 ? TRY_AGAIN : FAILED;
}

static outcome judge_transport(const exchange *x, CURLcode code) {
    const char *cause = x->stalled ? "it stopped answering" : code ? curl_easy_strerror(code) : "it sent too little";
    bool untrusted = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    wn_error_set(x->error, WINNOW_ERROR_NETWORK, "%s %s: %s; %s", x->status ? "lost the connection to" : "cannot reach",
                 host_of(x->url).text, cause,
                 untrusted ? "name a file of trusted certificates in CURL_CA_BUNDLE"
                           : "check the network, HF_ENDPOINT and the proxy variables");
    return untrusted ? FAILED : TRY_AGAIN;
}

/* After REDIRECTED, `location` holds the next address. */
static outcome request(CURL *curl, exchange *x, wn_string *location) {
    if (!may_follow(x->repo, x->url)) {
        wn_error_set(x->error, WINNOW_ERROR_NETWORK, "the hub pointed to an address that is not https://");
        return FAILED;
    }
    set_options(curl, x);
    x->last_heard = wn_seconds();
    CURLcode code = curl_easy_perform(curl);
    if (x->failed) return FAILED;
    const char *target = NULL;
    if (curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &target) == CURLE_OK && target) {
        wn_string_clear(location);
        wn_string_add(location, target);
        return wn_string_check(location, x->error) ? REDIRECTED : FAILED;
    }
    if (x->status >= 200 && !has_content(x)) return judge_status(x);
    bool whole = x->get->length ? x->get->received == x->get->length : code == CURLE_OK;
    return whole ? DONE : judge_transport(x, code);
}

/* ---- Tries ---- */

/* Each try starts at the hub again, because the address that it redirects to expires. */
static outcome try_once(CURL *curl, const wn_repo *repo, wn_get *get, uint64_t *retry_after, winnow_error *error) {
    wn_string location = {0};
    outcome result = REDIRECTED;
    for (int hops = 0; result == REDIRECTED && hops <= MAX_REDIRECTS; hops++) {
        exchange x = {.repo = repo, .get = get, .url = hops ? location.data : get->url, .error = error};
        result = request(curl, &x, &location);
        *retry_after = x.retry_after;
    }
    wn_string_free(&location);
    if (result != REDIRECTED) return result;
    wn_error_set(error, WINNOW_ERROR_NETWORK, "the hub redirected more than %d times", MAX_REDIRECTS);
    return FAILED;
}

static outcome keep_trying(CURL *curl, const wn_repo *repo, wn_get *get, winnow_error *error) {
    for (int fruitless = 0;;) {
        if (!get->length) get->received = 0;
        uint64_t before = get->received, retry_after = 0;
        get->next_page.text[0] = '\0';
        outcome result = try_once(curl, repo, get, &retry_after, error);
        fruitless = get->length && get->received > before ? 0 : fruitless + 1;
        if (result != TRY_AGAIN || fruitless == get->tries) return result;
        double seconds = WN_MAX(0.125 * (1 << fruitless), (double)WN_MIN(retry_after, MAX_PAUSE_SECONDS));
        wn_log(seconds < 1 ? WINNOW_LOG_DEBUG : WINNOW_LOG_WARNING, "%s (trying again in %g s)", error->message,
               seconds);
        if (!wn_pause(repo->monitor, seconds, error)) return FAILED;
    }
}

bool wn_http_get(const wn_repo *repo, wn_get *get, winnow_error *error) {
    pthread_once(&curl_once, start_curl);
    CURL *curl = curl_easy_init();
    if (!curl) return WN_FAIL(error, WINNOW_ERROR_NETWORK, "libcurl could not start");
    winnow_error cause;
    outcome result = keep_trying(curl, repo, get, &cause);
    curl_easy_cleanup(curl);
    get->unreachable = result == TRY_AGAIN;
    return result == DONE || WN_FAIL(error, cause.status, "%s", cause.message);
}

void wn_url_add_path(wn_string *url, const char *path) {
    for (const unsigned char *c = (const unsigned char *)path; *c; c++) {
        if (*c < 0x80 && (isalnum(*c) || strchr("/-._~", *c)))
            wn_string_append(url, c, 1);
        else
            wn_string_printf(url, "%%%02X", *c);
    }
}

bool wn_pause(const winnow_monitor *monitor, double seconds, winnow_error *error) {
    for (double end = wn_seconds() + seconds; wn_seconds() < end;) {
        if (wn_cancelled(monitor)) return WN_FAIL(error, WINNOW_CANCELLED, "cancelled");
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    }
    return true;
}
