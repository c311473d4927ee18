#include "cli/bench_passes.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/sha256.h"
#include "base/system.h"
#include "cli/report.h"
#include "engine/batch.h"
#include "engine/experts/experts.h"
#include "engine/sampler.h"
#include "engine/stages/mpi.h"
#include "engine/state.h"

enum { MOST_SHAPES = 16, WARM_UP_PASSES = 2 };

typedef struct shape {
    int sequences, rows; /* the rows are each sequence's */
} shape;

typedef struct passes {
    winnow_model *model;
    winnow_sequence *sequences[WN_DECODE_ROWS];
    uint64_t drawn; /* random tokens, so far */
    shape shape;
    winnow_token picks[WN_DECODE_ROWS];
} passes;

/* Returns how many there are, or 0 for a text that is no list of shapes. */
static int parse_shapes(const char *text, shape shapes[MOST_SHAPES]) {
    for (int count = 0; count < MOST_SHAPES;) {
        char *end;
        long sequences = strtol(text, &end, 10), rows = *end == 'x' ? strtol(end + 1, &end, 10) : 0;
        if (rows < 1 || rows > WN_MOST_DRAFTS + 1 || sequences < 1 || sequences > WN_DECODE_ROWS / rows) break;
        shapes[count++] = (shape){(int)sequences, (int)rows};
        if (*end != ',') return *end ? 0 : count;
        text = end + 1;
    }
    return 0;
}

static void draw_tokens(passes *p, winnow_token *tokens, int count) {
    for (int i = 0; i < count; i++) tokens[i] = (winnow_token)(wn_random(0, p->drawn++) % p->model->facts.vocabulary);
}

static bool read_prompts(passes *p, int length, winnow_error *error) {
    winnow_token *prompt = wn_calloc(length, sizeof *prompt, error);
    bool ok = prompt != NULL;
    for (int i = 0; i < WN_DECODE_ROWS && p->sequences[i]; i++) winnow_sequence_clear(p->sequences[i]);
    for (int i = 0; ok && i < p->shape.sequences; i++) {
        draw_tokens(p, prompt, length);
        if (!p->sequences[i]) p->sequences[i] = winnow_sequence_new(p->model, error);
        ok = p->sequences[i] && winnow_sequence_read(p->sequences[i], prompt, length, cli_monitor(), error);
    }
    while (ok && wn_experts_tend(p->model->engine)) continue;
    free(prompt);
    return ok;
}

static void pick_window(void *context, int sequence, int thread) {
    (void)thread;
    passes *p = context;
    for (int row = sequence * p->shape.rows; row < (sequence + 1) * p->shape.rows; row++)
        p->picks[row] = wn_likeliest(wn_batch_logits(p->model->engine, row), p->model->facts.vocabulary);
}

/* The work of a pass whose drafts are all accepted: every row saves its state, and has its next token picked. */
static bool run_pass(passes *p, winnow_error *error) {
    wn_engine *engine = p->model->engine;
    int each = p->shape.rows, rows = p->shape.sequences * each, saves[WN_DECODE_ROWS];
    winnow_token tokens[WN_DECODE_ROWS];
    wn_run runs[WN_DECODE_ROWS];
    if (engine->free_states.count < rows - p->shape.sequences)
        return WN_FAIL(error, WINNOW_ERROR_MEMORY, "a pass of %dx%d needs %d spare states, and the plan has %d",
                       p->shape.sequences, each, rows - p->shape.sequences, engine->free_states.count);
    draw_tokens(p, tokens, rows);
    for (int i = 0; i < p->shape.sequences; i++) {
        int *own = saves + i * each;
        runs[i] = (wn_run){p->sequences[i], tokens + i * each, each, own};
        for (int row = 0; row < each; row++) own[row] = row < each - 1 ? wn_state_take(engine) : p->sequences[i]->state;
    }
    wn_batch batch = {WN_STEP_DECODE, runs, p->shape.sequences, .logit_rows = rows};
    bool ok = wn_batch_run(engine, &batch, error);
    if (ok) wn_pool_run_brief(engine->pool, p->shape.sequences, pick_window, p);
    for (int i = 0; i < p->shape.sequences; i++) {
        for (int row = 0; row < each - 1; row++) wn_state_give_back(engine, saves[i * each + row]);
        if (ok) wn_sequence_commit(p->sequences[i], p->sequences[i]->length + each, WN_NO_STATE);
    }
    return ok;
}

