/* Every quantized type, described once: how one thread reads a "group", 32 consecutive values of a block, as byte codes
 * and scales. format/blocks/layouts.h has the layouts. Blocks may be in shared or global memory. */
#ifndef WN_BACKEND_CUDA_MATRIX_BLOCKS_CUH
#define WN_BACKEND_CUDA_MATRIX_BLOCKS_CUH

#include "backend/cuda/cuda.cuh"
#include "format/blocks/layouts.h"

enum wn_coding {
    WN_CENTRED, /* scale * (code - centre), with codes below 128 */
    WN_AFFINE,  /* scale * code + offset, with codes below 2 * centre */
    WN_SIGNED,  /* scale * (int8_t)code */
};

struct wn_group {
    uint32_t codes[8];         /* a byte a value, in order */
    float scale[2], offset[2]; /* for each half of the group */
    bool halves;               /* false if both have the same */
    wn_coding coding;
    int centre;
};

static __device__ __align__(16) const uint64_t iq1_grid[] = {
#include "format/blocks/codebooks/iq1_grid.inc"
};
static __device__ __align__(16) const uint64_t iq2_xxs_grid[] = {
#include "format/blocks/codebooks/iq2_xxs_grid.inc"
};
static __device__ __align__(16) const uint64_t iq2_xs_grid[] = {
#include "format/blocks/codebooks/iq2_xs_grid.inc"
};
static __device__ __align__(16) const uint64_t iq2_s_grid[] = {
#include "format/blocks/codebooks/iq2_s_grid.inc"
};
static __device__ __align__(16) const uint32_t iq3_xxs_grid[] = {
#include "format/blocks/codebooks/iq3_xxs_grid.inc"
};
static __device__ __align__(16) const uint32_t iq3_s_grid[] = {
#include "format/blocks/codebooks/iq3_s_grid.inc"
};

/* An entry of IQ2_XXS's grid as eight nibbles, each 0, 1 or 2 for its magnitude, in zipped order. */
struct iq2_xxs_selectors {
    uint32_t entries[256] = {};
    constexpr iq2_xxs_selectors() {
        constexpr uint64_t grid[] = {
#include "format/blocks/codebooks/iq2_xxs_grid.inc"
        };
        for (int i = 0; i < 256 * 8; i++)
            entries[i / 8] |= (grid[i / 8] >> 8 * (i % 8 / 2 + i % 2 * 4) & 0xff) / 16 << 4 * (i % 8);
    }
};
static __device__ __align__(16) const iq2_xxs_selectors iq2_xxs_nibbles;

/* What kernels copy to shared memory. */
/* clang-format off */
#define WN_CODEBOOKS(X)                                                                   \
    X(IQ1_S, iq1_grid) X(IQ1_M, iq1_grid) X(IQ2_XXS, iq2_xxs_nibbles) X(IQ2_XS, iq2_xs_grid) \
    X(IQ2_S, iq2_s_grid) X(IQ3_XXS, iq3_xxs_grid) X(IQ3_S, iq3_s_grid)
/* clang-format on */

/* 0 for a type that has none. */
WN_INLINE constexpr int wn_codebook_bytes(int type) {
#define BYTES(name, grid) type == WN_##name ? (int)sizeof grid:
    return WN_CODEBOOKS(BYTES) 0;
#undef BYTES
}

WN_DEVICE const uint8_t *wn_codebook(int type) {
#define PLACE(name, grid) type == WN_##name ? (const uint8_t *)&grid:
    return WN_CODEBOOKS(PLACE) NULL;
#undef PLACE
}

/* From a codebook, or from its copy at an address in shared memory. */
template <typename T> WN_DEVICE T look_up(const void *codebook, uint32_t index) {
    return __ldg((const T *)codebook + index);
}

template <typename T> WN_DEVICE T look_up(unsigned codebook, uint32_t index) {
    return *(const T *)__cvta_shared_to_generic(codebook + index * (unsigned)sizeof(T));
}

/* A codebook of 256 words, with each once for every lane, so that no two lanes meet in a bank. */
struct wn_spread_book {
    unsigned address; /* of the lane's first */
};

