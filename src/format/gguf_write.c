/* Building a model in memory, and writing any model as one file. The builder encodes its keys as a file would hold
 * them and then hands them to the reader's parser, so what is run in memory is what would be written. */
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

#include "format/gguf_internal.h"

enum { BATCH_BYTES = 32 << 20 };

static void put_u32(wn_string *out, uint32_t value) {
    wn_string_append(out, &value, sizeof value);
}

static void put_u64(wn_string *out, uint64_t value) {
    wn_string_append(out, &value, sizeof value);
}

static wn_text text_of(const char *string) {
    return (wn_text){string, strlen(string)};
}

static void put_text(wn_string *out, wn_text text) {
    put_u64(out, text.length);
    wn_string_append(out, text.data, text.length);
}

/* ---- Building ---- */

static wn_string *begin_key(wn_gguf *gguf, const char *key, wn_value_type type) {
    put_text(&gguf->new_keys, text_of(key));
    put_u32(&gguf->new_keys, type);
    gguf->new_key_count++;
    return &gguf->new_keys;
}

void wn_gguf_set_u32(wn_gguf *gguf, const char *key, uint32_t value) {
    put_u32(begin_key(gguf, key, WN_VALUE_U32), value);
}

void wn_gguf_set_f32(wn_gguf *gguf, const char *key, float value) {
    wn_string_append(begin_key(gguf, key, WN_VALUE_F32), &value, sizeof value);
}

void wn_gguf_set_bool(wn_gguf *gguf, const char *key, bool value) {
    wn_string_append(begin_key(gguf, key, WN_VALUE_BOOL), &(uint8_t){value}, 1);
}

void wn_gguf_set_string(wn_gguf *gguf, const char *key, const char *value) {
    put_text(begin_key(gguf, key, WN_VALUE_STRING), text_of(value));
}

void wn_gguf_set_array(wn_gguf *gguf, const char *key, wn_value_type type, const void *items, size_t count) {
    wn_string *out = begin_key(gguf, key, WN_VALUE_ARRAY);
    put_u32(out, type);
    put_u64(out, count);
    if (type == WN_VALUE_STRING) {
        for (size_t i = 0; i < count; i++) put_text(out, ((const wn_text *)items)[i]);
    } else {
        wn_string_append(out, items, count * wn_value_bytes(type));
    }
}

void wn_gguf_add_tensor(wn_gguf *gguf, const char *name, wn_type type, const int64_t shape[4], wn_rows_fn *make_rows,
                        const void *source, size_t source_bytes) {
    if (gguf->failure.status != WINNOW_OK) return;
    wn_tensor *tensor = wn_gguf_append(gguf, text_of(name), type, shape, &gguf->failure);
    if (!tensor) return;
    tensor->make_rows = make_rows;
    tensor->source = wn_calloc(1, source_bytes, &gguf->failure);
    if (tensor->source && source_bytes) memcpy(tensor->source, source, source_bytes);
}

bool wn_gguf_finish(wn_gguf *gguf, winnow_error *error) {
    winnow_error *failure = &gguf->failure;
    wn_cursor cursor = {(const uint8_t *)gguf->new_keys.data, gguf->new_keys.length, 0, failure};
    if (failure->status == WINNOW_OK && wn_string_check(&gguf->new_keys, failure) &&
        wn_metadata_read(&cursor, gguf->new_key_count, &gguf->parts->metadata) && wn_gguf_index(gguf, failure))
        return true;
    return WN_FAIL(error, failure->status, "%s: %s", wn_gguf_name(gguf), failure->message);
}

/* ---- Writing ---- */

static bool name_starts_with(const wn_key *key, const char *prefix) {
    return key->name.length >= strlen(prefix) && memcmp(key->name.data, prefix, strlen(prefix)) == 0;
}

/* Such a key describes the files that the model came from, and not the new one. */
static bool describes_container(const wn_key *key) {
    return name_starts_with(key, "split.") || name_starts_with(key, WN_KEY_ALIGNMENT);
}

static size_t padded(size_t bytes) {
    return WN_ROUND_UP(bytes, WN_GGUF_ALIGNMENT);
}

