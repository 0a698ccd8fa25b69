/* Launches, cuBLAS and cuDNN. Nothing is computed. */

/* Kernels: a thread costs 10 ps, and a product runs at 300 TFLOP/s. Both are guesses. */
static double thread_ns(dim3 g, dim3 b) { return 0.01 * g.x * g.y * g.z * b.x * b.y * b.z; }

enum { KERNELS = 1 << 18, MOST_SHARED_BYTES = 232448 };

static struct Kernel {
    void *function;
    const char *name;
} kernels[KERNELS];

static struct Kernel *kernel_at(void *function) {
    size_t place = (uintptr_t)function / 16 % KERNELS;
    while (kernels[place].function && kernels[place].function != function)
        place = (place + 1) % KERNELS;
    return &kernels[place];
}

void __cudaRegisterFunction(void **binary, void *function, char *device_function, char *name) {
    *kernel_at(function) = (struct Kernel){function, name};
}

/* A bit for each parameter that the kernel's name shows to be a pointer. Structs are not opened. */
static uint64_t pointers_of(void *function) {
    static char *(*demangle)(const char *, char *, size_t *, int *);
    if (!demangle) demangle = dlsym(dlopen("libstdc++.so.6", RTLD_NOW), "__cxa_demangle");
    const char *name = kernel_at(function)->name;
    char *text = name ? demangle(name, 0, 0, 0) : 0;
    uint64_t pointers = 0;
    int depth = 0;
    /* The parameters come last, so they are read backwards. */
    for (char *c = text ? strrchr(text, ')') : 0; c; c--) {
        if (depth == 0 || (depth == 1 && *c == ',')) pointers = pointers << 1 | (c[-1] == '*');
        depth += (*c == ')' || *c == '>') - (*c == '(' || *c == '<');
        if (!depth || c == text) break;
    }
    free(text);
    return pointers;
}

static int launch_kernel(void *kernel, dim3 g, dim3 b, void **arguments, size_t shared,
                         void *stream) {
    if (!g.x || !g.y || !g.z || !b.x || !b.y || !b.z)
        REFUSE(cudaErrorInvalidConfiguration, "the grid or the block is empty");
    if (g.x > INT32_MAX || g.y > 65535 || g.z > 65535)
        REFUSE(cudaErrorInvalidConfiguration, "the grid is too large");
    if ((double)b.x * b.y * b.z > 1024 || b.z > 64)
        REFUSE(cudaErrorInvalidConfiguration, "the block is too large");
    if (shared > MOST_SHARED_BYTES) REFUSE(cudaErrorInvalidValue, "too much shared memory");
    uint64_t pointers = of(stream)->capturing ? pointers_of(kernel) : 0;
    for (; pointers; pointers >>= 1, arguments++)
        if (pointers & 1) use(stream, *(void **)*arguments, 0);
    return launch(stream, thread_ns(g, b));
}

void **__cudaRegisterFatBinary(void *binary) {
    static void *handle;
    return &handle;
}

int __cudaGetKernel(void **out, void *function) {
    *out = function;
    return 0;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    pushed.grid = grid;
    pushed.block = block;
    pushed.shared = shared;
    pushed.stream = stream;
    return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *shared = pushed.shared;
    *stream = pushed.stream;
    return 0;
}

int cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                     void *stream) {
    return launch_kernel(kernel, grid, block, arguments, shared, stream);
}

int __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                       void *stream) {
    return launch_kernel(kernel, grid, block, arguments, shared, stream);
}

int cudaLaunchKernelExC(cudaLaunchConfig_t *c, void *kernel, void **arguments) {
    return launch_kernel(kernel, c->gridDim, c->blockDim, arguments, c->dynamicSmemBytes, c->stream);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *out, void *kernel) {
    memset(out, 0, sizeof *out);
    out->maxThreadsPerBlock = 1024;
    out->ptxVersion = out->binaryVersion = 90;
    return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, ...) {
    *blocks = 2;
    return 0;
}

/* A library's handle is the stream that it was given. */
int cublasCreate_v2(void ***out) {
    *out = calloc(1, sizeof **out);
    return 0;
}

int cublasLtCreate(void ***out) { return cublasCreate_v2(out); }

int cudnnCreate(void ***out) { return cublasCreate_v2(out); }

