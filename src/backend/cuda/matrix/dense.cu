/* Products of many rows with one matrix: it is unpacked to bf16, a slab at a time, for cuBLASLt. */
#include <cublasLt.h>

#include "backend/cuda/matrix/products.cuh"

enum { SLAB_VALUES = 32 << 20, SLAB_ROW_UNIT = 256 };

static bool check(wn_cuda *cuda, cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS) return true;
    wn_backend_fail(&cuda->backend, status == CUBLAS_STATUS_ALLOC_FAILED ? WINNOW_ERROR_MEMORY : WINNOW_ERROR_DEVICE,
                    "cuBLASLt failed: %s", cublasLtGetStatusString(status));
    return false;
}

void wn_dense_open(wn_cuda *cuda) {
    check(cuda, cublasLtCreate(&cuda->matrix->library));
}

void wn_dense_close(wn_cuda *cuda) {
    if (cuda->matrix->library) cublasLtDestroy(cuda->matrix->library);
}

static uint32_t alignment_of(const void *pointer) {
    return 1u << __builtin_ctz((uint32_t)(uintptr_t)pointer | WN_ALIGN);
}

/* The library counts in columns, so it is asked for the transpose: weights . x^T. */
void wn_dense_multiply(wn_cuda *cuda, wn_dense_ends ends, int rows, const uint16_t *weights, int outputs,
                       size_t weight_stride, void *workspace) {
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t a, b, c;
    cublasLtMatmulPreferenceOpaque_t wishes;
    cublasLtMatmulHeuristicResult_t best;
    cublasLtHandle_t library = cuda->matrix->library;
    cudaDataType out_type = ends.result == WN_WRITE_BF16 ? CUDA_R_16BF : CUDA_R_32F;
    int32_t transposed = CUBLAS_OP_T;
    uint64_t workspace_bytes = WN_DENSE_WORKSPACE;
    uint32_t reduction = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* in float32, and in a fixed order */
    uint32_t a_alignment = alignment_of(weights), b_alignment = alignment_of(ends.x),
             c_alignment = alignment_of(ends.out);
    float one = 1, kept = ends.result == WN_ADD_F32;
    int found = 0;
#define WISH(name, value) \
    check(cuda, cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_##name, &value, sizeof value))
    bool ready =
        check(cuda, cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F)) &&
        check(cuda, cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, 4)) &&
        check(cuda, cublasLtMatrixLayoutInit(&a, CUDA_R_16BF, ends.cols, outputs, weight_stride)) &&
        check(cuda,
              cublasLtMatrixLayoutInit(&b, CUDA_R_16BF, ends.cols, rows, ends.x_stride ? ends.x_stride : ends.cols)) &&
        check(cuda, cublasLtMatrixLayoutInit(&c, out_type, outputs, rows, ends.out_stride)) &&
        check(cuda, cublasLtMatmulPreferenceInit(&wishes)) && WISH(MAX_WORKSPACE_BYTES, workspace_bytes) &&
        WISH(REDUCTION_SCHEME_MASK, reduction) && WISH(MIN_ALIGNMENT_A_BYTES, a_alignment) &&
        WISH(MIN_ALIGNMENT_B_BYTES, b_alignment) && WISH(MIN_ALIGNMENT_C_BYTES, c_alignment) &&
        WISH(MIN_ALIGNMENT_D_BYTES, c_alignment) &&
        check(cuda, cublasLtMatmulAlgoGetHeuristic(library, &product, &a, &b, &c, &c, &wishes, 1, &best, &found)) &&
        check(cuda, found ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED);
#undef WISH
    if (ready)
        check(cuda, cublasLtMatmul(library, &product, &one, weights, &a, ends.x, &b, &kept, ends.out, &c, ends.out, &c,
                                   &best.algo, workspace, workspace_bytes, cuda->stream));
}

/* A thread for every 8 values. */
static __global__ void narrow(const float *x, uint16_t *out, size_t count) {
    wn_kernel_begin();
    size_t at = 8 * wn_item();
    if (at >= count) return;
    uint2 low = wn_pack_bf16(wn_load4(x + at)), high = wn_pack_bf16(wn_load4(x + at + 4));
    *(uint4 *)(out + at) = make_uint4(low.x, low.y, high.x, high.y);
}

uint16_t *wn_dense_narrow(wn_step *step, const float *x, int cols) {
    size_t count = (size_t)step->rows * cols;
    uint16_t *out = (uint16_t *)wn_scratch_take(step, count * sizeof *out);
    if (wn_step_proceed(step)) WN_LAUNCH(wn_cuda_of(step->backend), wn_grid_over(count / 8), narrow, x, out, count);
    return out;
}

