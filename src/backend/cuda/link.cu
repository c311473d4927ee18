/* Moving weights while kernels run: a stream for each direction, events as marks, and a kernel for small copies. No
 * kernel ever waits for the host. */
#include "backend/cuda/link.cuh"

#include <stdlib.h>

enum { EVENTS = 512, SPANS = 32, RELAY_THREADS = 1024, POLLS_A_QUERY = 1 << 18 };

struct lane {
    cudaStream_t stream;
    cudaEvent_t events[EVENTS]; /* by mark; an old mark finds a later one's event, which is safe */
    wn_mark marked, reached;
};

struct wn_cuda_link {
    lane lanes[WN_LANES];
    volatile uint32_t *announced; /* in pinned memory */
};

/* ---- Pinning, which other threads do: they must not touch the back end's failure ---- */

static bool pin(wn_backend *backend, wn_buffer *buffer, winnow_error *error) {
    void *address = NULL;
    cudaError_t status = cudaSetDevice(((wn_cuda *)backend)->device);
    if (status == cudaSuccess) status = cudaHostRegister(buffer->host, buffer->bytes, cudaHostRegisterMapped);
    if (status == cudaSuccess) status = cudaHostGetDevicePointer(&address, buffer->host, 0);
    buffer->address = (uintptr_t)address;
    if (status == cudaSuccess) return true;
    cudaGetLastError();
    return WN_FAIL(error, WINNOW_ERROR_MEMORY, "CUDA refused to pin %s: %s", wn_size(buffer->bytes).text,
                   cudaGetErrorString(status));
}

static void unpin(wn_backend *backend, wn_buffer *buffer) {
    if (cudaSetDevice(((wn_cuda *)backend)->device) != cudaSuccess || cudaHostUnregister(buffer->host) != cudaSuccess)
        cudaGetLastError();
    buffer->address = 0;
}

/* ---- Lanes ---- */

static void *either_side(wn_ref ref) {
    return ref.buffer->host ? ref.buffer->host + ref.offset : wn_ref_pointer(ref);
}

static void transfer(wn_backend *backend, wn_lane_id id, wn_ref to, wn_ref from, size_t bytes) {
    wn_cuda *cuda = wn_cuda_of(backend);
    cudaMemcpyKind kind = id == WN_LANE_IN ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    wn_cuda_check(cuda, cudaMemcpyAsync(either_side(to), either_side(from), bytes, kind, cuda->link->lanes[id].stream),
                  "a transfer");
}

static wn_mark mark(wn_backend *backend, wn_lane_id id) {
    wn_cuda *cuda = wn_cuda_of(backend);
    lane *own = &cuda->link->lanes[id];
    wn_cuda_check(cuda, cudaEventRecord(own->events[++own->marked % EVENTS], own->stream), "marking a stream");
    return own->marked;
}

static void follow(wn_backend *backend, wn_lane_id id, wn_lane_id other, wn_mark place) {
    wn_cuda *cuda = wn_cuda_of(backend);
    const lane *lanes = cuda->link->lanes;
    if (place <= lanes[other].reached) return;
    wn_cuda_check(cuda, cudaStreamWaitEvent(lanes[id].stream, lanes[other].events[place % EVENTS]), "ordering streams");
}

static wn_mark reached(wn_backend *backend, wn_lane_id id, wn_mark least) {
    wn_cuda *cuda = wn_cuda_of(backend);
    lane *own = &cuda->link->lanes[id];
    cudaError_t status = least > own->reached ? cudaEventSynchronize(own->events[least % EVENTS]) : cudaSuccess;
    own->reached = WN_MAX(own->reached, least);
    while (status == cudaSuccess && own->reached < own->marked) {
        wn_mark next = own->marked - own->reached > EVENTS ? own->marked - EVENTS + 1 : own->reached + 1;
        status = cudaEventQuery(own->events[next % EVENTS]);
        if (status == cudaSuccess) own->reached = next;
    }
    if (status != cudaErrorNotReady && !wn_cuda_check(cuda, status, "a kernel or a transfer"))
        own->reached = own->marked;
    return own->reached;
}

/* ---- Relays ---- */

struct relay_job {
    struct {
        uint32_t *to;
        const uint32_t *from;
        unsigned words;
    } spans[SPANS];
    int count;
    volatile uint32_t *announced; /* or NULL */
};

/* Volatile loads pass every cache, which the host's writes do not reach. All of a thread's are in flight together,
 * since each takes a round trip over the link. */
WN_DEVICE void copy_words(uint32_t *to, const volatile uint32_t *from, unsigned words) {
    enum { IN_FLIGHT = 4 };
    for (unsigned first = threadIdx.x; first < words; first += IN_FLIGHT * RELAY_THREADS) {
        uint32_t held[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (first + i * RELAY_THREADS < words) held[i] = from[first + i * RELAY_THREADS];
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (first + i * RELAY_THREADS < words) to[first + i * RELAY_THREADS] = held[i];
        }
    }
}

/* One block if it announces, else one for each span. */
static __global__ void __launch_bounds__(RELAY_THREADS) relay_spans(const __grid_constant__ relay_job job) {
    wn_release_next();
    wn_await_inputs();
    for (int i = blockIdx.x; i < job.count; i += gridDim.x)
        copy_words(job.spans[i].to, job.spans[i].from, job.spans[i].words);
    if (!job.announced) return;
    __syncthreads();
    if (threadIdx.x > 0) return;
    __threadfence_system();
    *job.announced = 1;
}

