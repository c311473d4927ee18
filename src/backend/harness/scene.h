/* A scene is a case made ready to run on any back end: an op, the arrays that it names, the sequences that its rows
 * belong to, and what it is expected to write. Declaring one takes no memory; filling it makes the contents. */
#ifndef WN_BACKEND_HARNESS_SCENE_H
#define WN_BACKEND_HARNESS_SCENE_H

#include "backend/backend.h"
#include "backend/harness/bounds.h"

#ifndef __has_feature
#define __has_feature(name) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define WN_SANITIZED true
#else
#define WN_SANITIZED false
#endif

enum { WN_SCENE_ARRAYS = 2 * WN_MAX_PRODUCTS + 1, WN_SCENE_EXPECTATIONS = WN_MAX_PRODUCTS };

/* Repeated, each of these is NaN as f32, f16 and bf16, and no valid index or padding as int32. */
enum { WN_UNWRITTEN = 0xfff5, WN_POISON = 0xfff7 };
void wn_fill_pattern(void *to, size_t bytes, uint16_t pattern);

/* In an array of addresses, an entry is 0, or an offset into the array's target plus WN_ENTRY_PRESENT or
 * WN_ENTRY_ABSENT. Absent entries become 0, except in the trial that shows that they change nothing else. */
#define WN_ENTRY_PRESENT (UINT64_C(1) << 62)
#define WN_ENTRY_ABSENT (UINT64_C(1) << 63)

#define WN_NOWHERE SIZE_MAX

typedef struct wn_scene wn_scene;
typedef struct wn_array wn_array;
typedef struct wn_expectation wn_expectation;

typedef enum wn_role { WN_READ, WN_WRITTEN, WN_UPDATED } wn_role;

/* Makes one unit of an array. Arrays are made in order, and so are units but for pages; `seed` is the unit's own. */
typedef void wn_fill_fn(const wn_scene *scene, const wn_array *array, size_t unit, uint64_t seed, void *out);

/* An array is a row of equal units: the rows of a step or of a weight, pages, states or experts. */
struct wn_array {
    const char *name;
    wn_ref *refs[2]; /* the op's handles to it */
    wn_role role;
    size_t units, unit_bytes;
    bool per_row;           /* a unit for each row of the step */
    bool mappable;          /* weights, which a back end that shares RAM must also take in place */
    bool never_repeats;     /* its contents decide the op's speed */
    const wn_array *target; /* set if it holds addresses */
    double traffic;         /* bytes that the op must move, if that is not simply the array once each way */

    wn_fill_fn *fill; /* if NULL, WN_UNWRITTEN throughout */
    float mean, spread;
    wn_type type;

    uint8_t *image; /* the first `made` units, which the others repeat; a check makes them all */
    size_t made;
};

typedef enum wn_format {
    WN_AS_F32,
    WN_AS_F16,
    WN_AS_INT8,
    WN_AS_INT32,
    WN_AS_LATENT,
    WN_AS_SCORES,    /* float32, for the row's candidates alone; the bound is on each, relative to the largest */
    WN_AS_RANKED,    /* int32 indices of the best candidates, the best first */
    WN_AS_ASCENDING, /* the same in ascending order, then -1 */
} wn_format;

/* An output: for each row of the step, `lines` lines of `cols` numbers. All bytes outside of these must stay as they
 * are. */
struct wn_expectation {
    const char *name;
    const wn_array *array;
    wn_format format;
    const wn_latent_format *latent;
    int lines, cols;
    size_t offset; /* of the first line, within a unit */

    /* Where a line lies in the array, or WN_NOWHERE if it is not written. */
    size_t (*locate)(const wn_scene *scene, const wn_expectation *expectation, int row, int line);

    double bound;   /* see bounds.h; 0 asks for the reference's very numbers */
    double typical; /* errors are relative to this at least, for lines so short that chance can make them small */
    bool may_be_nan;
    const wn_expectation *given; /* a row is compared only if this other output is the reference's to the byte */
};

typedef struct wn_scene_run {
    int first_row, rows, position;
    int first_page; /* of the pages that its rows lie in; earlier ones are shared */
} wn_scene_run;

#define WN_OP_MEMBER(name) wn_##name##_op name;
struct wn_scene {
    const char *name;
    uint64_t words_used;
    winnow_error failure;
    bool timing;

    wn_op_id id;
    union {
        WN_EACH_OP(WN_OP_MEMBER)
    } op;
    double flops; /* in the whole step */

    wn_step_kind kind;
    int rows, context, run_count;
    wn_scene_run runs[WN_DECODE_ROWS];

    wn_array arrays[WN_SCENE_ARRAYS];
    int array_count;
    wn_array *states, *pages, *page_tables; /* or NULL */
    int shared_pages;
    bool needs_precise, needs_fast; /* float32 caches go with `precise`, and the others without */

    wn_expectation expectations[WN_SCENE_EXPECTATIONS];
    int expectation_count;

    /* The reference is slow, so it may compute only this many rows. Where rows have no past, the later ones repeat
     * the first ones' inputs, and so all are checked. In a cache it takes a sample, and the others must be finite. */
    int reference_rows;
    void (*keep_state_only)(wn_scene *scene); /* lets an op with a fixed state be sampled too, by changing it so */
    bool fixed_context;                       /* an output's shape depends on it */

    /* For ops that choose: how many candidates a row has, and unless the choice must be exact, their scores in a step
     * of one row on the reference. */
    int (*candidates)(const wn_scene *scene, int row);
    void (*score)(const wn_scene *scene, const wn_step *step, double *scores);

