/* The service as a server uses it: from many threads, with clients that send their conversations back imperfectly. */
#include <dirent.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/random.h"
#include "base/system.h"
#include "chat/service.h"
#include "chat/service/stream.h"
#include "engine/engine.h"
#include "format/synth.h"

#include <cmocka.h>

#define TEXT(literal) ((wn_text){literal, sizeof(literal) - 1})

static const char *spec;

/* The service's thread stops at the gate when it is ready, for as long as a test holds that. */
static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;

static void pass_gate(void *user, wn_service_phase phase) {
    (void)user, (void)phase;
    pthread_mutex_lock(&gate);
    pthread_mutex_unlock(&gate);
}

typedef struct rig {
    winnow_model *model;
    wn_service *service;
} rig;

static rig open_rig(winnow_options options, int queue) {
    winnow_error error;
    options.threads = 2;
    options.defer_loading = true;
    if (!options.context) options.context = 8192;
    rig r = {wn_model_new(wn_synth_open(spec, &error), &options, 0, NULL, &error), NULL};
    if (r.model)
        r.service = wn_service_new(r.model, &(wn_service_options){queue, options.cache_dir, pass_gate, NULL}, &error);
    if (!r.service) fail_msg("%s", error.message);
    return r;
}

static void close_rig(rig r) {
    wn_service_free(r.service);
    winnow_model_close(r.model);
}

static wn_service_state status_of(rig r) {
    wn_service_state state;
    wn_service_status(r.service, &state);
    return state;
}

/* All that a stream gave. */
typedef struct answer {
    wn_string parts[WINNOW_EVENT_CALL_END + 1]; /* by the kind of event */
    int logprobs;
    wn_update last;
    winnow_status status;
} answer;

static answer read_stream(wn_stream *stream) {
    answer a = {0};
    do {
        wn_stream_next(stream, 60, &a.last);
        const winnow_event *event = &a.last.event;
        if (a.last.kind == WN_UPDATE_EVENT) wn_string_append(&a.parts[event->kind], event->text, event->length);
        a.logprobs +=
            a.last.kind == WN_UPDATE_LOGPROBS && a.last.logprobs.count == 3 && a.last.logprobs.picked.value < 0;
    } while (a.last.kind != WN_UPDATE_DONE && a.last.kind != WN_UPDATE_FAILED);
    a.status = a.last.error ? a.last.error->status : WINNOW_OK;
    wn_stream_close(stream);
    return a;
}

static void free_answer(answer *a) {
    for (size_t i = 0; i < WN_COUNT(a->parts); i++) wn_string_free(&a->parts[i]);
}

static wn_text part(const answer *a, winnow_event_kind kind) {
    return (wn_text){wn_string_text(&a->parts[kind]), a->parts[kind].length};
}

static wn_stream *submit(rig r, const wn_turn *turn) {
    winnow_error error;
    wn_stream *stream = wn_service_submit(r.service, turn, NULL, &error);
    if (!stream) fail_msg("%s", error.message);
    return stream;
}

static wn_outcome outcome_of(wn_stream *stream) {
    answer a = read_stream(stream);
    assert_int_equal(a.status, WINNOW_OK);
    free_answer(&a);
    return a.last.outcome;
}

static wn_turn raw_turn(wn_text text, uint64_t seed, int max_tokens) {
    return (wn_turn){.text = text,
                     .rules = {.raw = true},
                     .sampling = {.temperature = 1, .top_p = 1, .repeat_penalty = 1, .seed = seed},
                     .max_tokens = max_tokens};
}

static char prose[4000];

/* ---- Many threads ---- */

typedef struct client {
    rig rig;
    int index;
    answer answer;
} client;

/* Before its real request it abandons two: one at once, and one that has begun. */
static void *run_client(void *argument) {
    client *c = argument;
    wn_turn turn = raw_turn((wn_text){prose + c->index * 100, 20 + (size_t)c->index * 30}, (uint64_t)c->index, 24);
    wn_turn abandoned = raw_turn((wn_text){prose + 2000 + c->index * 50, 150}, 0, 0);
    wn_stream_close(wn_service_submit(c->rig.service, &abandoned, NULL, NULL));
    wn_stream *stream = wn_service_submit(c->rig.service, &abandoned, NULL, NULL);
    wn_stream_next(stream, 60, &(wn_update){0});
    wn_stream_close(stream);
    status_of(c->rig);
    turn.logprobs = true;
    turn.alternatives = 3;
    c->answer = read_stream(wn_service_submit(c->rig.service, &turn, NULL, NULL));
    return NULL;
}

