
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "cli/bench_kernels.h"
#include "cli/bench_passes.h"
#include "cli/bench_results.h"
#include "engine/stages/mpi.h"
#include "model/binder.h"

enum { MAX_ARM_WORDS = 32 };

/* One set of flags, and what it has measured: once, or twice when there is another to compare with. */
typedef struct arm {
    const char *label; /* NULL when it stands alone */
    cli_model_flags flags;
    const cli_workload *workload;
    bool json;
    int visits;
    cli_timing first[CLI_MAX_LENGTHS];
} arm;

static void report(void *user, const cli_setting *setting, int length, const cli_timing *timing) {
    arm *a = user;
    if (a->visits == 0) a->first[length] = *timing;
    if (a->visits == 0 && a->label) return;
    cli_result result = {a->label, setting, &a->first[length], timing};
    if (strcmp(result.first->digest.hex, timing->digest.hex) != 0)
        wn_log(WINNOW_LOG_WARNING, "two runs of %s gave different logits", a->label);
    if (a->json)
        cli_print_result_json(&result);
    else
        cli_print_result(&result, length == 0);
}

static cli_flag routing_flag(cli_model_flags *model) {
    return (cli_flag){"--synthetic-routing",
                      0,
                      CLI_SWITCH,
                      &model->options.synthetic_routing,
                      NULL,
                      "route a file's experts as a synth: model's are",
                      0,
                      0};
}

static bool visit(arm *a, winnow_error *error) {
    bool ok = cli_time_model(&a->flags, a->workload, report, a, error);
    a->visits++;
    return ok;
}

/* In the order A B B A, so that a steady drift, as from heat, falls on both alike. */
static bool compare(arm *base, const char *against, winnow_error *error) {
    wn_string text = {0};
    wn_string_add(&text, against);
    if (!wn_string_check(&text, error)) return false;
    char *words[MAX_ARM_WORDS], *rest;
    int count = 0;
    for (char *word = strtok_r(text.data, " \t", &rest); word; word = strtok_r(NULL, " \t", &rest)) {
        if (count == MAX_ARM_WORDS) exit(cli_wrong_call(&cli_bench, "--against takes at most %d words", MAX_ARM_WORDS));
        words[count++] = word;
    }
    arm other = *base;
    base->label = "base";
    other.label = against;
    cli_parse(&cli_bench, count, words, (cli_flag[]){routing_flag(&other.flags), {0}}, &other.flags);
    arm *const order[] = {base, &other, &other, base};
    bool ok = true;
    for (size_t i = 0; ok && i < WN_COUNT(order); i++) ok = visit(order[i], error);
    wn_string_free(&text);
    return ok;
}

static bool parse_lengths(const char *text, cli_workload *workload) {
    for (char *end;; text = end + 1) {
        long length = strtol(text, &end, 10);
        if (length < 1 || length > WN_MAX_CONTEXT || workload->count == CLI_MAX_LENGTHS) return false;
        workload->prompts[workload->count++] = (int)length;
        if (*end != ',') return !*end;
    }
}

static int bench(int argc, char **argv) {
    cli_workload workload = {.generated = 64};
    arm base = {.workload = &workload, .flags = {.options = {.defer_loading = true, .drafts = -1}, .optional = true}};
    const char *lengths = "2048", *against = NULL, *kernel = NULL, *shapes = NULL;
    bool kernels = false;
    const cli_flag flags[] = {
        {"--prompt", 0, CLI_TEXT, &lengths, "N[,N...]",
         "prompt lengths, each read from an empty sequence (default 2048)", 0, 0},
        {"--gen", 0, CLI_INT, &workload.generated, "N", "tokens to decode after each prompt (default 64)", 0,
         WN_MAX_CONTEXT},
        {"--append", 0, CLI_INT, &workload.appended, "N", "then read N more tokens, as an agent's next turn does", 0,
         WN_MAX_CONTEXT},
        {"--against", 0, CLI_TEXT, &against, "'FLAGS'", "also run with these flags added, in both orders", 0, 0},
        {"--passes", 0, CLI_TEXT, &shapes, "SxR[,SxR...]",
         "instead, time --gen decode passes of S sequences with R rows each", 0, 0},
        routing_flag(&base.flags),
        {"--profile", 0, CLI_SWITCH, &workload.profiled, NULL,
         "also give the time by stage and by layer, from a further run", 0, 0},
        {"--kernels", 0, CLI_SWITCH, &kernels, NULL, "time each kernel at the real shapes, with no model", 0, 0},
        {"[NAME]", 0, CLI_TEXT, &kernel, NULL, "with --kernels: only those whose name holds this", 0, 0},
        {"--json", 0, CLI_SWITCH, &base.json, NULL, "print one JSON object a line", 0, 0},
        {0},
    };
    cli_parse(&cli_bench, argc, argv, flags, &base.flags);
    if (kernels) return cli_bench_kernels(kernel, &base.flags.options, base.json);
    if (kernel) return cli_wrong_call(&cli_bench, "unexpected argument '%s'", kernel);
    if (!base.flags.name) return cli_wrong_call(&cli_bench, "name a model with -m, or give --kernels");
    if (against && wn_mpi_launched()) return cli_wrong_call(&cli_bench, "--against does not work under mpirun");
    if (!parse_lengths(lengths, &workload))
        return cli_wrong_call(&cli_bench, "--prompt takes up to %d lengths from 1 to %d between commas, not '%s'",
                              CLI_MAX_LENGTHS, WN_MAX_CONTEXT, lengths);
    if (shapes && (against || workload.appended || workload.profiled))
        return cli_wrong_call(&cli_bench, "--passes does not go with --against, --append or --profile");
    if (shapes) return cli_bench_passes(&base.flags, &workload, shapes, base.json);

    winnow_error error;
    return (against ? compare(&base, against, &error) : visit(&base, &error)) ? CLI_OK : cli_fail(&error);
}

const cli_command cli_bench = {
    "bench",
    "-m MODEL [--prompt N[,N...]] [--gen N] [--append N] [FLAGS]\n       winnow bench --kernels [NAME] [FLAGS]",
    "Measure prefill and decode, or single kernels, against the machine's ceilings",
    "winnow bench -m synth:qwen3.8-mini:q2_0 --prompt 512,4096 --gen 64", bench};
