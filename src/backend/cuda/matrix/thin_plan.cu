/* Plans for the thin kernel. */
#include "backend/cuda/matrix/thin_plan.cuh"

enum {
    RING_BYTES = 100 << 10, /* as the order of summation assumes it */
    STAGE_BYTES = 36 << 10, /* where stages pass through the ring */
    SUM_BYTES = 16 << 10,   /* of a block; twice that beside few inputs */
    FEW_INPUTS = 10240,
    LEAST_SUM_BYTES = 4 << 10,

    /* When it is not known how many blocks will have work. */
    ROUTED_BYTES = 200 << 10, /* of weights for a block */
    ROUTED_WAVES = 3,

    /* Costs are in bytes fetched. */
    INSTRUCTIONS_A_BYTE = 100,
    STAGE_INSTRUCTIONS = 80, /* a warp's, beside its products */
    TEAM_INSTRUCTIONS = 110, /* more for an int8 group, if there are several members */
};

static int packed_bytes(const wn_matrix *matrix, int cols) {
    return WN_CEIL_DIV(cols, WN_GROUP << matrix->block_shift) * matrix->block_bytes;
}

static int stride_columns(const wn_thin_weights *weights) {
    return WN_SLICE * weights->lane_groups;
}

static wn_input_format input_format(wn_type type) {
    if (wn_type_describe(type)->block_values == 1) return WN_INPUT_BF16;
    return type == WN_Q2_0 ? WN_INPUT_WOVEN : type == WN_IQ2_XXS ? WN_INPUT_ZIPPED : WN_INPUT_INT8;
}

static wn_thin_weights describe_weights(const wn_matrix *matrix, bool precise) {
    int groups = wn_lane_groups(matrix->type, 1 << matrix->block_shift);
    return {*matrix, precise ? WN_INPUT_F32 : input_format((wn_type)matrix->type), (uint8_t)groups,
            (uint8_t)(matrix->block_shift - __builtin_ctz(groups))};
}

