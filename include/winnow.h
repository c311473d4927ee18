/* winnow: inference for large sparse language models.
 *
 * Errors. A function that can fail returns false or NULL and describes the cause in the winnow_error that it was
 * given, which may be NULL. The library never exits and never prints.
 *
 * Ownership. What a *_open or *_new function returns is the caller's, until the matching *_close or *_free, which
 * accept NULL. Free chats and sequences before their model. Arguments are borrowed for the call alone, and
 * a pointer may be NULL only where that is said. A returned `const` pointer belongs to the object that it came from.
 *
 * Threads. A model, with its sequences and chats, serves one thread at a time; different models are independent.
 * winnow_model_info, winnow_tokenize and winnow_token_text may be called from any thread at any time. Callbacks run
 * on the calling thread and must not call back into the same model, those three functions aside.
 *
 * Structs that you make keep their size from release to release: new fields take the place of `reserved`, and zero
 * always means "the default". So initialise them with {0}, or by name. */
#ifndef WINNOW_H
#define WINNOW_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define WINNOW_API __attribute__((visibility("default")))

/* The library's version, as MAJOR.MINOR.PATCH. */
WINNOW_API const char *winnow_version(void);

/* ---- Errors, log, progress ---- */

typedef enum winnow_status {
    WINNOW_OK,
    WINNOW_ERROR_ARGUMENT,    /* the call was wrong */
    WINNOW_ERROR_FILE,        /* a file could not be opened, read or written */
    WINNOW_ERROR_FORMAT,      /* a file is damaged, or is not what it should be */
    WINNOW_ERROR_UNSUPPORTED, /* a sound model or option that this build or device cannot run */
    WINNOW_ERROR_MEMORY,
    WINNOW_ERROR_CONTEXT, /* more tokens than the context holds */
    WINNOW_ERROR_DEVICE,
    WINNOW_ERROR_NETWORK,
    WINNOW_ERROR_NUMERIC, /* the model gave logits that are not finite */
    WINNOW_CANCELLED,
} winnow_status;

typedef struct winnow_error {
    winnow_status status;
    char message[1024]; /* one line */
} winnow_error;

typedef enum winnow_log_level { WINNOW_LOG_DEBUG, WINNOW_LOG_INFO, WINNOW_LOG_WARNING } winnow_log_level;
typedef void winnow_log_fn(void *user, winnow_log_level level, const char *line);

/* Sets the log of the whole process, which is silent until then. Call it before anything else. */
WINNOW_API void winnow_set_log(winnow_log_fn *log, void *user);

typedef enum winnow_stage {
    WINNOW_STAGE_DOWNLOAD, /* counted in bytes, as are the next three */
    WINNOW_STAGE_VERIFY,
    WINNOW_STAGE_WRITE,
    WINNOW_STAGE_LOAD,
    WINNOW_STAGE_PROMPT, /* counted in tokens */
} winnow_stage;

/* Watches a long call. The monitor and each of its callbacks may be NULL. */
typedef struct winnow_monitor {
    void (*progress)(void *user, winnow_stage stage, uint64_t done, uint64_t total);
    bool (*cancelled)(void *user); /* polled between chunks and tokens; true ends the call with WINNOW_CANCELLED */
    void *user;
    uint64_t reserved[4];
} winnow_monitor;

/* ---- Models ---- */

typedef struct winnow_model winnow_model;

typedef enum winnow_device {
    WINNOW_DEVICE_AUTO,
    WINNOW_DEVICE_CPU,
    WINNOW_DEVICE_CUDA,
    WINNOW_DEVICE_METAL
} winnow_device;
typedef enum winnow_kv { WINNOW_KV_F16, WINNOW_KV_INT8 } winnow_kv;
typedef enum winnow_cpu_experts { WINNOW_CPU_EXPERTS_AUTO, WINNOW_CPU_EXPERTS_OFF } winnow_cpu_experts;

