/* The delta rule of a prompt, 64 rows at a time on tensor cores.
 *
 * Let S be a head's matrix before a chunk, and D(i, j) the decay from after row j to after row i. Row i adds k_i d_i^T,
 * and within the chunk
 *
 *     d_i = beta_i (v_i - D(i, start) S^T k_i - sum over j < i of D(i, j) (k_i . k_j) d_j)
 *     o_i = D(i, start) S^T q_i + sum over j <= i of D(i, j) (q_i . k_j) d_j
 *
 * One kernel prepares all that does not depend on S, for all chunks at once. A second walks through the chunks, and
 * solves the first equation by forward substitution in tiles of 16 rows. */
#include "backend/cuda/delta_net.cuh"
#include "backend/cuda/tiles.cuh"

enum {
    DIM = 128,
    TAPS = 4,
    CHUNK = 64,
    STRIPS = CHUNK / WN_TILE,
    DIM_TILES = DIM / WN_TILE,
    TRIANGLE = STRIPS * (STRIPS + 1) / 2,
    MAX_GROUP = 8, /* value heads to a key head */
};

/* A chunk of one key head. Both structs are the same in global and in shared memory. */
struct chunk_keys {
    wn_staged<CHUNK, DIM> q, k;
};

/* A chunk of one value head. Tiles of a lower triangle lie transposed, as each lane's right operand. */
struct alignas(128) chunk_rule {
    uint4 solve[TRIANGLE][WN_WARP]; /* -D (k . k); but on the diagonal, what turns a strip's remainder into its d */
    uint4 mix[TRIANGLE][WN_WARP];   /* D (q . k) */
    float log_decay[CHUNK];         /* log2 D(i, start) */
    float from_start[CHUNK], to_end[CHUNK];
    uint64_t saves; /* a bit for each row */
};

struct chunks {
    int count;
    chunk_keys *keys;  /* [count][key_heads] */
    chunk_rule *rules; /* [count][value_heads] */
    __half *values;    /* [value_heads][count * CHUNK][DIM]: v, which o then replaces */
};

WN_DEVICE int triangle_tile(int down, int across) {
    return down * (down + 1) / 2 + across;
}

/* ---- Preparing ---- */

enum { PREPARE_THREADS = STRIPS * WN_WARP };

struct preparation {
    chunk_keys keys;
    float log_decay[MAX_GROUP][CHUNK], beta[MAX_GROUP][CHUNK];
    float diagonal[STRIPS][WN_TILE][WN_TILE]; /* k . k */
};

/* The block's value head number `member`. */
WN_DEVICE int member_head(const wn_delta &delta, int member) {
    return member * delta.key_heads + blockIdx.x;
}

WN_DEVICE chunk_rule *member_rule(const wn_delta &delta, const chunks &all, int member) {
    return all.rules + (size_t)blockIdx.y * delta.value_heads + member_head(delta, member);
}

/* A warp convolves its strip of one head, four channels to a lane. Rows past the prompt's end get finite values. */
WN_DEVICE void convolve_strip(const wn_delta &delta, const float *history, int head, float4 out[WN_TILE]) {
    int channel = head * DIM + 4 * wn_lane(), first = blockIdx.y * CHUNK + wn_warp() * WN_TILE;
    float4 x[WN_TILE + TAPS - 1], weights[4];
#pragma unroll
    for (int i = 0; i < WN_TILE + TAPS - 1; i++) {
        int row = min(first + i - (TAPS - 1), delta.rows.count - 1);
        const float *rows = i < TAPS - 1 && row < 0 ? history + (TAPS - 1) * delta.qkv.width : delta.qkv.rows;
        x[i] = wn_load4(rows + (ptrdiff_t)row * delta.qkv.width + channel);
    }
#pragma unroll
    for (int c = 0; c < 4; c++) weights[c] = wn_load4(delta.conv + (channel + c) * TAPS);
#pragma unroll
    for (int i = 0; i < WN_TILE; i++) {
        out[i].x = wn_silu(wn_dot4(weights[0], {x[i].x, x[i + 1].x, x[i + 2].x, x[i + 3].x}));
        out[i].y = wn_silu(wn_dot4(weights[1], {x[i].y, x[i + 1].y, x[i + 2].y, x[i + 3].y}));
        out[i].z = wn_silu(wn_dot4(weights[2], {x[i].z, x[i + 1].z, x[i + 2].z, x[i + 3].z}));
        out[i].w = wn_silu(wn_dot4(weights[3], {x[i].w, x[i + 1].w, x[i + 2].w, x[i + 3].w}));
    }
}

