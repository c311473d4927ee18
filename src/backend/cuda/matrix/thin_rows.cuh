/* The thin kernel's job for projections, feed-forwards, routers and experts. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_ROWS_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_ROWS_CUH

#include "backend/cuda/matrix/choose.cuh"
#include "backend/cuda/matrix/thin.cuh"
#include "backend/cuda/matrix/thin_deal.cuh"

/* Bytes that the blocks bring to L2, each its share. */
struct wn_dealt_span {
    wn_address start; /* of a state's part, counted from the state's */
    unsigned bytes, each;
};

/* What later kernels read: a part of the fixed state of each run that starts in these rows, and some weights. */
struct wn_coming {
    wn_rows rows;
    wn_dealt_span state, weights;
    unsigned pace; /* the memory's, where the plan's may be slower */
};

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

    wn_coming coming;

    float *out[WN_MAX_PRODUCTS];
    ptrdiff_t echo;                           /* from an output to its copy in the host's memory, or 0 */
    int staggered;                            /* so many blocks are cut in two */
    const uint8_t *narrowed[WN_MAX_PRODUCTS]; /* x in each part's format: for the wide form, and maybe the general */
    wn_thin_plan plan;                        /* if paired, the first two parts give one output, silu(first) * second */
    wn_router router;                         /* for the plan's extra blocks */
    wn_narrowed onward; /* optional, in the wide form: a copy of the output, for the next product */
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
    block->first_bundle = wn_from_lane(hand.first_bundle, 0), block->bundles = wn_from_lane(hand.bundles, 0);
    block->members = wn_from_lane(hand.members, 0), block->team_shift = min(block->members - 1, 2);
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

/* Blocks that end together flood the link with their echoes, and all loads wait behind those. So the first ones stop
 * after different numbers of stages, and as many further blocks do the rest. */
WN_DEVICE void take_piece(const rows_job *job, wn_thin_block *block) {
    const wn_thin_part *part = job->plan.parts;
    if (block->index >= job->staggered) return;
    int stages = wn_quotient<int>(part->bundles - 1, part->per_stage);
    int cut = (1 + wn_quotient(block->index * stages, job->staggered)) * part->per_stage;
    if (block->index == blockIdx.x)
        block->bundles = cut;
    else
        block->first_bundle += cut, block->bundles -= cut;
}

template <typename KIT> WN_DEVICE bool begin(const rows_job *job, wn_thin_block *block) {
    if (!KIT::WHOLE) __builtin_assume(!job->hands), __builtin_assume(!job->choices);
    if (KIT::FORM == WN_THIN_WIDE && job->staggered) take_piece(job, block);
    if (wn_team_of(KIT::FORM) > 1 && job->hands) return take_hand(job, block);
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
    const wn_thin_plan *plan = &job->plan;
    wn_input_format format = plan->parts[block->part].weights.format;
    unsigned together = wn_rows_together(plan->form, format),
             run = together > 1 ? block->team : (block->team << block->team_shift) + member;
    return job->narrowed[block->part] +
           (size_t)(run * plan->layers + block->layer) * wn_input_bytes(format, plan->pieces, together);
}

WN_DEVICE void look_ahead(const rows_job *job) {
    enum { PIECE = 24 << 10 };
    const wn_coming *coming = &job->coming;
    wn_pacer pace = wn_pace_from_now(coming->pace);
#pragma unroll 1
    for (int row = 0; row <= coming->rows.count; row++) {
        bool weights = row == coming->rows.count;
        wn_row at = weights ? wn_row{} : coming->rows.table[row];
        wn_dealt_span span = weights ? coming->weights : coming->state;
        unsigned end = at.behind ? 0 : min((blockIdx.x + 1) * span.each, span.bytes);
#pragma unroll 1
        for (unsigned own = blockIdx.x * span.each; own < end; own += PIECE) {
            unsigned bytes = min(end - own, PIECE);
            wn_keep_pace(&pace, bytes);
            wn_warp_prefetch(wn_pointer(at.state + span.start + own), bytes);
        }
    }
}

/* The link is quick only for whole lines, and narrowing takes whole groups. For either, a warp has an aligned line of
 * one member's outputs. */
enum { LINE_BUNDLES = WN_WARP / WN_TILE_ROWS };

template <typename KIT> WN_DEVICE bool narrows(const rows_job *job) {
    return KIT::FORM == WN_THIN_WIDE && job->onward.codes;
}

template <typename KIT> WN_DEVICE bool by_lines(const rows_job *job) {
    return job->echo || narrows<KIT>(job);
}

template <typename KIT> WN_DEVICE unsigned results(const rows_job *job, const wn_thin_block *block) {
    if (!by_lines<KIT>(job)) return wn_thin_results(block);
    return WN_CEIL_DIV(block->first_bundle % LINE_BUNDLES + block->bundles, LINE_BUNDLES) * WN_WARP
           << block->team_shift;
}

template <typename KIT>
WN_DEVICE wn_thin_result result_at(const rows_job *job, const wn_thin_block *block, unsigned result) {
    if (!by_lines<KIT>(job)) return wn_thin_result_at(block, result);
    wn_thin_result line = wn_thin_result_at(block, result / LINE_BUNDLES);
    return {line.bundle * LINE_BUNDLES + result % WN_WARP / WN_TILE_ROWS - block->first_bundle % LINE_BUNDLES,
            line.member, result % WN_TILE_ROWS};
}

struct rows_output {
    float *place; /* NULL if the thread has none */
    unsigned sums;
    float before, valve;
    unsigned row, column; /* of the copy */
};

template <typename KIT> WN_DEVICE rows_output fetch(const rows_job *job, const wn_thin_block *block, unsigned result) {
    wn_thin_result at = result_at<KIT>(job, block, result);
    unsigned outputs = job->plan.parts[block->part].weights.matrix.rows;
    unsigned output = (block->first_bundle + at.bundle) * WN_TILE_ROWS + at.row;
    if (at.bundle >= block->bundles || at.member >= block->members || output >= outputs) return {};
    unsigned row = rows_of(job, block, at.member).x;
    float *place = job->out[block->part] + (size_t)(row * job->plan.layers + block->layer) * outputs + output;
    return {place,
            wn_thin_sums_at(block, at),
            job->accumulate ? *place : 0,
            job->valve ? wn_sigmoid(job->valve[row]) : 1,
            row,
            block->layer * outputs + output / WN_GROUP * WN_GROUP + wn_lane() % 4 * 8};
}

template <typename KIT> WN_DEVICE void finish(const rows_job *job, const wn_thin_block *block, rows_output output) {
    if (!output.place) return;
    float sum = wn_thin_sum(block, output.sums);
    if (block->bundle > 1) sum = wn_gated(sum, wn_thin_sum(block, output.sums + wn_thin_tile_sums(block)), job->limit);
    sum = fmaf(output.valve, sum, output.before);
    __stwb(output.place, sum);
    if (job->echo) __stwb((float *)((uintptr_t)output.place + job->echo), sum);
    if (narrows<KIT>(job)) wn_store_narrowed(job->onward, output.row, output.column, wn_gather_eight<1>(&sum));
}

/* ---- Its kernels, each group in a file of its own so that they compile side by side ---- */

typedef wn_thin_kernel<rows_job> wn_rows_kernel;

wn_rows_kernel *wn_whole_rows_kernel(wn_thin_form form);

/* For dense products. NULL if there is none for the plan. */
wn_rows_kernel *wn_sharing_kit(const wn_thin_plan *plan);
wn_rows_kernel *wn_wide_kit(const wn_thin_plan *plan);

#endif
