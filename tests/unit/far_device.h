/* A back end that runs the CPU's ops as a GPU would: its memory is hidden from the host, and its three lanes each get
 * ahead or fall behind at random, as far as their marks allow. So work that lacks an order gives wrong bytes. Faults
 * can be planted in it. */
#ifndef WN_TESTS_FAR_DEVICE_H
#define WN_TESTS_FAR_DEVICE_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "backend/harness/scene.h"
#include "backend/reference/reference.h"
#include "base/buffer.h"
#include "base/random.h"

typedef enum far_action {
    FAR_OP,
    FAR_COPY,
    FAR_ZERO,
    FAR_MARK,
    FAR_FOLLOW,
    FAR_ANNOUNCE,
    FAR_CHOSEN,
    FAR_FETCH
} far_action;

typedef struct far_command {
    far_action action;
    void *to;
    const void *from;
    size_t bytes;
    wn_lane_id other;
    wn_mark mark;
    wn_fetch fetch;
    wn_step step;
    wn_scene *call; /* holds the op's id and parameters */
    bool replayed;  /* so `call` is a recording's */
} far_command;

struct wn_recording {
    far_command *commands;
    size_t count, capacity;
};

typedef struct far_lane {
    wn_recording queue;
    size_t done;
    wn_mark marked, reached;
} far_lane;

typedef struct far_device {
    wn_backend backend;
    wn_backend *near;
    far_lane lanes[WN_LANES];
    wn_recording *recording;
    bool announced;
    uint64_t draws;
} far_device;

/* Spoils what an op has just computed. */
typedef void fault_fn(const wn_step *step, const wn_scene *call);

/* A rate at which an engine lets the device fetch its own experts; the measured one depends on the machine. */
#define FAR_FAST_LINK 1e11

/* What tests set. */
static const wn_backend_kind *far_ops = &wn_reference_kind;
static uint64_t far_memory = 16 << 20, far_seed;
static fault_fn *planted;
static bool lost;
static atomic_int far_pins_left = INT32_MAX;
static int far_allocations_left = INT32_MAX;

/* What they read: bytes of the device's memory, over all far devices. */
static uint64_t far_allocated, far_peak;
static uint64_t far_fetched; /* and of the experts that they have fetched by themselves */

/* ---- Running ---- */

static void far_forget(wn_recording *list) {
    for (size_t i = 0; i < list->count; i++) {
        if (!list->commands[i].replayed) free(list->commands[i].call);
    }
    free(list->commands);
    *list = (wn_recording){0};
}

static void far_run_chosen(const far_command *command) {
    const int32_t *choices = wn_ref_pointer(command->fetch.choices);
    for (int i = 0; i < command->fetch.count; i++)
        ((wn_expert_slot *)command->to)[choices[i]] = ((const wn_expert_slot *)command->from)[choices[i]];
}

static void far_run_fetch(const wn_fetch *fetch) {
    const int32_t *choices = wn_ref_pointer(fetch->choices);
    const wn_address *places = wn_ref_pointer(fetch->places), *homes = wn_ref_pointer(fetch->homes);
    const wn_address *spares = wn_ref_pointer(fetch->spares);
    wn_expert_slot *slots = wn_ref_pointer(fetch->slots);
    wn_fetched *log = wn_ref_pointer(fetch->log);
    int32_t *taken = wn_ref_pointer(fetch->taken), next = taken[0];
    for (int i = 0; i < fetch->count; i++) {
        int expert = choices[i], first = 0;
        while (choices[first] != expert) first++;
        log[i] = first < i ? log[first] : (wn_fetched){expert, places[expert] ? WN_NO_SPARE : next++};
        wn_address at = places[expert] ? places[expert] : spares[log[i].spare];
        slots[expert] = (wn_expert_slot){at + fetch->offsets.gate, at + fetch->offsets.up, at + fetch->offsets.down};
        if (first < i || places[expert]) continue;
        assert_int_equal((at | homes[expert] | fetch->bytes) % WN_ALIGN, 0);
        memcpy(wn_pointer(at), wn_pointer(homes[expert]), fetch->bytes);
        far_fetched += fetch->bytes;
    }
    taken[1] = WN_MIN(taken[1], next);
}

