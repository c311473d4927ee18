/* A folder as transformers saves it: JSON files, and weights in one safetensors file or in shards with an index. */
#ifndef WN_CONVERT_CHECKPOINT_H
#define WN_CONVERT_CHECKPOINT_H

#include "base/file.h"
#include "convert/json.h"
#include "convert/safetensors.h"

typedef struct wn_shard {
    wn_string path;
    wn_mapping mapping;
} wn_shard;

typedef struct wn_checkpoint {
    const char *folder;
    json_object *config, *tokenizer;
    json_object *generation_config, *tokenizer_config; /* NULL where the folder has none */
    wn_string chat_template;                           /* chat_template.jinja, or empty */
    wn_shard *shards;
    size_t shard_count;
    wn_stored_list tensors; /* sorted by name */
} wn_checkpoint;

/* In three steps, so that a model we cannot convert is refused before its other files are asked for: config.json, the
 * other small files, the weights. Close the checkpoint whether or not they succeed. */
bool wn_checkpoint_open(wn_checkpoint *checkpoint, const char *folder, winnow_error *error);
bool wn_checkpoint_read_small_files(wn_checkpoint *checkpoint, winnow_error *error);
bool wn_checkpoint_map_weights(wn_checkpoint *checkpoint, winnow_error *error);
void wn_checkpoint_close(wn_checkpoint *checkpoint);

wn_stored *wn_checkpoint_find(const wn_checkpoint *checkpoint, const char *name); /* or NULL */

#endif
