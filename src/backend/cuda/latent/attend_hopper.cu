/* A prompt's latent attention on Hopper. A block stays on its multiprocessor and takes one token after another.
 *
 * The four warps of each half of the columns are a warpgroup. In one beat, the tensor cores score a batch and add the
 * last but one to the sums, while the warps take the softmax of the batch between. A third warpgroup gives them most of
 * its registers, and gathers queries and batches into a ring of stages, running ahead into the next token. */
#include "backend/cuda/latent/prompt.cuh"
#include "backend/cuda/signals.cuh"
#include "backend/cuda/warpgroup.cuh"

enum {
    STAGES = 5,
    THREADS = WN_PROMPT_THREADS + WN_HALF_THREADS,
    TEAM_WARPS = 2,
    TEAM_THREADS = TEAM_WARPS * WN_WARP,
    TEAMS = WN_HALF_THREADS / TEAM_THREADS,
};

/* Registers are a few short, so the last tiles of each half's queries wait in shared memory. */
enum { PARKED_TILES = 2, HELD_TILES = WN_HALF_TILES - PARKED_TILES };

/* A token's queries pass through the ring too: a stage holds some tiles of each half. Odd heads swap the two tiles of
 * each 128 bytes, so that eight lanes read from all banks. */
enum { QUERY_STAGES = 4, STAGE_TILES = WN_HALF_TILES / QUERY_STAGES };
typedef float4 query_stage[WN_PROMPT_HEADS][2 * STAGE_TILES * 4];

struct warpgroup_memory {
    wn_latent_batch batches[STAGES];
    wn_staged<WN_PROMPT_HEADS, 2 * PARKED_TILES * WN_TILE> parked;
    wn_trade trades[2];
    wn_token_memory token;
    int slots[STAGES];                        /* of the token that a batch belongs to */
    uint64_t filled[STAGES], emptied[STAGES]; /* barriers */
};

#if WN_WARPGROUPS_EXIST
WN_DEVICE void meet_warpgroup(void) {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + WN_HALF_WARPS + wn_column_half()) : "memory");
}

/* ---- The ring. Batches are numbered through all of a block's tokens. ---- */

/* Waits until a barrier has been passed for the time numbered `round`, from 0. Round -1 is over at once. */
WN_DEVICE void await_round(uint64_t *barrier, unsigned round) {
    wn_signal_await(wn_shared_address(barrier), round % 2);
}

WN_DEVICE void await_batch(warpgroup_memory *shared, unsigned batch) {
    await_round(shared->filled + batch % STAGES, batch / STAGES);
}

WN_DEVICE void release_batch(warpgroup_memory *shared, unsigned batch) {
    wn_signal_arrive_each(wn_shared_address(shared->emptied + batch % STAGES));
}

/* At least two, which the pipeline needs to fill. */
WN_DEVICE int count_batches(int slots) {
    return max(WN_CEIL_DIV(slots, WN_PROMPT_BATCH), 2);
}

WN_DEVICE float4 *query_piece(warpgroup_memory *shared, unsigned batch, int head, int piece) {
    return &(*(query_stage *)&shared->batches[batch % STAGES])[head][piece ^ head % 2 * 4];
}

/* ---- Gathering. Teams take turns, since one must see its rows arrive before it can publish them to wgmma. ---- */

WN_DEVICE void await_room(warpgroup_memory *shared, unsigned batch) {
    await_round(shared->emptied + batch % STAGES, batch / STAGES - 1);
}

WN_DEVICE void gather_queries(const wn_latent_attention &attention, warpgroup_memory *shared, int row, int part,
                              unsigned batch) {
    int member = wn_warp() % TEAM_WARPS, last = attention.heads - 1 - blockIdx.y * WN_PROMPT_HEADS;
    int column = wn_lane() / 16 * (WN_LATENT_DIM / 2) + part * STAGE_TILES * WN_TILE + wn_lane() % 16 * 4;
    const float *from = attention.q + wn_head_offset(attention, row, 0) + column;
    await_room(shared, batch);
#pragma unroll 4
    for (int i = 0; i < WN_PROMPT_HEADS; i += TEAM_WARPS)
        wn_copy_async(query_piece(shared, batch, i + member, wn_lane()), from + min(i + member, last) * WN_LATENT_DIM);
    wn_signal_after_copies(wn_shared_address(shared->filled + batch % STAGES));
}

WN_DEVICE void gather_batch(const wn_latent_prompt &prompt, warpgroup_memory *shared, int row, wn_latent_slots slots,
                            int first, unsigned batch) {
    int found = wn_table_row(prompt, row, slots, first + wn_lane());
    await_room(shared, batch);
#pragma unroll 2
    for (int i = 0; i < WN_PROMPT_BATCH; i += TEAM_THREADS / 8) {
        int place = i + threadIdx.x % TEAM_THREADS / 8;
        wn_stage_row(prompt, __shfl_sync(WN_ALL_LANES, found, place), first + place < slots.count,
                     shared->batches[batch % STAGES], place);
    }
    if (threadIdx.x % TEAM_THREADS == 0) shared->slots[batch % STAGES] = slots.count;
    wn_copy_commit();
    wn_copy_wait<0>();
    wn_publish_staged();
    wn_signal_arrive_each(wn_shared_address(shared->filled + batch % STAGES));
}

