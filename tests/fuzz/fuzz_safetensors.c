/* Parses any bytes as a safetensors file, and holds each accepted tensor to its extent. */
#include <stdlib.h>

#include "convert/safetensors.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check_extent(const wn_stored *tensor, const uint8_t *data, size_t size) {
    size_t values = 1, start = (size_t)(tensor->data - data);
    for (int axis = 0; axis < tensor->axes; axis++) values *= (size_t)tensor->shape[axis];
    if (start > size || tensor->bytes > size - start || values > tensor->bytes) abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wn_stored_list list = {0};
    winnow_error error = {0};
    if (!wn_safetensors_parse("input", data, size, &list, &error) && !error.message[0]) abort();
    for (size_t i = 0; i < list.count; i++) check_extent(&list.items[i], data, size);
    wn_stored_list_free(&list);
    return 0;
}
