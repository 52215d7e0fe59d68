// Stands in for the runtime API of CUDA or HIP: devices, memory, streams, events and graphs.

#include "gpu.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

namespace {

enum Direction { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3, INFERRED = 4 };
constexpr unsigned NON_BLOCKING = 1, MAPPED = 2, DISABLE_TIMING = 2, COHERENT = 0x40000000;

// Where `cudaDeviceProp` and `hipDeviceProp_t` have the fields that are filled in.
enum Property {
    TOTAL_MEMORY = 288,
    WARP_SIZE = 308,
    MAX_GRID = 336,
    MAJOR = 360,
    MINOR = 364,
    PROCESSORS = VERSION / 1000 == 13 ? 384 : 388,
    INTEGRATED = VERSION / 1000 == 13 ? 388 : 396,
    CAN_MAP = INTEGRATED + 4,
    ARCHITECTURE = 1160,
    COMMON_BYTES = 1008,
};

using Clock = std::chrono::steady_clock;

struct Event {
    int device;
    std::shared_ptr<Stream> stream;
    size_t after;
    bool polled;
    std::shared_ptr<Clock::time_point> moment; // Null if it was made without timing.
};

struct Graph {
    int device;
    std::shared_ptr<std::vector<Task>> tasks;
};

int devices() { return atoi(setting("DEVICES")); }
size_t total_memory() { return strtoull(setting("MEMORY"), nullptr, 10); }

template <class T> void put(char *properties, Property place, T value) {
    memcpy(properties + place, &value, sizeof value);
}

template <class T> Status create(T **handle, T value) {
    *handle = new T(value);
    count("handles");
    return OK;
}

template <class T> Status destroy(T *handle) {
    delete handle;
    count("released handles");
    return OK;
}

// The ranges are checked again when it runs, since either may have been freed by then.
Status copy(void *to, int to_owner, const void *from, int from_owner, size_t size, bool or_host,
            Stream *stream) {
    const auto valid = [=] {
        return holds(to_owner, to, size, or_host) && holds(from_owner, from, size, or_host);
    };
    if (!size || !valid())
        return refuse(INVALID_VALUE, "a copy is empty, out of bounds, or of pageable memory");
    return enqueue(stream, [=] {
        if (valid())
            memcpy(to, from, size);
        else
            sticky = refuse(ILLEGAL_ADDRESS, "memory was freed before a copy ran");
    });
}

} // namespace

