#include "format/reader.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"

/* A piece holds one matrix of a 1.4 MB expert. Smaller ones halve the rate of a virtual disk, which pays by the
 * request; the system cuts large ones up for a real disk by itself. Rows that are made gain from more threads instead.
 */
enum { DEFAULT_DEPTH = 16, DEFAULT_PIECE_BYTES = 512 << 10, MADE_PIECE_BYTES = 128 << 10 };
enum { STACK_BYTES_TOUCHED = 32 << 10 };

/* A decoded token waits for one expert at a time, and waking a thread would add to each. So the waiter spins for a
 * while. Where there are cores to spare, so does a thread for each matrix: before its read, and during it. */
#define SPIN_SECONDS 3e-3
enum { MOST_LISTENERS = 3, CORES_A_LISTENER = 4, POLLERS_A_LISTENER = 2 };

/* Bytes of a tensor, and where they go. */
typedef struct wn_read_span {
    const wn_tensor *tensor;
    size_t start, bytes;
    uint8_t *to;
    struct wn_read_span *next;
} wn_read_span;

typedef struct queue {
    wn_reads *first, *last;
} queue;

typedef struct worker {
    wn_reader *reader;
    uint8_t *spare;
    wn_aio aio; /* open if there are listeners, and the system allows */
    pthread_t thread;
} worker;

struct wn_reader {
    int depth, started, most_listeners;
    size_t piece_bytes;
    bool fills_cache;
    uint8_t *spares; /* [depth][WN_DISK_SPARE_BYTES(piece_bytes)] */

    pthread_mutex_t lock; /* of all below, and of the groups */
    pthread_cond_t work, group_done, span_freed;
    queue background, urgent;
    int in_flight, background_in_flight, idle;
    int listening;    /* threads that spin, less those that have been called */
    atomic_int calls; /* that none of them has answered yet; read without the lock too */
    bool stopping;
    _Atomic uint64_t served;          /* bytes; read without the lock too */
    wn_read_span *spans, *free_spans; /* [WN_READER_SPANS], of which only `spans_touched` have ever been used */
    size_t spans_touched;
    worker workers[];
};

/* It is held for moments, which are not worth sleeping through. */
static void lock(wn_reader *reader) {
    enum { TRIES = 256 };
    for (int i = 0; i < TRIES; i++) {
        if (pthread_mutex_trylock(&reader->lock) == 0) return;
    }
    pthread_mutex_lock(&reader->lock);
}

/* ---- Queues; all under the lock ---- */

static queue *queue_of(wn_reader *reader, const wn_reads *reads) {
    return reads->urgent ? &reader->urgent : &reader->background;
}

static void enqueue(wn_reader *reader, wn_reads *reads) {
    queue *q = queue_of(reader, reads);
    reads->previous = q->last;
    reads->next = NULL;
    *(q->last ? &q->last->next : &q->first) = reads;
    q->last = reads;
}

static void dequeue(wn_reader *reader, wn_reads *reads) {
    queue *q = queue_of(reader, reads);
    *(reads->previous ? &reads->previous->next : &q->first) = reads->next;
    *(reads->next ? &reads->next->previous : &q->last) = reads->previous;
}

static wn_read_span *new_span(wn_reader *reader) {
    while (!reader->free_spans && reader->spans_touched == WN_READER_SPANS)
        pthread_cond_wait(&reader->span_freed, &reader->lock);
    wn_read_span *span = reader->free_spans;
    if (!span) return &reader->spans[reader->spans_touched++];
    reader->free_spans = span->next;
    return span;
}

static void retire_first_span(wn_reader *reader, wn_reads *reads) {
    wn_read_span *span = reads->first;
    reads->first = span->next;
    if (!reads->first) dequeue(reader, reads);
    span->next = reader->free_spans;
    reader->free_spans = span;
    pthread_cond_signal(&reader->span_freed);
}

