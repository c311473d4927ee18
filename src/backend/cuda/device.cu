/* A CUDA GPU as a device: opening it, its memory, and graphs as recordings. All ops go through one stream. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/latent/latent.cuh"
#include "backend/cuda/link.cuh"
#include "backend/cuda/matrix/matrix.cuh"
#include "backend/cuda/mixers.cuh"

enum { OLDEST_CAPABILITY = 80, PREFERRED_CHUNK = 8192, CONSUMER_SHARED_BYTES = 99 << 10 };

/* ---- Memory ---- */

static uint64_t free_bytes(wn_backend *backend) {
    size_t available = 0, total = 0;
    wn_cuda *cuda = wn_cuda_of(backend);
    wn_cuda_check(cuda, cudaMemGetInfo(&available, &total), "asking for the free memory");
    return available;
}

static bool allocate(wn_backend *backend, wn_buffer *buffer, winnow_error *error) {
    if (buffer->kind == WN_MEMORY_MAPPED)
        return WN_FAIL(error, WINNOW_ERROR_UNSUPPORTED, "a CUDA GPU cannot use mapped memory in place");
    wn_cuda_of(backend);
    bool staging = buffer->kind == WN_MEMORY_STAGING;
    size_t bytes = WN_ROUND_UP(WN_MAX(buffer->bytes, 1), WN_ALIGN);
    void *memory = NULL;
    cudaError_t status = staging ? cudaMallocHost(&memory, bytes) : cudaMalloc(&memory, bytes);
    if (status == cudaSuccess) {
        buffer->address = (uintptr_t)memory;
        buffer->host = staging ? (uint8_t *)memory : NULL;
        return true;
    }
    cudaGetLastError();
    if (status != cudaErrorMemoryAllocation)
        return WN_FAIL(error, WINNOW_ERROR_DEVICE, "CUDA failed to allocate %s: %s", wn_size(bytes).text,
                       cudaGetErrorString(status));
    if (staging)
        return WN_FAIL(error, WINNOW_ERROR_MEMORY, "cannot pin %s of RAM for the GPU; close other programs",
                       wn_size(bytes).text);
    return WN_FAIL(error, WINNOW_ERROR_MEMORY,
                   "the GPU is out of memory: %s more is needed and %s is free; close other programs that use it",
                   wn_size(bytes).text, wn_size(free_bytes(backend)).text);
}

static void release(wn_backend *backend, wn_buffer *buffer) {
    if (!buffer->address) return;
    wn_cuda *cuda = wn_cuda_of(backend);
    void *memory = wn_pointer(buffer->address);
    wn_cuda_check(cuda, buffer->kind == WN_MEMORY_STAGING ? cudaFreeHost(memory) : cudaFree(memory), "freeing memory");
    buffer->address = 0;
    buffer->host = NULL;
}

static void copy(wn_backend *backend, wn_ref to, wn_ref from, size_t bytes) {
    wn_cuda *cuda = wn_cuda_of(backend);
    if (bytes == 0) return;
    wn_cuda_check(cuda,
                  cudaMemcpyAsync(wn_ref_pointer(to), wn_ref_pointer(from), bytes, cudaMemcpyDefault, cuda->stream),
                  "a copy");
}

static void zero(wn_backend *backend, wn_ref to, size_t bytes) {
    wn_cuda *cuda = wn_cuda_of(backend);
    if (bytes > 0) wn_cuda_check(cuda, cudaMemsetAsync(wn_ref_pointer(to), 0, bytes, cuda->stream), "clearing memory");
}

static void wait_for_stream(wn_backend *backend) {
    wn_cuda *cuda = wn_cuda_of(backend);
    wn_cuda_check(cuda, cudaStreamSynchronize(cuda->stream), "a kernel or a copy");
    wn_cuda_link_reset(cuda);
}

/* ---- Recordings: each is an executable graph ---- */

static void record(wn_backend *backend) {
    wn_cuda *cuda = wn_cuda_of(backend);
    /* Relaxed, so that the program's other threads stay free to use CUDA meanwhile. */
    wn_cuda_check(cuda, cudaStreamBeginCapture(cuda->stream, cudaStreamCaptureModeRelaxed), "starting a graph");
    cuda->recording = true;
    cuda->first_settled_matrix = 0;
}

static wn_recording *finish_recording(wn_backend *backend) {
    wn_cuda *cuda = wn_cuda_of(backend);
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    cuda->recording = false;
    if (!wn_cuda_check(cuda, cudaStreamEndCapture(cuda->stream, &graph), "recording a graph")) return NULL;
    if (backend->failure.status == WINNOW_OK)
        wn_cuda_check(cuda, cudaGraphInstantiate(&executable, graph, 0), "building a graph");
    cudaGraphDestroy(graph);
    return (wn_recording *)executable;
}

