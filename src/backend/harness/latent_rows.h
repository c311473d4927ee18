/* What the scenes with latent rows share. */
#ifndef WN_BACKEND_HARNESS_LATENT_ROWS_H
#define WN_BACKEND_HARNESS_LATENT_ROWS_H

#include "backend/harness/scene.h"

wn_latent_format wn_read_latent_format(wn_scene *scene, int dim);
void wn_add_latent_frequencies(wn_scene *scene, wn_ref *ref, const wn_latent_format *format);

/* Normal values with a mean square of 1, whose groups differ in size so that their scales do. With `ties`, values that
 * are stored as -1, 0 or 1. */
void wn_draw_latent(const wn_scene *scene, const wn_latent_format *format, uint64_t seed, float *values);
void wn_draw_stored_latent(const wn_scene *scene, const wn_latent_format *format, uint64_t seed, void *stored);

/* Moves values a fifth of the way to what they will be stored as, so that no float32 error can tip their rounding. */
void wn_settle_latent(const wn_latent_format *format, float *values);

/* For fills, with the frequencies that were added before their array. */
void wn_rotate_latent(const wn_scene *scene, const wn_latent_format *format, int position, float *values);

/* Lacks an array and a locator. `format` is borrowed. */
wn_expectation wn_latent_expectation(const wn_scene *scene, const char *name, const wn_latent_format *format,
                                     int lines);

#endif
