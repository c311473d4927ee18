/* One request between two threads: the service's, which runs its job and writes updates, and the one that reads them.
 */
#ifndef WN_CHAT_SERVICE_STREAM_H
#define WN_CHAT_SERVICE_STREAM_H

#include <pthread.h>

#include "chat/generation.h"
#include "chat/service/turn.h"
#include "engine/scheduler/scheduler.h"

struct wn_stream {
    wn_turn_prompt prompt;
    bool wants_logprobs;
    int alternatives;

    /* The service's, from the submission to the end. */
    wn_job job;
    wn_generation generation;
    winnow_tokens sampled;

    /* Shared. */
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    int holders;
    wn_string unread; /* updates, packed */
    wn_prompt_progress progress;
    bool progressed, ended;
    double naps_until; /* the reader will look again by then, so a record need not wake it */
    wn_outcome outcome;
    winnow_error failure;

    /* The reader's. */
    wn_string reading;
    size_t read;
    bool flowing; /* it has taken records since its last wait */
    wn_transcript transcript;
};

/* Takes the prompt over, even if it fails. Both threads hold the stream, and the last to release it frees it. */
wn_stream *wn_stream_new(const winnow_model *model, const wn_turn *turn, wn_turn_prompt *prompt, winnow_error *error);
void wn_stream_release(wn_stream *stream);

/* For one that the service never took. */
void wn_stream_free(wn_stream *stream);

/* For the service's thread. `failure` may be NULL. */
void wn_stream_report(wn_stream *stream);
void wn_stream_end(wn_stream *stream, const winnow_error *failure);

#endif
