/* How the rows of a GGUF tensor are made from stored tensors. The writer asks for a few at a time, so no tensor is
 * ever held whole. */
#ifndef WN_CONVERT_RECIPE_H
#define WN_CONVERT_RECIPE_H

#include <stdatomic.h>

#include "convert/safetensors.h"
#include "format/gguf.h"

/* From index `first` on, each run of `across` * `down` items of `unit` indices is transposed: item j of the output is
 * item (j mod across) * down + j div across of the input. All zero leaves the order alone. */
typedef struct wn_transposition {
    size_t first, unit, across, down;
} wn_transposition;

typedef enum wn_value_change { WN_AS_STORED, WN_PLUS_ONE, WN_MINUS_EXP } wn_value_change;

typedef struct wn_piece {
    const wn_stored *stored;
    wn_type type;
    size_t first_row;
} wn_piece;

/* Set to a tensor whose values the output's type cannot hold: rows are made by a function that cannot fail. */
typedef _Atomic(const wn_stored *) wn_unfit_tensor;

typedef struct wn_recipe {
    size_t period, skip, keep; /* of every `period` stored rows, `keep` are taken after the first `skip` */
    wn_transposition rows, columns;
    wn_value_change change;
    wn_unfit_tensor *unfit;
    size_t piece_count;
    wn_piece pieces[]; /* stacked, they are the stored rows */
} wn_recipe;

/* For a tensor whose source is a wn_recipe. */
wn_rows_fn wn_recipe_rows;

#endif