static void clients_together_get_the_text_that_they_get_alone(void **state) {
    (void)state;
    enum { CLIENTS = 6 };
    rig shared = open_rig((winnow_options){.sequences = 4, .chunk = 64}, 0),
        own = open_rig((winnow_options){.chunk = 64}, 0);
    client together[CLIENTS];
    pthread_t threads[CLIENTS];
    for (int i = 0; i < CLIENTS; i++) {
        together[i] = (client){.rig = shared, .index = i};
        assert_int_equal(pthread_create(&threads[i], NULL, run_client, &together[i]), 0);
    }
    for (int i = 0; i < CLIENTS; i++) {
        client alone = {.rig = own, .index = i};
        run_client(&alone);
        pthread_join(threads[i], NULL);
        const winnow_result *result = &together[i].answer.last.outcome.result;
        assert_int_equal(together[i].answer.status, WINNOW_OK);
        assert_int_equal(together[i].answer.logprobs, result->generated_tokens - (result->stop == WINNOW_STOP_END));
        assert_string_equal(part(&together[i].answer, WINNOW_EVENT_TEXT).data,
                            part(&alone.answer, WINNOW_EVENT_TEXT).data);
        free_answer(&together[i].answer);
        free_answer(&alone.answer);
    }
    wn_service_state after = status_of(shared);
    assert_int_equal(after.requests, 3 * CLIENTS);
    assert_int_equal(after.running + after.waiting + after.failed_requests, 0);
    close_rig(shared);
    close_rig(own);
}

static wn_refusal refusal_of(rig r, wn_turn turn) {
    wn_refusal refusal;
    assert_null(wn_service_submit(r.service, &turn, &refusal, NULL));
    return refusal;
}

static void refusals_come_at_once_and_stopping_ends_every_stream(void **state) {
    (void)state;
    pthread_mutex_lock(&gate);
    rig r = open_rig((winnow_options){.context = 256}, 2);
    wn_turn turn = raw_turn(TEXT("Hello"), 1, 0), foreign = turn, oversized = raw_turn(TEXT(prose), 1, 0);
    foreign.tokens = (const winnow_token[]){1 << 30}, foreign.token_count = 1;
    assert_int_equal(refusal_of(r, foreign).kind, WN_REFUSED_REQUEST);
    assert_int_equal(refusal_of(r, raw_turn(TEXT("Hello"), 1, -1)).kind, WN_REFUSED_REQUEST);

    size_t count;
    assert_true(wn_service_count(r.service, &oversized, &count, NULL));
    wn_refusal refusal = refusal_of(r, oversized);
    assert_true(refusal.kind == WN_REFUSED_CONTEXT && refusal.prompt_tokens == count && refusal.context == 256);

    wn_stream *streams[] = {submit(r, &turn), submit(r, &turn), submit(r, &turn)};
    assert_int_equal(refusal_of(r, turn).kind, WN_REFUSED_QUEUE);
    assert_int_equal(status_of(r).waiting, 3);
    pthread_mutex_unlock(&gate);
    wn_service_stop(r.service);
    for (size_t i = 0; i < WN_COUNT(streams); i++) outcome_of(streams[i]);
    assert_int_equal(refusal_of(r, turn).kind, WN_REFUSED_CLOSED);
    close_rig(r);
}

static void a_reply_ends_where_the_context_does(void **state) {
    (void)state;
    static const winnow_token prompt[254] = {300};
    rig r = open_rig((winnow_options){.context = 256}, 0);
    wn_turn turn = raw_turn(TEXT(""), 1, 1000);
    turn.tokens = prompt, turn.token_count = WN_COUNT(prompt);
    winnow_result result = outcome_of(submit(r, &turn)).result;
    assert_int_equal(result.stop, WINNOW_STOP_CONTEXT);
    assert_int_equal(result.generated_tokens, 3);
    close_rig(r);
}

static void lose_device(wn_backend *backend) {
    backend->lost = true;
    wn_backend_fail(backend, WINNOW_ERROR_DEVICE, "the device fell off the bus");
}

