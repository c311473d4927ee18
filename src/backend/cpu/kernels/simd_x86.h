/* The primitives of simd_portable.h on AVX2 and AVX-512, with or without VNNI. Included by simd.h alone. Unpacking,
 * and products with a single row, wait on memory and stay at 256 bits. */
#include <immintrin.h>

#if LANES == 16
#define WIDE(name) _mm512_##name
typedef __m512i wide;
enum { PANEL_VECTORS = 2, CODE_TILE = 8, FLOAT_TILE = 8 };
#else
#define WIDE(name) _mm256_##name
typedef __m256i wide;
enum { PANEL_VECTORS = 2, CODE_TILE = 4, FLOAT_TILE = 6 };
#endif

#if defined(__AVX512VNNI__)
#define DOT_256 _mm256_dpbusd_epi32
enum { SIGNED_BIAS = 128 };
#elif defined(__AVXVNNI__)
#define DOT_256 _mm256_dpbusd_avx_epi32
enum { SIGNED_BIAS = 128 };
#else
#define SUMS_IN_PAIRS
enum { SIGNED_BIAS = 0 };
#endif

INLINE __m128i load_128(const void *from) {
    return _mm_loadu_si128(from);
}

/* ---- Floats ---- */

INLINE floats multiply_add(floats a, floats b, floats c) {
    return WIDE(fmadd_ps)(a, b, c);
}

INLINE floats larger(floats a, floats b) {
    return WIDE(max_ps)(a, b);
}

INLINE float half_to_float(uint16_t half) {
    return _cvtsh_ss(half);
}

#if LANES == 16
INLINE __m256 fold(floats v) {
    return _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
}

INLINE __m256i load_half_vector(const void *from) {
    return _mm256_loadu_si256(from);
}

INLINE ints load_codes(const void *from) {
    return (ints)_mm512_cvtepi8_epi32(load_128(from));
}

INLINE bool any_lane(ints mask) {
    return _mm512_movepi32_mask((__m512i)mask) != 0;
}

