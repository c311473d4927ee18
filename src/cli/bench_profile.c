#include "cli/bench_profile.h"

#include <stdio.h>

/* One line of the table: an op, a layer, or the head. */
typedef struct entry {
    bool is_op;
    char name[24];
    double milliseconds[2];
} entry;

/* Ops come first. False past the last entry. */
static bool entry_at(const wn_profile profiles[2], int layers, int generated, int index, entry *e) {
    int layer = index - WN_OP_COUNT;
    if (layer > layers) return false;
    e->is_op = layer < 0;
    if (e->is_op || layer == layers)
        snprintf(e->name, sizeof e->name, "%s", e->is_op ? wn_op_name(index) : "head");
    else
        snprintf(e->name, sizeof e->name, "layer %d", layer);
    for (int phase = 0; phase < 2; phase++) {
        double seconds = e->is_op ? profiles[phase].op_seconds[index] : profiles[phase].layer_seconds[layer];
        e->milliseconds[phase] = 1000 * seconds / (phase ? WN_MAX(generated, 1) : 1);
    }
    return true;
}

void cli_print_profiles(const wn_profile profiles[2], int layers, int generated) {
    entry e;
    for (int i = 0; entry_at(profiles, layers, generated, i, &e); i++) {
        if (i == 0 || i == WN_OP_COUNT)
            printf("  %-16s %12s %18s\n", e.is_op ? "By stage" : "By layer", "prompt, ms", "decoded token, ms");
        if (e.milliseconds[0] > 0) printf("    %-14s %12.3f %18.3f\n", e.name, e.milliseconds[0], e.milliseconds[1]);
    }
}

void cli_add_profiles(json_object *line, const wn_profile profiles[2], int layers, int generated) {
    json_object *stages = cli_json_child(line, "stages"), *by_layer = cli_json_child(line, "layers");
    entry e;
    for (int i = 0; entry_at(profiles, layers, generated, i, &e); i++) {
        if (!(e.milliseconds[0] > 0)) continue;
        json_object *times = cli_json_child(e.is_op ? stages : by_layer, e.name);
        cli_json_number(times, "prompt_ms", e.milliseconds[0]);
        cli_json_number(times, "token_ms", e.milliseconds[1]);
    }
}
