/* What the files of this folder share. docs/cuda-products.md tells how they fit together. */
#ifndef WN_BACKEND_CUDA_MATRIX_PRODUCTS_CUH
#define WN_BACKEND_CUDA_MATRIX_PRODUCTS_CUH

#include "backend/cuda/matrix/unpack.cuh"
#include "backend/cuda/mixers.cuh"

struct wn_cuda_matrix {
    struct cublasLtContext *library;
    bool prompt_products, warpgroups, bulk_copies, held_hyper, wide_products, small_products, solo_experts, kits,
        narrow_outputs;
    int pace; /* as in wn_thin_plan; 0 where nothing is fetched early */
};

/* ---- The ops ---- */

void wn_cuda_embed(const wn_step *step, const wn_embed_op *op);
void wn_cuda_project(const wn_step *step, const wn_project_op *op);
void wn_cuda_feed_forward(const wn_step *step, const wn_feed_forward_op *op);
void wn_cuda_hyper_write(const wn_step *step, const wn_hyper_write_op *op);
void wn_cuda_hyper_read(const wn_step *step, const wn_hyper_read_op *op);
void wn_cuda_manifold_write(const wn_step *step, const wn_manifold_write_op *op);
void wn_cuda_manifold_read(const wn_step *step, const wn_manifold_read_op *op);
void wn_cuda_route(const wn_step *step, const wn_route_op *op);
void wn_cuda_experts(const wn_step *step, const wn_experts_op *op);
void wn_cuda_sum_experts(const wn_step *step, const wn_sum_experts_op *op);
bool wn_cuda_measure(wn_backend *backend, wn_ceilings *ceilings, winnow_error *error);

/* ---- matrix.cu ---- */

/* Fails the back end if the weight is not aligned as kernels need. An absent weight has no rows. */
wn_matrix wn_matrix_of(const wn_step *step, const wn_weight *weight);
wn_matrix wn_optional_matrix_of(const wn_step *step, const wn_weight *weight);

/* The shared memory for `bytes` of a row, copied in aligned 16s. An odd number of them spreads rows over the banks. */
WN_INLINE constexpr int wn_staged_pitch(int block_bytes, int bytes) {
    return (WN_CEIL_DIV(bytes + (block_bytes % 16 ? 15 : 0), 16) | 1) * 16;
}

/* Whether a step's products go to the kernels for many rows, dense.cu and grouped.cu, rather than the thin ones. */
enum { WN_THIN_PROMPT_ROWS = 16 };
bool wn_step_is_wide(const wn_step *step);

/* The rehearsal of a wide step also makes room for the longest thin one. */
#define WN_THIN_OR_WIDE(step, op, thin, wide)                    \
    do {                                                         \
        wn_step shorter = *(step);                               \
        shorter.rows = WN_THIN_PROMPT_ROWS;                      \
        bool is_wide = wn_step_is_wide(step);                    \
        if (is_wide && shorter.scratch_peak) thin(&shorter, op); \
        (is_wide ? wide : thin)(step, op);                       \
    } while (0)

/* Runs the op for as many rows at a time as make at most so many choices. */
static inline void wn_in_windows(const wn_step *caller, const wn_experts_op *op, int choices,
                                 void (*run)(wn_step step, const wn_experts_op *window)) {
    wn_step step = *caller;
    for (size_t first = 0; first < (size_t)caller->rows; first += step.rows) {
        step.rows = WN_MIN(caller->rows - (int)first, choices / op->used);
        wn_experts_op window = *op;
        window.x = wn_ref_at(op->x, first * op->gate.cols * sizeof(float));
        window.choices = wn_ref_at(op->choices, first * op->used * sizeof(int32_t));
        window.out = wn_ref_at(op->out, first * op->used * op->down.rows * sizeof(float));
        run(step, &window);
    }
}

/* ---- thin.cu: a few rows, or any number in float32 ---- */

void wn_thin_project(const wn_step *step, const wn_project_op *op);
void wn_thin_project_f32(const wn_step *step, const wn_project_op *op);
void wn_thin_feed_forward(const wn_step *step, const wn_feed_forward_op *op);
void wn_thin_route(const wn_step *step, const wn_route_op *op, float *logits); /* with its shared expert */
void wn_thin_experts(const wn_step *step, const wn_experts_op *op);
void wn_thin_hyper_read(const wn_step *step, const wn_hyper_read_op *op);

