/* Projections, feed-forwards, routers and experts as jobs of the thin kernel. */
#include "backend/cuda/matrix/chained.cuh"
#include "backend/cuda/matrix/thin_rows.cuh"

static wn_rows_kernel *kernel_for(const wn_step *step, const rows_job *job) {
    const wn_thin_plan *plan = &job->plan;
    bool kits = ((const wn_cuda *)step->backend)->matrix->kits && !job->slots;
    wn_rows_kernel *kit = !kits ? NULL : plan->form == WN_THIN_WIDE ? wn_wide_kit(plan) : wn_sharing_kit(plan);
    return kit ? kit : wn_whole_rows_kernel(plan->form);
}

static void launch(wn_step step, rows_job job, wn_narrowed copy = {}) {
    for (int i = 0; i < WN_MAX_PRODUCTS; i++) job.narrowed[i] = wn_narrowed_in(copy, job.plan.parts[i].weights.format);
    if (job.plan.form == WN_THIN_WIDE && !copy.columns) wn_thin_narrow(&step, &job.plan, job.x, job.narrowed);
    wn_thin_launch(&step, &job, kernel_for(&step, &job));
}

/* A wave, if there are several of one matrix and one team, and each block has several stages. */
static int staggered_blocks(const wn_step *step, const wn_thin_plan *plan) {
    int wave = ((const wn_cuda *)step->backend)->multiprocessors;
    bool waves = plan->form == WN_THIN_WIDE && plan->grid == plan->ends[0] && plan->grid > wave;
    return waves && plan->parts->bundles > plan->parts->per_stage ? wave : 0;
}

static rows_job projection(const wn_step *step, const wn_project_op *op, bool precise) {
    rows_job job = {};
    wn_matrix matrices[WN_MAX_PRODUCTS];
    int groups = WN_MAX(op->groups, 1);
    for (int i = 0; i < op->count; i++) {
        matrices[i] = wn_matrix_of(step, &op->products[i].weight);
        matrices[i].rows /= groups;
        job.out[i] = wn_as<float>(op->products[i].out);
    }
    job.plan = wn_thin_make_plan(step, {matrices, op->count, op->products[0].weight.cols, 1, groups, false, precise,
                                        op->accumulate, .narrowable = true});
    job.x = wn_as<float>(op->x), job.accumulate = op->accumulate;
    if (!op->echo.buffer) return job;
    job.echo = wn_ref_address(op->echo) - wn_ref_address(op->products[0].out);
    job.staggered = staggered_blocks(step, &job.plan), job.plan.grid += job.staggered;
    return job;
}

void wn_thin_project(const wn_step *step, const wn_project_op *op) {
    if (op->count) launch(*step, projection(step, op, false));
}

void wn_thin_project_f32(const wn_step *step, const wn_project_op *op) {
    if (op->count) launch(*step, projection(step, op, true));
}

static wn_dealt_span deal_span(const wn_thin_plan *plan, wn_address start, size_t bytes) {
    return {start, (unsigned)bytes / 16 * 16, (unsigned)WN_ROUND_UP(WN_CEIL_DIV(bytes, WN_MAX(plan->grid, 1)), 128)};
}

/* As much as would fill half of L2, if each row started a run. Weights come last, and only if memory has time to spare.
 */
void wn_project_ahead_of(const wn_step *step, const wn_project_op *op, size_t offset, size_t bytes,
                         const wn_project_op *later) {
    const wn_cuda *cuda = (const wn_cuda *)step->backend;
    rows_job job = projection(step, op, false);
    size_t room = job.plan.pace ? cuda->l2_bytes / 2 : 0;
    int rows = bytes ? (int)WN_MIN((size_t)step->rows, room / bytes) : 0;
    job.coming = {
        {wn_rows_of(step).table, rows}, deal_span(&job.plan, offset, bytes), {}, (unsigned)cuda->matrix->pace};
    const wn_weight *weight = later && job.plan.unhurried ? &later->products[0].weight : NULL;
    if (weight && step->rows * bytes + weight->rows * weight->row_bytes <= room && weight->data.offset % 16 == 0)
        job.coming.weights = deal_span(&job.plan, wn_ref_address(weight->data), weight->rows * weight->row_bytes);
    launch(*step, job);
}

wn_narrowed wn_narrowed_for(wn_step *step, const wn_project_op *op) {
    wn_thin_plan plan = projection(step, op, false).plan;
    return wn_take_narrowed(step, &plan);
}

void wn_project_narrowed(const wn_step *step, const wn_project_op *op, wn_narrowed copy) {
    launch(*step, projection(step, op, false), copy);
}

/* Only the wide form has the code, and each of its blocks must have whole lines of outputs. */
static bool can_narrow_outputs(const wn_thin_plan *plan) {
    const wn_thin_part *part = plan->parts;
    return plan->form == WN_THIN_WIDE && part->bundles % LINE_BUNDLES == 0 && !part->longer &&
           part->weights.matrix.rows % WN_GROUP == 0;
}

void wn_project_twice(const wn_step *caller, const wn_project_op *first, wn_narrowed copy,
                      const wn_project_op *second) {
    wn_step step = *caller;
    rows_job job = projection(&step, first, false);
    wn_narrowed onward = wn_narrowed_for(&step, second); /* even if unused, so that fewer rows never take more */
    if (can_narrow_outputs(&job.plan)) job.onward = onward;
    launch(step, job, copy);
    wn_project_narrowed(&step, second, job.onward);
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
    launch(step, in);
    out.plan = wn_thin_make_plan(&step, {.matrices = &down,
                                         .count = 1,
                                         .cols = op->gate.rows,
                                         .bundle = 1,
                                         .repeats = 1,
                                         .accumulates = op->accumulate,
                                         .narrowable = !route,
                                         .extra_bytes = route ? (int)sizeof(wn_choosing_memory) : 0});
    launch(step, out);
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
        launch(step, *job);
    }
}

void wn_thin_experts(const wn_step *step, const wn_experts_op *op) {
    wn_in_windows(step, op, WN_DEALT_CHOICES, run_experts);
}