template <typename T> WN_DEVICE T look_up(wn_spread_book codebook, uint32_t index) {
    return look_up<T>(codebook.address, index * WN_WARP);
}

/* The word that byte k of `indices` names. */
WN_DEVICE uint32_t look_up_byte(const void *codebook, uint32_t indices, int k) {
    return look_up<uint32_t>(codebook, indices >> 8 * k & 255);
}

WN_DEVICE uint32_t look_up_byte(unsigned codebook, uint32_t indices, int k, unsigned pitch = 4) {
    return look_up<uint32_t>(__dp4a(indices, pitch << 8 * k, codebook), 0);
}

WN_DEVICE uint32_t look_up_byte(wn_spread_book codebook, uint32_t indices, int k) {
    return look_up_byte(codebook.address, indices, k, 4 * WN_WARP);
}

/* ---- Reading fields ---- */

#define WN_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

WN_DEVICE constexpr uint32_t each_byte(uint32_t byte) {
    return byte * 0x01010101u;
}

WN_DEVICE uint32_t bits(uint32_t word, unsigned first, unsigned count) {
    return word >> first & ((1u << count) - 1);
}

WN_DEVICE uint32_t byte_of(uint32_t word, int index) {
    return __byte_perm(word, 0, 0x4440 + index);
}

/* __byte_perm without its masking of the selector, where a nibble of 8 or more spreads its byte's top bit. */
WN_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t word;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
    return word;
}

/* __funnelshift_r, which the compiler takes for volatile and so would repeat for each group. */
WN_DEVICE uint32_t funnel(uint32_t low, uint32_t high, unsigned shift) {
    uint32_t word;
    asm("shf.r.wrap.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(shift));
    return word;
}

/* One instruction for three operands, which the compiler splits if two are constants. TABLE is the result for a = 0xf0,
 * b = 0xcc and c = 0xaa. */
enum { CHOOSE = 0xe4, AND_OR = 0xea, AND_XOR = 0x6a, OR_XOR = 0x56 };
template <int TABLE> WN_DEVICE uint32_t logic(uint32_t a, uint32_t b, uint32_t c) {
    asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(a) : "r"(a), "r"(b), "r"(c), "n"(TABLE));
    return a;
}

/* d * (a byte of the word - bias), exactly, for a d from f16: as its second byte, the float 2^15 has room for it. */
WN_DEVICE float scaled_byte(float d, uint32_t word, unsigned index, int bias) {
    return fmaf(d, __uint_as_float(permute(word, 0x47000000, 0x7404 + 16 * index)), d * -(32768 + bias));
}

WN_DEVICE uint32_t read_u16(const void *field) {
    return *(const uint16_t *)field;
}

WN_DEVICE float read_f16(const void *field) {
    return __half2float(__ushort_as_half((uint16_t)read_u16(field)));
}

/* COUNT words from an address that is a multiple of ALIGN, each shifted down by up to 7 bits; what comes in at the top
 * is arbitrary. In global memory only aligned words that hold a wanted byte are touched; in shared memory, one more. */
template <int COUNT, int ALIGN> WN_DEVICE void read_words(uint32_t *words, const void *field, unsigned shift = 0) {
    if constexpr (ALIGN >= 4) {
        const uint32_t *aligned = (const uint32_t *)field;
        if constexpr (ALIGN == 16) {
            WN_EACH(i, COUNT / 4) {
                uint4 four = ((const uint4 *)field)[i];
                words[4 * i] = four.x, words[4 * i + 1] = four.y, words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
            }
        } else if constexpr (ALIGN == 8) {
            WN_EACH(i, COUNT / 2) {
                uint2 two = ((const uint2 *)field)[i];
                words[2 * i] = two.x, words[2 * i + 1] = two.y;
            }
        } else {
            WN_EACH(i, COUNT) words[i] = aligned[i];
        }
        WN_EACH(i, COUNT) words[i] >>= shift;
    } else {
        unsigned skew = (unsigned)(__isShared(field) ? __cvta_generic_to_shared(field) : (uintptr_t)field) % 4;
        const uint32_t *aligned = (const uint32_t *)((const uint8_t *)field - skew);
        uint32_t whole[COUNT + 1];
        WN_EACH(i, COUNT) whole[i] = aligned[i];
        whole[COUNT] = aligned[COUNT - (skew == 0 && !__isShared(field))];
        WN_EACH(i, COUNT) words[i] = funnel(whole[i], whole[i + 1], 8 * skew + shift);
    }
}

