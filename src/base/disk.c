#include "base/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define OPEN_FLAGS (O_RDONLY | O_CLOEXEC)

static size_t page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

/* ---- What differs between systems ---- */

#ifdef __APPLE__

static int open_direct(const char *path) {
    int descriptor = open(path, OPEN_FLAGS);
    if (descriptor >= 0) fcntl(descriptor, F_NOCACHE, 1);
    return descriptor;
}

static void turn_off_read_ahead(int descriptor) {
    fcntl(descriptor, F_RDAHEAD, 0);
}

/* There is no need to ask: under F_NOCACHE a read still takes what is cached. */
static bool shows_cache(const wn_disk_file *file) {
    (void)file;
    return false;
}

static void forget(const wn_disk_file *file, size_t offset, size_t bytes) {
    msync((void *)(file->mapping.data + offset), bytes, MS_INVALIDATE);
}

#else

static int open_direct(const char *path) {
    return open(path, OPEN_FLAGS | O_DIRECT);
}

static void turn_off_read_ahead(int descriptor) {
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
}

/* To those who may not write a file, Linux says that every page is cached, even one far past the end. */
static bool shows_cache(const wn_disk_file *file) {
    size_t far = WN_ROUND_UP(file->mapping.bytes, (size_t)1 << 30) + ((size_t)1 << 30);
    void *page = mmap(NULL, 1, PROT_READ, MAP_SHARED, file->plain, (off_t)far);
    if (page == MAP_FAILED) return false;
    unsigned char cached = 1;
    mincore(page, 1, &cached);
    munmap(page, 1);
    return !(cached & 1);
}

static void forget(const wn_disk_file *file, size_t offset, size_t bytes) {
    posix_fadvise(file->plain, (off_t)offset, (off_t)bytes, POSIX_FADV_DONTNEED);
}

#endif

/* ---- Opening ---- */

static bool is_same_file(int one, int other) {
    struct stat a, b;
    return fstat(one, &a) == 0 && fstat(other, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

/* Some models come in a thousand parts, and the usual soft limit is 256 or 1,024 descriptors. */
static void leave_descriptors(int newest) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || (rlim_t)newest < limit.rlim_cur / 2) return;
    limit.rlim_cur = WN_MIN(limit.rlim_cur * 2, limit.rlim_max);
    setrlimit(RLIMIT_NOFILE, &limit);
}

static size_t find_sector(int direct) {
    _Alignas(WN_DISK_BLOCK) uint8_t probe[2 * WN_DISK_SECTOR];
    bool small = direct >= 0 && pread(direct, probe + WN_DISK_SECTOR, WN_DISK_SECTOR, WN_DISK_SECTOR) > 0;
    return small ? WN_DISK_SECTOR : WN_DISK_BLOCK;
}

wn_disk_file *wn_disk_open(const char *path, winnow_error *error) {
    wn_disk_file *file = wn_calloc(1, sizeof *file + strlen(path) + 1, error);
    if (!file) return NULL;
    memcpy(file->path, path, strlen(path));
    file->plain = wn_file_open_mapped(path, &file->mapping, error);
    if (file->plain < 0) {
        free(file);
        return NULL;
    }
    file->guard = wn_guard_new(file->mapping);
    leave_descriptors(file->plain);
    turn_off_read_ahead(file->plain);
    file->direct = open_direct(path);
    if (file->direct >= 0 && !is_same_file(file->plain, file->direct)) {
        close(file->direct);
        file->direct = -1;
    }
    file->sector = find_sector(file->direct);
    file->shows_cache = shows_cache(file);
    return file;
}

void wn_disk_close(wn_disk_file *file) {
    if (!file) return;
    wn_guard_free(file->guard);
    wn_file_unmap(&file->mapping);
    close(file->plain);
    if (file->direct >= 0) close(file->direct);
    free(file);
}

/* ---- The page cache ---- */

bool wn_disk_is_cached(const wn_disk_file *file, size_t offset, size_t bytes) {
    if (!file->shows_cache) return false;
    unsigned char cached[256];
    size_t page = page_bytes(), end = offset + bytes;
    for (size_t at = offset / page * page; at < end; at += sizeof cached * page) {
        size_t pages = WN_MIN(WN_CEIL_DIV(end - at, page), sizeof cached);
        if (mincore((void *)(file->mapping.data + at), pages * page, (void *)cached) != 0) return false;
        for (size_t i = 0; i < pages; i++) {
            if (!(cached[i] & 1)) return false;
        }
    }
    return true;
}