static void far_run_next(far_device *far, wn_lane_id id) { // NOLINT(misc-no-recursion): through the lanes followed
    far_lane *lane = &far->lanes[id];
    assert_true(lane->done < lane->queue.count);
    far_command *next = &lane->queue.commands[lane->done];
    while (next->action == FAR_FOLLOW && far->lanes[next->other].reached < next->mark) far_run_next(far, next->other);
    if (next->action == FAR_MARK) lane->reached = next->mark;
    if (next->action == FAR_ANNOUNCE) far->announced = true;
    if (next->action == FAR_COPY && !lost) memcpy(next->to, next->from, next->bytes);
    if (next->action == FAR_ZERO && !lost) memset(next->to, 0, next->bytes);
    if (next->action == FAR_CHOSEN && !lost) far_run_chosen(next);
    if (next->action == FAR_FETCH && !lost) far_run_fetch(&next->fetch);
    if (next->action == FAR_OP && !lost) {
        next->step.backend = far->near;
        wn_scene_call(next->call, &next->step);
        if (planted) planted(&next->step, next->call);
    }
    if (++lane->done < lane->queue.count) return;
    far_forget(&lane->queue);
    lane->done = 0;
}

static void far_drain(far_device *far, wn_lane_id id) {
    while (far->lanes[id].queue.count) far_run_next(far, id);
}

/* Which lanes are eager changes with the seed, and now and then. */
static void far_drift(far_device *far) {
    uint64_t eager = wn_random(far_seed, far->draws++ / 512);
    for (wn_lane_id id = 0; far_seed && id < WN_LANES; id++) {
        if (eager >> id & 1) far_drain(far, id);
    }
}

static void far_push(wn_backend *backend, wn_lane_id id, far_command next) {
    far_device *far = (far_device *)backend;
    assert_true(!far->recording || (id == WN_LANE_OPS && next.action != FAR_MARK && next.action != FAR_FOLLOW));
    wn_recording *list = far->recording ? far->recording : &far->lanes[id].queue;
    assert_true(wn_grow(&list->commands, &list->capacity, list->count + 1, sizeof next, NULL));
    list->commands[list->count++] = next;
    far_drift(far);
}

static void far_report_loss(wn_backend *backend) {
    backend->lost = lost;
    if (lost) wn_backend_fail(backend, WINNOW_ERROR_DEVICE, "illegal address");
}

static void far_wait(wn_backend *backend) {
    far_drain((far_device *)backend, WN_LANE_OPS);
    ((far_device *)backend)->announced = false;
    far_report_loss(backend);
}

/* ---- Ops ---- */

#define FAR_OP(name)                                                                                        \
    static void far_##name(const wn_step *step, const wn_##name##_op *op) {                                 \
        wn_step rehearsed = *step;                                                                          \
        rehearsed.backend = ((far_device *)step->backend)->near;                                            \
        if (step->scratch_peak) rehearsed.backend->ops.name(&rehearsed, op);                                \
        if (!wn_step_proceed(step)) return;                                                                 \
        wn_scene *call = calloc(1, sizeof *call);                                                           \
        call->id = WN_OP_##name;                                                                            \
        call->op.name = *op;                                                                                \
        far_push(step->backend, WN_LANE_OPS, (far_command){.action = FAR_OP, .step = *step, .call = call}); \
    }
WN_EACH_OP(FAR_OP)
#undef FAR_OP

/* ---- Memory ---- */