/* A thread for each group. A warp turns its groups over in shared memory, to write whole lines. */
static __global__ void unpack_rows(wn_matrix matrix, unsigned groups, uint16_t *out) {
    __shared__ uint4 turned[WN_ELEMENT_THREADS][5]; /* one spare, against bank conflicts */
    unsigned count = matrix.rows * groups, item = min((unsigned)wn_item(), count - 1), lane = threadIdx.x % WN_WARP;
    const uint8_t *row = matrix.data + (size_t)(item / groups) * matrix.row_bytes;
    uint32_t pairs[16] = {};
    switch (matrix.type) {
#define UNPACK(name, id, values, bytes) \
    case WN_##name: wn_unpack_bf16<WN_##name>(row, item % groups, pairs); break;
        WN_WEIGHT_TYPES(UNPACK)
#undef UNPACK
    }
    WN_EACH(i, 4)
    turned[threadIdx.x][i] = make_uint4(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]);
    __syncwarp();
    wn_kernel_begin();
    WN_EACH(i, 4) {
        unsigned from = 8 * i + lane / 4;
        size_t group = wn_item() - lane + from;
        if (group < count) ((uint4 *)out)[4 * group + lane % 4] = turned[threadIdx.x - lane + from][lane % 4];
    }
}

/* Rows `first` to `first + rows` of a stack. */
static void unpack_slab(wn_cuda *cuda, const wn_matrix *stack, int count, int first, int rows, int cols,
                        uint16_t *slab) {
    for (int i = 0, top = 0; i < count; top += stack[i++].rows) {
        int from = WN_MAX(first, top);
        wn_matrix piece = stack[i];
        piece.rows = WN_MIN(first + rows, top + piece.rows) - from;
        if (piece.rows <= 0) continue;
        piece.data += (size_t)(from - top) * piece.row_bytes;
        WN_LAUNCH(cuda, wn_grid_over((size_t)piece.rows * cols / WN_GROUP), unpack_rows, piece, cols / WN_GROUP,
                  slab + (size_t)(from - first) * cols);
    }
}

wn_bf16_matrix wn_dense_unpack(wn_step *step, const wn_matrix *matrix, int cols) {
    if (matrix->type == WN_BF16) return {(const uint16_t *)matrix->data, matrix->row_bytes / 2};
    uint16_t *copy = (uint16_t *)wn_scratch_take(step, (size_t)matrix->rows * cols * sizeof *copy);
    if (wn_step_proceed(step)) unpack_slab(wn_cuda_of(step->backend), matrix, 1, 0, matrix->rows, cols, copy);
    return {copy, (size_t)cols};
}

void wn_dense_project(const wn_step *caller, const wn_matrix *stack, int count, wn_dense_ends ends) {
    wn_step step = *caller;
    int outputs = 0;
    for (int i = 0; i < count; i++) outputs += stack[i].rows;
    bool in_place = stack[0].type == WN_BF16 && stack[0].rows == outputs;
    if (!in_place && count > 1) outputs = WN_ROUND_UP(outputs, WN_DENSE_UNIT);
    int slab_rows = WN_MIN(outputs, WN_MAX(SLAB_VALUES / ends.cols / SLAB_ROW_UNIT, 1) * SLAB_ROW_UNIT);
    void *workspace = wn_scratch_take(&step, WN_DENSE_WORKSPACE);
    uint16_t *slab = (uint16_t *)wn_scratch_take(&step, in_place ? 0 : (size_t)slab_rows * ends.cols * sizeof *slab);
    if (!wn_step_proceed(&step)) return;
    wn_cuda *cuda = wn_cuda_of(step.backend);
    if (in_place) {
        wn_dense_multiply(cuda, ends, step.rows, (const uint16_t *)stack[0].data, outputs, stack[0].row_bytes / 2,
                          workspace);
        return;
    }
    for (int first = 0; first < outputs; first += slab_rows) {
        int rows = WN_MIN(slab_rows, outputs - first);
        unpack_slab(cuda, stack, count, first, rows, ends.cols, slab);
        wn_dense_multiply(cuda, ends, step.rows, slab, rows, ends.cols, workspace);
        ends.out = (uint8_t *)ends.out + (size_t)rows * (ends.result == WN_WRITE_BF16 ? 2 : 4);
    }
}
