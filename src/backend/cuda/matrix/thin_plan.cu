/* Plans for the thin kernel. */
#include "backend/cuda/matrix/thin_plan.cuh"

enum {
    RING_BYTES = 100 << 10, /* as the order of summation assumes it */
    STAGE_BYTES = 36 << 10, /* where stages pass through the ring */
    SUM_BYTES = 16 << 10,   /* of a block; twice that beside few inputs */
    FEW_INPUTS = 10240,
    LEAST_SUM_BYTES = 4 << 10,
    WIDE_STAGE_BYTES = 56 << 10,
    WIDE_SUM_BYTES = 64 << 10,
    DEALT_SUM_BYTES = 20 << 10,
    DEALT_BLOCKS = 3, /* for each choice, at least: fewer are too coarse to deal evenly */

    /* Costs are in bytes fetched. */
    INSTRUCTIONS_A_BYTE = 100,
    LEAST_INSTRUCTIONS = 45,      /* for a group */
    STAGE_INSTRUCTIONS = 80,      /* a warp's, beside its products */
    TEAM_INSTRUCTIONS = 110,      /* more for an int8 group, if there are several members */
    MEMBER_INSTRUCTIONS = 24,     /* or for each further member of a dealt team */
    TWIN_INSTRUCTIONS = 5,        /* or for each member, in the wide kernel */
    HALVED_TWIN_INSTRUCTIONS = 7, /* likewise, if a group has two scales */
    ROLLED_INSTRUCTIONS = 70,     /* and more yet for Q6_K, whose loop for several members cannot be unrolled */
    WIDE_COST = 200 << 10,        /* of a multiprocessor, from which that kernel pays */
    WIDE_TEAMS_COST = 300 << 10,  /* or of all the teams that it would replace */
};

static int packed_bytes(const wn_matrix *matrix, int cols) {
    return WN_CEIL_DIV(cols, WN_GROUP << matrix->block_shift) * matrix->block_bytes;
}

static int stride_columns(const wn_thin_weights *weights) {
    return WN_SLICE * weights->lane_groups;
}

/* Q8_0 is read two blocks at a time, where those are whole words. An expert's address is not known yet. */
static wn_thin_weights describe_weights(wn_matrix matrix, const wn_thin_shape *shape, bool precise) {
    bool pairs = matrix.type == WN_Q8_0 && shape->cols % (2 * WN_GROUP) == 0 && !shape->routed &&
                 ((uintptr_t)matrix.data | matrix.row_bytes) % 4 == 0;
    if (pairs) matrix.block_shift = 1, matrix.block_bytes *= 2;
    int groups = wn_lane_groups(matrix.type, 1 << matrix.block_shift);
    return {matrix, precise ? WN_INPUT_F32 : wn_input_format_of(matrix.type), (uint8_t)groups,
            (uint8_t)(matrix.block_shift - __builtin_ctz(groups)), pairs ? (uint8_t)WN_PAIRED_Q8_0 : matrix.type};
}

/* Roughly, to multiply a group: its instructions, and a few for each pass through shared memory. */
static int instructions(const wn_matrix *matrix) {
    if (matrix->type == WN_IQ2_XXS) return 90;
    if (wn_codebook_bytes(matrix->type)) return 150;
    return matrix->block_shift > 1 || matrix->type == WN_IQ4_NL ? 70 : LEAST_INSTRUCTIONS;
}

/* A part, with what only the host needs. `last` is the second of a pair, or the same as `first`. */
struct draft {
    wn_thin_part *part;
    wn_thin_weights *first, *last;
    int columns, stride; /* the longer of a pair's strides; `columns` is a multiple of it */
    int bundles, bundle_bytes, blocks;
    int64_t bundle_cost;
};

static draft start_draft(wn_thin_part *part, const wn_thin_shape *shape, bool pair) {
    draft d = {part, &part->weights, &part[pair].weights};
    const wn_matrix *matrix = &d.first->matrix;
    int block_columns = WN_GROUP << matrix->block_shift, tiles = WN_CEIL_DIV(matrix->rows, WN_TILE_ROWS);
    int lead = shape->cols % block_columns ? block_columns - WN_GROUP : 0; /* reading starts where a block does */
    d.stride = WN_MAX(stride_columns(d.first), stride_columns(d.last));
    d.columns = WN_ROUND_UP(shape->cols + (shape->shifted ? lead : 0), d.stride);
    part->pieces = WN_CEIL_DIV(d.columns, WN_INPUT_PIECE);
    part->bundle = pair ? 2 : shape->bundle;
    d.bundles = pair ? tiles : WN_CEIL_DIV(tiles, part->bundle);
    int rows = part->bundle * WN_TILE_ROWS;
    d.bundle_bytes = rows * WN_MAX(packed_bytes(matrix, shape->cols), packed_bytes(&d.last->matrix, shape->cols));
    d.bundle_cost = d.bundle_bytes + (int64_t)rows * shape->cols * instructions(matrix) / INSTRUCTIONS_A_BYTE;
    return d;
}

