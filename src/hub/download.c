/* Files from the hub into the cache. Each is resumed and verified on its own, so a failure costs one file at most. */
#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "hub/cache.h"
#include "hub/http.h"

enum { TRIES = 8, READ_BYTES = 1 << 20 }; /* eight tries span half a minute */

typedef struct download {
    const wn_repo *repo;
    const char *commit;
    uint64_t done, total; /* over all files; `done` leaves out the current one */
    const wn_repo_file *file;
    wn_path path;
    int descriptor;
    EVP_MD_CTX *hash;
} download;

static bool fail_errno(const char *path, const char *action, winnow_error *error) {
    return WN_FAIL(error, WINNOW_ERROR_FILE, "%s: cannot %s: %s", path, action, strerror(errno));
}

static bool is_whole(const char *path, const wn_repo_file *file) {
    return wn_cache_file_bytes(path) == (int64_t)file->bytes;
}

static wn_path partial_path(const wn_repo *repo, const wn_repo_file *file) {
    return wn_path_of("%s.incomplete", wn_cache_blob(repo, file).text);
}

static uint64_t partial_bytes(const wn_repo *repo, const wn_repo_file *file) {
    int64_t bytes = wn_cache_file_bytes(partial_path(repo, file).text);
    return bytes < 0 ? 0 : WN_MIN((uint64_t)bytes, file->bytes);
}

/* ---- Hashes ---- */

/* A large file is known by its SHA-256, and a small one by its name in Git: the SHA-1 of a header and the contents. */
static bool start_hash(download *d, winnow_error *error) {
    bool in_git = strlen(d->file->blob) != WN_HUB_SHA256_DIGITS;
    if (!d->hash || !EVP_DigestInit_ex(d->hash, in_git ? EVP_sha1() : EVP_sha256(), NULL))
        return WN_FAIL(error, WINNOW_ERROR_MEMORY, "libcrypto could not start a hash");
    wn_path header = wn_path_of("blob %llu", (unsigned long long)d->file->bytes);
    if (in_git) EVP_DigestUpdate(d->hash, header.text, strlen(header.text) + 1);
    return true;
}

static bool hash_matches(download *d) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    char hex[2 * EVP_MAX_MD_SIZE + 1] = "";
    unsigned length = 0;
    EVP_DigestFinal_ex(d->hash, digest, &length);
    for (size_t i = 0; i < length; i++) snprintf(hex + 2 * i, 3, "%02x", digest[i]);
    return strcmp(hex, d->file->blob) == 0;
}

/* Starts the hash, and takes it over the first `bytes` of the open file. */
static bool hash_stored(download *d, uint64_t bytes, winnow_error *error) {
    char *piece = wn_calloc(READ_BYTES, 1, error);
    bool ok = piece && start_hash(d, error);
    for (uint64_t at = 0; ok && at < bytes;) {
        ssize_t count = pread(d->descriptor, piece, WN_MIN(bytes - at, READ_BYTES), (off_t)at);
        if (count == 0) errno = EIO;
        ok = count > 0 || fail_errno(d->path.text, "read", error);
        if (!ok) break;
        EVP_DigestUpdate(d->hash, piece, (size_t)count);
        at += (uint64_t)count;
        ok = wn_progress(d->repo->monitor, WINNOW_STAGE_VERIFY, at, bytes, error);
    }
    free(piece);
    return ok;
}

/* ---- One file ---- */

static bool store(void *user, uint64_t offset, const char *bytes, size_t count, winnow_error *error) {
    download *d = user;
    for (size_t at = 0; at < count;) {
        ssize_t written = pwrite(d->descriptor, bytes + at, count - at, (off_t)(offset + at));
        if (written < 0) return fail_errno(d->path.text, "write", error);
        at += (size_t)written;
    }
    EVP_DigestUpdate(d->hash, bytes, count);
    return wn_progress(d->repo->monitor, WINNOW_STAGE_DOWNLOAD, d->done + offset + count, d->total, error);
}

/* Completes the open file, of which `have` bytes are kept. */
static bool complete(download *d, uint64_t have, winnow_error *error) {
    if (ftruncate(d->descriptor, (off_t)have) != 0) return fail_errno(d->path.text, "write", error);
    if (!hash_stored(d, have, error)) return false;
    if (have == d->file->bytes) return true;
    wn_string url = {0};
    wn_string_printf(&url, "%s/%s/resolve/%s/", d->repo->endpoint.text, d->repo->id, d->commit);
    wn_url_add_path(&url, d->file->path);
    wn_get get = {
        .url = url.data, .tries = TRIES, .length = d->file->bytes, .received = have, .sink = store, .user = d};
    bool ok = wn_string_check(&url, error) && wn_http_get(d->repo, &get, error);
    wn_string_free(&url);
    if (!ok && get.received)
        wn_log(WINNOW_LOG_INFO, "keeping %s of %s: the same command goes on from there", wn_size(get.received).text,
               d->file->path);
    return ok;
}

static bool complete_and_verify(download *d, winnow_error *error) {
    uint64_t have = partial_bytes(d->repo, d->file);
    if (!complete(d, have, error)) return false;
    if (hash_matches(d)) return true;
    if (have) {
        wn_log(WINNOW_LOG_WARNING, "%s: the bytes from an earlier download are damaged; starting again", d->file->path);
        if (!complete(d, 0, error)) return false;
        if (hash_matches(d)) return true;
    }
    unlink(d->path.text);
    return WN_FAIL(error, WINNOW_ERROR_NETWORK,
                   "what arrived does not have the checksum %s, and was removed; try again", d->file->blob);
}

