/* The expert cache, for a model whose experts do not all fit on the device. An engine has one if plan.slots is not 0.
 * All of this is for the engine's thread. */
#ifndef WN_ENGINE_EXPERTS_EXPERTS_H
#define WN_ENGINE_EXPERTS_EXPERTS_H

#include "engine/engine.h"

/* For the planner: the RAM that the cache takes for the plan as it stands, its slots in RAM included. */
uint64_t wn_experts_host_bytes(const wn_engine *engine);

/* Allocates, and reads no weights. */
bool wn_experts_open(wn_engine *engine, const wn_gguf *gguf, const winnow_options *options, winnow_error *error);
void wn_experts_close(wn_engine *engine);

/* Starts filling the cache in the background. Steps need not wait for that. */
void wn_experts_start(wn_engine *engine);

/* For an idle engine: refills the cache a little, which may take a millisecond or two. False once nothing is left to
 * do, and for an engine with no cache. */
bool wn_experts_tend(wn_engine *engine);

/* Lends the slots that lie over these bytes of the arena to the ops' lane, or takes the same ones back. */
void wn_experts_lend(wn_engine *engine, size_t start, size_t end);
void wn_experts_take_back(wn_engine *engine, size_t start, size_t end);

/* ---- A step: begin, the calls of the way that it returns, and end once the device has been waited for ---- */

wn_expert_way wn_experts_begin(wn_engine *engine, const wn_step *step, int first_layer, int end_layer);
void wn_experts_end(wn_engine *engine, winnow_status outcome);

/* Brings wn_experts_report up to date. */
void wn_experts_publish(wn_experts *cache);

/* ---- In waves, with or without forecasts: these four for each layer ---- */

/* Sends the host what it needs. It may be recorded, and may ask `op` for floats. */
void wn_experts_routed(wn_engine *engine, const wn_step *step, wn_experts_op *op, wn_ref forecast);

/* Fetches the experts that the device lacks, and computes all but a last wave. For that one the caller then sends
 * the wave and runs `op`, with engine->expert_table as its slots. Those two may be recorded, and more may be issued
 * before the release. */
void wn_experts_gather(wn_engine *engine, const wn_step *step, int layer, const wn_experts_op *op);
void wn_experts_send_wave(wn_engine *engine, const wn_step *step, const wn_experts_op *op);
void wn_experts_release(wn_engine *engine);

/* ---- Fetched by the device ---- */

/* The scratch that a decode step must have for the `directory` below; 0 if the plan has no link. */
size_t wn_experts_directory_bytes(const wn_engine *engine);

/* Before the layers, and then before each layer's `op`, with engine->expert_table as its slots. Both may be recorded.
 */
void wn_experts_send_directory(wn_engine *engine, const wn_step *step, wn_ref directory);
void wn_experts_fetch(wn_engine *engine, const wn_step *step, int layer, const wn_experts_op *op, wn_ref directory);

/* Once the step has been issued: waits for its last routing, and does the books while the device finishes. */
void wn_experts_account(wn_engine *engine, const wn_step *step);

#endif
