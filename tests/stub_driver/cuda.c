/* A libcuda.so.1 that only counts memory: what the tests, the probe and HAMi-core call. */
#include "gpu.h"

#include <stdlib.h>
#include <sys/file.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101 };

#define CONTEXT_BYTES (518 * MIB)
#define THREADS (132 * 2048)
#define PAGE_BYTES (2 * MIB)

static int slot = -1, contexts;
static uint64_t held;

static void lock(int type, uint64_t from, uint64_t bytes) {
    struct flock range = {.l_type = type, .l_start = slot * SLOT_BYTES + from, .l_len = bytes};
    fcntl(gpu_file(), F_SETLK, &range);
}

/* The real driver goes by the device nodes that NVIDIA's runtime adds for this variable. */
static int own_instance(void) {
    const char *visible = getenv("NVIDIA_VISIBLE_DEVICES");
    for (int at = 0; at < INSTANCES; at++)
        if (visible && in_mig_mode() && !strcmp(visible, instances[at].uuid)) return at;
    return WHOLE_GPU;
}

static int take(uint64_t bytes) {
    unsigned pid;
    int own = own_instance();
    flock(gpu_file(), LOCK_EX);
    if (!held)
        for (slot = 0; slot < SLOTS && (!is_of(own, slot) || held_in(slot, &pid)); slot++) {}
    int fits = slot < SLOTS && used_bytes(own) + bytes <= usable_bytes(own);
    if (fits) lock(F_RDLCK, 0, held += bytes);
    flock(gpu_file(), LOCK_UN);
    return fits ? SUCCESS : OUT_OF_MEMORY;
}

static int give_back(uint64_t bytes) {
    lock(F_UNLCK, held -= bytes, bytes);
    return SUCCESS;
}

int cuInit(unsigned flags) { return SUCCESS; }
int cuDeviceGetCount(int *count) { return *count = 1, SUCCESS; }
int cuDeviceGet(int *device, int index) { return *device = index, index ? INVALID_DEVICE : SUCCESS; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 132, SUCCESS; }

/* The one that the stub NVML reports. */
int cuDeviceGetUuid(unsigned char *uuid, int device) {
    memcpy(uuid, (unsigned char[16]){[6] = 0x40, [8] = 0x80}, 16);
    return SUCCESS;
}

int cuGetErrorName(int code, const char **name) {
    *name = code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
    return *name ? SUCCESS : INVALID_VALUE;
}

int cuCtxSetCurrent(void *context) { return SUCCESS; }
int cuCtxGetCurrent(void **context) { return *context = &contexts, SUCCESS; }
int cuCtxGetDevice(int *device) { return *device = 0, SUCCESS; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = &contexts;
    return contexts++ ? SUCCESS : take(CONTEXT_BYTES);
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    return --contexts ? SUCCESS : give_back(CONTEXT_BYTES);
}

/* The address is that of a note of the size. */
int cuMemAlloc_v2(uint64_t **address, size_t bytes) {
    bytes = (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    if (take(bytes) != SUCCESS) return OUT_OF_MEMORY;
    *address = malloc(sizeof **address);
    **address = bytes;
    return SUCCESS;
}

int cuMemFree_v2(uint64_t *address) {
    give_back(*address);
    free(address);
    return SUCCESS;
}

/* Every thread that the GPU can hold gets this stack. The first KiB is part of the context. */
int cuCtxSetLimit(int limit, size_t stack_bytes) {
    uint64_t bytes = (stack_bytes - 1024) * THREADS;
    return take((bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES);
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    *total = usable_bytes(own_instance());
    *free_bytes = *total - used_bytes(own_instance());
    return SUCCESS;
}