void wn_disk_drop_cache(const wn_disk_file *file, size_t offset, size_t bytes) {
    size_t page = page_bytes(), start = offset / page * page, length = WN_ROUND_UP(offset + bytes, page) - start;
    if (!bytes) return;
    madvise((void *)(file->mapping.data + start), length, MADV_DONTNEED); /* a mapped page would stay */
    forget(file, start, length);
}

/* ---- Reading ---- */

/* Asks for `room` bytes, of which the file's end may cut off all but `needed`. */
static int read_at_least(int descriptor, size_t offset, size_t needed, size_t room, uint8_t *to) {
    for (size_t done = 0; done < needed;) {
        ssize_t got = pread(descriptor, to + done, room - done, (off_t)(offset + done));
        if (got == 0) return WN_DISK_SHRANK;
        if (got < 0 && errno != EINTR) return errno;
        if (got > 0) done += (size_t)got;
    }
    return 0;
}

/* In one request: whole sectors straight to `to`, and the two that are cut through the spare, which has two blocks
 * since `bytes` is not 0. False if anything is amiss. */
static bool read_in_place(const wn_disk_file *file, size_t offset, size_t bytes, uint8_t *to, uint8_t *spare,
                          wn_aio *aio) {
    size_t sector = file->sector, lead = offset % sector, head = (sector - lead) % sector;
    if ((uintptr_t)to % sector != lead || bytes < head + sector) return false;
    size_t tail = (bytes - head) % sector, middle = bytes - head - tail;
    struct iovec parts[] = {{spare, sector}, {to + head, middle}, {spare + WN_DISK_BLOCK, sector}};
    wn_aio_read read = {offset - lead, parts + !head, 1 + !!head + !!tail, 0};
    if (aio && aio->context)
        wn_aio_read_all(aio, file->direct, &read, 1);
    else
        read.got = preadv(file->direct, read.parts, read.count, (off_t)read.offset);
    if (read.got < (ssize_t)(lead + bytes)) return false;
    memcpy(to, spare + lead, head);
    memcpy(to + head + middle, spare + WN_DISK_BLOCK, tail);
    return true;
}

static int read_direct(const wn_disk_file *file, size_t offset, size_t bytes, uint8_t *to, uint8_t *spare) {
    size_t lead = offset % WN_DISK_BLOCK;
    int outcome =
        read_at_least(file->direct, offset - lead, lead + bytes, WN_ROUND_UP(lead + bytes, WN_DISK_BLOCK), spare);
    if (outcome == 0) memcpy(to, spare + lead, bytes);
    return outcome;
}

int wn_disk_read_plain(const wn_disk_file *file, size_t offset, size_t bytes, void *to) {
    return read_at_least(file->plain, offset, bytes, bytes, to);
}

int wn_disk_read(const wn_disk_file *file, size_t offset, size_t bytes, void *to, void *spare, wn_aio *aio) {
    /* Asking takes time for each page, and the first usually settles it. */
    bool cached = wn_disk_is_cached(file, offset, WN_MIN(bytes, 1)) && wn_disk_is_cached(file, offset, bytes);
    if (!cached && file->direct >= 0) {
        if (read_in_place(file, offset, bytes, to, spare, aio)) return 0;
        /* Some file systems refuse only now, and some refuse to go on from a short read. */
        int outcome = read_direct(file, offset, bytes, to, spare);
        if (outcome != EINVAL) return outcome;
    }
    int outcome = wn_disk_read_plain(file, offset, bytes, to);
    if (!cached) wn_disk_drop_cache(file, offset, bytes);
    return outcome;
}

/* ---- Faults ---- */

bool wn_disk_check(const wn_disk_file *file, bool size, winnow_error *error) {
    bool tripped = wn_guard_mend(file->guard, file->plain);
    struct stat status;
    if (!tripped && !size) return true;
    if (fstat(file->plain, &status) != 0) return wn_disk_fail(file, errno, error);
    if ((size_t)status.st_size < file->mapping.bytes) return wn_disk_fail(file, WN_DISK_SHRANK, error);
    return !tripped || wn_disk_fail(file, EIO, error);
}

bool wn_disk_fail(const wn_disk_file *file, int outcome, winnow_error *error) {
    if (outcome != WN_DISK_SHRANK)
        return WN_FAIL(error, WINNOW_ERROR_FILE, "%s: cannot read: %s", file->path, strerror(outcome));
    return WN_FAIL(error, WINNOW_ERROR_FILE,
                   "%s: has shrunk since it was opened with %zu bytes; put the whole file back, or open it again",
                   file->path, file->mapping.bytes);
}
