/* What CUDA and NVML say of the device, which is like an H100. */

int cudaGetDeviceCount(int *out) {
    *out = 1;
    return 0;
}

int cudaGetDevice(int *out) {
    *out = 0;
    return 0;
}

int cuDeviceGet(int *out, int index) {
    *out = 0;
    return 0;
}

int cuCtxGetCurrent(void **out) {
    *out = &legacy;
    return 0;
}

int cuDevicePrimaryCtxRetain(void **out, int device) {
    *out = &legacy;
    return 0;
}

int cudaDriverGetVersion(int *out) {
    *out = 13000;
    return 0;
}

int cudaRuntimeGetVersion(int *out) {
    *out = 13000;
    return 0;
}

int cuDriverGetVersion(int *out) {
    *out = 13000;
    return 0;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    *out = (struct cudaDeviceProp){.name = "Dry GPU",
                                   .totalGlobalMem = capacity,
                                   .major = 9,
                                   .warpSize = 32,
                                   .multiProcessorCount = 132,
                                   .maxThreadsPerBlock = 1024,
                                   .maxThreadsPerMultiProcessor = 2048,
                                   .maxThreadsDim = {1024, 1024, 64},
                                   .maxGridSize = {2147483647, 65535, 65535},
                                   .sharedMemPerBlock = 49152,
                                   .sharedMemPerBlockOptin = 232448,
                                   .sharedMemPerMultiprocessor = 233472,
                                   .regsPerBlock = 65536,
                                   .regsPerMultiprocessor = 65536,
                                   .l2CacheSize = 50 << 20,
                                   .unifiedAddressing = 1,
                                   .canMapHostMemory = 1};
    return 0;
}

int cudaDeviceGetAttribute(int *out, int which, int device) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
        *out = 9;
        break;
    case cudaDevAttrMultiProcessorCount:
        *out = 132;
        break;
    case cudaDevAttrMaxThreadsPerBlock:
        *out = 1024;
        break;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
        *out = 2048;
        break;
    case cudaDevAttrWarpSize:
        *out = 32;
        break;
    case cudaDevAttrMaxGridDimX:
        *out = 2147483647;
        break;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
        *out = 65535;
        break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
        *out = 49152;
        break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
        *out = 232448;
        break;
    default:
        *out = 0;
    }
    return 0;
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}

const char *cudaGetErrorString(int error) {
    return error == cudaErrorMemoryAllocation ? "out of memory"
           : error >= 900                     ? "operation not permitted when stream is capturing"
                                              : "invalid argument";
}

const char *cudaGetErrorName(int error) {
    return error == cudaErrorMemoryAllocation       ? "cudaErrorMemoryAllocation"
           : error == cudaErrorInvalidConfiguration ? "cudaErrorInvalidConfiguration"
           : error == cudaErrorIllegalAddress       ? "cudaErrorIllegalAddress"
           : error >= 900                           ? "cudaErrorStreamCaptureUnsupported"
                                                    : "cudaErrorInvalidValue";
}

const char *cudnnGetErrorString(int error) { return "a cuDNN error"; }

int cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags, int *status) {
    *out = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    if (status) *status = !*out;
    return 0;
}

/* NVML: DRY_GPUS devices. What is not here is "function not found". */
int nvmlInitWithFlags(int flags) { return 0; }

int nvmlShutdown(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned *out) {
    *out = setting("DRY_GPUS", 1);
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *out) {
    *out = index + 1;
    return 0;
}

int nvmlDeviceGetUUID(uintptr_t handle, char *out, unsigned size) {
    snprintf(out, size, "GPU-%08zx-0000-0000-0000-000000000000", handle);
    return 0;
}

int nvmlDeviceGetName(uintptr_t handle, char *out, unsigned size) {
    snprintf(out, size, "Dry GPU");
    return 0;
}

int nvmlDeviceGetMemoryInfo(uintptr_t handle, uint64_t *out) {
    out[0] = capacity;
    out[1] = capacity - count->bytes;
    out[2] = count->bytes;
    return 0;
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    snprintf(out, size, "580.0");
    return 0;
}

int nvmlSystemGetCudaDriverVersion(int *out) {
    *out = 13000;
    return 0;
}