static void relay(wn_backend *backend, const wn_span *spans, int count, bool announce) {
    wn_cuda *cuda = wn_cuda_of(backend);
    for (int first = 0; first < count; first += SPANS) {
        relay_job job = {};
        job.count = WN_MIN(count - first, SPANS);
        job.announced = announce && first + SPANS >= count ? cuda->link->announced : NULL;
        for (int i = 0; i < job.count; i++) {
            const wn_span *span = &spans[first + i];
            job.spans[i] = {wn_as<uint32_t>(span->to), wn_as<uint32_t>(span->from), (unsigned)(span->bytes / 4)};
        }
        WN_LAUNCH(cuda, wn_grid(job.announced ? 1 : job.count, RELAY_THREADS), relay_spans, job);
    }
}

enum { SLOT_WORDS = sizeof(wn_expert_slot) / sizeof(wn_address) };

/* A thread for each word of each choice's entry. */
static __global__ void relay_entries(wn_address *to, const volatile wn_address *from, const int32_t *choices,
                                     unsigned count) {
    unsigned word = blockIdx.x * blockDim.x + threadIdx.x;
    wn_release_next();
    wn_await_inputs();
    if (word >= count * SLOT_WORDS) return;
    unsigned at = choices[word / SLOT_WORDS] * SLOT_WORDS + word % SLOT_WORDS;
    to[at] = from[at];
}

static void relay_chosen(wn_backend *backend, wn_ref to, wn_ref from, wn_ref choices, int count) {
    enum { THREADS = 128 };
    WN_LAUNCH(wn_cuda_of(backend), wn_grid(WN_CEIL_DIV(count * SLOT_WORDS, THREADS), THREADS), relay_entries,
              wn_as<wn_address>(to), wn_as<wn_address>(from), wn_as<int32_t>(choices), count);
}

/* A stream that is idle, or has failed, will announce nothing more. */
static void receive(wn_backend *backend) {
    wn_cuda *cuda = wn_cuda_of(backend);
    for (unsigned polls = 1; !*cuda->link->announced; polls++) {
        cudaError_t status = polls % POLLS_A_QUERY ? cudaErrorNotReady : cudaStreamQuery(cuda->stream);
        if (status == cudaErrorNotReady) continue;
        wn_cuda_check(cuda, status, "a kernel or a copy");
        break;
    }
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    wn_cuda_link_reset(cuda);
}

void wn_cuda_link_reset(wn_cuda *cuda) {
    if (cuda->link && cuda->link->announced) *cuda->link->announced = 0;
}

/* ---- Logits ---- */

enum { PEAK_THREADS = 1024, PEAK_LANES = WN_PEAK_BLOCK / 4 };

/* A thread for every four values of a row. Past its end, the last value stands in. */
static __global__ void __launch_bounds__(PEAK_THREADS) find_row_peaks(float *peaks, const float *from, int width) {
    int column = 4 * (blockIdx.x * PEAK_THREADS + threadIdx.x);
    float largest = -INFINITY, poison = 0;
    wn_kernel_begin();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float value = from[(size_t)blockIdx.y * width + min(column + i, width - 1)];
        largest = fmaxf(largest, value), poison = fmaf(value, 0, poison);
    }
    __shared__ float found[PEAK_THREADS / PEAK_LANES]; /* so that they cross the link in one piece */
    found[threadIdx.x / PEAK_LANES] = wn_warp_max<PEAK_LANES>(largest) + wn_warp_sum<PEAK_LANES>(poison);
    __syncthreads();
    unsigned count = WN_CEIL_DIV(width, WN_PEAK_BLOCK), peak = blockIdx.x * WN_COUNT(found) + threadIdx.x;
    if (threadIdx.x < WN_COUNT(found) && peak < count) peaks[(size_t)blockIdx.y * count + peak] = found[threadIdx.x];
}

static void find_peaks(wn_backend *backend, wn_ref peaks, wn_ref from, int rows, int width) {
    WN_LAUNCH(wn_cuda_of(backend), wn_grid(dim3(WN_CEIL_DIV(width, 4 * PEAK_THREADS), rows), PEAK_THREADS),
              find_row_peaks, wn_as<float>(peaks), wn_as<float>(from), width);
}

/* ---- Opening ---- */

void wn_cuda_link_open(wn_cuda *cuda) {
    wn_cuda_link *link = cuda->link = (wn_cuda_link *)calloc(1, sizeof *link);
    cudaError_t status =
        link ? cudaMallocHost((void **)&link->announced, sizeof *link->announced) : cudaErrorMemoryAllocation;
    for (int id = 0; status == cudaSuccess && id < WN_LANES; id++) {
        lane *own = &link->lanes[id];
        own->stream = id == WN_LANE_OPS ? cuda->stream : NULL;
        if (!own->stream) status = cudaStreamCreateWithFlags(&own->stream, cudaStreamNonBlocking);
        for (int i = 0; status == cudaSuccess && i < EVENTS; i++)
            status = cudaEventCreateWithFlags(&own->events[i], cudaEventDisableTiming);
    }
    if (!wn_cuda_check(cuda, status, "making streams")) return;
    wn_cuda_link_reset(cuda);
    cuda->backend.link = {pin, unpin, transfer, mark, follow, reached, relay, receive, relay_chosen, wn_cuda_fetch};
    if (cuda->found_peaks) cuda->backend.link.find_peaks = find_peaks;
}

void wn_cuda_link_close(wn_cuda *cuda) {
    for (int id = 0; cuda->link && id < WN_LANES; id++) {
        const lane *own = &cuda->link->lanes[id];
        if (own->stream) cudaStreamSynchronize(own->stream);
        for (int i = 0; i < EVENTS && own->events[i]; i++) cudaEventDestroy(own->events[i]);
        if (own->stream && id != WN_LANE_OPS) cudaStreamDestroy(own->stream);
    }
    if (cuda->link) cudaFreeHost((void *)cuda->link->announced);
    free(cuda->link);
}
