/* The routed experts of a decode step. Their weights are known late and are many, so warps do not share tiles as in the
 * thin kernel. Each fetches a tile for itself, multiplies it from end to end by its team's inputs, and writes the
 * results: one long loop, and no meeting after the inputs are staged. */
#include "backend/cuda/matrix/solo_block.cuh"

enum {
    LEAST_SLOTS = 5,           /* of a block, whatever its teams; with fewer, the thin kernel takes the experts */
    LENDER_SLOTS = 12,         /* that the down keeps when it lends memory to the gate */
    MOST_TILE_BYTES = 9 << 10, /* longer tiles leave too few warps at work, and then that kernel is faster too */
    OVERSHOOT = 768,           /* lanes read less than this past the end of a row */
    EAGER_BYTES = 32 << 10,    /* of gate and up; more would delay the loads of the inputs */
    MOST_ROWS = 16384,         /* so that a place in the line, times the grid, fits a word */
};

/* Two blocks fill a multiprocessor's registers. Most types of long blocks need more, and leave room for fewer slots. */
WN_INLINE constexpr int warps_for(int type, int block_groups) {
    return block_groups > 2 && type != WN_Q2_K ? 12 : WN_SOLO_WARPS;
}

/* A stride of a row is so many adjacent groups for each of four lanes. These two types take enough to make an odd
 * number of words, so that the lanes read from different banks. */
WN_INLINE constexpr int stride_groups(int type, int block_groups) {
    return type == WN_IQ2_XXS ? 2 * block_groups : type == WN_Q2_K ? block_groups : wn_lane_groups(type, block_groups);
}

/* ---- The kernel ---- */

template <typename BLOCK_, wn_type TYPE_, int BLOCK_GROUPS_> struct solo_type {
    typedef BLOCK_ BLOCK;
    static constexpr wn_type TYPE = TYPE_;
    static constexpr int BLOCK_GROUPS = BLOCK_GROUPS_, WARPS = warps_for(TYPE, BLOCK_GROUPS);
    static constexpr int GROUPS = wn_lane_groups(TYPE, BLOCK_GROUPS), OWN = stride_groups(TYPE, BLOCK_GROUPS);
    static constexpr unsigned INPUTS = sizeof(wn_solo_header) + wn_codebook_bytes(TYPE);
};

/* A lane's places for the first stride of a tile. Lane 4r + t reads row r. */
struct lane_work {
    unsigned weights;      /* from the start of a slot */
    unsigned x, summaries; /* from the start of a line */
    unsigned group;        /* within a packed block */
    int groups;            /* from there to the row's end */
};

/* Past the end of a row, a lane multiplies whatever lies there, and drops the result. */
template <typename P, int SIZE, typename DIAGONAL>
WN_DEVICE void multiply_tile(const wn_solo_job *job, lane_work at, unsigned codebook, const unsigned lines[SIZE],
                             DIAGONAL *diagonal, float sums[WN_TEAM]) {
    typedef typename P::BLOCK BLOCK;
    auto add_groups = [&](unsigned weights, unsigned first, unsigned further, bool inside) {
        float more[SIZE];
        WN_EACH(member, SIZE) more[member] = sums[member];
#pragma unroll(P::TYPE == WN_Q6_K && SIZE > 1 ? 1 : P::GROUPS)
        for (unsigned i = 0; i < P::GROUPS; i++) {
            wn_group group;
            describe_for_inputs<P::TYPE>(&group, wn_shared_at<BLOCK>(weights), first, i, codebook);
            WN_EACH(member, SIZE) {
                unsigned place = lines[member] + further + i * wn_group_bytes(1);
                uint4 b =
                    diagonal->load(SIZE > 1 ? member : i, at.x + place, WN_COUNT(diagonal->words) > 2 && member % 2);
                float4 of = *wn_shared_at<float4>(at.summaries + place);
                more[member] = add_member(more[member], &group, b, {of.x, of.y, of.z});
            }
        }
        WN_EACH(member, SIZE) sums[member] = 4 * P::OWN == P::BLOCK_GROUPS || inside ? more[member] : sums[member];
    };
    int done = 0;
#pragma unroll(P::OWN == P::GROUPS && SIZE * P::GROUPS <= 2 ? 2 : 1)
    do {
        if constexpr (P::OWN > P::GROUPS) {
#pragma unroll 1
            for (int block = 0; block < P::OWN / P::BLOCK_GROUPS; block++) {
#pragma unroll(SIZE < WN_TEAM ? P::BLOCK_GROUPS / P::GROUPS : P::BLOCK_GROUPS / 4)
                for (int first = 0; first < P::BLOCK_GROUPS; first += P::GROUPS)
                    add_groups(at.weights + block * sizeof(BLOCK), first,
                               block * wn_group_place(WN_INPUT_INT8, 1, P::BLOCK_GROUPS) +
                                   wn_group_place(WN_INPUT_INT8, 1, first),
                               true);
            }
        } else {
            add_groups(at.weights, at.group % P::BLOCK_GROUPS / P::GROUPS * P::GROUPS, 0, done < at.groups);
        }
        at.weights += 4 * P::OWN / P::BLOCK_GROUPS * sizeof(BLOCK);
        constexpr unsigned INPUTS = wn_group_place(WN_INPUT_INT8, 1, 4 * P::OWN);
        at.x += INPUTS, at.summaries += INPUTS;
    } while ((done += 4 * P::OWN) * WN_GROUP < job->cols);
}

