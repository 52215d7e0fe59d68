// A backend with every optional function of opdock.h, on the C template's kernels. A run only joins
// a queue, which a wait works through. It aborts if opdock breaks a promise of the header.
#include <assert.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "kernels.h"
#include "rows.h"

enum { DEVICES = 2, PADDING = 64, STEP_BYTES = 100, QUEUE = 4096 };

struct opdock_device {
    char place[32];
    int64_t threads, handles;
};

struct opdock_program {
    opdock_steps steps;
    size_t count, pending;
    opdock_region regions[4]; // Of a joint program.
    size_t region_count;
    bool sums;
    char code[32];
    double seconds[];
};

// One queue for all devices keeps joint programs in order.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static opdock_program *queue[QUEUE];
static uint64_t queued, finished;

// The tests read and set these.
OPDOCK_EXPORT _Atomic int open_handles, loaded_programs, dropped_values, interrupts;
OPDOCK_EXPORT opdock_status next_status;

static opdock_status device_count(size_t *count, opdock_error *error) {
    *count = DEVICES;
    return OPDOCK_OK;
}

static opdock_status describe(size_t index, opdock_device_info *info, opdock_error *error) {
    snprintf(info->description, sizeof info->description, "a queue");
    snprintf(info->hardware_id, sizeof info->hardware_id, "slot %zu", index);
    info->total_memory = info->free_memory = 1 << 30;
    info->max_buffer = 1 << 24;
    info->alignment = 16;
    return OPDOCK_OK;
}

static opdock_status connect_to(const char *address, const opdock_options *options,
                                opdock_device **device, opdock_error *error) {
    if (address[0] < 'a') return OPDOCK_DECLINED;
    if (next_status) return opdock_fail(error, next_status, "as asked, caf\xC3");
    if (interrupts) raise(SIGINT);
    *device = calloc(1, sizeof **device);
    snprintf((*device)->place, sizeof(*device)->place, "%s", address);
    (*device)->threads = options->threads;
    open_handles++;
    return OPDOCK_OK;
}

static opdock_status open_device(size_t index, const opdock_options *options,
                                 opdock_device **device, opdock_error *error) {
    return connect_to(index ? "slot 1" : "slot 0", options, device, error);
}

static opdock_status device_info(opdock_device *device, opdock_device_info *info,
                                 opdock_error *error) {
    describe(0, info, error);
    snprintf(info->hardware_id, sizeof info->hardware_id, "%s", device->place);
    if (device->threads) sprintf(info->features, "%d threads", (int)device->threads);
    return OPDOCK_OK;
}

static void close_device(opdock_device *device) {
    assert(device->handles == 0);
    open_handles--;
    free(device);
}

static opdock_status allocate(opdock_device *device, size_t size, opdock_purpose purpose,
                              opdock_buffer **buffer, opdock_error *error) {
    if (next_status) return opdock_fail(error, next_status, "as asked, caf\xC3");
    if (size > 1 << 24) return opdock_fail(error, OPDOCK_OUT_OF_MEMORY, "it is too large");
    if (interrupts) raise(SIGINT);
    *buffer = malloc(sizeof **buffer);
    (*buffer)->bytes = malloc(size);
    device->handles++, open_handles++;
    return OPDOCK_OK;
}

static opdock_status write_buffer(opdock_device *device, opdock_buffer *buffer, size_t offset,
                                  const void *data, size_t size, opdock_error *error) {
    memcpy(buffer->bytes + offset, data, size);
    return OPDOCK_OK;
}

static opdock_status read_buffer(opdock_device *device, opdock_buffer *buffer, size_t offset,
                                 void *data, size_t size, opdock_error *error) {
    memcpy(data, buffer->bytes + offset, size);
    return OPDOCK_OK;
}

static void close_buffer(opdock_device *device, opdock_buffer *buffer) {
    device->handles--, open_handles--;
    free(buffer->bytes);
    free(buffer);
}

