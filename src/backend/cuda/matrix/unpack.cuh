/* A packed matrix as kernels see it, and its groups as bf16 or float32. A float type counts as blocks of one group. */
#ifndef WN_BACKEND_CUDA_MATRIX_UNPACK_CUH
#define WN_BACKEND_CUDA_MATRIX_UNPACK_CUH

#include "backend/cuda/matrix/blocks.cuh"

enum {
    WN_GROUP = 32,
    WN_SLICE = 4 * WN_GROUP, /* the columns that four lanes unpack at once, a group each */
};

/* Rows start at a multiple of the largest power of two, up to 16, that divides block_bytes. */
struct wn_matrix {
    const uint8_t *data;
    uint32_t row_bytes;
    int rows;
    uint8_t type, block_shift; /* a block has 1 << block_shift groups */
    uint16_t block_bytes;
};

/* Where, in a row, the block that holds a group starts and ends. */
WN_DEVICE unsigned wn_block_start(const wn_matrix *matrix, unsigned group) {
    return (group >> matrix->block_shift) * matrix->block_bytes;
}

WN_DEVICE unsigned wn_block_end(const wn_matrix *matrix, unsigned group) {
    return wn_block_start(matrix, group) + matrix->block_bytes;
}

/* The first group of that block. */
WN_DEVICE unsigned wn_block_group(const wn_matrix *matrix, unsigned group) {
    return group >> matrix->block_shift << matrix->block_shift;
}

/* ---- bf16 ---- */

WN_DEVICE uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

/* Twice the bf16 of a value that it holds exactly; a constant gives a constant. */
WN_DEVICE uint32_t exact_pair(float value) {
    return (__float_as_uint(value) >> 16) * 0x10001;
}

/* Under the byte 0x43, a code below 128 is the bf16 of 128 + code. So codes become small integers without a
 * conversion or a rounding, and only scaling rounds. Affine codes are centred first, to keep that rounding small. */
WN_DEVICE void group_as_bf16(const wn_group *group, uint32_t pairs[16]) {
    WN_EACH(half, 2) {
        float scale = group->scale[half], offset = fmaf(scale, group->centre, group->offset[half]);
        uint32_t scales = wn_pack_bf16(scale, scale);
        uint32_t offsets = group->coding == WN_AFFINE ? wn_pack_bf16(offset, offset) : exact_pair(-0.0f);
        WN_EACH(i, 8) {
            uint32_t biased = __byte_perm(group->codes[4 * half + i / 2], each_byte(0x43), i % 2 ? 0x4342 : 0x4140);
            uint32_t whole = group->coding == WN_SIGNED /* 128 + its low bits, less 128 or 256 */
                                 ? fma_bf16(biased & 0xff80ff80, exact_pair(-1), biased & 0xff7fff7f)
                                 : fma_bf16(biased, exact_pair(1), exact_pair(-128 - group->centre));
            pairs[8 * half + i] = fma_bf16(whole, scales, offsets);
        }
    }
}

template <wn_type TYPE, typename BLOCK, typename BOOK>
WN_DEVICE void block_as_bf16(const BLOCK *block, unsigned g, BOOK codebook, uint32_t pairs[16]) {
    wn_group group;
    if constexpr (wn_codebook_bytes(TYPE) > 0)
        wn_describe(&group, block, g, codebook);
    else
        wn_describe(&group, block, g);
    group_as_bf16(&group, pairs);
}

/* The same bits in two thirds of the instructions, since Q2_0's codes fit a mantissa where they lie. */
template <wn_type, typename BOOK>
WN_DEVICE void block_as_bf16(const wn_block_q2_0 *block, unsigned g, BOOK, uint32_t pairs[16]) {
    uint32_t words[2], scales = wn_pack_bf16(read_f16(&block->d), read_f16(&block->d));
    read_words<2, 2>(words, block->qs + 8 * g);
    WN_EACH(i, 16) {
        uint32_t word = words[i / 8], four = __byte_perm(word, word >> 2, 0x4400 + 0x1111 * (i / 2 % 4));
        float base = i % 2 ? 8 : 128;
        uint32_t biased = logic<AND_OR>(four, 0x00030003 << 4 * (i % 2), exact_pair(base));
        pairs[i] = fma_bf16(fma_bf16(biased, exact_pair(1), exact_pair(-base - 1)), scales, exact_pair(-0.0f));
    }
}

