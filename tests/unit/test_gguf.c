/* The builder, the getters and the writer. Unsound files are in tests/e2e/test_gguf.py. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/file.h"
#include "format/gguf.h"

enum { ROW = 5, ROWS = 30000 }; /* several tasks, and no multiple of the alignment */

typedef struct scratch {
    char folder[32], path[48];
} scratch;

static int make_scratch(void **state) {
    static scratch s;
    snprintf(s.folder, sizeof s.folder, "/tmp/winnow-test-XXXXXX");
    if (!mkdtemp(s.folder)) return 1;
    snprintf(s.path, sizeof s.path, "%s/model.gguf", s.folder);
    *state = &s;
    return 0;
}

/* Fails if a test left an unfinished file behind. */
static int remove_scratch(void **state) {
    const scratch *s = *state;
    unlink(s->path);
    return rmdir(s->folder);
}

static void count_up(const wn_tensor *tensor, size_t first, size_t count, void *out) {
    int32_t *values = out, start = *(const int32_t *)tensor->source;
    for (size_t i = 0; i < count * ROW; i++) values[i] = start + (int32_t)(first * ROW + i);
}

static void add_counting(wn_gguf *gguf, const char *name, int64_t rows, int64_t stacks, int32_t start) {
    wn_gguf_add_tensor(gguf, name, WN_I32, (int64_t[]){ROW, rows, stacks, 1}, count_up, &start, sizeof start);
}

static wn_gguf *build(int64_t rows) {
    wn_gguf *gguf = wn_gguf_new("built", NULL);
    wn_gguf_set_u32(gguf, "u32", UINT32_MAX);
    wn_gguf_set_f32(gguf, "f32", 0.5f);
    wn_gguf_set_bool(gguf, "bool", true);
    wn_gguf_set_string(gguf, "string", "text");
    wn_gguf_set_array(gguf, "strings", WN_VALUE_STRING, (wn_text[]){{"a\0b", 3}, {"", 0}}, 2);
    wn_gguf_set_array(gguf, "i8", WN_VALUE_I8, (int8_t[]){-128, 127}, 2);
    wn_gguf_set_array(gguf, "i16", WN_VALUE_I16, (int16_t[]){-2}, 1);
    wn_gguf_set_array(gguf, "u64", WN_VALUE_U64, (uint64_t[]){INT64_MAX, UINT64_MAX}, 2);
    wn_gguf_set_array(gguf, "f64", WN_VALUE_F64, (double[]){0.1}, 1);
    wn_gguf_set_array(gguf, "none", WN_VALUE_I32, NULL, 0);
    add_counting(gguf, "small", 1, 1, -3);
    add_counting(gguf, "large", rows, 3, 100);
    assert_true(wn_gguf_finish(gguf, NULL));
    return gguf;
}

static void check_numbers(const wn_gguf *gguf) {
    int64_t integer = 0;
    double number = 0;
    assert_true(wn_gguf_int(gguf, "u32", &integer) && integer == UINT32_MAX);
    assert_true(wn_gguf_int(gguf, "bool", &integer) && integer == 1);
    assert_true(wn_gguf_int(gguf, "i16", &integer) && integer == -2);
    assert_true(wn_gguf_int_at(gguf, "i8", 0, &integer) && integer == -128);
    assert_true(wn_gguf_int_at(gguf, "u64", 0, &integer) && integer == INT64_MAX);
    assert_false(wn_gguf_int_at(gguf, "u64", 1, &integer) || wn_gguf_int_at(gguf, "i8", 2, &integer));
    assert_false(wn_gguf_int(gguf, "i8", &integer) || wn_gguf_int(gguf, "f32", &integer));
    assert_false(wn_gguf_int(gguf, "string", &integer) || wn_gguf_int(gguf, "u3", &integer));
    assert_true(integer == INT64_MAX);
    assert_true(wn_gguf_number(gguf, "f32", &number) && number == 0.5);
    assert_true(wn_gguf_number(gguf, "f64", &number) && number == 0.1);
    assert_true(wn_gguf_number(gguf, "i16", &number) && number == -2);
    assert_false(wn_gguf_number(gguf, "string", &number) || wn_gguf_number(gguf, "none", &number));
}

