/* A library of its own, which takes NVML's name so that the machine's real cards are not counted or described.
 *
 * No wheel has NVML's header. These are the documented calls by which torch and vLLM find their cards without starting
 * CUDA, and those that torch's allocator insists on finding. pynvml raises its own error for any other.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };

#define SETTING(name) (getenv("_KERNELCACHE_STAND_IN_" name) ?: "")

int nvmlInit(void) { return SUCCESS; }

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }

int nvmlShutdown(void) { return SUCCESS; }

/* A script may pin any GPU of a real node, so there are enough cards for the indices that device.c accepts. */
int nvmlDeviceGetCount_v2(unsigned *count) {
    int present = atoi(SETTING("COUNT")), place = 0;
    *count = present;
    for (const char *item = getenv("CUDA_VISIBLE_DEVICES") ?: ""; *item && *item != '-'; place++) {
        unsigned index = atoi(item);
        /* Torch would count this item too. After an error it asks the runtime. */
        if (place == present) return index < *count ? NOT_SUPPORTED : SUCCESS;
        if (index >= *count) *count = index + 1;
        item += strcspn(item, ",");
        item += *item == ',';
    }
    return SUCCESS;
}

/* A handle is its card's index plus one. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    unsigned count;
    nvmlDeviceGetCount_v2(&count);
    *device = (void *)(uintptr_t)(index + 1);
    return index < count ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetName(void *device, char *name, unsigned size) {
    snprintf(name, size, "%s", SETTING("NAME"));
    return SUCCESS;
}

/* The numbers are those of CUdevice_attribute. */
int nvmlDeviceGetCudaComputeCapability(void *device, int *major, int *minor) {
    const char *first = strstr(SETTING("ATTRIBUTES"), " 75="), *second = strstr(SETTING("ATTRIBUTES"), " 76=");
    if (!first || !second) return NOT_SUPPORTED;
    *major = atoi(strchr(first, '=') + 1);
    *minor = atoi(strchr(second, '=') + 1);
    return SUCCESS;
}

struct memory {
    unsigned long long total, unused, used;
};

int nvmlDeviceGetMemoryInfo(void *device, struct memory *memory) {
    unsigned long long total = strtoull(SETTING("MEMORY"), NULL, 10);
    *memory = (struct memory){.total = total, .unused = total};
    return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) {
    *device = (void *)1;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(void) { return NOT_SUPPORTED; }

/* Torch has marked the fabric as not supported before it asks, and takes no error for an answer. */
int nvmlDeviceGetGpuFabricInfoV(void) { return SUCCESS; }

int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }

int nvmlSystemGetCudaDriverVersion_v2(void) { return NOT_SUPPORTED; }