/* q and k go to shared memory, and each v to its place. */
WN_DEVICE void convolve_heads(const wn_delta &delta, const chunks &all, preparation *shared, int group) {
    const float *history = (const float *)wn_pointer(delta.rows.table[0].state + delta.qkv.offset);
    int first = wn_warp() * WN_TILE;
#pragma unroll 1
    for (int part = 0; part < 2 + group; part++) {
        float4 strip[WN_TILE];
        convolve_strip(delta, history, part * delta.key_heads + blockIdx.x, strip);
        if (part < 2) {
            wn_staged<CHUNK, DIM> &rows = part == 0 ? shared->keys.q : shared->keys.k;
#pragma unroll
            for (int i = 0; i < WN_TILE; i++)
                wn_store4(wn_staged_value(rows, first, i, 4 * wn_lane()),
                          wn_scale4(strip[i], wn_unit_factor(wn_warp_sum(wn_dot4(strip[i], strip[i])))));
        } else {
            size_t row = ((size_t)member_head(delta, part - 2) * all.count + blockIdx.y) * CHUNK + first;
#pragma unroll
            for (int i = 0; i < WN_TILE; i++) wn_store4(all.values + (row + i) * DIM + 4 * wn_lane(), strip[i]);
        }
    }
}

/* A warp takes one value head's decays and betas. Rows past the prompt's end change nothing. */
WN_DEVICE void prepare_gates(const wn_delta &delta, preparation *shared, int member, chunk_rule *rule) {
    /* A row that forgets more than this forgets everything, and larger sums would cost their differences bits. */
    const float least_log_decay = -40;
    int head = member_head(delta, member);
    float total = 0, sums[CHUNK / WN_WARP];
    uint64_t saves = 0;
#pragma unroll
    for (int half = 0; half < CHUNK / WN_WARP; half++) {
        int i = half * WN_WARP + wn_lane(), row = min((int)blockIdx.y * CHUNK + i, delta.rows.count - 1);
        bool present = (int)blockIdx.y * CHUNK + i == row;
        size_t at = (size_t)row * delta.value_heads + head;
        float log_decay = WN_LOG2_E * wn_log_decay(delta.alpha[at], delta.rate[head], delta.rate_bias[head]);
        sums[half] = total + wn_warp_scan(present ? fmaxf(log_decay, least_log_decay) : 0);
        total = __shfl_sync(WN_ALL_LANES, sums[half], WN_WARP - 1);
        shared->beta[member][i] = present ? wn_sigmoid(delta.beta[at]) : 0;
        saves |= (uint64_t)__ballot_sync(WN_ALL_LANES, present && delta.rows.table[row].save) << half * WN_WARP;
    }
#pragma unroll
    for (int half = 0; half < CHUNK / WN_WARP; half++) {
        int i = half * WN_WARP + wn_lane();
        shared->log_decay[member][i] = rule->log_decay[i] = sums[half];
        rule->from_start[i] = wn_exp2(sums[half]);
        rule->to_end[i] = wn_exp2(total - sums[half]);
    }
    if (wn_lane() == 0) rule->saves = saves;
}

/* A warp takes one tile of k . k or of q . k, which the group's heads share, and decays it for each of them. */
WN_DEVICE void prepare_tile(const wn_delta &delta, const chunks &all, preparation *shared, int group, int tile,
                            bool of_queries) {
    int down = (tile >= 1) + (tile >= 3) + (tile >= 6), across = tile - triangle_tile(down, 0);
    float dots[WN_TILE_SUMS] = {};
#pragma unroll
    for (int s = 0; s < DIM_TILES; s++) {
        uint32_t left[4], right[4];
        wn_load_left(left, of_queries ? shared->keys.q : shared->keys.k, down, s);
        wn_load_transposed(right, shared->keys.k, across, s);
        wn_multiply_tiles(dots, left, right);
    }
    if (!of_queries && down == across) {
#pragma unroll
        for (int e = 0; e < WN_TILE_SUMS; e++) shared->diagonal[down][wn_sum_row(e)][wn_sum_column(e)] = dots[e];
        return;
    }
    for (int member = 0; member < group; member++) {
        const float *log_decay = shared->log_decay[member];
        float decayed[WN_TILE_SUMS];
#pragma unroll
        for (int e = 0; e < WN_TILE_SUMS; e++) {
            int i = down * WN_TILE + wn_sum_row(e), j = across * WN_TILE + wn_sum_column(e);
            decayed[e] = j <= i ? (of_queries ? dots[e] : -dots[e]) * wn_exp2(log_decay[i] - log_decay[j]) : 0;
        }
        uint32_t words[4];
        wn_round_tile(words, decayed);
        chunk_rule *rule = member_rule(delta, all, member);
        (of_queries ? rule->mix : rule->solve)[tile][wn_lane()] = {words[0], words[2], words[1], words[3]};
    }
}

