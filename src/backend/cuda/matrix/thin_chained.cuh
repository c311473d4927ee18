/* Projections of a decode step that share work with the kernel before or after them. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_CHAINED_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_CHAINED_CUH

#include "backend/cuda/matrix/thin_inputs.cuh"

/* Several rows keep it busy for longer than its weights do memory. Meanwhile it brings this part of their fixed states
 * to L2. */
void wn_project_ahead_of(const wn_step *step, const wn_project_op *op, size_t offset, size_t bytes);

/* For several rows, room for a copy of x, which spares every block the narrowing. Whoever makes x then fills it. */
wn_narrowed wn_narrowed_for(wn_step *step, const wn_project_op *op);
void wn_project_narrowed(const wn_step *step, const wn_project_op *op, wn_narrowed copy);

#endif
