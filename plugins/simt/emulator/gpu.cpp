#include "gpu.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <sys/mman.h>

std::recursive_mutex api_lock;
thread_local int current_device;
Status sticky;
const char *last_refusal = "";

namespace {

constexpr size_t ALIGNMENT = 256, PAGE = 4096;

struct Allocation {
    size_t size;
    int owner;
    char *pages;
    size_t mapped;
};

// These are never destroyed, since Python may release its handles after the static destructors.
auto &allocations = *new std::map<const char *, Allocation>;
auto &in_use = *new std::map<int, size_t>;
auto &streams = *new std::map<Stream *, std::shared_ptr<Stream>>;
auto &counts = *new std::map<std::string, long>;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

} // namespace

const char *setting(const char *name) {
    const char *value = getenv((std::string("STANDIN_") + name).c_str());
    return value ? value : "";
}

bool has_fault(const char *name) { return strstr(setting("FAULTS"), name); }

void count(const char *what) { counts[what]++; }

extern "C" long standin_count(const char *what) {
    ENTER;
    return counts[what];
}

Status refuse(Status status, const char *why) {
    fprintf(stderr, "stand-in driver: %s\n", last_refusal = why);
    return status;
}

// The end of an allocation is as close to an unmapped page as its alignment allows.
Status allocate(void **address, size_t size, int owner) {
    TRY(sticky);
    TRY(outside_capture(nullptr));
    if (!size) return refuse(INVALID_VALUE, "an empty allocation");
    if (size > strtoull(setting("MEMORY"), nullptr, 10) - in_use[owner]) return OUT_OF_MEMORY;
    const size_t padded = round_up(size, ALIGNMENT), open = round_up(padded, PAGE);
    void *pages = mmap(nullptr, open + PAGE, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return OUT_OF_MEMORY;
    char *end = static_cast<char *>(pages) + open;
    mprotect(end, PAGE, PROT_NONE);
    allocations[end - padded] = {size, owner, end - open, open + PAGE};
    in_use[owner] += size;
    count("handles");
    *address = end - padded;
    return OK;
}

// It does not wait, as real drivers happen to: work that still needs the memory will fault.
Status release(void *address, int owner) {
    TRY(outside_capture(nullptr));
    const auto found = allocations.find(static_cast<char *>(address));
    if (found == allocations.end() || found->second.owner != owner)
        return refuse(INVALID_VALUE, "freeing what is not an allocation of this kind and device");
    munmap(found->second.pages, found->second.mapped);
    in_use[owner] -= found->second.size;
    allocations.erase(found);
    count("released handles");
    return sticky;
}

size_t memory_in_use(int device) { return in_use[device]; }

bool holds(int owner, const void *address, size_t size, bool or_host) {
    const char *start = static_cast<const char *>(address);
    auto found = allocations.upper_bound(start);
    if (found == allocations.begin()) return false;
    const auto &[base, allocation] = *--found;
    return (allocation.owner == owner || (or_host && allocation.owner == HOST)) &&
           start + size <= base + allocation.size;
}

void Stream::run_until(size_t total) {
    while (started < total) {
        const Task task = std::move(tasks.front());
        tasks.pop_front();
        started++;
        if (!sticky) task();
    }
}

Stream *new_stream() {
    const auto stream = std::make_shared<Stream>();
    stream->device = current_device;
    streams[stream.get()] = stream;
    count("handles");
    return stream.get();
}

void delete_stream(Stream *stream) {
    stream->run_until(stream->queued);
    streams.erase(stream);
    count("released handles");
}

Status check_stream(Stream *stream) {
    if (!streams.count(stream)) return refuse(INVALID_HANDLE, "the default stream, or a dead one");
    if (stream->device != current_device)
        return refuse(INVALID_HANDLE, "the stream is not of the current device");
    return sticky;
}

Status enqueue(Stream *stream, Task task) {
    TRY(check_stream(stream));
    if (stream->invalidated) return CAPTURE_INVALIDATED;
    if (stream->capturing) {
        stream->captured.push_back(std::move(task));
    } else {
        stream->tasks.push_back(std::move(task));
        stream->queued++;
    }
    return OK;
}

Status outside_capture(Stream *stream) {
    for (auto &[each, owner] : streams) {
        const bool concerned =
            stream ? each == stream : each->capturer == std::this_thread::get_id();
        if (each->capturing && concerned) {
            each->invalidated = true;
            return refuse(CAPTURE_UNSUPPORTED, "this call is illegal during a capture");
        }
    }
    return OK;
}