typedef struct winnow_options {
    winnow_device device;
    int context;            /* tokens that all sequences hold together; default: the model's, or the most that fit */
    int sequences;          /* how many may exist at once; default 1 */
    int threads;            /* default: the cores that this process may use */
    int chunk;              /* prompt tokens a step; default: chosen for the device */
    winnow_kv kv;           /* how keys and values are stored */
    uint64_t vram, ram;     /* budgets in bytes; default: what is free */
    bool precise;           /* float32 activations and caches: slow, for checking */
    const char *disable;    /* rollback switches, separated by commas */
    bool synthetic_routing; /* replace the routers' choices by the generator that synth: models use */
    bool defer_loading;    /* load the weights when the first tokens come, so that what is refused is refused at once */
    const char *cache_dir; /* for what is kept between runs; default: nothing is kept */
    uint64_t cache_ram,
        cache_disk;   /* bytes for the prefix cache, in RAM and in cache_dir; default: from what is free */
    int expert_slots; /* experts that the device holds at once; default: all, or the most that fit */
    winnow_cpu_experts cpu_experts; /* whether the CPU computes some of the experts that a GPU lacks */
    int drafts; /* guessed tokens that a pass may try, which never change the text: up to 15; default 4; -1: none */
    bool no_prefix_cache;   /* keep nothing of what sequences have read, in RAM or in cache_dir */
    const char *draft_file; /* a draft head, as a GGUF file or hf:...; "off": none; default: the model file's own */
    uint64_t reserved[18];
} winnow_options;

typedef struct winnow_model_facts {
    const char *name;
    const char *architecture;
    const char *device; /* in words */
    int vocabulary;     /* logits a row */
    int context;        /* as planned */
    bool synthetic;     /* the weights are random */
} winnow_model_facts;

/* Opens a GGUF file (any part of a split one), hf:ORG/REPO[:QUANT], a short name such as qwen3.8, or
 * synth:NAME:MIX[:layers=N]. What is not on the disk yet is downloaded. `options` may be NULL. If a file
 * shrinks or cannot be read while it is open, calls that need it fail with WINNOW_ERROR_FILE until it is whole again.
 * Files are mapped, so to that end the library handles SIGBUS while a model is open, and passes on what is not its own
 * to the handler that was there before. */
WINNOW_API winnow_model *winnow_model_open(const char *name, const winnow_options *options,
                                           const winnow_monitor *monitor, winnow_error *error);
WINNOW_API void winnow_model_close(winnow_model *model);
WINNOW_API const winnow_model_facts *winnow_model_info(const winnow_model *model);

/* ---- Tokens ---- */

typedef int32_t winnow_token;

typedef struct winnow_tokens {
    winnow_token *ids;
    size_t count, capacity;
} winnow_tokens;

/* Appends the tokens of UTF-8 `text` to `tokens`, which starts as {0}. With `control`, markers such as <|im_end|>
 * become their control tokens; without it, all text stays text. With `control`, an empty list also first gets the
 * start token of a model that has one. */
WINNOW_API bool winnow_tokenize(const winnow_model *model, const char *text, size_t length, bool control,
                                winnow_tokens *tokens, winnow_error *error);
WINNOW_API void winnow_tokens_free(winnow_tokens *tokens);

/* A token's bytes, which need not be whole characters. NULL for an id outside the vocabulary. */
WINNOW_API const char *winnow_token_text(const winnow_model *model, winnow_token token, size_t *length);

/* ---- Sequences: tokens in, logits out ---- */

typedef struct winnow_sequence winnow_sequence;

WINNOW_API winnow_sequence *winnow_sequence_new(winnow_model *model, winnow_error *error);
WINNOW_API void winnow_sequence_free(winnow_sequence *sequence);

/* Forgets every token. */
WINNOW_API void winnow_sequence_clear(winnow_sequence *sequence);

/* The tokens read so far. */
WINNOW_API const winnow_token *winnow_sequence_tokens(const winnow_sequence *sequence, size_t *count);

/* Appends a prompt. One that does not fit is refused before any work. After a cancellation the sequence keeps the
 * chunks that were finished; after a device or numeric error it is empty. */
WINNOW_API bool winnow_sequence_read(winnow_sequence *sequence, const winnow_token *tokens, size_t count,
                                     const winnow_monitor *monitor, winnow_error *error);