static opdock_status supports(opdock_device *device, const opdock_step *step,
                              opdock_support *support, opdock_error *error) {
    if (strcmp(step->op_name, "tests.affine") == 0) return OPDOCK_OK;
    if (!step->mandatory) return opdock_fail(error, OPDOCK_DECLINED, "it lacks %s", step->op_name);
    if (KERNELS[step->op].workspace) support->workspace = KERNELS[step->op].workspace(step);
    if (step->attrs->kind == OPDOCK_KIND_ERF) {
        support->precision->result = OPDOCK_FORMAT_TF32;
        support->precision->keeps_subnormals = true;
        support->precision->relative_error[OPDOCK_FUNCTION_ERF] = 0x1p-12;
    }
    return OPDOCK_OK;
}

// A packed weight lies after some padding.
static opdock_status packing(opdock_device *device, const opdock_step *step,
                             const opdock_view *weight, opdock_packing *packing,
                             opdock_error *error) {
    if (step->op != OPDOCK_OP_MATMUL || weight != step->inputs[1]) return OPDOCK_DECLINED;
    assert(!weight->buffer && !weight->data);
    strcpy(packing->name, "padded");
    packing->size = PADDING + weight->size;
    return OPDOCK_OK;
}

static opdock_status pack(opdock_device *device, const void *data, const opdock_view *target,
                          opdock_error *error) {
    assert(strcmp(target->packing, "padded") == 0);
    memcpy(data_of(target) + PADDING, data, (size_t)target->size - PADDING);
    return OPDOCK_OK;
}

static opdock_status fuse(opdock_device *device, opdock_steps steps, size_t count, bool *joined,
                          opdock_error *error) {
    for (size_t i = 0; i < count; i++) joined[i] = steps[i]->op == OPDOCK_OP_UNARY;
    return OPDOCK_OK;
}

static opdock_status compile(opdock_device *device, opdock_steps steps, size_t count,
                             opdock_program **program, opdock_error *error) {
    *program = calloc(1, sizeof **program + (count + 1) * sizeof(double));
    if (interrupts) raise(SIGINT);
    (*program)->steps = steps;
    (*program)->count = count;
    sprintf((*program)->code, "%zu steps", count);
    device->handles++, open_handles++;
    return OPDOCK_OK;
}

static void close_program(opdock_device *device, opdock_program *program) {
    assert(program->pending == 0);
    device->handles--, open_handles--;
    free(program);
}

static void affine(const opdock_step *step) {
    const opdock_named_attr *by = step->named_attrs[0], *how = step->named_attrs[1];
    assert(step->named_attr_count == 2 && strcmp(by->name, "by") == 0 && !by->text);
    row x = row_of(step->inputs[0], 0), out = row_of(step->outputs[0], 0);
    for (int64_t i = 0; i < x.length; i++) {
        set(out, i, strcmp(how->text, "times") ? get(x, i) + by->number : get(x, i) * by->number);
    }
}

static void run_step(opdock_step step) {
    if (step.op == OPDOCK_OP_OTHER) {
        affine(&step);
        return;
    }
    opdock_view weight;
    const opdock_view *inputs[] = {step.inputs[0], &weight};
    if (step.op == OPDOCK_OP_MATMUL && step.inputs[1]->packing) {
        weight = *step.inputs[1];
        weight.offset += PADDING;
        step.inputs = inputs;
    }
    KERNELS[step.op].run(&step);
}

static float *floats(opdock_region region) {
    return (float *)(region.buffer->bytes + region.offset);
}

