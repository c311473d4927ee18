/* Reads the words of a case. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/harness/scene.h"

enum { MAX_WORDS = 64, MAX_VALUE = 1 << 22 };

void wn_scene_require(wn_scene *scene, bool holds, const char *rule) {
    if (!holds && scene->failure.status == WINNOW_OK) wn_error_set(&scene->failure, WINNOW_ERROR_ARGUMENT, "%s", rule);
}

static const char *next_word(const char *word) {
    word += strcspn(word, " ");
    return word + strspn(word, " ");
}

/* What follows the key in its word, or NULL. */
static const char *find(wn_scene *scene, const char *key) {
    const char *word = scene->name;
    for (int i = 0; *word && i < MAX_WORDS; i++, word = next_word(word)) {
        size_t length = strcspn(word, " =");
        if (length != strlen(key) || strncmp(word, key, length) != 0) continue;
        scene->words_used |= UINT64_C(1) << i;
        return word + length;
    }
    return NULL;
}

static const char *find_value(wn_scene *scene, const char *key, int index) {
    const char *at = find(scene, key);
    for (; at && (*at == '=' || *at == ','); at += 1 + strcspn(at + 1, ", ")) {
        if (index-- == 0) return at + 1;
    }
    return NULL;
}

bool wn_word_has(wn_scene *scene, const char *key) {
    return find(scene, key) != NULL;
}

int wn_word_int_at(wn_scene *scene, const char *key, int index, int fallback) {
    const char *text = find_value(scene, key, index);
    if (!text) return fallback;
    char *end;
    long value = strtol(text, &end, 10);
    bool valid = value >= 1 && value <= MAX_VALUE && strchr(", ", *end);
    wn_scene_require(scene, valid, "numbers in a case go from 1 to 4194304");
    return valid ? (int)value : fallback;
}

int wn_word_int(wn_scene *scene, const char *key, int fallback) {
    return wn_word_int_at(scene, key, 0, fallback);
}

wn_type wn_word_type_at(wn_scene *scene, const char *key, int index, wn_type fallback) {
    const char *text = find_value(scene, key, index);
    if (!text) return fallback;
    char name[16];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(text, ", "), text);
    wn_type type = fallback;
    bool valid = wn_type_parse(name, &type) && type != WN_I32;
    wn_scene_require(scene, valid, "the case names an unknown weight type");
    return valid ? type : fallback;
}

wn_type wn_word_type(wn_scene *scene, const char *key, wn_type fallback) {
    return wn_word_type_at(scene, key, 0, fallback);
}

void wn_words_check_used(wn_scene *scene) {
    const char *word = scene->name;
    for (int i = 0; *word && scene->failure.status == WINNOW_OK; i++, word = next_word(word)) {
        if (i == MAX_WORDS || !(scene->words_used >> i & 1))
            wn_error_set(&scene->failure, WINNOW_ERROR_ARGUMENT, "'%.*s' means nothing in this case",
                         (int)strcspn(word, " "), word);
    }
}
