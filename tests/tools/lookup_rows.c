/* lookup_rows MODEL TOKEN... prints the rows of the lookup table that each token reads, a line a token. */
#include <stdio.h>
#include <stdlib.h>

#include "model/network.h"

enum { MOST_TOKENS = 256 };

int main(int argc, char **argv) {
    if (argc < 2 || argc - 2 > MOST_TOKENS) return 2;
    winnow_error error;
    wn_gguf *gguf = wn_gguf_open(argv[1], &error);
    wn_network *network = gguf ? wn_network_bind(gguf, WN_CACHE_F16, NULL, &error) : NULL;
    if (!network) fprintf(stderr, "%s\n", error.message);
    winnow_token tokens[MOST_TOKENS];
    for (int position = 0; network && position < argc - 2; position++) {
        size_t rows[WN_MAX_LOOKUPS];
        tokens[position] = (winnow_token)strtol(argv[position + 2], NULL, 10);
        network->lookup.choose(network, tokens, position, rows);
        for (int i = 0; i < network->lookup.count; i++) printf("%zu ", rows[i]);
        putchar('\n');
    }
    int status = !network;
    wn_network_free(network);
    wn_gguf_close(gguf);
    return status;
}
