/* The disk tier among faults. Prompts are cut at multiples of the chunk, so a right answer has a cold read's bytes. */
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "engine/prefix/fingerprint.h"
#include "prefix_rig.h"

enum { CHUNK = 64, FIRST = 320, SECOND = 384 };

static winnow_token text[SECOND];
static answer cold;
static int warnings;

static void count_warnings(void *user, winnow_log_level level, const char *line) {
    (void)user, (void)line;
    warnings += level == WINNOW_LOG_WARNING;
}

static winnow_model *open_cached(const char *spec) {
    return open_model(spec, (winnow_options){.chunk = CHUNK, .cache_dir = folder});
}

static void store_first(void) {
    winnow_model *model = open_cached(QWEN);
    ask_plainly(model, text, FIRST);
    winnow_model_close(model);
}

static size_t answer_second(winnow_model *model) {
    answer got = ask_plainly(model, text, SECOND);
    assert_memory_equal(got.logits, cold.logits, LOGIT_BYTES);
    return got.match.resumable;
}

static size_t answer_after_a_restart(void) {
    winnow_model *model = open_cached(QWEN);
    size_t resumed = answer_second(model);
    winnow_model_close(model);
    return resumed;
}

static void overwrite(const char *file, off_t at, const void *bytes, size_t count) {
    int descriptor = open(file, O_WRONLY | O_CREAT, 0600);
    assert_true(descriptor >= 0 && pwrite(descriptor, bytes, count, at) == (ssize_t)count);
    close(descriptor);
}

static void both_models_go_on_after_a_restart_as_if_there_was_none(void **state) {
    (void)state;
    for (size_t i = 0; i < WN_COUNT(both_models); i++) {
        winnow_model *model = open_cached(both_models[i]);
        ask_plainly(model, text, FIRST);
        winnow_model_close(model);
        model = open_cached(both_models[i]);
        answer got = ask_plainly(model, text, SECOND);
        winnow_model_close(model);
        assert_int_equal(got.match.resumable, FIRST);
        assert_memory_equal(got.logits, ask_cold(both_models[i], CHUNK, text, SECOND).logits, LOGIT_BYTES);
    }
    struct stat status;
    assert_true(stat(in_folder("prefixes").text, &status) == 0 && (status.st_mode & 0777) == 0700);
    assert_true(stat(find_stored(".state").last.text, &status) == 0 && (status.st_mode & 0777) == 0600);
    assert_true(stat(find_stored(".page").last.text, &status) == 0 && (status.st_mode & 0777) == 0600);
}

static void damage(const char *file, int how) {
    switch (how) {
    case 0: overwrite(file, offsetof(wn_record, id), "damage", 6); break; /* one byte of a random id might stay */
    case 1: overwrite(file, WN_RECORD_BYTES + 1000, "damage", 6); break;
    case 2: assert_int_equal(truncate(file, 9000), 0); break;
    case 3: assert_int_equal(truncate(file, 0), 0); break;
    case 4: assert_true(remove(file) == 0 && mkfifo(file, 0600) == 0); break;
    default: assert_int_equal(remove(file), 0);
    }
}

/* Before the folder is opened, or after. */
static void a_damaged_entry_is_dropped_and_made_again(void **state) {
    for (int round = 0; round < 12; round++) {
        bool opened = (round + round / 6) % 2;
        store_first();
        winnow_model *model = open_cached(QWEN);
        if (opened) assert_int_equal(wn_prefixes_match(cache_of(model), text, SECOND).resumable, FIRST);
        damage(find_stored(round < 6 ? ".page" : ".state").last.text, round % 6);
        assert_int_equal(answer_second(model), 0);
        winnow_model_close(model);
        assert_int_equal(answer_after_a_restart(), SECOND);
        assert_true(remove_folder(state) == 0 && make_folder(state) == 0);
    }
}

