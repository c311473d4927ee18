/* A model in a temporary file, and a disk under it that can fail, stall and be watched. It stands in for the C
 * library's calls, so the product is as it ships. */
#ifndef WN_TESTS_FAULTY_DISK_H
#define WN_TESTS_FAULTY_DISK_H

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#endif

#include "base/scatter.h"
#include "format/gguf.h"

#include <cmocka.h>

static struct {
    atomic_long reads, bytes;           /* asked for one by one */
    atomic_long in_place;               /* of those, the ones that need no copy */
    atomic_long polled;                 /* and of those, the ones for which no thread sleeps */
    atomic_long batches, batched_reads; /* asked for together */
    atomic_long fail_from;              /* reads with this number or a later one fail; 0: none */
    atomic_llong bad_start, bad_end;    /* reads that lie mostly between these offsets fail, and slowly */
    atomic_bool stalls, refuses_direct, refuses_batches;
    atomic_int stalled;
    atomic_llong first_offsets[64];
} disk;

static inline void reset_disk(void) {
    disk.reads = disk.in_place = disk.polled = disk.bytes = disk.batches = disk.batched_reads = disk.fail_from = 0;
    disk.bad_start = disk.bad_end = 0;
    disk.stalls = disk.refuses_direct = disk.refuses_batches = false;
}

static inline bool is_direct(int descriptor) {
#ifdef O_DIRECT
    return fcntl(descriptor, F_GETFL) & O_DIRECT;
#else
    return descriptor < 0;
#endif
}

/* False, with errno, if the read is to fail. */
static inline bool admit_read(int descriptor, size_t bytes, off_t offset) {
    long number = ++disk.reads;
    disk.bytes += (long)bytes;
    if (number <= (long)WN_COUNT(disk.first_offsets)) disk.first_offsets[number - 1] = offset;
    disk.stalled++;
    while (disk.stalls) usleep(200);
    disk.stalled--;
    off_t middle = offset + (off_t)bytes / 2;
    bool bad = middle >= disk.bad_start && middle < disk.bad_end;
    if (bad) usleep(5000);
    bool refused = disk.refuses_direct && is_direct(descriptor);
    errno = refused ? EINVAL : EIO;
    return !refused && !bad && !(disk.fail_from && number >= disk.fail_from);
}

