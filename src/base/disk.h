/* A large file that is mapped, and can also be read past the page cache. Any thread may read. */
#ifndef WN_BASE_DISK_H
#define WN_BASE_DISK_H

#include "base/aio.h"
#include "base/guard.h"

/* Reads past the page cache start, end and land on multiples of this. */
#define WN_DISK_BLOCK ((size_t)4096)

/* On most disks multiples of this will do. */
#define WN_DISK_SECTOR ((size_t)512)

/* The memory that wn_disk_read needs beside `bytes`, in whole blocks. */
#define WN_DISK_SPARE_BYTES(bytes) (WN_ROUND_UP(bytes, WN_DISK_BLOCK) + WN_DISK_BLOCK)

/* A read's outcome is 0, an errno, or this. */
#define WN_DISK_SHRANK (-1)

typedef struct wn_disk_file {
    wn_mapping mapping;
    wn_guard *guard;
    int plain;        /* a descriptor that reads through the page cache */
    int direct;       /* one that reads past it; -1 where the file system refuses */
    size_t sector;    /* the least that `direct` reads */
    bool shows_cache; /* whether the system tells us which pages it has cached */
    char path[];
} wn_disk_file;

wn_disk_file *wn_disk_open(const char *path, winnow_error *error);
void wn_disk_close(wn_disk_file *file);

/* Takes from the page cache what is wholly there, and adds nothing to it. `spare` is aligned to a block; `to` need not
 * be, but saves a copy if it lies as far into a sector as `offset` does. Such a read goes through `aio`, if that is
 * given and open. Returns the outcome. */
int wn_disk_read(const wn_disk_file *file, size_t offset, size_t bytes, void *to, void *spare, wn_aio *aio);

/* Through the page cache, which keeps what is read. */
int wn_disk_read_plain(const wn_disk_file *file, size_t offset, size_t bytes, void *to);

/* False also where that cannot be learnt. */
bool wn_disk_is_cached(const wn_disk_file *file, size_t offset, size_t bytes);

/* Takes a range out of the page cache, as far as no other process maps it. */
void wn_disk_drop_cache(const wn_disk_file *file, size_t offset, size_t bytes);

/* Fails if the mapping gave zeros for want of the file since the last call; with `size` also if the file is short now,
 * which costs a system call. The mapping is sound again as soon as the file is. */
bool wn_disk_check(const wn_disk_file *file, bool size, winnow_error *error);

/* Words an outcome other than 0, and is false. */
bool wn_disk_fail(const wn_disk_file *file, int outcome, winnow_error *error);

#endif