/* The last touch of a group: its owner may free it as soon as nothing is pending. */
static void settle(wn_reader *reader, wn_reads *reads, size_t bytes) {
    if (atomic_fetch_sub(&reads->pending, bytes) == bytes) pthread_cond_broadcast(&reader->group_done);
}

/* Returns the bytes dropped, which are still to be settled. */
static size_t drop_spans(wn_reader *reader, wn_reads *reads) {
    size_t bytes = 0;
    for (; reads->first; retire_first_span(reader, reads)) bytes += reads->first->bytes;
    return bytes;
}

static int background_room(const wn_reader *reader) {
    return WN_CEIL_DIV(reader->depth, 2) - reader->background_in_flight;
}

static void make_urgent(wn_reader *reader, wn_reads *reads) {
    if (reads->urgent) return;
    if (reads->first) dequeue(reader, reads);
    reads->urgent = true;
    if (reads->first) enqueue(reader, reads);
}

/* Unlocks, having called a thread for each piece that could start, of `span` and those after it: listeners first. */
static void unlock_and_wake(wn_reader *reader, const wn_read_span *span, bool urgent) {
    int available = reader->listening + reader->idle;
    size_t most = (size_t)(urgent ? available : WN_MIN(available, background_room(reader))), pieces = 0;
    for (; span && pieces < most; span = span->next)
        pieces += WN_CEIL_DIV(span->bytes, span->tensor->file ? reader->piece_bytes : MADE_PIECE_BYTES);
    int wanted = (int)WN_MIN(pieces, most), called = WN_MIN(wanted, reader->listening);
    reader->listening -= called;
    reader->calls += called;
    pthread_mutex_unlock(&reader->lock);
    for (int i = called; i < wanted; i++) pthread_cond_signal(&reader->work);
}

/* ---- The threads ---- */

static size_t file_offset(const wn_tensor *tensor, size_t start) {
    return (size_t)(tensor->data - tensor->file->mapping.data) + start;
}

/* A file's pieces end on blocks, so that none is read twice. Others are whole rows. */
static wn_read_span take_piece(wn_reader *reader, wn_reads *reads) {
    wn_read_span *span = reads->first, piece = *span;
    const wn_tensor *tensor = span->tensor;
    size_t most = tensor->file ? reader->piece_bytes - file_offset(tensor, span->start) % WN_DISK_BLOCK
                               : WN_ROUND_UP(MADE_PIECE_BYTES, tensor->row_bytes);
    piece.bytes = WN_MIN(span->bytes, most);
    span->start += piece.bytes;
    span->to += piece.bytes;
    span->bytes -= piece.bytes;
    if (!span->bytes) retire_first_span(reader, reads);
    return piece;
}

static int read_piece(worker *self, const wn_read_span *piece, bool polled) {
    const wn_tensor *tensor = piece->tensor;
    if (tensor->file && self->reader->fills_cache)
        return wn_disk_read_plain(tensor->file, file_offset(tensor, piece->start), piece->bytes, piece->to);
    if (tensor->file)
        return wn_disk_read(tensor->file, file_offset(tensor, piece->start), piece->bytes, piece->to, self->spare,
                            polled ? &self->aio : NULL);
    wn_tensor_read(tensor, piece->start / tensor->row_bytes, piece->bytes / tensor->row_bytes, piece->to, NULL);
    return 0;
}

/* Called with the lock, which it gives up meanwhile. A failure ends the group, since a failing disk is slow too. */
static void serve(worker *self, wn_reads *reads) {
    wn_reader *reader = self->reader;
    int in_background = !reads->urgent;
    wn_read_span piece = take_piece(reader, reads);
    bool polled = !in_background && reader->in_flight < POLLERS_A_LISTENER * reader->most_listeners;
    reader->in_flight++, reader->background_in_flight += in_background;
    pthread_mutex_unlock(&reader->lock);
    int outcome = read_piece(self, &piece, polled);
    lock(reader);
    reader->in_flight--, reader->background_in_flight -= in_background;
    if (!outcome) reader->served += piece.bytes;
    if (outcome && !reads->failed) {
        reads->failed = piece.tensor;
        reads->outcome = outcome;
    }
    settle(reader, reads, piece.bytes + (outcome ? drop_spans(reader, reads) : 0));
}

