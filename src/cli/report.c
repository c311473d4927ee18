#include "cli/report.h"

#include <math.h>
#include <stdio.h>

void cli_json_text(json_object *object, const char *key, const char *value) {
    json_object_object_add(object, key, json_object_new_string(value));
}

void cli_json_int(json_object *object, const char *key, int64_t value) {
    json_object_object_add(object, key, json_object_new_int64(value));
}

void cli_json_bool(json_object *object, const char *key, bool value) {
    json_object_object_add(object, key, json_object_new_boolean(value));
}

void cli_json_number(json_object *object, const char *key, double value) {
    char text[32];
    snprintf(text, sizeof text, "%.9g", value);
    json_object_object_add(object, key, isfinite(value) ? json_object_new_double_s(value, text) : NULL);
}

json_object *cli_json_child(json_object *object, const char *key) {
    json_object *child = json_object_new_object();
    json_object_object_add(object, key, child);
    return child;
}

void cli_json_print(json_object *object) {
    puts(json_object_to_json_string_ext(object, JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE));
    fflush(stdout);
    json_object_put(object);
}