static bool far_allocate(wn_backend *backend, wn_buffer *buffer, winnow_error *error) {
    (void)backend;
    assert_int_not_equal(buffer->kind, WN_MEMORY_MAPPED);
    size_t bytes = WN_ROUND_UP(WN_MAX(buffer->bytes, 1), WN_ALIGN);
    uint8_t *memory = far_allocations_left-- > 0 ? aligned_alloc(WN_ALIGN, bytes) : NULL;
    if (!memory) return WN_FAIL(error, WINNOW_ERROR_MEMORY, "the far device is out of memory");
    if (buffer->kind == WN_MEMORY_DEVICE) {
        memset(memory, 0xff, bytes);
        far_allocated += buffer->bytes;
        far_peak = WN_MAX(far_peak, far_allocated);
    }
    buffer->address = (uintptr_t)memory;
    buffer->host = buffer->kind == WN_MEMORY_STAGING ? memory : NULL;
    return true;
}

static void far_release(wn_backend *backend, wn_buffer *buffer) {
    if (!buffer->address) return;
    for (wn_lane_id id = 0; id < WN_LANES; id++) far_drain((far_device *)backend, id);
    if (buffer->kind == WN_MEMORY_DEVICE) far_allocated -= buffer->bytes;
    free(wn_pointer(buffer->address));
    buffer->address = 0;
}

static void far_transfer(wn_backend *backend, wn_lane_id id, wn_ref to, wn_ref from, size_t bytes) {
    assert_true(to.offset + bytes <= to.buffer->bytes && from.offset + bytes <= from.buffer->bytes);
    assert_true(id == WN_LANE_OPS ||
                (!to.buffer->host == (id == WN_LANE_IN) && !from.buffer->host == (id == WN_LANE_OUT)));
    far_push(backend, id,
             (far_command){.action = FAR_COPY, .to = wn_ref_pointer(to), .from = wn_ref_pointer(from), .bytes = bytes});
}

static void far_copy(wn_backend *backend, wn_ref to, wn_ref from, size_t bytes) {
    far_transfer(backend, WN_LANE_OPS, to, from, bytes);
}

static void far_zero(wn_backend *backend, wn_ref to, size_t bytes) {
    far_push(backend, WN_LANE_OPS, (far_command){.action = FAR_ZERO, .to = wn_ref_pointer(to), .bytes = bytes});
}

static uint64_t far_free_bytes(wn_backend *backend) {
    (void)backend;
    return far_memory - WN_MIN(far_allocated, far_memory);
}

/* ---- The link ---- */

static bool far_pin(wn_backend *backend, wn_buffer *buffer, winnow_error *error) {
    (void)backend;
    if (atomic_fetch_sub(&far_pins_left, 1) <= 0) return WN_FAIL(error, WINNOW_ERROR_MEMORY, "the far device refused");
    buffer->address = (uintptr_t)buffer->host;
    return true;
}

static void far_unpin(wn_backend *backend, wn_buffer *buffer) {
    (void)backend;
    buffer->address = 0;
}

static wn_mark far_mark(wn_backend *backend, wn_lane_id id) {
    wn_mark mark = ++((far_device *)backend)->lanes[id].marked;
    far_push(backend, id, (far_command){.action = FAR_MARK, .mark = mark});
    return mark;
}

static void far_follow(wn_backend *backend, wn_lane_id id, wn_lane_id other, wn_mark mark) {
    assert_true(mark <= ((far_device *)backend)->lanes[other].marked);
    far_push(backend, id, (far_command){.action = FAR_FOLLOW, .other = other, .mark = mark});
}

/* Whoever keeps asking sees a lazy lane move too. */
static wn_mark far_reached(wn_backend *backend, wn_lane_id id, wn_mark least) {
    far_device *far = (far_device *)backend;
    if (far->lanes[id].queue.count) far_run_next(far, id);
    while (far->lanes[id].reached < least) far_run_next(far, id);
    return far->lanes[id].reached;
}

static void far_relay(wn_backend *backend, const wn_span *spans, int count, bool announce) {
    for (int i = 0; i < count; i++) far_copy(backend, spans[i].to, spans[i].from, spans[i].bytes);
    if (announce) far_push(backend, WN_LANE_OPS, (far_command){.action = FAR_ANNOUNCE});
}

