#include "backend/cpu/levels.h"

#include <stddef.h>

#if defined(__x86_64__)
#include <cpuid.h>

#include "backend/cpu/amx.h"

enum { AVX2 = 1, AVX512 = 2, AVX_VNNI = 4, AVX512_VNNI = 8, AMX = 16, BELOW_AMX = AVX2 | AVX512 | AVX512_VNNI };

const wn_switch wn_cpu_switches[] = {
    {"avx2", "AVX2 kernels, and all above them"},
    {"avx512", "AVX-512 kernels"},
    {"vnni", "8-bit dot product instructions, in AVX2 and AVX-512"},
    {"amx", "matrix units, for prompts"},
    {0},
};

static const wn_cpu_level levels[] = {
    {"AMX", BELOW_AMX | AMX, wn_fill_kernels_amx},
    {"AVX-512 VNNI", AVX2 | AVX512 | AVX512_VNNI, wn_fill_kernels_avx512_vnni},
    {"AVX-512", AVX2 | AVX512, wn_fill_kernels_avx512},
    {"AVX2 VNNI", AVX2 | AVX_VNNI, wn_fill_kernels_avx2_vnni},
    {"AVX2", AVX2, wn_fill_kernels_avx2},
    {"portable", 0, wn_fill_kernels_portable},
};

/* The compiler's checks also ask whether the system saves the registers. Not all compilers know F16C and AVX-VNNI. */
static unsigned usable_features(const wn_backend_options *options) {
    unsigned a, b, c, d, features = 0;
    bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2"))
        features |= AVX2;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        features |= AVX512;
    if (__builtin_cpu_supports("avx512vnni")) features |= AVX512_VNNI;
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1u << 4)) features |= AVX_VNNI;

    if (wn_switched_off(options, "avx2")) features &= ~AVX2;
    if (wn_switched_off(options, "avx512")) features &= ~AVX512;
    if (wn_switched_off(options, "vnni")) features &= ~(AVX_VNNI | AVX512_VNNI);
    if (!(BELOW_AMX & ~features) && !wn_switched_off(options, "amx") && wn_amx_claim()) features |= AMX;
    return features;
}

#elif defined(__aarch64__)
#ifdef __linux__
#include <sys/auxv.h>
#endif

enum { NEON = 1, DOT = 2 };

const wn_switch wn_cpu_switches[] = {
    {"neon", "NEON kernels"},
    {"dotprod", "NEON's 8-bit dot product instructions"},
    {0},
};

static const wn_cpu_level levels[] = {
    {"NEON with dot product", NEON | DOT, wn_fill_kernels_neon_dot},
    {"NEON", NEON, wn_fill_kernels_neon},
    {"portable", 0, wn_fill_kernels_portable},
};

static bool has_dot_product(void) {
#if defined(__APPLE__)
    return true; /* as every Arm Mac has */
#elif defined(__linux__)
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
    return false;
#endif
}

static unsigned usable_features(const wn_backend_options *options) {
    return (wn_switched_off(options, "neon") ? 0 : NEON) |
           (has_dot_product() && !wn_switched_off(options, "dotprod") ? DOT : 0);
}

#else
const wn_switch wn_cpu_switches[] = {{0}};

static const wn_cpu_level levels[] = {{"portable", 0, wn_fill_kernels_portable}};

static unsigned usable_features(const wn_backend_options *options) {
    (void)options;
    return 0;
}
#endif

const wn_cpu_level *wn_cpu_best_level(const wn_backend_options *options) {
    unsigned features = usable_features(options);
    const wn_cpu_level *level = levels;
    while (level->needs & ~features) level++;
    return level;
}
