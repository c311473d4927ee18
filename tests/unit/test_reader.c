/* How bytes come off the disk: the reader, the reader of scattered rows, and mappings whose file shrinks. */
#include <signal.h>

#include "base/random.h"
#include "faulty_disk.h"
#include "format/reader.h"
#include "format/row_cache.h"
#include "format/row_reader.h"

enum { ROWS = 40000, ROW_BYTES = 90, TABLE_BYTES = ROWS * ROW_BYTES, PIECE_BYTES = 16384, MOST_ROWS = 4096 };

static model_file file;
static wn_gguf *made, *opened;
static const wn_tensor *table;
static uint8_t truth[TABLE_BYTES], got[TABLE_BYTES + 2];
static winnow_error error;

static void make_rows(const wn_tensor *tensor, size_t first, size_t count, void *out) {
    memcpy(out, truth + first * tensor->row_bytes, count * tensor->row_bytes);
}

static int write_file(void **state) {
    (void)state;
    for (size_t i = 0; i < TABLE_BYTES; i++) truth[i] = (uint8_t)wn_random(3, i);
    made = wn_gguf_new("made", &error);
    wn_gguf_add_tensor(made, "table", WN_F16, (int64_t[]){ROW_BYTES / 2, ROWS, 1, 1}, make_rows, NULL, 0);
    check(wn_gguf_finish(made, &error), &error);
    write_model(&file, made);
    return 0;
}

static int remove_file(void **state) {
    (void)state;
    wn_gguf_close(made);
    remove_model(&file);
    return 0;
}

static int open_file(void **state) {
    (void)state;
    opened = wn_gguf_open(file.path, &error);
    check(opened, &error);
    reset_disk();
    table = wn_gguf_tensor(opened, "table");
    make_cold(table->file);
    return 0;
}

static int close_file(void **state) {
    (void)state;
    wn_gguf_close(opened);
    return 0;
}

static wn_reader *new_reader(int depth) {
    wn_reader *reader =
        wn_reader_new_tuned(&(wn_reader_options){.depth = depth, .piece_bytes = PIECE_BYTES, .listeners = 3}, &error);
    check(reader, &error);
    return reader;
}

/* To an odd address, between bytes that must stay. */
static bool read_range(wn_reader *reader, const wn_tensor *tensor, size_t first, size_t rows) {
    wn_reads reads = {0};
    memset(got, 0xa5, rows * ROW_BYTES + 2);
    wn_reader_add(reader, &reads, tensor, first, rows, got + 1, first % 2);
    if (!wn_reader_wait(reader, &reads, &error)) return false;
    assert_memory_equal(got + 1, truth + first * ROW_BYTES, rows * ROW_BYTES);
    assert_true(got[0] == 0xa5 && got[rows * ROW_BYTES + 1] == 0xa5);
    return true;
}

static void read_ranges(const wn_tensor *tensor) {
    wn_reader *reader = new_reader(4);
    for (size_t i = 0; i < 40; i++) {
        size_t rows = 1 + wn_random(1, i) % 900;
        check(read_range(reader, tensor, wn_random(2, i) % (ROWS - rows), rows), &error);
    }
    check(read_range(reader, tensor, ROWS - 1, 1) && read_range(reader, tensor, 0, ROWS), &error);
    wn_reader_free(reader);
}

static void any_rows_arrive_from_a_file_or_from_make_rows(void **state) {
    (void)state;
    read_ranges(table);
    read_ranges(wn_gguf_tensor(made, "table"));
}

static void read_in_place(void) {
    wn_reader *reader = new_reader(4);
    uint8_t *sector = got + WN_DISK_SECTOR - (uintptr_t)got % WN_DISK_SECTOR;
    for (size_t i = 0; i < 300; i++) { /* through every lead and tail, and to the file's end */
        size_t count = 12 + i * 7 % 400, first = i % 5 ? 1000 + i : ROWS - count;
        uint8_t *to = sector + wn_reader_lead(table, first);
        wn_reads reads = {0};
        memset(to - 1, 0xa5, count * ROW_BYTES + 2);
        wn_reader_add(reader, &reads, table, first, count, to, true);
        check(wn_reader_wait(reader, &reads, &error), &error);
        assert_memory_equal(to, truth + first * ROW_BYTES, count * ROW_BYTES);
        assert_true(to[-1] == 0xa5 && to[count * ROW_BYTES] == 0xa5);
    }
    assert_true(disk.in_place >= 300 && disk.reads < disk.in_place + 30); /* a last piece may be under a sector */
    wn_reader_free(reader);
}

