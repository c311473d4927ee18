/* Results as JSON, one object a line. */
#ifndef WN_CLI_REPORT_H
#define WN_CLI_REPORT_H

#include <json.h>

#include "base/common.h"

void cli_json_text(json_object *object, const char *key, const char *value);
void cli_json_int(json_object *object, const char *key, int64_t value);
void cli_json_bool(json_object *object, const char *key, bool value);

/* To nine digits; null if it is not finite. */
void cli_json_number(json_object *object, const char *key, double value);

/* Adds an empty object, and returns it. */
json_object *cli_json_child(json_object *object, const char *key);

/* Prints and frees. */
void cli_json_print(json_object *object);

#endif
