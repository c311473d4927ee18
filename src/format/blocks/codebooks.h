/* The constant tables of the IQ and MXFP4 types. A grid entry holds 8 or 4 values, a byte each, the first lowest.
 *
 * The files in codebooks/ are their initialisers, so that a device can have its own copy:
 *
 *     __device__ const uint32_t iq3_s_grid[512] = {
 *     #include "format/blocks/codebooks/iq3_s_grid.inc"
 *     };
 */
#ifndef WN_FORMAT_BLOCKS_CODEBOOKS_H
#define WN_FORMAT_BLOCKS_CODEBOOKS_H

#include "base/common.h"

WN_BEGIN_C

extern const uint64_t wn_iq1_grid[2048];    /* signed bytes: -1, 0, 1 */
extern const uint64_t wn_iq2_xxs_grid[256]; /* 8, 25, 43, as in the next two */
extern const uint64_t wn_iq2_xs_grid[512];
extern const uint64_t wn_iq2_s_grid[1024];
extern const uint32_t wn_iq3_xxs_grid[256]; /* 4 to 62 */
extern const uint32_t wn_iq3_s_grid[512];   /* odd, 1 to 15 */
extern const uint8_t wn_iq_signs[128];      /* the index, with an eighth bit that makes its parity even */
extern const int8_t wn_iq4_values[16];
extern const int8_t wn_mxfp4_values[16];

WN_END_C

#endif
