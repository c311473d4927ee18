/* A pool of threads that run numbered tasks. Workers spin briefly between jobs, then sleep. */
#ifndef WN_BASE_THREADS_H
#define WN_BASE_THREADS_H

#include "base/error.h"

WN_BEGIN_C

#define WN_MAX_THREADS 512

typedef struct wn_pool wn_pool;

/* `thread` is below wn_pool_threads, and no two running tasks share one. Which thread gets a task varies. */
typedef void wn_task_fn(void *context, int task, int thread);

/* `threads` counts the caller; 0 means wn_core_count. */
wn_pool *wn_pool_new(int threads, winnow_error *error);
void wn_pool_free(wn_pool *pool);
int wn_pool_threads(const wn_pool *pool);

/* Runs tasks 0 to count - 1, the caller taking part, and returns when all are done. A NULL pool is the caller alone. */
void wn_pool_run(wn_pool *pool, int count, wn_task_fn *run, void *context);

/* The same for a recurring job that may take less time than waking threads does. They are woken only if the last tasks
 * that the caller took in such a job of this pool were slow. */
void wn_pool_run_brief(wn_pool *pool, int count, wn_task_fn *run, void *context);

WN_END_C

#endif