/* The bundles that the same warps take at once. */
static int lot_of(const draft *d) {
    return d->part->twins && d->part->bundle == 1 ? 2 : 1;
}

/* The most that so many columns of those take in the ring. */
static int padded_bytes(const draft *d, int columns) {
    enum { ROW_PADDING = 160 };
    int bytes = WN_MAX(packed_bytes(&d->first->matrix, columns), packed_bytes(&d->last->matrix, columns));
    return lot_of(d) * d->part->bundle * WN_TILE_ROWS * (bytes + ROW_PADDING);
}

/* A stride of one bundle for each of the warps that share its tiles. */
static int least_slot_bytes(const draft *d, int splits) {
    return padded_bytes(d, WN_MIN(splits * d->stride, d->columns));
}

/* The number of warps that share a tile sets the order of summation, so this must not look at the step's rows. It finds
 * what ends soonest for a block of so many bundles, with a slot that fits in `room`. Routed weights come late, and are
 * multiplied as they arrive. */
static void split_tiles(const draft *d, int bundles, int room, bool late) {
    enum { CYCLES_ALONE = 14, CYCLES_A_WARP = 3 }; /* for two instructions: by their latency, or beside other warps */
    enum { CYCLES_FOUR_SUMS = 100 };
    wn_thin_part *part = d->part;
    int strides = d->columns / stride_columns(d->first);
    int bytes = late || bundles * d->bundle_bytes > RING_BYTES ? STAGE_BYTES : RING_BYTES;
    int64_t best = INT64_MAX;
    for (int splits = 1; splits <= WN_MIN(strides, WN_THIN_WORKERS / part->bundle); splits++) {
        if (splits > 1 && least_slot_bytes(d, splits) > room) break;
        int per_stage =
            WN_MAX(WN_MIN(WN_MIN(WN_THIN_WORKERS / (part->bundle * splits), bundles), bytes / d->bundle_bytes), 1);
        int work = WN_CEIL_DIV(strides, splits) * d->first->lane_groups * instructions(&d->first->matrix);
        int cycles = WN_MAX(CYCLES_ALONE, CYCLES_A_WARP * WN_CEIL_DIV(per_stage * part->bundle * splits, 4));
        int64_t time = (int64_t)(WN_CEIL_DIV(bundles, per_stage) + late) * (STAGE_INSTRUCTIONS + work) * cycles;
        time += CYCLES_FOUR_SUMS * WN_CEIL_DIV(splits, 4);
        if (time < best) best = time, part->splits = splits;
    }
}

/* ---- Blocks ---- */

static int bundle_sum_bytes(const draft *d, int team) {
    return d->part->bundle * team * WN_TILE_ROWS * wn_sum_pitch(d->part);
}

/* In whole lots. */
static int most_bundles(const draft *d) {
    return WN_ROUND_UP(WN_CEIL_DIV(d->bundles, d->blocks), lot_of(d));
}

static int team_instructions(const draft *d, int team) {
    if (team == 1 || d->first->format < WN_INPUT_INT8) return 0;
    int each = d->first->lane_groups == 4 ? HALVED_TWIN_INSTRUCTIONS : TWIN_INSTRUCTIONS;
    int rolled = d->first->matrix.type == WN_Q6_K ? ROLLED_INSTRUCTIONS : 0;
    return rolled + (d->part->twins ? team * each : TEAM_INSTRUCTIONS);
}

static int64_t block_cost(const draft *d, int team) {
    int64_t values = (int64_t)d->part->bundle * WN_TILE_ROWS * d->columns;
    return most_bundles(d) * (d->bundle_cost + values * team_instructions(d, team) / INSTRUCTIONS_A_BYTE);
}

static int extra_blocks(const wn_thin_plan *plan, const wn_thin_shape *shape) {
    return shape->extra_bytes ? WN_MIN(1 << plan->team_shift, plan->rows) : 0;
}

