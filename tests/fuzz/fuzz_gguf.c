/* Any bytes either fail with a message, or open as a model whose every key and tensor can be read. */
#include <stdlib.h>

#include "format/gguf_internal.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void read_key(const wn_key *key, const uint8_t *end) {
    int64_t integer;
    wn_key_int_at(key, key->count - 1, &integer);
    for (size_t i = 0; key->texts && i < key->count; i++)
        if (key->texts[i].length > (size_t)((const char *)end - key->texts[i].data)) abort();
}

static void read_tensor(const wn_gguf *gguf, const wn_tensor *tensor) {
    if (wn_gguf_tensor(gguf, tensor->name) != tensor) abort();
    size_t count = tensor->rows * (size_t)tensor->shape[0];
    float *values = wn_calloc(count, sizeof *values, NULL);
    if (values) wn_unpack(tensor->type, tensor->data, count, values);
    free(values);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    winnow_error error = {0};
    wn_gguf *gguf = wn_gguf_open_memory("input", data, size, &error);
    if (!gguf) {
        if (error.status == WINNOW_OK || !wn_starts_with(error.message, "input: ")) abort();
        return 0;
    }
    const wn_metadata *metadata = &gguf->parts->metadata;
    for (size_t i = 0; i < metadata->count; i++) read_key(&metadata->keys[i], data + size);
    for (size_t i = 0; i < wn_gguf_tensor_count(gguf); i++) read_tensor(gguf, wn_gguf_tensor_at(gguf, i));
    wn_gguf_close(gguf);
    return 0;
}
