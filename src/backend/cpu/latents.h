/* Turning, storing and loading latent rows. */
#ifndef WN_BACKEND_CPU_LATENTS_H
#define WN_BACKEND_CPU_LATENTS_H

#include "backend/cpu/attention.h"

typedef struct wn_latent_coder {
    const wn_latent_format *format;
    wn_rotation rotation;
} wn_latent_coder;

void wn_latent_coder_start(wn_latent_coder *coder, const wn_step *step, const wn_latent_format *format,
                           wn_ref frequencies);

/* To a position or, with a negative one, back. */
void wn_turn_latent(wn_latent_coder *coder, int position, float *values);

/* Rounds as the format says. */
void wn_store_latent(const wn_latent_coder *coder, const float *values, void *stored);
void wn_load_latent(const wn_cpu_kernels *kernels, const wn_latent_format *format, const void *stored, float *values);

/* Of a row that is not packed. */
static inline wn_type wn_latent_type(const wn_latent_format *format) {
    return format->storage == WN_LATENT_F16 ? WN_F16 : WN_F32;
}

#endif
