/* The routed experts of a decode step. Their weights are known late and are many, so warps do not share tiles as in the
 * thin kernel. Each fetches a tile for itself, multiplies it from end to end by its team's inputs, and writes the
 * results: one long loop, and no meeting after the inputs are staged. */
#include "backend/cuda/matrix/solo_block.cuh"

enum {
    LEAST_SLOTS = 6,           /* of a block, whatever its teams; with fewer, the thin kernel takes the experts */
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

/* A lane's places for the first stride of a tile. Lane 4r + t reads row r. */
struct lane_work {
    unsigned weights; /* from the start of a slot */
    unsigned x, summaries;
    unsigned group; /* within a packed block */
    int groups;     /* from there to the row's end */
};

/* Past the end of a row, a lane multiplies whatever lies there, and drops the result. */
template <typename BLOCK, wn_type TYPE, int BLOCK_GROUPS, int SIZE, typename DIAGONAL>
WN_DEVICE void multiply_tile(const wn_solo_job *job, lane_work at, unsigned codebook, DIAGONAL *diagonal,
                             float sums[WN_TEAM]) {
    constexpr int GROUPS = wn_lane_groups(TYPE, BLOCK_GROUPS), OWN = stride_groups(TYPE, BLOCK_GROUPS);
    auto add_groups = [&](unsigned weights, unsigned first, unsigned further, bool inside) {
        float more[SIZE];
        WN_EACH(i, SIZE) more[i] = sums[i];
#pragma unroll(TYPE == WN_Q6_K && SIZE > 1 ? 1 : GROUPS)
        for (unsigned i = 0; i < GROUPS; i++) {
            wn_group group;
            describe_for_inputs<TYPE>(&group, wn_shared_at<BLOCK>(weights), first, i, codebook);
            add_group<SIZE, SIZE>(more, &group, diagonal, SIZE > 1 ? 0 : i, at.x + further + i * wn_group_bytes(SIZE),
                                  at.summaries + further + i * wn_group_bytes(SIZE));
        }
        WN_EACH(i, SIZE) sums[i] = 4 * OWN == BLOCK_GROUPS || inside ? more[i] : sums[i];
    };
    int done = 0;
#pragma unroll(OWN == GROUPS && SIZE * GROUPS <= 2 ? 2 : 1)
    do {
        if constexpr (OWN == GROUPS) {
            add_groups(at.weights, at.group % BLOCK_GROUPS / GROUPS * GROUPS, 0, done < at.groups);
        } else {
#pragma unroll 1
            for (int block = 0; block < OWN / BLOCK_GROUPS; block++) {
#pragma unroll(SIZE < WN_TEAM ? BLOCK_GROUPS / GROUPS : 1)
                for (int first = 0; first < BLOCK_GROUPS; first += GROUPS)
                    add_groups(at.weights + block * sizeof(BLOCK), first,
                               block * wn_group_place(WN_INPUT_INT8, SIZE, BLOCK_GROUPS) +
                                   wn_group_place(WN_INPUT_INT8, SIZE, first),
                               true);
            }
        }
        constexpr unsigned INPUTS = wn_group_place(WN_INPUT_INT8, SIZE, 4 * OWN);
        at.weights += 4 * OWN / BLOCK_GROUPS * sizeof(BLOCK), at.x += INPUTS, at.summaries += INPUTS;
    } while ((done += 4 * OWN) < job->groups);
}

/* The warp's tiles of one team, which end before the block's tile `end`. */
template <typename BLOCK, wn_type TYPE, int BLOCK_GROUPS, int SIZE>
WN_DEVICE void serve_team(const wn_solo_job *job, const wn_solo_header *header, const wn_solo_team *team,
                          unsigned inputs, int end, wn_solo_ring *ring) {
    unsigned t = wn_lane() % 4, group = t * stride_groups(TYPE, BLOCK_GROUPS), row = wn_lane() / 4;
    unsigned place = inputs + wn_group_place(WN_INPUT_INT8, SIZE, group);
    bool paired = job->line.paired;
    unsigned run_rows = WN_TILE_ROWS >> paired;
    lane_work lane = {row / 4 * job->run_pitch + row % 4 * job->row_bytes +
                          group / BLOCK_GROUPS * (unsigned)sizeof(BLOCK),
                      place + row % 2 * 16, place + SIZE * WN_GROUP, group, (int)(job->cols / WN_GROUP - group)};
    wn_diagonal<SIZE == WN_TEAM && warps_for(TYPE, BLOCK_GROUPS) < WN_SOLO_WARPS ? 4 : 2> diagonal;
    unsigned out = team->choices[t] * job->outputs + row + (team->first_tile + team->tiles - end) * run_rows;
    bool writes = t < team->members && row < run_rows;
    wn_hold(lane), wn_hold(out);
#pragma unroll 1
    for (; ring->tile < end; ring->tile += ring->warps, ring->turn++) {
        float sums[WN_TEAM] = {};
        lane_work at = lane;
        at.weights += wn_solo_take_tile(job, &header->share, ring);
        multiply_tile<BLOCK, TYPE, BLOCK_GROUPS, SIZE>(job, at, wn_shared_address(header + 1), &diagonal, sums);
        float sum = join_lanes<SIZE>(sums);
        wn_solo_refill(job, &header->share, ring);
        if (paired) sum = wn_gated(sum, __shfl_down_sync(WN_ALL_LANES, sum, 16), job->limit);
        if (writes) job->out[out + ring->tile * run_rows] = sum;
    }
}

/* The gate's launch lets the down's start only once the choices and slots are final, so the latter makes its teams and
 * fetches its weights before it waits. */
template <typename BLOCK, wn_type TYPE, int BLOCK_GROUPS, int WARPS = warps_for(TYPE, BLOCK_GROUPS)>
static __global__ void __launch_bounds__(WARPS *WN_WARP, 2) solo_experts(const __grid_constant__ wn_solo_job job) {
    extern __shared__ wn_solo_header solo_memory[];
    constexpr unsigned INPUTS = sizeof(wn_solo_header) + wn_codebook_bytes(TYPE);
    wn_solo_header *header = solo_memory;
    wn_solo_share *share = &header->share;
    uint4 *choosers = (uint4 *)((uint8_t *)header + INPUTS); /* until the inputs or the slots need the room */
    int warp = wn_from_lane(wn_warp(), 0);
    WN_EACH(i, WN_SOLO_DEPTH) {
        if (wn_lane() == 0)
            wn_signal_init(wn_shared_address(&header->signals[warp][i]), wn_copy_arrivals(job.bulk_copies));
    }
    if (wn_codebook_bytes(TYPE)) wn_codebook_start(TYPE, (uint8_t *)(header + 1), WARPS * WN_WARP);
    wn_solo_clear(&job.line, share, choosers);
    wn_before_bulk_copies();
    __syncthreads();
    if (job.line.paired) wn_await_inputs();
    wn_solo_choice choice = {};
    if (threadIdx.x < WN_SOLO_CHOICES) choice = wn_solo_find_teams(&job.line, share, choosers), wn_before_bulk_copies();
    __syncthreads();

    wn_solo_join_team(share, choice);
    unsigned second = INPUTS + job.team_bytes[share->teams[0].members];
    wn_solo_ring ring = wn_solo_open_ring<WARPS>(&job, header, warp, second + job.team_bytes[share->teams[1].members]);
    bool eager = warp < job.eager_warps;
    if (eager) wn_solo_fill_ring(&job, share, &ring);
    wn_release_next();
    if (!ring.all_tiles) return wn_await_inputs(), wn_copy_wait<0>();
    __syncthreads();
    const unsigned inputs[2] = {INPUTS, second};
    wn_solo_stage_inputs<wn_input_format_of(TYPE), WARPS>(&job, header, warp, inputs, &ring, eager);
    wn_copy_wait<0>();
    __syncthreads();

#pragma unroll 1
    for (int i = ring.tile >= ring.first_tiles; ring.tile < ring.all_tiles; i++) {
        const wn_solo_team *team = &share->teams[i];
        unsigned own = wn_shared_address(header) + (i ? inputs[1] : inputs[0]);
        int end = i ? ring.all_tiles : ring.first_tiles;
        if (team->members == 1)
            serve_team<BLOCK, TYPE, BLOCK_GROUPS, 1>(&job, header, team, own, end, &ring);
        else if (team->members == 2)
            serve_team<BLOCK, TYPE, BLOCK_GROUPS, 2>(&job, header, team, own, end, &ring);
        else
            serve_team<BLOCK, TYPE, BLOCK_GROUPS, WN_TEAM>(&job, header, team, own, end, &ring);
    }
}

/* ---- The op ---- */

typedef void solo_kernel(wn_solo_job);

static solo_kernel *kernel_for(int type) {
    switch (type) {
#define KERNEL(name, suffix) \
    case WN_##name: return solo_experts<wn_block_##suffix, WN_##name, WN_##name##_VALUES / WN_GROUP>;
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
    job.cols = weight->cols, job.groups = weight->cols / WN_GROUP,
    job.pieces = WN_CEIL_DIV(weight->cols, WN_INPUT_PIECE);
    job.outputs = weight->rows, job.row_bytes = weight->row_bytes;
    job.run_pitch = run_bytes + (run_bytes % 128 ? 0 : 16), job.slot_bytes = job.run_pitch + run_bytes;
    job.tile_bytes = 2 * run_bytes, job.copy_bytes = paired || job.run_pitch > run_bytes ? run_bytes : job.tile_bytes;
    job.slots_end = wn_usual_shared(cuda) / 16 * 16 - OVERSHOOT;
    job.per_slot = UINT32_MAX / job.slot_bytes, job.per_row = UINT32_MAX / (2 * job.pieces) + 1;
    for (int members = 1; members <= WN_TEAM; members++)
        job.team_bytes[members] = wn_input_bytes(WN_INPUT_INT8, job.pieces, wn_team_size(members));
    job.eager_warps = paired ? EAGER_BYTES / job.tile_bytes : (unsigned)WN_SOLO_WARPS;
    job.bulk_copies = cuda->matrix->bulk_copies;
    return job;
}

/* Where so many slots end, beside the inputs of a full team and of one with `members`. */
static int bytes_for(const wn_solo_job *job, int type, int members, int slots) {
    return sizeof(wn_solo_header) + wn_codebook_bytes(type) + job->team_bytes[WN_TEAM] + job->team_bytes[members] +
           slots * job->slot_bytes;
}

/* The order of summation depends on this, so it must not look at the step's rows. */
static bool suits(const wn_cuda *cuda, const wn_weight *weight, bool paired) {
    wn_solo_job job = shape_job(cuda, weight, paired);
    int block_groups = groups_of(weight->type), own = stride_groups(weight->type, block_groups);
    bool whole_strides = own == wn_lane_groups(weight->type, block_groups) || job.groups % (4 * own) == 0;
    return kernel_for(weight->type) && weight->rows % WN_TILE_ROWS == 0 && weight->rows <= MOST_ROWS &&
           job.line.tile_step % 16 == 0 && whole_strides && job.tile_bytes <= MOST_TILE_BYTES &&
           bytes_for(&job, weight->type, WN_TEAM, LEAST_SLOTS) <= (int)job.slots_end;
}

bool wn_experts_go_solo(const wn_step *step, const wn_experts_op *op) {
    const wn_cuda *cuda = (const wn_cuda *)step->backend;
    return cuda->matrix->solo_experts && op->gate.type == op->up.type && op->gate.row_bytes == op->up.row_bytes &&
           suits(cuda, &op->gate, true) && suits(cuda, &op->down, false);
}

/* The shared memory that the gate's launch takes from the down's, beside which it runs. Where it is its turn to have
 * more than half, it asks for a slot for each warp, beside the inputs of a full team and a lone member. */
static int borrowed_bytes(const wn_cuda *cuda, const wn_experts_op *op, int blocks) {
    wn_solo_job gate = shape_job(cuda, &op->gate, true), down = shape_job(cuda, &op->down, false);
    if (wn_alternate(cuda, wn_grid(blocks, 0)).shared_bytes == 0 || wn_usual_shared(cuda) == wn_most_shared(cuda))
        return 0;
    int wanted = bytes_for(&gate, op->gate.type, 1, warps_for(op->gate.type, groups_of(op->gate.type)));
    int spare = down.slots_end - bytes_for(&down, op->down.type, WN_TEAM, 2 * LEAST_SLOTS);
    return WN_MAX(WN_MIN(wanted - (int)gate.slots_end, spare), 0) / 128 * 128;
}

static void launch(const wn_step *step, const wn_experts_op *op, bool paired, int blocks, int more_bytes,
                   const float *x, float *out) {
    const wn_weight *weight = paired ? &op->gate : &op->down;
    int block_groups = 1 << wn_matrix_of(step, weight).block_shift;
    if (!wn_step_proceed(step)) return;
    wn_cuda *cuda = wn_cuda_of(step->backend);
    wn_solo_job job = shape_job(cuda, weight, paired);
    job.slots_end += more_bytes;
    job.line.choices = wn_as<int32_t>(op->choices), job.line.slots = wn_as<wn_expert_slot>(op->slots);
    job.line.count = step->rows * op->used, job.line.experts = op->experts;
    job.line.per_block = UINT32_MAX / blocks + 1;
    job.x = x, job.out = out, job.limit = wn_limit_of(op->limit);
    job.rows_per_choice = paired ? UINT32_MAX / op->used + 1 : 0;
    wn_grid grid(blocks, warps_for(weight->type, block_groups) * WN_WARP, job.slots_end + OVERSHOOT);
    wn_launch(cuda, wn_alternate(cuda, grid), "solo_experts", kernel_for(weight->type), job);
}

static void run_experts(wn_step step, const wn_experts_op *op) {
    float *hidden = (float *)wn_scratch_take(&step, (size_t)step.rows * op->used * op->gate.rows * sizeof(float));
    const wn_cuda *cuda = (const wn_cuda *)step.backend;
    int blocks = WN_MAX(WN_ROUND_UP(step.rows * op->used, cuda->multiprocessors), 2);
    int borrowed = borrowed_bytes(cuda, op, blocks);
    launch(&step, op, true, blocks, borrowed, wn_as<float>(op->x), hidden);
    launch(&step, op, false, blocks, -borrowed, hidden, wn_as<float>(op->out));
}

void wn_solo_experts(const wn_step *step, const wn_experts_op *op) {
    wn_in_windows(step, op, WN_SOLO_CHOICES, run_experts);
}
