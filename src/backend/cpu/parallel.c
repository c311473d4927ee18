/* Sharing a job's items among the pool's threads. */
#include "backend/cpu/cpu.h"

enum {
    SMALLEST_TASK = 1 << 14, /* in cost: about what handing a task to another core takes */
    LARGE_TASK = 1 << 23,
    TASKS_PER_THREAD = 4,
};

typedef struct job {
    wn_task_fn *run;
    void *context;
    int64_t items, tasks;
} job;

/* Tasks are ranges of items. The first are long, so that memory is read in long streams, and the last are short, so
 * that threads finish together. */
static int first_item(const job *all, int64_t task) {
    int64_t spare = all->items - all->tasks, left = all->tasks - task;
    return (int)(task + spare - spare * left * left / (all->tasks * all->tasks));
}

static void run_range(void *context, int task, int thread) {
    const job *all = context;
    for (int item = first_item(all, task), end = first_item(all, task + 1); item < end; item++)
        all->run(all->context, item, thread);
}

void wn_cpu_for(const wn_cpu *cpu, int count, size_t cost, wn_task_fn *run, void *context) {
    size_t total = count * cost, threads = wn_pool_threads(cpu->pool);
    size_t tasks = WN_MAX(threads * TASKS_PER_THREAD, WN_MIN(total / LARGE_TASK, threads * 64));
    tasks = WN_MIN(WN_MIN(tasks, total / SMALLEST_TASK), (size_t)count);
    if (threads == 1 || tasks <= 1)
        wn_pool_run(NULL, count, run, context);
    else
        wn_pool_run(cpu->pool, (int)tasks, run_range, &(job){run, context, count, (int64_t)tasks});
}

void wn_cpu_for_rows(const wn_step *step, const void *op, size_t cost, wn_task_fn *run) {
    if (wn_step_proceed(step)) wn_cpu_for(wn_cpu_of(step), step->rows, cost, run, &(wn_op_job){step, op});
}

wn_per_thread wn_per_thread_take(wn_step *step, size_t bytes) {
    bytes = WN_ROUND_UP(bytes, WN_ALIGN);
    return (wn_per_thread){wn_scratch_take(step, wn_pool_threads(wn_cpu_of(step)->pool) * bytes), bytes};
}
