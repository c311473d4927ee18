/* How large a piece of a prompt may be while others wait for their next token, from what pieces have taken so far. */
#ifndef WN_ENGINE_SCHEDULER_PACE_H
#define WN_ENGINE_SCHEDULER_PACE_H

#include "base/common.h"

typedef struct wn_piece_time {
    double rows, seconds;
} wn_piece_time;

/* Starts as {0}. */
typedef struct wn_pace {
    wn_piece_time times[16]; /* by the logarithm of the rows; zero where none was measured */
    bool warm;               /* the first piece also pays for whatever the device sets up lazily, and is not counted */
    bool cramped;            /* the last piece was slow, though small or hardly slower than a quarter of it */
} wn_pace;

void wn_pace_note(wn_pace *pace, int rows, double seconds);

/* The most rows, up to `largest`, that take no more than `seconds`. Where pieces that small would read at less than
 * half the rate of the largest, as when each streams every expert from a disk, the fewest that reach half of it. */
int wn_pace_rows(const wn_pace *pace, int largest, double seconds);

/* What a piece and a decode pass are aimed at together: enough below 250 ms for their times to vary. */
#define WN_PAUSE_SECONDS 0.19

#endif