static inline bool admit_parts(int descriptor, const struct iovec *parts, int count, off_t offset) {
    size_t bytes = 0;
    for (int i = 0; i < count; i++) bytes += parts[i].iov_len;
    bool admitted = admit_read(descriptor, bytes, offset);
    disk.in_place += admitted;
    return admitted;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
ssize_t pread(int descriptor, void *to, size_t bytes, off_t offset) {
    if (!admit_read(descriptor, bytes, offset)) return -1;
    return ((ssize_t(*)(int, void *, size_t, off_t))dlsym(RTLD_NEXT, "pread"))(descriptor, to, bytes, offset);
}

ssize_t preadv(int descriptor, const struct iovec *parts, int count, off_t offset) {
    if (!admit_parts(descriptor, parts, count, offset)) return -1;
    return ((ssize_t(*)(int, const struct iovec *, int, off_t))dlsym(RTLD_NEXT, "preadv"))(descriptor, parts, count,
                                                                                           offset);
}

#ifdef __linux__
/* Like the real one, it takes six words whatever was passed. */
__attribute__((no_sanitize("address"))) long syscall(long number, ...) {
    long word[6];
    va_list list;
    va_start(list, number);
    for (size_t i = 0; i < WN_COUNT(word); i++) word[i] = va_arg(list, long);
    va_end(list);
    static _Thread_local bool reads_one_by_one;
    if (number == SYS_io_setup) reads_one_by_one = word[0] == 1;
    if (number == SYS_io_submit && reads_one_by_one) {
        // NOLINTBEGIN(performance-no-int-to-ptr)
        const struct iocb *read = *(struct iocb **)word[2];
        if (!admit_parts((int)read->aio_fildes, (const struct iovec *)read->aio_buf, (int)read->aio_nbytes,
                         read->aio_offset))
            return -1;
        // NOLINTEND(performance-no-int-to-ptr)
        disk.polled++;
    } else if ((number == SYS_io_setup && disk.refuses_batches) || (number == SYS_io_submit && disk.fail_from)) {
        errno = number == SYS_io_setup ? ENOSYS : EIO;
        return -1;
    } else if (number == SYS_io_submit) {
        disk.batches++;
        disk.batched_reads += word[1];
    }
    return ((long (*)(long, ...))dlsym(RTLD_NEXT, "syscall"))(number, word[0], word[1], word[2], word[3], word[4],
                                                              word[5]);
}
#endif
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

/* ---- The file ---- */

typedef struct model_file {
    char path[32];
    wn_string contents;
} model_file;

static inline void check(bool ok, const winnow_error *error) {
    if (!ok) fail_msg("%s", error->message);
}

/* In the working folder, since /tmp is often in RAM. */
static inline void write_model(model_file *file, const wn_gguf *source) {
    winnow_error error;
    *file = (model_file){.path = "model-XXXXXX"};
    close(mkstemp(file->path));
    check(wn_gguf_write(source, file->path, NULL, NULL, &error) &&
              wn_file_read(file->path, SIZE_MAX, &file->contents, &error),
          &error);
}

static inline void remove_model(model_file *file) {
    unlink(file->path);
    wn_string_free(&file->contents);
}

static inline void cut_model(const model_file *file, size_t bytes) {
    assert_int_equal(truncate(file->path, (off_t)bytes), 0);
}

/* In place, as `cp` would. */
static inline void restore_model(const model_file *file) {
    int descriptor = open(file->path, O_WRONLY);
    assert_int_equal(write(descriptor, file->contents.data, file->contents.length), file->contents.length);
    assert_int_equal(fsync(descriptor), 0);
    close(descriptor);
}

static inline size_t cached_blocks(const wn_tensor *tensor) {
    size_t start = (size_t)(tensor->data - tensor->file->mapping.data), count = 0;
    for (size_t at = 0; at < tensor->rows * tensor->row_bytes; at += WN_DISK_BLOCK)
        count += wn_disk_is_cached(tensor->file, start + at, 1);
    return count;
}

/* True if the system shows that the file is out of the page cache now. */
static inline bool make_cold(const wn_disk_file *file) {
    /* Pages that the system is still reading ahead cannot be dropped, and would arrive later: wait for each. */
    for (size_t at = 0; at < file->mapping.bytes; at += WN_DISK_BLOCK)
        (void)((const volatile uint8_t *)file->mapping.data)[at];
    wn_disk_drop_cache(file, 0, file->mapping.bytes);
    return file->shows_cache && !wn_disk_is_cached(file, file->mapping.bytes / 2, 1);
}

static inline bool has_asynchronous_reads(const wn_tensor *table) {
    wn_scatter *scatter = wn_scatter_new(table->file, table->row_bytes, NULL);
    int depth = wn_scatter_depth(scatter);
    wn_scatter_free(scatter);
    return depth > 1;
}

static inline void skip_unless(bool condition, const char *reason) {
    if (condition) return;
    print_message("skipped: %s\n", reason);
    skip();
}

#define NO_CACHE_CONTROL "this file system keeps files in RAM, or does not show its cache"

/* The message names the file once, at its start, and the cause. */
static inline void assert_file_error(const winnow_error *error, const model_file *file, const char *cause) {
    if (error->status != WINNOW_ERROR_FILE || !wn_starts_with(error->message, file->path) ||
        strstr(error->message + 1, file->path) || !strstr(error->message, cause))
        fail_msg("expected '%s: ...%s...', but got status %d: %s", file->path, cause, error->status, error->message);
}

#endif