int cublasSetStream_v2(void **handle, void *stream) {
    *handle = stream;
    return 0;
}

int cudnnSetStream(void **handle, void *stream) {
    *handle = stream;
    return 0;
}

int cudnnGetStream(void **handle, void **stream) {
    *stream = *handle;
    return 0;
}

int cublasGetMathMode(void *handle, int *mode) {
    *mode = 0;
    return 0;
}

#define PRODUCT void **handle, int ta, int tb, int m, int n, int k

static int product(void **handle, double m, double n, double k, double times) {
    return launch(*handle, 2 * m * n * k * times / 300e3);
}

static void use_operands(void **handle, void *a, void *b, void *c) {
    use(*handle, a, 0);
    use(*handle, b, 0);
    use(*handle, c, 0);
}

int cublasSgemm_v2(PRODUCT, void *alpha, void *a, int lda, void *b, int ldb, void *beta, void *c) {
    use_operands(handle, a, b, c);
    return product(handle, m, n, k, 1);
}

int cublasGemmEx(PRODUCT, void *alpha, void *a, int at, int lda, void *b, int bt, int ldb,
                 void *beta, void *c) {
    use_operands(handle, a, b, c);
    return product(handle, m, n, k, 0.5);
}

int cublasSgemmStridedBatched(PRODUCT, void *alpha, void *a, int lda, i64 sa, void *b, int ldb,
                              i64 sb, void *beta, void *c, int ldc, i64 sc, int times) {
    use_operands(handle, a, b, c);
    return product(handle, m, n, k, times);
}

int cublasGemmStridedBatchedEx(PRODUCT, void *alpha, void *a, int at, int lda, i64 sa, void *b,
                               int bt, int ldb, i64 sb, void *beta, void *c, int ct, int ldc,
                               i64 sc, int times) {
    use_operands(handle, a, b, c);
    return product(handle, m, n, k, times / 2.0);
}

#define ONE_KERNEL(name)                                                                           \
    int name(void **handle) { return launch(*handle, 10000); }

ONE_KERNEL(cublasSgeam)
ONE_KERNEL(cublasSgemmBatched) ONE_KERNEL(cublasGemmBatchedEx) ONE_KERNEL(cudnnBackendExecute)
    ONE_KERNEL(cudnnAddTensor) ONE_KERNEL(cudnnPoolingForward) ONE_KERNEL(cudnnReduceTensor)
        ONE_KERNEL(cudnnSoftmaxForward) ONE_KERNEL(cudnnBatchNormalizationForwardInference) size_t
    cudnnGetVersion(void) {
    return 91200;
}

int cudnnGetReductionIndicesSize(void *handle, void *reduce, void *a, void *c, size_t *size) {
    *size = 0;
    return 0;
}

int cudnnGetReductionWorkspaceSize(void *handle, void *reduce, void *a, void *c, size_t *size) {
    *size = 0;
    return 0;
}

int cudnnGetTensorNdDescriptor(void *tensor, int asked, int *type, int *rank, int *sizes,
                               int *strides) {
    *type = *rank = 0;
    return 0;
}

enum {
    EXECUTION_PLAN = 5,
    TYPE_INT64 = 3,
    TYPE_INT32 = 23,
    HEURISTIC_RESULTS = 202,
    CONFIGURED_ENGINE = 300
};

int cudnnBackendCreateDescriptor(int type, int **out) {
    if (type == EXECUTION_PLAN) count->plans++, usleep(setting("DRY_PLAN_MS", 0) * 1000);
    return *out = malloc(sizeof **out), 0;
}

int cudnnBackendDestroyDescriptor(int *descriptor) {
    free(descriptor);
    return 0;
}

int cudnnCreateTensorDescriptor(void **out) {
    *out = &legacy;
    return 0;
}

void cudnnGetLastErrorString(char *out, size_t size) { *out = 0; }

int cudnnBackendGetAttribute(void *descriptor, int name, int type, i64 asked, i64 *found,
                             void *values) {
    if (type == TYPE_INT64 && values && asked) *(i64 *)values = 0;
    if (type == TYPE_INT32 && values && asked) *(int *)values = 0;
    if (found)
        *found = type == TYPE_INT64 || name == HEURISTIC_RESULTS || name == CONFIGURED_ENGINE;
    return 0;
}
