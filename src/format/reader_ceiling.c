/* What the disk can do at best: large aligned reads in order, straight into memory, with no queue of ours between. */
#include "base/disk.h"
#include "base/system.h"
#include "format/reader.h"

enum { THREADS = 16, PIECE_BYTES = 1 << 20 };
#define SECONDS 1.0

typedef struct trial {
    wn_disk_file *file;
    uint8_t *memory; /* [THREADS][2][WN_DISK_SPARE_BYTES(PIECE_BYTES)] */
    double deadline;
    atomic_size_t next, done;
    atomic_int outcome;
} trial;

static void read_until_deadline(void *context, int task, int thread) {
    (void)thread;
    trial *t = context;
    uint8_t *to = t->memory + WN_DISK_SPARE_BYTES(PIECE_BYTES) * 2 * task;
    size_t file_bytes = t->file->mapping.bytes, offset;
    while (!t->outcome && wn_seconds() < t->deadline &&
           (offset = atomic_fetch_add(&t->next, PIECE_BYTES)) < file_bytes) {
        size_t bytes = WN_MIN(PIECE_BYTES, file_bytes - offset);
        int outcome = wn_disk_read(t->file, offset, bytes, to, to + WN_DISK_SPARE_BYTES(PIECE_BYTES), NULL);
        if (outcome) t->outcome = outcome;
        t->done += bytes;
    }
}

static const wn_disk_file *largest_file(const wn_gguf *gguf) {
    const wn_disk_file *largest = NULL;
    for (size_t i = 0; i < wn_gguf_tensor_count(gguf); i++) {
        const wn_disk_file *file = wn_gguf_tensor_at(gguf, i)->file;
        if (file && (!largest || file->mapping.bytes > largest->mapping.bytes)) largest = file;
    }
    return largest;
}

bool wn_disk_ceiling(const wn_gguf *gguf, double *bytes_per_second, winnow_error *error) {
    const wn_disk_file *largest = largest_file(gguf);
    *bytes_per_second = 0;
    if (!largest) return true;
    size_t memory_bytes = WN_DISK_SPARE_BYTES(PIECE_BYTES) * 2 * THREADS;
    trial t = {.file = wn_disk_open(largest->path, error)};
    t.memory = t.file ? wn_pages_map(memory_bytes, error) : NULL;
    wn_pool *pool = t.memory ? wn_pool_new(THREADS, error) : NULL;
    if (pool) {
        t.file->shows_cache = false; /* so that nothing is taken from it */
        double start = wn_seconds();
        t.deadline = start + SECONDS;
        wn_pool_run(pool, THREADS, read_until_deadline, &t);
        *bytes_per_second = (double)t.done / (wn_seconds() - start);
    }
    bool ok = pool && (!t.outcome || wn_disk_fail(t.file, t.outcome, error));
    wn_pool_free(pool);
    wn_pages_unmap(t.memory, memory_bytes);
    wn_disk_close(t.file);
    return ok;
}