/* Gives each multiprocessor the same number of blocks, and makes the slowest of those as quick as can be. */
static void count_blocks(const wn_thin_plan *plan, draft *drafts, int count, const wn_thin_shape *shape,
                         int multiprocessors, int sum_room) {
    int team = 1 << plan->team_shift, copies = plan->teams * plan->layers, dealt = extra_blocks(plan, shape);
    bool roomy = plan->cols * team <= FEW_INPUTS;
    int sum_bytes = WN_MIN(plan->form == WN_THIN_WIDE ? WIDE_SUM_BYTES : roomy ? 2 * SUM_BYTES : SUM_BYTES, sum_room);
    for (draft *d = drafts; d < drafts + count; d++) {
        int bundles = sum_bytes / bundle_sum_bytes(d, team) / lot_of(d) * lot_of(d);
        dealt += d->blocks = WN_CEIL_DIV(d->bundles, WN_MAX(bundles, 1));
    }
    int waves = WN_CEIL_DIV(dealt * copies, multiprocessors);
    for (int room = waves * multiprocessors / copies; dealt < room;) {
        draft *slowest = NULL;
        for (draft *d = drafts; d < drafts + count; d++) {
            if (d->blocks < d->bundles && (!slowest || block_cost(d, team) > block_cost(slowest, team))) slowest = d;
        }
        if (!slowest) break;
        int wanted = count > 1 ? WN_CEIL_DIV(slowest->bundles, WN_MAX(most_bundles(slowest) - lot_of(slowest), 1))
                               : slowest->bundles;
        int more = WN_MIN(room - dealt, wanted - slowest->blocks);
        slowest->blocks += more, dealt += more;
    }
}

/* Returns a block's bytes for sums. */
static int divide_blocks(wn_thin_plan *plan, draft *drafts, int count, const wn_thin_shape *shape, int multiprocessors,
                         int sum_room) {
    int team = 1 << plan->team_shift;
    count_blocks(plan, drafts, count, shape, multiprocessors, sum_room);
    for (const draft *d = drafts; d < drafts + count; d++) {
        d->part->bundles = d->bundles / d->blocks, d->part->longer = d->bundles % d->blocks;
        plan->blocks += d->blocks;
        for (int i = d->part - plan->parts; i < WN_MAX_PRODUCTS; i++) plan->ends[i] = plan->blocks;
    }
    plan->blocks += extra_blocks(plan, shape);
    plan->grid = plan->blocks * plan->teams * plan->layers;
    if (!shape->accumulates && 4 * plan->grid > 3 * multiprocessors) plan->grid = WN_MAX(plan->grid, multiprocessors);
    int sums = 0;
    for (const draft *d = drafts; d < drafts + count; d++)
        sums = WN_MAX(sums, most_bundles(d) * bundle_sum_bytes(d, team));
    return sums;
}

/* Whatever teams the choices make, there must be blocks enough to hold their sums. Returns a block's bytes for those.
 */
static int prepare_dealing(wn_thin_plan *plan, draft *d, int choices, int multiprocessors, int sum_room) {
    static_assert(3 * MEMBER_INSTRUCTIONS < 2 * LEAST_INSTRUCTIONS, "a team costs less than its members alone would");
    int unit = bundle_sum_bytes(d, 1), alone = instructions(&d->first->matrix), needed = choices * DEALT_BLOCKS;
    int room = WN_MIN(WN_MIN(DEALT_SUM_BYTES, sum_room) / unit, WN_MIN(d->bundles * WN_TEAM, WN_THIN_MOST_ROOM));
    plan->dealing = {d->bundles, room};
    for (int members = 1; members <= WN_TEAM; members++) {
        int further = d->first->format < WN_INPUT_INT8 ? 0 : members > 2 ? WN_TEAM - 1 : members - 1;
        plan->dealing.speeds[members - 1] = (float)alone / (alone + further * MEMBER_INSTRUCTIONS);
        needed = WN_MAX(needed, WN_CEIL_DIV(choices * WN_CEIL_DIV(d->bundles, room / members), members));
    }
    plan->grid = plan->blocks = WN_ROUND_UP(needed, multiprocessors);
    for (int &end : plan->ends) end = plan->blocks;
    d->blocks = plan->blocks / choices;
    return room * unit;
}

/* ---- Shared memory ---- */

/* Two members take different banks. */
static int member_pitch(wn_input_format format, int pieces) {
    return WN_ROUND_UP(wn_input_bytes(format, pieces), 128) + (format < WN_INPUT_INT8 ? 64 : 16);
}

