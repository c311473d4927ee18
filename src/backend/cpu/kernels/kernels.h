/* The table of small single-threaded kernels that the CPU's ops are made of. The sources beside this file are
 * compiled once for each instruction set, over simd.h, and each fills its part of the table. */
#ifndef WN_BACKEND_CPU_KERNELS_H
#define WN_BACKEND_CPU_KERNELS_H

#include "backend/ops.h"

enum {
    WN_GROUP = 32, /* activations that share a scale */
    WN_SPAN = 256, /* values in the largest block: what the kernels unpack at a time */
    WN_SPAN_GROUPS = WN_SPAN / WN_GROUP,
    WN_MAX_PANEL = 32,
    WN_SLAB = 64,           /* products leave their results as [inputs][WN_SLAB] */
    WN_STREAM_AHEAD = 4096, /* bytes that a stream of weights covers in a few hundred cycles */
    WN_QUAD = 4,            /* rows that `dot_floats` takes together */
};

/* A span of activations in 8 bits: value = scale * code. Groups past the end of a row are all zeros. */
typedef struct wn_input_span {
    _Alignas(64) int8_t codes[WN_SPAN];
    float scales[WN_SPAN_GROUPS];
    float sums[WN_SPAN_GROUPS];         /* of the rounded values */
    float half_sums[2][WN_SPAN_GROUPS]; /* the same, for the first and the last 16 of each group */
} wn_input_span;

/* A span of weights, whatever their type: value = scale * code + offset. */
typedef struct wn_weight_span {
    _Alignas(64) uint8_t codes[WN_SPAN];
    struct {
        float scales[WN_SPAN_GROUPS], offsets[WN_SPAN_GROUPS];
    } halves[2]; /* the second is used only by a `halved` coding */
} wn_weight_span;

enum { WN_SPAN_WORDS = sizeof(wn_weight_span) / 4, WN_SIGNED_CODES = 0 };

typedef struct wn_coding {
    int top;     /* the largest code, below 128; or WN_SIGNED_CODES for any int8, with no offset */
    bool halved; /* each 16 values have their own scale and offset */
} wn_coding;

/* out[i] = row i . x */
typedef void wn_dot_rows_fn(const void *rows, size_t row_bytes, int count, const wn_input_span *x, int cols,
                            float *out);

typedef struct wn_block_kernels {
    wn_coding coding;
    void (*unpack)(const void *blocks, int cols, wn_weight_span *spans);
    wn_dot_rows_fn *dot;
    bool shares_unpacking; /* several inputs go through `dot_unpacked`, which gives the bytes of `dot` */
} wn_block_kernels;

/* out[i] (+)= sum over k < depth of rows[i][first + k * step] * panel[k] */
typedef struct wn_float_tile {
    const float *const *rows;
    int count, depth;
    size_t first, step;
    const float *panel;
    float *out;
    size_t out_stride;
    bool accumulate;
} wn_float_tile;

/* out[i * WN_SLAB + lane] += sum over k < depth of rows[i * stride + k] * panel[k / 2][lane][k % 2] */
typedef struct wn_bf16_tile {
    const uint16_t *rows;
    size_t stride;
    int count, depth;
    const void *panel;
    float *out;
} wn_bf16_tile;

/* Rows stored as floats, anywhere in memory. Reading row j also prefetches as much from ahead[j]. */
typedef struct wn_float_rows {
    wn_type type;
    int count, cols;
    const void *const *at, *const *ahead; /* filled to a multiple of WN_QUAD */
} wn_float_rows;

/* A softmax in progress, for a panel of queries. */
typedef struct wn_softmax_panel {
    _Alignas(64) int32_t positions[WN_MAX_PANEL]; /* a query sees no later cell */
    float most[WN_MAX_PANEL], total[WN_MAX_PANEL];
} wn_softmax_panel;

/* Rows of the gated delta rule, for WN_GROUP columns of one head's matrix. */
typedef struct wn_delta_strip {
    float *matrix;                       /* [dim][WN_GROUP] */
    const float *q, *k, *v;              /* [rows][dim], with `v` at the strip's first column */
    const float *decay, *beta, *overlap; /* [rows]; overlap = q . k */
    float *out;                          /* [rows][dim], as `v` */
    int rows, dim;
} wn_delta_strip;

typedef struct wn_gated_slot {
    const float *values, *gates, *biases;
} wn_gated_slot;

