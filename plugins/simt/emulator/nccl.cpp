// Stands in for NCCL or RCCL: sums of f32 over the GPUs of one process.

#include "gpu.h"

#include <set>

namespace {

enum { SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5 };
enum { SUM = 0, FLOAT32 = 7 };

struct Communicator {
    int device, ranks;
};

struct Part {
    const Communicator *communicator;
    const float *from;
    float *to;
    size_t length;
    Stream *stream;
    size_t after; // The tasks that its stream had been given before.
};

thread_local int depth;
thread_local std::vector<Part> group;

// The first stream to get here brings the others up to it. Each rank then stores its own result.
void reduce(const std::vector<Part> &parts, size_t rank, std::vector<float> &sums) {
    if (sums.empty()) {
        std::vector<float> total(parts[0].length);
        for (const Part &part : parts) {
            part.stream->run_until(part.after);
            for (size_t i = 0; i < part.length; i++) total[i] += part.from[i];
            if (has_fault("nccl-wrong")) break;
        }
        sums = total;
    }
    std::copy(sums.begin(), sums.end(), parts[rank].to);
}

} // namespace

extern "C" {

const char *ncclGetErrorString(int) { return last_refusal; }

int ncclCommInitAll(Communicator **all, int ranks, const int *devices) {
    ENTER;
    if (has_fault("nccl-fails")) return refuse(NOT_SUPPORTED, "a simulated fault"), SYSTEM_ERROR;
    if (int(std::set<int>(devices, devices + ranks).size()) < ranks)
        return refuse(INVALID_VALUE, "two ranks are on one GPU"), INVALID_USAGE;
    for (int i = 0; i < ranks; i++) all[i] = new Communicator{devices[i], ranks}, count("handles");
    return OK;
}

int ncclCommDestroy(Communicator *communicator) {
    ENTER;
    count("released handles");
    return delete communicator, OK;
}

int ncclCommAbort(Communicator *communicator) { return ncclCommDestroy(communicator); }
int ncclGroupStart() { return depth++, OK; }

int ncclAllReduce(const float *from, float *to, size_t length, int type, int op,
                  Communicator *communicator, Stream *stream) {
    ENTER;
    if (!depth) return refuse(INVALID_VALUE, "outside a group, this would hang"), INVALID_USAGE;
    const int device = communicator->device;
    if (type != FLOAT32 || op != SUM || !length || !stream || stream->device != device ||
        !holds(device, from, length * sizeof *from) || !holds(device, to, length * sizeof *to))
        return refuse(INVALID_VALUE, "a sum's type, stream or memory is wrong"), INVALID_ARGUMENT;
    group.push_back({communicator, from, to, length, stream, stream->queued});
    return OK;
}

int ncclGroupEnd() {
    ENTER;
    if (--depth || group.empty()) return OK;
    const std::vector<Part> parts = std::move(group);
    group.clear();
    for (const Part &part : parts) {
        if (part.communicator->ranks != int(parts.size()) || part.length != parts[0].length)
            return refuse(INVALID_VALUE, "the ranks disagree, so this would hang"), INVALID_USAGE;
    }
    count("all-reduces");
    const auto sums = std::make_shared<std::vector<float>>();
    for (size_t rank = 0; rank < parts.size(); rank++) {
        parts[rank].stream->tasks.push_back([=] { reduce(parts, rank, *sums); });
        parts[rank].stream->queued++;
    }
    return OK;
}
}
