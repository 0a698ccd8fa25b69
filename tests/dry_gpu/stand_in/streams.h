/* Streams, events and graphs. A graph is the time that its kernels take, and the memory they use. */

int cudaStreamCreate(Stream **out) {
    pthread_mutex_lock(&guard);
    *out = calloc(1, sizeof **out);
    if (n_streams < 4096) streams[n_streams++] = *out;
    pthread_mutex_unlock(&guard);
    return 0;
}

int cudaStreamCreateWithFlags(Stream **out, unsigned flags) { return cudaStreamCreate(out); }

int cudaStreamCreateWithPriority(Stream **out, unsigned flags, int priority) {
    return cudaStreamCreate(out);
}

int cudaStreamSynchronize(void *stream) {
    TRACE;
    if (of(stream)->capturing) REFUSE(spoil_captures(), "the stream is capturing");
    return wait_until(of(stream)->until);
}

int cudaStreamQuery(void *stream) { return of(stream)->until > now() ? cudaErrorNotReady : 0; }

int cudaEventCreate(i64 **out) {
    *out = calloc(1, sizeof **out);
    return 0;
}

int cudaEventCreateWithFlags(i64 **out, unsigned flags) { return cudaEventCreate(out); }

int cudaEventDestroy(i64 *event) {
    free(event);
    return 0;
}

int cudaEventRecord(i64 *event, void *stream) {
    TRACE;
    *event = later(of(stream)->until, now());
    return 0;
}

int cudaEventRecordWithFlags(i64 *event, void *stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

int cudaEventQuery(i64 *event) { return *event > now() ? cudaErrorNotReady : 0; }

int cudaEventSynchronize(i64 *event) {
    TRACE;
    return wait_until(*event);
}

int cudaEventElapsedTime(float *ms, i64 *start, i64 *end) {
    *ms = (*end - *start) / 1e6;
    return 0;
}

int cudaStreamWaitEvent(void *stream, i64 *event, unsigned flags) {
    TRACE;
    of(stream)->until = later(of(stream)->until, *event);
    return 0;
}

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
    TRACE;
    function(data);
    return 0;
}

int cudaStreamBeginCapture(void *stream, int mode) {
    TRACE;
    if (of(stream) == &legacy)
        REFUSE(cudaErrorStreamCaptureUnsupported, "the default stream cannot capture");
    of(stream)->capturing = 1;
    of(stream)->captured = (Graph){.frees_seen = -1};
    captures_open++;
    return 0;
}

int cudaStreamIsCapturing(void *stream, int *status) {
    *status = of(stream)->capturing;
    return 0;
}

int cudaStreamEndCapture(void *stream, Graph **graph) {
    TRACE;
    Stream *s = of(stream);
    int was = s->capturing;
    s->capturing = 0;
    captures_open -= was > 0;
    if (was != 1) return *graph = 0, last_error = cudaErrorStreamCaptureInvalidated;
    count->captures++;
    *(*graph = malloc(sizeof **graph)) = s->captured;
    return 0;
}

int cudaGraphInstantiate(Graph **out, Graph *graph, unsigned long long flags) {
    *out = graph;
    return 0;
}

int cudaGraphLaunch(Graph *graph, void *stream) {
    TRACE;
    const char *loss = lost_memory(graph);
    if (loss) REFUSE(cudaErrorIllegalAddress, loss);
    count->replays++;
    call_costs();
    compute(of(stream), graph->ns);
    return 0;
}
