/* The environment, read as huggingface_hub reads it, so that both find the same cache and token. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "hub/repo.h"

enum { DEFAULT_STALL_SECONDS = 30, MAX_STALL_SECONDS = 86400 };

/* The first of two variables that is set and not empty. */
static const char *variable(const char *name, const char *older_name) {
    const char *value = getenv(name);
    if ((!value || !*value) && older_name) value = getenv(older_name);
    return value && *value ? value : NULL;
}

/* `path` with a leading ~ expanded, or `below` inside `otherwise` when there is none. Empty if it is unknown. */
static wn_path place(const char *path, const char *otherwise, const char *below) {
    const char *home = variable("HOME", NULL);
    if (!path) return otherwise && *otherwise ? wn_path_of("%s/%s", otherwise, below) : (wn_path){{0}};
    bool in_home = home && path[0] == '~' && (!path[1] || path[1] == '/');
    return in_home ? wn_path_of("%s%s", home, path + 1) : wn_path_of("%s", path);
}

static wn_path hub_home(void) {
    wn_path caches = place(variable("XDG_CACHE_HOME", NULL), variable("HOME", NULL), ".cache");
    return place(variable("HF_HOME", NULL), caches.text, "huggingface");
}

static void drop_final_slashes(wn_path *path) {
    for (size_t end = strlen(path->text); end > 1 && path->text[end - 1] == '/'; end--) path->text[end - 1] = '\0';
}

static bool find_cache(wn_repo *repo, winnow_error *error) {
    wn_path cache = place(variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), hub_home().text, "hub");
    drop_final_slashes(&cache);
    if (!cache.text[0]) return WN_FAIL(error, WINNOW_ERROR_FILE, "HOME is not set: name a cache folder in HF_HOME");
    if (strlen(cache.text) > WN_HUB_MAX_PLACE)
        return WN_FAIL(error, WINNOW_ERROR_FILE, "the cache's path is longer than %d bytes", WN_HUB_MAX_PLACE);
    wn_path name = wn_path_of("models--%.*s--%s", (int)strcspn(repo->id, "/"), repo->id, wn_base_name(repo->id));
    repo->folder = wn_path_of("%s/%s", cache.text, name.text);
    repo->locks = wn_path_of("%s/.locks/%s", cache.text, name.text);
    return true;
}

static bool find_endpoint(wn_repo *repo, winnow_error *error) {
    const char *endpoint = variable("HF_ENDPOINT", NULL);
    if (!endpoint) endpoint = "https://huggingface.co";
    if ((!wn_starts_with(endpoint, "https://") && !wn_starts_with(endpoint, "http://")) ||
        strlen(endpoint) > WN_HUB_MAX_PLACE)
        return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "HF_ENDPOINT must be an https:// or http:// address");
    repo->endpoint = wn_path_of("%s", endpoint);
    drop_final_slashes(&repo->endpoint);
    return true;
}

/* Keeps printable ASCII alone: that drops what editors add, and nothing that is left can end a header. */
static wn_path clean_token(const char *text, size_t length) {
    wn_path token = {{0}};
    for (size_t i = 0, kept = 0; i < length && kept < WN_HUB_MAX_PLACE; i++) {
        if (text[i] > ' ' && text[i] <= '~') token.text[kept++] = text[i];
    }
    return token;
}

static wn_path find_token(void) {
    const char *given = variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (given) return clean_token(given, strlen(given));
    wn_path file = place(variable("HF_TOKEN_PATH", NULL), hub_home().text, "token");
    wn_string contents = {0};
    winnow_error error;
    if (access(file.text, F_OK) == 0 && !wn_file_read(file.text, WN_HUB_MAX_PLACE, &contents, &error))
        wn_log(WINNOW_LOG_WARNING, "going on without a token: %s", error.message);
    wn_path token = clean_token(wn_string_text(&contents), contents.length);
    wn_string_free(&contents);
    return token;
}

static bool is_true(const char *value) {
    static const char *const words[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; value && i < WN_COUNT(words); i++) {
        if (strcasecmp(value, words[i]) == 0) return true;
    }
    return false;
}

bool wn_repo_configure(wn_repo *repo, winnow_error *error) {
    const char *timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT", NULL);
    long seconds = timeout ? strtol(timeout, NULL, 10) : 0;
    repo->stall_seconds = seconds > 0 ? (int)WN_MIN(seconds, MAX_STALL_SECONDS) : DEFAULT_STALL_SECONDS;
    repo->offline = is_true(variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"));
    repo->token = find_token();
    return find_cache(repo, error) && find_endpoint(repo, error);
}
