/* The scheduler's inside: which jobs hold a sequence and pages, and which wait for them. */
#ifndef WN_ENGINE_SCHEDULER_JOBS_H
#define WN_ENGINE_SCHEDULER_JOBS_H

#include "engine/scheduler/flights.h"
#include "engine/scheduler/pace.h"

struct wn_scheduler {
    winnow_model *model;
    wn_engine *engine;
    wn_prefixes *prefixes;
    wn_scheduler_calls calls;

    wn_job_list running, waiting; /* the oldest first */
    bool reconsider;              /* something has happened that may let a waiting job in */
    bool crowded;                 /* a job was parked, and none has ended since */

    int stages;
    wn_flights flights;
    bool draining;    /* nothing is ordered until all has landed, since a job is to come in or to be parked */
    int pages_wanted; /* by the step that began the draining: others would otherwise get ahead of it for ever */

    wn_pace pace;
    wn_pass_costs costs[2];
    double turn_began;
    double pass_seconds; /* of the last decode pass */
    double owed;         /* seconds of decoding, for the pieces of prompts so far */
    bool repaying;       /* prompts wait for that */
    double intake;       /* seconds of letting jobs in, for which nothing is owed yet */
    bool oldest_reads;   /* whose turn it is among the prompts */

    wn_workload workload;
};

/* Those who are generating get a quarter of the time that prompts take. */
static inline void wn_owe_decoding(wn_scheduler *scheduler, double prompt_seconds) {
    scheduler->owed = WN_MAX(scheduler->owed, 0) + prompt_seconds / 4;
}

/* The running jobs that are reading, or else the others. */
int wn_jobs_count(const wn_scheduler *scheduler, bool reading);

/* Gives a sequence to the oldest waiting job that can run now. False if there is none, or if it has begun draining. */
bool wn_jobs_admit(wn_scheduler *scheduler);

/* After its sequence has grown: once that holds enough, the job goes on to decode, with its first token picked. */
void wn_job_advance(wn_scheduler *scheduler, wn_job *job);

/* The tokens that a job which is reading must still read. */
int wn_job_unread(const wn_job *job);

/* Pages beyond its own that the job needs for so many more tokens. */
int wn_job_pages_short(const wn_job *job, int tokens);

/* True if the pages are to be had, beside those of the steps under way. Otherwise it has parked the youngest job or
 * begun draining, and the caller must think again. */
bool wn_jobs_make_room(wn_scheduler *scheduler, int pages);

/* Puts what its decoder has picked among its tokens, and ends it if that was the last. */
void wn_job_settle(wn_scheduler *scheduler, wn_job *job);

/* After its step has failed, which it may have shared. It gets another try if the fault may not be its own. */
void wn_job_fail(wn_scheduler *scheduler, wn_job *job, bool shared, const winnow_error *failure);

/* Running or waiting. What its sequence holds is kept for later prompts, unless it has failed. */
void wn_job_end(wn_scheduler *scheduler, wn_job *job, const winnow_error *failure);

#endif