static void rows_that_lie_as_in_the_file_arrive_without_a_copy(void **state) {
    (void)state;
    skip_unless(make_cold(table->file) && table->file->sector == WN_DISK_SECTOR,
                "the disk has no small sectors, or shows no cache");
    for (int refused = 0; refused < 2; refused++) {
        disk.refuses_batches = refused;
        bool can_poll = has_asynchronous_reads(table);
        disk.reads = disk.in_place = disk.polled = 0;
        read_in_place();
        assert_int_equal(disk.polled, can_poll ? disk.in_place : 0);
    }
}

static void the_page_cache_stays_empty_even_where_direct_reads_are_refused(void **state) {
    (void)state;
    skip_unless(make_cold(table->file), NO_CACHE_CONTROL);
    for (int refused = 0; refused < 2; refused++) {
        disk.refuses_direct = refused;
        read_ranges(table);
        assert_in_range(cached_blocks(table), 0, refused ? TABLE_BYTES / WN_DISK_BLOCK / 20 : 0);
    }
}

static void a_cached_file_is_read_from_the_cache_until_it_is_dropped(void **state) {
    (void)state;
    skip_unless(make_cold(table->file), NO_CACHE_CONTROL);
    assert_memory_equal(table->data, truth, TABLE_BYTES);
    wn_reader *reader = new_reader(4);
    check(read_range(reader, table, 1, ROWS - 2), &error);
    assert_int_equal(disk.bytes, (ROWS - 2) * ROW_BYTES); /* direct reads would be of whole blocks */
    wn_tensor_drop_cache(table);
    assert_int_equal(cached_blocks(table), 0);
    wn_reader_free(reader);
}

static void await_stalled(int count) {
    while (disk.stalled < count) usleep(200);
}

static void urgent_and_hurried_reads_pass_the_background(void **state) {
    (void)state;
    wn_reader *reader = new_reader(1);
    wn_reads background = {0}, hurried = {0}, urgent = {0};
    disk.stalls = true;
    wn_reader_add(reader, &background, table, 0, 2000, got, false);
    await_stalled(1);
    wn_reader_add(reader, &hurried, table, 20000, 1, got + 20000 * ROW_BYTES, false);
    wn_reader_add(reader, &urgent, table, 30000, 1, got + 30000 * ROW_BYTES, true);
    wn_reader_hurry(reader, &hurried);
    assert_false(wn_reads_done(&urgent));
    disk.stalls = false;
    check(wn_reader_wait(reader, &background, &error), &error);
    assert_true(wn_reads_done(&urgent) && wn_reads_done(&hurried));
    assert_in_range(disk.first_offsets[1], 29900 * ROW_BYTES, 30100 * ROW_BYTES);
    assert_in_range(disk.first_offsets[2], 19900 * ROW_BYTES, 20100 * ROW_BYTES);
    wn_reader_free(reader);
}

static void the_background_leaves_half_the_depth_to_urgent_reads(void **state) {
    (void)state;
    wn_reader *reader = new_reader(8);
    wn_reads background = {0}, urgent = {0};
    disk.stalls = true;
    wn_reader_add(reader, &background, table, 0, 20000, got, false);
    await_stalled(4);
    wn_reader_add(reader, &urgent, table, 30000, 1000, got + 30000 * ROW_BYTES, true);
    await_stalled(8);
    disk.stalls = false;
    check(wn_reader_wait(reader, &urgent, &error) && wn_reader_wait(reader, &background, &error), &error);
    int urgent_pieces = 0;
    for (int i = 0; i < 8; i++) urgent_pieces += disk.first_offsets[i] > 25000L * ROW_BYTES;
    assert_int_equal(urgent_pieces, 4);
    wn_reader_free(reader);
}

static void a_cancelled_group_is_not_read_and_can_be_used_again(void **state) {
    (void)state;
    wn_reader *reader = new_reader(1);
    wn_reads groups[3] = {0};
    disk.stalls = true;
    for (int i = 0; i < 3; i++) wn_reader_add(reader, &groups[i], table, 0, i == 1 ? ROWS : 1, got, false);
    wn_reader_cancel(reader, &groups[1]);
    assert_true(wn_reads_done(&groups[1]));
    wn_reader_add(reader, &groups[1], table, 7, 1, got, false);
    disk.stalls = false;
    while (!wn_reads_done(&groups[1])) usleep(200);
    assert_int_equal(disk.reads, 3);
    assert_int_equal(wn_reader_served(reader), 3 * ROW_BYTES);
    assert_memory_equal(got, truth + 7 * ROW_BYTES, ROW_BYTES);
    wn_reader_free(reader);
}