WN_DEVICE void gather_tokens(const wn_latent_prompt &prompt, warpgroup_memory *shared) {
    const wn_latent_attention &attention = prompt.attention;
    int part = wn_uniform(threadIdx.x / TEAM_THREADS % TEAMS);
    unsigned batch = part;
    for (int row = blockIdx.x; row < attention.window.rows.count; row += gridDim.x) {
        for (int i = wn_lane() * WN_WARP; i < attention.top; i += WN_WARP * WN_WARP)
            wn_prefetch_line(wn_list_of(attention, row) + i);
#pragma unroll 1
        for (; part < QUERY_STAGES; part += TEAMS, batch += TEAMS) gather_queries(attention, shared, row, part, batch);
        wn_latent_slots slots = wn_read_slots(prompt, row);
        int count = count_batches(slots.count);
#pragma unroll 1
        for (part -= QUERY_STAGES; part < count; part += TEAMS, batch += TEAMS)
            gather_batch(prompt, shared, row, slots, part * WN_PROMPT_BATCH, batch);
        part -= count;
    }
}

/* ---- Products ---- */

#define TILE(c) "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])
#define TILES(c, i) TILE(c[i]), TILE(c[i + 1]), TILE(c[i + 2]), TILE(c[i + 3])
#define OPERANDS(a, b) "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define PARKED_SUMS "{" TEN() "%10, %11, %12, %13, %14, %15}"
#define PARKED_PRODUCT "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 " PARKED_SUMS ", %16, %17, 1, 1, 1, 0, 0;"
#define SUM_PRODUCT                                                                                                \
    "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) \
        TEN(8) TEN(9) TEN(10) TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, "                          \
                                      "{%128, %129, %130, %131}, %132, 1, 1, 1, 1;"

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
    wn_commit_products();
}

/* These products span four lines, so bits 16 and up of the description must give the distance between two. */
WN_DEVICE void start_sums(wn_head_registers &heads, const wn_half_batch &batch, const wn_batch_shares shares) {
    uint64_t rows = wn_describe_staged(batch) + ((wn_tile_distance(batch, 0, 4) - 8 * 8) << 16);
#pragma unroll
    for (int tile = 0; tile < WN_BATCH_TILES; tile++) {
        uint64_t values = rows + wn_tile_distance(batch, tile, 0);
        asm volatile(SUM_PRODUCT
                     : TILES(heads.sums, 0), TILES(heads.sums, 4), TILES(heads.sums, 8), TILES(heads.sums, 12)
                     : OPERANDS(shares[tile], values));
    }
    wn_commit_products();
}

WN_DEVICE wn_half_batch &half_of(warpgroup_memory *shared, int half, unsigned batch) {
    return wn_own_half(shared->batches + batch % STAGES, half);
}

/* What is on its way from one beat to the next. */
struct pipeline {
    wn_batch_scores scores;
    wn_own_scores own;
    wn_batch_shares shares;
    unsigned batch; /* the one to score */
    int left;       /* slots from the batch before it on */
};

/* Scores a batch, weighs the one before it, and sums the one before that. */
template <bool SCORE, bool WEIGH, bool SUM>
WN_DEVICE void beat(warpgroup_memory *shared, int half, wn_head_registers &heads, pipeline &line) {
    wn_trade *trade = shared->trades + line.batch % 2;
    wn_own_shares own, other;
    if (SCORE) {
        wn_begin_products();
        start_scores(shared, half, heads, half_of(shared, half, line.batch), line.scores);
    }
    /* Only a token's first or last batch can be short. */
    if (WEIGH && SCORE) own = wn_offer_shares(trade, heads, line.own, SUM ? WN_PROMPT_BATCH : line.left);
    if (SUM) {
        wn_begin_products();
        start_sums(heads, half_of(shared, half, line.batch - 2), line.shares);
    }
    if (WEIGH && !SCORE) own = wn_offer_shares(trade, heads, line.own, line.left);
    if (SCORE) {
        wn_await_products<SUM>();
        wn_pin_sums(line.scores);
        wn_offer_scores(trade, half, line.scores);
    }
    if (SCORE || WEIGH) wn_meet_partner();
    if (SCORE) line.own = wn_take_scores(trade, half, line.scores);
    if (WEIGH) other = wn_take_shares(trade);
    if (SCORE && (!WEIGH || line.left > 2 * WN_PROMPT_BATCH)) await_batch(shared, line.batch + 1);
    if (SUM) {
        wn_await_products<0>();
        wn_pin_sums(heads.sums);
        release_batch(shared, line.batch - 2);
    }
    if (WEIGH && !SUM) own.fade = other.fade = 1; /* the sums are still zeros */
    if (WEIGH) {
        wn_join_shares(heads, half, own, other, line.shares);
        wn_pin_sums(heads.sums);
        pin_operands<WN_BATCH_TILES>(line.shares);
    }
    line.batch++;
    line.left -= WN_PROMPT_BATCH;
}

