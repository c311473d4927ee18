/* Synthetic routing. Random routers show none of the skew and locality of trained ones, which decide how grouped
 * products and caches behave. So the router runs, and its choices are then replaced by these, which depend on the
 * sequence's number, the layer and the position alone. */
#ifndef WN_ENGINE_ROUTING_H
#define WN_ENGINE_ROUTING_H

#include "model/network.h"

typedef struct wn_routing wn_routing;

size_t wn_routing_bytes(const wn_network *network, int context);
wn_routing *wn_routing_new(const wn_network *network, int sequence, int context, winnow_error *error);
void wn_routing_free(wn_routing *routing);

/* Draws the choices of all positions below `end` that have none yet. */
void wn_routing_extend(wn_routing *routing, int end, wn_pool *pool);

/* [positions from this one on][experts_used] */
const int32_t *wn_routing_choices(const wn_routing *routing, int layer, int position);

#endif
