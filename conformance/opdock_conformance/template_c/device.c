// The `example` device: its limits, its memory and its programs. opdock.h says what each function
// must do, and has the optional ones.
#include <stdlib.h>

#include "kernels.h"
#include "redzones.h"
#include "rows.h"

// On real hardware this is a context and a queue.
struct opdock_device {
    uint64_t runs;
};

// On real hardware this is a command buffer or a captured graph.
struct opdock_program {
    opdock_steps steps; // opdock keeps them until the program is closed.
    size_t count;
};

static opdock_status out_of_memory(opdock_error *error, size_t size) {
    return opdock_fail(error, OPDOCK_OUT_OF_MEMORY, "cannot allocate %zu bytes", size);
}

// Load a driver here, and give OPDOCK_UNAVAILABLE with the reason if there is none.
static opdock_status describe(size_t index, opdock_device_info *info, opdock_error *error) {
    snprintf(info->description, sizeof info->description, "the primitives in C");
    info->kind = OPDOCK_DEVICE_SOFTWARE; // Never picked unasked. A real one is a GPU or integrated.
    info->shares_host_memory = true;     // So opdock fills in the total and the free memory.
    info->alignment = 64;
    info->deterministic = true;
    return OPDOCK_OK;
}

static opdock_status open_device(size_t index, const opdock_options *options,
                                 opdock_device **device, opdock_error *error) {
    *device = calloc(1, sizeof **device);
    return *device ? OPDOCK_OK : out_of_memory(error, sizeof **device);
}

static void close_device(opdock_device *device) { free(device); }

// ---- Memory -------------------------------------------------------------------------------------

static opdock_status allocate(opdock_device *device, size_t size, opdock_purpose purpose,
                              opdock_buffer **buffer, opdock_error *error) {
    if (!(*buffer = malloc(sizeof **buffer))) return out_of_memory(error, size);
    **buffer = (opdock_buffer){malloc(size), size};
    if ((*buffer)->bytes) return OPDOCK_OK;
    free(*buffer);
    return out_of_memory(error, size);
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
    free(buffer->bytes);
    free(buffer);
}

// ---- Programs -----------------------------------------------------------------------------------

// The first of these views whose type `get` and `set` lack, or null.
static const opdock_view *unreadable(const opdock_view *const *views, size_t count) {
    for (size_t i = 0; i < count; i++) {
        int32_t type = views[i]->type;
        if (type != OPDOCK_TYPE_F32 && type != OPDOCK_TYPE_F16 && type != OPDOCK_TYPE_I32) {
            return views[i];
        }
    }
    return NULL;
}

// Weights of a type that it declines arrive converted to f32.
static opdock_status supports(opdock_device *device, const opdock_step *step,
                              opdock_support *support, opdock_error *error) {
    const kernel *found = &KERNELS[step->op];
    if (!found->run) return opdock_fail(error, OPDOCK_DECLINED, "it has no such kernel");
    const opdock_view *view = unreadable(step->inputs, step->input_count);
    if (!view) view = unreadable(step->outputs, step->output_count);
    for (size_t i = 0; !view && i < step->table_count; i++) {
        view = unreadable(step->tables[i]->segments, step->tables[i]->segment_count);
    }
    if (view) {
        return opdock_fail(error, OPDOCK_DECLINED, "it has no %s", opdock_type_name(view->type));
    }
    if (found->workspace) support->workspace = found->workspace(step);
    return OPDOCK_OK;
}

static opdock_status compile(opdock_device *device, opdock_steps steps, size_t count,
                             opdock_program **program, opdock_error *error) {
    if (!(*program = malloc(sizeof **program))) return out_of_memory(error, sizeof **program);
    **program = (opdock_program){steps, count};
    return OPDOCK_OK;
}

// The run is over when this returns. A device that queues its work also gives `wait`.
static opdock_status run(opdock_device *device, opdock_program *program, uint64_t *fence,
                         opdock_error *error) {
    for (size_t i = 0; i < program->count; i++) {
        const opdock_step *step = program->steps[i];
        add_redzones(step);
        KERNELS[step->op].run(step);
        remove_redzones(step);
    }
    *fence = ++device->runs;
    return OPDOCK_OK;
}

static void close_program(opdock_device *device, opdock_program *program) { free(program); }

const opdock_backend *opdock_get_backend(void) {
    static const opdock_backend backend = {
        OPDOCK_BACKEND_HEADER,
        .describe = describe,
        .open = open_device,
        .close = close_device,
        .allocate = allocate,
        .write = write_buffer,
        .read = read_buffer,
        .buffer_close = close_buffer,
        .supports = supports,
        .compile = compile,
        .run = run,
        .program_close = close_program,
    };
    return &backend;
}