static void put_tensor(wn_string *out, const wn_tensor *tensor, uint64_t offset) {
    uint32_t axes = WN_GGUF_MAX_AXES;
    while (axes > 1 && tensor->shape[axes - 1] == 1) axes--;
    put_text(out, text_of(tensor->name));
    put_u32(out, axes);
    wn_string_append(out, tensor->shape, axes * sizeof *tensor->shape);
    put_u32(out, tensor->type);
    put_u64(out, offset);
}

/* Returns the size of the whole file. */
static uint64_t put_header(wn_string *out, const wn_gguf *gguf) {
    const wn_metadata *metadata = &gguf->parts->metadata;
    size_t key_count = 0;
    for (size_t i = 0; i < metadata->count; i++) key_count += !describes_container(&metadata->keys[i]);
    wn_string_add(out, WN_GGUF_MAGIC);
    put_u32(out, WN_GGUF_VERSION);
    put_u64(out, gguf->tensor_count);
    put_u64(out, key_count);
    for (size_t i = 0; i < metadata->count; i++) {
        const wn_key *key = &metadata->keys[i];
        if (!describes_container(key)) wn_string_append(out, key->record.data, key->record.length);
    }
    uint64_t offset = 0;
    for (size_t i = 0; i < gguf->tensor_count; i++) {
        put_tensor(out, &gguf->tensors[i], offset);
        offset += padded(gguf->tensors[i].rows * gguf->tensors[i].row_bytes);
    }
    return padded(out->length) + offset;
}

typedef struct writer {
    wn_output output;
    uint8_t *batch;
    size_t batch_capacity;
    uint64_t done, total;
    wn_pool *pool;
    const winnow_monitor *monitor;
    winnow_error *error;
} writer;

static bool check_free_space(const writer *w) {
    struct statvfs disk;
    bool in_place = w->output.temporary.length == 0; /* a pipe or a device */
    if (in_place || fstatvfs(fileno(w->output.stream), &disk) != 0 || disk.f_blocks == 0) return true;
    uint64_t available = (uint64_t)disk.f_bavail * disk.f_frsize;
    return w->total <= available || WN_FAIL(w->error, WINNOW_ERROR_FILE,
                                            "%s: needs %s and its disk has %s free; make room, or write it elsewhere",
                                            w->output.path.data, wn_size(w->total).text, wn_size(available).text);
}

static bool write_bytes(writer *w, const void *bytes, size_t length) {
    w->done += length;
    return wn_output_write(&w->output, bytes, length, w->error) &&
           wn_progress(w->monitor, WINNOW_STAGE_WRITE, w->done, w->total, w->error);
}

static bool write_padding(writer *w) {
    static const uint8_t zeros[WN_GGUF_ALIGNMENT];
    return padded(w->done) == w->done || write_bytes(w, zeros, padded(w->done) - w->done);
}

static bool write_tensor(writer *w, const wn_tensor *tensor) {
    size_t most = WN_CEIL_DIV(BATCH_BYTES, tensor->row_bytes);
    for (size_t first = 0; first < tensor->rows; first += most) {
        size_t count = WN_MIN(most, tensor->rows - first), bytes = count * tensor->row_bytes;
        if (!wn_grow(&w->batch, &w->batch_capacity, bytes, 1, w->error)) return false;
        wn_tensor_read(tensor, first, count, w->batch, w->pool);
        if (!write_bytes(w, w->batch, bytes)) return false;
    }
    return write_padding(w);
}

bool wn_gguf_write(const wn_gguf *gguf, const char *path, wn_pool *pool, const winnow_monitor *monitor,
                   winnow_error *error) {
    wn_string header = {0};
    writer w = {.total = put_header(&header, gguf), .pool = pool, .monitor = monitor, .error = error};
    bool ok = wn_string_check(&header, error) && wn_output_open(&w.output, path, error) && check_free_space(&w) &&
              write_bytes(&w, header.data, header.length) && write_padding(&w);
    for (size_t i = 0; ok && i < gguf->tensor_count; i++) ok = write_tensor(&w, &gguf->tensors[i]);
    free(w.batch);
    wn_string_free(&header);
    return wn_output_close(&w.output, ok, error);
}
