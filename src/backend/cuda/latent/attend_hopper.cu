/* A prompt's latent attention on Hopper. A block stays on its multiprocessor and takes one token after another.
 *
 * The four warps of each half of the columns are a warpgroup. While the tensor cores add one batch to the sums, those
 * warps trade the next batch's scores and take their softmax. A third warpgroup gives them most of its registers, and
 * gathers batches into a ring of stages, running ahead into the next token. */
#include "backend/cuda/latent/prompt.cuh"
#include "backend/cuda/warpgroup.cuh"

enum { STAGES = 5, GATHER_THREADS = 128, THREADS = WN_PROMPT_THREADS + GATHER_THREADS };

/* Registers are a few short, so the last tiles of each half's queries wait in shared memory. */
enum { PARKED_TILES = 2, HELD_TILES = WN_HALF_TILES - PARKED_TILES };

struct warpgroup_memory {
    wn_latent_batch batches[STAGES];
    wn_staged<WN_PROMPT_HEADS, 2 * PARKED_TILES * WN_TILE> parked;
    wn_traded_scores traded[2];
    wn_token_memory token;
    uint64_t filled[STAGES], emptied[STAGES]; /* barriers */
};

#if WN_WARPGROUPS_EXIST
/* ---- The ring. Batches are numbered through all of a block's tokens. ---- */

WN_DEVICE void start_barrier(uint64_t *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(wn_shared_address(barrier)), "r"(arrivals) : "memory");
}

/* Waits until a barrier has been passed for the time numbered `round`, from 0. Round -1 is over at once. */
WN_DEVICE void await_round(uint64_t *barrier, unsigned round) {
    asm volatile("{ .reg .pred over;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
                 "@!over bra again; }" ::"r"(wn_shared_address(barrier)),
                 "r"(round % 2)
                 : "memory");
}

WN_DEVICE void arrive_after_copies(uint64_t *barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(wn_shared_address(barrier)) : "memory");
}

WN_DEVICE void await_batch(warpgroup_memory *shared, unsigned batch) {
    await_round(shared->filled + batch % STAGES, batch / STAGES);
    wn_publish_staged();
}

