/* One decode pass, for one sequence or many. Each brings a window: its next token, and any drafts after it. Rows are
 * sampled in order, each with its position's own draw, and the first pick that differs from the draft ends the window.
 * So the text is the same with any drafts, and beside any other sequences. */
#ifndef WN_ENGINE_SCHEDULER_DECODE_H
#define WN_ENGINE_SCHEDULER_DECODE_H

#include "engine/batch.h"
#include "engine/scheduler/head_drafter.h"

/* Picks the token at `position`, and says whether another is wanted. A pass of several sequences calls this from
 * several threads, one for each. */
typedef bool wn_choose_fn(void *user, wn_logit_row row, size_t position, winnow_token *token);

/* A token joins the sequence only when another is wanted, so the last that was picked is never in it. */
typedef struct wn_decoder {
    winnow_sequence *sequence;
    wn_choose_fn *choose;
    void *user;
    wn_drafter *drafter; /* NULL for no drafts, not even from the model's own head */
    bool keeps_logits;   /* for winnow_sequence_logits, after any pass that may be its last */

    winnow_token next;
    bool finished;
    size_t picked, drafted, accepted;
    wn_head_record head;
} wn_decoder;

/* Picks the token that follows the sequence's own logits. */
void wn_decode_first(wn_decoder *decoder);

/* Up to WN_DECODE_ROWS decoders of one model, none finished. Fails as wn_batch_run does; `error` is not optional. */
bool wn_decode_pass(wn_decoder *const *decoders, int count, wn_pass_costs *costs, winnow_error *error);

/* The same in two halves, between which earlier passes of other decoders may end. Its maker fills in the first group
 * and zeroes the rest. Rows are numbered through the whole pass. */
typedef struct wn_decoding {
    wn_engine *engine;
    wn_decoder *decoders[WN_DECODE_ROWS];
    int count;
    int states_left; /* spare ones that its drafts may not take */
    wn_pass_costs *costs;

    double started;
    int rows;
    wn_run runs[WN_DECODE_ROWS];
    int kept[WN_DECODE_ROWS]; /* of each run's rows */
    winnow_token tokens[WN_DECODE_ROWS];
    int saves[WN_DECODE_ROWS];
} wn_decoding;

void wn_decode_begin(wn_decoding *p);
bool wn_decode_end(wn_decoding *p, winnow_error *error);

#endif
