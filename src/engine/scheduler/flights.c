#include <math.h>
#include <string.h>

#include "base/system.h"
#include "engine/scheduler/jobs.h"
#include "engine/stages/stages.h"
#include "engine/state.h"

#define RECENT_SECONDS 2.0

static void measure(wn_meter *meter, uint64_t tokens, double seconds) {
    double kept = exp(-seconds / RECENT_SECONDS);
    meter->tokens += tokens;
    meter->seconds += seconds;
    meter->recent_tokens = meter->recent_tokens * kept + (double)tokens;
    meter->recent_seconds = meter->recent_seconds * kept + seconds;
}

static wn_flight *flight_at(const wn_flights *flights, int age) {
    return &flights->ring[(flights->oldest + age) % flights->capacity];
}

/* ---- A piece of a prompt ---- */

static wn_outline outline_of(const wn_job *job) {
    return (wn_outline){job->tokens.count, job->boundaries, job->boundary_count};
}

void wn_flights_add_piece(wn_scheduler *scheduler, wn_job *job, int rows) {
    wn_flight *flight = flight_at(&scheduler->flights, wn_flights_count(&scheduler->flights));
    winnow_sequence *sequence = job->decoder->sequence;
    int position = sequence->length + job->ahead;
    wn_outline outline = outline_of(job);
    job->ahead += rows;
    *flight = (wn_flight){{job}, 1, rows, .upcoming = WN_MIN(wn_job_unread(job) - job->ahead, rows)};
    scheduler->flights.pieces++;
    wn_stages_order_piece(&(wn_run){sequence, job->tokens.ids + position, rows, NULL}, position, flight->upcoming,
                          &outline);
}

static void keep_logits(void *user, int row, const float *logits) {
    (void)row;
    winnow_sequence *sequence = user;
    memcpy(sequence->logits, logits, (size_t)sequence->model->facts.vocabulary * sizeof *logits);
}

static bool run_piece(wn_scheduler *scheduler, const wn_flight *flight, winnow_error *error) {
    wn_job *job = flight->jobs[0];
    winnow_sequence *sequence = job->decoder->sequence;
    wn_run run = {sequence, job->tokens.ids + sequence->length, flight->rows, NULL};
    wn_batch batch = {.kind = WN_STEP_PROMPT,
                      .runs = &run,
                      .run_count = 1,
                      .upcoming = flight->upcoming,
                      .logit_rows = (size_t)sequence->length + (size_t)run.count == job->tokens.count,
                      .on_logits = keep_logits,
                      .user = sequence};
    wn_outline outline = outline_of(job);
    wn_prefixes_prepare(scheduler->prefixes, &run, &outline);
    bool ok = wn_batch_run(scheduler->engine, &batch, error);
    job->ahead -= run.count;
    if (ok) {
        wn_sequence_commit(sequence, sequence->length + run.count, WN_NO_STATE);
        sequence->has_logits = batch.logit_rows > 0;
        job->read = WN_MAX(job->read, WN_MIN((size_t)sequence->length, job->prompt_length));
        scheduler->calls.progress(scheduler->calls.user, job);
        wn_job_advance(scheduler, job);
    }
    wn_prefixes_record(scheduler->prefixes, &run, ok ? NULL : error);
    return ok;
}

static void drop_pieces(const wn_flights *flights, wn_job *job) {
    for (int age = 0; age < wn_flights_count(flights); age++)
        if (flight_at(flights, age)->jobs[0] == job) flight_at(flights, age)->count = 0;
    job->ahead = 0;
}

