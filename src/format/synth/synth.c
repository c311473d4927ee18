/* From a spec to a model. */
#include "format/synth.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/buffer.h"
#include "format/synth/family.h"

#define LAYERS_OPTION ":layers="

static const wn_synth_family *const FAMILIES[] = {&wn_synth_qwen, &wn_synth_deepseek};

/* The index of the field at `*rest`, which then moves past it; or -1. */
static int take_field(const char **rest, const char *const *names) {
    size_t length = strcspn(*rest, ":");
    for (int i = 0; names[i]; i++) {
        if (strlen(names[i]) != length || strncasecmp(*rest, names[i], length) != 0) continue;
        *rest += length;
        return i;
    }
    return -1;
}

static void list_names(wn_string *list, const char *const *names) {
    for (; *names; names++) wn_string_printf(list, "%s%s", list->length ? ", " : "", *names);
}

/* Frees `choices`. */
static bool fail_choice(const char *what, wn_string *choices, winnow_error *error) {
    wn_error_set(error, WINNOW_ERROR_ARGUMENT,
                 "a synthetic model is " WN_SYNTH_PREFIX "NAME:MIX[:layers=N], where %s is one of %s", what,
                 wn_string_text(choices));
    wn_string_free(choices);
    return false;
}

static bool parse_size(const char **rest, const wn_synth_family **family, int *size, winnow_error *error) {
    for (size_t i = 0; i < WN_COUNT(FAMILIES); i++) {
        *family = FAMILIES[i];
        *size = take_field(rest, FAMILIES[i]->sizes);
        if (*size >= 0) return true;
    }
    wn_string choices = {0};
    for (size_t i = 0; i < WN_COUNT(FAMILIES); i++) list_names(&choices, FAMILIES[i]->sizes);
    return fail_choice("NAME", &choices, error);
}

static bool parse_mix(const char **rest, const wn_synth_family *family, int *mix, winnow_error *error) {
    *rest += **rest == ':';
    *mix = take_field(rest, family->mixes);
    if (*mix >= 0) return true;
    wn_string choices = {0};
    list_names(&choices, family->mixes);
    return fail_choice("MIX", &choices, error);
}

static bool parse_layers(const char *rest, const wn_synth_family *family, int *layers, winnow_error *error) {
    if (!*rest) return true;
    char *end = NULL;
    long count = wn_starts_with(rest, LAYERS_OPTION) ? strtol(rest + strlen(LAYERS_OPTION), &end, 10) : 0;
    if (!end || *end || count < family->least_layers || count > family->most_layers)
        return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "only " LAYERS_OPTION "N may follow the mix, with N from %d to %d",
                       family->least_layers, family->most_layers);
    *layers = (int)count;
    return true;
}

static wn_gguf *build(const wn_synth_family *family, wn_synth_choice choice, winnow_error *error) {
    wn_string name = {0};
    wn_string_printf(&name, WN_SYNTH_PREFIX "%s:%s", family->sizes[choice.size], family->mixes[choice.mix]);
    if (choice.layers) wn_string_printf(&name, LAYERS_OPTION "%d", choice.layers);
    wn_gguf *gguf = wn_string_check(&name, error) ? wn_gguf_new(name.data, error) : NULL;
    wn_string_free(&name);
    if (!gguf) return NULL;
    wn_gguf_set_string(gguf, "general.name", wn_gguf_name(gguf));
    wn_gguf_set_string(gguf, "general.description",
                       "Synthetic weights, for tests and benchmarks: its text means nothing");
    wn_gguf_set_bool(gguf, WN_KEY_SYNTHETIC, true);
    if (family->build(gguf, choice, error) && wn_gguf_finish(gguf, error)) return gguf;
    wn_gguf_close(gguf);
    return NULL;
}

wn_gguf *wn_synth_open(const char *spec, winnow_error *error) {
    const char *rest = wn_starts_with(spec, WN_SYNTH_PREFIX) ? spec + strlen(WN_SYNTH_PREFIX) : spec;
    const wn_synth_family *family;
    wn_synth_choice choice = {0};
    if (parse_size(&rest, &family, &choice.size, error) && parse_mix(&rest, family, &choice.mix, error) &&
        parse_layers(rest, family, &choice.layers, error))
        return build(family, choice, error);
    wn_error_prefix(error, "%s", spec);
    return NULL;
}
