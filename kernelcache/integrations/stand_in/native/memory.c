/* The device's memory: addresses that take no room until a small copy writes to them.
 *
 * A kernel that is skipped may have been meant to write anywhere. So the only bytes that are known to be what a GPU
 * would hold are those that were copied in since the last skip. Reading any others counts as a skip too.
 */
#include "stand_in.h"

#include <pthread.h>
#include <sys/mman.h>

/* A GPU's allocations are aligned so, and torch relies on 512 bytes of it. */
static const size_t ALIGNMENT = 2 << 20;
/* Freed addresses are not used again. */
static const size_t ADDRESSES = (size_t)1 << 44;
enum { MOST_KNOWN = 4096, LARGEST_NUMBER = 1 << 20 };

bool stand_in_copies_all;

static char *arena;
static size_t used;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct { const char *start, *end; } known[MOST_KNOWN];
static int known_count;
/* The count of skips for which `known` holds. */
static uint64_t known_at;

static void reserve_arena(void) {
    char *start = mmap(NULL, ADDRESSES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return;
    madvise(start, ADDRESSES, MADV_NOHUGEPAGE);
    madvise(start, ADDRESSES, MADV_DONTDUMP);
    used = ALIGNMENT - (uintptr_t)start % ALIGNMENT;
    arena = start;
}

static int is_on_device(const void *pointer) { return arena && (uintptr_t)pointer - (uintptr_t)arena < ADDRESSES; }

static void mark_known(const char *start, size_t size) {
    pthread_mutex_lock(&mutex);
    if (known_at != stand_in_skipped || known_count == MOST_KNOWN) known_count = 0;
    known_at = stand_in_skipped;
    known[known_count].start = start;
    known[known_count++].end = start + size;
    pthread_mutex_unlock(&mutex);
}

static int is_known(const char *start, size_t size) {
    int found = !is_on_device(start);
    pthread_mutex_lock(&mutex);
    for (int at = 0; known_at == stand_in_skipped && at < known_count; at++) {
        found |= known[at].start <= start && start + size <= known[at].end;
    }
    pthread_mutex_unlock(&mutex);
    return found;
}

/* Each allocation follows a page with its size. */
cudaError_t cudaMalloc(void **pointer, size_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, reserve_arena);
    if (!arena || size > ADDRESSES / 4) return cudaErrorMemoryAllocation;
    size_t whole = (size + 2 * ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    size_t offset = __atomic_fetch_add(&used, whole, __ATOMIC_RELAXED);
    if (offset + whole > ADDRESSES || mprotect(arena + offset, whole, PROT_READ | PROT_WRITE)) {
        return cudaErrorMemoryAllocation;
    }
    *(size_t *)(arena + offset) = whole;
    *pointer = arena + offset + ALIGNMENT;
    /* Tests fill torch's small blocks with other garbage, to show that nothing that is stored depends on it. */
    int noise = atoi(stand_in_setting("NOISE"));
    if (noise && size <= ALIGNMENT) memset(*pointer, noise, size);
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    if (is_on_device(pointer)) {
        char *start = (char *)pointer - ALIGNMENT;
        madvise(start + ALIGNMENT, *(size_t *)start - ALIGNMENT, MADV_DONTNEED);
    }
    return cudaSuccess;
}

cudaError_t cudaMallocAsync(void **pointer, size_t size, cudaStream_t stream) { return cudaMalloc(pointer, size); }

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream) { return cudaFree(pointer); }

cudaError_t cudaGetSymbolAddress(void **pointer, const void *symbol) { return cudaMalloc(pointer, LARGEST_COPY); }

/* The blocks of pinned memory. Torch makes a tensor of the GPU's from a host's address only if that is in one. */
static struct pinned { char *start; size_t size; struct pinned *next; } *all_pinned;