/* Likewise: IQ2_XXS has three magnitudes, so those are scaled, and then their low and high bytes are looked up. */
template <wn_type, typename BOOK>
WN_DEVICE void block_as_bf16(const wn_block_iq2_xxs *block, unsigned g, BOOK nibbles, uint32_t pairs[16]) {
    uint32_t words[2];
    read_words<2, 2>(words, &block->groups[g]);
    float scale = iq2_xxs_scale(block, words);
    uint32_t scales = wn_pack_bf16(scale, scale);
    uint32_t lesser = fma_bf16(__byte_perm(exact_pair(8), exact_pair(25), 0x5410), scales, exact_pair(-0.0f));
    uint32_t largest = fma_bf16(exact_pair(43), scales, exact_pair(-0.0f));
    uint32_t lows = permute(lesser, largest, 0x0420), highs = permute(lesser, largest, 0x0531);
    WN_EACH(k, 4) {
        uint32_t picks = iq2_xxs_picks(words, k, nibbles);
        WN_EACH(i, 2) {
            uint32_t low = permute(lows, lows, picks >> 16 * i);
            uint32_t high = permute(highs, highs ^ each_byte(0x80), picks >> 16 * i);
            pairs[4 * k + i] = permute(low, high, 0x6240), pairs[4 * k + i + 2] = permute(low, high, 0x7351);
        }
    }
}

/* ---- Any type ---- */

WN_DEVICE void read_floats(int type, const uint8_t *row, unsigned group, float values[WN_GROUP]) {
    uint32_t words[WN_GROUP];
    if (type == WN_F32) {
        read_words<32, 16>(words, row + 128 * group);
        WN_EACH(i, 32) values[i] = __uint_as_float(words[i]);
        return;
    }
    read_words<16, 16>(words, row + 64 * group);
    WN_EACH(i, 16) {
        float2 two = type == WN_F16 ? wn_unpack_f16(words[i]) : wn_widen_bf16(words[i]);
        values[2 * i] = two.x, values[2 * i + 1] = two.y;
    }
}

#define WN_BLOCK_AND_GROUP(name, suffix) \
    (const wn_block_##suffix *)row + group / (WN_##name##_VALUES / WN_GROUP), group % (WN_##name##_VALUES / WN_GROUP)

/* A group of the blocks that start at `row`, in order. Kernels switch on the type outside their loops. */
template <wn_type TYPE, typename BOOK = const void *>
WN_DEVICE void wn_unpack_bf16(const uint8_t *row, unsigned group, uint32_t pairs[16],
                              BOOK codebook = wn_codebook(TYPE)) {
    if constexpr (TYPE == WN_BF16) read_words<16, 16>(pairs, row + 64 * group);
    if constexpr (TYPE == WN_F16 || TYPE == WN_F32) {
        float values[WN_GROUP];
        read_floats(TYPE, row, group, values);
        WN_EACH(i, 16) pairs[i] = wn_pack_bf16(values[2 * i], values[2 * i + 1]);
    }
#define AS_BF16(name, suffix) \
    if constexpr (TYPE == WN_##name) block_as_bf16<TYPE>(WN_BLOCK_AND_GROUP(name, suffix), codebook, pairs);
    WN_BLOCK_TYPES(AS_BF16)
#undef AS_BF16
}

/* The very values that the plain decoder gives. */
WN_DEVICE void wn_unpack_f32(int type, const uint8_t *row, unsigned group, float values[WN_GROUP]) {
    wn_group found;
    switch (type) {
#define DESCRIBE(name, suffix) \
    case WN_##name: wn_describe(&found, WN_BLOCK_AND_GROUP(name, suffix)); break;
        WN_BLOCK_TYPES(DESCRIBE)
#undef DESCRIBE
    default: read_floats(type, row, group, values); return;
    }
    bool offset = found.coding == WN_AFFINE;
    WN_EACH(i, WN_GROUP) {
        int code = (int8_t)(found.codes[i / 4] >> 8 * (i % 4)) - (offset ? 0 : found.centre);
        values[i] = fmaf(found.scale[i / 16], code, offset ? found.offset[i / 16] : -0.0f);
    }
}

#endif
