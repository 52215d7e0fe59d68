// The `cpu` backend of opdock.h. A program is an array of tasks, which runs on a thread pool.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "encoding.h"
#include "os_threads.h"
#include "panels.h"
#include "pool.h"

#if defined(OD_AVX512)
#define INSTRUCTION_SET "avx512"
#elif defined(OD_AVX2)
#define INSTRUCTION_SET "avx2"
#elif defined(OD_NEON)
#define INSTRUCTION_SET "neon"
#else
#define INSTRUCTION_SET "portable"
#endif

#ifdef OD_EMULATED
#define DRIVER "emulated_" INSTRUCTION_SET
#else
#define DRIVER INSTRUCTION_SET
#endif

enum { MAX_THREADS = 1024 };

struct opdock_device {
    int32_t threads;
    od_pool *pool;   // It starts with the first run.
    int64_t process; // The one that started it. A forked child has none of its threads.
};

struct opdock_program {
    od_tasks encoded;
    size_t steps;
    bool is_timed;
    double seconds[]; // If it is timed, when each step started, and then when the last stopped.
};

static opdock_status out_of_memory(opdock_error *error) {
    return opdock_fail(error, OPDOCK_OUT_OF_MEMORY, "the host's memory has run out");
}

static opdock_status describe(size_t index, opdock_device_info *info, opdock_error *error) {
    (void)index, (void)error;
    strcpy(info->description, "C kernels on a thread pool");
    strcpy(info->driver, DRIVER);
    info->kind = OPDOCK_DEVICE_CPU;
    info->alignment = CACHE_LINE;
    info->shares_host_memory = info->deterministic = info->batch_invariant = true;
    return OPDOCK_OK;
}

static opdock_status open_device(size_t index, const opdock_options *options,
                                 opdock_device **device, opdock_error *error) {
    (void)index;
    if (options->threads > MAX_THREADS) {
        return opdock_fail(error, OPDOCK_INVALID_INPUT, "it takes at most %d threads, not %" PRId64,
                           MAX_THREADS, options->threads);
    }
    if (!(*device = calloc(1, sizeof **device))) return out_of_memory(error);
    (*device)->threads = (int32_t)max64(1, options->threads);
    return OPDOCK_OK;
}

static bool has_pool(const opdock_device *device) {
    return device->pool && device->process == os_process();
}

static opdock_status start_pool(opdock_device *device, opdock_error *error) {
    if (has_pool(device)) return OPDOCK_OK;
    device->process = os_process();
    if ((device->pool = od_pool_open(device->threads))) return OPDOCK_OK;
    return opdock_fail(error, OPDOCK_DEVICE_ERROR, "cannot start %d threads", device->threads);
}

static void close_device(opdock_device *device) {
    if (has_pool(device)) od_pool_close(device->pool);
    free(device);
}

// ---- Planning -----------------------------------------------------------------------------------

static bool has_type(int32_t type) { return OD_IS_PLAIN(type) || is_block_type(type); }

// The first type among its tables and inputs that no kernel reads, or -1.
static int32_t missing_type(const opdock_step *step) {
    for (size_t i = 0; i < step->table_count + step->input_count; i++) {
        const opdock_view *view = i < step->table_count ? step->tables[i]->segments[0]
                                                        : step->inputs[i - step->table_count];
        if (!has_type(view->type)) return view->type;
    }
    return -1;
}

static opdock_status supports(opdock_device *device, const opdock_step *step,
                              opdock_support *support, opdock_error *error) {
    if (!od_kernel_of(step->op))
        return opdock_fail(error, OPDOCK_DECLINED, "it has no such kernel");
    int32_t type = missing_type(step);
    if (type >= 0) {
        return opdock_fail(error, OPDOCK_DECLINED, "it has no kernel for %s",
                           opdock_type_name(type));
    }
    if (od_uses_int8(step)) {
        support->precision->kind = OPDOCK_FORMAT_INT8;
        support->precision->block = BLOCK;
    }
    support->workspace = od_workspace(step, device->threads);
    return support->workspace < 0 ? out_of_memory(error) : OPDOCK_OK;
}

static bool is_read_as_panels(const opdock_step *step, const opdock_view *weight) {
    switch (step->op) {
    case OPDOCK_OP_MATMUL: return weight == step->inputs[1] && weight->rank == 2;
    case OPDOCK_OP_MATMUL_EXPERTS: return weight != step->inputs[0] && weight->rank == 3;
    // Gathering from panels too lets tied embeddings be stored once.
    case OPDOCK_OP_GATHER_ROWS: return weight->rank == 2;
    default: return false;
    }
}

