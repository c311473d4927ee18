#include "backend/cuda/matrix/matrix.cuh"

void wn_cuda_matrix_open(wn_cuda *, const wn_backend_options *) {
}

void wn_cuda_matrix_close(wn_cuda *) {
}
