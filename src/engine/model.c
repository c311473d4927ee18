/* The public face of a model. */
#include <stdlib.h>

#include "engine/engine.h"
#include "format/synth.h"

wn_gguf *wn_model_source(const char *name, wn_hub_mode mode, const winnow_monitor *monitor, winnow_error *error) {
    if (wn_starts_with(name, WN_SYNTH_PREFIX)) return wn_synth_open(name, error);
    if (!wn_hub_knows(name)) return wn_gguf_open(name, error);
    wn_string path = {0};
    wn_gguf *gguf = wn_hub_resolve(name, mode, monitor, &path, error) ? wn_gguf_open(path.data, error) : NULL;
    wn_string_free(&path);
    return gguf;
}

winnow_options wn_model_options(const char *name, const winnow_options *options) {
    winnow_options all = options ? *options : (winnow_options){0};
    all.synthetic_routing |= wn_starts_with(name, WN_SYNTH_PREFIX);
    return all;
}

winnow_model_facts wn_model_facts(const wn_gguf *gguf, const wn_engine *engine) {
    const char *name = wn_gguf_string(gguf, "general.name");
    int64_t synthetic = 0;
    wn_gguf_int(gguf, WN_KEY_SYNTHETIC, &synthetic);
    return (winnow_model_facts){.name = name ? name : wn_gguf_name(gguf),
                                .architecture = engine->network->architecture,
                                .device = engine->backend->description,
                                .vocabulary = engine->network->vocabulary,
                                .context = engine->plan.context,
                                .synthetic = synthetic != 0};
}

static bool set_up(winnow_model *model, const winnow_options *options, int spare_states, const winnow_monitor *monitor,
                   winnow_error *error) {
    const char *file = wn_gguf_name(model->gguf);
    model->engine = wn_engine_new(model->gguf, options, spare_states, error);
    model->tokenizer = model->engine ? wn_tokenizer_new(model->gguf, error) : NULL;
    if (!model->tokenizer) return false;
    const winnow_model_facts facts = model->facts = wn_model_facts(model->gguf, model->engine);
    if (wn_tokenizer_size(model->tokenizer) > facts.vocabulary)
        return WN_FAIL(
            error, WINNOW_ERROR_FORMAT,
            "%s: the tokenizer has %d tokens, but the embedding has %d rows; download or convert the model again", file,
            wn_tokenizer_size(model->tokenizer), facts.vocabulary);
    wn_log(WINNOW_LOG_INFO, "%s%s on %s, with a context of %d tokens", facts.name,
           facts.synthetic ? " (synthetic weights)" : "", facts.device, facts.context);
    return wn_engine_load(model->engine, monitor, error) || WN_FAIL_IN(error, "%s", file);
}

winnow_model *wn_model_new(wn_gguf *gguf, const winnow_options *options, int spare_states,
                           const winnow_monitor *monitor, winnow_error *error) {
    winnow_model *model = gguf ? wn_calloc(1, sizeof *model, error) : NULL;
    if (!model) {
        wn_gguf_close(gguf);
        return NULL;
    }
    model->gguf = gguf;
    if (set_up(model, options, spare_states, monitor, error)) return model;
    winnow_model_close(model);
    return NULL;
}

winnow_model *winnow_model_open(const char *name, const winnow_options *options, const winnow_monitor *monitor,
                                winnow_error *error) {
    winnow_options all = wn_model_options(name, options);
    return wn_model_new(wn_model_source(name, WN_HUB_MISSING, monitor, error), &all, 0, monitor, error);
}

void winnow_model_close(winnow_model *model) {
    if (!model) return;
    wn_engine_free(model->engine);
    wn_tokenizer_free(model->tokenizer);
    wn_gguf_close(model->gguf);
    free(model);
}

const winnow_model_facts *winnow_model_info(const winnow_model *model) {
    return &model->facts;
}

bool winnow_tokenize(const winnow_model *model, const char *text, size_t length, bool control, winnow_tokens *tokens,
                     winnow_error *error) {
    return wn_tokenizer_encode(model->tokenizer, text, length, control, tokens, error);
}

const char *winnow_token_text(const winnow_model *model, winnow_token token, size_t *length) {
    return wn_tokenizer_text(model->tokenizer, token, length);
}
