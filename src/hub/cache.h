/* A repository's folder in the cache, laid out as huggingface_hub lays it out:
 *
 *     blobs/HASH                  a file's contents, and HASH.incomplete while they arrive
 *     snapshots/COMMIT/PATH       a relative link to a blob
 *     refs/main                   the commit that was pulled last
 *     winnow/COMMIT/NAME.gguf     converted by us; other clients pass over it, and remove it with the repository */
#ifndef WN_HUB_CACHE_H
#define WN_HUB_CACHE_H

#include "hub/repo.h"

#define WN_SNAPSHOTS "snapshots"
#define WN_CONVERTED "winnow"

wn_path wn_cache_blob(const wn_repo *repo, const wn_repo_file *file);
wn_path wn_cache_path(const wn_repo *repo, const char *area, const char *commit, const char *path);

/* -1 unless it is a regular file, or a link to one. */
int64_t wn_cache_file_bytes(const char *path);

/* Makes the folders above a file. */
bool wn_cache_prepare(const char *path, winnow_error *error);

/* Waits for the lock called `name`. Returns a descriptor, which closing releases, or -1. */
int wn_cache_lock(const wn_repo *repo, const char *name, winnow_error *error);

/* Enters a blob in its snapshot. */
bool wn_cache_link(const wn_repo *repo, const char *commit, const wn_repo_file *file, winnow_error *error);

bool wn_cache_set_main(const wn_repo *repo, const char *commit, winnow_error *error);

/* Calls `visit` with each commit's cached files in an area, until it returns true: first the commit that was pulled
 * last, then the others from new to old. Such files have no hashes. */
typedef bool wn_visit_fn(const wn_repo *repo, const wn_revision *revision, void *user);
bool wn_cache_search(const wn_repo *repo, const char *area, wn_visit_fn *visit, void *user);

#endif
