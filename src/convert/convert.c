#include "convert/convert.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "convert/tensors.h"
#include "convert/vocabulary.h"

/* Raise it whenever the same checkpoint would give another file. */
enum { CONVERTER_VERSION = 1 };

static void add_file_type(wn_type type, wn_gguf *gguf) {
    static const uint32_t ids[WN_TYPE_LIMIT] = {
        [WN_F32] = 0, [WN_F16] = 1, [WN_Q4_0] = 2, [WN_Q8_0] = 7, [WN_BF16] = 32};
    wn_gguf_set_u32(gguf, "general.file_type", ids[type]);
    wn_gguf_set_u32(gguf, "general.quantization_version", 2);
}

/* The folder's name, or the repository's for .../models--ORG--NAME/snapshots/REVISION in the hub's cache. */
static void add_name(const char *folder, wn_gguf *gguf) {
    char path[PATH_MAX];
    if (!realpath(folder, path)) return;
    char *slash = strrchr(path, '/'), *name = slash + 1;
    *slash = '\0';
    char *repository = strstr(path, "/models--");
    if (repository && wn_ends_with(repository, "/snapshots")) {
        *strrchr(path, '/') = '\0';
        for (char *dashes = repository; (dashes = strstr(dashes, "--")); dashes += 2) name = dashes + 2;
    }
    wn_gguf_set_string(gguf, "general.name", name);
}

static void add_sampling(json_object *generation, wn_gguf *gguf) {
    static const char *const keys[][2] = {{"temperature", "general.sampling.temp"},
                                          {"top_p", "general.sampling.top_p"},
                                          {"min_p", "general.sampling.min_p"},
                                          {"repetition_penalty", "general.sampling.penalty_repeat"}};
    for (size_t i = 0; i < WN_COUNT(keys); i++) {
        double value;
        if (wn_json_number(wn_json_get(generation, keys[i][0]), &value) && value >= 0 && value <= 100)
            wn_gguf_set_f32(gguf, keys[i][1], (float)value);
    }
    int64_t top_k;
    if (wn_json_int(wn_json_get(generation, "top_k"), 0, INT32_MAX, &top_k))
        wn_gguf_set_u32(gguf, "general.sampling.top_k", (uint32_t)top_k);
}

static void add_general(const wn_checkpoint *checkpoint, const wn_config *config, wn_gguf *gguf) {
    wn_gguf_set_string(gguf, "general.architecture", config->architecture);
    wn_gguf_set_string(gguf, "general.type", "model");
    add_name(checkpoint->folder, gguf);
    add_sampling(checkpoint->generation_config, gguf);
    wn_gguf_set_u32(gguf, "winnow.converter_version", CONVERTER_VERSION);
}

/* Stands between the writer and the caller's monitor, to cancel the writing once an unfit value has been met. */
typedef struct watch {
    const winnow_monitor *monitor;
    wn_unfit_tensor unfit;
} watch;

static void pass_progress(void *user, winnow_stage stage, uint64_t done, uint64_t total) {
    const winnow_monitor *monitor = ((watch *)user)->monitor;
    if (monitor && monitor->progress) monitor->progress(monitor->user, stage, done, total);
}

static bool should_stop(void *user) {
    watch *watching = user;
    return atomic_load(&watching->unfit) || wn_cancelled(watching->monitor);
}

static bool write_file(const wn_gguf *gguf, const char *path, watch *watching, winnow_error *error) {
    wn_pool *pool = wn_pool_new(0, error);
    bool ok =
        pool &&
        wn_gguf_write(gguf, path, pool,
                      &(winnow_monitor){.progress = pass_progress, .cancelled = should_stop, .user = watching}, error);
    wn_pool_free(pool);
    const wn_stored *unfit = atomic_load(&watching->unfit);
    if (!unfit) return ok;
    return WN_FAIL(error, WINNOW_ERROR_FORMAT,
                   "%s: tensor %s holds a value that is not finite, or is too large for any type but bf16 and f32",
                   unfit->file, unfit->name);
}

/* What a conversion holds. It starts as {0}. */
typedef struct conversion {
    wn_checkpoint checkpoint;
    wn_config config;
    wn_gguf *gguf;
} conversion;

/* All that needs no weights. */
static bool begin(conversion *job, const char *folder, winnow_error *error) {
    if (!wn_checkpoint_open(&job->checkpoint, folder, error)) return false;
    if (!wn_config_read(&job->config, job->checkpoint.config, error))
        return WN_FAIL_IN(error, "%s/config.json", folder);
    job->gguf = wn_gguf_new(folder, error);
    if (!job->gguf || !wn_checkpoint_read_small_files(&job->checkpoint, error)) return false;
    add_general(&job->checkpoint, &job->config, job->gguf);
    wn_config_write(&job->config, job->gguf);
    return wn_convert_vocabulary(&job->checkpoint, &job->config, job->gguf, error);
}

static void end(conversion *job) {
    wn_gguf_close(job->gguf);
    wn_checkpoint_close(&job->checkpoint);
}

bool wn_convert_check(const char *folder, winnow_error *error) {
    conversion job = {0};
    bool ok = begin(&job, folder, error);
    end(&job);
    return ok;
}

bool wn_convert(const char *folder, const char *path, wn_type type, const winnow_monitor *monitor,
                winnow_error *error) {
    conversion job = {0};
    watch watching = {.monitor = monitor};
    bool ok = begin(&job, folder, error) && wn_checkpoint_map_weights(&job.checkpoint, error) &&
              wn_convert_tensors(&job.checkpoint, &job.config, type, &watching.unfit, job.gguf, error);
    if (ok) add_file_type(type, job.gguf);
    ok = ok && wn_gguf_finish(job.gguf, error) && write_file(job.gguf, path, &watching, error);
    end(&job);
    return ok;
}