static void an_entry_that_passes_its_checks_but_fails_in_use_is_dropped(void **state) {
    (void)state;
    winnow_error error;
    wn_string file = {0};
    store_first();
    path name = find_stored(".state").last;
    check(wn_file_read(name.text, SIZE_MAX, &file, &error), &error);
    struct iovec payload = {file.data + WN_RECORD_BYTES, file.length - WN_RECORD_BYTES};
    memset(payload.iov_base, 0xff, payload.iov_len);
    wn_record_seal((wn_record *)file.data, &payload, 1);
    overwrite(name.text, 0, file.data, file.length);
    wn_string_free(&file);

    winnow_model *model = open_cached(QWEN);
    winnow_sequence *sequence = new_sequence(model);
    winnow_result result;
    assert_int_equal(wn_prefixes_match(cache_of(model), text, SECOND).resumable, FIRST);
    check(winnow_generate(sequence, text, SECOND, &(winnow_request){.max_tokens = 1}, &result, &error), &error);
    assert_int_equal(result.cached_tokens, 0);
    assert_memory_equal(winnow_sequence_logits(sequence), cold.logits, LOGIT_BYTES);
    winnow_sequence_free(sequence);
    winnow_model_close(model);
    assert_int_not_equal(access(name.text, F_OK), 0);
}

static size_t resumed_by(const char *file, winnow_options options) {
    winnow_error error;
    options.context = 1024;
    options.threads = 1;
    options.cache_dir = folder;
    winnow_model *model = winnow_model_open(in_folder(file).text, &options, NULL, &error);
    check(model, &error);
    size_t resumed = ask_plainly(model, text, CHUNK).match.resumable;
    winnow_model_close(model);
    return resumed;
}

static void other_weights_or_settings_share_nothing(void **state) {
    (void)state;
    winnow_error error;
    struct stat status;
    wn_gguf *gguf = wn_synth_open(QWEN, &error);
    check(gguf && wn_gguf_write(gguf, in_folder("a.gguf").text, NULL, NULL, &error), &error);
    wn_gguf_close(gguf);
    assert_int_equal(resumed_by("a.gguf", (winnow_options){0}), 0);
    assert_int_equal(rename(in_folder("a.gguf").text, in_folder("b.gguf").text), 0);
    assert_int_equal(resumed_by("b.gguf", (winnow_options){.chunk = 32}), CHUNK);
    assert_int_equal(resumed_by("b.gguf", (winnow_options){.kv = WINNOW_KV_INT8}), 0);
    assert_int_equal(resumed_by("b.gguf", (winnow_options){.precise = true}), 0);
    assert_int_equal(resumed_by("b.gguf", (winnow_options){.no_prefix_cache = true}), 0);
    assert_int_equal(stat(in_folder("b.gguf").text, &status), 0);
    overwrite(in_folder("b.gguf").text, status.st_size / 2, "\1\2", 2);
    assert_int_equal(resumed_by("b.gguf", (winnow_options){0}), 0);
}

static const wn_tensor *original;

/* Expert 5 differs. */
static void make_tuned_rows(const wn_tensor *tensor, size_t first, size_t count, void *out) {
    wn_tensor_read(original, first, count, out, NULL);
    for (size_t row = 0; row < count; row++)
        if ((first + row) / tensor->shape[1] == 5) ((uint8_t *)out)[row * tensor->row_bytes + 3] ^= 1;
}

static void a_large_model_differs_by_one_tuned_expert(void **state) {
    (void)state;
    winnow_error error;
    uint64_t plain = 0, tuned = 0;
    wn_gguf *gguf = wn_synth_open("synth:qwen3.8-mini:q2_0:head=none", &error);
    check(gguf && wn_fingerprint(gguf, 0, &plain, &error), &error);
    wn_tensor *tensor = (wn_tensor *)wn_gguf_tensor(gguf, "blk.2.ffn_down_exps.weight"), before = *tensor;
    original = &before;
    tensor->make_rows = make_tuned_rows;
    check(wn_fingerprint(gguf, 0, &tuned, &error), &error);
    assert_int_not_equal(plain, tuned);
    wn_gguf_close(gguf);
}