static void far_receive(wn_backend *backend) {
    far_device *far = (far_device *)backend;
    while (!far->announced && far->lanes[WN_LANE_OPS].queue.count) far_run_next(far, WN_LANE_OPS);
    far->announced = false;
    far_report_loss(backend);
}

static void far_relay_chosen(wn_backend *backend, wn_ref to, wn_ref from, wn_ref choices, int count) {
    far_push(backend, WN_LANE_OPS,
             (far_command){.action = FAR_CHOSEN,
                           .to = wn_ref_pointer(to),
                           .from = wn_ref_pointer(from),
                           .fetch = {.choices = choices, .count = count}});
}

static void far_fetch(wn_backend *backend, const wn_fetch *fetch) {
    assert_in_range(fetch->count, 1, WN_FETCH_CHOICES);
    far_push(backend, WN_LANE_OPS, (far_command){.action = FAR_FETCH, .fetch = *fetch});
}

/* ---- Recordings ---- */

static void far_record(wn_backend *backend) {
    ((far_device *)backend)->recording = calloc(1, sizeof(wn_recording));
}

static wn_recording *far_finish_recording(wn_backend *backend) {
    wn_recording *finished = ((far_device *)backend)->recording;
    ((far_device *)backend)->recording = NULL;
    return finished;
}

static void far_replay(wn_backend *backend, wn_recording *replayed) {
    for (size_t i = 0; i < replayed->count; i++) {
        far_command next = replayed->commands[i];
        next.replayed = true;
        far_push(backend, WN_LANE_OPS, next);
    }
}

static void far_discard(wn_backend *backend, wn_recording *discarded) {
    far_drain((far_device *)backend, WN_LANE_OPS);
    far_forget(discarded);
    free(discarded);
}

/* ---- Opening ---- */

static bool far_measure(wn_backend *backend, wn_ceilings *ceilings, winnow_error *error) {
    (void)backend, (void)error;
    *ceilings = (wn_ceilings){.bytes_per_second = 1e11, .flops = 1e12};
    return true;
}

static void far_close(wn_backend *backend) {
    far_device *far = (far_device *)backend;
    for (wn_lane_id id = 0; id < WN_LANES; id++) far_forget(&far->lanes[id].queue);
    wn_backend_close(far->near);
    free(far);
}

static wn_backend *far_open(const wn_backend_options *options, winnow_error *error) {
    wn_backend *near = far_ops->open(options, error);
    if (!near) return NULL;
    far_device *far = calloc(1, sizeof *far);
    far->near = near;
#define FAR_SLOT(name) .name = far_##name,
    far->backend = (wn_backend){
        .ops = {WN_EACH_OP(FAR_SLOT)},
        .device = {.close = far_close,
                   .free_bytes = far_free_bytes,
                   .allocate = far_allocate,
                   .release = far_release,
                   .copy = far_copy,
                   .zero = far_zero,
                   .wait = far_wait,
                   .record = far_record,
                   .finish_recording = far_finish_recording,
                   .replay = far_replay,
                   .discard = far_discard,
                   .measure = far_measure},
        .link = {far_pin, far_unpin, far_transfer, far_mark, far_follow, far_reached, far_relay, far_receive,
                 far_relay_chosen, far_fetch, .find_peaks = NULL},
        .description = "the far device",
        .precise = options->precise,
        .preferred_chunk = far->near->preferred_chunk,
    };
    if (wn_switched_off(options, "sums")) far->backend.ops.sum_experts = NULL;
    return &far->backend;
}

static const wn_backend_kind far_kind = {"far", (const wn_switch[]){{"sums", "drops an op"}, {0}}, far_open};

/* Put this in a test program, and its engines get the far device for WINNOW_DEVICE_AUTO. The linker then leaves the
 * library's own list out. */
#define FAR_DEVICE_FOR_ENGINES                                                         \
    const wn_backend_kind *const *wn_backend_kinds(void) {                             \
        static const wn_backend_kind *const kinds[] = {&far_kind, &wn_cpu_kind, NULL}; \
        return kinds;                                                                  \
    }

#endif