extern "C" {

const char *RUNTIME(GetErrorName)(int status) {
    static thread_local char name[32];
    snprintf(name, sizeof name, "status %d", status);
    return name;
}

const char *RUNTIME(GetErrorString)(int status) {
    return status == OUT_OF_MEMORY ? "out of memory"
           : status == NO_DEVICE   ? "no device is detected"
                                   : last_refusal;
}

Status RUNTIME(GetLastError)() { return sticky; }
Status RUNTIME(RuntimeGetVersion)(int *version) { return *version = VERSION, OK; }
Status RUNTIME(DriverGetVersion)(int *version) { return *version = VERSION, OK; }
Status RUNTIME(GetDeviceCount)(int *total) { return (*total = devices()) ? OK : NO_DEVICE; }
Status RUNTIME(GetDevice)(int *device) { return *device = current_device, OK; }

Status RUNTIME(SetDevice)(int device) {
    if (device < 0 || device >= devices()) return refuse(INVALID_DEVICE, "there is no such device");
    current_device = device;
    return OK;
}

// CuPy asks for some only to complete its dictionary of properties.
Status RUNTIME(DeviceGetAttribute)(int *value, int, int) { return *value = 0, OK; }

#ifdef HIP
Status hipGetDevicePropertiesR0600(char *properties, int device) {
#elif VERSION < 13000
Status cudaGetDeviceProperties_v2(char *properties, int device) {
#else
Status cudaGetDeviceProperties(char *properties, int device) {
#endif
    if (device < 0 || device >= devices()) return refuse(INVALID_DEVICE, "there is no such device");
    const char *target = setting("TARGET");
    memset(properties, 0, COMMON_BYTES);
    sprintf(properties, "emulated %s", target);
    put(properties, TOTAL_MEMORY, total_memory());
    put(properties, WARP_SIZE, atoi(setting("WARP")));
    put(properties, MAX_GRID, atoi(setting("MAX_GRID")));
    put(properties, PROCESSORS, 2);
    put(properties, INTEGRATED, atoi(setting("INTEGRATED")));
    put(properties, CAN_MAP, 1);
#ifdef HIP
    strcpy(properties + ARCHITECTURE, target);
#else
    const int capability = atoi(target + strlen("sm_"));
    put(properties, MAJOR, capability / 10);
    put(properties, MINOR, capability % 10);
#endif
    return OK;
}

Status RUNTIME(MemGetInfo)(size_t *free, size_t *total) {
    ENTER;
    *total = total_memory(), *free = *total - memory_in_use(current_device);
    return sticky;
}

Status RUNTIME(Malloc)(void **address, size_t size) {
    ENTER;
    return allocate(address, size, current_device);
}

Status RUNTIME(Free)(void *address) {
    ENTER;
    return release(address, current_device);
}

#ifdef HIP
#define cudaHostAlloc hipHostMalloc
#define cudaFreeHost hipHostFree
#endif

Status cudaHostAlloc(void **address, size_t size, unsigned flags) {
    ENTER;
    if (flags & MAPPED) {
        count("mapped allocations");
        if (has_fault("mapping-fails")) return refuse(NOT_SUPPORTED, "a simulated fault");
#ifdef HIP
        if (!(flags & COHERENT)) return refuse(NOT_SUPPORTED, "only coherent memory is emulated");
#endif
    }
    return allocate(address, size, HOST);
}

Status cudaFreeHost(void *address) {
    ENTER;
    return release(address, HOST);
}

Status RUNTIME(MemcpyAsync)(void *to, const void *from, size_t size, Direction direction,
                            Stream *stream) {
    ENTER;
    count("copies");
    return copy(to, direction == DEVICE_TO_HOST ? HOST : current_device, from,
                direction == HOST_TO_DEVICE ? HOST : current_device, size, direction == INFERRED,
                stream);
}

Status RUNTIME(MemcpyPeerAsync)(void *to, int to_device, const void *from, int from_device,
                                size_t size, Stream *stream) {
    ENTER;
    count("peer copies");
    if (has_fault("peer-fails")) return refuse(NOT_SUPPORTED, "a simulated fault");
    // Where an IOMMU drops peer traffic, the call succeeds and nothing arrives.
    if (has_fault("peer-wrong")) return OK;
    return copy(to, to_device, from, from_device, size, false, stream);
}

Status RUNTIME(DeviceCanAccessPeer)(int *can, int device, int peer) {
    return *can = device != peer, OK;
}

Status RUNTIME(DeviceEnablePeerAccess)(int peer, unsigned) {
    ENTER;
    static std::set<std::pair<int, int>> enabled;
    if (peer == current_device) return refuse(INVALID_DEVICE, "a device is not its own peer");
    return enabled.insert({current_device, peer}).second ? OK : PEER_ALREADY_ENABLED;
}

Status RUNTIME(StreamCreateWithPriority)(Stream **stream, unsigned flags, int) {
    ENTER;
    if (flags != NON_BLOCKING) return refuse(NOT_SUPPORTED, "only non-blocking streams");
    return *stream = new_stream(), OK;
}

Status RUNTIME(StreamDestroy)(Stream *stream) {
    ENTER;
    return delete_stream(stream), OK;
}

Status RUNTIME(StreamSynchronize)(Stream *stream) {
    ENTER;
    TRY(check_stream(stream));
    TRY(outside_capture(stream));
    if (has_fault("hang")) abort(); // It would never return.
    stream->run_until(stream->queued);
    return sticky;
}

Status RUNTIME(EventCreateWithFlags)(Event **event, unsigned flags) {
    ENTER;
    const auto moment = flags & DISABLE_TIMING ? nullptr : std::make_shared<Clock::time_point>();
    return create(event, {current_device, nullptr, 0, false, moment});
}

Status RUNTIME(EventDestroy)(Event *event) {
    ENTER;
    return destroy(event);
}

Status RUNTIME(EventRecord)(Event *event, Stream *stream) {
    ENTER;
    TRY(check_stream(stream));
    TRY(outside_capture(stream));
    if (event->device != stream->device)
        return refuse(INVALID_HANDLE, "an event and its stream are of different devices");
    if (event->moment) TRY(enqueue(stream, [moment = event->moment] { *moment = Clock::now(); }));
    *event = {event->device, stream->shared_from_this(), stream->queued, false, event->moment};
    return OK;
}

Status RUNTIME(EventElapsedTime)(float *milliseconds, Event *start, Event *end) {
    ENTER;
    for (const Event *event : {start, end}) {
        if (!event->moment || !event->stream)
            return refuse(INVALID_HANDLE, "an event has no timing, or was never recorded");
        if (event->stream->started < event->after) return NOT_READY;
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*end->moment - *start->moment).count();
    return sticky;
}

Status RUNTIME(EventSynchronize)(Event *event) {
    ENTER;
    if (event->stream) event->stream->run_until(event->after);
    return sticky;
}

// Pending work is not ready when first asked about, and is the next time.
Status RUNTIME(EventQuery)(Event *event) {
    ENTER;
    if (has_fault("hang")) return NOT_READY;
    if (!sticky && event->stream && event->stream->started < event->after && !event->polled)
        return event->polled = true, NOT_READY;
    return RUNTIME(EventSynchronize)(event);
}

Status RUNTIME(StreamWaitEvent)(Stream *stream, Event *event, unsigned) {
    ENTER;
    TRY(outside_capture(stream));
    return enqueue(stream, [recorded = *event] {
        if (recorded.stream) recorded.stream->run_until(recorded.after);
    });
}

#ifndef HIP

Status cudaStreamIsCapturing(Stream *stream, int *state) {
    ENTER;
    TRY(check_stream(stream));
    return *state = stream->capturing + stream->invalidated, OK;
}

Status cudaStreamBeginCapture(Stream *stream, int) {
    ENTER;
    TRY(check_stream(stream));
    TRY(outside_capture(stream));
    stream->capturing = true;
    stream->capturer = std::this_thread::get_id();
    stream->invalidated = has_fault("capture-fails");
    return OK;
}

Status cudaStreamEndCapture(Stream *stream, Graph **graph) {
    ENTER;
    TRY(check_stream(stream));
    if (!stream->capturing) return refuse(INVALID_VALUE, "the stream is not being captured");
    const auto tasks = std::make_shared<std::vector<Task>>(std::move(stream->captured));
    const bool invalidated = stream->invalidated;
    stream->captured.clear(), stream->capturing = stream->invalidated = false;
    if (invalidated) return refuse(CAPTURE_INVALIDATED, "the capture was invalidated");
    if (has_fault("capture-wrong")) tasks->pop_back();
    return create(graph, {current_device, tasks});
}

Status cudaGraphInstantiate(Graph **executable, Graph *graph, unsigned long long) {
    ENTER;
    if (has_fault("capture-full")) return OUT_OF_MEMORY;
    return create(executable, *graph);
}

Status cudaGraphDestroy(Graph *graph) {
    ENTER;
    return destroy(graph);
}

Status cudaGraphExecDestroy(Graph *executable) { return cudaGraphDestroy(executable); }

Status cudaGraphLaunch(Graph *executable, Stream *stream) {
    ENTER;
    count("graph launches");
    if (executable->device != current_device)
        return refuse(INVALID_HANDLE, "the graph is not of the current device");
    return enqueue(stream, [tasks = executable->tasks] {
        for (const Task &task : *tasks)
            if (!sticky) task();
    });
}

#endif
}
