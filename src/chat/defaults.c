/* The sampling that a model's makers recommend. */
#include <sys/random.h>
#include <unistd.h>

#include "base/system.h"
#include "chat/template.h"
#include "engine/model.h"
#include "engine/sampler.h"

static uint64_t fresh_seed(void) {
    uint64_t seed;
    return getentropy(&seed, sizeof seed) == 0 ? seed : (uint64_t)(wn_seconds() * 1e9);
}

/* A value that is out of range is passed over. */
static void read_setting(const wn_gguf *gguf, const char *key, winnow_sampling *sampling, float *setting) {
    float before = *setting;
    double value;
    if (wn_gguf_number(gguf, key, &value)) *setting = (float)value;
    if (!wn_sampling_check(sampling, NULL)) *setting = before;
}

static void read_settings(const wn_gguf *gguf, winnow_sampling *sampling) {
    read_setting(gguf, "general.sampling.temp", sampling, &sampling->temperature);
    read_setting(gguf, "general.sampling.top_p", sampling, &sampling->top_p);
    read_setting(gguf, "general.sampling.min_p", sampling, &sampling->min_p);
    read_setting(gguf, "general.sampling.penalty_repeat", sampling, &sampling->repeat_penalty);
    int64_t top_k;
    if (wn_gguf_int(gguf, "general.sampling.top_k", &top_k))
        sampling->top_k = top_k > 0 && top_k <= INT32_MAX ? (int)top_k : 0;
}

winnow_sampling winnow_sampling_defaults(const winnow_model *model, winnow_think think) {
    winnow_sampling sampling = {.temperature = 1, .top_k = 50, .top_p = 1, .repeat_penalty = 1}; /* transformers' */
    wn_template template;
    wn_template_find(model->gguf, model->tokenizer, &template, NULL);
    bool thinks = wn_template_thinks(&template, think);
    if (template.family) sampling = template.family->sampling[thinks];
    /* A file has one set of values. For a model that thinks by default, it is the set for thinking. */
    if (thinks || !template.thinks) read_settings(model->gguf, &sampling);
    sampling.seed = fresh_seed();
    return sampling;
}
