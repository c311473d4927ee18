/* Taking messages back out of a chat. */
#ifndef WN_CHAT_HISTORY_H
#define WN_CHAT_HISTORY_H

#include "winnow.h"

/* How many messages there are, replies included. */
WINNOW_API size_t winnow_chat_length(const winnow_chat *chat);

/* Forgets all but the first `length` messages: to take back one that did not fit, or to start again. */
WINNOW_API void winnow_chat_truncate(winnow_chat *chat, size_t length);

#endif
