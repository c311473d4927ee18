/* The link's `fetch`. Every block works out the layer's misses for itself, and then copies its share of them. */
#include "backend/cuda/link.cuh"

/* Half a megabyte in flight is several times what the link needs, and leaves most multiprocessors to the next kernel.
 */
enum { BLOCKS = 32, THREADS = 256, IN_FLIGHT = 4 };

struct fetch_job {
    const int32_t *choices;
    const wn_address *places, *homes, *spares;
    int32_t *taken;
    wn_expert_slot *slots, offsets;
    wn_fetched *log;
    unsigned count, vectors; /* the second: the 16s in an expert */
};

struct miss {
    uint4 *to;
    const uint4 *from;
};

/* A thread for each choice. Returns the number of misses. */
WN_DEVICE int find_misses(const fetch_job &job, miss *misses) {
    __shared__ int experts[WN_FETCH_CHOICES];
    __shared__ bool leads[WN_FETCH_CHOICES]; /* a choice that misses, and is its expert's first */
    unsigned choice = min(threadIdx.x, job.count - 1), first = 0;
    bool own = threadIdx.x < job.count;
    int expert = __ldcg(job.choices + choice), taken = __ldcg(job.taken);
    wn_address place = __ldcg(job.places + expert), home = __ldcg(job.homes + expert);
    if (own) experts[choice] = expert;
    __syncthreads();
    while (experts[first] != expert) first++;
    bool leading = own && !place && first == choice;
    if (own) leads[choice] = leading;
    int count = __syncthreads_count(leading), spare = WN_NO_SPARE;
    if (own && !place) {
        int earlier = 0;
        for (unsigned other = 0; other < first; other++) earlier += leads[other];
        spare = taken + earlier, place = __ldcg(job.spares + spare);
        if (leading) misses[earlier] = {(uint4 *)wn_pointer(place), (const uint4 *)wn_pointer(home)};
    }
    if (own && blockIdx.x == 0) {
        job.slots[expert] = {place + job.offsets.gate, place + job.offsets.up, place + job.offsets.down};
        job.log[choice] = {expert, spare};
        if (choice == 0) atomicMin(job.taken + 1, taken + count);
    }
    __syncthreads();
    return count;
}

static __global__ void __launch_bounds__(THREADS) fetch_experts(const __grid_constant__ fetch_job job) {
    __shared__ miss misses[WN_FETCH_CHOICES];
    wn_release_next();
    wn_await_inputs();
    unsigned count = find_misses(job, misses), which = 0, at = blockIdx.x * THREADS + threadIdx.x;
    while (which < count) {
        uint4 held[IN_FLIGHT], *to[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++, at += BLOCKS * THREADS) {
            for (; which < count && at >= job.vectors; at -= job.vectors) which++;
            to[i] = which < count ? misses[which].to + at : NULL;
            if (to[i]) held[i] = __ldcs(misses[which].from + at);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (to[i]) __stcg(to[i], held[i]);
        }
    }
}

void wn_cuda_fetch(wn_backend *backend, const wn_fetch *fetch) {
    WN_LAUNCH(wn_cuda_of(backend), wn_grid(BLOCKS, THREADS), fetch_experts,
              {wn_as<int32_t>(fetch->choices), wn_as<wn_address>(fetch->places), wn_as<wn_address>(fetch->homes),
               wn_as<wn_address>(fetch->spares), wn_as<int32_t>(fetch->taken), wn_as<wn_expert_slot>(fetch->slots),
               fetch->offsets, wn_as<wn_fetched>(fetch->log), (unsigned)fetch->count,
               (unsigned)(fetch->bytes / sizeof(uint4))});
}