/* Called with the lock, which it gives up meanwhile. */
static void listen_until(wn_reader *reader, double end) {
    reader->listening++;
    pthread_mutex_unlock(&reader->lock);
    while (!reader->calls && wn_seconds() < end) sched_yield();
    lock(reader);
    if (reader->calls)
        reader->calls--;
    else
        reader->listening--;
}

static void *work(void *context) {
    worker *self = context;
    wn_reader *reader = self->reader;
    self->aio.spin_seconds = SPIN_SECONDS;
    if (reader->most_listeners > 0) wn_aio_open(&self->aio, 1);
    lock(reader);
    for (double awake_until = 0; !reader->stopping;) {
        if (reader->urgent.first) {
            serve(self, reader->urgent.first);
            awake_until = wn_seconds() + SPIN_SECONDS;
        } else if (reader->background.first && background_room(reader) > 0) {
            serve(self, reader->background.first);
        } else if (reader->listening + reader->calls < reader->most_listeners && wn_seconds() < awake_until) {
            listen_until(reader, awake_until);
        } else {
            reader->idle++;
            pthread_cond_wait(&reader->work, &reader->lock);
            reader->idle--;
        }
    }
    pthread_mutex_unlock(&reader->lock);
    wn_aio_close(&self->aio);
    return NULL;
}

/* ---- Making a reader ---- */

static size_t all_spare_bytes(int depth, size_t piece_bytes) {
    return (size_t)depth * WN_DISK_SPARE_BYTES(piece_bytes);
}

size_t wn_reader_bytes(int depth) {
    if (!depth) depth = DEFAULT_DEPTH;
    return all_spare_bytes(depth, DEFAULT_PIECE_BYTES) + (size_t)depth * STACK_BYTES_TOUCHED +
           WN_READER_SPANS * sizeof(wn_read_span);
}

static bool start(wn_reader *reader, winnow_error *error) {
    reader->spares = wn_pages_map(all_spare_bytes(reader->depth, reader->piece_bytes), error);
    reader->spans = reader->spares ? wn_pages_map(WN_READER_SPANS * sizeof(wn_read_span), error) : NULL;
    if (!reader->spans) return false;
    for (; reader->started < reader->depth; reader->started++) {
        worker *w = &reader->workers[reader->started];
        *w =
            (worker){.reader = reader, .spare = reader->spares + all_spare_bytes(reader->started, reader->piece_bytes)};
        int failure = pthread_create(&w->thread, NULL, work, w);
        if (failure)
            return WN_FAIL(error, WINNOW_ERROR_MEMORY, "cannot start a thread to read the disk: %s", strerror(failure));
    }
    return true;
}

wn_reader *wn_reader_new_tuned(const wn_reader_options *options, winnow_error *error) {
    int depth = options->depth ? options->depth : DEFAULT_DEPTH;
    wn_reader *reader = wn_calloc(1, sizeof *reader + (size_t)depth * sizeof(worker), error);
    if (!reader) return NULL;
    reader->depth = depth;
    reader->piece_bytes = options->piece_bytes ? WN_ROUND_UP(options->piece_bytes, WN_DISK_BLOCK) : DEFAULT_PIECE_BYTES;
    reader->most_listeners =
        options->listeners ? options->listeners : WN_MIN(wn_core_count() / CORES_A_LISTENER, MOST_LISTENERS);
    reader->fills_cache = options->fills_cache;
    pthread_mutex_init(&reader->lock, NULL);
    pthread_cond_init(&reader->work, NULL);
    pthread_cond_init(&reader->group_done, NULL);
    pthread_cond_init(&reader->span_freed, NULL);
    if (start(reader, error)) return reader;
    wn_reader_free(reader);
    return NULL;
}

