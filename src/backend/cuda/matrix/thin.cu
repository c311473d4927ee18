/* Projections, feed-forwards, routers and experts as jobs of the thin kernel. */
#include "backend/cuda/matrix/choose.cuh"
#include "backend/cuda/matrix/thin.cuh"

enum { WINDOW = 1024 }; /* choices among which a block looks for others of its expert */

/* Layers are a projection's groups, and the plan is for one of them. */
struct rows_job {
    enum { PAIRS = true };
    const float *x;
    const float *valve; /* optional: the sigmoid of a row's entry scales its outputs */
    bool accumulate;
    float limit;

    /* For experts, a team is made of choices, and there is one for each. */
    int experts;
    unsigned rows_per_choice; /* of the input, in 2^-32; 0 stands for 1 */
    const int32_t *choices;
    const wn_expert_slot *slots;

    float *out[WN_MAX_PRODUCTS];
    wn_thin_plan plan; /* if paired, the first two parts give one output, silu(first) * second */
    wn_router router;  /* for the plan's extra blocks */
};

/* ---- Experts ---- */

WN_DEVICE int input_row(const rows_job *job, int choice) {
    return job->rows_per_choice ? __umulhi(choice, job->rows_per_choice) : choice;
}

/* Of the choices of one expert, every fourth leads a team; for the others, this gives 0. Each warp makes the list. */
WN_DEVICE int gather_team(const rows_job *job, int choice, int expert, int2 *listed) {
    int lane = threadIdx.x % WN_WARP, first = choice / WINDOW * WINDOW, end = min(first + WINDOW, job->plan.teams);
    int earlier = 0, members = 0;
#pragma unroll 1
    for (; first < end; first += 2 * WN_WARP) {
        int experts[2];
        WN_EACH(i, 2) experts[i] = __ldcg(job->choices + min(first + i * WN_WARP + lane, end - 1));
        WN_EACH(i, 2) {
            int other = first + i * WN_WARP + lane;
            bool same = experts[i] == expert && other < end;
            earlier += __popc(__ballot_sync(WN_ALL_LANES, same && other < choice));
            unsigned later = __ballot_sync(WN_ALL_LANES, same && other >= choice);
            int place = members + __popc(later & ((1u << lane) - 1));
            if (same && other >= choice && place < WN_TEAM) listed[place] = make_int2(other, input_row(job, other));
            members += __popc(later);
        }
    }
    __syncwarp();
    return earlier % WN_TEAM ? 0 : min(members, WN_TEAM);
}

/* The gate kernel lets the down kernel start only once the choices are final, so the latter may read them at once. No
 * wait has cleared L1 for it then. */
WN_DEVICE bool settle(const rows_job *job, wn_thin_block *block) {
    __shared__ int2 listed[WN_TEAM];
    if (!job->choices) return true;
    const int32_t *choice = job->choices + block->team;
    if (job->plan.paired) wn_await_inputs();
    int expert = __ldcg(choice);
    const wn_expert_slot *slot = job->slots + expert;
    wn_expert_slot found = {__ldcg(&slot->gate), __ldcg(&slot->up), __ldcg(&slot->down)};
    if (block->team_shift)
        block->listed = wn_shared_address(listed),
        block->members = from_lane(gather_team(job, block->team, expert, listed), 0);
    block->bases[0] = job->plan.paired ? found.gate : found.down, block->bases[1] = found.up;
    if (block->members > 0 && found.gate) return true;
    wn_release_next();
    if (blockIdx.x == 0) wn_await_inputs();
    return false;
}

/* ---- The job ---- */

WN_DEVICE bool begin(const rows_job *job, wn_thin_block *block) {
    if (job->choices) {
        unsigned line = blockIdx.x * WN_THIN_THREADS + threadIdx.x;
        if (4 * line < job->experts) wn_prefetch_line(job->slots + 4 * line);
        if (8 * line < job->plan.teams) wn_prefetch_line(job->choices + 8 * line);
        block->members = 1;
    }
    if (block->part < WN_MAX_PRODUCTS) return true;
    wn_release_next();
    if (block->index < block->members)
        wn_choose_experts(&job->router, (block->team << block->team_shift) + block->index,
                          wn_shared_at<wn_choosing_memory>(block->memory));
    return false;
}

/* A member's rows of the output and of the input. */
WN_DEVICE int2 rows_of(const rows_job *job, const wn_thin_block *block, int member) {
    int row = (block->team << block->team_shift) + member;
    return block->listed ? wn_shared_at<int2>(block->listed)[member] : make_int2(row, input_row(job, row));
}

WN_DEVICE wn_thin_run run(const rows_job *job, const wn_thin_block *block, int second) {
    const wn_thin_weights *weights = &job->plan.parts[block->part + second].weights;
    const wn_matrix *matrix = &weights->matrix;
    return {weights, matrix->data + (size_t)(block->layer * matrix->rows) * matrix->row_bytes,
            block->first_bundle * WN_TILE_ROWS};
}

WN_DEVICE const float *source(const rows_job *job, const wn_thin_block *block, int member, int column) {
    unsigned row = rows_of(job, block, member).y * job->plan.layers + block->layer;
    return job->x + (size_t)row * (unsigned)job->plan.cols + column;
}

WN_DEVICE wn_eight input(const rows_job *, const float *source, int further) {
    __builtin_assume(__isGlobal(source));
    return wn_load8(source + further);
}

WN_DEVICE unsigned results(const rows_job *, const wn_thin_block *block) {
    return wn_thin_results(block);
}