static void a_lost_device_fails_the_service_for_good(void **state) {
    (void)state;
    pthread_mutex_lock(&gate);
    rig r = open_rig((winnow_options){0}, 0);
    while (status_of(r).phase != WN_SERVICE_READY) usleep(1000);
    wn_turn turn = raw_turn(TEXT("Hello"), 1, 5);
    wn_stream *streams[] = {submit(r, &turn), submit(r, &turn)};
    r.model->engine->backend->device.wait = lose_device;
    pthread_mutex_unlock(&gate);
    for (size_t i = 0; i < WN_COUNT(streams); i++)
        assert_int_equal(read_stream(streams[i]).status, WINNOW_ERROR_DEVICE);
    assert_int_equal(status_of(r).phase, WN_SERVICE_FAILED);
    assert_non_null(strstr(status_of(r).failure.message, "fell off"));
    assert_int_equal(refusal_of(r, turn).kind, WN_REFUSED_CLOSED);
    close_rig(r);
}

static double cpu_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

static const int PAUSES_MS[] = {20, 1, 1, 60, 1, 9, 11};

static void *write_with_pauses(void *context) {
    wn_stream *stream = context;
    for (size_t i = 0; i < WN_COUNT(PAUSES_MS); i++) {
        usleep(1000 * PAUSES_MS[i]);
        stream->generation.setup.on_event(stream, &(winnow_event){.text = "a", .length = 1});
    }
    return NULL;
}

static void a_reader_misses_no_event_in_or_after_a_nap(void **state) {
    (void)state;
    enum { PATIENCE = 30 };
    rig r = open_rig((winnow_options){0}, 0);
    wn_turn turn = raw_turn(TEXT("a"), 1, 1);
    wn_turn_prompt prompt = {0};
    wn_tokens_append(&prompt.tokens, &(winnow_token){1}, 1, NULL);
    wn_stream *stream = wn_stream_new(r.model, &turn, &prompt, NULL);
    assert_non_null(stream);
    pthread_t writer;
    pthread_create(&writer, NULL, write_with_pauses, stream);
    double start = wn_seconds();
    for (size_t i = 0; i < WN_COUNT(PAUSES_MS); i++) {
        wn_update update;
        wn_stream_next(stream, PATIENCE, &update);
        assert_int_equal(update.kind, WN_UPDATE_EVENT);
    }
    assert_true(wn_seconds() - start < 2);
    pthread_join(writer, NULL);
    wn_stream_free(stream);
    close_rig(r);
}

static void an_idle_service_sleeps(void **state) {
    (void)state;
    rig r = open_rig((winnow_options){0}, 0);
    wn_turn turn = raw_turn(TEXT("Hello"), 1, 2);
    outcome_of(submit(r, &turn));
    double least = 1; /* the first spells may see the pool's threads spin down */
    for (int spell = 0; spell < 50 && least > 0.002; spell++) {
        double before = cpu_seconds();
        usleep(100000);
        least = cpu_seconds() - before;
    }
    assert_true(least <= 0.002);
    close_rig(r);
}

/* ---- Conversations that come back ---- */