/* A thread takes one row of (I + beta k . k)^-1 beta within a strip, in float32. Decays factor out of the inverse. */
WN_DEVICE void invert_row(const preparation *shared, int member, int row, chunk_rule *rule) {
    int strip = row / WN_TILE, i = row % WN_TILE;
    const float *beta = shared->beta[member] + strip * WN_TILE,
                *log_decay = shared->log_decay[member] + strip * WN_TILE;
    float inverse[WN_TILE];
#pragma unroll
    for (int j = WN_TILE - 1; j >= 0; j--) {
        float sum = i == j;
#pragma unroll
        for (int m = WN_TILE - 1; m > j; m--) sum = fmaf(-inverse[m], shared->diagonal[strip][j][m], sum);
        inverse[j] = beta[j] * sum;
    }
#pragma unroll
    for (int j = 0; j < WN_TILE; j++) inverse[j] *= wn_exp2(fminf(log_decay[i] - log_decay[j], 0));
    uint2 *halves = (uint2 *)&rule->solve[triangle_tile(strip, strip)][i % 8 * 4] + i / 8;
#pragma unroll
    for (int t = 0; t < 4; t++)
        halves[2 * t] = {wn_pack_f16(inverse[2 * t], inverse[2 * t + 1]),
                         wn_pack_f16(inverse[2 * t + 8], inverse[2 * t + 9])};
}

/* A block for each key head and chunk. */
static __global__ void __launch_bounds__(PREPARE_THREADS, 4) prepare_chunks(wn_delta delta, chunks all) {
    __shared__ preparation shared;
    int group = delta.value_heads / delta.key_heads;
    wn_kernel_begin();
    for (int member = wn_warp(); member < group; member += STRIPS)
        prepare_gates(delta, &shared, member, member_rule(delta, all, member));
    convolve_heads(delta, all, &shared, group);
    __syncthreads();

    uint4 *keys = (uint4 *)(all.keys + (size_t)blockIdx.y * delta.key_heads + blockIdx.x);
    for (unsigned i = threadIdx.x; i < sizeof(chunk_keys) / sizeof(uint4); i += PREPARE_THREADS)
        keys[i] = ((const uint4 *)&shared.keys)[i];
#pragma unroll 1
    for (int job = wn_warp(); job < 2 * TRIANGLE; job += STRIPS)
        prepare_tile(delta, all, &shared, group, job % TRIANGLE, job >= TRIANGLE);
    __syncthreads();
    for (int job = threadIdx.x; job < group * CHUNK; job += PREPARE_THREADS)
        invert_row(&shared, job / CHUNK, job % CHUNK, member_rule(delta, all, job / CHUNK));
}

/* ---- Walking ----
 *
 * A warp keeps 16 columns of S for the whole prompt, and needs nothing from other warps. It works on transposes: its
 * columns are the rows of every tile, so S, d and o stay in registers from one product to the next. A lane's two tile
 * rows stand for two adjacent columns. As many warps again only fetch the next chunk. */

enum { WALKERS = 4, WALK_THREADS = 2 * WALKERS * WN_WARP, WALK_COLUMNS = WALKERS * WN_TILE };

struct stage {
    chunk_keys keys;
    chunk_rule rule;
};

typedef float tile_sums[WN_TILE_SUMS];

template <typename T> WN_DEVICE void fetch(T *to, const T *from) {
    enum { FETCHERS = WALK_THREADS - WALKERS * WN_WARP, PIECES = sizeof(T) / sizeof(uint4) };
#pragma unroll
    for (int first = 0; first < PIECES; first += FETCHERS) {
        int i = first + threadIdx.x % FETCHERS;
        if (i < PIECES) wn_copy_async((uint4 *)to + i, (const uint4 *)from + i);
    }
}

/* A lane's four pairs of columns in a tile: pair p is its sums first_sum(p) and first_sum(p) + 2. */
WN_DEVICE int first_sum(int pair) {
    return pair % 2 + pair / 2 * 4;
}

/* Where that pair is in rows of DIM values, from the lane's first column. */
WN_DEVICE int pair_offset(int tile, int pair) {
    return (tile * WN_TILE + wn_sum_column(first_sum(pair))) * DIM;
}

WN_DEVICE void load_values(uint32_t v[STRIPS][4], const __half *values) {
#pragma unroll
    for (int i = 0; i < 4 * STRIPS; i++) v[i / 4][i % 4] = *(const uint32_t *)(values + pair_offset(i / 4, i % 4));
}