/* Appends one token through the decode path. */
WINNOW_API bool winnow_sequence_step(winnow_sequence *sequence, winnow_token token, winnow_error *error);

/* The logits that follow the last token, until the sequence next changes. NULL if it is empty, a read was cut short,
 * or a generation failed. */
WINNOW_API const float *winnow_sequence_logits(const winnow_sequence *sequence);

/* A new sequence with the same tokens, state and logits. The two share their pages, so it takes little context. */
WINNOW_API winnow_sequence *winnow_sequence_fork(winnow_sequence *sequence, winnow_error *error);

/* Keeps the first `length` tokens, with the logits that follow them. It goes back to a checkpoint and reads on from
 * there, which can fail as winnow_sequence_read does. Checkpoints are made at the end of every read and at intervals,
 * and last while the prefix cache has room; at one that has logits, the sequence is again what it was, byte for byte.
 */
WINNOW_API bool winnow_sequence_rewind(winnow_sequence *sequence, size_t length, const winnow_monitor *monitor,
                                       winnow_error *error);

/* Makes a checkpoint now, as before steps that may be taken back. */
WINNOW_API void winnow_sequence_checkpoint(winnow_sequence *sequence);

/* Writes all that the sequence holds to a file, which appears only once it is whole and is for this user alone. */
WINNOW_API bool winnow_sequence_save(const winnow_sequence *sequence, const char *path, winnow_error *error);

/* Replaces what the sequence holds by a saved one, from this or any earlier release and from any device. It needs the
 * same weights, `kv` and `precise`. A file that is refused leaves the sequence as it was. */
WINNOW_API bool winnow_sequence_restore(winnow_sequence *sequence, const char *path, winnow_error *error);

/* ---- Streamed text ---- */

/* Here zero is a value, not a default: start from winnow_sampling_defaults. */
typedef struct winnow_sampling {
    float temperature; /* 0 takes the likeliest token */
    int top_k;         /* 0: no limit */
    float top_p;       /* 1: no limit */
    float min_p;
    float presence_penalty, frequency_penalty;
    float repeat_penalty; /* 1: none */
    uint64_t seed;        /* a token's draw depends on this and on its position alone */
    uint64_t reserved[8];
} winnow_sampling;

typedef enum winnow_think {
    WINNOW_THINK_DEFAULT, /* whatever the model's own template does */
    WINNOW_THINK_OFF,
    WINNOW_THINK_LOW,
    WINNOW_THINK_MEDIUM,
    WINNOW_THINK_HIGH,
    WINNOW_THINK_MAX, /* as high, for a model with no level above it */
} winnow_think;

/* What the model's makers recommend for this level of thinking, with a fresh seed. */
WINNOW_API winnow_sampling winnow_sampling_defaults(const winnow_model *model, winnow_think think);

typedef enum winnow_event_kind {
    WINNOW_EVENT_TEXT,
    WINNOW_EVENT_THINKING,
    WINNOW_EVENT_CALL_START,     /* the text is the tool's name */
    WINNOW_EVENT_CALL_ARGUMENTS, /* a call's pieces join to one JSON object */
    WINNOW_EVENT_CALL_END,       /* no text; a call that is cut short has none, and must not be run */
} winnow_event_kind;

/* Later releases add kinds: skip those that you do not know. */
typedef struct winnow_event {
    winnow_event_kind kind;
    const char *text; /* whole, valid UTF-8 characters; borrowed for the callback */
    size_t length;
    int call; /* which of the reply's calls, from 0 */
} winnow_event;

typedef enum winnow_tool_choice {
    WINNOW_TOOLS_AUTO,
    WINNOW_TOOLS_NONE,
    WINNOW_TOOLS_REQUIRED, /* at least one call, and no text */
    WINNOW_TOOLS_NAMED,    /* exactly one call, to `tool_name` */
} winnow_tool_choice;

