/* Small definitions that every layer shares, CUDA code included. */
#ifndef WN_BASE_COMMON_H
#define WN_BASE_COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define WN_BEGIN_C extern "C" {
#define WN_END_C }
#else
#define WN_BEGIN_C
#define WN_END_C
#endif

/* A header's function that kernels may call too. */
#ifdef __CUDACC__
#define WN_INLINE static inline __host__ __device__
#else
#define WN_INLINE static inline
#endif

#define WN_PRINTF(text, first) __attribute__((format(printf, text, first)))
#define WN_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define WN_MIN(a, b) ((a) < (b) ? (a) : (b))
#define WN_MAX(a, b) ((a) > (b) ? (a) : (b))
#define WN_CEIL_DIV(value, unit) (((value) + (unit)-1) / (unit))
#define WN_ROUND_UP(value, unit) (WN_CEIL_DIV(value, unit) * (unit))

#endif