/* The warp's tiles of one team, which end before the block's tile `end`. Three members are multiplied as four. */
template <typename P, int SIZE>
WN_DEVICE void serve_team(const wn_solo_job *job, const wn_solo_header *header, const wn_solo_team *team,
                          unsigned first_line, int end, wn_solo_ring *ring) {
    unsigned t = wn_lane() % 4, group = t * P::OWN, row = wn_lane() / 4, lines[SIZE];
    unsigned place = wn_shared_address(header) + P::INPUTS + wn_group_place(WN_INPUT_INT8, 1, group);
    bool paired = job->line.paired;
    unsigned run_rows = WN_TILE_ROWS >> paired;
    lane_work lane = {row / 4 * job->run_pitch + row % 4 * job->row_bytes +
                          group / P::BLOCK_GROUPS * (unsigned)sizeof(typename P::BLOCK),
                      place + row % 2 * 16, place + WN_GROUP, group, (int)(job->cols / WN_GROUP - group)};
    WN_EACH(i, SIZE) {
        int member = min(i, team->members - 1);
        unsigned line = job->all_rows ? wn_input_row(team->choices[member], job->rows_per_choice) : first_line + member;
        lines[i] = line * job->line_bytes;
    }
    lane.x += lines[0], lane.summaries += lines[0];
    WN_EACH(i, SIZE - 1) lines[i + 1] = wn_uniform(lines[i + 1] - lines[0]);
    lines[0] = 0;
    constexpr bool ROOMY = P::WARPS != WN_SOLO_WARPS; /* in registers */
    wn_diagonal<SIZE == WN_TEAM && ROOMY ? 4 : 2> diagonal;
    unsigned out = team->choices[t] * job->outputs + row + (team->first_tile + team->tiles - end) * run_rows;
    bool writes = t < team->members && row < run_rows;
    wn_hold(lane), wn_hold(out);
#pragma unroll 1
    for (; ring->tile < end; ring->tile += ring->warps, ring->turn++) {
        float sums[WN_TEAM] = {};
        lane_work at = lane;
        at.weights += wn_solo_take_tile(job, &header->share, ring);
        multiply_tile<P, SIZE>(job, at, wn_shared_address(header + 1), lines, &diagonal, sums);
        float sum = join_lanes<SIZE>(sums);
        wn_solo_refill(job, &header->share, ring);
        if (paired) sum = wn_gated(sum, __shfl_down_sync(WN_ALL_LANES, sum, 16), job->limit);
        if (writes) job->out[out + ring->tile * run_rows] = sum;
    }
}

/* Unless all rows have lines, those of the second team's members follow the first's. */
WN_DEVICE unsigned lines_of(const wn_solo_job *job, const wn_solo_share *share) {
    return job->all_rows ? job->all_rows : share->teams[0].members + share->teams[1].members;
}

