/* A safetensors checkpoint, as transformers saves it, to GGUF. */
#ifndef WN_CONVERT_CONVERT_H
#define WN_CONVERT_CONVERT_H

#include "base/error.h"
#include "format/types.h"

/* `type` is that of the large matrices, and must satisfy wn_can_pack. */
bool wn_convert(const char *folder, const char *path, wn_type type, const winnow_monitor *monitor, winnow_error *error);

/* Whether config.json and the tokenizer's files describe a model that can be converted. The weights need not be there.
 */
bool wn_convert_check(const char *folder, winnow_error *error);

#endif
