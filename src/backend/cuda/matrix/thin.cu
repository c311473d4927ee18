/* Projections, feed-forwards and experts as jobs of the thin kernel. */
#include "backend/cuda/matrix/thin.cuh"

enum { WINDOW = 1024 }; /* choices among which a block looks for others of its expert */

struct rows_job {
    enum { IN_FLIGHT = 4 };
    wn_thin_plan plan;
    const float *x;
    float *out[WN_MAX_PRODUCTS];
    bool gated; /* the first two parts give one output, silu(first) * second */
    bool accumulate;
    const float *valve; /* optional: the sigmoid of a row's entry scales its outputs */

    /* For experts, a team is made of choices, and there is a block for each. */
    const int32_t *choices;
    const wn_expert_slot *slots;
    int experts, choices_per_input;
    unsigned down_bytes;
};

/* Run by one warp. Of the choices of one expert, every eighth leads a team; for the others, this gives 0. */
WN_DEVICE int gather_team(const rows_job *job, int choice, int expert, int *listed) {
    int lane = threadIdx.x, first = choice / WINDOW * WINDOW, end = min(first + WINDOW, job->plan.teams);
    int earlier = 0, members = 0;
#pragma unroll 2
    for (; first < end; first += WN_WARP) {
        int other = first + lane;
        bool same = __ldcg(job->choices + min(other, end - 1)) == expert && other < end;
        earlier += __popc(__ballot_sync(WN_ALL_LANES, same && other < choice));
        unsigned later = __ballot_sync(WN_ALL_LANES, same && other >= choice);
        int place = members + __popc(later & ((1u << lane) - 1));
        if (same && other >= choice && place < WN_TEAM)
            listed[place] = other, listed[WN_TEAM + place] = other / job->choices_per_input;
        members += __popc(later);
    }
    return earlier % WN_TEAM ? 0 : min(members, WN_TEAM);
}

/* The gate kernel lets the down kernel start only after its own wait, so the latter may read the choices at once. */
WN_DEVICE bool begin_expert(const rows_job *job, wn_thin_block *block) {
    __shared__ int listed[2 * WN_TEAM], members; /* the choices, then their rows of x */
    if (job->gated) {
        if (blockIdx.x == 0 && threadIdx.x == 0) wn_prefetch(job->slots, job->experts * sizeof *job->slots);
        wn_await_inputs();
    }
    wn_release_next();
    int expert = __ldcg(job->choices + block->team);
    const wn_expert_slot *slot = job->slots + expert;
    block->slot = {__ldcg(&slot->gate), __ldcg(&slot->up), __ldcg(&slot->down)};
    if (threadIdx.x < WN_WARP) {
        int found = gather_team(job, block->team, expert, listed);
        if (threadIdx.x == 0) members = found;
    }
    __syncthreads();
    block->listed = listed, block->members = members;
    if (members > 0 && block->slot.gate) return true;
    wn_await_inputs();
    return false;
}

WN_DEVICE bool begin(const rows_job *job, wn_thin_block *block) {
    if (job->choices) return begin_expert(job, block);
    wn_release_next();
    return true;
}

WN_DEVICE bool pairs_tiles(const rows_job *job, const wn_thin_block *block) {
    return job->gated && block->part == 0;
}

WN_DEVICE wn_matrix tile(const rows_job *job, const wn_thin_block *block, int index) {
    int paired = pairs_tiles(job, block), second = paired & index;
    wn_matrix matrix = job->plan.parts[block->part + second].matrix;
    if (job->choices)
        matrix.data = (const uint8_t *)wn_pointer(!paired  ? block->slot.down
                                                  : second ? block->slot.up
                                                           : block->slot.gate);
    return wn_thin_rows(matrix, ((block->index * block->tiles + index) >> paired) * WN_TILE_ROWS);
}

/* Each block of an expert's gate kernel asks for its share of the down matrix, behind its own weights. */
WN_DEVICE void staged(const rows_job *job, const wn_thin_block *block) {
    unsigned share = WN_CEIL_DIV(job->down_bytes, job->plan.blocks), start = block->index * share;
    if (threadIdx.x == 0 && start < job->down_bytes)
        wn_prefetch((const uint8_t *)wn_pointer(block->slot.down) + start, min(share, job->down_bytes - start));
}

WN_DEVICE float4 input(const rows_job *job, const wn_thin_block *block, int member, int column) {
    int row = block->listed ? block->listed[WN_TEAM + member] : block->team * WN_TEAM + member;
    return wn_load4(job->x + (size_t)row * job->plan.cols + column);
}

