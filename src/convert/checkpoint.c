#include "convert/checkpoint.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "text/text_file.h"

#define WHOLE_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"

enum { MAX_LISTED_BYTES = 600 };

typedef struct path_text {
    char text[PATH_MAX + NAME_MAX + 2];
} path_text;

static path_text path_of(const wn_checkpoint *checkpoint, const char *name) {
    path_text path;
    snprintf(path.text, sizeof path.text, "%s/%s", checkpoint->folder, name);
    return path;
}

static bool has_file(const wn_checkpoint *checkpoint, const char *name) {
    struct stat status;
    return stat(path_of(checkpoint, name).text, &status) == 0;
}

static bool read_json(const wn_checkpoint *checkpoint, const char *name, json_object **value, winnow_error *error) {
    *value = wn_json_read(path_of(checkpoint, name).text, error);
    return *value != NULL;
}

static bool read_optional_json(const wn_checkpoint *checkpoint, const char *name, json_object **value,
                               winnow_error *error) {
    return !has_file(checkpoint, name) || read_json(checkpoint, name, value, error);
}

bool wn_checkpoint_open(wn_checkpoint *checkpoint, const char *folder, winnow_error *error) {
    *checkpoint = (wn_checkpoint){.folder = folder};
    struct stat status;
    if (stat(folder, &status) != 0)
        return WN_FAIL(error, WINNOW_ERROR_FILE, "%s: cannot open: %s", folder, strerror(errno));
    if (!S_ISDIR(status.st_mode))
        return WN_FAIL(error, WINNOW_ERROR_FILE, "%s: is not a folder; name the one that holds config.json", folder);
    return read_json(checkpoint, "config.json", &checkpoint->config, error);
}

