/* Rows of a network's lookup table, which is too large to load. */
#ifndef WN_ENGINE_LOOKUP_H
#define WN_ENGINE_LOOKUP_H

#include "engine/engine.h"

bool wn_lookup_open(wn_engine *engine, winnow_error *error);
void wn_lookup_close(wn_engine *engine);

/* Of one token's rows; 0 if there is no table. */
size_t wn_lookup_bytes(const wn_engine *engine);

/* Copies the rows of `count` positions of `tokens`, from `first` on. With no `out`, only asks the disk for them. */
void wn_lookup_gather(const wn_engine *engine, const winnow_token *tokens, int first, int count, uint8_t *out);

#endif