template <int ALIGN> WN_DEVICE uint32_t read_word(const void *field) {
    uint32_t word;
    read_words<1, ALIGN>(&word, field);
    return word;
}

/* ---- What several types share ---- */

WN_DEVICE void centred(wn_group *out, int centre, float first_scale, float second_scale) {
    out->coding = WN_CENTRED, out->centre = centre, out->halves = true;
    out->scale[0] = first_scale, out->scale[1] = second_scale;
    out->offset[0] = out->offset[1] = 0;
}

WN_DEVICE void centred(wn_group *out, int centre, float scale) {
    centred(out, centre, scale, scale);
    out->halves = false;
}

WN_DEVICE void affine(wn_group *out, int centre, float scale, float offset) {
    centred(out, centre, scale);
    out->coding = WN_AFFINE;
    out->offset[0] = out->offset[1] = offset;
}

WN_DEVICE void signed_codes(wn_group *out, float scale) {
    centred(out, 0, scale);
    out->coding = WN_SIGNED;
}

/* Bit i of a nibble becomes bit 0 of byte i. */
WN_DEVICE uint32_t spread_bits(uint32_t nibble) {
    return nibble * 0x00204081u & each_byte(1);
}

/* Codes from WIDTH bits of each of 32 bytes. */
template <int WIDTH, int ALIGN> WN_DEVICE void low_bits(wn_group *out, const uint8_t *bytes, unsigned first) {
    read_words<8, ALIGN>(out->codes, bytes, first);
    WN_EACH(i, 8) out->codes[i] &= each_byte((1 << WIDTH) - 1);
}

/* The same, put above the BELOW bits that the codes have. */
template <int WIDTH, int BELOW, int ALIGN>
WN_DEVICE void high_bits(wn_group *out, const uint8_t *bytes, unsigned first) {
    uint32_t words[8];
    read_words<8, ALIGN>(words, bytes);
    WN_EACH(i, 8) {
        out->codes[i] |= funnel(words[i], words[i], first - BELOW) & each_byte(((1 << WIDTH) - 1) << BELOW);
    }
}

template <int ALIGN> WN_DEVICE void split_nibbles(wn_group *out, const uint8_t *qs) {
    uint32_t words[4];
    read_words<4, ALIGN>(words, qs);
    WN_EACH(i, 8) out->codes[i] = words[i % 4] >> 4 * (i / 4) & each_byte(15);
}

WN_DEVICE void fifth_bits(wn_group *out, uint32_t qh) {
    WN_EACH(i, 8) out->codes[i] += spread_bits(bits(qh, 4 * i, 4)) << 4;
}

/* Split nibbles through a constant table, to which `bias` is added. A byte permute looks up four values among eight. */
template <int ALIGN> WN_DEVICE void look_up_nibbles(wn_group *out, const uint8_t *qs, const int8_t *values, int bias) {
    uint32_t words[4], table[4] = {};
    WN_EACH(i, 16) table[i / 4] |= (uint32_t)(uint8_t)(values[i] + bias) << 8 * (i % 4);
    read_words<4, ALIGN>(words, qs);
    WN_EACH(i, 4) {
        uint32_t low = words[i] & 0x77777777, upper = logic<AND_OR>(words[i] >> 1, 0x44444444, 0x32103210), found[2];
        WN_EACH(half, 2) {
            found[half] = permute(permute(table[0], table[1], low >> 16 * half),
                                  permute(table[2], table[3], low >> 16 * half), upper >> 16 * half);
        }
        out->codes[i] = __byte_perm(found[0], found[1], 0x6420);
        out->codes[i + 4] = __byte_perm(found[0], found[1], 0x7531);
    }
}

template <int ALIGN> WN_DEVICE void iq4_nibbles(wn_group *out, const uint8_t *qs, float scale) {
    const int8_t values[] = {
#include "format/blocks/codebooks/iq4_values.inc"
    };
    look_up_nibbles<ALIGN>(out, qs, values, 0);
    signed_codes(out, scale);
}