/* Counts of values are multiples of 32 unless said. Floats are stored as WN_F32, WN_F16 or WN_BF16. */
typedef struct wn_cpu_kernels {
    /* A panel is this many rows, transposed so that each has a lane: [32-bit words][panel]. */
    int panel;

    /* blocks.c and q2_0.c */
    wn_block_kernels blocks[WN_TYPE_LIMIT];
    /* out[i * WN_SLAB] = the row . x[i] */
    void (*dot_unpacked)(wn_coding coding, const wn_weight_span *row, const wn_input_span *const *x, int inputs,
                         int cols, float *out);
    void (*expand)(wn_coding coding, const wn_weight_span *span, int count, float *values);

    /* tiles.c */
    void (*transpose)(const void *rows, size_t row_bytes, int words, void *panel); /* words: a multiple of 8 */
    /* out[i] += the panel's rows . `cols` values of x[i], from span `first` */
    void (*code_tile)(wn_coding coding, const void *panel, const wn_input_span *const *x, int inputs, int first,
                      int cols, float *out);
    void (*float_tile)(const wn_float_tile *tile);

    /* bf16.c; and the product, which only a level with matrix units has */
    void (*narrow_bf16)(const float *values, int count, uint16_t *narrowed, uint16_t *rests); /* those if not NULL */
    void (*expand_panel)(wn_coding coding, const void *span, int cols, void *pairs); /* one span of a panel of codes */
    void (*bf16_tile)(const wn_bf16_tile *tile);

    /* floats.c */
    void (*widen)(wn_type type, const void *stored, int count, float *values);
    void (*narrow)(const float *values, int count, uint16_t *halves);                           /* to f16, saturating */
    void (*widen_codes)(const int8_t *codes, const uint16_t *scales, int count, float *values); /* an int8 cache's */
    void (*narrow_codes)(const float *values, int count, int8_t *codes, uint16_t *scales);
    /* out[i][j] = x[i] . row j */
    void (*dot_floats)(const wn_float_rows *rows, const float *const *x, int inputs, float *out);
    /* out[i] += sum over j of shares[i][j] * row j, with shares [inputs][WN_SLAB] and out [inputs][cols]; not BF16 */
    void (*mix_floats)(const wn_float_rows *rows, const float *shares, int inputs, float *out);

    /* vectors.c */
    void (*quantize)(const float *values, int first, int count, int cols, wn_input_span *row);
    float (*dot)(const float *a, const float *b, int count);
    void (*scale)(const float *x, const float *gain, float factor, int count, float *out); /* gain may be NULL */
    void (*add_scaled)(const float *x, float factor, int count, float *out);               /* any count */
    void (*clamp)(float low, float high, int count, float *x);                             /* leaves NaN as it is */
    void (*gate)(const float *x, const float *gates, bool silu, int count, float *out);    /* x * (sigmoid or silu) */
    /* silu(sum over taps of weights[tap] * inputs[tap]), with weights [taps][count] */
    void (*convolve)(const float *const *inputs, const float *weights, int taps, int count, float *out);
    void (*angles)(int position, const float *frequencies, int pairs, float *cosines, float *sines); /* any count */
    void (*rotate)(const float *cosines, const float *sines, int pairs, bool adjacent, float *head);

    /* rounding.c */
    void (*pack_latent)(const wn_latent_format *format, const float *values, uint8_t *packed);
    void (*unpack_latent)(const wn_latent_format *format, const uint8_t *packed, float *values);

    /* scores.c */
    /* out[j] = sum over i of weights[i] * relu(products[i][j]), for j < WN_SLAB; no `weights` means ones */
    void (*sum_positive)(const float *products, const float *weights, int count, float *out);
    void (*keep_larger)(const float *x, int count, float *out);
    /* Lists where x >= bar, for any count. Returns how many there are, or more than `room` if they do not fit. */
    int (*find_at_least)(const float *x, int count, float bar, int room, int32_t *places);
    /* Where the best `top` are, ascending, for any count above that. The lower index wins a tie. */
    void (*select_top)(const float *scores, int count, int top, int32_t *chosen);

    /* mixers.c */
    /* Raises *most to the largest of up to WN_SLAB scores, turns each into exp(score - *most), and sums them. */
    float (*soften)(float *scores, int count, float *most);
    /* The same for scores [cells][panel], from position `first`; rescales the sums so far, [dim][panel], to match. */
    void (*soften_panel)(wn_softmax_panel *state, float *scores, int first, int cells, float *sums, int dim);
    void (*delta_rule)(const wn_delta_strip *strip);
    /* Channel by channel, the slots' values under the softmax of gates + biases. */
    void (*blend_slots)(const wn_gated_slot *slots, int count, int dim, float *out);
    /* One row of wn_manifold_write_op. */
    void (*mix_streams)(const float *mixing, const float *y, int streams, int width, float *residual);
} wn_cpu_kernels;

/* Defined by table.c, for the instruction sets of the build's architecture. */
typedef void wn_fill_kernels_fn(wn_cpu_kernels *kernels);
wn_fill_kernels_fn wn_fill_kernels_portable, wn_fill_kernels_neon, wn_fill_kernels_neon_dot, wn_fill_kernels_avx2,
    wn_fill_kernels_avx2_vnni, wn_fill_kernels_avx512, wn_fill_kernels_avx512_vnni;

#endif
