/* The Jinja filters that chat templates use, as transformers runs them. */
#ifndef WN_CHAT_JINJA_H
#define WN_CHAT_JINJA_H

#include <json.h>

#include "base/buffer.h"
#include "format/gguf.h"

/* `trim`: without the characters that Python counts as space, at either end. */
wn_text wn_jinja_trim(wn_text text);

/* `tojson`: on one line, with ", " and ": ", keys in their order, and nothing escaped that need not be. */
void wn_jinja_json(wn_string *out, json_object *value);

/* `string`, for a value that is no list or object: a string as it is, and True, False and None in Python's words. */
void wn_jinja_string(wn_string *out, json_object *value);

#endif
