/* Projections that share work with the kernel before or after them. */
#ifndef WN_BACKEND_CUDA_MATRIX_CHAINED_CUH
#define WN_BACKEND_CUDA_MATRIX_CHAINED_CUH

#include "backend/cuda/matrix/thin_inputs.cuh"

/* ---- In a decode step ---- */

/* Several rows keep it busy for longer than its weights do memory. Meanwhile it brings this part of their fixed states
 * to L2, and the weights of a `later` projection, which is optional. */
void wn_project_ahead_of(const wn_step *step, const wn_project_op *op, size_t offset, size_t bytes,
                         const wn_project_op *later);

/* For several rows, room for a copy of x, which spares every block the narrowing. Whoever makes x then fills it. */
wn_narrowed wn_narrowed_for(wn_step *step, const wn_project_op *op);
void wn_project_narrowed(const wn_step *step, const wn_project_op *op, wn_narrowed copy);

/* The first has one product, which is the second's x. */
void wn_project_twice(const wn_step *step, const wn_project_op *first, wn_narrowed copy, const wn_project_op *second);

/* ---- In a prompt ---- */

/* Whether whoever makes x may leave it as bf16. Never in a rehearsal, which so makes room for either way. */
bool wn_projects_bf16(const wn_step *step);
void wn_project_bf16(const wn_step *step, const wn_project_op *op, const uint16_t *x);

#endif