static void run_joint(const opdock_program *program) {
    const opdock_region *regions = program->regions;
    for (size_t i = 1; program->sums && i < program->region_count; i++) {
        for (int64_t j = 0; j < regions->size / 4; j++)
            floats(*regions)[j] += floats(regions[i])[j];
    }
    for (size_t i = 1; i < program->region_count; i++) {
        memcpy(floats(regions[i]), floats(*regions), (size_t)regions->size);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void finish(uint64_t fence) {
    while (finished < fence) {
        opdock_program *program = queue[finished++ % QUEUE];
        run_joint(program);
        for (size_t i = 0; i < program->count; i++) {
            const opdock_step *step = program->steps[i];
            program->seconds[i] = now();
            run_step(*step);
            dropped_values += step->output_count && !step->outputs[0]->value->live_out;
        }
        program->seconds[program->count] = now();
        program->pending--;
    }
}

static opdock_status run(opdock_device *device, opdock_program *program, uint64_t *fence,
                         opdock_error *error) {
    pthread_mutex_lock(&lock);
    if (queued - finished == QUEUE) finish(queued);
    queue[queued++ % QUEUE] = program;
    program->pending++;
    *fence = queued;
    pthread_mutex_unlock(&lock);
    return OPDOCK_OK;
}

static opdock_status wait_for(opdock_device *device, uint64_t fence, double seconds,
                              opdock_error *error) {
    pthread_mutex_lock(&lock);
    if (seconds != 0) finish(fence);
    bool is_over = fence <= finished;
    pthread_mutex_unlock(&lock);
    return is_over ? OPDOCK_OK : opdock_fail(error, OPDOCK_TIMEOUT, "it is still queued");
}

static opdock_status timings(opdock_device *device, opdock_program *program, double *starts,
                             double *stops, opdock_error *error) {
    opdock_steps steps = program->steps;
    for (size_t first = 0, end; first < program->count; first = end) {
        for (end = first + 1; end < program->count; end++) {
            if (steps[end]->group < 0 || steps[end]->group != steps[first]->group) break;
        }
        for (size_t i = first; i < end; i++) {
            starts[i] = program->seconds[first], stops[i] = program->seconds[end];
        }
    }
    return OPDOCK_OK;
}

static opdock_status program_memory(opdock_device *device, opdock_steps steps, size_t count,
                                    int64_t *size, opdock_error *error) {
    for (size_t i = 0; i < count; i++) assert(steps[i]->inputs[0]->value->whole->rank > 0);
    *size = (int64_t)count * STEP_BYTES;
    return OPDOCK_OK;
}

static opdock_status memory_used(opdock_device *device, opdock_program *program, int64_t *size,
                                 opdock_error *error) {
    *size = (int64_t)program->count * STEP_BYTES;
    return OPDOCK_OK;
}

static opdock_status serialize(opdock_device *device, opdock_program *program, const void **data,
                               size_t *size, opdock_error *error) {
    *data = program->code;
    *size = sizeof program->code;
    return OPDOCK_OK;
}

static opdock_status deserialize(opdock_device *device, opdock_steps steps, size_t count,
                                 const void *data, size_t size, opdock_program **program,
                                 opdock_error *error) {
    compile(device, steps, count, program, error);
    assert(size == sizeof(*program)->code && memcmp(data, (*program)->code, size) == 0);
    loaded_programs++;
    return OPDOCK_OK;
}

static opdock_status compile_all_reduce(opdock_device *device, const opdock_region *const *regions,
                                        size_t count, opdock_program **program,
                                        opdock_error *error) {
    if (count > 4) return OPDOCK_DECLINED;
    compile(device, NULL, 0, program, error);
    for (size_t i = 0; i < count; i++) (*program)->regions[i] = *regions[i];
    (*program)->region_count = count;
    (*program)->sums = true;
    return OPDOCK_OK;
}

static opdock_status compile_copy(opdock_device *device, const opdock_region *source,
                                  const opdock_region *target, opdock_program **program,
                                  opdock_error *error) {
    assert(target->device == device && source->device != device);
    compile_all_reduce(device, (const opdock_region *[]){source, target}, 2, program, error);
    (*program)->sums = false;
    return OPDOCK_OK;
}

const opdock_backend *opdock_get_backend(void) {
    static const opdock_backend backend = {
        OPDOCK_BACKEND_HEADER,
        .wants_values = true,
        .device_count = device_count,
        .describe = describe,
        .open = open_device,
        .connect = connect_to,
        .device_info = device_info,
        .close = close_device,
        .allocate = allocate,
        .write = write_buffer,
        .read = read_buffer,
        .buffer_close = close_buffer,
        .supports = supports,
        .compile = compile,
        .run = run,
        .wait = wait_for,
        .program_close = close_program,
        .packing = packing,
        .pack = pack,
        .fuse = fuse,
        .compile_timed = compile,
        .timings = timings,
        .program_memory = program_memory,
        .memory_used = memory_used,
        .serialize = serialize,
        .deserialize = deserialize,
        .compile_copy = compile_copy,
        .compile_all_reduce = compile_all_reduce,
    };
    return &backend;
}