/* The last warps start, since the first ones are fetching. `behind` is as for wn_solo_stage. */
template <typename P, typename BEHIND>
WN_DEVICE void stage_members(const wn_solo_job *job, wn_solo_header *header, int warp, BEHIND behind) {
    const wn_solo_share *share = &header->share;
    unsigned firsts = share->teams[0].members;
    auto row_of = [&](unsigned line) {
        const wn_solo_team *team = &share->teams[line >= firsts];
        return wn_input_row(team->choices[line - (line >= firsts ? firsts : 0)], job->rows_per_choice);
    };
    wn_solo_stage<wn_input_format_of(P::TYPE), P::WARPS, 2>(job, (uint8_t *)header + P::INPUTS, lines_of(job, share),
                                                            P::WARPS - 1 - warp, row_of, behind);
    __syncthreads();
}

template <typename P>
WN_DEVICE void serve_teams(const wn_solo_job *job, const wn_solo_header *header, wn_solo_ring ring) {
    unsigned firsts = header->share.teams[0].members;
#pragma unroll 1
    for (int i = ring.tile >= ring.first_tiles; ring.tile < ring.all_tiles; i++) {
        const wn_solo_team *team = &header->share.teams[i];
        int end = i ? ring.all_tiles : ring.first_tiles;
        if (team->members == 1)
            serve_team<P, 1>(job, header, team, i ? firsts : 0, end, &ring);
        else if (team->members == 2)
            serve_team<P, 2>(job, header, team, i ? firsts : 0, end, &ring);
        else
            serve_team<P, WN_TEAM>(job, header, team, i ? firsts : 0, end, &ring);
    }
}

/* Few rows are all staged while the first warps make the teams, so nothing is left to load behind the weights.
 * The gate's launch lets the down's start only once the choices and slots are final, so the latter makes its teams and
 * fetches its weights before it waits. */
template <typename P>
static __global__ void __launch_bounds__(P::WARPS *WN_WARP, 2) solo_experts(const __grid_constant__ wn_solo_job job) {
    constexpr int TEAM_WARPS = WN_SOLO_CHOICES / WN_WARP;
    extern __shared__ wn_solo_header solo_memory[];
    wn_solo_header *header = solo_memory;
    wn_solo_share *share = &header->share;
    uint4 *choosers = (uint4 *)((uint8_t *)header + job.slots_end) - job.line.experts; /* until the slots are filled */
    int warp = wn_from_lane(wn_warp(), 0);
    WN_EACH(i, WN_SOLO_DEPTH) {
        if (wn_lane() == 0)
            wn_signal_init(wn_shared_address(&header->signals[warp][i]), wn_copy_arrivals(job.bulk_copies));
    }
    if (wn_codebook_bytes(P::TYPE)) wn_codebook_start(P::TYPE, (uint8_t *)(header + 1), P::WARPS * WN_WARP);
    wn_solo_clear(&job.line, share, choosers);
    wn_before_bulk_copies();
    __syncthreads();
    unsigned started = clock_now();
    auto open_ring = [&] {
        return wn_solo_open_ring<P::WARPS>(&job, header, warp, P::INPUTS + lines_of(&job, share) * job.line_bytes);
    };
    if (warp < TEAM_WARPS) {
        if (job.line.paired) wn_await_inputs();
        wn_solo_choice choice = wn_solo_find_teams(&job.line, share, choosers);
        wn_before_bulk_copies();
        wn_meet<WN_SOLO_CHOICES>();
        wn_solo_join_team(share, choice);
        if (threadIdx.x == 0) share->found = clock_now();
        wn_release_next();
        wn_solo_ring first = open_ring();
        if (job.all_rows) wn_solo_fill_ring(&job, share, &first);
    } else if (job.all_rows) {
        wn_solo_stage<wn_input_format_of(P::TYPE), P::WARPS - TEAM_WARPS, 4>(
            &job, (uint8_t *)header + P::INPUTS, job.all_rows, warp - TEAM_WARPS, [](unsigned line) { return line; },
            [] {});
    }
    wn_copy_wait<0>();
    __syncthreads();
    wn_solo_ring ring = open_ring();
    if (!ring.all_tiles) return wn_await_inputs();
    bool filled = job.all_rows && warp < TEAM_WARPS;
    auto fill = [&] {
        if (!filled) wn_solo_fill_ring(&job, share, &ring);
        filled = true;
    };
    if (!filled && warp < job.eager_warps) {
        wn_solo_await_turn(&job, &ring, job.line.paired ? share->found : started + ring.all_tiles * job.delay_cycles);
        fill();
    }
    if (!job.all_rows) stage_members<P>(&job, header, warp, fill);
    serve_teams<P>(&job, header, ring);
}

