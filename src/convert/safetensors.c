#include "convert/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "convert/json.h"

/* Types that we cannot convert are listed too: they may belong to a part of the model that is skipped. */
static const struct {
    const char *name;
    int bytes;
} dtypes[] = {{"F32", 4},  {"F16", 2},     {"BF16", 2},    {"I64", 8},    {"F64", 8}, {"U64", 8},
              {"I32", 4},  {"U32", 4},     {"I16", 2},     {"U16", 2},    {"I8", 1},  {"U8", 1},
              {"BOOL", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1}};

static bool read_dtype(json_object *entry, wn_stored *tensor, winnow_error *error) {
    for (size_t i = 0; i < WN_COUNT(dtypes); i++) {
        if (!wn_json_is(entry, "dtype", dtypes[i].name)) continue;
        tensor->dtype = dtypes[i].name;
        tensor->bytes = (size_t)dtypes[i].bytes;
        return true;
    }
    return WN_FAIL(error, WINNOW_ERROR_UNSUPPORTED, "has the unknown dtype %.40s",
                   wn_json_show(wn_json_get(entry, "dtype")));
}

static bool read_shape(json_object *shape, wn_stored *tensor, winnow_error *error) {
    size_t axes = wn_json_length(shape);
    bool ok = json_object_is_type(shape, json_type_array) && axes <= WN_STORED_MAX_AXES;
    int64_t room = WN_STORED_MAX_VALUES;
    for (size_t i = 0; ok && i < axes; i++) {
        ok = wn_json_int(wn_json_at(shape, i), 0, room, &tensor->shape[i]);
        room /= WN_MAX(tensor->shape[i], 1);
        tensor->bytes *= (size_t)tensor->shape[i];
    }
    tensor->axes = (int)axes;
    return ok || WN_FAIL(error, WINNOW_ERROR_FORMAT, "has the shape %.200s; the limits are %d axes and 2^48 values",
                         wn_json_show(shape), WN_STORED_MAX_AXES);
}

static bool read_extent(json_object *offsets, const uint8_t *data, size_t length, wn_stored *tensor,
                        winnow_error *error) {
    int64_t begin, end;
    if (wn_json_length(offsets) != 2 || !wn_json_int(wn_json_at(offsets, 0), 0, INT64_MAX, &begin) ||
        !wn_json_int(wn_json_at(offsets, 1), begin, INT64_MAX, &end))
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, "has the bad data_offsets %.80s", wn_json_show(offsets));
    if ((uint64_t)(end - begin) != tensor->bytes)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, "spans %" PRId64 " bytes, but its shape and dtype make %zu",
                       end - begin, tensor->bytes);
    if ((uint64_t)end > length)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT,
                       "ends at byte %" PRId64 " of %zu bytes of data: the file is truncated; download it again", end,
                       length);
    tensor->data = data + begin;
    return true;
}

static bool append(wn_stored_list *list, const char *name, wn_stored tensor, winnow_error *error) {
    size_t length = strlen(name);
    if (length > WN_STORED_MAX_NAME)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, "has a name of %zu bytes; the limit is %d", length,
                       WN_STORED_MAX_NAME);
    if (list->count == WN_STORED_MAX_TENSORS)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, "is past the limit of %d tensors", WN_STORED_MAX_TENSORS);
    if (!wn_grow(&list->items, &list->capacity, list->count + 1, sizeof tensor, error)) return false;
    tensor.name = wn_calloc(length + 1, 1, error);
    if (!tensor.name) return false;
    memcpy(tensor.name, name, length + 1);
    list->items[list->count++] = tensor;
    return true;
}

static bool read_tensors(json_object *header, const char *file, const uint8_t *data, size_t length,
                         wn_stored_list *list, winnow_error *error) {
    size_t total = 0;
    json_object_iter entry;
    json_object_object_foreachC(header, entry) {
        if (strcmp(entry.key, "__metadata__") == 0) continue;
        wn_stored tensor = {.file = file};
        if (!read_dtype(entry.val, &tensor, error) || !read_shape(wn_json_get(entry.val, "shape"), &tensor, error) ||
            !read_extent(wn_json_get(entry.val, "data_offsets"), data, length, &tensor, error) ||
            !append(list, entry.key, tensor, error))
            return WN_FAIL_IN(error, "tensor %.*s", WN_STORED_MAX_NAME, entry.key);
        total += tensor.bytes;
        if (total > length)
            return WN_FAIL(error, WINNOW_ERROR_FORMAT, "its tensors overlap: they need more than its %zu bytes of data",
                           length);
    }
    return true;
}

static bool find_header(const uint8_t *bytes, size_t length, uint64_t *header_bytes, winnow_error *error) {
    const char *placeholder = wn_placeholder_kind(bytes, length);
    if (placeholder) return WN_FAIL(error, WINNOW_ERROR_FORMAT, "%s", placeholder);
    if (length <= sizeof *header_bytes)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT, "is truncated to %zu bytes; download it again", length);
    memcpy(header_bytes, bytes, sizeof *header_bytes);
    if (bytes[sizeof *header_bytes] != '{') return WN_FAIL(error, WINNOW_ERROR_FORMAT, "is not a safetensors file");
    if (*header_bytes > length - sizeof *header_bytes)
        return WN_FAIL(error, WINNOW_ERROR_FORMAT,
                       "is truncated: it has %zu bytes, and its header alone needs %" PRIu64 "; download it again",
                       length, *header_bytes);
    return true;
}

bool wn_safetensors_parse(const char *file, const uint8_t *bytes, size_t length, wn_stored_list *list,
                          winnow_error *error) {
    uint64_t header_bytes;
    if (!find_header(bytes, length, &header_bytes, error)) return WN_FAIL_IN(error, "%s", file);
    json_object *header = wn_json_parse((const char *)bytes + sizeof header_bytes, header_bytes, error);
    size_t start = sizeof header_bytes + header_bytes;
    bool ok = header && read_tensors(header, file, bytes + start, length - start, list, error);
    json_object_put(header);
    return ok || WN_FAIL_IN(error, "%s", file);
}

void wn_stored_list_free(wn_stored_list *list) {
    for (size_t i = 0; i < list->count; i++) free(list->items[i].name);
    free(list->items);
    *list = (wn_stored_list){0};
}
