/* Loads kernels. Inductor decides by a kernel's registers whether to compile another candidate, so they must be true. */
#include "stand_in.h"

#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

/* A module stands for its functions too, as each of Triton's has one. */
struct CUmod_st {
    int registers, stack_bytes;
};

/* A record of a cubin's .nv.info section, as kernelcache/compilers/nvrtc/cubin.py reads it. */
struct record {
    uint8_t format, attribute;
    uint16_t size;
    uint32_t function, value;
};
enum { HAS_CONTENT = 4, STACK_BYTES = 0x11, REGISTERS = 0x2F };

static void read_resources(CUmodule module, const char *at, const char *end) {
    while (at < end) {
        const struct record *record = (const struct record *)at;
        at += 4 + (record->format == HAS_CONTENT ? record->size : 0);
        if (record->format != HAS_CONTENT) continue;
        if (record->attribute == REGISTERS && record->value > module->registers) module->registers = record->value;
        if (record->attribute == STACK_BYTES && record->value > module->stack_bytes) module->stack_bytes = record->value;
    }
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    if (!(*module = calloc(1, sizeof **module))) return CUDA_ERROR_OUT_OF_MEMORY;
    /* It may be PTX, whose registers only a driver would know. */
    if (strncmp(image, ELFMAG, SELFMAG)) return CUDA_SUCCESS;
    const char *bytes = image;
    const Elf64_Ehdr *header = image;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(bytes + header->e_shoff);
    const char *names = bytes + sections[header->e_shstrndx].sh_offset;
    for (const Elf64_Shdr *each = sections; each < sections + header->e_shnum; each++) {
        if (!strcmp(names + each->sh_name, ".nv.info")) {
            read_resources(*module, bytes + each->sh_offset, bytes + each->sh_offset + each->sh_size);
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
    return cuModuleLoadData(module, image);
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return CUDA_ERROR_FILE_NOT_FOUND;
    size_t size = lseek(file, 0, SEEK_END);
    void *image = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    if (image == MAP_FAILED) return CUDA_ERROR_INVALID_IMAGE;
    CUresult status = cuModuleLoadData(module, image);
    munmap(image, size);
    return status;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)module;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
    CUmodule module = (CUmodule)function;
    switch (which) {
        case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = module->registers; break;
        case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: *value = module->stack_bytes; break;
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
        /* All of a Triton kernel's shared memory is dynamic. */
        case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = 0; break;
        default: *value = 0; return stand_in_invent(__func__);
    }
    return module->registers ? CUDA_SUCCESS : stand_in_invent(__func__);
}

/* The rest only size the launches of kernels that are built in. */

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    int version = 10 * stand_in_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                  stand_in_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
    return stand_in_invent(__func__);
}

static int one(int *count, const char *call) {
    *count = 1;
    return stand_in_invent(call);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *count, const void *kernel, int threads, size_t shared) {
    return one(count, __func__);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *count, const void *kernel, int threads, size_t shared, unsigned flags
) {
    return one(count, __func__);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, CUfunction kernel, int threads, size_t shared) {
    return one(count, __func__);
}

cudaError_t cudaOccupancyMaxActiveClusters(int *count, const void *kernel, const cudaLaunchConfig_t *launch) {
    return one(count, __func__);
}

CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction kernel, const CUlaunchConfig *launch) {
    return one(count, __func__);
}

/* nvcc writes these calls round each <<<...>>> launch. Their declarations are in crt/, which only it can include. */

unsigned __cudaPushCallConfiguration(void) { return 0; }

unsigned __cudaPopCallConfiguration(void) { return 0; }

unsigned __cudaGetKernel(void *kernel) { return stand_in_new_handle(kernel); }

unsigned __cudaLaunchKernel(void) { return stand_in_skip(); }
