// The state behind the stand-in libraries: devices, their memory and their streams.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

// CUDA and HIP number these alike.
enum Status {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_CONFIGURATION = 9,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    PEER_ALREADY_ENABLED = 704,
    LAUNCH_FAILURE = 719,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
};

#ifdef HIP
#define RUNTIME(name) hip##name
#else
#define RUNTIME(name) cuda##name
#endif

// The first line of each entry point. Any thread may call one.
#define ENTER const std::lock_guard<std::recursive_mutex> entered(api_lock)
#define TRY(call)                                                                                  \
    if (const Status failure = (call)) return failure

extern std::recursive_mutex api_lock;
extern thread_local int current_device;
// After a kernel has gone wrong, every call fails with this.
extern Status sticky;

// `run.py` passes its options as environment variables.
const char *setting(const char *name);
bool has_fault(const char *name);
// Counts a use of a path, for `standin_count`.
void count(const char *what);
// Says why on standard error, and keeps that for the error's text.
Status refuse(Status status, const char *why);
extern const char *last_refusal;

constexpr int HOST = -1;
Status allocate(void **address, size_t size, int owner);
Status release(void *address, int owner);
size_t memory_in_use(int device);
// Whether all of the range lies in one allocation of `owner`, or in pinned memory if `or_host`.
bool holds(int owner, const void *address, size_t size, bool or_host = false);

using Task = std::function<void()>;

// It runs nothing until something waits for it, so a missing wait gives a wrong result.
struct Stream : std::enable_shared_from_this<Stream> {
    int device;
    std::deque<Task> tasks;
    size_t queued = 0, started = 0;
    bool capturing = false, invalidated = false;
    std::thread::id capturer;
    std::vector<Task> captured;

    void run_until(size_t total);
};

Stream *new_stream();
void delete_stream(Stream *stream);
// A live stream of the current device. The default stream is refused.
Status check_stream(Stream *stream);
Status enqueue(Stream *stream, Task task);
// For a call that is illegal while `stream` is being captured, or with null while this thread
// captures any. A capture in the relaxed mode leaves other threads free.
Status outside_capture(Stream *stream);
