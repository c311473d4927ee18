/* Asks a model one question and streams the answer.
 *
 *     cc chat.c $(pkg-config --cflags --libs winnow) -o chat
 *     ./chat smollm2 "Why is the sky blue?"
 */
#include <stdio.h>
#include <string.h>

#include <winnow.h>

static void print_text(void *stream, const winnow_event *event) {
    if (event->kind != WINNOW_EVENT_TEXT) return;
    fwrite(event->text, 1, event->length, stream);
    fflush(stream);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL QUESTION\n", argv[0]);
        return 2;
    }
    winnow_options options = {.context = 4096};
    winnow_request request = {.think = WINNOW_THINK_OFF, .max_tokens = 256, .on_event = print_text, .user = stdout};
    winnow_result result;
    winnow_error error;

    winnow_model *model = winnow_model_open(argv[1], &options, NULL, &error);
    winnow_chat *chat = model ? winnow_chat_new(model, &error) : NULL;
    bool ok = chat && winnow_chat_add(chat, WINNOW_ROLE_USER, argv[2], strlen(argv[2]), &error) &&
              winnow_chat_reply(chat, &request, &result, &error);
    if (ok)
        fprintf(stderr, "\n%zu tokens on %s\n", result.generated_tokens, winnow_model_info(model)->device);
    else
        fprintf(stderr, "%s\n", error.message);

    winnow_chat_free(chat);
    winnow_model_close(model);
    return ok ? 0 : 1;
}
