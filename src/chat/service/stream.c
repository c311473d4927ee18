#include "chat/service/stream.h"

#include <stdlib.h>
#include <string.h>

#include "base/deadline.h"
#include "base/system.h"

/* Waking a reader costs the service's thread more than picking its token, while the device waits. So while records
 * flow, the reader comes back for more by itself, after this long. */
#define NAP_SECONDS 0.01

/* Comes before `length` bytes and a NUL: an event's text, or a wn_logprobs. */
typedef struct record {
    wn_update_kind kind;
    winnow_event_kind event;
    int call;
    size_t length;
} record;

/* ---- Writing ---- */

static void wake_reader(wn_stream *stream) {
    pthread_mutex_unlock(&stream->mutex);
    pthread_cond_signal(&stream->changed);
}

static void write_record(wn_stream *stream, record head, const void *bytes) {
    pthread_mutex_lock(&stream->mutex);
    wn_string_append(&stream->unread, &head, sizeof head);
    wn_string_append(&stream->unread, bytes, head.length);
    wn_string_append(&stream->unread, "", 1);
    if (wn_seconds() < stream->naps_until)
        pthread_mutex_unlock(&stream->mutex);
    else
        wake_reader(stream);
}

static void on_event(void *user, const winnow_event *event) {
    write_record(user, (record){WN_UPDATE_EVENT, event->kind, event->call, event->length}, event->text);
}

static void on_token(void *user, winnow_token token, const float *logits) {
    wn_stream *stream = user;
    wn_tokens_append(&stream->sampled, &token, 1, &stream->generation.failure);
    if (!stream->wants_logprobs) return;
    wn_logprobs logprobs = {0};
    wn_sampler_logprobs(stream->generation.sampler, logits, token, stream->alternatives, &logprobs);
    write_record(stream, (record){.kind = WN_UPDATE_LOGPROBS, .length = sizeof logprobs}, &logprobs);
}

void wn_stream_report(wn_stream *stream) {
    const wn_job *job = &stream->job;
    pthread_mutex_lock(&stream->mutex);
    stream->progress = (wn_prompt_progress){job->cached, job->read, job->prompt_length};
    stream->progressed = true;
    wake_reader(stream);
}

void wn_stream_end(wn_stream *stream, const winnow_error *failure) {
    const wn_job *job = &stream->job;
    wn_outcome *outcome = &stream->outcome;
    double now = wn_seconds(), first_token = job->first_token ? job->first_token : now;
    outcome->result = (winnow_result){.prompt_tokens = job->prompt_length,
                                      .cached_tokens = job->cached,
                                      .prefill_seconds = job->begun ? first_token - job->begun : 0,
                                      .decode_seconds = now - first_token};
    wn_generation_end(&stream->generation, &outcome->result);
    outcome->waiting_seconds = job->begun ? job->begun - job->submitted : 0;
    stream->failure = failure ? *failure : stream->generation.failure;
    pthread_mutex_lock(&stream->mutex);
    stream->ended = true;
    wake_reader(stream);
}

/* ---- Reading ---- */

static bool has_news(const wn_stream *stream) {
    return stream->progressed || stream->unread.length || stream->unread.failed || stream->ended;
}

static void wait_for_news(wn_stream *stream, double seconds) {
    if (has_news(stream) || !(seconds > 0)) return;
    struct timespec until = wn_deadline(seconds), nap = wn_deadline(WN_MIN(seconds, NAP_SECONDS));
    if (stream->flowing) {
        stream->naps_until = wn_seconds() + NAP_SECONDS;
        pthread_cond_timedwait(&stream->changed, &stream->mutex, &nap);
    }
    stream->flowing = false, stream->naps_until = 0;
    while (!has_news(stream) && pthread_cond_timedwait(&stream->changed, &stream->mutex, &until) == 0) continue;
}

/* Takes all that has been written at once, so that the writer finds the lock free. False if that is nothing. */
static bool take_records(wn_stream *stream) {
    if (stream->unread.failed || !stream->unread.length) return false;
    wn_string spent = stream->reading;
    wn_string_clear(&spent);
    stream->reading = stream->unread;
    stream->unread = spent;
    stream->read = 0;
    stream->flowing = true;
    return true;
}

static void read_record(wn_stream *stream, wn_update *update) {
    record head;
    memcpy(&head, stream->reading.data + stream->read, sizeof head);
    const char *bytes = stream->reading.data + stream->read + sizeof head;
    stream->read += sizeof head + head.length + 1;
    update->kind = head.kind;
    if (head.kind == WN_UPDATE_LOGPROBS) {
        memcpy(&update->logprobs, bytes, sizeof update->logprobs);
        return;
    }
    update->event = (winnow_event){.kind = head.event, .text = bytes, .length = head.length, .call = head.call};
    wn_transcript_add(&stream->transcript, &update->event);
}

