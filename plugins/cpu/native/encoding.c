#include "encoding.h"

#include <stdlib.h>

const od_kernel *od_kernel_of(int32_t op) {
    static const od_kernel *const kernels[OPDOCK_OP_COUNT] = {
        [OPDOCK_OP_COPY] = &od_copy,
        [OPDOCK_OP_GATHER_ROWS] = &od_gather_rows,
        [OPDOCK_OP_SCATTER_ROWS] = &od_scatter_rows,
        [OPDOCK_OP_UNARY] = &od_unary,
        [OPDOCK_OP_BINARY] = &od_binary,
        [OPDOCK_OP_WHERE] = &od_where,
        [OPDOCK_OP_REDUCE] = &od_reduce,
        [OPDOCK_OP_MATMUL] = &od_matmul,
        [OPDOCK_OP_TOP_K] = &od_top_k,
        [OPDOCK_OP_RMS_NORM] = &od_rms_norm,
        [OPDOCK_OP_LAYER_NORM] = &od_layer_norm,
        [OPDOCK_OP_SOFTMAX] = &od_softmax,
        [OPDOCK_OP_GLU] = &od_glu,
        [OPDOCK_OP_ROPE] = &od_rope,
        [OPDOCK_OP_ATTENTION] = &od_attention,
        [OPDOCK_OP_MATMUL_EXPERTS] = &od_matmul_experts,
        [OPDOCK_OP_CAUSAL_CONV1D] = &od_causal_conv1d,
        [OPDOCK_OP_GATED_DELTA] = &od_gated_delta,
    };
    return kernels[op];
}

bool od_uses_int8(const opdock_step *step) {
    if (step->op == OPDOCK_OP_MATMUL) return !OD_IS_PLAIN(step->inputs[1]->type);
    return step->op == OPDOCK_OP_MATMUL_EXPERTS && !OD_IS_PLAIN(step->tables[0]->segments[0]->type);
}

// ---- One step -----------------------------------------------------------------------------------

static od_view padded(const opdock_view *view, bool with_heads) {
    od_view v = {view->data, {1, 1, 1, 1}, {0}, view->type, view->packing != NULL};
    for (int axis = 0; axis < view->rank; axis++) {
        // To the row kernels, a table without heads has one.
        int to = with_heads && view->rank == 2 && axis == 0 ? 1 : axis + 4 - view->rank;
        v.shape[to] = view->shape[axis];
        v.stride[to] = view->byte_strides[axis];
    }
    return v;
}

static size_t segment_count(const opdock_step *step) {
    size_t count = 0;
    for (size_t i = 0; i < step->table_count; i++) count += step->tables[i]->segment_count;
    return count;
}

// The task with another kernel, and with the fields that follow from the shapes. It reads no data.
static od_task with_kernel(od_task task, const od_kernel *kernel) {
    task.kernel = kernel;
    task.chunks = kernel->chunks(&task);
    task.rounds = kernel->rounds ? kernel->rounds(&task) : 1;
    task.scratch_bytes = kernel->scratch ? round_up(kernel->scratch(&task), CACHE_LINE) : 0;
    task.prepared_bytes = kernel->prepared ? kernel->prepared(&task) : 0;
    return task;
}

// A step's operands and attributes, with no kernel yet. Its tables go in `segments`.
static od_task operands_of(const opdock_step *step, int32_t threads, od_view *segments) {
    const opdock_attrs *attrs = step->attrs;
    od_task task = {.threads = threads,
                    .kind = attrs->kind | attrs->pairs | attrs->heads, // An op has at most one.
                    .page_size = (int32_t)attrs->page_size,
                    .eps = attrs->eps,
                    .scale = attrs->scale,
                    .softcap = attrs->softcap};
    bool by_rows = step->op == OPDOCK_OP_GATHER_ROWS || step->op == OPDOCK_OP_SCATTER_ROWS;
    for (size_t i = 0; i < step->table_count; i++) {
        const opdock_table *table = step->tables[i];
        task.tables[i] = (od_table){segments, (int64_t)table->segment_count};
        for (size_t j = 0; j < table->segment_count; j++) {
            *segments++ = padded(table->segments[j], by_rows);
        }
    }
    for (size_t i = 0; i < step->input_count; i++) task.in[i] = padded(step->inputs[i], by_rows);
    for (size_t i = 0; i < step->output_count; i++) task.out[i] = padded(step->outputs[i], by_rows);
    // A row that all of a token's experts read is one row.
    if (step->op == OPDOCK_OP_MATMUL_EXPERTS && task.in[0].stride[2] == 0) task.in[0].shape[2] = 1;
    return task;
}

enum { MOST_PRELUDES = 2 };

// The kernels that fill a step's workspace before it starts. None waits for another.
static int preludes_of(const opdock_step *step, const od_kernel *preludes[MOST_PRELUDES]) {
    int count = 0;
    if (step->op == OPDOCK_OP_ATTENTION) preludes[count++] = &od_attend_tiles;
    if (od_uses_int8(step)) preludes[count++] = &od_quantize;
    if (step->op == OPDOCK_OP_MATMUL_EXPERTS) preludes[count++] = &od_route;
    return count;
}

int64_t od_workspace(const opdock_step *step, int32_t threads) {
    od_view *segments = calloc(segment_count(step) + 1, sizeof *segments);
    if (!segments) return -1;
    od_task task = with_kernel(operands_of(step, threads, segments), od_kernel_of(step->op));
    free(segments);
    return task.prepared_bytes + threads * task.scratch_bytes;
}