static bool fetch_blob(download *d, const char *blob, winnow_error *error) {
    d->path = partial_path(d->repo, d->file);
    d->descriptor = open(d->path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (d->descriptor < 0) return fail_errno(d->path.text, "create", error);
    /* The bytes reach the disk before the name says that they are sound. */
    bool ok = complete_and_verify(d, error) && (fsync(d->descriptor) == 0 || fail_errno(d->path.text, "write", error));
    close(d->descriptor);
    return ok && (rename(d->path.text, blob) == 0 || fail_errno(blob, "create", error));
}

static bool fetch_file(download *d, winnow_error *error) {
    const wn_repo_file *file = d->file;
    wn_path blob = wn_cache_blob(d->repo, file), link = wn_cache_path(d->repo, WN_SNAPSHOTS, d->commit, file->path);
    if (is_whole(link.text, file)) return true;
    int lock = wn_cache_lock(d->repo, file->blob, error);
    if (lock < 0) return false;
    bool ok = is_whole(link.text, file) || ((is_whole(blob.text, file) || fetch_blob(d, blob.text, error)) &&
                                            wn_cache_link(d->repo, d->commit, file, error));
    close(lock);
    return ok;
}

/* Removes the cached file if it is damaged. */
static bool check_file(download *d, winnow_error *error) {
    wn_path blob = wn_cache_blob(d->repo, d->file);
    wn_path link = wn_cache_path(d->repo, WN_SNAPSHOTS, d->commit, d->file->path);
    d->path = is_whole(link.text, d->file) ? link : blob;
    if (!is_whole(d->path.text, d->file)) return true;
    d->descriptor = open(d->path.text, O_RDONLY | O_CLOEXEC);
    if (d->descriptor < 0) return fail_errno(d->path.text, "open", error);
    bool ok = hash_stored(d, d->file->bytes, error);
    close(d->descriptor);
    if (!ok || hash_matches(d)) return ok;
    wn_log(WINNOW_LOG_WARNING, "%s is damaged in the cache; fetching it again", d->file->path);
    if (unlink(link.text) != 0 && errno != ENOENT) return fail_errno(link.text, "remove", error);
    return unlink(blob.text) == 0 || errno == ENOENT || fail_errno(blob.text, "remove", error);
}

/* ---- All files ---- */

static uint64_t bytes_to_fetch(const wn_repo *repo, const wn_revision *files) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < files->count; i++) {
        const wn_repo_file *file = &files->files[i];
        if (!is_whole(wn_cache_path(repo, WN_SNAPSHOTS, files->commit, file->path).text, file) &&
            !is_whole(wn_cache_blob(repo, file).text, file))
            bytes += file->bytes - partial_bytes(repo, file);
    }
    return bytes;
}

static bool make_room(const wn_repo *repo, const wn_revision *files, uint64_t spare, winnow_error *error) {
    uint64_t bytes = bytes_to_fetch(repo, files);
    struct statvfs disk;
    if (!wn_cache_prepare(wn_path_of("%s/blobs/", repo->folder.text).text, error)) return false;
    if (statvfs(repo->folder.text, &disk) == 0 && disk.f_blocks) {
        uint64_t free_bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
        if (bytes + spare > free_bytes)
            return WN_FAIL(error, WINNOW_ERROR_FILE,
                           "needs %s more in %s, where %s are free; make room, or name another disk in HF_HUB_CACHE",
                           wn_size(bytes + spare).text, repo->folder.text, wn_size(free_bytes).text);
    }
    if (bytes) wn_log(WINNOW_LOG_INFO, "downloading %s from %s", wn_size(bytes).text, repo->id);
    return true;
}

static bool for_each_file(download *d, const wn_revision *files, bool (*act)(download *, winnow_error *),
                          winnow_error *error) {
    d->done = 0;
    for (size_t i = 0; i < files->count; i++) {
        d->file = &files->files[i];
        if (!act(d, error)) return WN_FAIL_IN(error, "%s", d->file->path);
        d->done += d->file->bytes;
    }
    return true;
}

/* A gated repository shows its files to everyone, and their hashes only to those who may have them. */
static bool has_hash(download *d, winnow_error *error) {
    return d->file->blob[0] || WN_FAIL(error, WINNOW_ERROR_NETWORK,
                                       "the hub gives no checksum; if the model is gated, accept its terms on the hub, "
                                       "and set HF_TOKEN");
}

bool wn_repo_download(const wn_repo *repo, const wn_revision *files, uint64_t spare, bool verify, winnow_error *error) {
    download d = {.repo = repo, .commit = files->commit, .total = wn_revision_bytes(files), .hash = EVP_MD_CTX_new()};
    bool ok = for_each_file(&d, files, has_hash, error) && (!verify || for_each_file(&d, files, check_file, error)) &&
              make_room(repo, files, spare, error) && for_each_file(&d, files, fetch_file, error);
    EVP_MD_CTX_free(d.hash);
    return ok && wn_progress(repo->monitor, WINNOW_STAGE_DOWNLOAD, d.total, d.total, error) &&
           wn_cache_set_main(repo, files->commit, error);
}
