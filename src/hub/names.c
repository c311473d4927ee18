/* From what the user typed to a repository and a QUANT. */
#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "hub/hub.h"
#include "hub/repo.h"

#define PREFIX "hf:"

typedef struct short_name {
    const char *name, *repo, *quant;
} short_name;

#define DEEPSEEK(middle) "antirez/deepseek-v4-gguf", "DeepSeek-V4-Flash-" middle "-0731.gguf"

/* NAME:QUANT that is not listed here takes the repository of NAME:UD- if QUANT starts so, and otherwise NAME's. */
static const short_name short_names[] = {
    {"qwen3.8", "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF", "Q2_0"},
    {"qwen3.8:iq4_xs", "unsloth/Qwen3.8-Flash-Next-GGUF", "UD-IQ4_XS"},
    {"qwen3.8:q4_k_xl", "unsloth/Qwen3.8-Flash-Next-GGUF", "UD-Q4_K_XL"},
    {"qwen3.8:q5_k_xl", "unsloth/Qwen3.8-Flash-Next-GGUF", "UD-Q5_K_XL"},
    {"qwen3.8:q6_k_xl", "unsloth/Qwen3.8-Flash-Next-GGUF", "UD-Q6_K_XL"},
    {"qwen3.8:q8_0", "unsloth/Qwen3.8-Flash-Next-GGUF", "Q8_0"},
    {"qwen3.8:ud-", "unsloth/Qwen3.8-Flash-Next-GGUF", ""},
    {"deepseek-v4", DEEPSEEK("IQ2XXS-w2Q2K-AProjQ8-SExpQ8-OutQ8-chat-v2-imatrix")},
    {"deepseek-v4:q2", DEEPSEEK("IQ2XXS-w2Q2K-AProjQ8-SExpQ8-OutQ8-chat-v2-imatrix")},
    {"deepseek-v4:q2-q4", DEEPSEEK("Layers37-42Q4KExperts-OtherExpertLayersIQ2XXSGateUp-Q2KDown-AProjQ8-SExpQ8-OutQ8-"
                                   "chat-v2-imatrix-fixed")},
    {"deepseek-v4:q4", DEEPSEEK("Q4KExperts-F16HC-F16Compressor-F16Indexer-Q8Attn-Q8Shared-Q8Out-chat-v2-imatrix")},
    {"deepseek-v4:mxfp4", DEEPSEEK("MXFP4Experts-F16HC-F16Compressor-F16Indexer-Q8Attn-Q8Shared-Q8Out-chat-v2-mxfp4")},
    {"deepseek-v4:ud-", "unsloth/DeepSeek-V4-Flash-0731-GGUF", ""},
    {"qwen3.6-35b", "unsloth/Qwen3.6-35B-A3B-MTP-GGUF", "UD-Q4_K_XL"},
    {"qwen3.5-0.8b", "unsloth/Qwen3.5-0.8B-GGUF", "Q4_K_M"},
    {"smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", ""},
};

static const short_name *find_short_name(const char *name, size_t length) {
    for (size_t i = 0; i < WN_COUNT(short_names); i++) {
        const short_name *known = &short_names[i];
        if (strlen(known->name) == length && strncasecmp(known->name, name, length) == 0) return known;
    }
    return NULL;
}

bool wn_hub_knows(const char *name) {
    if (wn_starts_with(name, PREFIX)) return true;
    struct stat status;
    return find_short_name(name, strcspn(name, ":")) && (stat(name, &status) != 0 || S_ISDIR(status.st_mode));
}

/* The length of the organisation's or repository's name at `text`, or 0. "--" separates the two in the cache. */
static size_t name_length(const char *text) {
    size_t length = 0;
    for (; isalnum((unsigned char)text[length]) || text[length] == '_' || text[length] == '-' || text[length] == '.';
         length++) {
        bool mark = text[length] == '-' || text[length] == '.';
        if (mark && (length == 0 || text[length - 1] == text[length])) return 0;
    }
    return length <= WN_HUB_MAX_NAME ? length : 0;
}

static bool fill(wn_repo *repo, const char *id, size_t id_length, const char *quant, winnow_error *error) {
    if (strlen(quant) > WN_HUB_MAX_FILE)
        return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "QUANT is longer than the limit of %d bytes", WN_HUB_MAX_FILE);
    snprintf(repo->id, sizeof repo->id, "%.*s", (int)id_length, id);
    snprintf(repo->quant, sizeof repo->quant, "%s", quant);
    return true;
}

static bool fail_unknown(const char *name, winnow_error *error) {
    wn_string names = {0};
    for (size_t i = 0; i < WN_COUNT(short_names); i++) {
        if (!strchr(short_names[i].name, ':')) wn_string_printf(&names, "%s%s", i ? ", " : "", short_names[i].name);
    }
    wn_error_set(error, WINNOW_ERROR_ARGUMENT, "'%.300s' is neither " PREFIX "ORG/REPO[:QUANT] nor a short name (%s)",
                 name, wn_string_text(&names));
    wn_string_free(&names);
    return false;
}

bool wn_repo_parse(wn_repo *repo, const char *name, winnow_error *error) {
    if (!wn_starts_with(name, PREFIX)) {
        const short_name *known = find_short_name(name, strlen(name));
        if (known) return fill(repo, known->repo, strlen(known->repo), known->quant, error);
        size_t length = strcspn(name, ":");
        known = find_short_name(name, length + strlen(":ud-"));
        if (!known) known = find_short_name(name, length);
        if (known) return fill(repo, known->repo, strlen(known->repo), name + length + 1, error);
        return fail_unknown(name, error);
    }
    const char *id = name + strlen(PREFIX);
    size_t owner = name_length(id), title = owner && id[owner] == '/' ? name_length(id + owner + 1) : 0;
    if (!title) return fail_unknown(name, error);
    const char *end = id + owner + 1 + title;
    if (*end && *end != ':') return fail_unknown(name, error);
    return fill(repo, id, (size_t)(end - id), *end ? end + 1 : "", error);
}
