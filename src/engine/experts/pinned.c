#include "engine/experts/pinned.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/system.h"

/* A driver may hold up every launch while it pins, so steps are short. A transfer cannot span two of them. */
enum { STEP_BYTES = 128 << 20, PAGE_BYTES = 64 << 10 };

struct wn_pinned {
    wn_backend *backend;
    wn_buffer memory;
    wn_ram_shape shape;
    wn_buffer *steps; /* the thread's until it is joined, as is the count of those that it has pinned */
    int step_count, pinned_count;
    pthread_t thread;
    bool started;
    atomic_bool stopping, settled, refused;
    winnow_error warning; /* once refused, until it has been given */
};

static int slots_a_step(size_t slot_bytes) {
    return (int)WN_MAX(STEP_BYTES / slot_bytes, 1);
}

/* Of so many slots of one size, in whole steps and one that is begun. */
static size_t run_bytes(int slots, size_t slot_bytes) {
    if (!slots) return 0;
    int each = slots_a_step(slot_bytes);
    return slots / each * WN_ROUND_UP(each * slot_bytes, PAGE_BYTES) +
           WN_ROUND_UP(slots % each * slot_bytes, PAGE_BYTES);
}

static size_t bytes_before(wn_ram_shape shape, int size) {
    size_t bytes = 0;
    for (int earlier = 0; earlier < size; earlier++)
        bytes += run_bytes(shape.slots[earlier], shape.slot_bytes[earlier]);
    return bytes;
}

size_t wn_pinned_bytes(wn_ram_shape shape) {
    return bytes_before(shape, WN_SLOT_SIZES);
}

wn_pinned *wn_pinned_new(wn_backend *backend, wn_ram_shape shape, winnow_error *error) {
    wn_pinned *pinned = wn_calloc(1, sizeof *pinned, error);
    if (!pinned) return NULL;
    pinned->backend = backend;
    pinned->shape = shape;
    size_t bytes = wn_pinned_bytes(shape), most_steps = bytes / (STEP_BYTES / 2) + WN_SLOT_SIZES;
    pinned->steps = wn_calloc(most_steps, sizeof *pinned->steps, error);
    uint8_t *memory = pinned->steps ? wn_pages_map(bytes, error) : NULL;
    pinned->memory = (wn_buffer){WN_MEMORY_STAGING, bytes, (uintptr_t)memory, memory};
    if (memory) return pinned;
    wn_pinned_free(pinned);
    return NULL;
}

void wn_pinned_free(wn_pinned *pinned) {
    if (!pinned) return;
    atomic_store(&pinned->stopping, true);
    if (pinned->started) pthread_join(pinned->thread, NULL);
    for (int i = 0; i < pinned->pinned_count; i++) pinned->backend->link.unpin(pinned->backend, &pinned->steps[i]);
    wn_pages_unmap(pinned->memory.host, pinned->memory.bytes);
    free(pinned->steps);
    free(pinned);
}

static size_t offset_of(wn_ram_shape shape, int size, int index) {
    int within_step = index % slots_a_step(shape.slot_bytes[size]);
    return bytes_before(shape, size) + run_bytes(index - within_step, shape.slot_bytes[size]) +
           within_step * shape.slot_bytes[size];
}

wn_ref wn_pinned_slot(const wn_pinned *pinned, int slot) {
    int large = pinned->shape.slots[WN_SLOT_LARGE];
    return (wn_ref){&pinned->memory, slot < large ? offset_of(pinned->shape, WN_SLOT_LARGE, slot)
                                                  : offset_of(pinned->shape, WN_SLOT_SMALL, slot - large)};
}

wn_address wn_pinned_address(const wn_pinned *pinned, int slot) {
    const size_t *slot_bytes = pinned->shape.slot_bytes;
    int large = pinned->shape.slots[WN_SLOT_LARGE], each = slots_a_step(slot_bytes[WN_SLOT_LARGE]);
    const wn_buffer *step = &pinned->steps[slot < large ? slot / each
                                                        : WN_CEIL_DIV(large, each) +
                                                              (slot - large) / slots_a_step(slot_bytes[WN_SLOT_SMALL])];
    return step->address + (size_t)(pinned->memory.host + wn_pinned_slot(pinned, slot).offset - step->host);
}

static void give_up(wn_pinned *pinned, const char *cause) {
    size_t left = 0;
    for (int i = pinned->pinned_count; i < pinned->step_count; i++) left += pinned->steps[i].bytes;
    wn_error_set(&pinned->warning, WINNOW_ERROR_MEMORY,
                 "%s of the experts in RAM could not be pinned, so they reach the GPU more slowly: %s",
                 wn_size(left).text, cause);
    atomic_store(&pinned->refused, true);
}

static void *pin_in_steps(void *argument) {
    wn_pinned *pinned = argument;
    for (; pinned->pinned_count < pinned->step_count && !atomic_load(&pinned->stopping); pinned->pinned_count++) {
        wn_buffer *step = &pinned->steps[pinned->pinned_count];
        winnow_error error = {.message = "too little RAM is free"};
        bool room = wn_ram_available() > step->bytes; /* or the system would kill us rather than refuse */
        if (room) wn_pages_populate(step->host, step->bytes);
        if (!room || !pinned->backend->link.pin(pinned->backend, step, &error)) {
            give_up(pinned, error.message);
            break;
        }
    }
    atomic_store(&pinned->settled, true);
    return NULL;
}

static void list_steps(wn_pinned *pinned, int size, int slots) {
    size_t slot_bytes = pinned->shape.slot_bytes[size];
    for (int first = 0; first < slots; first += slots_a_step(slot_bytes))
        pinned->steps[pinned->step_count++] =
            (wn_buffer){.kind = WN_MEMORY_STAGING,
                        .bytes = run_bytes(WN_MIN(slots_a_step(slot_bytes), slots - first), slot_bytes),
                        .host = pinned->memory.host + offset_of(pinned->shape, size, first)};
}

void wn_pinned_start(wn_pinned *pinned, wn_ram_shape used) {
    for (int size = 0; size < WN_SLOT_SIZES; size++) list_steps(pinned, size, used.slots[size]);
    pinned->started = pthread_create(&pinned->thread, NULL, pin_in_steps, pinned) == 0;
    if (pinned->started) return;
    give_up(pinned, "no thread could be started");
    atomic_store(&pinned->settled, true);
}

bool wn_pinned_settled(const wn_pinned *pinned) {
    return atomic_load(&pinned->settled);
}

void wn_pinned_warn(wn_pinned *pinned) {
    if (!wn_pinned_refused(pinned) || pinned->warning.status == WINNOW_OK) return;
    wn_log(WINNOW_LOG_WARNING, "%s", pinned->warning.message);
    pinned->warning.status = WINNOW_OK;
}

bool wn_pinned_refused(const wn_pinned *pinned) {
    return atomic_load(&pinned->refused);
}