/* ---- The op ---- */

typedef void solo_kernel(wn_solo_job);

static solo_kernel *kernel_for(int type) {
    switch (type) {
#define KERNEL(name, suffix) \
    case WN_##name: return solo_experts<solo_type<wn_block_##suffix, WN_##name, WN_##name##_VALUES / WN_GROUP>>;
        WN_BLOCK_TYPES(KERNEL)
#undef KERNEL
    default: return NULL;
    }
}

static int groups_of(wn_type type) {
    return WN_CEIL_DIV(wn_type_describe(type)->block_values, WN_GROUP);
}

/* All that the shapes decide. Runs that would start on the same bank lie 16 bytes apart. */
static wn_solo_job shape_job(const wn_cuda *cuda, const wn_weight *weight, bool paired) {
    unsigned run_bytes = WN_TILE_ROWS / 2 * weight->row_bytes;
    wn_solo_job job = {
        {.tiles = weight->rows / (WN_TILE_ROWS >> paired), .tile_step = run_bytes << !paired, .paired = paired}};
    job.cols = weight->cols, job.outputs = weight->rows, job.row_bytes = weight->row_bytes;
    job.pieces = WN_CEIL_DIV(weight->cols, WN_INPUT_PIECE), job.line_bytes = wn_input_bytes(WN_INPUT_INT8, job.pieces);
    job.run_pitch = run_bytes + (run_bytes % 128 ? 0 : 16);
    job.slot_bytes = job.run_pitch + run_bytes;
    job.tile_bytes = 2 * run_bytes, job.copy_bytes = paired || job.run_pitch > run_bytes ? run_bytes : job.tile_bytes;
    job.slots_end = wn_usual_shared(cuda) / 16 * 16 - OVERSHOOT;
    job.per_slot = UINT32_MAX / job.slot_bytes, job.per_row = UINT32_MAX / (2 * job.pieces) + 1;
    job.bulk_copies = cuda->matrix->bulk_copies;
    return job;
}

/* Where so many slots end, beside so many lines. */
static int bytes_for(const wn_solo_job *job, int type, int lines, int slots) {
    return sizeof(wn_solo_header) + wn_codebook_bytes(type) + lines * job->line_bytes + slots * job->slot_bytes;
}

/* The order of summation depends on this, so it must not look at the step's rows. */
static bool suits(const wn_cuda *cuda, const wn_weight *weight, bool paired) {
    wn_solo_job job = shape_job(cuda, weight, paired);
    int block_groups = groups_of(weight->type), own = stride_groups(weight->type, block_groups);
    bool whole_strides = own == wn_lane_groups(weight->type, block_groups) || job.cols % (4 * own * WN_GROUP) == 0;
    return kernel_for(weight->type) && weight->rows % WN_TILE_ROWS == 0 && weight->rows <= MOST_ROWS &&
           job.line.tile_step % 16 == 0 && whole_strides && job.tile_bytes <= MOST_TILE_BYTES &&
           bytes_for(&job, weight->type, 2 * WN_TEAM, LEAST_SLOTS) <= (int)job.slots_end;
}

bool wn_experts_go_solo(const wn_step *step, const wn_experts_op *op) {
    const wn_cuda *cuda = (const wn_cuda *)step->backend;
    return cuda->matrix->solo_experts && op->gate.type == op->up.type && op->gate.row_bytes == op->up.row_bytes &&
           suits(cuda, &op->gate, true) && suits(cuda, &op->down, false);
}

/* What each launch has beyond the usual shared memory. */
struct sharing {
    int gate, down;
    bool whole; /* each has all, and so they do not run side by side */
};

/* The gate wants a slot for each warp, beside the inputs of a full team and a lone member. Where it is its turn to have
 * more than half, it takes that from the down. If the down has too little to lend, several rows gain more from busy
 * warps than from an early start. */
