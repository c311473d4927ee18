/* How a thin product is divided among blocks and warps. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_PLAN_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_PLAN_CUH

#include "backend/cuda/matrix/products.cuh"

enum {
    WN_TILE_ROWS = 8,
    WN_TEAM = 4,
    WN_WIDE_TEAM = 8,
    WN_THIN_WORKERS = 15, /* warps; one more fetches the weights */
    WN_THIN_THREADS = (WN_THIN_WORKERS + 1) * WN_WARP,
    WN_THIN_MOST_SLOTS = 8,
    WN_THIN_MOST_ROOM = 252,      /* as in wn_thin_dealing */
    WN_INPUT_PIECE = 8 * WN_WARP, /* the columns that a warp stages at once */

    /* Shared memory starts with two signals for each slot of the ring, then each warp's work, and the sums. */
    WN_THIN_PARKED = 2 * WN_THIN_MOST_SLOTS * 8,
    WN_THIN_SUMS = WN_THIN_PARKED + (WN_THIN_WORKERS + 1) * 64,
};

/* How a team's inputs lie in shared memory. The last two are int8 in the order in which a type unpacks soonest:
 * each 16 values transposed as a square, for Q2_0; the halves of each 8 interleaved, for IQ2_XXS. */
enum wn_input_format : uint8_t { WN_INPUT_F32, WN_INPUT_BF16, WN_INPUT_INT8, WN_INPUT_WOVEN, WN_INPUT_ZIPPED };

WN_INLINE constexpr wn_input_format wn_input_format_of(int type) {
    if (type == WN_F32 || type == WN_F16 || type == WN_BF16) return WN_INPUT_BF16;
    return type == WN_Q2_0 ? WN_INPUT_WOVEN : type == WN_IQ2_XXS ? WN_INPUT_ZIPPED : WN_INPUT_INT8;
}

/* Float inputs lie member after member. In int8 they lie group after group: each member's 32 codes, then the members'
 * scales, their sums, and the sums of their first halves. Sums are of the rounded values. */
WN_INLINE constexpr unsigned wn_group_bytes(unsigned team) {
    return WN_ROUND_UP(team * (WN_GROUP + 3 * (unsigned)sizeof(float)), 16);
}

/* Each four groups are padded, so that a row's four lanes read from different banks however many groups each has. */
WN_INLINE constexpr unsigned wn_group_place(wn_input_format format, int team, unsigned group) {
    return format == WN_INPUT_F32    ? group * 4 * WN_GROUP
           : format == WN_INPUT_BF16 ? group * 2 * WN_GROUP
                                     : group * wn_group_bytes(team) + group / 4 * 16;
}

/* The lean kernel has teams of one, and chunks only for types that leave it the registers; the long one has
 * them for all. The wide one takes a whole multiprocessor, and inputs that are already narrow. All three give the same
 * bytes as the general one. */
enum wn_thin_form : uint8_t { WN_THIN_LEAN, WN_THIN_LONG, WN_THIN_GENERAL, WN_THIN_PRECISE, WN_THIN_WIDE };

/* The members whose int8 inputs lie side by side. */
WN_INLINE constexpr int wn_team_of(wn_thin_form form) {
    return form == WN_THIN_GENERAL || form == WN_THIN_PRECISE ? WN_TEAM : 1;
}

WN_INLINE constexpr bool wn_lean_chunks(int type) {
    return type == WN_F32 || type == WN_F16 || type == WN_BF16 || type == WN_Q8_0 || type == WN_MXFP4;
}

/* A lane unpacks this many adjacent groups at once, since they share bytes. Those of four lanes make a "stride". */
WN_INLINE constexpr int wn_lane_groups(int type, int block_groups) {
    return type == WN_Q2_K || type == WN_Q3_K || type == WN_Q6_K ? 4 : block_groups > 1 ? 2 : 1;
}

/* The dynamic shared memory that a block may take; its kernel declares a little more. */
static inline int wn_most_shared(const wn_cuda *cuda) {
    return (int)cuda->shared_limit - 512;
}

