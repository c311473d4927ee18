#include "base/sha256.h"

#include <openssl/evp.h>
#include <stdio.h>

/* libcrypto, which libcurl brings along anyway, has the processors' SHA instructions: downloads run to 100 GB. */
wn_sha256 *wn_sha256_new(winnow_error *error) {
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    if (context && EVP_DigestInit_ex(context, EVP_sha256(), NULL)) return (wn_sha256 *)context;
    EVP_MD_CTX_free(context);
    wn_error_set(error, WINNOW_ERROR_MEMORY, "libcrypto could not start a SHA-256");
    return NULL;
}

void wn_sha256_add(wn_sha256 *hash, const void *bytes, size_t length) {
    EVP_DigestUpdate((EVP_MD_CTX *)hash, bytes, length);
}

wn_digest wn_sha256_finish(wn_sha256 *hash) {
    unsigned char bytes[32] = {0};
    EVP_DigestFinal_ex((EVP_MD_CTX *)hash, bytes, NULL);
    EVP_MD_CTX_free((EVP_MD_CTX *)hash);
    wn_digest digest;
    for (size_t i = 0; i < sizeof bytes; i++) snprintf(digest.hex + 2 * i, 3, "%02x", bytes[i]);
    return digest;
}
