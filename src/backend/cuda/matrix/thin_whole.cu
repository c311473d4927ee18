/* The kernels that have the loops of every type. */
#include "backend/cuda/matrix/thin_rows.cuh"

wn_rows_kernel *wn_whole_rows_kernel(wn_thin_form form) {
    return form == WN_THIN_WIDE ? wn_kernel_of<wn_kit<WN_THIN_WIDE>, rows_job>() : wn_whole_kernel<rows_job>(form);
}
