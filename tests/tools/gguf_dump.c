/* Opens a model as the engine does, for tests/e2e/test_gguf.py, test_types.py and test_synth.py.
 *
 *     gguf_dump MODEL list           a line a tensor: name, shape, type, bytes
 *     gguf_dump MODEL values NAME    that tensor as float32
 *     gguf_dump MODEL texts KEY      that key's strings, a line each
 *     gguf_dump MODEL write OUT      the model as one file
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "format/synth.h"

static bool list(const wn_gguf *gguf) {
    for (size_t i = 0; i < wn_gguf_tensor_count(gguf); i++) {
        const wn_tensor *t = wn_gguf_tensor_at(gguf, i);
        printf("%s\t%" PRId64 ",%" PRId64 ",%" PRId64 ",%" PRId64 "\t%s\t%zu\n", t->name, t->shape[0], t->shape[1],
               t->shape[2], t->shape[3], wn_type_describe(t->type)->name, t->rows * t->row_bytes);
    }
    return true;
}

static bool print_values(const wn_gguf *gguf, const char *name, winnow_error *error) {
    const wn_tensor *tensor = wn_gguf_tensor(gguf, name);
    if (!tensor) return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "there is no tensor '%s'", name);
    size_t count = tensor->rows * (size_t)tensor->shape[0];
    void *blocks = wn_calloc(tensor->rows, tensor->row_bytes, error);
    float *values = wn_calloc(count, sizeof *values, error);
    bool ok = blocks && values;
    if (ok) {
        wn_tensor_read(tensor, 0, tensor->rows, blocks, NULL);
        wn_unpack(tensor->type, blocks, count, values);
        ok = fwrite(values, sizeof *values, count, stdout) == count;
    }
    free(blocks);
    free(values);
    return ok;
}

static bool print_texts(const wn_gguf *gguf, const char *key, winnow_error *error) {
    const wn_text *texts;
    size_t count;
    if (!wn_gguf_texts(gguf, key, &texts, &count))
        return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "there are no strings in '%s'", key);
    for (size_t i = 0; i < count; i++) printf("%.*s\n", (int)texts[i].length, texts[i].data);
    return true;
}

static bool act(const wn_gguf *gguf, int argc, char **argv, winnow_error *error) {
    if (argc == 1 && strcmp(argv[0], "list") == 0) return list(gguf);
    if (argc == 2 && strcmp(argv[0], "values") == 0) return print_values(gguf, argv[1], error);
    if (argc == 2 && strcmp(argv[0], "texts") == 0) return print_texts(gguf, argv[1], error);
    if (argc == 2 && strcmp(argv[0], "write") == 0) return wn_gguf_write(gguf, argv[1], NULL, NULL, error);
    return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "unknown action");
}

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    winnow_error error = {0};
    wn_gguf *gguf =
        wn_starts_with(argv[1], WN_SYNTH_PREFIX) ? wn_synth_open(argv[1], &error) : wn_gguf_open(argv[1], &error);
    bool ok = gguf && act(gguf, argc - 2, argv + 2, &error);
    if (!ok) fprintf(stderr, "%s\n", error.message);
    wn_gguf_close(gguf);
    return !ok;
}
