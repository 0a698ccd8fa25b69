/* What the stand-ins share: the settings, the counts and the clocks of the streams.
   All kernels take turns on one device, and copies run beside them. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef int64_t i64;

static struct { /* In the order of COUNTS in the Python package. */
    i64 launches, replays, captures, waits, waited_ns, copies, pageable_copies, allocations, bytes,
        peak_bytes, plans, busy_ns, violations;
} fallback, *count = &fallback;

typedef struct {
    char *start;
    size_t size;
    int on_device, providers_own;
    i64 serial; /* An address may be given out again, and this number never is. */
} Range;

/* Memory that a graph uses. Of the provider's host buffers, also the bytes that it was given. */
typedef struct Use {
    struct Use *next;
    i64 serial;
    const char *address;
    size_t size;
    char bytes[];
} Use;

typedef struct {
    i64 ns, frees_seen;
    Use *uses;
} Graph;

typedef struct {
    i64 until;
    Graph captured;
    int capturing;
} Stream;

static Stream legacy;
static Stream *streams[4096] = {&legacy};
static Range ranges[1 << 16];
static int n_streams = 1, n_ranges, captures_open, tracing;
static i64 device_free_at, capacity, launch_ns, serials, frees;
static double slowdown;
static __thread int last_error;

static __thread struct {
    dim3 grid, block;
    size_t shared;
    void *stream;
} pushed;

static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;

static double setting(const char *name, double otherwise) {
    char *text = getenv(name);
    return text ? atof(text) : otherwise;
}

static i64 now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static Stream *of(void *handle) { return (uintptr_t)handle < 16 ? &legacy : handle; }

static i64 later(i64 a, i64 b) { return a > b ? a : b; }

#define TRACE                                                                                      \
    if (tracing) fprintf(stderr, "dry-gpu: %s\n", __func__)
#define REFUSE(code, why)                                                                          \
    return count->violations++, fprintf(stderr, "dry-gpu: %s refused: %s\n", __func__, why),       \
           last_error = code

__attribute__((constructor)) static void begin(void) {
    capacity = setting("DRY_MEMORY_GB", 80) * (1 << 30);
    slowdown = setting("DRY_SLOWDOWN", 1);
    launch_ns = setting("DRY_LAUNCH_US", 3) * 1000;
    tracing = setting("DRY_TRACE", 0);
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", getenv("DRY_COUNTS") ?: "/nonexistent", getpid());
    int file = open(path, O_RDWR | O_CREAT, 0644);
    if (file >= 0 && !ftruncate(file, sizeof *count))
        count = mmap(0, sizeof *count, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (file >= 0) close(file);
}

static void call_costs(void) {
    for (i64 end = now() + launch_ns; now() < end;)
        ;
}

static void compute(Stream *s, i64 ns) {
    if (s->capturing) {
        s->captured.ns += ns;
        return;
    }
    ns *= slowdown;
    count->busy_ns += ns;
    device_free_at = s->until = later(later(s->until, now()), device_free_at) + ns;
}

static int launch(void *stream, double ns) {
    count->launches++;
    call_costs();
    compute(of(stream), 1500 + ns);
    return 0;
}

static int wait_until(i64 when) {
    i64 left = when - now();
    if (left <= 0) return 0;
    count->waits++;
    count->waited_ns += left;
    if (left > 200000) {
        i64 wake = when - 100000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME,
                        &(struct timespec){wake / 1000000000, wake % 1000000000}, 0);
    }
    while (now() < when)
        ;
    return 0;
}