static void files_that_are_not_ours_stay(void **state) {
    (void)state;
    store_first();
    path newer = find_stored(".state").last, abandoned = newer;
    overwrite(newer.text, offsetof(wn_record, version), &(uint32_t){WN_RECORD_VERSION + 1}, sizeof(uint32_t));
    overwrite(in_folder("prefixes/notes.page").text, 0, "mine", 4);
    memcpy(strrchr(abandoned.text, '.'), ".page.partial", sizeof ".page.partial");
    overwrite(abandoned.text, 0, "half", 4);
    assert_int_equal(answer_after_a_restart(), 0);
    assert_true(access(newer.text, F_OK) == 0 && access(in_folder("prefixes/notes.page").text, F_OK) == 0);
    assert_int_equal(find_stored(".partial").count, 0);
}

static void a_full_or_missing_disk_costs_one_warning(void **state) {
    (void)state;
    struct rlimit before;
    assert_true(getrlimit(RLIMIT_FSIZE, &before) == 0 && signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){50000, before.rlim_max});
    warnings = 0;
    winnow_model *model = open_cached(QWEN);
    ask_plainly(model, text, FIRST);
    finish_background_work(model);
    size_t resumed = answer_second(model);
    winnow_model_close(model);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_true(resumed == FIRST && warnings == 1 && find_stored("").count == 0);

    overwrite(in_folder("file").text, 0, "x", 1);
    path no_folder = in_folder("file/cache");
    model = open_model(QWEN, (winnow_options){.chunk = CHUNK, .cache_dir = no_folder.text});
    ask_plainly(model, text, FIRST);
    assert_true(answer_second(model) == FIRST && warnings == 2);
    winnow_model_close(model);
}

static void a_folder_that_is_emptied_fills_again(void **state) {
    winnow_model *model = open_cached(QWEN);
    ask_plainly(model, text, FIRST);
    finish_background_work(model);
    assert_int_equal(remove_folder(state), 0);
    assert_int_equal(answer_second(model), FIRST);
    winnow_model_close(model);
    assert_int_equal(answer_after_a_restart(), SECOND);
}

/* ---- Processes ---- */

enum { TEXTS = 6, STAGES = 3, KILLS = 100, WRONG_ANSWER = 3 };

static const size_t stage_lengths[STAGES] = {256, FIRST, SECOND};
static winnow_token texts[TEXTS][SECOND];
static answer right[TEXTS][STAGES];
static winnow_options tight;

static void prepare_answers(void) {
    if (tight.chunk) return;
    tight = (winnow_options){.chunk = CHUNK, .context = 512, .no_prefix_cache = true};
    winnow_error error;
    winnow_model *model = open_model(QWEN, tight);
    winnow_sequence *sequence = new_sequence(model);
    for (int t = 0; t < TEXTS; t++) {
        fill(texts[t], 0, 256, t / 3);
        fill(texts[t], 256, SECOND, 10 + t);
        winnow_sequence_clear(sequence);
        for (int s = 0; s < STAGES; s++) {
            size_t done = sequence->length;
            check(winnow_sequence_read(sequence, texts[t] + done, stage_lengths[s] - done, NULL, &error), &error);
            memcpy(right[t][s].logits, sequence->logits, LOGIT_BYTES);
        }
    }
    winnow_sequence_free(sequence);
    winnow_model_close(model);
    tight.no_prefix_cache = false;
    tight.cache_dir = folder;
    tight.cache_ram = checkpoints_bytes(QWEN, 4);
    tight.cache_disk = checkpoints_bytes(QWEN, 5);
}

