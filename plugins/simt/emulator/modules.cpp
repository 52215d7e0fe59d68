// Stands in for NVRTC or hiprtc, and for the calls that load and launch what they make.

#include "fibers.h"
#include "gpu.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <string>

#ifdef HIP
#define COMPILER(name) hiprtc##name
#define DRIVER(name) hip##name
#define cuLaunchKernel hipModuleLaunchKernel
#define nvrtcGetCUBINSize hiprtcGetCodeSize
#define nvrtcGetCUBIN hiprtcGetCode
#else
#define COMPILER(name) nvrtc##name
#define DRIVER(name) cu##name
#endif

namespace {

constexpr int COMPILATION_FAILED = 6;
#ifdef HIP
constexpr size_t MAX_SHARED = 64 << 10;
#else
constexpr size_t MAX_SHARED = 48 << 10;
#endif
constexpr size_t MAX_ARGUMENT_BYTES = 4096, MAX_GRID_YZ = 65535;

// `output` is the compiler's log, or on success the image: the path of a shared library.
struct Program {
    std::string source, output;
    bool compiled;
};

struct Function {
    const Kernel *kernel;
    int device;
};

struct Module {
    void *library;
    int device;
    std::deque<Function> functions;
};

// The driver copies a launch's arguments, so the caller may change them at once.
struct Arguments {
    std::vector<std::max_align_t> values;
    std::vector<void *> places;

    Arguments(const Kernel &kernel, void **given) {
        const auto units = [&](unsigned i) {
            return (kernel.parameters[i].size + sizeof values[0] - 1) / sizeof values[0];
        };
        size_t total = 0;
        for (unsigned i = 0; i < kernel.count; i++) total += units(i);
        values.resize(total);
        for (size_t i = 0, at = 0; i < kernel.count; at += units(i++))
            places.push_back(memcpy(&values[at], given[i], kernel.parameters[i].size));
    }
};

Status check_shape(const Kernel &kernel, Index grid, Index block, unsigned shared) {
    const size_t threads = size_t(block.x) * block.y * block.z;
    if (!threads || threads > MAX_THREADS)
        return refuse(INVALID_CONFIGURATION, "a block is empty or too large");
    if (!grid.x || !grid.y || !grid.z || grid.x > unsigned(atoi(setting("MAX_GRID"))) ||
        grid.y > MAX_GRID_YZ || grid.z > MAX_GRID_YZ)
        return refuse(INVALID_CONFIGURATION, "a grid is empty or too large");
#ifdef HIP
    if (size_t(grid.x) * block.x >> 32)
        return refuse(INVALID_CONFIGURATION, "a grid has 2^32 threads or more along x");
#endif
    if (shared) return refuse(NOT_SUPPORTED, "dynamic shared memory is not emulated");
    if (size_t(kernel.shared_end - kernel.shared) > MAX_SHARED)
        return refuse(INVALID_CONFIGURATION, "a kernel has too much shared memory");
    size_t bytes = 0;
    for (unsigned i = 0; i < kernel.count; i++) bytes += kernel.parameters[i].size;
    return bytes > MAX_ARGUMENT_BYTES ? refuse(INVALID_VALUE, "too many bytes of arguments") : OK;
}

Status execute(Function function, Index grid, Index block, const Arguments &arguments) {
    count("kernel runs");
    const Kernel &kernel = *function.kernel;
    for (unsigned i = 0; i < kernel.count; i++) {
        if (!kernel.parameters[i].pointer) continue;
        const void *pointer = *static_cast<void **>(arguments.places[i]);
        if (!holds(function.device, pointer, 1, true))
            return refuse(ILLEGAL_ADDRESS, "a kernel has a pointer to no memory of its device");
        // Its writes stay in a cache that the host does not see.
        if (holds(HOST, pointer, 1) && has_fault("mapping-wrong")) return OK;
    }
    const char *fault = run_grid(kernel, grid, block, arguments.places.data());
    return fault ? refuse(LAUNCH_FAILURE, fault) : OK;
}

} // namespace