INLINE void store_f16(uint16_t *to, floats v) {
    store_bytes(to, (bytes32)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
#else
INLINE __m256 fold(floats v) {
    return v;
}

INLINE __m128i load_half_vector(const void *from) {
    return load_128(from);
}

INLINE ints load_codes(const void *from) {
    return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

INLINE bool any_lane(ints mask) {
    return _mm256_movemask_ps((__m256)mask) != 0;
}

INLINE void store_f16(uint16_t *to, floats v) {
    store_words(to, (words8)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
#endif

INLINE floats load_f16(const uint8_t *from) {
    return WIDE(cvtph_ps)(load_half_vector(from));
}

INLINE floats load_bf16(const uint8_t *from) {
    return (floats)WIDE(slli_epi32)(WIDE(cvtepu16_epi32)(load_half_vector(from)), 16);
}

INLINE __m128 fold_again(__m256 v) {
    return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
}

INLINE float row_total(__m256 v) {
    __m128 four = fold_again(v), two = four + _mm_movehl_ps(four, four);
    return (two + _mm_movehdup_ps(two))[0];
}

INLINE float sum_lanes(floats v) {
    return row_total(fold(v));
}

INLINE void sum_lanes_of_four(const floats v[4], float *out) {
    __m256 a = fold(v[0]), b = fold(v[1]), c = fold(v[2]), d = fold(v[3]);
    __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    _mm_storeu_ps(out, fold_again(_mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee)));
}

/* The loads pair row i with row i + 4, so that no shuffle crosses the halves of a vector. */
enum { SQUARE = 8 };
INLINE void transpose_square(const uint8_t *from, size_t from_stride, uint8_t *to, size_t to_stride) {
    UNROLL for (size_t half = 0; half < 2; half++, from += 16, to += 4 * to_stride) {
        __m256i r[4];
        UNROLL for (size_t i = 0; i < 4; i++) r[i] =
            _mm256_set_m128i(load_128(from + (i + 4) * from_stride), load_128(from + i * from_stride));
        __m256i a = _mm256_unpacklo_epi32(r[0], r[1]), b = _mm256_unpacklo_epi32(r[2], r[3]);
        __m256i c = _mm256_unpackhi_epi32(r[0], r[1]), d = _mm256_unpackhi_epi32(r[2], r[3]);
        store_bytes(to, (bytes32)_mm256_unpacklo_epi64(a, b));
        store_bytes(to + to_stride, (bytes32)_mm256_unpackhi_epi64(a, b));
        store_bytes(to + 2 * to_stride, (bytes32)_mm256_unpacklo_epi64(c, d));
        store_bytes(to + 3 * to_stride, (bytes32)_mm256_unpackhi_epi64(c, d));
    }
}

/* ---- Rounding activations ---- */

/* Compared as integers, NaN is the largest. */
INLINE float group_magnitude(const float *values) {
    __m256i most = _mm256_setzero_si256();
    UNROLL for (int i = 0; i < WN_GROUP; i += 8) most =
        _mm256_max_epi32(most, (__m256i)((ints8)load8(values + i) & 0x7fffffff));
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(most), _mm256_extracti128_si256(most, 1));
    __m128i two = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
    return ((__m128)_mm_max_epi32(two, _mm_shuffle_epi32(two, 0xb1)))[0];
}

INLINE void round_group(const float *values, float factor, int8_t *codes, int sums[2]) {
    __m256i v[4];
    UNROLL for (size_t i = 0; i < 4; i++) v[i] = _mm256_cvtps_epi32(load8(values + 8 * i) * factor);
    __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
    packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    store_bytes(codes, (bytes32)packed);
    ints8 eights = (ints8)_mm256_sad_epu8((__m256i)((bytes32)packed ^ 128), _mm256_setzero_si256());
    sums[0] = eights[0] + eights[2] - 16 * 128;
    sums[1] = eights[4] + eights[6] - 16 * 128;
}

/* ---- Unpacking weights ---- */

INLINE ints8 widen_bytes(uint64_t bytes) {
    return (ints8)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)bytes));
}

INLINE ints8 widen_words(words8 words) {
    return (ints8)_mm256_cvtepu16_epi32((__m128i)words);
}

INLINE floats8 to_floats8(ints8 v) {
    return _mm256_cvtepi32_ps((__m256i)v);
}

INLINE floats8 gather_halves(const uint8_t *const from[8]) {
    __m128i halves = _mm_cvtsi32_si128(load_u16(from[0]));
#define INSERT_HALF(i) halves = _mm_insert_epi16(halves, load_u16(from[i]), i)
    INSERT_HALF(1), INSERT_HALF(2), INSERT_HALF(3), INSERT_HALF(4), INSERT_HALF(5), INSERT_HALF(6), INSERT_HALF(7);
    return _mm256_cvtph_ps(halves);
}

/* No shifts by a count for each lane, here or below: the first Zen takes four cycles over one. */
INLINE bytes32 split_nibbles(const uint8_t *from) {
    __m128i packed = load_128(from);
    return (bytes32)_mm256_set_m128i(_mm_srli_epi16(packed, 4), packed) & 15;
}