/* What S alone gives each row: the remainder v - D S^T k, and D S^T q. */
WN_DEVICE void recall(stage *chunk, const tile_sums state[DIM_TILES], const uint32_t v[STRIPS][4],
                      tile_sums remainder[STRIPS], tile_sums out[STRIPS]) {
#pragma unroll
    for (int s = 0; s < DIM_TILES; s++) {
        uint32_t left[4], right[4];
        wn_round_tile(left, state[s]);
#pragma unroll
        for (int i = 0; i < STRIPS; i++) {
            wn_load_transposed(right, chunk->keys.k, i, s);
            wn_multiply_tiles(remainder[i], left, right);
            wn_load_transposed(right, chunk->keys.q, i, s);
            wn_multiply_tiles(out[i], left, right);
        }
    }
#pragma unroll
    for (int i = 0; i < STRIPS; i++) {
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            int e = first_sum(pair);
            float decay = chunk->rule.from_start[i * WN_TILE + wn_sum_column(e)];
            float2 value = wn_unpack_f16(v[i][pair]);
            remainder[i][e] = fmaf(-decay, remainder[i][e], value.x);
            remainder[i][e + 2] = fmaf(-decay, remainder[i][e + 2], value.y);
            out[i][e] *= decay, out[i][e + 2] *= decay;
        }
    }
}

WN_DEVICE void multiply_prepared(tile_sums sums, const uint32_t left[4], const uint4 tile[WN_WARP]) {
    uint4 words = tile[wn_lane()];
    uint32_t right[4] = {words.x, words.y, words.z, words.w};
    wn_multiply_tiles(sums, left, right);
}

/* Turns remainders into d, strip by strip, and adds what d gives to the outputs. */
WN_DEVICE void solve(const chunk_rule *rule, tile_sums remainder[STRIPS], tile_sums d[STRIPS], tile_sums out[STRIPS]) {
#pragma unroll
    for (int j = 0; j < STRIPS; j++) {
        uint32_t left[4];
        wn_round_tile(left, remainder[j]);
        multiply_prepared(d[j], left, rule->solve[triangle_tile(j, j)]);
        wn_round_tile(left, d[j]);
#pragma unroll
        for (int i = j + 1; i < STRIPS; i++) multiply_prepared(remainder[i], left, rule->solve[triangle_tile(i, j)]);
#pragma unroll
        for (int i = j; i < STRIPS; i++) multiply_prepared(out[i], left, rule->mix[triangle_tile(i, j)]);
    }
}

/* Each row's d as it is left after row `last`, or with a negative `last` after the whole chunk. */
WN_DEVICE void decay_corrections(const chunk_rule *rule, const tile_sums d[STRIPS], int last,
                                 uint32_t left[STRIPS][4]) {
#pragma unroll
    for (int j = 0; j < STRIPS; j++) {
        tile_sums decayed;
#pragma unroll
        for (int e = 0; e < WN_TILE_SUMS; e++) {
            int row = j * WN_TILE + wn_sum_column(e);
            if (last < 0)
                decayed[e] = d[j][e] * rule->to_end[row];
            else
                decayed[e] = row <= last ? d[j][e] * wn_exp2(rule->log_decay[last] - rule->log_decay[row]) : 0;
        }
        wn_round_tile(left[j], decayed);
    }
}

/* Tile s of the matrix after some row, from that before the chunk. */
WN_DEVICE void advance_tile(stage *chunk, const tile_sums before, float decay, const uint32_t left[STRIPS][4], int s,
                            tile_sums after) {
#pragma unroll
    for (int e = 0; e < WN_TILE_SUMS; e++) after[e] = before[e] * decay;
#pragma unroll
    for (int j = 0; j < STRIPS; j++) {
        uint32_t right[4];
        wn_load_right(right, chunk->keys.k, j, s);
        wn_multiply_tiles(after, left[j], right);
    }
}

/* Writes the matrix as it is after a row. It only reads the walk's registers, so it changes no other result. */
WN_DEVICE void save_matrix(stage *chunk, const tile_sums state[DIM_TILES], const tile_sums d[STRIPS], int row,
                           float *to) {
    uint32_t left[STRIPS][4];
    decay_corrections(&chunk->rule, d, row, left);
#pragma unroll
    for (int s = 0; s < DIM_TILES; s++) {
        tile_sums after;
        advance_tile(chunk, state[s], chunk->rule.from_start[row], left, s, after);
#pragma unroll
        for (int pair = 0; pair < 4; pair++)
            *(float2 *)(to + pair_offset(s, pair)) = {after[first_sum(pair)], after[first_sum(pair) + 2]};
    }
}

