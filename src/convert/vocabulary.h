/* tokenizer.json and its companions, as GGUF's tokenizer.* keys. */
#ifndef WN_CONVERT_VOCABULARY_H
#define WN_CONVERT_VOCABULARY_H

#include "convert/checkpoint.h"
#include "convert/config.h"

bool wn_convert_vocabulary(const wn_checkpoint *checkpoint, const wn_config *config, wn_gguf *gguf,
                           winnow_error *error);

#endif
