#include "format/types.h"

#include <strings.h>

#define TYPE_INFO(name, id, values, bytes) [id] = {#name, (values), (bytes)},
static const wn_type_info TYPES[WN_TYPE_LIMIT] = {[WN_I32] = {"I32", 1, 4}, WN_WEIGHT_TYPES(TYPE_INFO)};

const wn_type_info *wn_type_describe(uint32_t id) {
    return id < WN_TYPE_LIMIT && TYPES[id].name ? &TYPES[id] : NULL;
}

bool wn_type_parse(const char *name, wn_type *type) {
    for (int id = 0; id < WN_TYPE_LIMIT; id++) {
        if (!TYPES[id].name || strcasecmp(name, TYPES[id].name) != 0) continue;
        *type = (wn_type)id;
        return true;
    }
    return false;
}

size_t wn_type_bytes(wn_type type, size_t values) {
    return values / (size_t)TYPES[type].block_values * (size_t)TYPES[type].block_bytes;
}
