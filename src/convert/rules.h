/* Which stored tensor each GGUF tensor comes from, and how it changes on the way. */
#ifndef WN_CONVERT_RULES_H
#define WN_CONVERT_RULES_H

#include "convert/config.h"

typedef enum wn_rule_flag {
    /* The type; without either, the one that was asked for. */
    WN_RULE_F32 = 1 << 0,
    WN_RULE_8_BITS = 1 << 1, /* at least */
    /* Values. */
    WN_RULE_PLUS_ONE = 1 << 2,
    WN_RULE_MINUS_EXP = 1 << 3,
    /* Order. transformers keeps a key head's value heads together, and GGUF deals them out in turn; llama's RoPE pairs
     * are half a head apart in transformers, and adjacent in GGUF. */
    WN_RULE_TILE_ROWS = 1 << 4,
    WN_RULE_TILE_COLUMNS = 1 << 5,
    WN_RULE_PAIR_ROWS = 1 << 6,
    /* The stored tensor has `other_rows` more rows, after or before these. */
    WN_RULE_FIRST_PART = 1 << 7,
    WN_RULE_SECOND_PART = 1 << 8,
} wn_rule_flag;

typedef struct wn_rule {
    const char *gguf, *stored; /* below the block's prefix, and the layer's */
    wn_dim columns, rows;
    unsigned flags;
    wn_dim other_rows;
    const char *of_expert; /* for a stack of experts: the name of one expert's matrix, where each is stored apart */
} wn_rule;

typedef enum wn_place { WN_IN_MODEL, WN_IN_EVERY_LAYER, WN_IN_ATTENTION, WN_IN_DELTA_NET, WN_IN_NGRAM_LAYER } wn_place;

typedef struct wn_rule_group {
    wn_feature feature;
    wn_place place;
    const wn_rule *rules; /* ends with {0} */
} wn_rule_group;

extern const wn_rule_group wn_rule_groups[]; /* ends with {0} */

#endif
