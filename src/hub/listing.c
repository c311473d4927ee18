/* The hub's account of a repository: its newest commit, and that commit's files. None of it is trusted. */
#include <stdio.h>
#include <string.h>

#include "convert/json.h"
#include "hub/http.h"

enum { TRIES = 3, MAX_PAGES = 2000, MAX_DOCUMENT_BYTES = 64 << 20 };
#define MAX_FILE_BYTES ((int64_t)1 << 46) /* small enough that no sum of sizes overflows */

static bool collect(void *user, uint64_t offset, const char *bytes, size_t count, winnow_error *error) {
    wn_string *document = user;
    if (offset == 0) wn_string_clear(document);
    if (offset + count > MAX_DOCUMENT_BYTES)
        return WN_FAIL(error, WINNOW_ERROR_NETWORK, "the hub's answer is larger than the limit of %s",
                       wn_size(MAX_DOCUMENT_BYTES).text);
    wn_string_append(document, bytes, count);
    return wn_string_check(document, error);
}

static bool fail_garbled(winnow_error *error) {
    return WN_FAIL(error, WINNOW_ERROR_NETWORK,
                   "the hub's answer is no list of files; check HF_ENDPOINT, and whether the network wants a login");
}

/* Fetches `url`, and replaces it by that of the next page. */
static json_object *get_json(const wn_repo *repo, wn_path *url, json_type type, bool *unreachable,
                             winnow_error *error) {
    wn_string document = {0};
    wn_get get = {.url = url->text, .tries = TRIES, .sink = collect, .user = &document};
    bool arrived = wn_http_get(repo, &get, error);
    json_object *json = arrived ? json_tokener_parse(wn_string_text(&document)) : NULL;
    wn_string_free(&document);
    *url = get.next_page;
    if (json_object_is_type(json, type)) return json;
    *unreachable = arrived || get.unreachable; /* what answered was not the hub */
    json_object_put(json);
    if (arrived) fail_garbled(error);
    return NULL;
}

static const char *text_member(json_object *object, const char *key) {
    const char *text = wn_json_string(object, key);
    return text ? text : "";
}

static bool stays_inside(const char *path) {
    for (const char *c = path; *c; c++) {
        if ((unsigned char)*c < ' ' || *c == 0x7f || *c == '\\') return false;
    }
    for (const char *part = path;; part++) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length) return false; /* "", "." or ".." */
        part += length;
        if (!*part) return part - path <= WN_HUB_MAX_FILE;
    }
}

static bool add_entry(wn_revision *revision, json_object *entry, winnow_error *error) {
    if (!wn_json_is(entry, "type", "file")) return true;
    int64_t bytes;
    if (!wn_json_int(wn_json_get(entry, "size"), 0, MAX_FILE_BYTES, &bytes)) return fail_garbled(error);
    wn_repo_file file = {.path = (char *)text_member(entry, "path"), .bytes = (uint64_t)bytes};
    if (!stays_inside(file.path)) {
        wn_log(WINNOW_LOG_WARNING, "leaving out a file whose name is not safe: %.200s", file.path);
        return true;
    }
    json_object *large = wn_json_get(entry, "lfs");
    const char *blob = text_member(large ? large : entry, "oid");
    if (wn_is_hex(blob, large ? WN_HUB_SHA256_DIGITS : WN_HUB_COMMIT_DIGITS))
        snprintf(file.blob, sizeof file.blob, "%s", blob);
    return wn_revision_add(revision, &file, error);
}

static bool find_commit(const wn_repo *repo, wn_revision *revision, bool *unreachable, winnow_error *error) {
    wn_path url = wn_path_of("%s/api/models/%s/revision/main", repo->endpoint.text, repo->id);
    json_object *info = get_json(repo, &url, json_type_object, unreachable, error);
    if (!info) return false;
    const char *commit = text_member(info, "sha");
    bool ok = wn_is_hex(commit, WN_HUB_COMMIT_DIGITS) || fail_garbled(error);
    if (ok) snprintf(revision->commit, sizeof revision->commit, "%s", commit);
    json_object_put(info);
    return ok;
}

bool wn_repo_list(const wn_repo *repo, wn_revision *revision, bool *unreachable, winnow_error *error) {
    *unreachable = false;
    if (!find_commit(repo, revision, unreachable, error)) return false;
    wn_path url =
        wn_path_of("%s/api/models/%s/tree/%s?recursive=true", repo->endpoint.text, repo->id, revision->commit);
    for (int page = 0; url.text[0]; page++) {
        if (page == MAX_PAGES) return fail_garbled(error);
        json_object *entries = get_json(repo, &url, json_type_array, unreachable, error);
        bool ok = entries != NULL;
        for (size_t i = 0; ok && i < json_object_array_length(entries); i++)
            ok = add_entry(revision, json_object_array_get_idx(entries, i), error);
        json_object_put(entries);
        if (!ok) return false;
    }
    return true;
}