typedef struct winnow_request {
    const winnow_sampling *sampling; /* default: winnow_sampling_defaults */
    winnow_think think;              /* chats only */
    int max_tokens;                  /* default: until the model stops or the context is full */
    void (*on_event)(void *user, const winnow_event *event);
    void *user;
    winnow_monitor monitor;

    /* A chat shows the tools and the schema to the model; for winnow_generate, the prompt must. See docs/tools.md. */
    const char *tools;     /* a JSON array of {"type": "function", "function": {"name", "description", "parameters"}} */
    const char *tool_name; /* for WINNOW_TOOLS_NAMED */
    const char *schema;    /* a JSON Schema, which the text then follows */
    const char *const *stops; /* strings that end the text and are left out of it; the list ends with NULL */
    winnow_tool_choice tool_choice;
    int thinking_budget; /* tokens, after which the thought is closed; default: no limit */
    bool single_call;    /* at most one call a reply */
    uint64_t reserved[10];
} winnow_request;

typedef enum winnow_stop {
    WINNOW_STOP_END,
    WINNOW_STOP_LENGTH,
    WINNOW_STOP_CONTEXT,
    WINNOW_STOP_CANCELLED,
    WINNOW_STOP_TOOL_CALLS, /* the model ended its turn, and waits for the results of its calls */
    WINNOW_STOP_STRING,
} winnow_stop;

typedef struct winnow_result {
    winnow_stop stop;
    size_t prompt_tokens; /* all of them, the cached ones included */
    size_t cached_tokens;
    size_t generated_tokens; /* the end token included; the first comes from the prompt's logits */
    double prefill_seconds, decode_seconds;
    uint64_t drafted_tokens, accepted_tokens;
    size_t thinking_tokens; /* among the generated ones */
    int stop_string;        /* which one, after WINNOW_STOP_STRING */
    uint64_t reserved[12];
} winnow_result;

/* Makes `prompt` the sequence's tokens, and streams what follows. As much of the prompt's start as the sequence
 * or the prefix cache holds is not read again. `request` may be NULL.
 * A cancellation is no failure here: it gives WINNOW_STOP_CANCELLED. `result` may be NULL. */
WINNOW_API bool winnow_generate(winnow_sequence *sequence, const winnow_token *prompt, size_t count,
                                const winnow_request *request, winnow_result *result, winnow_error *error);

/* ---- Chats ---- */

typedef struct winnow_chat winnow_chat;

typedef enum winnow_role { WINNOW_ROLE_SYSTEM, WINNOW_ROLE_USER, WINNOW_ROLE_ASSISTANT, WINNOW_ROLE_TOOL } winnow_role;

/* A chat takes one of the model's sequences. */
WINNOW_API winnow_chat *winnow_chat_new(winnow_model *model, winnow_error *error);
WINNOW_API void winnow_chat_free(winnow_chat *chat);

/* Appends a message. Its text is copied, and never becomes a control token. */
WINNOW_API bool winnow_chat_add(winnow_chat *chat, winnow_role role, const char *text, size_t length,
                                winnow_error *error);

/* Appends a call to the last message, which must be the assistant's, as when a saved chat is restored. `arguments` is a
 * JSON object. Results follow as WINNOW_ROLE_TOOL messages, in the order of their calls. */
WINNOW_API bool winnow_chat_add_call(winnow_chat *chat, const char *name, const char *arguments, winnow_error *error);

/* The name of a message's call, and its `arguments` as JSON; NULL if there is no such call. */
WINNOW_API const char *winnow_chat_call(const winnow_chat *chat, size_t message, size_t call, const char **arguments);

/* How many messages there are, replies included. */
WINNOW_API size_t winnow_chat_length(const winnow_chat *chat);

/* Forgets all but the first `length` messages: to take back one that did not fit, or to start again. */
WINNOW_API void winnow_chat_truncate(winnow_chat *chat, size_t length);

/* Streams the assistant's reply, as winnow_generate does. Whatever was streamed, but for a call that was cut short, is
 * appended to the chat, even if the reply is cancelled or fails; if nothing was, the chat is unchanged. */
WINNOW_API bool winnow_chat_reply(winnow_chat *chat, const winnow_request *request, winnow_result *result,
                                  winnow_error *error);

#ifdef __cplusplus
}
#endif

#endif
