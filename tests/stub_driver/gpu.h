/* The one GPU that the stub libcuda and the stub NVML share.
 *
 * A process that holds memory has a lock on the file `gpu` beside the libraries: the lock starts at
 * the process's slot, and is as long as its memory. So the kernel does what it does for the real
 * driver: it frees a dead process's memory, and gives each reader the PIDs of its own namespace.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* The figures are those of an H100 with driver 580. */
#define MIB (1ULL << 20)
#define TOTAL (81559 * MIB)
#define RESERVED (480 * MIB)

#define SLOTS 64
#define SLOT_BYTES (1ULL << 40)

/* While the file `mig` is beside the libraries, the GPU has these. Each has half of the slots. */
#define INSTANCES 2
#define WHOLE_GPU (-1)
static const struct { const char *profile, *uuid; unsigned parts; uint64_t bytes; } instances[INSTANCES] = {
    {"3g.40gb", "MIG-00000000-0000-4000-8000-000000000001", 3, 40448 * MIB},
    {"1g.10gb", "MIG-00000000-0000-4000-8000-000000000002", 1, 9984 * MIB},
};

static int open_beside_us(const char *name) {
    char library[4096], path[4200];
    Dl_info found;
    dladdr(instances, &found);
    snprintf(library, sizeof library, "%s", found.dli_fname);
    snprintf(path, sizeof path, "%s/%s", dirname(library), name);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static int in_mig_mode(void) {
    int file = open_beside_us("mig");
    return file >= 0 && close(file) == 0;
}

static int is_of(int instance, int slot) {
    return instance == WHOLE_GPU || slot * INSTANCES / SLOTS == instance;
}

static uint64_t usable_bytes(int instance) {
    return instance == WHOLE_GPU ? TOTAL - RESERVED : instances[instance].bytes;
}

/* Never closed, because closing any descriptor of a file drops the process's locks on it. */
static int gpu_file(void) {
    static int file = -1;
    if (file < 0) file = open_beside_us("gpu");
    return file;
}

/* The memory that a slot holds, or 0. `pid` becomes 0 for a process outside our PID namespace. */
static uint64_t held_in(int slot, unsigned *pid) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = slot * SLOT_BYTES, .l_len = SLOT_BYTES};
    if (fcntl(gpu_file(), F_OFD_GETLK, &lock) < 0 || lock.l_type == F_UNLCK) return 0;
    *pid = lock.l_pid;
    return lock.l_len;
}

static uint64_t used_bytes(int instance) {
    uint64_t used = 0;
    unsigned pid;
    for (int slot = 0; slot < SLOTS; slot++) used += is_of(instance, slot) ? held_in(slot, &pid) : 0;
    return used;
}