static void more_calls_than_the_queue_holds_wait_their_turn(void **state) {
    (void)state;
    wn_reader *reader = new_reader(1);
    wn_reads reads = {0};
    memset(got, 0, sizeof got);
    for (size_t i = 0; i < (size_t)3 * ROWS; i++)
        wn_reader_add(reader, &reads, wn_gguf_tensor(made, "table"), i % ROWS, 1, got + i % ROWS * ROW_BYTES, false);
    check(wn_reader_wait(reader, &reads, &error), &error);
    assert_memory_equal(got, truth, TABLE_BYTES);
    wn_reader_free(reader);
}

static void a_failed_read_names_the_file_and_ends_its_group(void **state) {
    (void)state;
    wn_reader *reader = new_reader(4);
    disk.fail_from = 5;
    assert_false(read_range(reader, table, 0, ROWS));
    assert_file_error(&error, &file, strerror(EIO));
    assert_in_range(disk.reads, 5, 8);
    disk.fail_from = 0;
    cut_model(&file, file.contents.length - 100);
    assert_false(read_range(reader, table, ROWS - 50, 50));
    assert_file_error(&error, &file, "has shrunk");
    restore_model(&file);
    check(read_range(reader, table, 0, ROWS), &error);
    wn_reader_free(reader);
}

static void the_ceiling_is_measured_on_the_whole_of_a_small_file(void **state) {
    (void)state;
    double rate;
    check(wn_disk_ceiling(opened, &rate, &error), &error);
    assert_true(rate > 0 && disk.bytes >= WN_MIN((long)rate, TABLE_BYTES));
    check(wn_disk_ceiling(made, &rate, &error), &error);
    assert_true(rate == 0);
}

/* ---- Scattered rows ---- */

static size_t rows[MOST_ROWS];

static void choose_rows(uint64_t seed, size_t among) {
    for (size_t i = 0; i < MOST_ROWS; i++) rows[i] = ROWS - 1 - wn_random(seed, i) % among;
}

static bool read_rows(wn_row_reader *reader, size_t count) {
    memset(got, 0, count * ROW_BYTES);
    if (!wn_row_reader_read(reader, rows, count, got, &error)) return false;
    for (size_t i = 0; i < count; i++) assert_memory_equal(got + i * ROW_BYTES, truth + rows[i] * ROW_BYTES, ROW_BYTES);
    return true;
}

static wn_row_reader *new_row_reader(void) {
    wn_row_reader *reader = wn_row_reader_new(table, MOST_ROWS, &error);
    check(reader, &error);
    disk.reads = 0;
    return reader;
}

static void the_row_cache_keeps_what_was_used_last(void **state) {
    (void)state;
    enum { SPAN = 50, AMONG = 200 };
    long used_at[AMONG] = {0}, hits = 0;
    wn_row_cache *cache = wn_row_cache_new(SPAN, ROW_BYTES, &error);
    for (long now = 1; now < 20000; now++) {
        size_t row = wn_random(4, now) % AMONG;
        const uint8_t *found = wn_row_cache_find(cache, row);
        assert_true(found || !used_at[row] || now - used_at[row] > SPAN);
        if (found)
            assert_memory_equal(found, truth + row * ROW_BYTES, ROW_BYTES);
        else
            wn_row_cache_add(cache, row, truth + row * ROW_BYTES);
        hits += found != NULL;
        used_at[row] = now;
    }
    assert_in_range(hits, 5000, 12000);
    wn_row_cache_free(cache);
}

static void scattered_rows_arrive_on_every_kind_of_system(void **state) {
    (void)state;
    for (int system = 0; system < 3; system++) {
        disk.refuses_batches = system == 1;
        disk.refuses_direct = system == 2;
        wn_row_reader *reader = new_row_reader();
        for (int round = 0; round < 4; round++) {
            choose_rows(round + 10, ROWS);
            wn_row_reader_prefetch(reader, rows, MOST_ROWS);
            choose_rows(round % 2 ? round + 10 : round, round ? ROWS : 40);
            check(read_rows(reader, round == 2 ? 16 : MOST_ROWS), &error);
        }
        wn_row_reader_free(reader);
    }
}

static void a_token_takes_one_trip_and_a_repeat_takes_none(void **state) {
    (void)state;
    skip_unless(make_cold(table->file), NO_CACHE_CONTROL);
    skip_unless(has_asynchronous_reads(table), "the system has no asynchronous reads");
    wn_row_reader *reader = new_row_reader();
    for (size_t i = 0; i < 32; i++) rows[i] = i % 16 * 2500;
    check(read_rows(reader, 32) && read_rows(reader, 16), &error);
    assert_true(disk.batches == 1 && disk.batched_reads == 16 && disk.reads == 0);
    choose_rows(5, ROWS);
    check(read_rows(reader, MOST_ROWS), &error);
    assert_in_range(disk.batches, 2, 2 + MOST_ROWS / WN_SCATTER_DEPTH);
    assert_int_equal(disk.reads + cached_blocks(table), 0);
    wn_row_reader_free(reader);
}

