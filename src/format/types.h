/* Tensor types: how values are packed into blocks. */
#ifndef WN_FORMAT_TYPES_H
#define WN_FORMAT_TYPES_H

#include "base/common.h"

WN_BEGIN_C

/* Every type that holds weights: name, id in a GGUF file, values a block, bytes a block. */
#define WN_WEIGHT_TYPES(X)  \
    X(F32, 0, 1, 4)         \
    X(F16, 1, 1, 2)         \
    X(BF16, 30, 1, 2)       \
    X(Q2_0, 42, 64, 18)     \
    X(Q4_0, 2, 32, 18)      \
    X(Q4_1, 3, 32, 20)      \
    X(Q5_0, 6, 32, 22)      \
    X(Q5_1, 7, 32, 24)      \
    X(Q8_0, 8, 32, 34)      \
    X(IQ4_NL, 20, 32, 18)   \
    X(MXFP4, 39, 32, 17)    \
    X(Q2_K, 10, 256, 84)    \
    X(Q3_K, 11, 256, 110)   \
    X(Q4_K, 12, 256, 144)   \
    X(Q5_K, 13, 256, 176)   \
    X(Q6_K, 14, 256, 210)   \
    X(IQ1_S, 19, 256, 50)   \
    X(IQ1_M, 29, 256, 56)   \
    X(IQ2_XXS, 16, 256, 66) \
    X(IQ2_XS, 17, 256, 74)  \
    X(IQ2_S, 22, 256, 82)   \
    X(IQ3_XXS, 18, 256, 98) \
    X(IQ3_S, 21, 256, 110)  \
    X(IQ4_XS, 23, 256, 136)

#define WN_TYPE_ID(name, id, values, bytes) WN_##name = (id),
typedef enum wn_type { WN_WEIGHT_TYPES(WN_TYPE_ID) WN_I32 = 26, WN_TYPE_LIMIT = 43 } wn_type;
#undef WN_TYPE_ID

typedef struct wn_type_info {
    const char *name; /* "Q4_K" */
    int block_values, block_bytes;
} wn_type_info;

/* NULL for an id that is not one of wn_type's. */
const wn_type_info *wn_type_describe(uint32_t id);

/* Finds a type by name, in either case. */
bool wn_type_parse(const char *name, wn_type *type);

/* In all that follows, a count of values is a whole number of blocks, and blocks need no alignment. */
size_t wn_type_bytes(wn_type type, size_t values);

/* The plain decoder, which is the definition of each type. */
void wn_unpack(wn_type type, const void *blocks, size_t count, float *values);

/* The encoder, for the types that `convert` writes. */
bool wn_can_pack(wn_type type);
void wn_pack(wn_type type, const float *values, size_t count, void *blocks);

/* Blocks first to first + count - 1 of an endless seeded stream, whose values have mean 0 and a root mean square of
 * about `rms`; not for I32. Makes quantized types at about 2 GB/s a thread. */
void wn_random_blocks(wn_type type, uint64_t seed, float rms, size_t first, size_t count, void *blocks);

WN_END_C

#endif
