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

/* The figures are those of an H100 with driver 580. */
#define MIB (1ULL << 20)
#define TOTAL (81559 * MIB)
#define RESERVED (480 * MIB)

#define SLOTS 64
#define SLOT_BYTES (1ULL << 40)

/* Never closed, because closing any descriptor of a file drops the process's locks on it. */
static int gpu_file(void) {
    static int file = -1;
    if (file < 0) {
        char library[4096], path[4200];
        Dl_info found;
        dladdr(&file, &found);
        snprintf(library, sizeof library, "%s", found.dli_fname);
        snprintf(path, sizeof path, "%s/gpu", dirname(library));
        file = open(path, O_RDONLY | O_CLOEXEC);
    }
    return file;
}

/* The memory that a slot holds, or 0. `pid` becomes 0 for a process outside our PID namespace. */
static uint64_t held_in(int slot, unsigned *pid) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = slot * SLOT_BYTES, .l_len = SLOT_BYTES};
    if (fcntl(gpu_file(), F_OFD_GETLK, &lock) < 0 || lock.l_type == F_UNLCK) return 0;
    *pid = lock.l_pid;
    return lock.l_len;
}

static uint64_t used_bytes(void) {
    uint64_t used = 0;
    unsigned pid;
    for (int slot = 0; slot < SLOTS; slot++) used += held_in(slot, &pid);
    return used;
}