WN_DEVICE void finish(const rows_job *job, const wn_thin_block *block) {
    int paired = pairs_tiles(job, block), outputs = job->plan.parts[block->part].matrix.rows;
    int per_block = (block->tiles >> paired) * WN_TILE_ROWS, shift = 31 - __clz(per_block);
    for (int item = threadIdx.x; item < block->members * per_block; item += blockDim.x) {
        int member = item >> shift, own = item & (per_block - 1), output = block->index * per_block + own;
        if (output >= outputs) continue;
        int row = wn_thin_member(block, member), index = own / WN_TILE_ROWS << paired;
        float *out = job->out[block->part] + (size_t)row * outputs + output;
        float before = job->accumulate ? *out : 0, valve = job->valve ? job->valve[row] : 0;
        float sum = wn_thin_sum(block, index, member, own % WN_TILE_ROWS);
        if (paired) sum = wn_silu(sum) * wn_thin_sum(block, index + 1, member, own % WN_TILE_ROWS);
        *out = before + (job->valve ? wn_sigmoid(valve) * sum : sum);
    }
}

void wn_thin_project(const wn_step *step, const wn_project_op *op) {
    rows_job job = {};
    wn_matrix matrices[WN_MAX_PRODUCTS];
    for (int i = 0; i < op->count; i++) {
        int last_first = op->count - 1 - i; /* small matrices tend to come last, and their blocks take longest */
        matrices[last_first] = wn_matrix_of(step, &op->products[i].weight);
        job.out[last_first] = wn_as<float>(op->products[i].out);
    }
    if (op->count == 0 || !wn_step_proceed(step)) return;
    job.plan = wn_thin_make_plan(step, {matrices, op->count, op->products[0].weight.cols, 1, 1, false});
    job.x = wn_as<float>(op->x), job.accumulate = op->accumulate;
    wn_thin_launch(step, &job);
}

/* The two jobs of a feed-forward, of which a row has `repeats`. `first` is gate, up and perhaps a valve. */
static void plan_feed_forward(const wn_step *step, const wn_matrix first[3], const wn_matrix *down, int cols,
                              int repeats, float *hidden, rows_job jobs[2]) {
    jobs[0].plan = wn_thin_make_plan(step, {first, first[2].rows ? 3 : 2, cols, 2, repeats, true});
    jobs[0].gated = true, jobs[0].out[0] = hidden;
    jobs[1].plan = wn_thin_make_plan(step, {down, 1, first[0].rows, 1, repeats, false});
    jobs[1].x = hidden;
}

void wn_thin_feed_forward(const wn_step *caller, const wn_feed_forward_op *op) {
    wn_step step = *caller;
    wn_matrix first[] = {wn_matrix_of(&step, &op->gate), wn_matrix_of(&step, &op->up),
                         wn_optional_matrix_of(&step, &op->valve)};
    wn_matrix down = wn_matrix_of(&step, &op->down);
    float *hidden = (float *)wn_scratch_take(&step, (size_t)step.rows * op->gate.rows * sizeof(float));
    float *valve = (float *)wn_scratch_take(&step, step.rows * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    rows_job jobs[2] = {};
    plan_feed_forward(&step, first, &down, op->gate.cols, 1, hidden, jobs);
    jobs[0].x = wn_as<float>(op->x), jobs[0].out[2] = valve;
    jobs[1].out[0] = wn_as<float>(op->out), jobs[1].accumulate = op->accumulate;
    jobs[1].valve = first[2].rows ? valve : NULL;
    for (const rows_job &job : jobs) wn_thin_launch(&step, &job);
}

void wn_thin_experts(const wn_step *caller, const wn_experts_op *op) {
    wn_step step = *caller;
    wn_matrix first[] = {wn_matrix_of(&step, &op->gate), wn_matrix_of(&step, &op->up), {}};
    wn_matrix down = wn_matrix_of(&step, &op->down);
    float *hidden = (float *)wn_scratch_take(&step, (size_t)step.rows * op->used * op->gate.rows * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    rows_job jobs[2] = {};
    plan_feed_forward(&step, first, &down, op->gate.cols, op->used, hidden, jobs);
    jobs[0].x = wn_as<float>(op->x), jobs[0].choices_per_input = op->used;
    jobs[1].out[0] = wn_as<float>(op->out), jobs[1].choices_per_input = 1;
    if (step.rows * op->used <= 48) jobs[0].down_bytes = down.rows * down.row_bytes; /* while L2 holds them all */
    for (rows_job &job : jobs) {
        job.choices = wn_as<int32_t>(op->choices), job.slots = wn_as<wn_expert_slot>(op->slots);
        job.experts = op->experts, job.plan.teams = step.rows * op->used;
        wn_thin_launch(&step, &job);
    }
}