static opdock_status packing(opdock_device *device, const opdock_step *step,
                             const opdock_view *weight, opdock_packing *packing,
                             opdock_error *error) {
    (void)device, (void)error;
    if (!is_read_as_panels(step, weight) || !has_type(weight->type) || weight->type == OD_i32) {
        return OPDOCK_DECLINED;
    }
    const int64_t *matrix = weight->shape + weight->rank - 2;
    int64_t matrices = weight->rank == 3 ? weight->shape[0] : 1;
    strcpy(packing->name, "panels");
    packing->size = matrices * od_packed_bytes(weight->type, matrix[0], matrix[1]);
    return OPDOCK_OK;
}

static opdock_status pack(opdock_device *device, const void *data, const opdock_view *target,
                          opdock_error *error) {
    od_task task = od_pack_task(data, target, device->threads);
    opdock_status status = start_pool(device, error);
    if (status == OPDOCK_OK) od_run(device->pool, &task, 1);
    return status;
}

static bool are_equal(const opdock_view *a, const opdock_view *b) {
    bool equal = a->buffer_id == b->buffer_id && a->offset == b->offset && a->type == b->type &&
                 a->rank == b->rank;
    for (int axis = 0; equal && axis < a->rank; axis++) {
        equal = a->shape[axis] == b->shape[axis] && a->byte_strides[axis] == b->byte_strides[axis];
    }
    return equal;
}

static int64_t expert_count(const opdock_step *step) {
    int64_t count = 0;
    for (size_t i = 0; step->table_count && i < step->tables[0]->segment_count; i++) {
        count += step->tables[0]->segments[i]->shape[0];
    }
    return count;
}

// Whether two int8 matmuls have the same activations, which are then quantized and routed once.
static bool share_activations(const opdock_step *a, const opdock_step *b) {
    if (a->op != b->op || !od_uses_int8(a) || !od_uses_int8(b)) return false;
    for (size_t i = 0; i < (a->op == OPDOCK_OP_MATMUL ? 1 : a->input_count); i++) {
        int64_t buffer = a->inputs[i]->buffer_id;
        if (!are_equal(a->inputs[i], b->inputs[i])) return false;
        if (a->outputs[0]->buffer_id == buffer || b->outputs[0]->buffer_id == buffer) return false;
    }
    return expert_count(a) == expert_count(b);
}

static opdock_status fuse(opdock_device *device, opdock_steps steps, size_t count, bool *joined,
                          opdock_error *error) {
    (void)device, (void)error;
    for (size_t i = 1; i < count; i++) joined[i] = share_activations(steps[i - 1], steps[i]);
    return OPDOCK_OK;
}

// ---- Programs -----------------------------------------------------------------------------------

static void close_program(opdock_device *device, opdock_program *program) {
    (void)device;
    od_free_tasks(&program->encoded);
    free(program);
}

static opdock_status compile(opdock_device *device, opdock_steps steps, size_t count,
                             opdock_program **program, opdock_error *error) {
    if (!(*program = calloc(1, sizeof **program + (count + 1) * sizeof(double)))) {
        return out_of_memory(error);
    }
    (*program)->steps = count;
    if (od_encode(&(*program)->encoded, steps, count, device->threads)) return OPDOCK_OK;
    close_program(device, *program);
    return out_of_memory(error);
}

static opdock_status compile_timed(opdock_device *device, opdock_steps steps, size_t count,
                                   opdock_program **program, opdock_error *error) {
    opdock_status status = compile(device, steps, count, program, error);
    if (status == OPDOCK_OK) (*program)->is_timed = true;
    return status;
}

// Steps that would have shared a wave take turns, so that each has a time of its own.
static void run_timed(od_pool *pool, opdock_program *program) {
    const int64_t *starts = program->encoded.starts;
    program->seconds[0] = os_seconds();
    for (size_t i = 0; i < program->steps; i++) {
        od_run(pool, program->encoded.tasks + starts[i], starts[i + 1] - starts[i]);
        program->seconds[i + 1] = os_seconds();
    }
}

static opdock_status run(opdock_device *device, opdock_program *program, uint64_t *fence,
                         opdock_error *error) {
    (void)fence;
    opdock_status status = start_pool(device, error);
    if (status != OPDOCK_OK) return status;
    if (program->is_timed) {
        run_timed(device->pool, program);
    } else {
        od_run(device->pool, program->encoded.tasks, program->encoded.count);
    }
    return OPDOCK_OK;
}

static opdock_status timings(opdock_device *device, opdock_program *program, double *starts,
                             double *stops, opdock_error *error) {
    (void)device, (void)error;
    for (size_t i = 0; i < program->steps; i++) {
        starts[i] = program->seconds[i];
        stops[i] = program->seconds[i + 1];
    }
    return OPDOCK_OK;
}

const opdock_backend *opdock_get_backend(void) {
    static const opdock_backend backend = {
        OPDOCK_BACKEND_HEADER,
        .describe = describe,
        .open = open_device,
        .close = close_device,
        .supports = supports,
        .compile = compile,
        .run = run,
        .program_close = close_program,
        .packing = packing,
        .pack = pack,
        .fuse = fuse,
        .compile_timed = compile_timed,
        .timings = timings,
    };
    return &backend;
}
