#include "winnow.h"

const char *winnow_version(void) {
    return WN_VERSION;
}
