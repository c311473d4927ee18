#include "base/threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"

/* A decoded token is hundreds of jobs a few microseconds apart, and a wake-up costs tens. */
enum { SPINS_BEFORE_YIELD = 1 << 10, SPINS_BEFORE_SLEEP = 1 << 12 };
#define WAKING_SECONDS 150e-6 /* to wake them all in a virtual machine, by estimate */

typedef struct worker {
    wn_pool *pool;
    pthread_t thread;
    int index;
} worker;

/* A job is over when its tasks are, not when every worker has looked at it: a descheduled worker that holds no task
 * delays nobody. Whoever lowers `unclaimed` from above zero owns a task, and so may read the job, which cannot end
 * before that task. */
struct wn_pool {
    _Alignas(64) atomic_int unclaimed;
    wn_task_fn *run;
    void *context;
    int count;
    atomic_uint jobs; /* so far; while they come, even a worker that gets no task stays awake */
    _Alignas(64) atomic_int unfinished;
    _Alignas(64) atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    int threads;
    double brief_task_seconds;
    worker workers[WN_MAX_THREADS];
};

static void relax(int spins) {
    if (spins >= SPINS_BEFORE_YIELD) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Returns how many. */
static int run_tasks(wn_pool *pool, int thread) {
    int finished = 0;
    /* A subtraction cannot fail and be retried, as an exchange would under contention; it may go below zero. */
    if (atomic_load(&pool->unclaimed) <= 0) return 0;
    for (int left; (left = atomic_fetch_sub(&pool->unclaimed, 1)) > 0; finished++) {
        pool->run(pool->context, pool->count - left, thread);
    }
    if (finished) atomic_fetch_sub(&pool->unfinished, finished);
    return finished;
}

static void sleep_until_needed(wn_pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->sleepers, 1);
    if (atomic_load(&pool->unclaimed) <= 0 && !atomic_load(&pool->closing))
        pthread_cond_wait(&pool->wake, &pool->mutex);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->mutex);
}

static void wake_sleepers(wn_pool *pool) {
    if (atomic_load(&pool->sleepers) == 0) return;
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

static void *work(void *argument) {
    const worker *self = argument;
    unsigned seen = 0;
    for (int spins = 0; !atomic_load(&self->pool->closing);) {
        unsigned jobs = atomic_load_explicit(&self->pool->jobs, memory_order_relaxed);
        if (run_tasks(self->pool, self->index) || jobs != seen) {
            spins = 0, seen = jobs;
        } else if (spins < SPINS_BEFORE_SLEEP) {
            relax(spins++);
        } else {
            sleep_until_needed(self->pool);
            spins = 0;
        }
    }
    return NULL;
}

wn_pool *wn_pool_new(int threads, winnow_error *error) {
    wn_pool *pool = wn_pages_map(sizeof *pool, error);
    if (!pool) return NULL;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    if (threads <= 0) threads = wn_core_count();
    for (pool->threads = 1; pool->threads < WN_MIN(threads, WN_MAX_THREADS); pool->threads++) {
        worker *next = &pool->workers[pool->threads];
        *next = (worker){.pool = pool, .index = pool->threads};
        int failure = pthread_create(&next->thread, NULL, work, next);
        if (failure) {
            wn_error_set(error, WINNOW_ERROR_MEMORY, "cannot start %d threads: %s; try a lower --threads", threads,
                         strerror(failure));
            wn_pool_free(pool);
            return NULL;
        }
    }
    return pool;
}

void wn_pool_free(wn_pool *pool) {
    if (!pool) return;
    atomic_store(&pool->closing, true);
    wake_sleepers(pool);
    for (int i = 1; i < pool->threads; i++) pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    wn_pages_unmap(pool, sizeof *pool);
}

int wn_pool_threads(const wn_pool *pool) {
    return pool ? pool->threads : 1;
}

/* Returns false if it has run the tasks instead, since nobody could share them. */
static bool offer_tasks(wn_pool *pool, int count, wn_task_fn *run, void *context) {
    if (wn_pool_threads(pool) == 1 || count <= 1) {
        for (int task = 0; task < count; task++) run(context, task, 0);
        return false;
    }
    pool->run = run, pool->context = context, pool->count = count;
    atomic_fetch_add_explicit(&pool->jobs, 1, memory_order_relaxed);
    atomic_store(&pool->unfinished, count);
    atomic_store(&pool->unclaimed, count);
    return true;
}

static void await_tasks(wn_pool *pool) {
    for (int spins = 0; atomic_load(&pool->unfinished) > 0; spins += spins < SPINS_BEFORE_YIELD) relax(spins);
}

void wn_pool_run(wn_pool *pool, int count, wn_task_fn *run, void *context) {
    if (!offer_tasks(pool, count, run, context)) return;
    wake_sleepers(pool);
    run_tasks(pool, 0);
    await_tasks(pool);
}

void wn_pool_run_brief(wn_pool *pool, int count, wn_task_fn *run, void *context) {
    if (!offer_tasks(pool, count, run, context)) return;
    if (pool->brief_task_seconds * (count - 1) > WAKING_SECONDS) wake_sleepers(pool);
    double start = wn_seconds();
    int finished = run_tasks(pool, 0);
    if (finished) pool->brief_task_seconds = (wn_seconds() - start) / finished;
    await_tasks(pool);
}
