/* The experts of several rows. How much work those are shows only on the device: rows share experts, and some experts
 * have no slot. So a small kernel makes teams of the choices, and deals each team as many blocks as its work needs. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_DEAL_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_DEAL_CUH

#include "backend/cuda/matrix/thin_plan.cuh"

enum { WN_DEALT_CHOICES = 1024 }; /* at once */

/* What one block does. With no bundles, it is idle. */
struct __align__(16) wn_thin_hand {
    wn_address bases[2]; /* of gate and up, or of down */
    uint64_t choices;    /* the members', 16 bits each */
    int first_bundle;
    uint16_t bundles, members;
};

/* For the gate's plan and the down's. Takes scratch for the hands of each that is to be dealt; the other's are NULL. */
void wn_thin_deal(wn_step *step, const wn_experts_op *op, const wn_thin_plan *const plans[2],
                  const wn_thin_hand *hands[2]);

#endif