static int input_bytes(const wn_thin_plan *plan, const wn_thin_weights *weights, int team) {
    bool apart = weights->format < WN_INPUT_INT8 || plan->form == WN_THIN_WIDE;
    return WN_ROUND_UP(apart ? team * member_pitch(weights->format, plan->pieces)
                             : wn_input_bytes(weights->format, plan->pieces, team),
                       128);
}

/* Sets the two offsets, from 0, and returns their end. */
static int lay_out_inputs(wn_thin_plan *plan, const draft *drafts, int count, int team) {
    int first = 0;
    for (const draft *d = drafts; d < drafts + count; d++) first = WN_MAX(first, input_bytes(plan, d->first, team));
    bool twice = drafts->first->format != drafts->last->format;
    plan->inputs[0] = 0, plan->inputs[1] = twice ? first : 0;
    return first + (twice ? input_bytes(plan, drafts->last, team) : 0);
}

/* Places everything before the ring, and returns where that starts. */
static int lay_out_memory(wn_thin_plan *plan, const draft *drafts, int count, int team, int sums) {
    int codebooks = 0;
    for (const draft *d = drafts; d < drafts + count; d++)
        codebooks = WN_MAX(codebooks, wn_codebook_bytes(d->first->matrix.type));
    int end = plan->codebooks[0] = plan->codebooks[1] = WN_THIN_SUMS + sums;
    end += codebooks;
    if (drafts->first->matrix.type != drafts->last->matrix.type)
        plan->codebooks[1] = end, end += wn_codebook_bytes(drafts->last->matrix.type);
    plan->ring = end + lay_out_inputs(plan, drafts, count, team);
    plan->inputs[0] += end, plan->inputs[1] += end;
    return plan->ring;
}

/* Whole rows are copied together, unless their length would put them all on the same banks. Returns a run's bytes. */
static int lay_out_run(wn_thin_weights *weights, const wn_thin_part *part, int chunk) {
    enum { LONG_ROW = 1024 };       /* from which it pays to copy apart rows that would have two sets of banks */
    enum { LONG_FLOAT_ROW = 4096 }; /* floats conflict only in twos, which costs less than many short copies do */
    const wn_matrix *matrix = &weights->matrix;
    bool floats = weights->format == WN_INPUT_BF16;
    int bytes = weights->chunk_bytes = packed_bytes(matrix, chunk), rows = part->per_stage * WN_TILE_ROWS;
    weights->chunk_strides = WN_CEIL_DIV(chunk / stride_columns(weights), part->splits);
    if (part->chunks == 1 && (unsigned)bytes >= matrix->row_bytes &&
        (matrix->row_bytes % (bytes < LONG_ROW ? 128 : 64) || (floats && bytes < LONG_FLOAT_ROW)))
        return WN_ROUND_UP(rows * matrix->row_bytes + 15, 16);
    weights->pitch = floats ? bytes | 64 : wn_staged_pitch(matrix->block_bytes, bytes);
    return rows * weights->pitch;
}

/* A stage is as many lots as there are warps for, or as fit. If few do, it is a chunk of each. The ring has a slot even
 * if that takes more than `usual`. */