    /* The words of the case that fills need. */
    bool outliers, plain, ties, exact, skewed, absent, repeats, shared;
    int pattern, uneven;
};
#undef WN_OP_MEMBER

/* ---- For checks and timings (scene.c) ---- */

/* `name` is borrowed, and the scene must not move. `rows` serves if the case names none. */
bool wn_scene_declare(wn_scene *scene, const char *name, bool timing, int rows, winnow_error *error);

/* Lets the reference spend about `flops`, unless the case says with `checked` how many rows it must compute. */
void wn_scene_limit_reference(wn_scene *scene, double flops);

bool wn_scene_fill(wn_scene *scene, wn_pool *pool, winnow_error *error);
void wn_scene_free(wn_scene *scene);

typedef void wn_any_op(void);
wn_any_op *wn_scene_function(const wn_scene *scene, const wn_backend *backend);
void wn_scene_call(const wn_scene *scene, const wn_step *step);

static inline size_t wn_array_bytes(const wn_array *array) {
    return array->units * array->unit_bytes;
}

/* ---- The words of a case (words.c). One that no scene asks for is an error. ---- */

bool wn_word_has(wn_scene *scene, const char *key);

/* The index-th of a word's values, as in "heads=24,2", or the fallback. */
int wn_word_int_at(wn_scene *scene, const char *key, int index, int fallback);
int wn_word_int(wn_scene *scene, const char *key, int fallback);
wn_type wn_word_type_at(wn_scene *scene, const char *key, int index, wn_type fallback);
wn_type wn_word_type(wn_scene *scene, const char *key, wn_type fallback);
void wn_words_check_used(wn_scene *scene);

/* Keeps the first failure. */
void wn_scene_require(wn_scene *scene, bool holds, const char *rule);

/* ---- Declaring arrays (arrays.c) ---- */

wn_array *wn_add_array(wn_scene *scene, wn_array array);
const wn_array *wn_array_named(const wn_scene *scene, const char *name);

/* `cols` 4-byte numbers for each row of the step; unit-normal floats, unless the op only writes them. */
wn_array *wn_add_rows(wn_scene *scene, const char *name, wn_ref *ref, wn_role role, int cols);
wn_array *wn_add_vector(wn_scene *scene, const char *name, wn_ref *ref, int count, float mean, float spread);
void wn_add_gain(wn_scene *scene, const char *name, wn_ref *ref, int count);

/* Its products with unit-normal rows have a root mean square of `gain`. Counts its flops. */
wn_array *wn_add_weight(wn_scene *scene, const char *name, wn_weight *weight, wn_type type, int rows, int cols,
                        float gain);
wn_weight wn_shape_weight(wn_scene *scene, wn_type type, int rows, int cols);
double wn_product_bound(wn_type type);

/* Expects every row of a per-row array to be written, as one line of floats. */
wn_expectation *wn_expect_rows(wn_scene *scene, const wn_array *array, double bound, double typical);
wn_expectation *wn_expect(wn_scene *scene, wn_expectation expectation);
size_t wn_locate_in_rows(const wn_scene *scene, const wn_expectation *expectation, int row, int line);
size_t wn_line_bytes(const wn_expectation *expectation);

/* With `outliers`, of every four rows one has values far above f16's range and one is all zeros. */
wn_fill_fn wn_fill_normal;

/* -1, 0 or 1, so that products are exact in any arithmetic. Of every four rows two are sparse and one is all zeros. */
wn_fill_fn wn_fill_small_integers;

/* ---- Sequences (sequences.c) ---- */

void wn_plan_runs(wn_scene *scene);
const wn_scene_run *wn_run_of(const wn_scene *scene, int row);
int wn_position_of(const wn_scene *scene, int row);

/* Page tables reach this far, for the trial with a larger context. */
int wn_larger_context(const wn_scene *scene);

/* Adds a part to the fixed state, expects it wherever a row saves, and returns its offset. */
size_t wn_add_state(wn_scene *scene, wn_expectation part);

/* Units of `states`: a run's own, the one that carries it between the pieces of a step, and a row's save or -1. */
int wn_own_state(const wn_scene *scene, const wn_scene_run *run);
int wn_carried_state(const wn_scene *scene, const wn_scene_run *run);
int wn_saved_state(const wn_scene *scene, int row);

/* Pages that the op reads, made by `fill`, or with no `fill` pages that it writes. */
void wn_add_pages(wn_scene *scene, size_t page_bytes, wn_fill_fn *fill);

/* How many of a page's positions have been written once the step's rows are. */
int wn_page_positions(const wn_scene *scene, size_t unit);

/* The offset in `pages` of the page that holds a row. */
size_t wn_page_of(const wn_scene *scene, int row);

/* ---- What both kinds of sparse attention share (sparse.c) ---- */

int wn_read_top(wn_scene *scene, int fallback);
wn_fill_fn wn_fill_frequencies;

/* One block from each of `top` equal spans of those that the row sees. With `shared`, a row keeps 80% of the blocks of
 * the row before, which lie just before `blocks`. */
void wn_draw_blocks(const wn_scene *scene, int row, int block, int top, uint64_t seed, int32_t *blocks);

typedef struct wn_selection {
    wn_ref *blocks, *scores;
    int top, block, heads, dim;
    double score_bound; /* 0 if scores are exact */
} wn_selection;

/* Expects the blocks and, if the case says `scores`, those too. The scene has its `candidates` and `score`. */
void wn_expect_selection(wn_scene *scene, const wn_selection *selection);

/* ---- Each op's scene (scenes_*.c) ---- */

#define WN_OP_SCENE(name) void wn_declare_##name(wn_scene *scene);
WN_EACH_OP(WN_OP_SCENE)
#undef WN_OP_SCENE

#endif