WN_DEVICE void walk(const wn_delta &delta, const chunks &all, stage *stages, int head) {
    int column = blockIdx.x * WALK_COLUMNS + wn_warp() * WN_TILE + wn_lane() / 4 * 2;
    const float *matrix = wn_delta_matrix(delta, delta.rows.table[0].state, head) + column;
    __half *values = all.values + (size_t)head * all.count * CHUNK * DIM + column;
    tile_sums state[DIM_TILES];
    uint32_t v[STRIPS][4];
#pragma unroll
    for (int i = 0; i < 4 * DIM_TILES; i++) {
        float2 pair = *(const float2 *)(matrix + pair_offset(i / 4, i % 4));
        state[i / 4][first_sum(i % 4)] = pair.x, state[i / 4][first_sum(i % 4) + 2] = pair.y;
    }
    load_values(v, values);

    for (int c = 0; c < all.count; c++, values += CHUNK * DIM) {
        stage *chunk = &stages[c % 2];
        wn_meet<WALK_THREADS>(); /* this chunk has arrived, and the one before it is done */
        tile_sums remainder[STRIPS] = {}, d[STRIPS] = {}, out[STRIPS] = {};
        recall(chunk, state, v, remainder, out);
        load_values(v, c + 1 < all.count ? values + CHUNK * DIM : values);
        solve(&chunk->rule, remainder, d, out);
#pragma unroll
        for (int i = 0; i < 4 * STRIPS; i++)
            *(uint32_t *)(values + pair_offset(i / 4, i % 4)) =
                wn_pack_f16(out[i / 4][first_sum(i % 4)], out[i / 4][first_sum(i % 4) + 2]);

        for (uint64_t saves = chunk->rule.saves; saves; saves &= saves - 1) {
            int row = __ffsll(saves) - 1;
            save_matrix(chunk, state, d, row,
                        wn_delta_matrix(delta, delta.rows.table[c * CHUNK + row].save, head) + column);
        }
        uint32_t left[STRIPS][4];
        decay_corrections(&chunk->rule, d, -1, left);
#pragma unroll
        for (int s = 0; s < DIM_TILES; s++)
            advance_tile(chunk, state[s], chunk->rule.from_start[CHUNK - 1], left, s, state[s]);
    }
}

/* A block for each 64 columns and value head. */
static __global__ void __launch_bounds__(WALK_THREADS, 1) walk_chunks(wn_delta delta, chunks all) {
    stage *stages = wn_shared_as<stage>();
    int head = blockIdx.y;
    wn_await_inputs();
    if (wn_warp() < WALKERS) return walk(delta, all, stages, head);
    for (int c = 0; c < all.count; c++) {
        fetch(&stages[c % 2].keys, all.keys + (size_t)c * delta.key_heads + head % delta.key_heads);
        fetch(&stages[c % 2].rule, all.rules + (size_t)c * delta.value_heads + head);
        wn_copy_commit();
        wn_copy_wait<0>();
        wn_meet<WALK_THREADS>(); /* this chunk has arrived, and the one before it is done */
    }
}

bool wn_delta_chunks_fit(const wn_delta *delta) {
    return delta->dim == DIM && delta->qkv.depth == TAPS - 1 && delta->value_heads % delta->key_heads == 0 &&
           delta->value_heads / delta->key_heads <= MAX_GROUP;
}

wn_readout<__half> wn_delta_chunks(wn_step *step, const wn_delta *delta) {
    chunks all = {WN_CEIL_DIV(step->rows, CHUNK)};
    size_t head_values = (size_t)all.count * CHUNK * DIM;
    all.keys = (chunk_keys *)wn_scratch_take(step, sizeof(chunk_keys) * all.count * delta->key_heads);
    all.rules = (chunk_rule *)wn_scratch_take(step, sizeof(chunk_rule) * all.count * delta->value_heads);
    all.values = (__half *)wn_scratch_take(step, sizeof(__half) * head_values * delta->value_heads);
    if (wn_step_proceed(step)) {
        wn_cuda *cuda = wn_cuda_of(step->backend);
        WN_LAUNCH(cuda, wn_grid(dim3(delta->key_heads, all.count), PREPARE_THREADS), prepare_chunks, *delta, all);
        WN_LAUNCH(cuda, wn_grid(dim3(DIM / WALK_COLUMNS, delta->value_heads), WALK_THREADS, 2 * sizeof(stage)),
                  walk_chunks, *delta, all);
    }
    return {all.values, DIM, head_values};
}
