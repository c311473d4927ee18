#include "hub/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "hub/http.h"

wn_path wn_cache_blob(const wn_repo *repo, const wn_repo_file *file) {
    return wn_path_of("%s/blobs/%s", repo->folder.text, file->blob);
}

wn_path wn_cache_path(const wn_repo *repo, const char *area, const char *commit, const char *path) {
    return wn_path_of("%s/%s/%s%s%s", repo->folder.text, area, commit, *path ? "/" : "", path);
}

int64_t wn_cache_file_bytes(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) ? (int64_t)status.st_size : -1;
}

bool wn_cache_prepare(const char *path, winnow_error *error) {
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        wn_path folder = wn_path_of("%.*s", (int)(slash - path), path);
        if (access(folder.text, F_OK) != 0 && mkdir(folder.text, 0777) != 0 && errno != EEXIST)
            return WN_FAIL(error, WINNOW_ERROR_FILE, "%s: cannot create: %s; HF_HUB_CACHE can name another cache",
                           folder.text, strerror(errno));
    }
    return true;
}

int wn_cache_lock(const wn_repo *repo, const char *name, winnow_error *error) {
    wn_path path = wn_path_of("%s/%s.lock", repo->locks.text, name);
    if (!wn_cache_prepare(path.text, error)) return -1;
    int lock = open(path.text, O_RDONLY | O_CREAT | O_CLOEXEC, 0666);
    if (lock < 0) {
        wn_error_set(error, WINNOW_ERROR_FILE, "%s: cannot create: %s", path.text, strerror(errno));
        return -1;
    }
    /* Where the file system has no locks we go on without: writers of one blob put the same bytes in the same place. */
    for (bool told = false; flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; told = true) {
        if (!told) wn_log(WINNOW_LOG_INFO, "waiting for another program that is fetching %s", repo->id);
        if (wn_pause(repo->monitor, 0.2, error)) continue;
        close(lock);
        return -1;
    }
    return lock;
}

bool wn_cache_link(const wn_repo *repo, const char *commit, const wn_repo_file *file, winnow_error *error) {
    wn_path link = wn_cache_path(repo, WN_SNAPSHOTS, commit, file->path);
    if (!wn_cache_prepare(link.text, error)) return false;
    wn_path target = wn_path_of("../../blobs/%s", file->blob);
    for (const char *slash = strchr(file->path, '/'); slash; slash = strchr(slash + 1, '/'))
        target = wn_path_of("../%s", target.text);
    unlink(link.text);
    if (symlink(target.text, link.text) == 0) return true;
    /* exFAT, which external drives come with, has no links: there the snapshot holds the file itself. */
    bool no_links = errno == EPERM || errno == ENOTSUP || errno == ENOSYS;
    if (no_links && rename(wn_cache_blob(repo, file).text, link.text) == 0) return true;
    return WN_FAIL(error, WINNOW_ERROR_FILE, "%s: cannot create: %s", link.text, strerror(errno));
}

static bool is_main(const wn_repo *repo, const char *commit) {
    wn_string ref = {0};
    bool same = wn_file_read(wn_path_of("%s/refs/main", repo->folder.text).text, 256, &ref, NULL) &&
                wn_starts_with(wn_string_text(&ref), commit);
    wn_string_free(&ref);
    return same;
}

bool wn_cache_set_main(const wn_repo *repo, const char *commit, winnow_error *error) {
    if (is_main(repo, commit)) return true; /* the cache may be read-only */
    wn_path path = wn_path_of("%s/refs/main", repo->folder.text);
    wn_output output;
    return wn_cache_prepare(path.text, error) && wn_output_open(&output, path.text, error) &&
           wn_output_close(&output, wn_output_write(&output, commit, strlen(commit), error), error);
}

/* ---- Searching ---- */

typedef struct cached_commit {
    char name[WN_HUB_COMMIT_DIGITS + 1];
    int64_t rank;
} cached_commit;

static int by_rank(const void *a, const void *b) {
    const cached_commit *x = a, *y = b;
    return x->rank != y->rank ? (x->rank < y->rank) - (x->rank > y->rank) : strcmp(x->name, y->name);
}

static cached_commit *list_commits(const wn_repo *repo, const char *area, size_t *count) {
    DIR *folder = opendir(wn_path_of("%s/%s", repo->folder.text, area).text);
    if (!folder) return NULL;
    cached_commit *commits = NULL;
    size_t capacity = 0;
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder)) {
        struct stat status;
        if (!wn_is_hex(entry->d_name, WN_HUB_COMMIT_DIGITS) || fstatat(dirfd(folder), entry->d_name, &status, 0) != 0)
            continue;
        if (!wn_grow(&commits, &capacity, *count + 1, sizeof *commits, NULL)) break;
        cached_commit *commit = &commits[(*count)++];
        memcpy(commit->name, entry->d_name, sizeof commit->name);
        commit->rank = is_main(repo, commit->name) ? INT64_MAX : (int64_t)status.st_mtime;
    }
    closedir(folder);
    if (commits) qsort(commits, *count, sizeof *commits, by_rank);
    return commits;
}

/* Adds one folder's files to `found`, and its folders to `folders`. Hidden ones are the Finder's. */
static void scan_folder(const char *root, const char *below, wn_revision *found, wn_revision *folders) {
    DIR *folder = opendir(wn_path_of("%s/%s", root, below).text);
    if (!folder) return;
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder)) {
        wn_path path = wn_path_of("%s%s%s", below, *below ? "/" : "", entry->d_name);
        struct stat status;
        if (entry->d_name[0] == '.' || strlen(path.text) > WN_HUB_MAX_FILE ||
            fstatat(dirfd(folder), entry->d_name, &status, 0) != 0)
            continue;
        wn_repo_file file = {.path = path.text, .bytes = (uint64_t)status.st_size};
        if (!wn_revision_add(S_ISDIR(status.st_mode) ? folders : found, &file, NULL)) break;
    }
    closedir(folder);
}

static wn_revision scan_commit(const wn_repo *repo, const char *area, const char *commit) {
    wn_path root = wn_cache_path(repo, area, commit, "");
    wn_revision found = {0}, folders = {0};
    memcpy(found.commit, commit, sizeof found.commit);
    scan_folder(root.text, "", &found, &folders);
    for (size_t i = 0; i < folders.count; i++) scan_folder(root.text, folders.files[i].path, &found, &folders);
    wn_revision_free(&folders);
    return found;
}

bool wn_cache_search(const wn_repo *repo, const char *area, wn_visit_fn *visit, void *user) {
    size_t count = 0;
    cached_commit *commits = list_commits(repo, area, &count);
    bool found = false;
    for (size_t i = 0; commits && !found && i < count; i++) {
        wn_revision revision = scan_commit(repo, area, commits[i].name);
        found = visit(repo, &revision, user);
        wn_revision_free(&revision);
    }
    free(commits);
    return found;
}
