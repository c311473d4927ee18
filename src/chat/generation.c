#include "chat/generation.h"

#include <inttypes.h>

static bool stop(wn_generation *generation, winnow_stop reason) {
    generation->stop = reason;
    return false;
}

static bool choose(void *user, wn_logit_row row, size_t position, winnow_token *token) {
    wn_generation *generation = user;
    const wn_generation_setup *setup = &generation->setup;
    *token = wn_sampler_pick_among(generation->sampler, row, wn_reply_allowed(generation->reply), position);
    wn_sampler_note(generation->sampler, *token, true);
    if (setup->on_token && wn_tokenizer_kind(generation->model->tokenizer, *token) != WN_TOKEN_END)
        setup->on_token(setup->user, *token, row.logits);
    winnow_stop reason;
    if (!wn_reply_add(generation->reply, *token, &generation->failure)) return false;
    if (wn_reply_finished(generation->reply, &reason, &generation->stop_string)) return stop(generation, reason);
    if (position + 1 - setup->count == (size_t)setup->max_tokens) return stop(generation, WINNOW_STOP_LENGTH);
    if (wn_cancelled(&setup->monitor)) return stop(generation, WINNOW_STOP_CANCELLED);
    return position < (size_t)generation->model->facts.context || stop(generation, WINNOW_STOP_CONTEXT);
}

static bool check_setup(const winnow_model *model, const wn_generation_setup *setup, winnow_error *error) {
    if (!setup->count) return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "the prompt is empty");
    if (setup->max_tokens < 0)
        return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "max_tokens is %d, but must be 0 or more", setup->max_tokens);
    for (size_t i = 0; i < setup->count; i++)
        if (setup->prompt[i] < 0 || setup->prompt[i] >= model->facts.vocabulary)
            return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "token id %d is outside the model's vocabulary of %d",
                           setup->prompt[i], model->facts.vocabulary);
    return true;
}

static wn_sampler *make_sampler(const winnow_model *model, const wn_generation_setup *setup, winnow_error *error) {
    const winnow_sampling *s = setup->sampling;
    wn_sampler *sampler = wn_sampler_new(s, model->facts.vocabulary, error);
    if (!sampler) return NULL;
    wn_log(
        WINNOW_LOG_DEBUG,
        "sampling: temperature %g, top-k %d, top-p %g, min-p %g, presence %g, frequency %g, repeat %g, seed %" PRIu64,
        s->temperature, s->top_k, s->top_p, s->min_p, s->presence_penalty, s->frequency_penalty, s->repeat_penalty,
        s->seed);
    for (winnow_token token = model->facts.vocabulary - 1; token >= 0; token--)
        if (wn_tokenizer_kind(model->tokenizer, token) == WN_TOKEN_UNUSED) wn_sampler_ban(sampler, token);
    for (size_t i = 0; i < setup->count; i++) wn_sampler_note(sampler, setup->prompt[i], false);
    return sampler;
}

bool wn_generation_start(wn_generation *generation, const winnow_model *model, const wn_generation_setup *setup,
                         winnow_error *error) {
    *generation = (wn_generation){.setup = *setup,
                                  .model = model,
                                  .decoder = {.choose = choose, .user = generation},
                                  .stop = WINNOW_STOP_CANCELLED};
    if (!check_setup(model, setup, error)) return false;
    generation->sampler = make_sampler(model, setup, error);
    if (!generation->sampler) return false;
    generation->reply =
        wn_reply_new(model, setup->rules, setup->prompt, setup->count, setup->on_event, setup->user, error);
    if (!generation->reply) return false;
    if (!model->engine->plan.drafts) return true;
    generation->decoder.drafter = wn_lookup_drafter_new(model->facts.context, error);
    return generation->decoder.drafter != NULL;
}

void wn_generation_end(wn_generation *generation, winnow_result *result) {
    wn_reply_end(generation->reply);
    result->stop = generation->stop;
    result->stop_string = generation->stop_string;
    result->thinking_tokens = wn_reply_thinking_tokens(generation->reply);
    result->generated_tokens = generation->decoder.picked;
    result->drafted_tokens = generation->decoder.drafted;
    result->accepted_tokens = generation->decoder.accepted;
}

void wn_generation_free(wn_generation *generation) {
    wn_drafter *drafter = generation->decoder.drafter;
    if (drafter) drafter->free(drafter);
    wn_reply_free(generation->reply);
    wn_sampler_free(generation->sampler);
}
