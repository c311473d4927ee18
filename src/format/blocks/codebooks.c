#include "format/blocks/codebooks.h"

const uint64_t wn_iq1_grid[] = {
#include "format/blocks/codebooks/iq1_grid.inc"
};

const uint64_t wn_iq2_xxs_grid[] = {
#include "format/blocks/codebooks/iq2_xxs_grid.inc"
};

const uint64_t wn_iq2_xs_grid[] = {
#include "format/blocks/codebooks/iq2_xs_grid.inc"
};

const uint64_t wn_iq2_s_grid[] = {
#include "format/blocks/codebooks/iq2_s_grid.inc"
};

const uint32_t wn_iq3_xxs_grid[] = {
#include "format/blocks/codebooks/iq3_xxs_grid.inc"
};

const uint32_t wn_iq3_s_grid[] = {
#include "format/blocks/codebooks/iq3_s_grid.inc"
};

const uint8_t wn_iq_signs[] = {
#include "format/blocks/codebooks/iq_signs.inc"
};

const int8_t wn_iq4_values[] = {
#include "format/blocks/codebooks/iq4_values.inc"
};

const int8_t wn_mxfp4_values[] = {
#include "format/blocks/codebooks/mxfp4_values.inc"
};
