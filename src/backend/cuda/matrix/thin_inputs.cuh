/* How the thin kernel's inputs are narrowed: by each block into its shared memory, or once for all blocks. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_INPUTS_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_INPUTS_CUH

#include "backend/cuda/matrix/thin_plan.cuh"

struct wn_eight {
    float4 low, high;
};

WN_DEVICE float larger_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
    return a;
}

WN_DEVICE float largest_of(float4 a) {
    return larger_or_nan(larger_or_nan(a.x, a.y), larger_or_nan(a.z, a.w));
}

/* Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits. */
WN_DEVICE uint32_t round_to_bytes(float4 a, float factor) {
    const float magic = 12582912;
    uint32_t low = permute(__float_as_uint(fmaf(a.x, factor, magic)), __float_as_uint(fmaf(a.y, factor, magic)), 0x40);
    uint32_t high = permute(__float_as_uint(fmaf(a.z, factor, magic)), __float_as_uint(fmaf(a.w, factor, magic)), 0x40);
    return permute(low, high, 0x5410);
}

WN_DEVICE bool wn_is_int8(wn_input_format format) {
    return format >= WN_INPUT_INT8;
}

/* Where, within its group, a lane's eight values go. Four adjacent lanes hold a group. */
WN_DEVICE unsigned wn_lane_offset(wn_input_format format) {
    unsigned t = threadIdx.x % 4;
    return format == WN_INPUT_WOVEN ? t / 2 * 16 + t % 2 * 2
                                    : t * (wn_is_int8(format)        ? 8
                                           : format == WN_INPUT_BF16 ? 16
                                                                     : 32);
}

/* Returns the group's scale, sum and first half's sum, for the first of its lanes. */
WN_DEVICE float3 store_int8(wn_input_format format, uint8_t *place, wn_eight values) {
    float largest = larger_or_nan(largest_of(values.low), largest_of(values.high)), inverse;
    WN_EACH(i, 2) largest = larger_or_nan(largest, __shfl_xor_sync(WN_ALL_LANES, largest, 1 << i));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(fmaxf(largest, 1e-30f)));
    float factor = 127 * inverse, scale = largest * (1.0f / 127);
    uint2 codes = make_uint2(round_to_bytes(values.low, factor), round_to_bytes(values.high, factor));
    int half = __dp4a((int)codes.x, 0x01010101, __dp4a((int)codes.y, 0x01010101, 0));
    half += __shfl_xor_sync(WN_ALL_LANES, half, 1);
    int other = __shfl_xor_sync(WN_ALL_LANES, half, 2);
    bool plain = format == WN_INPUT_INT8;
    codes = make_uint2(permute(codes.x, codes.y, plain ? 0x3210 : 0x5140),
                       permute(codes.x, codes.y, plain ? 0x7654 : 0x7362));
    if (format != WN_INPUT_WOVEN) *(uint2 *)place = codes;
    WN_EACH(i, 4) {
        if (format == WN_INPUT_WOVEN)
            ((uint16_t *)place)[2 * i] = (uint16_t)((i < 2 ? codes.x : codes.y) >> 16 * (i % 2));
    }
    return {scale, scale * (half + other), scale * half};
}

/* The same, with the summary, for one member of so many that lie together. */
WN_DEVICE void wn_store_member(wn_input_format format, uint8_t *codes, float *summary, unsigned together,
                               wn_eight values) {
    float3 of = store_int8(format, codes, values);
    if (threadIdx.x % 4 == 0) summary[0] = of.x, summary[together] = of.y, summary[2 * together] = of.z;
}

/* A whole warp stores adjacent eights of the first MEMBERS. `place` is the first member's. */
template <bool PRECISE, int TEAM, int MEMBERS>
WN_DEVICE void wn_store_inputs(wn_input_format format, uint8_t *place, unsigned pitch, const wn_eight values[MEMBERS]) {
    if (PRECISE) {
        WN_EACH(i, MEMBERS) * (wn_eight *)(place + i * pitch) = values[i];
    } else if (format == WN_INPUT_BF16) {
        WN_EACH(i, MEMBERS) { /* in the order that multiply_floats needs */
            uint2 low = wn_pack_bf16(values[i].low), high = wn_pack_bf16(values[i].high);
            *(uint4 *)(place + i * pitch) = make_uint4(low.x, high.x, low.y, high.y);
        }
    } else {
        float3 s[TEAM] = {};
        WN_EACH(i, MEMBERS) s[i] = store_int8(format, place + i * WN_GROUP, values[i]);
        float4 *summary = (float4 *)(place + TEAM * WN_GROUP);
        if (threadIdx.x % 4) return;
        if constexpr (TEAM == 1) {
            *summary = {s[0].x, s[0].y, s[0].z};
        } else {
            summary[0] = {s[0].x, s[1].x, s[2].x, s[3].x}, summary[1] = {s[0].y, s[1].y, s[2].y, s[3].y};
            summary[2] = {s[0].z, s[1].z, s[2].z, s[3].z};
        }
    }
}

WN_DEVICE wn_eight wn_load8(const float *from) {
    return {wn_load4(from), wn_load4(from + 4)};
}

/* From a warp whose lanes have N adjacent values each, to one whose lanes have eight. Further lanes repeat the first.
 */
template <int N> WN_DEVICE wn_eight wn_gather_eight(const float own[N]) {
    float all[8];
    WN_EACH(i, 8) all[i] = __shfl_sync(WN_ALL_LANES, own[i % N], (8 * wn_lane() + i) / N);
    return {{all[0], all[1], all[2], all[3]}, {all[4], all[5], all[6], all[7]}};
}

/* A copy of x: in one of the int8 formats, run after run of rows that lie together; in bf16; both; or, all zeros, none.
 * A rehearsal has no pointers, so the host tells by `columns`. */
struct wn_narrowed {
    uint8_t *codes, *floats;
    wn_input_format format;
    unsigned together;
    unsigned columns; /* of a row, which has each layer's in whole pieces */
};

static inline const uint8_t *wn_narrowed_in(const wn_narrowed &copy, wn_input_format format) {
    return format < WN_INPUT_INT8 ? copy.floats : copy.codes;
}

/* For a whole warp, of which each four lanes have a group's eights. */
WN_DEVICE void wn_store_narrowed(const wn_narrowed &copy, unsigned row, unsigned column, wn_eight values) {
    if (copy.floats)
        wn_store_inputs<false, 1, 1>(WN_INPUT_BF16, copy.floats + 2 * (row * copy.columns + column), 0, &values);
    if (!copy.codes) return;
    unsigned member = row & (copy.together - 1), run = copy.together > 1 ? row / WN_TEAM : row;
    uint8_t *group =
        copy.codes + wn_group_place(WN_INPUT_INT8, copy.together, (run * copy.columns + column) / WN_GROUP);
    wn_store_member(copy.format, group + member * WN_GROUP + wn_lane_offset(copy.format),
                    (float *)(group + copy.together * WN_GROUP) + member, copy.together, values);
}

/* Takes scratch for a copy that serves every part of the plan. There is none if they need several int8 formats, or no
 * int8, or if the form or a row's length does not suit. */
wn_narrowed wn_take_narrowed(wn_step *step, const wn_thin_plan *plan);

/* Narrows x into scratch, laid out as a block's inputs are, and gives each part's copy. Parts of the same format share
 * one. */
void wn_thin_narrow(wn_step *step, const wn_thin_plan *plan, const float *x, const uint8_t *copies[WN_MAX_PRODUCTS]);

#endif