extern "C" {

const char *COMPILER(GetErrorString)(int) { return "the stand-in compiler failed"; }
// No real compiler, and no other build of this one, has this version and so its cached kernels.
int COMPILER(Version)(int *major, int *minor) {
    return *major = 0, *minor = atoi(setting("BUILD")), OK;
}

int COMPILER(CreateProgram)(Program **program, const char *source, const char *, int, char **,
                            char **) {
    return *program = new Program{source, "", false}, OK;
}

int COMPILER(DestroyProgram)(Program **program) { return delete *program, OK; }

int COMPILER(CompileProgram)(Program *program, int total, const char **options) {
    {
        ENTER;
        count("compiles");
    }
    FILE *source = tmpfile();
    fputs(program->source.c_str(), source);
    rewind(source);
    std::string command = setting("COMPILER");
    for (int i = 0; i < total; i++) command += std::string(" '") + options[i] + "'";
    FILE *output =
        popen((command + " 2>&1 </dev/fd/" + std::to_string(fileno(source))).c_str(), "r");
    for (int letter; (letter = fgetc(output)) != EOF;) program->output += char(letter);
    program->compiled = pclose(output) == 0;
    fclose(source);
    return program->compiled ? OK : COMPILATION_FAILED;
}

int COMPILER(GetProgramLogSize)(Program *program, size_t *size) {
    return *size = (program->compiled ? 0 : program->output.size()) + 1, OK;
}

int COMPILER(GetProgramLog)(Program *program, char *log) {
    return strcpy(log, program->compiled ? "" : program->output.c_str()), OK;
}

int nvrtcGetCUBINSize(Program *program, size_t *size) {
    return *size = program->output.size() + 1, OK;
}

int nvrtcGetCUBIN(Program *program, char *image) {
    return strcpy(image, program->output.c_str()), OK;
}

#ifndef HIP
constexpr int ARCHITECTURES[] = {
#if VERSION < 13000
    70,
#endif
    75, 80, 86, 87, 89, 90};

int nvrtcGetNumSupportedArchs(int *total) { return *total = std::size(ARCHITECTURES), OK; }
int nvrtcGetSupportedArchs(int *all) {
    return memcpy(all, ARCHITECTURES, sizeof ARCHITECTURES), OK;
}
int nvrtcGetPTXSize(Program *program, size_t *size) { return nvrtcGetCUBINSize(program, size); }
int nvrtcGetPTX(Program *program, char *image) { return nvrtcGetCUBIN(program, image); }

Status cuGetErrorName(int, const char **name) { return *name = "driver error", OK; }
Status cuGetErrorString(int, const char **text) { return *text = last_refusal, OK; }
#endif

Status DRIVER(ModuleLoadData)(Module **module, const char *image) {
    ENTER;
    TRY(sticky);
    TRY(outside_capture(nullptr));
    void *library = *image == '/' ? dlopen(image, RTLD_NOW) : nullptr;
    if (!library) return refuse(INVALID_IMAGE, "the image is not a compiled kernel");
    count("handles");
    return *module = new Module{library, current_device, {}}, OK;
}

Status DRIVER(ModuleUnload)(Module *module) {
    ENTER;
    count("released handles");
    return delete module, OK;
}

Status DRIVER(ModuleGetFunction)(Function **function, Module *module, const char *name) {
    ENTER;
    const void *kernel = dlsym(module->library, (std::string("emulated_") + name).c_str());
    if (!kernel) return refuse(NOT_FOUND, "the module has no such kernel");
    module->functions.push_back({static_cast<const Kernel *>(kernel), module->device});
    return *function = &module->functions.back(), OK;
}

Status cuLaunchKernel(Function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                      Stream *stream, void **given, void **) {
    ENTER;
    count("launches");
    const Index grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
    if (function->device != current_device)
        return refuse(INVALID_HANDLE, "the kernel was loaded on another device");
    TRY(check_shape(*function->kernel, grid, block, shared));
    const auto arguments = std::make_shared<Arguments>(*function->kernel, given);
    return enqueue(
        stream, [=, function = *function] { sticky = execute(function, grid, block, *arguments); });
}
}