/* The 16 bytes that start Q4_K and Q5_K: d, dmin and the scales. */
WN_DEVICE void k_scales(wn_group *out, int centre, const void *block, unsigned g) {
    uint32_t head[4];
    read_words<4, 16>(head, block);
    uint32_t scales = g < 4 ? head[1] & each_byte(63) : (head[3] & each_byte(15)) | (head[1] >> 2 & each_byte(48));
    uint32_t minima = g < 4 ? head[2] & each_byte(63) : (head[3] >> 4 & each_byte(15)) | (head[2] >> 2 & each_byte(48));
    float2 d = wn_unpack_f16(head[0]);
    affine(out, centre, scaled_byte(d.x, scales, g % 4, 0), scaled_byte(-d.y, minima, g % 4, 0));
}

WN_DEVICE float odd_scale(float d, uint32_t s) {
    return d * (2 * s + 1);
}

/* Run k of the group, in eighths about 16. */
template <typename BOOK> WN_DEVICE void shifted_run(wn_group *out, int k, BOOK codebook, uint32_t index, bool minus) {
    uint64_t entry = look_up<uint64_t>(codebook, index);
    WN_EACH(i, 2) {
        uint32_t levels = ((uint32_t)(entry >> 32 * i) & each_byte(3)) ^ each_byte(2);
        out->codes[2 * k + i] = 8 * levels + (minus ? 0 - each_byte(1) : each_byte(1));
    }
}

enum { GRID_CENTRE = 64 };

/* Word i of the group, from four magnitudes and their signs: 64 - m is (64 + m) xor 127, plus 1. */
WN_DEVICE void signed_word(wn_group *out, int i, uint32_t magnitudes, uint32_t signs) {
    uint32_t minus = spread_bits(signs);
    out->codes[i] = logic<OR_XOR>(magnitudes, each_byte(GRID_CENTRE), minus * 127) + minus;
}

WN_DEVICE void signed_run(wn_group *out, int k, uint64_t magnitudes, uint32_t signs) {
    WN_EACH(i, 2) signed_word(out, 2 * k + i, (uint32_t)(magnitudes >> 32 * i), bits(signs, 4 * i, 4));
}

WN_DEVICE uint32_t with_parity(uint32_t seven_signs) {
    return seven_signs | __popc(seven_signs) << 7;
}

/* Run k of a group of IQ2_XXS, as nibbles in zipped order: the low bits pick a magnitude and the third the sign, so a
 * byte permute looks up four values. One multiplication spreads the seven stored signs; the eighth makes their number
 * even. */
template <typename BOOK> WN_DEVICE uint32_t iq2_xxs_picks(const uint32_t words[2], int k, BOOK nibbles) {
    uint32_t signs = bits(words[1], 7 * k, 7), spread = signs * 0x00810204 + (__popc(signs) << 30);
    return logic<AND_OR>(spread, 0x44444444, look_up_byte(nibbles, words[0], k));
}

WN_DEVICE float iq2_xxs_scale(const wn_block_iq2_xxs *block, const uint32_t words[2]) {
    return odd_scale(read_f16(&block->d) / 8, words[1] >> 28);
}

WN_DEVICE void nibble_scales(wn_group *out, float d, uint32_t scales) {
    centred(out, GRID_CENTRE, odd_scale(d, scales & 15), odd_scale(d, scales >> 4));
}

/* ---- The types: group g of block b ---- */

