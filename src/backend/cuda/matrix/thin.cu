/* Projections, feed-forwards, routers and experts as jobs of the thin kernel. */
#include "backend/cuda/matrix/choose.cuh"
#include "backend/cuda/matrix/thin.cuh"
#include "backend/cuda/matrix/thin_deal.cuh"

/* Layers are a projection's groups, and the plan is for one of them. */
struct rows_job {
    enum { PAIRS = true };
    const float *x;
    const float *valve; /* optional: the sigmoid of a row's entry scales its outputs */
    bool accumulate;
    float limit;

    /* For experts, a team is made of choices. Either `hands` say which, or each of the `choices` is alone. */
    int experts;
    unsigned rows_per_choice; /* as wn_input_row takes it */
    const int32_t *choices;
    const wn_expert_slot *slots;
    const wn_thin_hand *hands;

    float *out[WN_MAX_PRODUCTS];
    const uint8_t *narrowed[WN_MAX_PRODUCTS]; /* for the wide kernel: x in each part's format */
    wn_thin_plan plan;                        /* if paired, the first two parts give one output, silu(first) * second */
    wn_router router;                         /* for the plan's extra blocks */
};

/* ---- Experts ---- */

/* The next kernel waits for this one alone, so one block must wait for those before. */
WN_DEVICE bool stand_down(void) {
    wn_release_next();
    if (blockIdx.x == 0) wn_await_inputs();
    return false;
}

/* The gate kernel lets the down kernel start only once the choices and hands are final, so the latter may read them at
 * once. No wait has cleared L1 for it then. */
WN_DEVICE bool take_hand(const rows_job *job, wn_thin_block *block) {
    if (job->plan.paired) wn_await_inputs();
    wn_thin_hand hand;
    WN_EACH(i, 2)((uint4 *)&hand)[i] = __ldcg((const uint4 *)(job->hands + blockIdx.x) + i);
    block->bases[0] = hand.bases[0], block->bases[1] = hand.bases[1], block->choices = hand.choices;
    block->first_bundle = from_lane(hand.first_bundle, 0), block->bundles = from_lane(hand.bundles, 0);
    block->members = from_lane(hand.members, 0), block->team_shift = min(block->members - 1, 2);
    return block->bundles > 0 || stand_down();
}

WN_DEVICE bool settle(const rows_job *job, wn_thin_block *block) {
    if (!job->choices) return true;
    const int32_t *choice = job->choices + block->team;
    if (job->plan.paired) wn_await_inputs();
    const wn_expert_slot *slot = job->slots + __ldcg(choice);
    wn_expert_slot found = {__ldcg(&slot->gate), __ldcg(&slot->up), __ldcg(&slot->down)};
    block->bases[0] = job->plan.paired ? found.gate : found.down, block->bases[1] = found.up;
    return found.gate || stand_down();
}

/* ---- The job ---- */

template <wn_thin_form FORM> WN_DEVICE bool begin(const rows_job *job, wn_thin_block *block) {
    if (wn_team_of(FORM) > 1 && job->hands) return take_hand(job, block);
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
    int row = job->hands ? (uint16_t)(block->choices >> 16 * member) : (block->team << block->team_shift) + member;
    return make_int2(row, wn_input_row(row, job->rows_per_choice));
}

WN_DEVICE wn_thin_run run(const rows_job *job, const wn_thin_block *block, int second) {
    const wn_thin_weights *weights = &job->plan.parts[block->part + second].weights;
    const wn_matrix *matrix = &weights->matrix;
    return {weights, matrix->data + (size_t)(block->layer * matrix->rows) * matrix->row_bytes,
            block->first_bundle * WN_TILE_ROWS};
}

/* A member's row of x, where each layer counts as a row. */
WN_DEVICE size_t input_of(const rows_job *job, const wn_thin_block *block, int member) {
    return (unsigned)(rows_of(job, block, member).y * job->plan.layers + block->layer);
}

WN_DEVICE const float *source(const rows_job *job, const wn_thin_block *block, int member, int column) {
    return job->x + input_of(job, block, member) * (unsigned)job->plan.cols + column;
}

WN_DEVICE wn_eight input(const rows_job *, const float *source, int further) {
    __builtin_assume(__isGlobal(source));
    return wn_load8(source + further);
}

WN_DEVICE const uint8_t *narrowed(const rows_job *job, const wn_thin_block *block, int member) {
    return job->narrowed[block->part] +
           input_of(job, block, member) * wn_input_bytes(job->plan.parts[block->part].weights.format, job->plan.pieces);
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

static void launch(wn_step step, rows_job *job) {
    if (job->plan.form == WN_THIN_WIDE)
        wn_thin_narrow(&step, &job->plan, job->x, step.rows * job->plan.layers, job->narrowed);
    wn_thin_launch(&step, job);
}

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
    job.plan = wn_thin_make_plan(step, {matrices, op->count, op->products[0].weight.cols, 1, groups, false, precise,
                                        op->accumulate, .narrowable = true});
    job.x = wn_as<float>(op->x), job.accumulate = op->accumulate;
    launch(*step, &job);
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
    in.plan = wn_thin_make_plan(&step, {first, count, op->gate.cols, 1, 1, true, .narrowable = true});
    launch(step, &in);
    out.plan = wn_thin_make_plan(&step, {.matrices = &down,
                                         .count = 1,
                                         .cols = op->gate.rows,
                                         .bundle = 1,
                                         .repeats = 1,
                                         .accumulates = op->accumulate,
                                         .narrowable = !route,
                                         .extra_bytes = route ? (int)sizeof(wn_choosing_memory) : 0});
    launch(step, &out);
}

void wn_thin_feed_forward(const wn_step *step, const wn_feed_forward_op *op) {
    feed_forward(step, op, NULL, NULL);
}

void wn_thin_route(const wn_step *step, const wn_route_op *op, float *logits) {
    feed_forward(step, &op->shared, op, logits);
}

/* For rows whose choices can be dealt at once. */
static void run_experts(wn_step step, const wn_experts_op *op) {
    wn_matrix first[] = {wn_matrix_of(&step, &op->gate), wn_matrix_of(&step, &op->up)};
    wn_matrix down = wn_matrix_of(&step, &op->down);
    float *hidden = (float *)wn_scratch_take(&step, (size_t)step.rows * op->used * op->gate.rows * sizeof(float));
    rows_job in = {.x = wn_as<float>(op->x),
                   .limit = wn_limit_of(op->limit),
                   .experts = op->experts,
                   .rows_per_choice = UINT32_MAX / op->used + 1,
                   .slots = wn_as<wn_expert_slot>(op->slots),
                   .out = {hidden}};
    rows_job out = in;
    out.x = hidden, out.rows_per_choice = 0, out.out[0] = wn_as<float>(op->out);
    in.plan = wn_thin_make_plan(&step, {first, 2, op->gate.cols, 1, op->used, true, .routed = true});
    out.plan = wn_thin_make_plan(&step, {&down, 1, op->gate.rows, 1, op->used, .routed = true});
    const wn_thin_plan *const plans[] = {&in.plan, &out.plan};
    const wn_thin_hand *hands[2];
    wn_thin_deal(&step, op, plans, hands);
    for (int i = 0; i < 2; i++) {
        rows_job *job = i ? &out : &in;
        job->hands = hands[i], job->choices = hands[i] ? NULL : wn_as<int32_t>(op->choices);
        wn_thin_launch(&step, job);
    }
}

void wn_thin_experts(const wn_step *step, const wn_experts_op *op) {
    wn_in_windows(step, op, WN_DEALT_CHOICES, run_experts);
}
