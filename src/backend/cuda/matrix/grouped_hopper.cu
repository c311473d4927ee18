/* The grouped product on Hopper. A block stays on its multiprocessor, and draws one task after another: some panels of
 * a batch.
 *
 * Two warpgroups multiply. Each unpacks one half of its rows while the tensor cores have the other. A third gives them
 * most of its registers, and runs ahead to fill three rings: with tasks, with "chunks" of a panel's packed rows, and
 * with slices of the batch. */
#include "backend/cuda/matrix/grouped.cuh"
#include "backend/cuda/matrix/thin_copy.cuh"
#include "backend/cuda/matrix/wgmma.cuh"

enum {
    MULTIPLYING_WARPS = 8,
    MULTIPLIERS = MULTIPLYING_WARPS * WN_WARP,
    COPIERS = 4 * WN_WARP,
    THREADS = MULTIPLIERS + COPIERS,
    PLACES = MULTIPLIERS / 4,
    PANEL_ROWS = 4 * PLACES,
    TASK_SLOTS = 2,
    LEAST_SLICES = 3,
    MOST_SLICES = 4,
    MOST_SLOTS = 6, /* of any ring */
};

/* A chunk is a row's bytes for two slices, or for one where those are many. */
template <wn_type TYPE, int VALUES, int BYTES> struct packing {
    static constexpr wn_type ID = TYPE;
    static constexpr unsigned BLOCK_GROUPS = VALUES / WN_GROUP, BLOCK_BYTES = BYTES;
    static constexpr unsigned SLICES = BLOCK_GROUPS > 4 || 8 * BLOCK_BYTES / BLOCK_GROUPS <= 192 ? 2 : 1;
    static constexpr unsigned CHUNK_BYTES = 4 * SLICES / BLOCK_GROUPS * BLOCK_BYTES;
    static constexpr unsigned PITCH = wn_staged_pitch(BLOCK_BYTES, CHUNK_BYTES);
    static constexpr unsigned SLOT_BYTES = PANEL_ROWS * PITCH;
    static constexpr bool SPREAD = wn_codebook_bytes(TYPE) == 256 * sizeof(uint32_t);
    static constexpr unsigned BOOK_BYTES = wn_codebook_bytes(TYPE) * (SPREAD ? WN_WARP : 1);
};

/* Shared memory starts with the slices. The rest are offsets. */
struct layout {
    unsigned slice_slots, chunk_slots, chunks, codebook, header;
    unsigned tasks; /* of a batch */
};

struct __align__(16) task {
    int choices[WN_BATCH];
    unsigned rows[8][WN_BATCH / 8]; /* of x, for member 8j + i at [i][j] */
    const uint8_t *data[2];
    int first, count; /* the batch's; a task with no members is the last */
    int first_panel, end_panel;
};

/* For each slot, the signal that it is filled and then that it is emptied. */
typedef uint64_t ring_signals[MOST_SLOTS][2];

struct header {
    task tasks[TASK_SLOTS];
    ring_signals of_tasks, of_chunks, of_slices;
    unsigned tickets[TASK_SLOTS];
};

#if WN_WARPGROUPS_EXIST

/* ---- Rings ---- */

struct ring {
    unsigned signals, slot, parity;
};

WN_DEVICE void make_signals(ring_signals signals) {
    wn_signal_init(wn_shared_address(&signals[threadIdx.x][0]), COPIERS);
    wn_signal_init(wn_shared_address(&signals[threadIdx.x][1]), MULTIPLYING_WARPS);
}

WN_DEVICE unsigned filled(ring at) {
    return at.signals + 16 * at.slot;
}

WN_DEVICE unsigned emptied(ring at) {
    return filled(at) + 8;
}

WN_DEVICE void await_filled(ring at) {
    wn_signal_await(filled(at), at.parity);
}

/* In the first round, it is so at once. */
WN_DEVICE void await_emptied(ring at) {
    wn_signal_await(emptied(at), at.parity ^ 1);
}

WN_DEVICE void advance(ring *at, unsigned slots) {
    if (++at->slot == slots) at->slot = 0, at->parity ^= 1;
}

/* ---- Copying ---- */

WN_DEVICE int copier(void) {
    return threadIdx.x - MULTIPLIERS;
}