static void replay(wn_backend *backend, wn_recording *recording) {
    wn_cuda *cuda = wn_cuda_of(backend);
    cuda->over_half = false;
    if (backend->failure.status == WINNOW_OK)
        wn_cuda_check(cuda, cudaGraphLaunch((cudaGraphExec_t)recording, cuda->stream), "starting a graph's replay");
}

static void discard(wn_backend *backend, wn_recording *recording) {
    wn_cuda *cuda = wn_cuda_of(backend);
    if (recording) wn_cuda_check(cuda, cudaGraphExecDestroy((cudaGraphExec_t)recording), "discarding a graph");
}

/* ---- Opening ---- */

static void close_backend(wn_backend *backend) {
    wn_cuda *cuda = wn_cuda_of(backend);
    if (cuda->stream) cudaStreamSynchronize(cuda->stream);
    wn_cuda_link_close(cuda);
    if (cuda->matrix) wn_cuda_matrix_close(cuda);
    if (cuda->stream) cudaStreamDestroy(cuda->stream);
    free(cuda);
}

/* The first GPU that CUDA_VISIBLE_DEVICES leaves, or for the ranks on one host each in turn. */
static bool find_gpu(int place, int *device, cudaDeviceProp *gpu, winnow_error *error) {
    int driver = 0, count = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return WN_FAIL(error, WINNOW_ERROR_DEVICE, "no NVIDIA driver is installed; install one, or use --device cpu");
    *device = cudaGetDeviceCount(&count) == cudaSuccess && count ? place % count : 0;
    cudaError_t status = cudaGetDeviceProperties(gpu, *device);
    if (status == cudaSuccess && *device) status = cudaSetDevice(*device);
    cudaGetLastError();
    if (status == cudaErrorInsufficientDriver)
        return WN_FAIL(error, WINNOW_ERROR_DEVICE,
                       "the NVIDIA driver runs CUDA %d.%d, but this build needs %d.0; update it, or use --device cpu",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status != cudaSuccess)
        return WN_FAIL(error, WINNOW_ERROR_DEVICE,
                       "no usable NVIDIA GPU (%s); check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu",
                       cudaGetErrorString(status));
    if (gpu->major * 10 < OLDEST_CAPABILITY)
        return WN_FAIL(error, WINNOW_ERROR_UNSUPPORTED,
                       "%s is sm_%d%d, and the kernels need sm_%d (RTX 30 series, A100) or later; use --device cpu",
                       gpu->name, gpu->major, gpu->minor, OLDEST_CAPABILITY);
    return true;
}

static __global__ void probe(void) {
}

/* Finds out which architecture this build's kernels for the GPU were written for, if it has any. */
static bool probe_kernels(wn_cuda *cuda, const cudaDeviceProp *gpu) {
    cudaFuncAttributes attributes = {};
    cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction)
        wn_backend_fail(&cuda->backend, WINNOW_ERROR_UNSUPPORTED,
                        "this build has no kernels for %s (sm_%d); rebuild it on this machine", gpu->name,
                        cuda->capability);
    cuda->architecture = attributes.ptxVersion;
    return wn_cuda_check(cuda, status, "starting the GPU");
}

static void describe(wn_cuda *cuda, const cudaDeviceProp *gpu, const wn_backend_options *options) {
    cuda->multiprocessors = gpu->multiProcessorCount;
    cuda->capability = gpu->major * 10 + gpu->minor;
    cuda->l2_bytes = gpu->l2CacheSize;
    cuda->shared_limit = gpu->sharedMemPerBlockOptin;
    if (wn_switched_off(options, "large-shared"))
        cuda->shared_limit = WN_MIN(cuda->shared_limit, (size_t)CONSUMER_SHARED_BYTES);
    cuda->chunked_delta = !options->precise && !wn_switched_off(options, "chunked-delta");
    cuda->tiled_scores = !options->precise && !wn_switched_off(options, "tiled-scores");
    cuda->warpgroup_scores = cuda->capability == 90 && !wn_switched_off(options, "warpgroup-scores");
    cuda->found_peaks = !wn_switched_off(options, "device-peaks");
    cuda->thinned_top_k = !wn_switched_off(options, "thinned-top-k");
    cuda->tiled_attention = !options->precise && !wn_switched_off(options, "tiled-attention");
    cuda->pooled_attention = !wn_switched_off(options, "pooled-attention");
    cuda->masked_attention = !wn_switched_off(options, "masked-attention");
    cuda->warpgroup_attention = cuda->capability == 90 && !wn_switched_off(options, "warpgroup-attention");
    cuda->backend.precise = options->precise;
    cuda->backend.preferred_chunk = PREFERRED_CHUNK;
    snprintf(cuda->backend.description, sizeof cuda->backend.description, "%.100s (CUDA, sm_%d, %s)", gpu->name,
             cuda->capability, wn_size(gpu->totalGlobalMem).text);
}