wn_reader *wn_reader_new(int depth, winnow_error *error) {
    return wn_reader_new_tuned(&(wn_reader_options){.depth = depth}, error);
}

void wn_reader_free(wn_reader *reader) {
    if (!reader) return;
    lock(reader);
    reader->stopping = true;
    pthread_cond_broadcast(&reader->work);
    pthread_mutex_unlock(&reader->lock);
    for (int i = 0; i < reader->started; i++) pthread_join(reader->workers[i].thread, NULL);
    pthread_cond_destroy(&reader->work);
    pthread_cond_destroy(&reader->group_done);
    pthread_cond_destroy(&reader->span_freed);
    pthread_mutex_destroy(&reader->lock);
    wn_pages_unmap(reader->spares, all_spare_bytes(reader->depth, reader->piece_bytes));
    wn_pages_unmap(reader->spans, WN_READER_SPANS * sizeof(wn_read_span));
    free(reader);
}

uint64_t wn_reader_served(const wn_reader *reader) {
    return reader->served;
}

/* ---- Groups ---- */

void wn_reader_add(wn_reader *reader, wn_reads *reads, const wn_tensor *tensor, size_t first_row, size_t rows, void *to,
                   bool urgent) {
    if (!rows) return;
    lock(reader);
    wn_read_span *span = new_span(reader);
    *span = (wn_read_span){tensor, first_row * tensor->row_bytes, rows * tensor->row_bytes, to, NULL};
    if (atomic_fetch_add(&reads->pending, span->bytes) == 0) reads->urgent = false;
    bool promoted = urgent && !reads->urgent;
    if (urgent) make_urgent(reader, reads);
    if (!reads->first) enqueue(reader, reads);
    *(reads->first ? &reads->last->next : &reads->first) = span;
    reads->last = span;
    unlock_and_wake(reader, promoted ? reads->first : span, reads->urgent);
}

void wn_reader_hurry(wn_reader *reader, wn_reads *reads) {
    if (wn_reads_done(reads) || reads->urgent) return;
    lock(reader);
    make_urgent(reader, reads);
    unlock_and_wake(reader, reads->first, true);
}

static bool ends_soon(const wn_reads *reads) {
    for (double end = wn_seconds() + SPIN_SECONDS; !wn_reads_done(reads) && wn_seconds() < end;) sched_yield();
    return wn_reads_done(reads);
}

bool wn_reader_wait(wn_reader *reader, wn_reads *reads, winnow_error *error) {
    wn_reader_hurry(reader, reads);
    if (!wn_reads_done(reads) && !ends_soon(reads)) {
        lock(reader);
        while (!wn_reads_done(reads)) pthread_cond_wait(&reader->group_done, &reader->lock);
        pthread_mutex_unlock(&reader->lock);
    }
    const wn_tensor *failed = reads->failed;
    reads->failed = NULL;
    return !failed || wn_disk_fail(failed->file, reads->outcome, error);
}

void wn_reader_cancel(wn_reader *reader, wn_reads *reads) {
    lock(reader);
    settle(reader, reads, drop_spans(reader, reads));
    pthread_mutex_unlock(&reader->lock);
    wn_reader_wait(reader, reads, NULL);
}

/* The cache holds runs of pages, and keeps one that is asked for only in part. */
void wn_tensor_drop_cache(const wn_tensor *tensor) {
    enum { LONGEST_RUN = 2 << 20 };
    if (!tensor->file) return;
    size_t start = file_offset(tensor, 0) / LONGEST_RUN * LONGEST_RUN;
    size_t end = WN_ROUND_UP(file_offset(tensor, tensor->rows * tensor->row_bytes), LONGEST_RUN);
    wn_disk_drop_cache(tensor->file, start, WN_MIN(end, tensor->file->mapping.bytes) - start);
}