static const char tools_text[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"seek\", \"parameters\": {\"type\": \"object\", "
    "\"properties\": {"
    "\"ways\": {\"type\": \"array\", \"items\": {\"enum\": [1, 2]}, \"minItems\": 2, \"maxItems\": 2},"
    "\"where\": {\"type\": \"string\", \"enum\": [\"in the north\", \"in the south\"]}},"
    "\"required\": [\"ways\", \"where\"]}}}]";

/* A question, the model's thought and call, and that call's result. */
typedef struct dialogue {
    wn_message messages[3];
    wn_conversation conversation;
    wn_turn turn;
    answer first;
    wn_tool_call call;
} dialogue;

/* As a client's JSON library might: with the members in another order, and numbers as floats. */
static json_object *rewritten(wn_text arguments) {
    json_object *parsed = json_tokener_parse(arguments.data), *copy = json_object_new_object();
    json_object *ways = json_object_object_get(parsed, "ways");
    json_object_array_put_idx(ways, 0,
                              json_object_new_double(json_object_get_double(json_object_array_get_idx(ways, 0))));
    json_object_object_add(copy, "where", json_object_get(json_object_object_get(parsed, "where")));
    json_object_object_add(copy, "ways", json_object_get(ways));
    json_object_put(parsed);
    return copy;
}

static void begin_dialogue(rig r, dialogue *d) {
    *d = (dialogue){.messages = {{.role = WINNOW_ROLE_USER, .content = {prose, 200}}}};
    d->conversation = (wn_conversation){d->messages, 1, json_tokener_parse(tools_text), .think = WINNOW_THINK_MEDIUM};
    d->turn = raw_turn(TEXT(""), 3, 600);
    d->turn.conversation = &d->conversation;
    d->turn.rules = (wn_reply_rules){d->conversation.tools, WINNOW_TOOLS_NAMED, "seek", .thinking_budget = 60};
    d->first = read_stream(submit(r, &d->turn));
    assert_int_equal(d->first.last.outcome.result.stop, WINNOW_STOP_TOOL_CALLS);
    assert_true(d->first.last.outcome.result.thinking_tokens > 10);

    d->call = (wn_tool_call){"seek", rewritten(part(&d->first, WINNOW_EVENT_CALL_ARGUMENTS))};
    d->messages[1] = (wn_message){WINNOW_ROLE_ASSISTANT, TEXT(" \n"), part(&d->first, WINNOW_EVENT_THINKING), &d->call,
                                  .call_count = 1};
    d->messages[2] = (wn_message){.role = WINNOW_ROLE_TOOL, .content = {prose + 500, 100}};
    d->conversation.count = 3;
    d->turn.max_tokens = 1;
}

static void end_dialogue(dialogue *d) {
    json_object_put(d->conversation.tools);
    json_object_put(d->call.arguments);
    free_answer(&d->first);
}

/* The end token was never read. */
static void assert_nothing_is_read_twice(rig r, const dialogue *d) {
    const winnow_result *first = &d->first.last.outcome.result;
    wn_outcome second = outcome_of(submit(r, &d->turn));
    assert_true(second.result.cached_tokens >= first->prompt_tokens + first->generated_tokens - 1);
    assert_int_equal(second.miss.cost, 0);
}

static void an_equivalent_turn_gets_its_sampled_tokens_back(void **state) {
    (void)state;
    rig r = open_rig((winnow_options){0}, 0);
    dialogue d;
    begin_dialogue(r, &d);
    assert_nothing_is_read_twice(r, &d);
    d.messages[1].reasoning = (wn_text){0};
    assert_nothing_is_read_twice(r, &d);

    json_object_object_add(d.call.arguments, "where", json_object_new_string("in the west"));
    wn_miss miss = outcome_of(submit(r, &d.turn)).miss;
    assert_true(miss.message == 1 && miss.role == WINNOW_ROLE_ASSISTANT && !miss.evicted && miss.cost > 0);
    assert_non_null(strstr(wn_miss_describe(&miss).text, "message 2 (assistant) changed at token"));
    wn_service_state after = status_of(r);
    assert_true(after.misses == 1 && after.missed_tokens == miss.cost && after.recent_misses[0].token == miss.token);
    end_dialogue(&d);
    close_rig(r);
}

static void remove_tree(const char *path) { /* NOLINT(misc-no-recursion) */
    DIR *folder = opendir(path);
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        char inner[1024];
        snprintf(inner, sizeof inner, "%s/%s", path, entry->d_name);
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0) remove_tree(inner);
    }
    if (folder) closedir(folder);
    remove(path);
}

static void sampled_tokens_outlive_a_restart(void **state) {
    (void)state;
    char folder[] = "/tmp/winnow-service-XXXXXX";
    assert_non_null(mkdtemp(folder));
    rig r = open_rig((winnow_options){.cache_dir = folder}, 0);
    dialogue d;
    begin_dialogue(r, &d);
    close_rig(r);
    r = open_rig((winnow_options){.cache_dir = folder}, 0);
    d.messages[1].reasoning = (wn_text){0};
    assert_nothing_is_read_twice(r, &d);
    end_dialogue(&d);
    close_rig(r);
    remove_tree(folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(clients_together_get_the_text_that_they_get_alone),
        cmocka_unit_test(refusals_come_at_once_and_stopping_ends_every_stream),
        cmocka_unit_test(a_reply_ends_where_the_context_does),
        cmocka_unit_test(a_lost_device_fails_the_service_for_good),
        cmocka_unit_test(a_reader_misses_no_event_in_or_after_a_nap),
        cmocka_unit_test(an_idle_service_sleeps),
        cmocka_unit_test(an_equivalent_turn_gets_its_sampled_tokens_back),
        cmocka_unit_test(sampled_tokens_outlive_a_restart),
    };
    static const char *const specs[] = {"synth:qwen3.8-tiny:q2_0", "synth:deepseek-v4-tiny:q2"};
    for (size_t i = 0; i < sizeof prose; i++) prose[i] = "etaoinsrh ld"[wn_random(1, i) % 12];
    int failures = 0;
    for (size_t i = 0; i < WN_COUNT(specs); i++) {
        spec = specs[i];
        failures += cmocka_run_group_tests_name(spec, tests, NULL, NULL);
    }
    return failures;
}