/* Roughly, to multiply a group: its instructions, and a few for each pass through shared memory. */
static int instructions(const wn_matrix *matrix) {
    if (matrix->type == WN_IQ2_XXS) return 90;
    if (wn_codebook_bytes(matrix->type)) return 130;
    return matrix->block_shift > 1 || matrix->type == WN_IQ4_NL ? 70 : 45;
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

/* The most that so many columns of a bundle take in the ring. */
static int padded_bytes(const draft *d, int columns) {
    enum { ROW_PADDING = 160 };
    int bytes = WN_MAX(packed_bytes(&d->first->matrix, columns), packed_bytes(&d->last->matrix, columns));
    return d->part->bundle * WN_TILE_ROWS * (bytes + ROW_PADDING);
}

/* A stride of one bundle for each of the warps that share its tiles. */
static int least_slot_bytes(const draft *d, int splits) {
    return padded_bytes(d, WN_MIN(splits * d->stride, d->columns));
}

/* The number of warps that share a tile sets the order of summation, so this must not look at the step's rows. It finds
 * what ends soonest for a block of so many bundles, with a slot that fits in `room`. Routed weights come late, and are
 * multiplied as they arrive. */
static void split_tiles(const draft *d, int bundles, int room, bool late) {
    enum { CYCLES_ALONE = 10, CYCLES_A_WARP = 3 }; /* for two instructions: by their latency, or beside other warps */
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

static int most_bundles(const draft *d) {
    return WN_CEIL_DIV(d->bundles, d->blocks);
}

static int64_t block_cost(const draft *d, int team) {
    bool slower = team > 1 && d->first->format >= WN_INPUT_INT8;
    return most_bundles(d) * (d->bundle_cost + slower * (int64_t)d->part->bundle * WN_TILE_ROWS * d->columns *
                                                   TEAM_INSTRUCTIONS / INSTRUCTIONS_A_BYTE);
}

/* Gives each multiprocessor the same number of blocks, and makes the slowest of those as quick as can be. */
static void deal_blocks(wn_thin_plan *plan, draft *drafts, int count, const wn_thin_shape *shape, int multiprocessors,
                        int sum_room) {
    bool uncertain = shape->routed && plan->rows > 1;
    int team = 1 << plan->team_shift, extras = shape->extra_bytes ? WN_MIN(team, plan->rows) : 0;
    int copies = plan->teams * plan->layers, dealt = extras;
    bool roomy = plan->cols * team <= FEW_INPUTS && !(uncertain && shape->paired);
    int sum_bytes = WN_MIN(roomy ? 2 * SUM_BYTES : SUM_BYTES, sum_room);
    for (draft *d = drafts; d < drafts + count; d++) {
        int bundles = sum_bytes / bundle_sum_bytes(d, team);
        if (uncertain) bundles = WN_MIN(bundles, ROUTED_BYTES / d->bundle_bytes);
        dealt += d->blocks = WN_CEIL_DIV(d->bundles, WN_MAX(bundles, 1));
    }
    int waves = WN_MAX(WN_CEIL_DIV(dealt * copies, multiprocessors), uncertain ? ROUTED_WAVES : 1);
    for (int room = waves * multiprocessors / copies; dealt < room;) {
        draft *slowest = NULL;
        for (draft *d = drafts; d < drafts + count; d++) {
            if (d->blocks < d->bundles && (!slowest || block_cost(d, team) > block_cost(slowest, team))) slowest = d;
        }
        if (!slowest) break;
        int wanted = count > 1 ? WN_CEIL_DIV(slowest->bundles, most_bundles(slowest) - 1) : slowest->bundles;
        int more = WN_MIN(room - dealt, wanted - slowest->blocks);
        slowest->blocks += more, dealt += more;
    }
    for (const draft *d = drafts; d < drafts + count; d++) {
        d->part->bundles = d->bundles / d->blocks, d->part->longer = d->bundles % d->blocks;
        plan->blocks += d->blocks;
        for (int i = d->part - plan->parts; i < WN_MAX_PRODUCTS; i++) plan->ends[i] = plan->blocks;
    }
    plan->blocks += extras;
    plan->grid = plan->blocks * copies;
    if (!shape->accumulates && 4 * plan->grid > 3 * multiprocessors) plan->grid = WN_MAX(plan->grid, multiprocessors);
}

/* ---- Shared memory ---- */

/* Two members take different banks. */
static int float_pitch(wn_input_format format, int pieces) {
    return pieces * WN_INPUT_PIECE * (format == WN_INPUT_F32 ? 4 : 2) + 64;
}

static int input_bytes(const wn_thin_weights *weights, int pieces, int team) {
    bool floats = weights->format < WN_INPUT_INT8;
    return WN_ROUND_UP(floats ? team * float_pitch(weights->format, pieces)
                              : pieces * WN_INPUT_PIECE / WN_GROUP * wn_group_bytes(team),
                       128);
}

/* Sets the two offsets, from 0, and returns their end. */
static int lay_out_inputs(int inputs[2], const draft *drafts, int count, int pieces, int team) {
    int first = 0;
    for (const draft *d = drafts; d < drafts + count; d++) first = WN_MAX(first, input_bytes(d->first, pieces, team));
    bool twice = drafts->first->format != drafts->last->format;
    inputs[0] = 0, inputs[1] = twice ? first : 0;
    return first + (twice ? input_bytes(drafts->last, pieces, team) : 0);
}

/* Places everything before the ring, and returns where that starts. */
static int lay_out_memory(wn_thin_plan *plan, const draft *drafts, int count, int pieces, int team, int sums) {
    int codebooks = 0;
    for (const draft *d = drafts; d < drafts + count; d++)
        codebooks = WN_MAX(codebooks, wn_codebook_bytes(d->first->matrix.type));
    int end = plan->codebooks[0] = plan->codebooks[1] = WN_THIN_SUMS + sums;
    end += codebooks;
    if (drafts->first->matrix.type != drafts->last->matrix.type)
        plan->codebooks[1] = end, end += wn_codebook_bytes(drafts->last->matrix.type);
    plan->ring = end + lay_out_inputs(plan->inputs, drafts, count, pieces, team);
    plan->inputs[0] += end, plan->inputs[1] += end;
    return plan->ring;
}

/* Whole rows are copied together, unless their length would put them all on the same banks. Returns a run's bytes. */
static int lay_out_run(wn_thin_weights *weights, const wn_thin_part *part, int chunk) {
    enum { LONG_FLOAT_ROW = 4096 }; /* floats conflict only in twos, which costs less than many short copies do */
    const wn_matrix *matrix = &weights->matrix;
    bool floats = weights->format == WN_INPUT_BF16;
    int bytes = weights->chunk_bytes = packed_bytes(matrix, chunk), rows = part->per_stage * WN_TILE_ROWS;
    weights->chunk_strides = WN_CEIL_DIV(chunk / stride_columns(weights), part->splits);
    if (part->chunks == 1 && (unsigned)bytes >= matrix->row_bytes &&
        (matrix->row_bytes % 128 || (floats && bytes < LONG_FLOAT_ROW)))
        return WN_ROUND_UP(rows * matrix->row_bytes + 15, 16);
    weights->pitch = floats ? bytes | 64 : wn_staged_pitch(matrix, bytes);
    return rows * weights->pitch;
}

/* A stage is as many bundles as there are warps for, or as fit. If few do, it is a chunk of each. The ring has a slot
 * even if that takes more than `usual`. */
static void size_ring(wn_thin_plan *plan, const draft *d, int usual, int limit, bool late) {
    wn_thin_part *part = d->part;
    int room = WN_MAX(usual - plan->ring, 1), bundles = most_bundles(d),
        usable = room - room / 16; /* less the padding */
    int bytes = bundles * d->bundle_bytes > usable ? WN_MIN(STAGE_BYTES, usable / 2) : late ? STAGE_BYTES : usable;
    int turn = d->stride * part->splits, turns = WN_CEIL_DIV(d->columns, turn); /* a turn is a stride for each warp */
    int turn_bytes = (int)WN_MIN((int64_t)d->bundle_bytes * turn / d->columns, d->bundle_bytes);
    int crews = WN_MIN(WN_THIN_WORKERS / (part->bundle * part->splits), bundles), fit = bytes / d->bundle_bytes;
    bool whole = 2 * fit > crews || turns == 1;
    int padded_fit = (limit - plan->ring) / padded_bytes(d, d->columns);
    int most = WN_MAX(WN_MIN(crews, whole ? WN_MIN(fit, padded_fit) : bytes / turn_bytes), 1);
    part->per_stage = WN_CEIL_DIV(bundles, WN_CEIL_DIV(bundles, most));
    int chunks = whole ? 1 : WN_CEIL_DIV(turns, WN_MAX(bytes / (part->per_stage * turn_bytes), 1));
    int chunk = WN_MIN(WN_CEIL_DIV(turns, chunks) * turn, d->columns);
    part->chunks = WN_CEIL_DIV(d->columns, chunk);
    int first_bytes = lay_out_run(d->first, part, chunk), last_bytes = lay_out_run(d->last, part, chunk);
    part->run_bytes = WN_MAX(first_bytes, last_bytes);
    int stages = WN_CEIL_DIV(bundles, part->per_stage) * part->chunks, slot = part->bundle * part->run_bytes;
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

wn_thin_plan wn_thin_make_plan(const wn_step *step, wn_thin_shape shape) {
    const wn_cuda *cuda = (const wn_cuda *)step->backend;
    bool precise = shape.precise || cuda->backend.precise, late = shape.routed && shape.paired;
    wn_thin_plan plan = {.cols = shape.cols, .rows = step->rows, .paired = shape.paired};
    plan.bulk_copies = cuda->matrix->bulk_copies, plan.pace = late ? 0 : cuda->matrix->pace;
    for (int i = 0; i < shape.count; i++) plan.parts[i].weights = describe_weights(&shape.matrices[i], precise);

    draft drafts[WN_MAX_PRODUCTS];
    int count = 0;
    int64_t cost = 0;
    for (int i = 0; i < shape.count; i += 1 + (shape.paired && i == 0), count++) {
        drafts[count] = start_draft(&plan.parts[i], &shape, shape.paired && i == 0);
        cost += drafts[count].bundles * drafts[count].bundle_cost * shape.repeats;
    }
    int limit = (int)cuda->shared_limit - 512, half = (int)wn_over_half_shared(cuda); /* the kernel declares a little */
    int usual = half < 80 << 10 ? limit : half - (3 << 10), pieces = 0, slot = 0;
    for (const draft *d = drafts; d < drafts + count; d++) pieces = WN_MAX(pieces, d->part->pieces);
    int room = limit - lay_out_memory(&plan, drafts, count, pieces, 1, LEAST_SUM_BYTES);
    for (const draft *d = drafts; d < drafts + count; d++) {
        split_tiles(d, (int)WN_MIN(WN_CEIL_DIV(cost, cuda->multiprocessors * d->bundle_cost), d->bundles), room, late);
        slot = WN_MAX(slot, least_slot_bytes(d, d->part->splits));
    }

    plan.layers = shape.routed ? 1 : shape.repeats;
    bool teams = step->rows > 1 && lay_out_inputs(plan.inputs, drafts, count, pieces, WN_TEAM) <= usual / 2 &&
                 lay_out_memory(&plan, drafts, count, pieces, WN_TEAM, LEAST_SUM_BYTES) + slot <= limit;
    int team = teams ? WN_TEAM : 1;
    plan.team_shift = teams ? 2 : 0;
    plan.teams = shape.routed ? step->rows * shape.repeats : WN_CEIL_DIV(step->rows, 1 << plan.team_shift);
    plan.form = precise ? WN_THIN_PRECISE : teams ? WN_THIN_GENERAL : WN_THIN_LEAN;
    plan.input_pitch = teams ? float_pitch(precise ? WN_INPUT_F32 : WN_INPUT_BF16, pieces) : 0;
    deal_blocks(&plan, drafts, count, &shape, cuda->multiprocessors,
                limit - slot - lay_out_memory(&plan, drafts, count, pieces, team, 0));
    int sums = 0;
    for (const draft *d = drafts; d < drafts + count; d++)
        sums = WN_MAX(sums, most_bundles(d) * bundle_sum_bytes(d, team));
    lay_out_memory(&plan, drafts, count, pieces, team, sums);
    plan.shared_bytes = shape.extra_bytes;
    for (const draft *d = drafts; d < drafts + count; d++) size_ring(&plan, d, usual, limit, late);
    if (cuda->dependent_launch && !cuda->over_half && plan.grid <= cuda->multiprocessors)
        plan.shared_bytes = WN_MAX(plan.shared_bytes, half);
    if (plan.form == WN_THIN_LEAN && needs_chunks(drafts, count)) plan.form = WN_THIN_LONG;
    if (plan.shared_bytes > limit)
        wn_backend_fail(step->backend, WINNOW_ERROR_UNSUPPORTED,
                        "a product with %d columns is too wide for this GPU's shared memory; use --device cpu",
                        shape.cols);
    return plan;
}
