/* Counter-based random numbers: a draw is a pure function of a seed and an index, so any thread can make any part. */
#ifndef WN_BASE_RANDOM_H
#define WN_BASE_RANDOM_H

#include <stdint.h>

/* The index-th output of SplitMix64. Also derives one seed from another. */
static inline uint64_t wn_random(uint64_t seed, uint64_t index) {
    uint64_t z = seed + (index + 1) * 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

/* Uniform on [0, 1). */
static inline double wn_random_uniform(uint64_t seed, uint64_t index) {
    return (double)(wn_random(seed, index) >> 11) * 0x1p-53;
}

/* Mean 0 and variance 1, and close to normal: the sum of four uniform draws. */
static inline float wn_random_normal(uint64_t seed, uint64_t index) {
    uint64_t bits = wn_random(seed, index);
    int32_t sum = (int32_t)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
    return (float)(sum - 2 * 0xffff) * (1.7320508f / 65536);
}

#endif