static void without_asynchronous_reads_threads_give_the_depth(void **state) {
    (void)state;
    disk.refuses_batches = true;
    wn_row_reader *reader = new_row_reader();
    for (size_t i = 0; i < 100; i++) rows[i] = i * 400;
    disk.stalls = true;
    wn_row_reader_prefetch(reader, rows, 100);
    await_stalled(32);
    disk.stalls = false;
    check(read_rows(reader, 100), &error);
    wn_row_reader_free(reader);
}

static void rows_that_cannot_be_read_are_an_error_and_are_not_cached(void **state) {
    (void)state;
    wn_row_reader *reader = new_row_reader();
    choose_rows(6, 2000);
    disk.fail_from = 1;
    wn_row_reader_prefetch(reader, rows, MOST_ROWS);
    assert_false(read_rows(reader, MOST_ROWS));
    assert_file_error(&error, &file, strerror(EIO));
    disk.fail_from = 0;
    cut_model(&file, file.contents.length - 50001);
    assert_false(read_rows(reader, MOST_ROWS));
    assert_file_error(&error, &file, "has shrunk");
    restore_model(&file);
    check(read_rows(reader, MOST_ROWS), &error);
    wn_row_reader_free(reader);
}

/* ---- Mappings ---- */

/* cmocka sets its own handler of SIGBUS around each function, so these open the file themselves. */
static void a_mapping_outlives_its_file_and_says_so(void **state) {
    open_file(state);
    const volatile uint8_t *last = table->data + TABLE_BYTES - 1;
    cut_model(&file, file.contents.length / 2);
    assert_true(wn_gguf_check(opened, false, &error));
    assert_false(wn_gguf_check(opened, true, &error));
    assert_int_equal(*last, 0);
    assert_false(wn_gguf_check(opened, false, &error));
    assert_file_error(&error, &file, "has shrunk");

    assert_int_equal(*last, 0);
    restore_model(&file); /* before anyone has looked */
    assert_false(wn_gguf_check(opened, true, &error));
    check(wn_gguf_check(opened, true, &error), &error);
    assert_memory_equal(table->data, truth, TABLE_BYTES);
    close_file(state);
}

static volatile sig_atomic_t foreign_signals;

static void count_signal(int number) {
    foreign_signals += number == SIGBUS;
}

static void other_bus_errors_go_to_the_program(void **state) {
    struct sigaction after;
    sigaction(SIGBUS, &(struct sigaction){.sa_handler = count_signal}, NULL);
    open_file(state);
    raise(SIGBUS);
    assert_int_equal(foreign_signals, 1);
    close_file(state);
    sigaction(SIGBUS, NULL, &after);
    assert_true(after.sa_handler == count_signal);
}

#define WITH_FILE(test) cmocka_unit_test_setup_teardown(test, open_file, close_file)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_FILE(any_rows_arrive_from_a_file_or_from_make_rows),
        WITH_FILE(rows_that_lie_as_in_the_file_arrive_without_a_copy),
        WITH_FILE(the_page_cache_stays_empty_even_where_direct_reads_are_refused),
        WITH_FILE(a_cached_file_is_read_from_the_cache_until_it_is_dropped),
        WITH_FILE(urgent_and_hurried_reads_pass_the_background),
        WITH_FILE(the_background_leaves_half_the_depth_to_urgent_reads),
        WITH_FILE(a_cancelled_group_is_not_read_and_can_be_used_again),
        WITH_FILE(more_calls_than_the_queue_holds_wait_their_turn),
        WITH_FILE(a_failed_read_names_the_file_and_ends_its_group),
        WITH_FILE(the_ceiling_is_measured_on_the_whole_of_a_small_file),
        WITH_FILE(the_row_cache_keeps_what_was_used_last),
        WITH_FILE(scattered_rows_arrive_on_every_kind_of_system),
        WITH_FILE(a_token_takes_one_trip_and_a_repeat_takes_none),
        WITH_FILE(without_asynchronous_reads_threads_give_the_depth),
        WITH_FILE(rows_that_cannot_be_read_are_an_error_and_are_not_cached),
        cmocka_unit_test(a_mapping_outlives_its_file_and_says_so),
        cmocka_unit_test(other_bus_errors_go_to_the_program),
    };
    return cmocka_run_group_tests(tests, write_file, remove_file);
}
