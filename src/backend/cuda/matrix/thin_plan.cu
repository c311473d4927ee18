/* How a thin product is divided among blocks and warps. */
#include "backend/cuda/matrix/thin.cuh"

enum {
    /* With the sums, these two stay within the 99 KB that consumer cards give a block. */
    WEIGHT_BYTES = 50 << 10,
    INPUT_BYTES = 42 << 10,
    MAX_TILES = 8,
    MAX_CHUNK = 64,
    WARP_BYTES = 6 << 10, /* of weights; more warps share a larger tile */
    WANTED_WARPS = 2048,
    FEW_TILES = 256, /* a launch with fewer has larger blocks */
};

static int row_bytes(const wn_matrix *matrix, int groups) {
    return WN_CEIL_DIV(groups, 1 << matrix->block_shift) * matrix->block_bytes;
}

/* Allows for a chunk that starts inside a block. */
static int chunk_pitch(const wn_matrix *matrix, int slices) {
    int bytes = row_bytes(matrix, 4 * slices + (1 << matrix->block_shift) - 1);
    return wn_staged_pitch(matrix, WN_MIN(bytes, (int)matrix->row_bytes));
}

/* This decides the order of summation, so it must not look at the step's rows. */
static int choose_split_shift(const wn_thin_shape *shape, const wn_matrix *matrix, int all_tiles, int warps) {
    int shift = warps > MAX_TILES, slices = WN_CEIL_DIV(shape->cols, WN_SLICE);
    int tile_bytes = WN_TILE_ROWS * row_bytes(matrix, shape->cols / WN_GROUP);
    while (shape->bundle << (shift + 1) <= warps && 1 << shift < slices &&
           (tile_bytes >> shift > WARP_BYTES || all_tiles << shift < WANTED_WARPS))
        shift++;
    return shift;
}

static int choose_chunk(const wn_matrix *matrix, int tiles, int slices, int slice_input_bytes) {
    for (int chunks = 1;; chunks++) {
        int chunk = WN_CEIL_DIV(slices, chunks);
        if (chunk == 1 || (chunk <= MAX_CHUNK && chunk * slice_input_bytes <= INPUT_BYTES &&
                           tiles * WN_TILE_ROWS * chunk_pitch(matrix, chunk) <= WEIGHT_BYTES))
            return chunk;
    }
}

static const wn_matrix *wider(const wn_matrix *a, const wn_matrix *b) {
    return row_bytes(a, 8) >= row_bytes(b, 8) ? a : b;
}

wn_thin_plan wn_thin_make_plan(const wn_step *step, wn_thin_shape shape) {
    wn_thin_plan plan = {};
    plan.count = shape.count, plan.cols = shape.cols;
    plan.rows = step->rows, plan.teams = WN_CEIL_DIV(step->rows, WN_TEAM);
    int all_tiles = 0, weight_bytes = 0;
    for (int i = 0; i < shape.count; i++)
        all_tiles += WN_CEIL_DIV(shape.matrices[i].rows, WN_TILE_ROWS) * shape.repeats;
    plan.warps = all_tiles < FEW_TILES ? 16 : 8;

    int members = WN_MIN(step->rows, WN_TEAM), slice_bytes = WN_SLICE * (step->backend->precise ? 4 : 2);
    for (int i = 0; i < shape.count; i++) {
        wn_thin_part *part = &plan.parts[i];
        const wn_matrix *matrix = &shape.matrices[i], *partner = shape.paired && i == 0 ? matrix + 1 : matrix;
        part->matrix = *matrix, part->first_block = plan.blocks;
        if (shape.paired && i == 1) continue; /* it rides in the blocks of the first */
        part->split_shift = choose_split_shift(&shape, wider(matrix, partner), all_tiles, plan.warps);
        part->tiles = plan.warps >> part->split_shift;
        part->chunk =
            choose_chunk(wider(matrix, partner), part->tiles, WN_CEIL_DIV(shape.cols, WN_SLICE), members * slice_bytes);
        part->pitch = WN_MAX(chunk_pitch(matrix, part->chunk), chunk_pitch(partner, part->chunk));
        int rows = partner == matrix && !shape.paired ? matrix->rows / shape.bundle : matrix->rows;
        plan.blocks += WN_CEIL_DIV(rows, part->tiles / shape.bundle * WN_TILE_ROWS);
        weight_bytes = WN_MAX(weight_bytes, part->tiles * WN_TILE_ROWS * part->pitch);
        plan.input_pitch = WN_MAX(plan.input_pitch, part->chunk * slice_bytes + 64); /* two members, all the banks */
    }
    plan.input_bytes = members * plan.input_pitch;
    plan.shared_bytes = plan.warps * WN_TEAM * WN_TILE_ROWS * (int)sizeof(float) + plan.input_bytes + weight_bytes;
    return plan;
}
