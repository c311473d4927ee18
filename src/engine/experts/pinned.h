/* The RAM behind a GPU's experts. It can be used at once; a thread pins it in steps, since pinning takes seconds and
 * may be refused. What is not pinned still reaches the device, at a fraction of the rate. */
#ifndef WN_ENGINE_EXPERTS_PINNED_H
#define WN_ENGINE_EXPERTS_PINNED_H

#include "backend/backend.h"
#include "engine/experts/ram_shape.h"

typedef struct wn_pinned wn_pinned;

/* The RAM that so many slots take. */
size_t wn_pinned_bytes(wn_ram_shape shape);

/* Touches none of it yet. */
wn_pinned *wn_pinned_new(wn_backend *backend, wn_ram_shape shape, winnow_error *error);

/* No transfer may still be using it. */
void wn_pinned_free(wn_pinned *pinned);
wn_ref wn_pinned_slot(const wn_pinned *pinned, int slot);

/* Pins the first slots of each size, as many as `used` has. */
void wn_pinned_start(wn_pinned *pinned, wn_ram_shape used);

/* Whether all that will be pinned is; and whether that is less than all. */
bool wn_pinned_settled(const wn_pinned *pinned);
bool wn_pinned_refused(const wn_pinned *pinned);

/* Where the device's kernels find a slot, once every slot is pinned. */
wn_address wn_pinned_address(const wn_pinned *pinned, int slot);

/* Logs a refusal, once. The pinning thread does not, since the log's callback belongs on the caller's. */
void wn_pinned_warn(wn_pinned *pinned);

#endif
