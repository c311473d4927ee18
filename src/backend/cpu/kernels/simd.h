/* The vectors that the kernels are written in. Plain arithmetic is the compiler's own; the few things that it cannot
 * say well come from one header for each architecture, and simd_portable.h says what each of them means. */
#ifndef WN_BACKEND_CPU_SIMD_H
#define WN_BACKEND_CPU_SIMD_H

#include <string.h>

#include "backend/cpu/kernels/kernels.h"

/* The build sets WN_ISA, which ends the name of each function that a file exports: wn_fill_tiles_avx2. */
#define WN_JOIN(name, isa) name##_##isa
#define WN_EXPAND_JOIN(name, isa) WN_JOIN(name, isa)
#define FOR_ISA(name) WN_EXPAND_JOIN(name, WN_ISA)
wn_fill_kernels_fn FOR_ISA(wn_fill_blocks), FOR_ISA(wn_fill_q2_0), FOR_ISA(wn_fill_tiles), FOR_ISA(wn_fill_floats),
    FOR_ISA(wn_fill_vectors), FOR_ISA(wn_fill_rounding), FOR_ISA(wn_fill_scores), FOR_ISA(wn_fill_mixers),
    FOR_ISA(wn_fill_bf16);

/* Kernels are specialised by calling such functions with constants. */
#define INLINE static inline __attribute__((always_inline))
#ifdef WN_NO_UNROLLING
#define UNROLL
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

#if defined(WN_SIMD_X86) && defined(__AVX512F__)
#define LANES 16
#elif defined(WN_SIMD_X86)
#define LANES 8
#else
#define LANES 4
#endif

/* The machine's widest vectors. */
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

/* A group's 32 codes, and one number for each group of a span. */
typedef uint8_t bytes32 __attribute__((vector_size(32)));
typedef uint16_t words16 __attribute__((vector_size(32)));
typedef uint64_t longs4 __attribute__((vector_size(32)));
typedef int32_t ints8 __attribute__((vector_size(32)));
typedef float floats8 __attribute__((vector_size(32)));
typedef uint16_t words8 __attribute__((vector_size(16)));

/* A value of any type, at any address. */
#define UNALIGNED(type)                         \
    struct __attribute__((packed, may_alias)) { \
        type value;                             \
    }
#define DEFINE_ACCESS(type, load, store)                \
    typedef UNALIGNED(type) unaligned_##type;           \
    INLINE type load(const void *from) {                \
        return ((const unaligned_##type *)from)->value; \
    }                                                   \
    INLINE void store(void *to, type value) {           \
        ((unaligned_##type *)to)->value = value;        \
    }
DEFINE_ACCESS(floats, load, store)
DEFINE_ACCESS(ints, load_ints, store_ints)
DEFINE_ACCESS(bytes32, load_bytes, store_bytes)
DEFINE_ACCESS(floats8, load8, store8)
DEFINE_ACCESS(words8, load_words, store_words)
DEFINE_ACCESS(uint16_t, load_u16, store_u16)
DEFINE_ACCESS(uint32_t, load_u32, store_u32)
DEFINE_ACCESS(uint64_t, load_u64, store_u64)

INLINE floats splat(float value) {
    return value - (floats){0};
}

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE floats clamped(floats v, float low, float high) {
    return choose(v > high, splat(high), choose(v < low, splat(low), v));
}

#if defined(WN_SIMD_X86)
#include "backend/cpu/kernels/simd_x86.h"
#elif defined(WN_SIMD_NEON)
#include "backend/cpu/kernels/simd_neon.h"
#else
#include "backend/cpu/kernels/simd_portable.h"
#endif

enum { PANEL = PANEL_VECTORS * LANES, GROUP_VECTORS = WN_GROUP / LANES };

/* A panel's words: the codes, scales and offsets of a wn_weight_span, for each lane. */
INLINE const ints *panel_words(const ints *span, size_t offset) {
    return span + offset / 4 * PANEL_VECTORS;
}

INLINE const ints *panel_scales(const ints *span, size_t group, size_t half) {
    return panel_words(span, WN_SPAN + 4 * (half * 2 * WN_SPAN_GROUPS + group));
}

INLINE const ints *panel_offsets(const ints *scales) {
    return panel_words(scales, sizeof(float) * WN_SPAN_GROUPS);
}

INLINE floats load_int8(const void *from) {
    return __builtin_convertvector(load_codes(from), floats);
}

/* Runs TILE(n) over `count` inputs, the largest tiles first; `done` counts those behind. */
#define OVER_TILES(TILE, largest, count)                                  \
    int done = 0;                                                         \
    for (; done + (largest) <= (count); done += (largest)) TILE(largest); \
    if ((largest) > 4 && done + 4 <= (count)) TILE(4), done += 4;         \
    if (done + 2 <= (count)) TILE(2), done += 2;                          \
    if (done < (count)) TILE(1)

INLINE void prefetch_ahead(const uint8_t *from, size_t bytes) {
    enum { CACHE_LINE = 64 };
    UNROLL for (size_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(from + WN_STREAM_AHEAD + at);
}

/* Adding this to a float below 2^22 rounds it to an integer, which is then in the low bits of the sum. */
#define ROUNDER 0x1.8p23f

/* Within 2 ulp. Zero below -87, where results would be subnormal, and level above 87, where reciprocals would be. */
INLINE floats exponential(floats x) {
    ints vanishes = x < -87.0f;
    x = choose(x > 87.0f, splat(87), x);
    floats shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER + 127)), twos = shifted - (ROUNDER + 127);
    floats r = multiply_add(twos, splat(2.12194440e-4f), multiply_add(twos, splat(-0.693359375f), x));
    floats series = splat(1.38146132e-3f);
    series = multiply_add(series, r, splat(8.36871007e-3f));
    series = multiply_add(series, r, splat(4.16683874e-2f));
    series = multiply_add(series, r, splat(0.166665207f));
    series = multiply_add(series, r, splat(0.499999935f));
    series = multiply_add(series, r, splat(1));
    series = multiply_add(series, r, splat(1));
    return (floats)(~vanishes & (ints)(series * (floats)(((ints)shifted & 255) << 23)));
}

INLINE floats sigmoid(floats x) {
    return 1.0f / (1.0f + exponential(-x));
}

#endif
