/* A chat keeps its messages, and renders them all for each reply. Its sequence is only a cache of the result. */
#include <stdlib.h>

#include "chat/template.h"
#include "engine/model.h"
#include "text/utf8.h"

struct winnow_chat {
    winnow_model *model;
    winnow_sequence *sequence;
    wn_template template;
    wn_message *messages; /* these own their texts */
    size_t count, capacity;
};

winnow_chat *winnow_chat_new(winnow_model *model, winnow_error *error) {
    winnow_chat *chat = wn_calloc(1, sizeof *chat, error);
    if (!chat) return NULL;
    chat->model = model;
    if (wn_template_find(model->gguf, model->tokenizer, &chat->template, error))
        chat->sequence = winnow_sequence_new(model, error);
    if (chat->sequence) return chat;
    free(chat);
    return NULL;
}

void winnow_chat_free(winnow_chat *chat) {
    if (!chat) return;
    winnow_chat_truncate(chat, 0);
    winnow_sequence_free(chat->sequence);
    free(chat->messages);
    free(chat);
}

size_t winnow_chat_length(const winnow_chat *chat) {
    return chat->count;
}

void winnow_chat_truncate(winnow_chat *chat, size_t length) {
    for (; chat->count > length; chat->count--) {
        free((void *)chat->messages[chat->count - 1].content.data);
        free((void *)chat->messages[chat->count - 1].reasoning.data);
    }
}

/* Takes both strings over, or frees them. */
static bool append(winnow_chat *chat, winnow_role role, wn_string *content, wn_string *reasoning, winnow_error *error) {
    if (wn_string_check(content, error) && wn_string_check(reasoning, error) &&
        wn_grow(&chat->messages, &chat->capacity, chat->count + 1, sizeof *chat->messages, error)) {
        chat->messages[chat->count++] = (wn_message){.role = role,
                                                     .content = {content->data, content->length},
                                                     .reasoning = {reasoning->data, reasoning->length}};
        return true;
    }
    wn_string_free(content);
    wn_string_free(reasoning);
    return false;
}

bool winnow_chat_add(winnow_chat *chat, winnow_role role, const char *text, size_t length, winnow_error *error) {
    if ((unsigned)role > WINNOW_ROLE_TOOL) return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "%d is no role", (int)role);
    size_t valid = wn_utf8_valid(text, length);
    if (valid < length)
        return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "the message is not UTF-8 text: byte 0x%02X at offset %zu",
                       (uint8_t)text[valid], valid);
    wn_string content = {0}, reasoning = {0};
    wn_string_append(&content, text, length);
    return append(chat, role, &content, &reasoning, error);
}

static bool make_prompt(const winnow_chat *chat, winnow_think think, winnow_tokens *tokens, winnow_error *error) {
    wn_conversation conversation = {.messages = chat->messages, .count = chat->count, .think = think};
    wn_prompt prompt = {0};
    size_t held_count;
    const winnow_token *held = winnow_sequence_tokens(chat->sequence, &held_count);
    bool ok = wn_template_render(&chat->template, &conversation, &prompt, error) &&
              wn_prompt_encode(&prompt, chat->model->tokenizer, tokens, NULL, error) &&
              wn_prompt_adopt(tokens, held, held_count, chat->model->tokenizer, error);
    wn_prompt_free(&prompt);
    return ok;
}

/* Copies the events on their way to the caller. */
typedef struct recorder {
    const winnow_request *request;
    wn_string content, reasoning;
} recorder;

static void record(void *user, const winnow_event *event) {
    recorder *reply = user;
    wn_string_append(event->kind == WINNOW_EVENT_THINKING ? &reply->reasoning : &reply->content, event->text,
                     event->length);
    if (reply->request->on_event) reply->request->on_event(reply->request->user, event);
}

static bool reply_to(winnow_chat *chat, const winnow_tokens *prompt, const winnow_request *request,
                     winnow_result *result, winnow_error *error) {
    winnow_sampling sampling =
        request->sampling ? *request->sampling : winnow_sampling_defaults(chat->model, request->think);
    recorder reply = {.request = request};
    winnow_request recorded = *request;
    recorded.sampling = &sampling;
    recorded.on_event = record;
    recorded.user = &reply;
    bool ok = winnow_generate(chat->sequence, prompt->ids, prompt->count, &recorded, result, error);
    if (!reply.content.data && !reply.reasoning.data)
        return ok && wn_string_check(&reply.content, error) && wn_string_check(&reply.reasoning, error);
    wn_string_add(&reply.reasoning, ""); /* given, though empty: no renderer may then look for it in the text */
    return append(chat, WINNOW_ROLE_ASSISTANT, &reply.content, &reply.reasoning, ok ? error : NULL) && ok;
}

bool winnow_chat_reply(winnow_chat *chat, const winnow_request *request, winnow_result *result, winnow_error *error) {
    static const winnow_request defaults;
    if (!request) request = &defaults;
    winnow_result outcome = {0};
    winnow_tokens prompt = {0};
    bool ok = make_prompt(chat, request->think, &prompt, error) && reply_to(chat, &prompt, request, &outcome, error);
    winnow_tokens_free(&prompt);
    if (result) *result = outcome;
    return ok;
}