/* The pace is that of one stage, so it leaves out the wait for the others. */
static void land_piece(wn_scheduler *scheduler, const wn_flight *flight, winnow_error *error) {
    wn_job *job = flight->jobs[0];
    double started = wn_seconds();
    wn_stages_await(scheduler->engine);
    double arrived = wn_seconds();
    if (!run_piece(scheduler, flight, error)) {
        drop_pieces(&scheduler->flights, job);
        wn_job_fail(scheduler, job, false, error);
        return;
    }
    if (job->shared_end == job->decoder->sequence->length) {
        wn_prefixes_keep(scheduler->prefixes, job->decoder->sequence);
        job->shared_end = 0;
    }
    double ended = wn_seconds();
    wn_pace_note(&scheduler->pace, flight->rows, ended - arrived);
    measure(&scheduler->workload.reading, (uint64_t)flight->rows, ended - started);
    wn_owe_decoding(scheduler, ended - started);
    scheduler->reconsider = true;
    wn_job_settle(scheduler, job);
}

/* ---- A decode pass ---- */

typedef struct tally {
    uint64_t picked, drafted, accepted;
} tally;

static tally add_up(wn_decoder *const *decoders, int count) {
    tally sum = {0};
    for (int i = 0; i < count; i++) {
        sum.picked += decoders[i]->picked;
        sum.drafted += decoders[i]->drafted;
        sum.accepted += decoders[i]->accepted;
    }
    return sum;
}

/* Costs are learnt for one number of sequences, and the passes that share a pipeline differ by one. */
static wn_pass_costs *costs_for(wn_scheduler *scheduler, int count) {
    return &scheduler->costs[scheduler->stages > 1 ? count % 2 : 0];
}

/* Drafts hold their states until the pass has landed, so they leave those that an earlier stage needs for a prompt. */
void wn_flights_add_pass(wn_scheduler *scheduler, wn_job *const *jobs, int count) {
    wn_flight *flight = flight_at(&scheduler->flights, wn_flights_count(&scheduler->flights));
    bool prompts = scheduler->stages > 1 && wn_jobs_count(scheduler, true);
    *flight = (wn_flight){.count = count,
                          .decoding = {.engine = scheduler->engine,
                                       .count = count,
                                       .costs = costs_for(scheduler, count),
                                       .states_left = prompts ? scheduler->engine->plan.checkpoint_states : 0}};
    for (int i = 0; i < count; i++) {
        flight->jobs[i] = jobs[i];
        flight->decoding.decoders[i] = jobs[i]->decoder;
        jobs[i]->ahead = 1;
    }
    scheduler->flights.passes++;
    wn_decode_begin(&flight->decoding);
}

static void land_pass(wn_scheduler *scheduler, wn_flight *flight, winnow_error *error) {
    tally before = add_up(flight->decoding.decoders, flight->count);
    bool ok = wn_decode_end(&flight->decoding, error);
    tally after = add_up(flight->decoding.decoders, flight->count);
    scheduler->pass_seconds = wn_seconds() - scheduler->turn_began;
    scheduler->owed -= scheduler->pass_seconds;

    wn_workload *workload = &scheduler->workload;
    measure(&workload->decoding, after.picked - before.picked, scheduler->pass_seconds);
    workload->picked += after.picked - before.picked;
    workload->drafted += after.drafted - before.drafted;
    workload->accepted += after.accepted - before.accepted;
    for (int i = flight->count - 1; i >= 0; i--) {
        wn_job *job = flight->jobs[i];
        job->ahead = 0;
        job->suspect = false;
        if (ok)
            wn_job_settle(scheduler, job);
        else
            wn_job_fail(scheduler, job, flight->count > 1, error);
    }
}

void wn_flights_land(wn_scheduler *scheduler, winnow_error *error) {
    wn_flights *flights = &scheduler->flights;
    wn_flight *flight = flight_at(flights, 0);
    flights->oldest = (flights->oldest + 1) % flights->capacity;
    flights->pieces -= flight->rows > 0;
    flights->passes -= flight->rows == 0;
    if (!flight->count)
        wn_stages_skip(scheduler->engine);
    else if (flight->rows)
        land_piece(scheduler, flight, error);
    else
        land_pass(scheduler, flight, error);
}