od_task od_pack_task(const void *data, const opdock_view *target, int32_t threads) {
    od_task task = {.in = {padded(target, false)}, .out = {padded(target, false)}};
    task.in[0].data = (char *)data;
    task.in[0].packed = false;
    task.threads = threads;
    return with_kernel(task, &od_pack);
}

// ---- Barriers -----------------------------------------------------------------------------------

// A wave ends once it has this many accesses, so that the time to find barriers is linear.
enum { MOST_ACCESSES = 256 };

typedef struct {
    const opdock_view *view;
    bool writes;
} view_access;

// What the steps since the last barrier read and write.
typedef struct {
    view_access accesses[MOST_ACCESSES];
    int count;
} wave;

static bool races(wave *w, view_access next) {
    const opdock_view *a = next.view;
    for (int i = 0; i < w->count && a->size; i++) {
        const opdock_view *b = w->accesses[i].view;
        bool meet = a->buffer_id == b->buffer_id && a->offset < b->offset + b->size &&
                    b->offset < a->offset + a->size;
        if (meet && (next.writes || w->accesses[i].writes)) return true;
    }
    return false;
}

static bool record(wave *w, view_access next) {
    if (next.view->size && w->count < MOST_ACCESSES) w->accesses[w->count++] = next;
    return false;
}

// Whether `visit` is true of any access of the step. It reads the workspace of its `source`.
static bool any_access(wave *w, const opdock_step *step, const opdock_step *source,
                       bool visit(wave *, view_access)) {
    bool any = false;
    for (size_t i = 0; i < step->table_count; i++) {
        const opdock_table *table = step->tables[i];
        for (size_t j = 0; j < table->segment_count; j++) {
            any |= visit(w, (view_access){table->segments[j], table->is_written});
        }
    }
    for (size_t i = 0; i < step->input_count; i++) {
        any |= visit(w, (view_access){step->inputs[i], false});
    }
    for (size_t i = 0; i < step->output_count; i++) {
        any |= visit(w, (view_access){step->outputs[i], true});
    }
    if (source->workspace) any |= visit(w, (view_access){source->workspace, source == step});
    return any;
}

// Adds a step to the wave, or starts the next wave with it, and then gives true.
static bool needs_barrier(wave *w, const opdock_step *step, const opdock_step *source) {
    bool needed = w->count == MOST_ACCESSES || any_access(w, step, source, races);
    if (needed) w->count = 0;
    any_access(w, step, source, record);
    return needed;
}

// ---- A program ----------------------------------------------------------------------------------

static bool reserve(od_tasks *encoded, int64_t more) {
    if (encoded->count + more <= encoded->capacity) return true;
    int64_t capacity = max64(encoded->count + more, encoded->capacity * 3 / 2);
    od_task *tasks = realloc(encoded->tasks, (size_t)capacity * sizeof *tasks);
    if (!tasks) return false;
    encoded->tasks = tasks;
    encoded->capacity = capacity;
    return true;
}

// The later matmuls of a group run no preludes: they read what those of its first, `source`, wrote.
static bool append(od_tasks *encoded, const opdock_step *step, const opdock_step *source,
                   od_task operands, bool barrier) {
    const od_task op_task = with_kernel(operands, od_kernel_of(step->op));
    const od_kernel *preludes[MOST_PRELUDES];
    int count = source == step && op_task.prepared_bytes ? preludes_of(step, preludes) : 0;
    if (!reserve(encoded, (count + 1) * max64(1, op_task.rounds))) return false;
    for (int32_t round = 0; round < max64(1, op_task.rounds); round++) {
        for (int i = 0; i <= count; i++) {
            od_task *task = &encoded->tasks[encoded->count++];
            *task = i < count ? with_kernel(operands, preludes[i]) : op_task;
            task->round = round;
            task->barrier = round || (i ? i == count : barrier);
            if (source->workspace) {
                task->prepared = source->workspace->data;
                task->scratch = task->prepared + op_task.prepared_bytes;
            }
        }
    }
    return true;
}

bool od_encode(od_tasks *encoded, opdock_steps steps, size_t count, int32_t threads) {
    size_t segments = 0;
    for (size_t i = 0; i < count; i++) segments += segment_count(steps[i]);
    *encoded = (od_tasks){.starts = calloc(count + 1, sizeof(int64_t)),
                          .segments = calloc(segments + 1, sizeof(od_view))};
    if (!encoded->starts || !encoded->segments || !reserve(encoded, (int64_t)count + 1)) {
        return false;
    }
    wave w = {.count = 0};
    od_view *next_segment = encoded->segments;
    const opdock_step *source = NULL;
    for (size_t i = 0; i < count; i++) {
        const opdock_step *step = steps[i];
        if (!source || step->group < 0 || step->group != source->group) source = step;
        od_task operands = operands_of(step, threads, next_segment);
        next_segment += segment_count(step);
        if (!append(encoded, step, source, operands, needs_barrier(&w, step, source))) return false;
        encoded->starts[i + 1] = encoded->count;
    }
    return true;
}

void od_free_tasks(od_tasks *encoded) {
    free(encoded->tasks);
    free(encoded->starts);
    free(encoded->segments);
}
