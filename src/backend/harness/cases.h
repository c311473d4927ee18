/* The lists of cases, and the notation that they are written in. */
#ifndef WN_BACKEND_HARNESS_CASES_H
#define WN_BACKEND_HARNESS_CASES_H

#include "base/common.h"

enum { WN_CASE_LENGTH = 320 };

/* Lists of patterns, each ending with NULL. A full check runs the quick cases too. */
extern const char *const wn_quick_cases[], *const wn_further_cases[], *const wn_timed_cases[];

/* False ends the walk. */
typedef bool wn_case_fn(void *context, const char *name);

/* Visits the cases that patterns stand for. "{a|b}" gives a case for each alternative, and does not nest. "*" gives one
 * for each weight type; further stars in the pattern take other types, so that each star meets them all. */
bool wn_cases_walk(const char *const *patterns, wn_case_fn *visit, void *context);

/* As wn_harness describes its filter. */
bool wn_case_matches(const char *name, const char *filter);

#endif