WN_DEVICE void wn_describe(wn_group *out, const wn_block_q2_0 *b, unsigned g) {
    uint32_t words[2];
    read_words<2, 2>(words, b->qs + 8 * g);
    WN_EACH(i, 8) {
        uint32_t four = byte_of(words[i / 4], i % 4);
        out->codes[i] = (four * 0x1001 | four * 0x40040) & each_byte(3);
    }
    centred(out, 1, read_f16(&b->d));
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_q4_0 *b, unsigned) {
    split_nibbles<2>(out, b->qs);
    centred(out, 8, read_f16(&b->d));
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_q4_1 *b, unsigned) {
    split_nibbles<4>(out, b->qs);
    affine(out, 8, read_f16(&b->d), read_f16(&b->m));
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_q5_0 *b, unsigned) {
    split_nibbles<2>(out, b->qs);
    fifth_bits(out, read_word<2>(&b->qh));
    centred(out, 16, read_f16(&b->d));
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_q5_1 *b, unsigned) {
    split_nibbles<8>(out, b->qs);
    fifth_bits(out, read_word<4>(&b->qh));
    affine(out, 16, read_f16(&b->d), read_f16(&b->m));
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_q8_0 *b, unsigned) {
    read_words<8, 2>(out->codes, b->qs);
    signed_codes(out, read_f16(&b->d));
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_iq4_nl *b, unsigned) {
    iq4_nibbles<2>(out, b->qs, read_f16(&b->d));
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_mxfp4 *b, unsigned) {
    const int8_t values[] = {
#include "format/blocks/codebooks/mxfp4_values.inc"
    };
    look_up_nibbles<1>(out, b->qs, values, 16);
    centred(out, 16, __uint_as_float(wn_mxfp4_scale_bits(b->e)));
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_q2_k *b, unsigned g) {
    low_bits<2, 4>(out, b->qs + 32 * (g / 4), 2 * (g % 4));
    uint32_t scales = read_u16(b->scales + 2 * g);
    affine(out, 2, 0, 0);
    out->halves = true;
    WN_EACH(half, 2) {
        out->scale[half] = read_f16(&b->d) * bits(scales, 8 * half, 4);
        out->offset[half] = -read_f16(&b->dmin) * bits(scales, 8 * half + 4, 4);
    }
}

WN_DEVICE void q3_k_scales(wn_group *out, const wn_block_q3_k *b, unsigned g, float d) {
    uint32_t words[3];
    read_words<3, 2>(words, b->scales);
    uint32_t scales =
        ((g & 2 ? words[1] : words[0]) >> (g & 4) & each_byte(15)) + 16 * (words[2] >> (g & 6) & each_byte(3));
    centred(out, 4, scaled_byte(d, scales, g % 2 * 2, 32), scaled_byte(d, scales, g % 2 * 2 + 1, 32));
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_q3_k *b, unsigned g) {
    low_bits<2, 2>(out, b->qs + 32 * (g / 4), 2 * (g % 4));
    high_bits<1, 2, 2>(out, b->qh, g);
    q3_k_scales(out, b, g, read_f16(&b->d));
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_q4_k *b, unsigned g) {
    low_bits<4, 16>(out, b->qs + 32 * (g / 2), 4 * (g % 2));
    k_scales(out, 8, b, g);
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_q5_k *b, unsigned g) {
    low_bits<4, 16>(out, b->qs + 32 * (g / 2), 4 * (g % 2));
    high_bits<1, 4, 16>(out, b->qh, g);
    k_scales(out, 16, b, g);
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_q6_k *b, unsigned g) {
    low_bits<4, 2>(out, b->qs + 64 * (g / 4) + 32 * (g % 2), 4 * (g / 2 % 2));
    high_bits<2, 4, 2>(out, b->qh + 32 * (g / 4), 2 * (g % 4));
    centred(out, 32, read_f16(&b->d) * b->scales[2 * g], read_f16(&b->d) * b->scales[2 * g + 1]);
}

template <typename BOOK = const void *>
WN_DEVICE void wn_describe(wn_group *out, const wn_block_iq1_s *b, unsigned g, BOOK codebook = iq1_grid) {
    uint32_t qs = read_word<2>(b->qs + 4 * g), qh = read_u16(b->qh + g);
    WN_EACH(k, 4) shifted_run(out, k, codebook, byte_of(qs, k) | bits(qh, 3 * k, 3) << 8, qh >> 15);
    centred(out, 16, odd_scale(read_f16(&b->d) / 8, bits(qh, 12, 3)));
}

