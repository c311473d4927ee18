/* Applies the rules to a checkpoint. */
#ifndef WN_CONVERT_TENSORS_H
#define WN_CONVERT_TENSORS_H

#include "convert/checkpoint.h"
#include "convert/config.h"
#include "convert/recipe.h"

/* Checks every stored tensor's presence, type and shape, and adds the GGUF's tensors, which borrow `checkpoint` and
 * `unfit`. `type` is that of the large matrices. */
bool wn_convert_tensors(wn_checkpoint *checkpoint, const wn_config *config, wn_type type, wn_unfit_tensor *unfit,
                        wn_gguf *gguf, winnow_error *error);

#endif