WN_DEVICE void copy_piece(unsigned to, const uint8_t *from, bool wanted) {
    asm volatile(WN_IF_WANTED("cp.async.cg.shared.global [%1], [%2], 16")::"r"((int)wanted), "r"(to), "l"(from)
                 : "memory");
}

/* L2 may as well fetch their next bytes. */
WN_DEVICE void copy_weights(unsigned to, const uint8_t *from, bool wanted) {
    asm volatile(WN_IF_WANTED("cp.async.cg.shared.global.L2::128B [%1], [%2], 16")::"r"((int)wanted), "r"(to), "l"(from)
                 : "memory");
}

/* Four lanes copy the rows of two places, half a panel apart. Those rows lie a multiple of 16 apart, and so have the
 * same skews. A slot has each warp's rows together, in eights: the first of each of its places, then the second. */
template <typename P>
WN_DEVICE void copy_chunk(const wn_grouped_job *job, const task *own, int panel, unsigned slice, unsigned slot) {
    const wn_matrix *matrix = job->matrices;
    unsigned place = copier() / 4, piece = copier() % 4 * 16, start = slice / P::SLICES * P::CHUNK_BYTES;
    int apart = wn_place_row(job, PLACES / 2, 0);
    int bytes = min(WN_CEIL_DIV(job->groups, P::BLOCK_GROUPS) * P::BLOCK_BYTES - start, P::CHUNK_BYTES) - piece;
    unsigned to = slot + (place / 8 * 32 + place % 8) * P::PITCH + piece;
#pragma unroll 1
    for (int half = 0; half < 2; half++, to += 16 * P::PITCH) {
        int row = wn_place_row(job, panel * PLACES + place, half);
        WN_EACH(i, 2) {
            const uint8_t *from = own->data[half] + ((row + i) * matrix->row_bytes + start);
            int left = wn_skew(from) + bytes;
            from += (int)(piece - wn_skew(from));
            WN_EACH(second, 2) {
                WN_EACH(pass, WN_CEIL_DIV((int)P::PITCH, 64)) {
                    copy_weights(to + (second * PANEL_ROWS / 2 + 8 * i) * P::PITCH + 64 * pass,
                                 from + second * apart * matrix->row_bytes + 64 * pass,
                                 64 * pass < left && row + second * apart < matrix->rows);
                }
            }
        }
    }
}

/* A thread copies one piece of every eighth member. */
WN_DEVICE void copy_slice(const wn_grouped_job *job, const task *own, int count, int slice, unsigned slot) {
    unsigned piece = copier() % 16, first = copier() / 16, row_bytes = job->slices * WN_SLICE * 2;
    const uint8_t *from = (const uint8_t *)job->x + (slice * WN_SLICE * 2 + piece * 16);
    unsigned to = slot + piece / 8 * WN_HALF_SLICE_BYTES + first * 128 + (piece ^ first) % 8 * 16;
    WN_EACH(unit, WN_BATCH / 32) {
        if (32 * unit >= count) break;
        uint32_t rows[4];
        read_words<4, 16>(rows, own->rows[first] + 4 * unit);
        WN_EACH(i, 4)
        copy_piece(to + (32 * unit + 8 * i) * 128, from + (size_t)rows[i] * row_bytes, 32 * unit + 8 * i < count);
    }
}

/* Returns the next ticket. Members past the last have its row. */
WN_DEVICE unsigned post_task(const wn_grouped_job *job, const layout *l, unsigned ticket, header *shared, ring at) {
    unsigned drawn = copier() == 0 ? atomicAdd(job->tickets, 1) : 0, index = ticket / l->tasks;
    wn_choice_batch batch = index < job->batch_limit ? job->batches[index] : wn_choice_batch{};
    unsigned place = batch.first + min(copier(), batch.count - 1), choice = batch.count ? job->sorted[place] : 0;
    task *posted = &shared->tasks[at.slot];
    await_emptied(at);
    posted->choices[copier()] = choice;
    posted->rows[copier() % 8][copier() / 8] = job->gated ? choice / job->used : place;
    if (copier() == 0) {
        WN_EACH(half, 2) posted->data[half] = wn_half_data(job, &batch.slot, half);
        posted->first = batch.first, posted->count = batch.count;
        posted->first_panel = (ticket - index * l->tasks) * job->task_panels;
        posted->end_panel = min(posted->first_panel + job->task_panels, job->panels);
        shared->tickets[at.slot] = gridDim.x + drawn;
    }
    wn_signal_arrive_each(filled(at));
    await_filled(at);
    return shared->tickets[at.slot];
}

