/* Allocations and copies. Device memory is address space that cannot be touched. */

static Range find(const void *address) {
    Range found = {0};
    pthread_mutex_lock(&guard);
    for (int i = 0; i < n_ranges; i++)
        if ((char *)address >= ranges[i].start &&
            (char *)address < ranges[i].start + ranges[i].size)
            found = ranges[i];
    pthread_mutex_unlock(&guard);
    return found;
}

static void remember(Range range) {
    pthread_mutex_lock(&guard);
    range.serial = ++serials;
    ranges[n_ranges++] = range;
    pthread_mutex_unlock(&guard);
}

static size_t forget(void *start) {
    size_t size = 0;
    pthread_mutex_lock(&guard);
    for (int i = 0; i < n_ranges; i++)
        if (ranges[i].start == start) {
            size = ranges[i].size;
            frees++;
            ranges[i] = ranges[--n_ranges];
            break;
        }
    pthread_mutex_unlock(&guard);
    return size;
}

/* While a stream is capturing, notes that its graph will touch this address, or read `size` bytes. */
static void use(void *stream, const void *address, size_t size) {
    if (!of(stream)->capturing) return;
    Range range = find(address);
    Use **first = &of(stream)->captured.uses;
    if (!range.providers_own) size = 0;
    for (Use *known = *first; known && !size; known = known->next)
        if (known->serial == range.serial) return;
    if (!range.size) return;
    Use *added = malloc(sizeof *added + size);
    *added = (Use){*first, range.serial, address, size};
    memcpy(added->bytes, address, size);
    *first = added;
}

static const char *lost_memory(Graph *graph) {
    i64 seen = frees;
    for (Use *each = graph->uses; each; each = each->next) {
        if (graph->frees_seen != seen && find(each->address).serial != each->serial)
            return "the graph uses memory that has been freed";
        if (each->size && memcmp(each->address, each->bytes, each->size))
            return "the graph reads a host buffer that has been given to something else";
    }
    graph->frees_seen = seen;
    return 0;
}

static int spoil_captures(void) {
    for (int i = 0; i < n_streams; i++)
        if (streams[i]->capturing) streams[i]->capturing = 2;
    return cudaErrorStreamCaptureUnsupported;
}

#define NOT_WHILE_CAPTURING                                                                        \
    if (captures_open) REFUSE(spoil_captures(), "a graph is being captured")

int cudaDeviceSynchronize(void) {
    TRACE;
    NOT_WHILE_CAPTURING;
    for (int i = 0; i < n_streams; i++)
        wait_until(streams[i]->until);
    return 0;
}

int cudaMalloc(void **out, size_t size) {
    TRACE;
    NOT_WHILE_CAPTURING;
    if (count->bytes + (i64)size > capacity) return last_error = cudaErrorMemoryAllocation;
    if (!size) return *out = 0, 0;
    remember((Range){ *out = mmap(0, size + 4096, PROT_NONE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
                      size, .on_device = 1});
    count->allocations++;
    count->peak_bytes = later(count->peak_bytes, count->bytes += size);
    return 0;
}

int cudaFree(void *address) {
    TRACE;
    if (!address) return 0;
    NOT_WHILE_CAPTURING;
    cudaDeviceSynchronize();
    size_t size = forget(address);
    if (!size) REFUSE(cudaErrorInvalidValue, "no such allocation");
    return count->bytes -= size, munmap(address, size + 4096);
}

static void *host_pages(size_t size) {
    return mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

int cudaMallocHost(void **out, size_t size) {
    TRACE;
    NOT_WHILE_CAPTURING;
    return remember((Range){*out = host_pages(size), size, .providers_own = 1}), 0;
}

int cudaHostAlloc(void **out, size_t size, unsigned flags) {
    TRACE;
    NOT_WHILE_CAPTURING;
    return remember((Range){*out = host_pages(size), size}), 0;
}

int cudaFreeHost(void *address) {
    TRACE;
    size_t size = forget(address);
    return size ? munmap(address, size + 1) : 0;
}

int cudaHostRegister(char *start, size_t size, unsigned flags) {
    TRACE;
    if (find(start).size || find(start + size - 1).size)
        REFUSE(cudaErrorHostMemoryAlreadyRegistered, "already locked");
    return remember((Range){start, size}), 0;
}

int cudaHostUnregister(void *start) {
    forget(start);
    return 0;
}

int cudaMemGetInfo(size_t *free, size_t *total) {
    *total = capacity;
    *free = capacity - count->bytes;
    return 0;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) { return cudaMemGetInfo(free, total); }

int cuDeviceTotalMem_v2(size_t *total, int device) {
    *total = capacity;
    return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *address) {
    Range r = find(address);
    memset(out, 0, sizeof *out);
    out->type = r.on_device ? cudaMemoryTypeDevice
                : r.size    ? cudaMemoryTypeHost
                            : cudaMemoryTypeUnregistered;
    return 0;
}

/* What comes back from the device is zeros. A few bytes that the provider fetches for itself are a
 * shape, and come back as ones. */
int cudaMemcpy2DAsync(char *target, size_t target_pitch, const char *source, size_t source_pitch,
                      size_t width, size_t lines, int kind, void *stream) {
    TRACE;
    if (!width || !lines) return 0;
    Range to = find(target), from = find(source);
    Stream *s = of(stream);
    if (width > target_pitch || width > source_pitch)
        REFUSE(cudaErrorInvalidPitchValue, "a line is wider than its pitch");
    if (to.size && target + (lines - 1) * target_pitch + width > to.start + to.size)
        REFUSE(cudaErrorInvalidValue, "the target leaves its allocation");
    if (from.size && source + (lines - 1) * source_pitch + width > from.start + from.size)
        REFUSE(cudaErrorInvalidValue, "the source leaves its allocation");
    if (s->capturing && (!to.size || !from.size))
        REFUSE(spoil_captures(), "a graph would keep the address of pageable memory");
    use(stream, target, 0);
    use(stream, source, width);
    count->copies++;
    count->pageable_copies += !to.size || !from.size;
    call_costs();
    i64 ns = 2000 + width * lines / (to.on_device && from.on_device ? 1000.0 : 25.0);
    if (s->capturing)
        s->captured.ns += ns;
    else
        s->until = later(s->until, now()) + ns;
    if (!to.size && !s->capturing) wait_until(s->until);
    for (size_t i = 0; i < lines && !to.on_device; i++)
        if (from.on_device)
            memset(target + i * target_pitch, 0, width);
        else
            memmove(target + i * target_pitch, source + i * source_pitch, width);
    for (size_t i = 0; i < width && width <= 64 && to.providers_own && from.on_device; i += 8)
        target[i] = 1;
    return 0;
}

int cudaMemcpyAsync(char *target, const char *source, size_t size, int kind, void *stream) {
    return cudaMemcpy2DAsync(target, size, source, size, size, 1, kind, stream);
}

int cudaMemcpy(char *target, const char *source, size_t size, int kind) {
    TRACE;
    return cudaMemcpyAsync(target, source, size, kind, 0) ?: wait_until(legacy.until);
}

int cudaMemsetAsync(char *address, int value, size_t size, void *stream) {
    TRACE;
    Range r = find(address);
    if (size && address + size > r.start + r.size)
        REFUSE(cudaErrorInvalidValue, "it leaves its allocation");
    use(stream, address, 0);
    return launch(stream, size / 2000.0);
}