static void check_model(const wn_gguf *gguf, wn_pool *pool) {
    const wn_text *texts = NULL;
    size_t count = 0;
    check_numbers(gguf);
    assert_true(wn_gguf_has(gguf, "none") && wn_gguf_length(gguf, "none") == 0 && wn_gguf_length(gguf, "u32") == 1);
    assert_string_equal(wn_gguf_string(gguf, "string"), "text");
    assert_null(wn_gguf_string(gguf, "strings"));
    assert_false(wn_gguf_texts(gguf, "u32", &texts, &count));
    assert_true(wn_gguf_texts(gguf, "strings", &texts, &count) && count == 2 && texts[0].length == 3 &&
                memcmp(texts[0].data, "a\0b", 3) == 0);

    static int32_t values[ROW * ROWS];
    const wn_tensor *large = wn_gguf_tensor(gguf, "large");
    assert_true(large == wn_gguf_tensor_at(gguf, 1) && !wn_gguf_tensor(gguf, "larger"));
    wn_tensor_read(large, 7, ROWS, values, pool);
    for (int i = 0; i < ROW * ROWS; i++) assert_int_equal(values[i], 100 + 7 * ROW + i);
}

static void a_built_model_equals_its_file(void **state) {
    const scratch *s = *state;
    wn_pool *pool = wn_pool_new(3, NULL);
    wn_gguf *built = build(ROWS);
    check_model(built, pool);
    assert_true(wn_gguf_write(built, s->path, pool, NULL, NULL));
    wn_gguf *read = wn_gguf_open(s->path, NULL);
    assert_non_null(read);
    check_model(read, NULL);
    wn_gguf_close(read);
    wn_gguf_close(built);
    wn_pool_free(pool);
}

static void a_file_cut_anywhere_is_called_truncated(void **state) {
    const scratch *s = *state;
    wn_gguf *built = build(8); /* which leaves no padding at the end */
    wn_mapping file;
    assert_true(wn_gguf_write(built, s->path, NULL, NULL, NULL));
    assert_true(wn_file_map(s->path, &file, NULL));
    for (size_t length = 1; length < file.bytes; length++) {
        winnow_error error;
        assert_null(wn_gguf_open_memory("cut", file.data, length, &error));
        assert_true(wn_starts_with(error.message, "cut: is truncated"));
    }
    wn_file_unmap(&file);
    wn_gguf_close(built);
}

static void the_builder_reports_its_first_failure(void **state) {
    (void)state;
    winnow_error error;
    wn_gguf *gguf = wn_gguf_new("built", NULL);
    wn_gguf_add_tensor(gguf, "first", WN_Q8_0, (int64_t[]){33, 1, 1, 1}, count_up, NULL, 0);
    add_counting(gguf, "second", 0, 1, 0);
    assert_false(wn_gguf_finish(gguf, &error));
    assert_non_null(strstr(error.message, "'first' has rows of 33"));
    wn_gguf_close(gguf);
}

static bool on_the_third_call(void *calls) {
    return ++*(int *)calls == 3;
}

static void a_cancelled_write_leaves_no_file(void **state) {
    const scratch *s = *state;
    winnow_error error;
    wn_gguf *gguf = build(ROWS);
    assert_false(wn_gguf_write(gguf, s->path, NULL,
                               &(winnow_monitor){.cancelled = on_the_third_call, .user = &(int){0}}, &error));
    assert_int_equal(error.status, WINNOW_CANCELLED);
    assert_int_not_equal(access(s->path, F_OK), 0);
    wn_gguf_close(gguf);
}

static void a_model_larger_than_the_disk_is_refused_at_once(void **state) {
    const scratch *s = *state;
    winnow_error error;
    wn_gguf *gguf = wn_gguf_new("huge", NULL);
    for (char name[] = "a"; name[0] <= 'z'; name[0]++) add_counting(gguf, name, 1 << 30, 1 << 11, 0);
    assert_true(wn_gguf_finish(gguf, NULL));
    winnow_monitor safety = {.cancelled = on_the_third_call, .user = &(int){0}};
    assert_false(wn_gguf_write(gguf, s->path, NULL, &safety, &error));
    assert_non_null(strstr(error.message, "needs 1.0 PiB and its disk has"));
    wn_gguf_close(gguf);
}

#define WITH_SCRATCH(test) cmocka_unit_test_setup_teardown(test, make_scratch, remove_scratch)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_SCRATCH(a_built_model_equals_its_file),
        WITH_SCRATCH(a_file_cut_anywhere_is_called_truncated),
        cmocka_unit_test(the_builder_reports_its_first_failure),
        WITH_SCRATCH(a_cancelled_write_leaves_no_file),
        WITH_SCRATCH(a_model_larger_than_the_disk_is_refused_at_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