/* In a child. After each answer it writes to `progress` whether it had resumed, while its writes are under way. */
static void serve(uint64_t seed, int requests, int progress) {
    winnow_model *model = open_model(QWEN, tight);
    for (int i = 0; i < requests; i++) {
        int t = (int)(wn_random(seed, 2 * i) % TEXTS), s = (int)(wn_random(seed, 2 * i + 1) % STAGES);
        answer got = ask_plainly(model, texts[t], stage_lengths[s]);
        if (relative_error(got.logits, right[t][s].logits) != 0) _exit(WRONG_ANSWER);
        if (write(progress, &(bool){got.match.resumable > 0}, 1) != 1) _exit(1);
        if (wn_random(seed, 1000 + i) % 2) finish_background_work(model);
    }
    winnow_model_close(model);
    _exit(0);
}

typedef struct server {
    pid_t pid;
    int progress;
} server;

static server start_server(uint64_t seed, int requests) {
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    pid_t pid = fork();
    assert_true(pid >= 0);
    if (pid == 0) {
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        serve(seed, requests, ends[1]);
    }
    close(ends[1]);
    return (server){pid, ends[0]};
}

static bool next_answer_resumed(server s) {
    bool resumed = false;
    assert_int_equal(read(s.progress, &resumed, 1), 1);
    return resumed;
}

static int end_of(server s) {
    int status = 0;
    assert_int_equal(waitpid(s.pid, &status, 0), s.pid);
    close(s.progress);
    return status;
}

/* Each process first answers from what the one before left, and is killed while it reads, writes, evicts or closes. */
static void kills_never_lead_to_a_wrong_or_failed_answer(void **state) {
    (void)state;
    int killed = 0, resumed = 0, half_written = 0;
    prepare_answers();
    for (int i = 0; killed < KILLS; i++) {
        int answers = 1 + (int)(wn_random(1, i) % 2);
        server s = start_server(i, answers + (int)(wn_random(2, i) % 3));
        resumed += next_answer_resumed(s);
        while (--answers) next_answer_resumed(s);
        usleep(wn_random(3, i) % (16u << wn_random(4, i) % 11));
        kill(s.pid, SIGKILL);
        int status = end_of(s);
        assert_true(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
        killed += status != 0;
        half_written += find_stored(".partial").count > 0;
    }
    assert_int_equal(end_of(start_server(KILLS, 8)), 0);
    print_message("%d kills, %d of them left half a file; %d first answers resumed\n", killed, half_written, resumed);
    assert_true(resumed > 0 && find_stored("").bytes <= tight.cache_disk);
}

static void servers_share_a_folder(void **state) {
    (void)state;
    prepare_answers();
    for (int round = 0; round < 2; round++) {
        server a = start_server(500 + round, 16), b = start_server(600 + round, 16);
        assert_int_equal(end_of(a), 0);
        assert_int_equal(end_of(b), 0);
    }
    assert_int_equal(end_of(start_server(700, 2)), 0);
    assert_in_range(find_stored("").bytes, 1, tight.cache_disk);
}

int main(void) {
    winnow_set_log(count_warnings, NULL);
    fill(text, 0, SECOND, 1);
    cold = ask_cold(QWEN, CHUNK, text, SECOND);
    const struct CMUnitTest tests[] = {
        TEST_IN_FOLDER(both_models_go_on_after_a_restart_as_if_there_was_none),
        TEST_IN_FOLDER(a_damaged_entry_is_dropped_and_made_again),
        TEST_IN_FOLDER(an_entry_that_passes_its_checks_but_fails_in_use_is_dropped),
        TEST_IN_FOLDER(other_weights_or_settings_share_nothing),
        cmocka_unit_test(a_large_model_differs_by_one_tuned_expert),
        TEST_IN_FOLDER(files_that_are_not_ours_stay),
        TEST_IN_FOLDER(a_full_or_missing_disk_costs_one_warning),
        TEST_IN_FOLDER(a_folder_that_is_emptied_fills_again),
        TEST_IN_FOLDER(kills_never_lead_to_a_wrong_or_failed_answer),
        TEST_IN_FOLDER(servers_share_a_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