struct rows_output {
    float *place; /* NULL if the thread has none */
    unsigned sums;
    float before, valve;
};

WN_DEVICE rows_output fetch(const rows_job *job, const wn_thin_block *block, unsigned result) {
    wn_thin_result at = wn_thin_result_at(block, result);
    unsigned outputs = job->plan.parts[block->part].weights.matrix.rows;
    unsigned output = (block->first_bundle + at.bundle) * WN_TILE_ROWS + at.row;
    if (at.bundle >= block->bundles || at.member >= block->members || output >= outputs) return {};
    unsigned row = rows_of(job, block, at.member).x;
    float *place = job->out[block->part] + (size_t)(row * job->plan.layers + block->layer) * outputs + output;
    return {place, wn_thin_sums_at(block, at), job->accumulate ? *place : 0,
            job->valve ? wn_sigmoid(job->valve[row]) : 1};
}

WN_DEVICE void finish(const rows_job *job, const wn_thin_block *block, rows_output output) {
    if (!output.place) return;
    float sum = wn_thin_sum(block, output.sums);
    if (block->bundle > 1) sum = wn_gated(sum, wn_thin_sum(block, output.sums + wn_thin_tile_sums(block)), job->limit);
    __stwb(output.place, fmaf(output.valve, sum, output.before));
}

/* ---- The ops ---- */

static void project(const wn_step *step, const wn_project_op *op, bool precise) {
    rows_job job = {};
    wn_matrix matrices[WN_MAX_PRODUCTS];
    int groups = WN_MAX(op->groups, 1);
    if (op->count == 0) return;
    for (int i = 0; i < op->count; i++) {
        matrices[i] = wn_matrix_of(step, &op->products[i].weight);
        matrices[i].rows /= groups;
        job.out[i] = wn_as<float>(op->products[i].out);
    }
    job.plan = wn_thin_make_plan(
        step, {matrices, op->count, op->products[0].weight.cols, 1, groups, false, precise, op->accumulate});
    job.x = wn_as<float>(op->x), job.accumulate = op->accumulate;
    wn_thin_launch(step, &job);
}

void wn_thin_project(const wn_step *step, const wn_project_op *op) {
    project(step, op, false);
}

void wn_thin_project_f32(const wn_step *step, const wn_project_op *op) {
    project(step, op, true);
}

/* A `route` is optional. Its router rides with gate and up, and its choice with down. */
static void feed_forward(const wn_step *caller, const wn_feed_forward_op *op, const wn_route_op *route, float *logits) {
    wn_step step = *caller;
    float *hidden = (float *)wn_scratch_take(&step, (size_t)step.rows * op->gate.rows * sizeof(float));
    float *valve = (float *)wn_scratch_take(&step, step.rows * sizeof(float));
    wn_matrix first[4] = {wn_matrix_of(&step, &op->gate), wn_matrix_of(&step, &op->up)};
    wn_matrix down = wn_matrix_of(&step, &op->down);
    rows_job in = {.x = wn_as<float>(op->x), .limit = wn_limit_of(op->limit), .out = {hidden}};
    rows_job out = {.x = hidden, .accumulate = op->accumulate, .out = {wn_as<float>(op->out)}};
    int count = 2;
    if (op->valve.data.buffer) first[count] = wn_matrix_of(&step, &op->valve), out.valve = in.out[count++] = valve;
    if (route) {
        first[count] = wn_matrix_of(&step, &route->router), in.out[count++] = logits;
        out.router = wn_router_of(route, logits);
    }
    in.plan = wn_thin_make_plan(&step, {first, count, op->gate.cols, 1, 1, true});
    wn_thin_launch(&step, &in);
    out.plan = wn_thin_make_plan(&step, {.matrices = &down,
                                         .count = 1,
                                         .cols = op->gate.rows,
                                         .bundle = 1,
                                         .repeats = 1,
                                         .accumulates = op->accumulate,
                                         .extra_bytes = route ? (int)sizeof(wn_choosing_memory) : 0});
    wn_thin_launch(&step, &out);
}

void wn_thin_feed_forward(const wn_step *step, const wn_feed_forward_op *op) {
    feed_forward(step, op, NULL, NULL);
}

void wn_thin_route(const wn_step *step, const wn_route_op *op, float *logits) {
    feed_forward(step, &op->shared, op, logits);
}

void wn_thin_experts(const wn_step *caller, const wn_experts_op *op) {
    wn_step step = *caller;
    wn_matrix first[] = {wn_matrix_of(&step, &op->gate), wn_matrix_of(&step, &op->up)};
    wn_matrix down = wn_matrix_of(&step, &op->down);
    float *hidden = (float *)wn_scratch_take(&step, (size_t)step.rows * op->used * op->gate.rows * sizeof(float));
    rows_job in = {.x = wn_as<float>(op->x),
                   .limit = wn_limit_of(op->limit),
                   .experts = op->experts,
                   .rows_per_choice = UINT32_MAX / op->used + 1,
                   .choices = wn_as<int32_t>(op->choices),
                   .slots = wn_as<wn_expert_slot>(op->slots),
                   .out = {hidden}};
    rows_job out = in;
    out.x = hidden, out.rows_per_choice = 0, out.out[0] = wn_as<float>(op->out);
    in.plan = wn_thin_make_plan(&step, {first, 2, op->gate.cols, 1, op->used, true, .routed = true});
    wn_thin_launch(&step, &in);
    out.plan = wn_thin_make_plan(&step, {&down, 1, op->gate.rows, 1, op->used, .routed = true});
    wn_thin_launch(&step, &out);
}