static void size_ring(wn_thin_plan *plan, const draft *d, int usual, int limit, bool late) {
    enum { FULL_CREWS = 3 }; /* the wide kernel is bound by instructions, and wants so many at work */
    wn_thin_part *part = d->part;
    int room = WN_MAX(usual - plan->ring, 1), usable = room - room / 16; /* less the padding */
    int lots = most_bundles(d) / lot_of(d), lot_bytes = lot_of(d) * d->bundle_bytes;
    int stage = plan->form == WN_THIN_WIDE ? WIDE_STAGE_BYTES : STAGE_BYTES;
    int bytes = lots * lot_bytes > usable            ? WN_MIN(stage, usable / 2)
                : late || plan->form == WN_THIN_WIDE ? stage
                                                     : usable;
    int turn = d->stride * part->splits, turns = WN_CEIL_DIV(d->columns, turn); /* a turn is a stride for each warp */
    int turn_bytes = (int)WN_MIN((int64_t)lot_bytes * turn / d->columns, lot_bytes);
    int crews = WN_MIN(WN_THIN_WORKERS / ((part->twins ? 1 : part->bundle) * part->splits), lots),
        fit = bytes / lot_bytes;
    bool whole = (plan->form == WN_THIN_WIDE ? fit >= WN_MIN(crews, FULL_CREWS) : 2 * fit > crews) || turns == 1;
    int padded_fit = (limit - plan->ring) / padded_bytes(d, d->columns);
    int most = WN_MAX(WN_MIN(crews, whole ? WN_MIN(fit, padded_fit) : bytes / turn_bytes), 1);
    int per_stage = WN_CEIL_DIV(lots, WN_CEIL_DIV(lots, most));
    part->per_stage = per_stage * lot_of(d);
    int chunks = whole ? 1 : WN_CEIL_DIV(turns, WN_MAX(bytes / (per_stage * turn_bytes), 1));
    int chunk = WN_MIN(WN_CEIL_DIV(turns, chunks) * turn, d->columns);
    part->chunks = WN_CEIL_DIV(d->columns, chunk);
    int first_bytes = lay_out_run(d->first, part, chunk), last_bytes = lay_out_run(d->last, part, chunk);
    part->run_bytes = WN_MAX(first_bytes, last_bytes);
    int stages = WN_CEIL_DIV(plan->dealing.room ? plan->dealing.room : most_bundles(d), part->per_stage) * part->chunks,
        slot = part->bundle * part->run_bytes;
    part->slots = WN_MAX(WN_MIN(WN_MIN(room / slot, stages), WN_THIN_MOST_SLOTS), 1);
    plan->shared_bytes = WN_MAX(plan->shared_bytes, plan->ring + part->slots * slot);
}

static bool needs_chunks(const draft *drafts, int count) {
    for (const draft *d = drafts; d < drafts + count; d++) {
        if (d->part->chunks > 1 && !(wn_lean_chunks(d->first->matrix.type) && wn_lean_chunks(d->last->matrix.type)))
            return true;
    }
    return false;
}

/* ---- Forms ---- */

/* Of shared memory. `usual` leaves room for a block of the next kernel. */
struct budget {
    int limit, usual;
};

static budget shared_budget(const wn_step *step) {
    const wn_cuda *cuda = (const wn_cuda *)step->backend;
    return {wn_most_shared(cuda), wn_usual_shared(cuda)};
}

static int largest_slot(const draft *drafts, int count) {
    int slot = 0;
    for (const draft *d = drafts; d < drafts + count; d++) slot = WN_MAX(slot, least_slot_bytes(d, d->part->splits));
    return slot;
}

/* Tries a form. Its inputs may take half of `usual`, and must leave room for a slot, and for the sums of a lot. */
static bool take_form(wn_thin_plan *plan, const draft *drafts, int count, wn_thin_form form, int team, budget shared) {
    plan->form = form, plan->team_shift = __builtin_ctz(team);
    int sums = LEAST_SUM_BYTES;
    for (const draft *d = drafts; d < drafts + count; d++) {
        bool bf16 = form == WN_THIN_GENERAL; /* a pair's second may be, whatever its first is */
        d->part->twins = form == WN_THIN_WIDE && d->first->format >= WN_INPUT_INT8;
        d->part->input_pitch = team > 1 ? member_pitch(bf16 ? WN_INPUT_BF16 : d->first->format, plan->pieces) : 0;
        sums = WN_MAX(sums, lot_of(d) * bundle_sum_bytes(d, team));
    }
    return lay_out_inputs(plan, drafts, count, team) <= shared.usual / 2 &&
           lay_out_memory(plan, drafts, count, team, sums) + largest_slot(drafts, count) <= shared.limit;
}

/* The wide kernel starts late and keeps the next from starting early, which only much work makes up for. Experts gain
 * nothing, since few have more than two members. */
static bool wide_pays(const wn_step *step, const wn_thin_shape *shape, const draft *drafts, int count) {
    const wn_cuda *cuda = (const wn_cuda *)step->backend;
    const wn_matrix *gate = &drafts->first->matrix, *up = &drafts->last->matrix;
    int64_t cost = 0;
    for (const draft *d = drafts; d < drafts + count; d++) cost += d->bundles * d->bundle_cost * shape->repeats;
    if (!cuda->matrix->wide_products || !shape->narrowable || step->rows == 1 ||
        drafts->first->loop != drafts->last->loop || gate->row_bytes != up->row_bytes)
        return false;
    return !cuda->matrix->small_products || cost / cuda->multiprocessors >= WIDE_COST ||
           cost * WN_CEIL_DIV(step->rows, WN_TEAM) / cuda->multiprocessors >= WIDE_TEAMS_COST;
}

