/* Running one step: a batch of rows from one or more sequences. */
#ifndef WN_ENGINE_BATCH_H
#define WN_ENGINE_BATCH_H

#include "engine/engine.h"
#include "engine/peaks.h"

/* Tokens that follow a sequence's own. Running them does not lengthen it: wn_sequence_commit does. */
typedef struct wn_run {
    winnow_sequence *sequence;
    const winnow_token *tokens;
    int count;

    /* Optional, [count]: the fixed state that each row saves into, or WN_NO_STATE. Only the last row may name the
     * sequence's own, which is what it does by default. */
    const int *saves;
} wn_run;

static inline int wn_run_save(const wn_run *run, int row) {
    return run->saves ? run->saves[row] : row == run->count - 1 ? run->sequence->state : WN_NO_STATE;
}

/* For callers that run part of the network, or look inside it. Handles are to the caller's buffers. */
typedef struct wn_hooks {
    int first_layer, end_layer;
    wn_ref residual; /* [rows][residual_width]: read unless first_layer is 0, and written */
    const wn_tap *taps;
    int tap_count;
} wn_hooks;

/* `logits` is [vocabulary] and finite. Those of a decode step last until the next step, others for the call alone. */
typedef void wn_logits_fn(void *user, int row, const float *logits);

typedef struct wn_batch {
    wn_step_kind kind;
    const wn_run *runs; /* of different sequences; a prompt step has one */
    int run_count;
    int upcoming;   /* tokens after the first run's, which the sequence admits too: their table rows are read ahead */
    int logit_rows; /* how many of the last rows get logits */
    wn_logits_fn *on_logits; /* optional */
    void *user;
    const wn_hooks *hooks;       /* optional */
    wn_ref from_stage, to_stage; /* for wn_stages_run to fill in: where the residual comes from, and goes to */
} wn_batch;

/* A batch that is refused changes nothing. After a device or numeric error its sequences are empty. */
bool wn_batch_run(wn_engine *engine, const wn_batch *batch, winnow_error *error);

/* Those of a decode step that has just run, counted from the first row that got any. */
wn_logit_row wn_batch_logits(const wn_engine *engine, int row);

/* How many of a prompt's `remaining` tokens its next step should take. */
int wn_batch_chunk(const winnow_sequence *sequence, size_t remaining);

/* winnow_sequence_read, which also hands out the logits of its last `logit_rows` tokens, numbered as in `tokens`. */
bool wn_sequence_read(winnow_sequence *sequence, const winnow_token *tokens, size_t count, size_t logit_rows,
                      wn_logits_fn *on_logits, void *user, const winnow_monitor *monitor, winnow_error *error);

#endif