/* JSON also has the hash of the last pass's logits. */
static bool print_time(const passes *p, int prompt, double seconds, bool json, winnow_error *error) {
    const winnow_model_facts *facts = &p->model->facts;
    int rows = p->shape.sequences * p->shape.rows;
    double rate = rows / seconds;
    if (!json) {
        printf("prompt %6d  pass %2dx%-2d %8.3f ms %8.1f tok/s  %s%s\n", prompt, p->shape.sequences, p->shape.rows,
               1e3 * seconds, rate, facts->device, facts->synthetic ? ", synthetic weights" : "");
        fflush(stdout);
        return true;
    }
    wn_sha256 *hash = wn_sha256_new(error);
    if (!hash) return false;
    wn_sha256_add(hash, wn_batch_logits(p->model->engine, 0).logits, sizeof(float) * rows * facts->vocabulary);
    wn_digest digest = wn_sha256_finish(hash);
    json_object *line = json_object_new_object();
    cli_json_int(line, "prompt", prompt);
    cli_json_int(line, "sequences", p->shape.sequences);
    cli_json_int(line, "rows", p->shape.rows);
    cli_json_number(line, "pass_ms", 1e3 * seconds);
    cli_json_number(line, "decode_tok_s", rate);
    cli_json_text(line, "sha256", digest.hex);
    cli_json_text(line, "device", facts->device);
    cli_json_bool(line, "synthetic_weights", facts->synthetic);
    cli_json_print(line);
    return true;
}

static bool time_shape(passes *p, int prompt, int count, bool json, winnow_error *error) {
    bool ok = read_prompts(p, prompt, error);
    for (int i = 0; ok && i < WARM_UP_PASSES; i++) ok = run_pass(p, error);
    double start = wn_seconds();
    for (int i = 0; ok && i < count; i++) ok = run_pass(p, error);
    return ok && print_time(p, prompt, (wn_seconds() - start) / count, json, error);
}

int cli_bench_passes(const cli_model_flags *flags, const cli_workload *workload, const char *shapes, bool json) {
    shape list[MOST_SHAPES];
    int count = parse_shapes(shapes, list);
    if (!count)
        return cli_wrong_call(
            &cli_bench,
            "--passes takes up to %d shapes such as 1x4,8x1: sequences, by up to %d rows of each, and "
            "%d rows in all; not '%s'",
            MOST_SHAPES, WN_MOST_DRAFTS + 1, WN_DECODE_ROWS, shapes);
    if (workload->generated < 1) return cli_wrong_call(&cli_bench, "--passes needs a --gen of 1 or more");
    if (wn_mpi_launched()) return cli_wrong_call(&cli_bench, "--passes does not work under mpirun");
    winnow_options options = flags->options;
    if (!options.draft_file) options.draft_file = "off";
    for (int i = 0; i < count; i++) {
        options.sequences = WN_MAX(options.sequences, list[i].sequences);
        if (list[i].rows > 1) options.drafts = WN_MAX(options.drafts, list[i].rows - 1);
    }

    winnow_error error;
    passes p = {.model = winnow_model_open(flags->name, &options, cli_monitor(), &error)};
    bool ok = p.model != NULL;
    for (int i = 0; ok && i < workload->count * count; i++) {
        p.shape = list[i % count];
        ok = time_shape(&p, workload->prompts[i / count], workload->generated, json, &error);
    }
    for (int i = 0; i < WN_DECODE_ROWS; i++) winnow_sequence_free(p.sequences[i]);
    winnow_model_close(p.model);
    return ok ? CLI_OK : cli_fail(&error);
}
