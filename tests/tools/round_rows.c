/* round_rows fp8|fp4 f32|f16|packed DIM ROTATED stores each float32 row of its input as a latent cache would, and
 * writes out what it then loads. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/reference/reference.h"

static wn_latent_storage storage_named(const char *name) {
    if (strcmp(name, "packed") == 0) return WN_LATENT_PACKED;
    return strcmp(name, "f16") == 0 ? WN_LATENT_F16 : WN_LATENT_F32;
}

int main(int argc, char **argv) {
    if (argc != 5) return 2;
    wn_latent_format format = {.rounding = strcmp(argv[1], "fp8") == 0 ? WN_ROUND_FP8 : WN_ROUND_FP4,
                               .storage = storage_named(argv[2]),
                               .dim = (int)strtol(argv[3], NULL, 10),
                               .rotated = (int)strtol(argv[4], NULL, 10)};
    if (format.dim < 1 || format.dim > WN_MAX_LATENT_DIM) return 2;
    float row[WN_MAX_LATENT_DIM], stored[WN_MAX_LATENT_DIM];
    size_t dim = (size_t)format.dim;
    while (fread(row, sizeof *row, dim, stdin) == dim) {
        wn_latent_store(&format, row, stored);
        wn_latent_load(&format, stored, row);
        if (fwrite(row, sizeof *row, dim, stdout) != dim) return 1;
    }
    return 0;
}