/* Returns the link to the block that has an address, or the list's empty end. The caller holds the mutex. */
static struct pinned **link_to(const void *pointer) {
    struct pinned **link = &all_pinned;
    while (*link && (uintptr_t)pointer - (uintptr_t)(*link)->start >= (*link)->size) link = &(*link)->next;
    return link;
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    struct pinned *block = malloc(sizeof *block);
    if (!block || posix_memalign(pointer, 4096, size)) {
        free(block);
        return cudaErrorMemoryAllocation;
    }
    pthread_mutex_lock(&mutex);
    *block = (struct pinned){*pointer, size, all_pinned};
    all_pinned = block;
    pthread_mutex_unlock(&mutex);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) {
    pthread_mutex_lock(&mutex);
    struct pinned **link = link_to(pointer), *block = *link;
    if (block) *link = block->next;
    pthread_mutex_unlock(&mutex);
    free(block);
    free(pointer);
    return cudaSuccess;
}

/* With unified addressing, the GPU reaches pinned memory by the host's own address. */
cudaError_t cudaHostGetDevicePointer(void **pointer, void *on_host, unsigned flags) {
    *pointer = on_host;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
    cuDeviceTotalMem(total, 0);
    *unused = *total;
    return stand_in_invent(__func__);
}

/* Torch's expandable segments reserve addresses, and map memory to them later. Here they have it from the start. */

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr at, unsigned long long flags) {
    return (CUresult)cudaMalloc((void **)start, size);
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) { return (CUresult)cudaFree((void *)start); }

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *kind, CUmemAllocationGranularity_flags flags) {
    *size = ALIGNMENT;
    return CUDA_SUCCESS;
}

/* Torch reads the size of a result, such as a mask's, from a block that may hold an older tensor's bytes. A loop over
 * that many elements would never end. A size that the script has uploaded is seldom as large. */
static void tame_number(void *number, size_t size) {
    /* Eight bytes may also be two small numbers. */
    uint32_t halves[2] = {0, 0};
    if (size == 4 || size == 8) memcpy(halves, number, size);
    if (halves[0] > LARGEST_NUMBER || halves[1] > LARGEST_NUMBER) memset(number, 0, size);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    if (!size) return cudaSuccess;
    if (is_on_device(to) && size > LARGEST_COPY && !stand_in_copies_all) return stand_in_skip();
    memmove(to, from, size);
    if (!is_known(from, size)) {
        if (!is_on_device(to) && !stand_in_copies_all) tame_number(to, size);
        return stand_in_skip();
    }
    if (is_on_device(to)) mark_known(to, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size, cudaStream_t stream) {
    return cudaMemcpy(to, from, size, cudaMemcpyDefault);
}

cudaError_t cudaMemset(void *to, int byte, size_t size) {
    if (size > LARGEST_COPY) return stand_in_skip();
    memset(to, byte, size);
    mark_known(to, size);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t size, cudaStream_t stream) { return cudaMemset(to, byte, size); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = stand_in_device()};
    pthread_mutex_lock(&mutex);
    if (*link_to(pointer)) {
        attributes->type = cudaMemoryTypeHost;
        attributes->devicePointer = attributes->hostPointer = (void *)pointer;
    }
    pthread_mutex_unlock(&mutex);
    if (is_on_device(pointer)) {
        attributes->type = cudaMemoryTypeDevice;
        attributes->devicePointer = (void *)pointer;
    }
    return cudaSuccess;
}

/* Any pointer will do for a launch, so a Triton script with CPU tensors compiles its kernels too. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
    switch (which) {
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(CUdeviceptr *)value = pointer; return CUDA_SUCCESS;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)value = CU_MEMORYTYPE_DEVICE; return CUDA_SUCCESS;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = stand_in_device(); return CUDA_SUCCESS;
        default: return stand_in_refuse(__func__, CUDA_ERROR_NOT_SUPPORTED);
    }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **values, CUdeviceptr pointer) {
    CUresult status = CUDA_SUCCESS;
    for (unsigned at = 0; at < count && !status; at++) status = cuPointerGetAttribute(values[at], which[at], pointer);
    return status;
}
