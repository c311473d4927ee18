#include "backend/reference/reference.h"

static wn_backend *open_cpu(const wn_backend_options *options, winnow_error *error) {
    return wn_reference_kind.open(options, error);
}

const wn_backend_kind wn_cpu_kind = {"cpu", (const wn_switch[]){{0}}, open_cpu};
