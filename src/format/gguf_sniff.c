/* The files that people end up with instead of a GGUF. */
#include <string.h>

#include "format/gguf_internal.h"

#define USE_PULL "fetch the model with 'winnow pull hf:ORG/REPO'"
#define USE_CONVERT "make a GGUF from its folder with 'winnow convert DIR OUT.gguf'"
#define OLD_FORMAT "is in a format older than GGUF; get a GGUF file of the model"
#define ARCHIVE(kind) "is " kind ", not a GGUF file; unpack it, or get a GGUF file of the model"

static const struct {
    const char *start, *verdict;
} SIGNATURES[] = {
    {"version https://git-lfs", "is a Git LFS pointer, not the model itself; run 'git lfs pull', or " USE_PULL},
    {"<", "is an HTML or XML page, not a GGUF file: the download saved a web page or an error; " USE_PULL},
    {"{", "is JSON text, not a GGUF file: the download may have saved an error; " USE_PULL},
    {"PK\3\4", ARCHIVE("a zip archive or a PyTorch checkpoint")},
    {"\x1f\x8b", ARCHIVE("a gzip archive")},
    {"lmgg", OLD_FORMAT},
    {"fmgg", OLD_FORMAT},
    {"tjgg", OLD_FORMAT},
};

static bool begins(const uint8_t *data, size_t length, const char *start) {
    return length >= strlen(start) && memcmp(data, start, strlen(start)) == 0;
}

/* A 64-bit length, then JSON. */
static bool is_safetensors(const uint8_t *data, size_t length) {
    return length > 8 && memcmp(data + 4, "\0\0\0\0{", 5) == 0;
}

const char *wn_gguf_sniff(const uint8_t *data, size_t length) {
    static const uint8_t zeros[16];
    if (length == 0) return "is empty (0 bytes); " WN_DOWNLOAD_AGAIN;
    if (is_safetensors(data, length)) return "is a safetensors file, not a GGUF file; " USE_CONVERT;
    if (length >= sizeof zeros && memcmp(data, zeros, sizeof zeros) == 0)
        return "starts with zeros, as an unfinished download does, so it is not a GGUF file; " WN_DOWNLOAD_AGAIN;
    size_t at = begins(data, length, "\xef\xbb\xbf") ? 3 : 0;
    while (at < WN_MIN(length, 1024) && data[at] && strchr(" \t\r\n", data[at])) at++;
    for (size_t i = 0; i < WN_COUNT(SIGNATURES); i++)
        if (begins(data + at, length - at, SIGNATURES[i].start)) return SIGNATURES[i].verdict;
    return "is not a GGUF file (it does not start with 'GGUF'); name a .gguf file, or " USE_PULL;
}
