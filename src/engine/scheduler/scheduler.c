/* Which step comes next. */
#include <stdlib.h>

#include "base/system.h"
#include "engine/experts/experts.h"
#include "engine/scheduler/jobs.h"
#include "engine/stages/stages.h"

#define PIPELINE_DEBT 0.25  /* seconds of decoding that are paid at once, since each time empties the pipeline */
#define INTAKE_SECONDS 0.03 /* of resuming from the cache, after which those who are generating are owed a pass */
#define WATCH_SECONDS 0.25  /* between looks at the other ranks, while idle */

wn_scheduler *wn_scheduler_new(winnow_model *model, const wn_scheduler_calls *calls, winnow_error *error) {
    wn_engine *engine = model->engine;
    wn_scheduler *scheduler = wn_calloc(1, sizeof *scheduler, error);
    if (!scheduler) return NULL;
    *scheduler = (wn_scheduler){.model = model,
                                .engine = engine,
                                .prefixes = engine->prefixes,
                                .calls = *calls,
                                .stages = wn_stages_count(engine),
                                .flights = {.capacity = wn_stages_depth(engine) + wn_stages_count(engine)}};
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->waiting);
    scheduler->flights.ring = wn_calloc(scheduler->flights.capacity, sizeof(wn_flight), error);
    if (scheduler->flights.ring) return scheduler;
    free(scheduler);
    return NULL;
}

void wn_scheduler_free(wn_scheduler *scheduler) {
    if (scheduler) free(scheduler->flights.ring);
    free(scheduler);
}

void wn_scheduler_add(wn_scheduler *scheduler, wn_job_list *jobs) {
    scheduler->reconsider |= !TAILQ_EMPTY(jobs);
    TAILQ_CONCAT(&scheduler->waiting, jobs, link);
}

/* ---- A piece of a prompt ---- */

/* The tokens that may be ordered now. All stages stop where another job is to take over the state. */
static int unordered(const wn_job *job) {
    if (!job->reading || (job->ahead && atomic_load(&job->cancelled))) return 0;
    return (job->shared_end ? job->shared_end - job->decoder->sequence->length : wn_job_unread(job)) - job->ahead;
}

/* Of the prompts that are being read: the oldest, or else the shortest. */
static wn_job *find_reader(const wn_scheduler *scheduler, bool oldest) {
    wn_job *job, *chosen = NULL;
    TAILQ_FOREACH(job, &scheduler->running, link) {
        if (unordered(job) && (!chosen || (!oldest && wn_job_unread(job) < wn_job_unread(chosen)))) chosen = job;
    }
    return chosen;
}

/* A pass follows a piece through every stage. */
static int piece_rows(const wn_scheduler *scheduler, const wn_job *job, bool others_wait) {
    int remaining = unordered(job), rows = wn_batch_chunk(job->decoder->sequence, (size_t)remaining);
    if (!others_wait || scheduler->engine->plan.fixed_chunk) return rows;
    rows = wn_pace_rows(&scheduler->pace, rows, (WN_PAUSE_SECONDS - scheduler->pass_seconds) / scheduler->stages);
    int pieces = WN_CEIL_DIV(remaining, rows);
    return WN_CEIL_DIV(remaining, pieces);
}

static bool order_piece(wn_scheduler *scheduler, bool others_wait) {
    if (scheduler->flights.pieces >= (others_wait ? scheduler->stages : wn_stages_depth(scheduler->engine)))
        return false;
    /* The two take turns, so that a short prompt is not kept behind a long one, and cannot starve it. */
    wn_job *job = find_reader(scheduler, scheduler->oldest_reads);
    if (!job) return false;
    scheduler->oldest_reads = job != find_reader(scheduler, true);
    int rows = piece_rows(scheduler, job, others_wait);
    if (wn_jobs_make_room(scheduler, wn_job_pages_short(job, job->ahead + rows) - wn_job_pages_short(job, job->ahead)))
        wn_flights_add_piece(scheduler, job, rows);
    return true;
}

/* ---- A decode pass ---- */

static int list_ready(const wn_scheduler *scheduler, wn_job **jobs) {
    int count = 0;
    wn_job *job;
    TAILQ_FOREACH(job, &scheduler->running, link) {
        if (job->reading || job->ahead) continue;
        if (job->suspect) count = 0;
        jobs[count++] = job;
        if (job->suspect) break;
    }
    return count;
}