/* The reply is remembered before its client can know that it is over, and so before it can be sent back. */
static void read_end(wn_stream *stream, wn_update *update) {
    static const winnow_error lost = {WINNOW_ERROR_MEMORY, "out of memory for the reply"};
    update->outcome = stream->outcome;
    update->error = stream->unread.failed ? &lost : stream->failure.status ? &stream->failure : NULL;
    update->kind = update->error ? WN_UPDATE_FAILED : WN_UPDATE_DONE;
    wn_turn_prompt *prompt = &stream->prompt;
    bool all_was_sent = !update->error && stream->outcome.result.stop != WINNOW_STOP_STRING;
    if (prompt->replay && all_was_sent)
        wn_replay_remember(prompt->replay, stream->job.tokens.ids,
                           prompt->boundaries.offsets[prompt->boundaries.count - 1], stream->job.prompt_length,
                           &stream->sampled, wn_transcript_gist(&stream->transcript));
    prompt->replay = NULL;
}

void wn_stream_next(wn_stream *stream, double seconds, wn_update *update) {
    bool has_record = stream->read < stream->reading.length;
    pthread_mutex_lock(&stream->mutex);
    if (!has_record) wait_for_news(stream, seconds);
    bool progressed = stream->progressed, ended = stream->ended;
    *update = (wn_update){.kind = progressed ? WN_UPDATE_PROGRESS : WN_UPDATE_NOTHING, .progress = stream->progress};
    stream->progressed = false;
    has_record = has_record || take_records(stream);
    if (stream->unread.failed && !ended) atomic_store(&stream->job.cancelled, true);
    pthread_mutex_unlock(&stream->mutex);
    if (progressed) return;
    if (has_record)
        read_record(stream, update);
    else if (ended)
        read_end(stream, update);
}

size_t wn_stream_prompt_tokens(const wn_stream *stream) {
    return stream->job.prompt_length;
}

/* ---- Its life ---- */

void wn_stream_free(wn_stream *stream) {
    wn_generation_free(&stream->generation);
    wn_turn_prompt_free(&stream->prompt);
    winnow_tokens_free(&stream->job.tokens);
    winnow_tokens_free(&stream->sampled);
    wn_string_free(&stream->unread);
    wn_string_free(&stream->reading);
    wn_transcript_free(&stream->transcript);
    pthread_cond_destroy(&stream->changed);
    pthread_mutex_destroy(&stream->mutex);
    free(stream);
}

wn_stream *wn_stream_new(const winnow_model *model, const wn_turn *turn, wn_turn_prompt *prompt, winnow_error *error) {
    wn_stream *stream = wn_calloc(1, sizeof *stream, error);
    if (!stream) {
        wn_turn_prompt_free(prompt);
        return NULL;
    }
    pthread_mutex_init(&stream->mutex, NULL);
    pthread_cond_init(&stream->changed, NULL);
    stream->holders = 2;
    stream->wants_logprobs = turn->logprobs;
    stream->alternatives = turn->alternatives;
    stream->progress.total = prompt->tokens.count;
    stream->prompt = *prompt;
    stream->prompt.tokens = (winnow_tokens){0};
    stream->job = (wn_job){.tokens = prompt->tokens,
                           .prompt_length = prompt->tokens.count,
                           .boundaries = prompt->boundaries.offsets,
                           .boundary_count = prompt->boundaries.count,
                           .decoder = &stream->generation.decoder,
                           .user = stream};
    wn_generation_setup setup = {.prompt = prompt->tokens.ids,
                                 .count = prompt->tokens.count,
                                 .sampling = &turn->sampling,
                                 .rules = &turn->rules,
                                 .max_tokens = turn->max_tokens,
                                 .on_event = on_event,
                                 .on_token = on_token,
                                 .user = stream};
    if (wn_generation_start(&stream->generation, model, &setup, error)) return stream;
    wn_stream_free(stream);
    return NULL;
}

void wn_stream_release(wn_stream *stream) {
    pthread_mutex_lock(&stream->mutex);
    bool last = --stream->holders == 0;
    pthread_mutex_unlock(&stream->mutex);
    if (last) wn_stream_free(stream);
}

void wn_stream_close(wn_stream *stream) {
    if (!stream) return;
    atomic_store(&stream->job.cancelled, true);
    wn_stream_release(stream);
}