/* ---- solo.cu: the experts of a few rows, where a block has room for many whole tiles ---- */

bool wn_experts_go_solo(const wn_step *step, const wn_experts_op *op);
void wn_solo_experts(const wn_step *step, const wn_experts_op *op);

/* ---- held_hyper.cu: the same read, with bf16 weights that wait in registers ---- */

bool wn_hyper_fits_registers(const wn_step *step, const wn_hyper_read_op *op);
void wn_held_hyper_read(const wn_step *step, const wn_hyper_read_op *op);

/* ---- dense.cu: many rows of bf16, through cuBLASLt ---- */

enum {
    WN_DENSE_WORKSPACE = 16 << 20,
    WN_DENSE_UNIT = 8, /* the library's best kernels need a multiple of this many outputs */
};

enum wn_dense_result { WN_WRITE_F32, WN_ADD_F32, WN_WRITE_BF16 };

/* The activations of a product. Strides count values. */
struct wn_dense_ends {
    const uint16_t *x;
    int cols;
    void *out;
    size_t out_stride;
    wn_dense_result result;
    size_t x_stride; /* optional */
};

void wn_dense_open(wn_cuda *cuda);
void wn_dense_close(wn_cuda *cuda);

/* out[rows][outputs] = x[rows][cols] . weights[outputs][cols] */
void wn_dense_multiply(wn_cuda *cuda, wn_dense_ends ends, int rows, const uint16_t *weights, int outputs,
                       size_t weight_stride, void *workspace);

/* The step's rows of x as bf16, in scratch taken from the step. */
uint16_t *wn_dense_narrow(wn_step *step, const float *x, int cols);

struct wn_bf16_matrix {
    const uint16_t *data;
    size_t stride;
};

/* The matrix itself if it is bf16, and otherwise a whole copy in scratch taken from the step. */
wn_bf16_matrix wn_dense_unpack(wn_step *step, const wn_matrix *matrix, int cols);

/* The product with `count` matrices, one above the other. If there are several, a row of `out` needs room for
 * arbitrary values up to a whole WN_DENSE_UNIT. */
void wn_dense_project(const wn_step *step, const wn_matrix *stack, int count, wn_dense_ends ends);

/* ---- grouped.cu: many rows, sorted by expert ---- */

/* Whether this build has the wgmma kernel for this GPU. */
bool wn_has_grouped_warpgroups(wn_cuda *cuda);

/* Whether the outputs are bf16. */
bool wn_narrows_outputs(const wn_step *step, bool only_summed);

void wn_grouped_experts(const wn_step *step, const wn_experts_op *op);

/* ---- Device helpers ---- */

enum { WN_ELEMENT_THREADS = 256 };

/* For kernels that give each thread one of `count` items. */
static inline wn_grid wn_grid_over(size_t count) {
    return wn_grid((unsigned)WN_CEIL_DIV(count, WN_ELEMENT_THREADS), WN_ELEMENT_THREADS);
}

WN_DEVICE size_t wn_item(void) {
    return (size_t)blockIdx.x * WN_ELEMENT_THREADS + threadIdx.x;
}

/* Predicated on the first operand. Left to itself, the compiler works out each stored value behind a
 * branch of its own. */
#define WN_IF_WANTED(instruction) "{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %0, 0;\n@wanted " instruction ";\n}"

/* sum + share * y, rounded twice as the reference does. */
WN_DEVICE float4 wn_add_share(float4 sum, float share, float4 y) {
    return make_float4(sum.x + __fmul_rn(share, y.x), sum.y + __fmul_rn(share, y.y), sum.z + __fmul_rn(share, y.z),
                       sum.w + __fmul_rn(share, y.w));
}

/* Exact below 2^20, in a tenth of a division's instructions. */
template <typename T> WN_DEVICE T wn_quotient(T count, T by) {
    return (T)__fdividef(count + 0.5f, by);
}

/* An op's limit as wn_gated takes it. */
static inline float wn_limit_of(float limit) {
    return limit > 0 ? limit : INFINITY;
}

WN_DEVICE float at_most(float value, float limit) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
}

WN_DEVICE float wn_gated(float gate, float up, float limit) {
    return wn_silu(at_most(gate, limit)) * copysignf(at_most(fabsf(up), limit), up);
}

WN_DEVICE float4 wn_silu4(float4 a) {
    return make_float4(wn_silu(a.x), wn_silu(a.y), wn_silu(a.z), wn_silu(a.w));
}

#endif