static void fill_tables(wn_backend *backend) {
    wn_device_calls *device = &backend->device;
    device->close = close_backend;
    device->free_bytes = free_bytes;
    device->allocate = allocate;
    device->release = release;
    device->copy = copy;
    device->zero = zero;
    device->wait = wait_for_stream;
    device->record = record;
    device->finish_recording = finish_recording;
    device->replay = replay;
    device->discard = discard;

    wn_ops *ops = &backend->ops;
    ops->norm = wn_cuda_norm;
    ops->ngram_mix = wn_cuda_ngram_mix;
    ops->delta_net = wn_cuda_delta_net;
    ops->append_kv = wn_cuda_append_kv;
    ops->append_index = wn_cuda_append_index;
    ops->select_blocks = wn_cuda_select_blocks;
    ops->select_latents = wn_cuda_select_latents;
    ops->top_k = wn_cuda_top_k;
    ops->attend = wn_cuda_attend;
}

static wn_backend *open_cuda(const wn_backend_options *options, winnow_error *error) {
    cudaDeviceProp gpu;
    int device;
    if (!find_gpu(options->place, &device, &gpu, error)) return NULL;
    wn_backend *backend = (wn_backend *)wn_calloc(1, sizeof(wn_cuda), error);
    if (!backend) return NULL;
    wn_cuda *cuda = wn_cuda_of(backend);
    cuda->device = device;
    describe(cuda, &gpu, options);
    fill_tables(backend);

    if (probe_kernels(cuda, &gpu) &&
        wn_cuda_check(cuda, cudaStreamCreateWithFlags(&cuda->stream, cudaStreamNonBlocking), "making a stream")) {
        /* Kernels written for an older architecture do not wait for their inputs, even on a newer GPU. */
        cuda->dependent_launch = cuda->architecture >= 90 && !wn_switched_off(options, "dependent-launch");
        cuda->steady_carveout = cuda->dependent_launch && !wn_switched_off(options, "steady-carveout");
        cuda->fp8_scores = cuda->warpgroup_scores && !wn_switched_off(options, "fp8-scores") && wn_has_fp8_scores(cuda);
        if (!wn_switched_off(options, "fused-chains"))
            backend->chains = {wn_cuda_delta_chain, wn_cuda_cell_chain, wn_cuda_latent_chain};
        wn_cuda_link_open(cuda);
        wn_cuda_matrix_open(cuda, options);
        wn_cuda_latent_open(cuda, options);
    }
    if (backend->failure.status == WINNOW_OK) return backend;
    if (error) *error = backend->failure;
    close_backend(backend);
    return NULL;
}

#define ATTENTION_BOUND " (other bytes, within a relative 1.2e-3)"

static const wn_switch switches[] = {
    {"dependent-launch", "start each kernel while the one before it ends, from sm_90 on (the same bytes)"},
    {"steady-carveout", "decoding's kernels all split shared memory from L1 alike, so they overlap (the same bytes)"},
    {"fused-chains", "a mixer's neighbouring ops share kernels, and narrow for one another (the same bytes)"},
    {"device-peaks", "the GPU checks logits and finds each block's largest, not the CPU (the same bytes)"},
    {"large-shared",
     "use more than the 99 KB of shared memory that consumer cards have (other bytes, within each op's bound)"},
    {"chunked-delta", "a prompt's delta rule on tensor cores, 64 rows at a time (other bytes, within a relative 1e-2)"},
    {"tiled-scores", "index scores on tensor cores (other bytes, within 1e-3 of the best)"},
    {"warpgroup-scores",
     "on Hopper, scores of latent keys use wgmma, not mma.sync (other bytes, within 6e-6 of the best)"},
    {"fp8-scores", "on Hopper, a prompt's FP4 keys are scored on FP8 units (other bytes, within 2e-4 of the best)"},
    {"thinned-top-k", "top-k thins a long row first, and bisects short ones (the same bytes)"},
    {"tiled-attention", "attention on tensor cores" ATTENTION_BOUND},
    {"masked-attention", "early rows of a prompt share all cells, and mask those they did not choose" ATTENTION_BOUND},
    {"pooled-attention", "on Hopper, neighbouring rows of a prompt read the blocks they chose once" ATTENTION_BOUND},
    {"warpgroup-attention", "on Hopper, rows that share cells use wgmma, not mma.sync" ATTENTION_BOUND},
    WN_CUDA_MATRIX_SWITCHES,
    WN_CUDA_LATENT_SWITCHES,
    {NULL, NULL},
};

const wn_backend_kind wn_cuda_kind = {"cuda", switches, open_cuda};