static budget choose_form(wn_thin_plan *plan, const wn_step *step, const wn_thin_shape *shape, const draft *drafts,
                          int count) {
    enum { NARROWING_BYTES = 2 << 10 };
    budget shared = shared_budget(step), whole = {shared.limit - NARROWING_BYTES, shared.limit - NARROWING_BYTES};
    bool precise = drafts->first->format == WN_INPUT_F32;
    if (!precise && wide_pays(step, shape, drafts, count)) {
        if (step->rows > WN_TEAM && take_form(plan, drafts, count, WN_THIN_WIDE, WN_WIDE_TEAM, whole)) return whole;
        if (take_form(plan, drafts, count, WN_THIN_WIDE, WN_TEAM, whole)) return whole;
    }
    if (step->rows == 1 ||
        !take_form(plan, drafts, count, precise ? WN_THIN_PRECISE : WN_THIN_GENERAL, WN_TEAM, shared))
        take_form(plan, drafts, count, precise ? WN_THIN_PRECISE : WN_THIN_LEAN, 1, shared);
    return shared;
}

/* The order of summation suits the blocks that a lone row would have. */
static void choose_splits(wn_thin_plan lone, const wn_step *step, const wn_thin_shape *shape, draft *drafts,
                          int count) {
    int multiprocessors = ((const wn_cuda *)step->backend)->multiprocessors;
    int room = shared_budget(step).limit - lay_out_memory(&lone, drafts, count, 1, LEAST_SUM_BYTES);
    lone.rows = lone.teams = 1, lone.layers = shape->repeats;
    for (draft *d = drafts; d < drafts + count; d++) d->part->splits = 1;
    count_blocks(&lone, drafts, count, shape, multiprocessors, INT_MAX);
    for (const draft *d = drafts; d < drafts + count; d++)
        split_tiles(d, most_bundles(d), room, shape->routed && shape->paired);
}

wn_thin_plan wn_thin_make_plan(const wn_step *step, wn_thin_shape shape) {
    const wn_cuda *cuda = (const wn_cuda *)step->backend;
    bool precise = shape.precise || cuda->backend.precise, late = shape.routed && shape.paired;
    wn_thin_plan plan = {.cols = shape.cols, .rows = step->rows, .paired = shape.paired};
    plan.bulk_copies = cuda->matrix->bulk_copies, plan.pace = late ? 0 : cuda->matrix->pace;
    for (int i = 0; i < shape.count; i++) plan.parts[i].weights = describe_weights(shape.matrices[i], &shape, precise);

    draft drafts[WN_MAX_PRODUCTS] = {};
    int count = 0;
    for (int i = 0; i < shape.count; i += 1 + (shape.paired && i == 0), count++) {
        drafts[count] = start_draft(&plan.parts[i], &shape, shape.paired && i == 0);
        plan.pieces = WN_MAX(plan.pieces, plan.parts[i].pieces);
    }
    choose_splits(plan, step, &shape, drafts, count);
    auto [limit, usual] = choose_form(&plan, step, &shape, drafts, count);

    plan.unhurried = plan.form == WN_THIN_WIDE && instructions(shape.matrices) > LEAST_INSTRUCTIONS;
    if (plan.unhurried) plan.pace += plan.pace / 2; /* or the inputs queue behind the weights */

    int team = 1 << plan.team_shift;
    bool dealt = shape.routed && team > 1;
    plan.layers = shape.routed ? 1 : shape.repeats;
    plan.teams = dealt ? 1 : shape.routed ? step->rows * shape.repeats : WN_CEIL_DIV(step->rows, team);
    int sum_room = limit - largest_slot(drafts, count) - lay_out_memory(&plan, drafts, count, team, 0);
    int sums = dealt ? prepare_dealing(&plan, drafts, step->rows * shape.repeats, cuda->multiprocessors, sum_room)
                     : divide_blocks(&plan, drafts, count, &shape, cuda->multiprocessors, sum_room);
    lay_out_memory(&plan, drafts, count, team, sums);
    plan.shared_bytes = shape.extra_bytes;
    for (const draft *d = drafts; d < drafts + count; d++) size_ring(&plan, d, usual, limit, late);
    if (plan.form == WN_THIN_LEAN && needs_chunks(drafts, count)) plan.form = WN_THIN_LONG;
    if (plan.shared_bytes > limit)
        wn_backend_fail(step->backend, WINNOW_ERROR_UNSUPPORTED,
                        "a product with %d columns is too wide for this GPU's shared memory; use --device cpu",
                        shape.cols);
    return plan;
}
