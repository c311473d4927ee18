#include "backend/backend.h"

wn_ref wn_scratch_take_ref(wn_step *step, size_t bytes) {
    wn_ref taken = wn_ref_at(step->scratch, step->scratch_used);
    step->scratch_used += WN_ROUND_UP(bytes, WN_ALIGN);
    if (step->scratch_peak)
        *step->scratch_peak = WN_MAX(*step->scratch_peak, step->scratch_used);
    else if (step->scratch_used > step->scratch_limit)
        wn_backend_fail(step->backend, WINNOW_ERROR_DEVICE,
                        "an op needs %zu bytes of scratch for %d rows, but %zu were planned", step->scratch_used,
                        step->rows, step->scratch_limit);
    return taken;
}

void *wn_scratch_take(wn_step *step, size_t bytes) {
    return wn_ref_pointer(wn_scratch_take_ref(step, bytes));
}

bool wn_step_proceed(const wn_step *step) {
    return !step->scratch_peak && step->backend->failure.status == WINNOW_OK;
}