static bool add_shard(wn_checkpoint *checkpoint, const char *name, winnow_error *error) {
    wn_shard *shard = &checkpoint->shards[checkpoint->shard_count++];
    wn_string_add(&shard->path, path_of(checkpoint, name).text);
    return wn_string_check(&shard->path, error) && wn_file_map(shard->path.data, &shard->mapping, error) &&
           wn_safetensors_parse(shard->path.data, shard->mapping.data, shard->mapping.bytes, &checkpoint->tensors,
                                error);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* The distinct file names of an index, sorted. */
static bool list_shards(json_object *index, const char **names, size_t *count, winnow_error *error) {
    json_object *map = wn_json_get(index, "weight_map");
    if (!json_object_is_type(map, json_type_object)) return WN_FAIL(error, WINNOW_ERROR_FORMAT, "has no weight_map");
    json_object_iter entry;
    json_object_object_foreachC(map, entry) {
        const char *name = wn_json_text(entry.val);
        if (!name || strchr(name, '/') || strlen(name) > NAME_MAX)
            return WN_FAIL(error, WINNOW_ERROR_FORMAT, "%.300s is not the name of a file in this folder",
                           wn_json_show(entry.val));
        if (bsearch(&name, names, *count, sizeof *names, compare_names)) continue;
        if (*count == WN_STORED_MAX_FILES)
            return WN_FAIL(error, WINNOW_ERROR_FORMAT, "names more than the limit of %d files", WN_STORED_MAX_FILES);
        size_t at = (*count)++;
        for (; at && strcmp(names[at - 1], name) > 0; at--) names[at] = names[at - 1];
        names[at] = name;
    }
    return true;
}

static bool check_shards_exist(const wn_checkpoint *checkpoint, const char **names, size_t count, winnow_error *error) {
    wn_string list = {0};
    size_t missing = 0, unlisted = 0;
    for (size_t i = 0; i < count; i++) {
        if (has_file(checkpoint, names[i])) continue;
        if (list.length < MAX_LISTED_BYTES)
            wn_string_printf(&list, "%s%s", missing ? ", " : "", names[i]);
        else
            unlisted++;
        missing++;
    }
    if (unlisted) wn_string_printf(&list, " and %zu more", unlisted);
    if (missing)
        wn_error_set(error, WINNOW_ERROR_FILE, "%s: lacks %zu of its %zu shards; download %s", checkpoint->folder,
                     missing, count, wn_string_text(&list));
    wn_string_free(&list);
    return !missing;
}

static bool add_indexed_shards(wn_checkpoint *checkpoint, winnow_error *error) {
    json_object *index;
    if (!read_json(checkpoint, INDEX_FILE, &index, error)) return false;
    const char *names[WN_STORED_MAX_FILES] = {0};
    size_t count = 0;
    bool ok = list_shards(index, names, &count, error) || WN_FAIL_IN(error, "%s/" INDEX_FILE, checkpoint->folder);
    ok = ok && check_shards_exist(checkpoint, names, count, error);
    for (size_t i = 0; ok && i < count; i++) ok = add_shard(checkpoint, names[i], error);
    json_object_put(index);
    return ok;
}

static int compare_tensors(const void *a, const void *b) {
    return strcmp(((const wn_stored *)a)->name, ((const wn_stored *)b)->name);
}

static bool sort_tensors(wn_checkpoint *checkpoint, winnow_error *error) {
    wn_stored *tensors = checkpoint->tensors.items;
    if (!tensors) return WN_FAIL(error, WINNOW_ERROR_FORMAT, "%s: holds no tensors", checkpoint->folder);
    qsort(tensors, checkpoint->tensors.count, sizeof *tensors, compare_tensors);
    for (size_t i = 1; i < checkpoint->tensors.count; i++) {
        if (compare_tensors(&tensors[i - 1], &tensors[i]) == 0)
            return WN_FAIL(error, WINNOW_ERROR_FORMAT, "%s: tensor %s is in %s too", tensors[i].file, tensors[i].name,
                           tensors[i - 1].file);
    }
    return true;
}

static bool add_shards(wn_checkpoint *checkpoint, winnow_error *error) {
    checkpoint->shards = wn_calloc(WN_STORED_MAX_FILES, sizeof(wn_shard), error);
    if (!checkpoint->shards) return false;
    if (has_file(checkpoint, WHOLE_FILE)) return add_shard(checkpoint, WHOLE_FILE, error);
    if (has_file(checkpoint, INDEX_FILE)) return add_indexed_shards(checkpoint, error);
    return WN_FAIL(error, WINNOW_ERROR_FILE,
                   "%s: has neither " WHOLE_FILE " nor " INDEX_FILE "; download the weights as safetensors",
                   checkpoint->folder);
}

bool wn_checkpoint_map_weights(wn_checkpoint *checkpoint, winnow_error *error) {
    return add_shards(checkpoint, error) && sort_tensors(checkpoint, error);
}

static bool read_template(wn_checkpoint *checkpoint, winnow_error *error) {
    const char *name = "chat_template.jinja";
    return !has_file(checkpoint, name) ||
           wn_text_file_read(path_of(checkpoint, name).text, &checkpoint->chat_template, error);
}

bool wn_checkpoint_read_small_files(wn_checkpoint *checkpoint, winnow_error *error) {
    return read_json(checkpoint, "tokenizer.json", &checkpoint->tokenizer, error) &&
           read_optional_json(checkpoint, "tokenizer_config.json", &checkpoint->tokenizer_config, error) &&
           read_optional_json(checkpoint, "generation_config.json", &checkpoint->generation_config, error) &&
           read_template(checkpoint, error);
}

void wn_checkpoint_close(wn_checkpoint *checkpoint) {
    json_object_put(checkpoint->config);
    json_object_put(checkpoint->tokenizer);
    json_object_put(checkpoint->generation_config);
    json_object_put(checkpoint->tokenizer_config);
    wn_string_free(&checkpoint->chat_template);
    wn_stored_list_free(&checkpoint->tensors);
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        wn_file_unmap(&checkpoint->shards[i].mapping);
        wn_string_free(&checkpoint->shards[i].path);
    }
    free(checkpoint->shards);
}

wn_stored *wn_checkpoint_find(const wn_checkpoint *checkpoint, const char *name) {
    wn_stored key = {.name = (char *)name};
    return bsearch(&key, checkpoint->tensors.items, checkpoint->tensors.count, sizeof key, compare_tensors);
}