template <typename P>
WN_DEVICE void copy_tasks(const wn_grouped_job *job, const layout *l, unsigned memory, header *shared) {
    ring tasks = {wn_shared_address(shared->of_tasks)}, chunks = {wn_shared_address(shared->of_chunks)},
         slices = {wn_shared_address(shared->of_slices)};
    for (unsigned ticket = blockIdx.x;; advance(&tasks, TASK_SLOTS)) {
        ticket = post_task(job, l, ticket, shared, tasks);
        const task *own = &shared->tasks[tasks.slot];
        int count = wn_uniform(own->count), end = wn_uniform(own->end_panel);
        if (!count) break;
#pragma unroll 1
        for (int panel = wn_uniform(own->first_panel), slice = 0; panel < end;) {
            if (slice % P::SLICES == 0) {
                await_emptied(chunks);
                copy_chunk<P>(job, own, panel, slice, memory + l->chunks + chunks.slot * P::SLOT_BYTES);
                wn_signal_after_copies(filled(chunks));
                advance(&chunks, l->chunk_slots);
            }
            await_emptied(slices);
            copy_slice(job, own, count, slice, memory + slices.slot * WN_SLICE_BYTES);
            wn_signal_after_copies(filled(slices));
            advance(&slices, l->slice_slots);
            if (++slice == job->slices) slice = 0, panel++;
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* ---- Multiplying ---- */

template <typename P>
WN_DEVICE void unpack_half(const unsigned addresses[2], unsigned group, unsigned codebook, uint32_t a[8][4]) {
    const uint8_t *const rows[2] = {wn_shared_at<uint8_t>(addresses[0]), wn_shared_at<uint8_t>(addresses[1])};
    if constexpr (P::SPREAD)
        wn_unpack_operands<P::ID>(rows, group, wn_spread_book{codebook + 4 * wn_lane()}, a);
    else
        wn_unpack_operands<P::ID>(rows, group, codebook, a);
}

template <typename P>
WN_DEVICE void multiply_panel(const wn_grouped_job *job, const layout *l, unsigned memory, const task *own, int count,
                              int panel, ring *chunks, ring *slices) {
    int place = panel * PLACES + threadIdx.x / 4;
    unsigned first_row = memory + l->chunks + (wn_warp() * 32 + wn_lane() / 4) * P::PITCH;
    unsigned row_bytes = job->matrices[0].row_bytes, skews[2];
    WN_EACH(half, 2) skews[half] = wn_skew(own->data[half]) + wn_place_row(job, place, half) * row_bytes;
    float sums[2][WN_BATCH / 8][4] = {};
    WN_EACH(half, 2) wn_pin_products(sums[half]);
    unsigned slice = 0, in_use = 0; /* the second is the signal for the slice that products may still read */
#pragma unroll 1
    do {
        unsigned chunk = slice / P::SLICES, first = first_row + chunks->slot * P::SLOT_BYTES;
        unsigned group = min(4 * slice + threadIdx.x % 4, job->groups - 1) % (4 * P::SLICES);
        uint64_t b = wn_describe_staged(*wn_shared_at<uint8_t>(memory + slices->slot * WN_SLICE_BYTES));
        if (slice++ % P::SLICES == 0) await_filled(*chunks);
        WN_EACH(half, 2) {
            unsigned skew = skews[half] + chunk * P::CHUNK_BYTES, rows[2];
            WN_EACH(i, 2)
            rows[i] = first + (2 * half + i) * 8 * P::PITCH + (P::BLOCK_BYTES % 16 ? (skew + i * row_bytes) % 16 : 0);
            uint32_t a[8][4];
            wn_await_products<1>();
            if (half && in_use) wn_signal_arrive(in_use);
            unpack_half<P>(rows, group, memory + l->codebook, a);
            if (!half) await_filled(*slices), wn_publish_staged();
            if (half && (slice % P::SLICES == 0 || slice == job->slices))
                wn_signal_arrive(emptied(*chunks)), advance(chunks, l->chunk_slots);
            wn_start_products(sums[half], a, b, count);
        }
        in_use = emptied(*slices);
        advance(slices, l->slice_slots);
    } while (slice < job->slices);
    wn_await_products<0>();
    WN_EACH(half, 2) wn_pin_products(sums[half]);
    wn_signal_arrive(in_use);
    wn_write_panel(job, own->first, count, own->choices, place, sums);
}

template <typename P>
WN_DEVICE void multiply_tasks(const wn_grouped_job *job, const layout *l, unsigned memory, header *shared) {
    ring tasks = {wn_shared_address(shared->of_tasks)}, chunks = {wn_shared_address(shared->of_chunks)},
         slices = {wn_shared_address(shared->of_slices)};
    for (;; advance(&tasks, TASK_SLOTS)) {
        await_filled(tasks);
        const task *own = &shared->tasks[tasks.slot];
        int count = wn_uniform(own->count), end = wn_uniform(own->end_panel);
        if (!count) return;
        for (int panel = wn_uniform(own->first_panel); panel < end; panel++)
            multiply_panel<P>(job, l, memory, own, count, panel, &chunks, &slices);
        wn_signal_arrive(emptied(tasks));
    }
}
#endif

template <typename P>
static __global__ void __launch_bounds__(THREADS, 1)
    multiply_by_warpgroups(const __grid_constant__ wn_grouped_job job, const __grid_constant__ layout l) {
#if WN_WARPGROUPS_EXIST
    extern __shared__ __align__(1024) uint8_t memory[];
    header *shared = (header *)(memory + l.header);
    if (threadIdx.x < MOST_SLOTS)
        make_signals(shared->of_tasks), make_signals(shared->of_chunks), make_signals(shared->of_slices);
    for (int i = threadIdx.x; i < (int)P::BOOK_BYTES / 4; i += THREADS)
        ((uint32_t *)(memory + l.codebook))[i] = look_up<uint32_t>(wn_codebook(P::ID), P::SPREAD ? i / WN_WARP : i);
    __syncthreads();
    wn_kernel_begin();
    if (wn_uniform(threadIdx.x >= MULTIPLIERS)) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        copy_tasks<P>(&job, &l, wn_shared_address(memory), shared);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        multiply_tasks<P>(&job, &l, wn_shared_address(memory), shared);
    }
#endif
}

template <typename P> static bool launch(wn_cuda *cuda, wn_grouped_job job) {
    int room = (int)cuda->shared_limit - (int)sizeof(header) - (int)P::BOOK_BYTES;
    int slices = WN_MIN((room - 2 * (int)P::SLOT_BYTES) / WN_SLICE_BYTES, (int)MOST_SLICES);
    if (slices < LEAST_SLICES) return false;
    layout l = {.slice_slots = (unsigned)slices, .chunks = (unsigned)slices * WN_SLICE_BYTES};
    l.chunk_slots = WN_MIN((room - l.chunks) / P::SLOT_BYTES, (unsigned)MOST_SLOTS);
    l.codebook = l.chunks + l.chunk_slots * P::SLOT_BYTES, l.header = l.codebook + P::BOOK_BYTES;
    l.tasks = wn_cut_panels(&job, MULTIPLYING_WARPS);
    int blocks = WN_MIN(cuda->multiprocessors, job.batch_limit * (int)l.tasks);
    WN_LAUNCH(cuda, wn_grid(blocks, THREADS, l.header + sizeof(header)), multiply_by_warpgroups<P>, job, l);
    return true;
}

bool wn_has_grouped_warpgroups(wn_cuda *cuda) {
    typedef packing<WN_Q8_0, WN_Q8_0_VALUES, sizeof(wn_block_q8_0)> any;
    return wn_registers_of(cuda, multiply_by_warpgroups<any>) > WN_BATCH;
}

bool wn_multiply_by_warpgroups(wn_cuda *cuda, wn_grouped_job job) {
    const wn_matrix *m = job.matrices;
    if (!cuda->matrix->warpgroups || m[0].type != m[1].type || m[0].row_bytes != m[1].row_bytes) return false;
    switch (m->type) {
#define LAUNCH(name, suffix) \
    case WN_##name: return launch<packing<WN_##name, WN_##name##_VALUES, sizeof(wn_block_##suffix)>>(cuda, job);
        WN_BLOCK_TYPES(LAUNCH)
#undef LAUNCH
    default: return false;
    }
}