INLINE bytes32 shuffle(bytes32 table, bytes32 indices) {
    return (bytes32)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

INLINE bytes32 split_pairs(const uint8_t *from) {
    ints8 spread = (ints8)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
    spread |= spread << 12;
    return (bytes32)(spread | spread << 6) & 3;
}

INLINE bytes32 split_bits(uint32_t bits) {
#if LANES == 16
    return (bytes32)_mm256_movm_epi8(bits);
#else
    bytes32 masks = (bytes32)_mm256_set1_epi64x((long long)0x8040201008040201u);
    bytes32 sources = (bytes32)((longs4){0, 1, 2, 3} * 0x0101010101010101u);
    return (bytes32)((shuffle((bytes32)_mm256_set1_epi32((int)bits), sources) & masks) == masks);
#endif
}

INLINE ints load_blocks(const uint8_t *const from[LANES / 4], size_t offset) {
    __m256i low = _mm256_set_m128i(load_128(from[1] + offset), load_128(from[0] + offset));
#if LANES == 16
    __m256i high = _mm256_set_m128i(load_128(from[3] + offset), load_128(from[2] + offset));
    return (ints)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
#else
    return (ints)low;
#endif
}

INLINE __m128i two_block_scales(const uint8_t *const from[2]) {
    __m128i both = _mm_insert_epi16(_mm_cvtsi32_si128((int)load_u32(from[0])), load_u16(from[1]), 1);
    return _mm_shuffle_epi8(both, _mm_set_epi64x(0x0302030203020302, 0x0100010001000100));
}

INLINE floats load_block_scales(const uint8_t *const from[LANES / 4]) {
#if LANES == 16
    return _mm512_cvtph_ps(_mm256_set_m128i(two_block_scales(from + 2), two_block_scales(from)));
#else
    return _mm256_cvtph_ps(two_block_scales(from));
#endif
}

INLINE bytes32 look_up(const int8_t table[16], bytes32 nibbles) {
    return shuffle((bytes32)_mm256_broadcastsi128_si256(load_128(table)), nibbles);
}

/* ---- Products of codes ---- */

/* Keeps the compiler from reordering a chain of sums into more registers than there are. */
INLINE ints pinned(wide sums) {
    __asm__("" : "+v"(sums));
    return (ints)sums;
}

#ifdef SUMS_IN_PAIRS
/* Without VNNI, products come in pairs of 16 bits. Small codes can add up there for a while, which is cheaper. */
INLINE ints add_pairs(ints pairs, ints weights, ints inputs) {
    return pinned(WIDE(add_epi16)((wide)pairs, WIDE(maddubs_epi16)((wide)weights, (wide)inputs)));
}

INLINE ints widen_pairs(ints pairs) {
    return (ints)WIDE(madd_epi16)((wide)pairs, WIDE(set1_epi16)(1));
}

/* One side must be unsigned, and 128 * 127 * 2 just fits: so a signed weight hands its sign to the input. */
INLINE ints dot_lanes(ints sums, ints weights, ints inputs, bool is_signed) {
    wide w = (wide)weights, x = (wide)inputs;
    if (is_signed) {
#if LANES == 16
        x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
#else
        x = _mm256_sign_epi8(x, w);
#endif
        w = WIDE(abs_epi8)(w);
    }
    return pinned((wide)(sums + widen_pairs((ints)WIDE(maddubs_epi16)(w, x))));
}

INLINE __m256i dot_group(__m256i w, __m256i x, bool is_signed) {
    __m256i pairs =
        is_signed ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)) : _mm256_maddubs_epi16(w, x);
    return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
#else
INLINE ints dot_lanes(ints sums, ints weights, ints inputs, bool is_signed) {
    (void)is_signed;
#if LANES == 16
    return pinned(_mm512_dpbusd_epi32((wide)sums, (wide)weights, (wide)inputs));
#else
    return pinned(DOT_256((wide)sums, (wide)weights, (wide)inputs));
#endif
}

INLINE __m256i dot_group(__m256i w, __m256i x, bool is_signed) {
    (void)is_signed;
    return DOT_256(_mm256_setzero_si256(), w, x);
}
#endif

typedef floats8 row_sum;

INLINE row_sum add_group(row_sum sum, bytes32 weights, const int8_t *inputs, wn_coding coding, const float *scale) {
    __m256 scales = coding.halved ? _mm256_set_m128(_mm_set1_ps(scale[WN_SPAN_GROUPS]), _mm_set1_ps(*scale))
                                  : _mm256_set1_ps(*scale);
    __m256i products = dot_group((__m256i)weights, (__m256i)load_bytes(inputs), coding.top == WN_SIGNED_CODES);
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps(products), scales, sum);
}

INLINE row_sum add_products(row_sum sum, floats8 a, const float *b) {
    return _mm256_fmadd_ps(a, load8(b), sum);
}