/* Those who are generating are spread evenly over as many passes as there are stages. */
static bool order_pass(wn_scheduler *scheduler, int generating) {
    wn_job *jobs[WN_DECODE_ROWS] = {0};
    int ready = list_ready(scheduler, jobs), vacant = scheduler->stages - scheduler->flights.passes, pages = 0;
    if (!ready || !vacant) return false;
    int count = WN_MIN(WN_CEIL_DIV(ready, vacant), WN_CEIL_DIV(generating, scheduler->stages));
    for (int i = 0; i < count; i++) pages += wn_job_pages_short(jobs[i], 1);
    if (wn_jobs_make_room(scheduler, pages)) wn_flights_add_pass(scheduler, jobs, count);
    return true;
}

/* ---- Steps ---- */

static void end_jobs(wn_scheduler *scheduler, wn_job_list *list, bool all, const winnow_error *failure) {
    for (wn_job *job = TAILQ_FIRST(list), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (all || (atomic_load(&job->cancelled) && !job->ahead)) wn_job_end(scheduler, job, failure);
    }
}

void wn_scheduler_end_all(wn_scheduler *scheduler, const winnow_error *failure) {
    for (winnow_error ignored; wn_flights_count(&scheduler->flights);) wn_flights_land(scheduler, &ignored);
    end_jobs(scheduler, &scheduler->waiting, true, failure);
    end_jobs(scheduler, &scheduler->running, true, failure);
}

/* Jobs that come together are let in together, and do not wait through a pass for each. False if none is due. */
static bool take_in(wn_scheduler *scheduler) {
    double started = wn_seconds();
    bool admitted = wn_jobs_admit(scheduler);
    if (!admitted && !scheduler->intake) return false;
    scheduler->intake += wn_seconds() - started;
    if (admitted && scheduler->intake < INTAKE_SECONDS) return true;
    wn_owe_decoding(scheduler, scheduler->intake);
    scheduler->intake = 0;
    return true;
}

/* Lets a job in, orders a step, or parks a job to make room for one. False if none of these is due. */
static bool prepare(wn_scheduler *scheduler) {
    if (!wn_jobs_make_room(scheduler, scheduler->pages_wanted)) return true;
    int generating = wn_jobs_count(scheduler, false);
    if (!generating) scheduler->owed = 0;
    scheduler->repaying = scheduler->owed > (scheduler->repaying || scheduler->stages == 1 ? 0 : PIPELINE_DEBT);
    if (!scheduler->repaying && (take_in(scheduler) || scheduler->draining || order_piece(scheduler, generating > 0)))
        return true;
    return order_pass(scheduler, generating);
}

/* False if there was nothing to do. */
static bool work(wn_scheduler *scheduler, winnow_error *error) {
    const wn_flights *flights = &scheduler->flights;
    end_jobs(scheduler, &scheduler->waiting, false, NULL);
    end_jobs(scheduler, &scheduler->running, false, NULL);
    scheduler->turn_began = wn_seconds();
    scheduler->draining &= wn_flights_count(flights) > 0;
    bool worked = false;
    while (!scheduler->draining && prepare(scheduler)) {
        worked = true;
        if (scheduler->stages == 1 || !wn_flights_count(flights)) break;
    }
    if (!wn_flights_count(flights)) return worked;
    wn_flights_land(scheduler, error);
    return true;
}

static double idle(const wn_scheduler *scheduler) {
    double rest = wn_prefixes_idle(scheduler->prefixes);
    if (scheduler->stages > 1) rest = WN_MIN(rest, WATCH_SECONDS);
    return wn_experts_tend(scheduler->engine) ? 0 : rest;
}

bool wn_scheduler_step(wn_scheduler *scheduler, double *rest, winnow_error *error) {
    *error = (winnow_error){0};
    *rest = work(scheduler, error) ? 0 : idle(scheduler);
    if (!scheduler->engine->backend->lost) return wn_stages_check(scheduler->engine, error);
    return !error->status && WN_FAIL(error, WINNOW_ERROR_DEVICE, "%s is lost", scheduler->model->facts.device);
}

wn_workload wn_scheduler_workload(const wn_scheduler *scheduler) {
    wn_workload workload = scheduler->workload;
    workload.pages_used = scheduler->engine->plan.pages - wn_prefixes_room(scheduler->prefixes);
    workload.steps_ahead = wn_flights_count(&scheduler->flights);
    workload.cache = wn_prefixes_usage(scheduler->prefixes);
    const wn_job *job;
    TAILQ_FOREACH(job, &scheduler->running, link) {
        if (!job->reading) continue;
        workload.prompt_cached += job->cached;
        workload.prompt_read += job->read;
        workload.prompt_total += job->prompt_length;
    }
    return workload;
}
