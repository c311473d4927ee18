/* Checked calls and launches. */
#include "backend/cuda/cuda.cuh"

wn_cuda *wn_cuda_of(wn_backend *backend) {
    wn_cuda *cuda = (wn_cuda *)backend;
    wn_cuda_check(cuda, cudaSetDevice(cuda->device), "choosing the GPU");
    return cuda;
}

/* After these, CUDA's documentation says, every call fails until the process is started again. */
static bool is_sticky(cudaError_t status) {
    static const cudaError_t sticky[] = {cudaErrorIllegalAddress,
                                         cudaErrorLaunchTimeout,
                                         cudaErrorAssert,
                                         cudaErrorHardwareStackError,
                                         cudaErrorIllegalInstruction,
                                         cudaErrorMisalignedAddress,
                                         cudaErrorInvalidAddressSpace,
                                         cudaErrorInvalidPc,
                                         cudaErrorLaunchFailure,
                                         cudaErrorECCUncorrectable,
                                         cudaErrorNvlinkUncorrectable,
                                         cudaErrorContextIsDestroyed,
                                         cudaErrorUnknown};
    for (cudaError_t known : sticky) {
        if (status == known) return true;
    }
    return false;
}

bool wn_cuda_check(wn_cuda *cuda, cudaError_t status, const char *what) {
    if (status == cudaSuccess) return true;
    cudaGetLastError(); /* or a later, sound call would report it again */
    cuda->backend.lost |= is_sticky(status);
    wn_backend_fail(&cuda->backend, status == cudaErrorMemoryAllocation ? WINNOW_ERROR_MEMORY : WINNOW_ERROR_DEVICE,
                    "CUDA failed in %s: %s", what, cudaGetErrorString(status));
    return false;
}

/* The limit only ever rises, since a recording may hold a launch that needs the old one. Asking for it takes as long as
 * the launch, so what is known to be allowed is remembered; a kernel has one limit in the process. */
static cudaError_t allow_shared_memory(const void *kernel, size_t bytes) {
    static thread_local struct {
        const void *kernel;
        size_t bytes;
    } allowed[251];
    auto *known = &allowed[(uintptr_t)kernel % WN_COUNT(allowed)];
    if (bytes == 0 || (known->kernel == kernel && known->bytes >= bytes)) return cudaSuccess;
    cudaFuncAttributes attributes;
    cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
    if (status == cudaSuccess && (size_t)attributes.maxDynamicSharedSizeBytes < bytes)
        status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)bytes);
    if (status == cudaSuccess) *known = {kernel, bytes};
    return status;
}

/* A multiprocessor changes the split between its shared memory and L1 only when it is empty, so a kernel that prefers
 * another split than the one before it cannot start early. */
static cudaError_t prefer_shared_memory(const void *kernel) {
    return cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
}

void wn_cuda_launch(wn_cuda *cuda, wn_grid grid, const char *name, const void *kernel, void **arguments) {
    if (cuda->backend.failure.status != WINNOW_OK || !grid.blocks.x || !grid.blocks.y || !grid.blocks.z) return;
    if (!wn_cuda_check(cuda, allow_shared_memory(kernel, grid.shared_bytes), name)) return;
    if (cuda->recording && cuda->steady_carveout && !wn_cuda_check(cuda, prefer_shared_memory(kernel), name)) return;
    cuda->over_half = !grid.whole && grid.shared_bytes >= wn_over_half_shared(cuda);
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {grid.blocks, grid.threads, grid.shared_bytes, cuda->stream, &early, 0};
    config.numAttrs = cuda->dependent_launch;
    wn_cuda_check(cuda, cudaLaunchKernelExC(&config, kernel, arguments), name);
}
