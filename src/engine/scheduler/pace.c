/* A piece's time rises with its rows, and never faster than they do. It is no straight line: few rows touch few
 * experts, so small pieces say little about large ones. Hence a table of measurements, and no formula. */
#include "engine/scheduler/pace.h"

enum { FIRST_ROWS = 64, SMALL_ROWS = 256 };

#define LEAST_SHARE 0.5 /* of the best rate */

static int size_class(int rows) {
    return WN_MIN(31 - __builtin_clz((unsigned)rows), (int)WN_COUNT(((wn_pace *)0)->times) - 1);
}

/* Between the nearest measurements; in proportion to the rows outside them. 0 if there are none. */
static double predict(const wn_pace *pace, int rows) {
    wn_piece_time below = {0};
    for (size_t i = 0; i < WN_COUNT(pace->times); i++) {
        wn_piece_time above = pace->times[i];
        if (above.rows >= rows)
            return below.seconds + (above.seconds - below.seconds) * (rows - below.rows) / (above.rows - below.rows);
        if (above.rows) below = above;
    }
    return below.rows ? below.seconds * rows / below.rows : 0;
}

void wn_pace_note(wn_pace *pace, int rows, double seconds) {
    bool warm = pace->warm;
    pace->warm = true;
    if (!warm) return;
    pace->times[size_class(rows)] = (wn_piece_time){rows, seconds};

    /* The newest measurement corrects those that contradict it, so that one stall bars no size for good. */
    for (size_t i = 0; i < WN_COUNT(pace->times); i++) {
        wn_piece_time *other = &pace->times[i];
        other->seconds = WN_MIN(other->seconds, seconds * WN_MAX(other->rows / rows, 1));
    }
    bool mostly_overhead = predict(pace, rows / 4) > seconds / 2;
    pace->cramped = (rows <= SMALL_ROWS || mostly_overhead) && seconds > WN_PAUSE_SECONDS * 0.75;
}

static bool knows_about(const wn_pace *pace, int rows) {
    for (size_t i = 0; i < WN_COUNT(pace->times); i++)
        if (pace->times[i].rows * 2 > rows) return true;
    return false;
}

int wn_pace_rows(const wn_pace *pace, int largest, double seconds) {
    double longest = predict(pace, largest);
    if (!longest) return WN_MIN(largest, FIRST_ROWS);
    if (pace->cramped && !knows_about(pace, largest)) return largest; /* to learn what small pieces give away */
    double least_rate = LEAST_SHARE * largest / longest;
    int rows = largest;
    while (rows > 1 && predict(pace, rows) > seconds) {
        int fewer = rows - WN_MAX(rows / 16, 1);
        if (fewer < least_rate * predict(pace, fewer)) break;
        rows = fewer;
    }
    return rows;
}