static sharing share_memory(const wn_step *step, const wn_experts_op *op, int blocks) {
    const wn_cuda *cuda = (const wn_cuda *)step->backend;
    wn_solo_job gate = shape_job(cuda, &op->gate, true), down = shape_job(cuda, &op->down, false);
    int rest = wn_most_shared(cuda) - wn_usual_shared(cuda), warps = warps_for(op->gate.type, groups_of(op->gate.type));
    int wanted = bytes_for(&gate, op->gate.type, WN_TEAM + 1, warps) - gate.slots_end;
    int spare = down.slots_end - bytes_for(&down, op->down.type, 2 * WN_TEAM, LENDER_SLOTS);
    if (!rest) return {};
    if (step->rows > 1 && blocks <= cuda->multiprocessors && wanted > WN_MAX(spare, 0))
        return {rest / 16 * 16, rest / 16 * 16, true};
    int lent = wn_alternate(cuda, wn_grid(blocks, 0)).shared_bytes ? WN_MAX(WN_MIN(wanted, spare), 0) / 128 * 128 : 0;
    return {lent, -lent};
}

/* Turns are spread over about the time of a tile, which is longest with a codebook. The down's blocks start beside the
 * gate's, and leave the memory to those for as long as their bytes take. */
static void set_pace(wn_solo_job *job, const wn_cuda *cuda, const wn_experts_op *op) {
    if (!job->line.paired && !cuda->dependent_launch) return;
    float byte_cycles = cuda->matrix->pace / 256.0f, slowness = wn_codebook_bytes(op->gate.type) ? 2.5f : 1.2f;
    job->turn_cycles = (unsigned)(slowness * byte_cycles * job->tile_bytes);
    if (!job->line.paired)
        job->delay_cycles = (unsigned)(byte_cycles * (2 * op->gate.rows * op->gate.row_bytes / job->line.tiles));
}

static void launch(const wn_step *step, const wn_experts_op *op, bool paired, int blocks, sharing shared,
                   const float *x, float *out) {
    const wn_weight *weight = paired ? &op->gate : &op->down;
    int block_groups = 1 << wn_matrix_of(step, weight).block_shift;
    if (!wn_step_proceed(step)) return;
    wn_cuda *cuda = wn_cuda_of(step->backend);
    wn_solo_job job = shape_job(cuda, weight, paired);
    job.slots_end += paired ? shared.gate : shared.down;
    job.line.choices = wn_as<int32_t>(op->choices), job.line.slots = wn_as<wn_expert_slot>(op->slots);
    job.line.count = step->rows * op->used, job.line.experts = op->experts;
    job.line.per_block = UINT32_MAX / blocks + 1;
    job.x = x, job.out = out, job.limit = wn_limit_of(op->limit);
    job.rows_per_choice = paired ? UINT32_MAX / op->used + 1 : 0;
    int warps = warps_for(weight->type, block_groups);
    job.all_rows = paired && step->rows <= WN_TEAM ? step->rows : 0;
    job.eager_warps = paired && !job.all_rows ? EAGER_BYTES / job.tile_bytes : warps;
    job.few_tiles = job.all_rows ? 2 * warps : 0;
    if (step->rows <= WN_TEAM && !shared.whole) set_pace(&job, cuda, op);
    wn_grid grid(blocks, warps * WN_WARP, job.slots_end + OVERSHOOT);
    grid.whole = shared.whole;
    wn_launch(cuda, wn_alternate(cuda, grid), "solo_experts", kernel_for(weight->type), job);
}

static void run_experts(wn_step step, const wn_experts_op *op) {
    float *hidden = (float *)wn_scratch_take(&step, (size_t)step.rows * op->used * op->gate.rows * sizeof(float));
    const wn_cuda *cuda = (const wn_cuda *)step.backend;
    int blocks = WN_MAX(WN_ROUND_UP(step.rows * op->used, cuda->multiprocessors), 2);
    sharing shared = share_memory(&step, op, blocks);
    launch(&step, op, true, blocks, shared, wn_as<float>(op->x), hidden);
    launch(&step, op, false, blocks, shared, hidden, wn_as<float>(op->out));
}

void wn_solo_experts(const wn_step *step, const wn_experts_op *op) {
    wn_in_windows(step, op, WN_SOLO_CHOICES, run_experts);
}