/* Takes a token's slots, from `batch` on. Returns the batch after its last. */
WN_DEVICE unsigned attend_batches(warpgroup_memory *shared, int half, unsigned batch, wn_head_registers &heads) {
    park_queries(shared, heads);
    wn_publish_staged();
    await_batch(shared, batch);
    pipeline line = {};
    line.batch = batch;
    line.left = wn_uniform(shared->slots[batch % STAGES]) + WN_PROMPT_BATCH;
    meet_warpgroup();
    pin_operands<HELD_TILES>(heads.queries);
    beat<true, false, false>(shared, half, heads, line);
    beat<true, true, false>(shared, half, heads, line);
    while (line.left > WN_PROMPT_BATCH) beat<true, true, true>(shared, half, heads, line);
    beat<false, true, true>(shared, half, heads, line);
    beat<false, false, true>(shared, half, heads, line);
    return line.batch - 2;
}

WN_DEVICE void take_queries(warpgroup_memory *shared, int half, unsigned batch, wn_raw_queries &raw) {
#pragma unroll
    for (int part = 0; part < QUERY_STAGES; part++) {
        await_batch(shared, batch + part);
#pragma unroll
        for (int i = 0; i < 2 * STAGE_TILES; i++) {
            int side = i % 2, tile = i / 2, piece = (half * STAGE_TILES + tile) * 4 + wn_lane() % 4;
            raw.quads[side][part * STAGE_TILES + tile] = *query_piece(shared, batch + part, wn_side_head(side), piece);
        }
        release_batch(shared, batch + part);
    }
}

/* Blocks in step would all write their results at once, and wait for memory. So they spread over a token's time. */
WN_DEVICE void fall_out_of_step(const wn_latent_prompt &prompt) {
    enum { BEAT_CYCLES = 1400, LEAST_TOKENS = 8 };
    if (prompt.attention.window.rows.count < LEAST_TOKENS * (int)gridDim.x) return;
    int beats = count_batches(wn_count_slots(prompt.attention, prompt.first_position).count);
    long long until = clock64() + beats * (BEAT_CYCLES * blockIdx.x / gridDim.x);
    while (clock64() < until) continue;
}

template <bool NARROW>
WN_DEVICE void attend_tokens(const wn_latent_prompt &prompt, warpgroup_memory *shared, int half) {
    unsigned batch = 0;
    wn_keep_sink(prompt.attention, &shared->token);
    fall_out_of_step(prompt);
    for (int row = blockIdx.x; row < prompt.attention.window.rows.count; row += gridDim.x) {
        wn_raw_queries raw;
        wn_head_registers heads;
        take_queries(shared, half, batch, raw);
        wn_prepare_heads(prompt, row, &shared->token, raw, heads);
        batch = attend_batches(shared, half, batch + QUERY_STAGES, heads);
        wn_write_heads<NARROW>(prompt.attention, row, &shared->token, heads);
    }
}
#endif

template <bool NARROW>
static __global__ void __launch_bounds__(THREADS, 1) attend_latents_by_warpgroups(wn_latent_prompt prompt) {
#if WN_WARPGROUPS_EXIST
    warpgroup_memory *shared = wn_shared_as<warpgroup_memory>();
    if (threadIdx.x < STAGES) {
        wn_signal_init(wn_shared_address(shared->filled + threadIdx.x), TEAM_THREADS);
        wn_signal_init(wn_shared_address(shared->emptied + threadIdx.x), WN_PROMPT_THREADS);
    }
    __syncthreads();
    wn_kernel_begin();
    int half = wn_uniform(wn_column_half());
    if (half == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        gather_tokens(prompt, shared);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        attend_tokens<NARROW>(prompt, shared, half);
    }
#endif
}

bool wn_has_latent_warpgroups(wn_cuda *cuda) {
    if (sizeof(warpgroup_memory) > cuda->shared_limit) return false;
    return wn_registers_of(cuda, attend_latents_by_warpgroups<true>) > WN_HALF_TILES * WN_TILE_SUMS;
}

void wn_attend_by_warpgroups(wn_cuda *cuda, const wn_latent_prompt *prompt) {
    const wn_latent_attention &attention = prompt->attention;
    int groups = WN_CEIL_DIV(attention.heads, WN_PROMPT_HEADS);
    dim3 blocks(WN_MIN(attention.window.rows.count, WN_MAX(cuda->multiprocessors / groups, 1)), groups);
    wn_launch(cuda, wn_grid(blocks, THREADS, sizeof(warpgroup_memory)), "attend_latents_by_warpgroups",
              attention.narrow ? attend_latents_by_warpgroups<true> : attend_latents_by_warpgroups<false>, *prompt);
}
