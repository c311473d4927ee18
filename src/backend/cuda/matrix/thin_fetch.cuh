/* The thin kernel's fetching warp, which keeps the ring full. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_FETCH_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_FETCH_CUH

#include "backend/cuda/matrix/thin_block.cuh"

/* A run's next stage. */
struct run_copy {
    const uint8_t *from;
    unsigned row_bytes, pitch, length, chunk_bytes;
};

template <typename JOB> WN_DEVICE run_copy first_copy(const JOB *job, const wn_thin_block *block, int index) {
    wn_thin_run own = run(job, block, index);
    run_bytes bytes = bytes_of(own, block, job->plan.cols);
    return {bytes.start, own.weights->matrix.row_bytes, (unsigned)own.weights->pitch, bytes.length,
            (unsigned)own.weights->chunk_bytes};
}

/* Returns the bytes that will arrive. Each row lands wn_skew(its source) bytes into its place. */
template <bool BULK>
WN_DEVICE unsigned fetch_rows(unsigned to, const run_copy *run, int rows, int chunk, unsigned signal, wn_pacer *pace) {
    enum { PIECE = 12 << 10, TOGETHER = 4 };
    const uint8_t *from = run->from + chunk * run->chunk_bytes;
    unsigned total = 0;
    if (!run->pitch) {
        total = WN_ROUND_UP(wn_skew(from) + (rows - 1) * run->row_bytes + run->length, 16), from -= wn_skew(from);
        unsigned at = 0;
#pragma unroll 1
        for (; BULK && pace->cycles && at + PIECE < total; at += PIECE)
            wn_keep_pace(pace, PIECE), wn_copy_start(BULK, to + at, from + at, PIECE, signal);
        if (BULK && pace->cycles) wn_keep_pace(pace, total - at);
        wn_copy_start(BULK, to + at, from + at, total - at, signal);
        return total;
    }
    int length = min((int)(run->length - chunk * run->chunk_bytes), (int)run->chunk_bytes);
    if (length <= 0) return 0;
    if (BULK && run->row_bytes % 16 == 0) { /* this warp's instructions are what limits short rows */
        unsigned bytes = WN_ROUND_UP(wn_skew(from) + length, 16);
#pragma unroll 1
        for (const uint8_t *aligned = from - wn_skew(from); rows >= TOGETHER; rows -= TOGETHER) {
            if (pace->cycles) wn_keep_pace(pace, TOGETHER * bytes);
            WN_EACH(i, TOGETHER) wn_copy_start(BULK, to + i * run->pitch, aligned + i * run->row_bytes, bytes, signal);
            to += TOGETHER * run->pitch, total += TOGETHER * bytes;
            aligned += TOGETHER * run->row_bytes, from += TOGETHER * run->row_bytes;
        }
    }
#pragma unroll 1
    for (; rows > 0; rows--, to += run->pitch, from += run->row_bytes) {
        unsigned bytes = WN_ROUND_UP(wn_skew(from) + length, 16);
        if (BULK && pace->cycles) wn_keep_pace(pace, bytes);
        wn_copy_start(BULK, to, from - wn_skew(from), bytes, signal), total += bytes;
    }
    return total;
}

/* Once the ring has been filled, this kernel is the one that is running, and no pace is kept. */
template <bool BULK, typename JOB>
WN_DEVICE bool fetch_stages(const JOB *job, wn_thin_block *block, wn_thin_block *kept) {
    const wn_thin_plan *plan = &job->plan;
    const wn_thin_part *part = &plan->parts[block->part];
    struct {
        run_copy first, second;
        size_t apart; /* the later runs */
        int rows, stage_rows, chunks;
        unsigned ring, run_bytes, slots;
    } s = {first_copy(job, block, 0), first_copy(job, block, block->bundle > 1)};
    wn_thin_run own = run(job, block, 0);
    s.apart = JOB::PAIRS ? 0 : s.second.from - s.first.from;
    s.rows = min(block->bundles * WN_TILE_ROWS, own.weights->matrix.rows - own.first_row);
    s.stage_rows = part->per_stage * WN_TILE_ROWS, s.chunks = part->chunks;
    s.ring = block->memory + plan->ring, s.run_bytes = part->run_bytes, s.slots = part->slots;
    wn_hold(s);
    if (!settle(job, block)) return false;
    *kept = *block;
    asm volatile("barrier.arrive 1, %0;" ::"n"((int)WN_THIN_THREADS) : "memory");
    s.first.from += wn_from_lane(block->bases[0], 0), s.second.from += wn_from_lane(block->bases[1], 0);

    unsigned signals = block->memory, slot = 0, turns = 0, to = s.ring;
    wn_pacer pace = wn_pace_from_now(plan->pace);
#pragma unroll 1
    for (int chunk = 0; s.rows > 0;) {
        unsigned arrived = wn_arrived_signal(signals, slot);
        int rows = min(s.rows, s.stage_rows);
        if (turns) wn_signal_await(wn_used_signal(signals, slot), (turns - 1) % 2);
        int idle = ((s.stage_rows - rows) / WN_TILE_ROWS * block->bundle >> part->twins) *
                   part->splits; /* in a short last round */
#pragma unroll 1
        for (int i = 0; s.chunks > 1 && i < idle; i++) wn_signal_arrive(wn_used_signal(signals, slot));
        unsigned total = fetch_rows<BULK>(to, &s.first, rows, chunk, arrived, &pace);
        to += s.run_bytes;
        run_copy later = s.second;
#pragma unroll 1
        for (int i = 1; i < (JOB::PAIRS ? min(block->bundle, 2) : block->bundle);
             i++, to += s.run_bytes, later.from += s.apart)
            total += fetch_rows<BULK>(to, &later, rows, chunk, arrived, &pace);
        wn_copies_signal(BULK, arrived, total);
        wn_release_next();
        if (++slot == s.slots) slot = 0, turns++, to = s.ring, pace.cycles = 0;
        if (++chunk < s.chunks) continue;
        chunk = 0, s.rows -= s.stage_rows;
        s.first.from += s.stage_rows * s.first.row_bytes, s.second.from += s.stage_rows * s.second.row_bytes;
    }
    if (!BULK) asm volatile("cp.async.wait_all;" ::: "memory");
    return true;
}

WN_DEVICE void make_signals(const wn_thin_plan *plan, const wn_thin_block *block) {
    const wn_thin_part *part = &plan->parts[block->part % WN_MAX_PRODUCTS];
    unsigned signals = block->memory;
    if (threadIdx.x % WN_WARP == 0) {
#pragma unroll 1
        for (unsigned slot = 0; slot < part->slots; slot++) {
            wn_signal_init(wn_arrived_signal(signals, slot), wn_copy_arrivals(plan->bulk_copies));
            wn_signal_init(wn_used_signal(signals, slot),
                           part->splits * (part->bundle * part->per_stage >> part->twins));
        }
        wn_before_bulk_copies();
    }
    __syncwarp();
}

#endif