/* Where there is enough, this leaves room for a block of the next kernel. */
static inline int wn_usual_shared(const wn_cuda *cuda) {
    int half = (int)wn_over_half_shared(cuda);
    return half < 80 << 10 ? wn_most_shared(cuda) : half - (3 << 10);
}

/* Loops are named by their types; this one takes a number that no type has. */
enum { WN_PAIRED_Q8_0 = WN_Q8_0 + 1 };

/* One matrix of a launch. */
struct wn_thin_weights {
    wn_matrix matrix;
    wn_input_format format;
    uint8_t lane_groups, lane_shift; /* 1 << lane_shift lanes share a packed block */
    uint8_t loop;
    uint16_t chunk_strides; /* of a warp */
    int chunk_bytes;        /* of a row */
    int pitch;              /* of rows in the ring; with none, they lie as they do in the matrix */
};

/* The blocks of one matrix, or of a pair. */
struct wn_thin_part {
    wn_thin_weights weights;
    int bundles, longer; /* each block has `bundles`, and the first `longer` one more */
    uint8_t bundle;      /* tiles */
    uint8_t splits;      /* warps that share a tile */
    uint8_t per_stage;   /* bundles */
    uint8_t slots;       /* of the ring */
    uint8_t twins;       /* 1 if a warp takes two tiles at once */
    uint16_t chunks;
    uint16_t pieces; /* of a member's staged inputs, which end with zeros */
    int input_pitch; /* of members, if they are floats or the kernel is wide */
    int run_bytes;   /* a slot has a run of tiles for each place in the bundle */
};

/* For a launch whose blocks get their work on the device. */
struct wn_thin_dealing {
    int bundles;           /* of an expert */
    int room;              /* a block's sums hold so many bundles of one member */
    float speeds[WN_TEAM]; /* of teams by their size, against the smallest */
};

/* After the sums come the codebooks, the inputs and the ring. */
struct wn_thin_plan {
    int cols, rows, teams;
    int layers; /* of the grid, which only the job tells apart */
    int blocks; /* for each team and layer: the parts', then the extra ones */
    int grid;   /* blocks past those repeat the first ones, so that no multiprocessor is empty */
    uint8_t team_shift;
    bool paired, bulk_copies;
    bool unhurried; /* unpacking takes much longer than fetching */
    wn_thin_form form;
    int pace;                          /* clock cycles for each 256 bytes that a block fetches */
    int pieces;                        /* the most of any part */
    int codebooks[2], inputs[2], ring; /* offsets; the second is for the second of a pair */
    int shared_bytes;
    wn_thin_dealing dealing;

    int ends[WN_MAX_PRODUCTS];           /* of each part's blocks */
    wn_thin_part parts[WN_MAX_PRODUCTS]; /* the second of a pair has `weights` alone */
};

/* Of the members that lie together. */
WN_INLINE int wn_input_bytes(wn_input_format format, int pieces, int together = 1) {
    return wn_group_place(format, together, pieces * (WN_INPUT_PIECE / WN_GROUP));
}

WN_INLINE int wn_rows_together(wn_thin_form form, wn_input_format format) {
    return format >= WN_INPUT_INT8 ? wn_team_of(form) : 1;
}

/* A result's sums lie side by side, padded with zeros to a multiple of four. */
WN_INLINE int wn_sum_pitch(const wn_thin_part *part) {
    return WN_ROUND_UP(part->splits, 4) * (int)sizeof(float);
}

/* What a launch is for. Tiles come in `bundle`s that must share a block. If `paired`, the first two matrices make one
 * part, whose bundle is a tile of each instead. The launch has `repeats` layers. */
struct wn_thin_shape {
    const wn_matrix *matrices;
    int count, cols, bundle, repeats;
    bool paired, precise;
    bool accumulates;
    bool routed;     /* instead, repeats are a row's choices. Teams of them are dealt blocks on the device */
    bool narrowable; /* its inputs can be narrowed beforehand */
    bool shifted;    /* blocks read `cols` from any multiple of `cols` */
    int extra_bytes; /* if not 0, each member has an extra block, which needs so much shared memory */
};

/* Fails the back end if one row's inputs do not fit in shared memory. */
wn_thin_plan wn_thin_make_plan(const wn_step *step, wn_thin_shape shape);

#endif