WN_DEVICE void release_batch(warpgroup_memory *shared, unsigned batch) {
    uint32_t barrier = wn_shared_address(shared->emptied + batch % STAGES);
    if (wn_lane() == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* ---- Gathering ---- */

WN_DEVICE void prefetch_queries(const wn_latent_attention &attention, int row) {
    int first = blockIdx.y * WN_PROMPT_HEADS, head = first + threadIdx.x - WN_PROMPT_THREADS;
    if (row >= attention.window.rows.count || head >= min(first + WN_PROMPT_HEADS, attention.heads)) return;
    const float *query = attention.q + ((size_t)row * attention.heads + head) * WN_LATENT_DIM;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(query), "n"(WN_LATENT_DIM * sizeof *query));
}

WN_DEVICE void gather_tokens(const wn_latent_prompt &prompt, warpgroup_memory *shared) {
    enum { APART = GATHER_THREADS / 8 };
    int place = threadIdx.x % GATHER_THREADS / 8;
    unsigned batch = 0;
    for (int row = blockIdx.x; row < prompt.attention.window.rows.count; row += gridDim.x) {
        wn_latent_slots slots = wn_read_slots(prompt, row);
#pragma unroll 1
        for (int first = 0; first < slots.count; first += WN_PROMPT_BATCH, batch++) {
            int slot = first + place;
            int upper = wn_table_row(prompt, row, slots, slot), lower = wn_table_row(prompt, row, slots, slot + APART);
            await_round(shared->emptied + batch % STAGES, batch / STAGES - 1);
            wn_stage_row(prompt, upper, slot < slots.count, shared->batches[batch % STAGES], place);
            wn_stage_row(prompt, lower, slot + APART < slots.count, shared->batches[batch % STAGES], place + APART);
            arrive_after_copies(shared->filled + batch % STAGES);
        }
        prefetch_queries(prompt.attention, row + gridDim.x);
    }
    wn_copy_commit();
    wn_copy_wait<0>();
}

/* ---- Products ---- */

typedef uint32_t batch_shares[WN_BATCH_TILES][4];

#define TILE(c) "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])
#define TILES(c, i) TILE(c[i]), TILE(c[i + 1]), TILE(c[i + 2]), TILE(c[i + 3])
#define OPERANDS(a, b) "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define PARKED_PRODUCT                                                                                                \
    "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {" TEN() "%10, %11, %12, %13, %14, %15}, %16, %17, 1, 1, 1, " \
                                                                 "0, 0;"
#define SUM_PRODUCT                                                                                                \
    "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) \
        TEN(8) TEN(9) TEN(10) TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, "                          \
                                      "{%128, %129, %130, %131}, %132, 1, 1, 1, 1;"

WN_DEVICE void commit_products(void) {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> WN_DEVICE void await_products(void) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int TILES> WN_DEVICE void pin_operands(uint32_t left[][4]) {
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) asm volatile("" : "+r"(left[i / 4][i % 4])::"memory");
}

WN_DEVICE void park_queries(warpgroup_memory *shared, const wn_head_registers &heads) {
#pragma unroll
    for (int i = 0; i < 4 * PARKED_TILES; i++) {
        int tile = i / 4, e = i % 4 * 2, column = (wn_column_half() * PARKED_TILES + tile) * WN_TILE + wn_sum_column(e);
        *(uint32_t *)wn_staged_value(shared->parked, wn_head_warp() * WN_TILE, wn_sum_row(e), column) =
            heads.queries[HELD_TILES + tile][i % 4];
    }
}

WN_DEVICE void start_scores(const warpgroup_memory *shared, int half, const wn_head_registers &heads,
                            const wn_half_batch &batch, wn_batch_scores scores) {
    uint64_t rows = wn_describe_staged(batch);
    uint64_t parked = wn_describe_staged(shared->parked) + half * wn_tile_distance(shared->parked, 0, PARKED_TILES);
#pragma unroll
    for (int tile = 0; tile < HELD_TILES; tile++)
        wn_start_two_transposed(scores, heads.queries[tile], rows + wn_tile_distance(batch, 0, tile), tile > 0);
#pragma unroll
    for (int tile = 0; tile < PARKED_TILES; tile++)
        asm volatile(PARKED_PRODUCT
                     : TILE(scores[0]), TILE(scores[1])
                     : "l"(parked + wn_tile_distance(shared->parked, 0, tile)),
                       "l"(rows + wn_tile_distance(batch, 0, HELD_TILES + tile)));
    commit_products();
}

/* These products span four lines, so bits 16 and up of the description must give the distance between two. */
WN_DEVICE void start_sums(wn_head_registers &heads, const wn_half_batch &batch, const batch_shares shares) {
    uint64_t rows = wn_describe_staged(batch) + ((wn_tile_distance(batch, 0, 4) - 8 * 8) << 16);
#pragma unroll
    for (int tile = 0; tile < WN_BATCH_TILES; tile++) {
        uint64_t values = rows + wn_tile_distance(batch, tile, 0);
        asm volatile(SUM_PRODUCT
                     : TILES(heads.sums, 0), TILES(heads.sums, 4), TILES(heads.sums, 8), TILES(heads.sums, 12)
                     : OPERANDS(shares[tile], values));
    }
    commit_products();
}

WN_DEVICE wn_half_batch &half_of(warpgroup_memory *shared, int half, unsigned batch) {
    return wn_own_half(shared->batches + batch % STAGES, half);
}

/* From a batch's partial scores to its shares. */
WN_DEVICE void weigh_batch(warpgroup_memory *shared, unsigned batch, int left, wn_head_registers &heads,
                           wn_batch_scores &scores, float fades[2]) {
    wn_pin_sums(scores);
    wn_trade_scores(shared->traded + batch % 2, scores);
    wn_share_out(heads, scores, left, fades);
    wn_pin_sums(scores);
}

WN_DEVICE void round_shares(batch_shares &shares, const wn_batch_scores scores) {
#pragma unroll
    for (int tile = 0; tile < WN_BATCH_TILES; tile++) wn_round_tile(shares[tile], scores[tile]);
    pin_operands<WN_BATCH_TILES>(shares);
}

/* Takes a token's `count` slots, from `batch` on. Returns the next token's first batch. */
WN_DEVICE unsigned attend_batches(warpgroup_memory *shared, int half, unsigned batch, int count,
                                  wn_head_registers &heads) {
    wn_batch_scores scores = {};
    batch_shares shares;
    float fades[2];
    park_queries(shared, heads);
    await_batch(shared, batch);
    asm volatile("bar.sync %0, %1;" ::"r"(1 + WN_HALF_WARPS + wn_column_half()), "n"((int)WN_HALF_THREADS) : "memory");
    pin_operands<HELD_TILES>(heads.queries);
    wn_begin_products();
    start_scores(shared, half, heads, half_of(shared, half, batch), scores);
    if (count > WN_PROMPT_BATCH) await_batch(shared, batch + 1);
    await_products<0>();
    weigh_batch(shared, batch, count, heads, scores, fades);
    round_shares(shares, scores);
    for (int left = count - WN_PROMPT_BATCH; left > 0; left -= WN_PROMPT_BATCH, batch++) {
        const wn_half_batch &values = half_of(shared, half, batch), &keys = half_of(shared, half, batch + 1);
        wn_pin_sums(heads.sums);
        wn_begin_products();
        start_scores(shared, half, heads, keys, scores);
        start_sums(heads, values, shares);
        if (left > WN_PROMPT_BATCH) await_batch(shared, batch + 2);
        await_products<1>();
        weigh_batch(shared, batch + 1, left, heads, scores, fades);
        await_products<0>();
        wn_pin_sums(heads.sums);
        release_batch(shared, batch);
        wn_fade_sums(heads, fades);
        round_shares(shares, scores);
    }
    wn_pin_sums(heads.sums);
    wn_begin_products();
    start_sums(heads, half_of(shared, half, batch), shares);
    await_products<0>();
    wn_pin_sums(heads.sums);
    release_batch(shared, batch);
    return batch + 1;
}

WN_DEVICE void attend_tokens(const wn_latent_prompt &prompt, warpgroup_memory *shared, int half) {
    unsigned batch = 0;
    for (int row = blockIdx.x; row < prompt.attention.window.rows.count; row += gridDim.x) {
        wn_raw_queries raw;
        wn_head_registers heads;
        wn_load_queries(prompt.attention, row, raw);
        int count = wn_read_slots(prompt, row).count;
        wn_prepare_heads(prompt, row, &shared->token, raw, heads);
        batch = attend_batches(shared, half, batch, count, heads);
        wn_write_heads(prompt.attention, row, &shared->token, heads);
    }
}
#endif

static __global__ void __launch_bounds__(THREADS, 1) attend_latents_by_warpgroups(wn_latent_prompt prompt) {
#if WN_WARPGROUPS_EXIST
    warpgroup_memory *shared = wn_shared_as<warpgroup_memory>();
    if (threadIdx.x < STAGES) {
        start_barrier(shared->filled + threadIdx.x, GATHER_THREADS);
        start_barrier(shared->emptied + threadIdx.x, WN_PROMPT_THREADS / WN_WARP);
    }
    __syncthreads();
    wn_kernel_begin();
    int half = wn_uniform(wn_column_half());
    if (half == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        gather_tokens(prompt, shared);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        attend_tokens(prompt, shared, half);
    }
#endif
}

/* Built for any target but sm_90a, the kernel is empty, and so has too few registers to hold its sums. */
bool wn_has_latent_warpgroups(wn_cuda *cuda) {
    cudaFuncAttributes attributes;
    return wn_cuda_check(cuda, cudaFuncGetAttributes(&attributes, attend_latents_by_warpgroups), "finding a kernel") &&
           attributes.numRegs > WN_HALF_TILES * WN_TILE_SUMS;
}

void wn_attend_by_warpgroups(wn_cuda *cuda, const wn_latent_prompt *prompt) {
    const wn_latent_attention &attention = prompt->attention;
    int groups = WN_CEIL_DIV(attention.heads, WN_PROMPT_HEADS);
    dim3 blocks(WN_MIN(attention.window.rows.count, WN_MAX(cuda->multiprocessors / groups, 1)), groups);
    WN_LAUNCH(cuda, wn_grid(blocks, THREADS, sizeof(warpgroup_memory)), attend_latents_by_warpgroups, *prompt);
}
