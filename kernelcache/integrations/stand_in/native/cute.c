/* The calls that the CuTe DSL's host code makes. Its own runtime has them too, but links the CUDA runtime statically. */
#include "stand_in.h"

int _cudaGetDevice(int *device) { return cudaGetDevice(device); }

int _cudaSetDevice(int device) { return cudaSetDevice(device); }

int _cudaDeviceGetAttribute(int *value, int which, int device) { return cudaDeviceGetAttribute(value, which, device); }

int _cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *count, void *kernel, int threads, size_t shared) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(count, kernel, threads, shared);
}

int _cudaLibraryLoadData(void *library) { return stand_in_new_handle(library); }

int _cudaLibraryGetKernel(void *kernel) { return stand_in_new_handle(kernel); }

int _cuKernelGetAttribute(int *value) {
    *value = 0;
    return stand_in_invent(__func__);
}

int _cudaFuncSetAttribute(void) { return 0; }

int _cudaKernelSetAttributeForDevice(void) { return 0; }

int _cuTensorMapEncodeTiled(void) { return 0; }

int _cudaLaunchKernel(void) { return stand_in_skip(); }

int _cudaLaunchKernelEx(void) { return stand_in_skip(); }

/* Code that is called through tvm-ffi loads its kernels with these. */

int cuda_dialect_init_library_once(void) { return 0; }

void cuda_dialect_unload_library_once(void) {}

/* The DSL asks how many clusters fit by loading an empty kernel. A library stands for its kernel and its function. */

CUresult cuLibraryLoadData(
    CUlibrary *library, const void *image, CUjit_option *jit_options, void **jit_values, unsigned jit_count,
    CUlibraryOption *options, void **values, unsigned count
) {
    return cuModuleLoadData((CUmodule *)library, image);
}

CUresult cuLibraryEnumerateKernels(CUkernel *kernels, unsigned count, CUlibrary library) {
    for (unsigned at = 0; at < count; at++) kernels[at] = (CUkernel)library;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    *function = (CUfunction)kernel;
    return CUDA_SUCCESS;
}

CUresult cuOccupancyAvailableDynamicSMemPerBlock(size_t *bytes, CUfunction function, int blocks, int threads) {
    *bytes = stand_in_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    return stand_in_invent(__func__);
}