template <typename BOOK = const void *>
WN_DEVICE void wn_describe(wn_group *out, const wn_block_iq1_m *b, unsigned g, BOOK codebook = iq1_grid) {
    uint32_t qs = read_word<4>(b->qs + 4 * g), qh = read_u16(b->qh + 2 * g);
    WN_EACH(k, 4) shifted_run(out, k, codebook, byte_of(qs, k) | bits(qh, 4 * k, 3) << 8, bits(qh, 4 * k + 3, 1));
    uint32_t scales = read_u16(b->scales + g / 2) >> 6 * (g % 2);
    float d = __half2float(__ushort_as_half(wn_iq1_m_d(b))) / 8;
    centred(out, 16, odd_scale(d, scales & 7), odd_scale(d, bits(scales, 3, 3)));
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_iq2_xxs *b, unsigned g) {
    uint32_t words[2];
    read_words<2, 2>(words, &b->groups[g]);
    WN_EACH(k, 4) {
        signed_run(out, k, look_up<uint64_t>(iq2_xxs_grid, byte_of(words[0], k)),
                   with_parity(bits(words[1], 7 * k, 7)));
    }
    centred(out, GRID_CENTRE, iq2_xxs_scale(b, words));
}

template <typename BOOK = const void *>
WN_DEVICE void wn_describe(wn_group *out, const wn_block_iq2_xs *b, unsigned g, BOOK codebook = iq2_xs_grid) {
    WN_EACH(k, 4) {
        uint32_t q = read_u16(b->qs + 4 * g + k);
        signed_run(out, k, look_up<uint64_t>(codebook, q & 511), with_parity(q >> 9));
    }
    nibble_scales(out, read_f16(&b->d) / 8, b->scales[g]);
}

template <typename BOOK = const void *>
WN_DEVICE void wn_describe(wn_group *out, const wn_block_iq2_s *b, unsigned g, BOOK codebook = iq2_s_grid) {
    uint32_t qs = read_word<2>(b->qs + 4 * g), signs = read_word<2>(b->signs + 4 * g), qh = b->qh[g];
    WN_EACH(k, 4)
    signed_run(out, k, look_up<uint64_t>(codebook, byte_of(qs, k) | bits(qh, 2 * k, 2) << 8), signs >> 8 * k);
    nibble_scales(out, read_f16(&b->d) / 8, b->scales[g]);
}

template <typename BOOK = const void *>
WN_DEVICE void wn_describe(wn_group *out, const wn_block_iq3_xxs *b, unsigned g, BOOK codebook = iq3_xxs_grid) {
    uint32_t qs[2], signs_scale = read_word<2>(b->signs_scale + g);
    read_words<2, 2>(qs, b->qs + 8 * g);
    WN_EACH(i, 8) {
        uint32_t signs = with_parity(bits(signs_scale, 7 * (i / 2), 7));
        signed_word(out, i, look_up_byte(codebook, qs[i / 4], i % 4), bits(signs, 4 * (i % 2), 4));
    }
    centred(out, GRID_CENTRE, odd_scale(read_f16(&b->d) / 4, signs_scale >> 28));
}

template <typename BOOK = const void *>
WN_DEVICE void wn_describe(wn_group *out, const wn_block_iq3_s *b, unsigned g, BOOK codebook = iq3_s_grid) {
    uint32_t qs[2], signs = read_word<2>(b->signs + 4 * g), qh = b->qh[g];
    read_words<2, 2>(qs, b->qs + 8 * g);
    WN_EACH(i, 8) { /* the magnitudes are odd, so that an xor alone negates them */
        uint32_t index = permute(qs[i / 4], spread_bits(bits(qh, i / 4 * 4, 4)), 0xcc40 + 0x11 * (i % 4));
        uint32_t minus = spread_bits(byte_of(signs >> 4 * (i % 2) & each_byte(15), i / 2));
        out->codes[i] = logic<OR_XOR>(look_up<uint32_t>(codebook, index), each_byte(GRID_CENTRE), minus * 126);
    }
    centred(out, GRID_CENTRE, odd_scale(read_f16(&b->d), bits(b->scales[g / 2], 4 * (g % 2), 4)));
}

WN_DEVICE void wn_describe(wn_group *out, const wn_block_iq4_xs *b, unsigned g) {
    uint32_t head[2];
    read_words<2, 8>(head, b);
    int scale = bits(head[1], 4 * g, 4) | bits(head[0], 16 + 2 * g, 2) << 4;
    iq4_nibbles<8>(out, b->qs + 16 * g, wn_unpack_f16(head[0]).x * (scale - 32));
}

#endif
