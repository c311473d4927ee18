/* Expands patterns into cases, and filters their names. */
#include <stdio.h>
#include <string.h>

#include "backend/harness/cases.h"
#include "format/types.h"

#define TYPE_NAME(name, id, values, bytes) #name,
static const char *const type_names[] = {WN_WEIGHT_TYPES(TYPE_NAME)};
enum { TYPES = WN_COUNT(type_names), TYPE_STRIDE = 7 };

/* Writes the case that takes these alternatives, the last group's varying fastest, and this type for its first star.
 * Returns how many ways there are to take alternatives. */
static int expand(const char *pattern, int choice, int choices, int type, char name[WN_CASE_LENGTH]) {
    int ways = 1;
    size_t length = 0;
    for (int option = 0, wanted = 0; *pattern; pattern++) {
        if (*pattern == '{') {
            int count = 1;
            for (const char *at = pattern; *at && *at != '}'; at++) count += *at == '|';
            ways *= count;
            wanted = choice / WN_MAX(choices / ways, 1) % count;
        } else if (*pattern == '|') {
            option++;
        } else if (*pattern == '}') {
            option = wanted = 0;
        } else if (option == wanted && length + 16 < WN_CASE_LENGTH) {
            if (*pattern != '*') {
                name[length++] = *pattern;
                continue;
            }
            length += snprintf(name + length, WN_CASE_LENGTH - length, "%s", type_names[type]);
            type = (type + TYPE_STRIDE) % TYPES;
        }
    }
    name[length] = '\0';
    return ways;
}

bool wn_cases_walk(const char *const *patterns, wn_case_fn *visit, void *context) {
    for (; *patterns; patterns++) {
        char name[WN_CASE_LENGTH];
        int choices = expand(*patterns, 0, 1, 0, name), types = strchr(*patterns, '*') ? TYPES : 1;
        for (int i = 0; i < choices * types; i++) {
            expand(*patterns, i / types, choices, i % types, name);
            if (!visit(context, name)) return false;
        }
    }
    return true;
}

static bool contains(const char *name, const char *word, size_t length) {
    while (*name && strncmp(name, word, length) != 0) name++;
    return *name != '\0';
}

bool wn_case_matches(const char *name, const char *filter) {
    for (bool all = true; filter; filter++) {
        size_t length = strcspn(filter, " |");
        all = all && contains(name, filter, length);
        filter += length;
        if (*filter == ' ') continue;
        if (all || !*filter) return all;
        all = true;
    }
    return true;
}
