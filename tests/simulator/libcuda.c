/* A stand-in libcuda.so.1. Triton's real C launcher calls it, and it calls back into driver.py. */
#include <stdint.h>

enum { MAX_THREADS_PER_BLOCK = 0 };
enum { WARP_SIZE = 10, REGISTERS_PER_BLOCK = 12, SHARED_PER_SM = 81, SHARED_PER_BLOCK_OPTIN = 97 };

static int (*on_launch)(void *config, uint64_t function, void **parameters);
static uint64_t (*on_load)(void);
static int shared_bytes;

void connect_stand_in(void *launch, void *load, int shared) {
    on_launch = launch;
    on_load = load;
    shared_bytes = shared;
}

int cuLaunchKernelEx(void *config, uint64_t function, void **parameters, void **extra) {
    return on_launch(config, function, parameters);
}

/* A module holds one kernel, and both go by the same handle. */
int cuModuleLoadData(uint64_t *module, const void *image) { *module = on_load(); return 0; }
int cuModuleGetFunction(uint64_t *function, uint64_t module, const char *name) {
    *function = module;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
        case SHARED_PER_SM: case SHARED_PER_BLOCK_OPTIN: *value = shared_bytes; break;
        case WARP_SIZE: *value = 32; break;
        case REGISTERS_PER_BLOCK: *value = 65536; break;
        default: *value = 1;
    }
    return 0;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
    *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return 0;
}

/* Host memory plays the GPU's, so every pointer is its own device pointer. */
int cuPointerGetAttribute(uint64_t *out, int attribute, uint64_t pointer) { *out = pointer; return 0; }
int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuGetErrorString(int code, const char **text) { *text = "the simulated launch failed"; return 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttributes)
