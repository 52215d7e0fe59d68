// opdock's backend interface, for C11 and C++11. It is the interface of `opdock.backend`, and
// opdock's docs/backends.md has the contract of both. Copy this file into your project.
//
// A backend is a shared library that defines opdock_get_backend. It links with nothing of opdock's.
//
// Versions   A library works with the opdock whose header it was built on, and with every later
//            1.x. It is never sent an op, attribute, kind or type that its header lacks. Ids never
//            change. A struct grows only at its end, and `struct_size` is its size as its owner
//            knows it. opdock owns every struct but opdock_backend, and hands over each that you
//            fill with zeros in it, which are the defaults.
// Errors     A function returns OPDOCK_OK, or else a status with a message: see opdock_fail. It
//            then hands over nothing. It must not abort, exit or let a C++ exception out.
// Ownership  A pointer that opdock passes is valid until the call returns, unless the function says
//            otherwise. opdock closes each handle once: a program before its buffers, and both
//            before their device. It need not close them when the process ends.
// Threads    Each function says which of these holds. None runs with Python's GIL.
//            [backend]  It overlaps no other such call to this library.
//            [device]   It overlaps no other such call about the same device.
//            Any other two calls may overlap, and each may come from another thread.
#ifndef OPDOCK_H
#define OPDOCK_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

// clang-format off
// The generated part starts here.
// opdock's framework/generate_headers.py writes it from the declarations in Python.

#define OPDOCK_MAJOR 1
#define OPDOCK_MINOR 1
#define OPDOCK_MAX_RANK 4

// ---- Types, ops and attributes ------------------------------------------------------------------

// X(NAME, name, id, values in a block, bytes in a block). The ids are ggml's, as GGUF stores them.
#define OPDOCK_TYPES(X) \
    X(F32, f32, 0, 1, 4) \
    X(F16, f16, 1, 1, 2) \
    X(Q4_0, q4_0, 2, 32, 18) \
    X(Q4_1, q4_1, 3, 32, 20) \
    X(Q5_0, q5_0, 6, 32, 22) \
    X(Q5_1, q5_1, 7, 32, 24) \
    X(Q8_0, q8_0, 8, 32, 34) \
    X(Q2_K, q2_k, 10, 256, 84) \
    X(Q3_K, q3_k, 11, 256, 110) \
    X(Q4_K, q4_k, 12, 256, 144) \
    X(Q5_K, q5_k, 13, 256, 176) \
    X(Q6_K, q6_k, 14, 256, 210) \
    X(IQ2_XXS, iq2_xxs, 16, 256, 66) \
    X(IQ2_XS, iq2_xs, 17, 256, 74) \
    X(IQ3_XXS, iq3_xxs, 18, 256, 98) \
    X(IQ1_S, iq1_s, 19, 256, 50) \
    X(IQ4_NL, iq4_nl, 20, 32, 18) \
    X(IQ3_S, iq3_s, 21, 256, 110) \
    X(IQ2_S, iq2_s, 22, 256, 82) \
    X(IQ4_XS, iq4_xs, 23, 256, 136) \
    X(I32, i32, 26, 1, 4) \
    X(IQ1_M, iq1_m, 29, 256, 56) \
    X(BF16, bf16, 30, 1, 2) \
    X(TQ1_0, tq1_0, 34, 256, 54) \
    X(TQ2_0, tq2_0, 35, 256, 66) \
    X(MXFP4, mxfp4, 39, 32, 17) \
    X(NVFP4, nvfp4, 40, 64, 36)

#define OPDOCK_TYPE_ID(NAME, name, id, block, bytes) OPDOCK_TYPE_##NAME = id,
typedef enum opdock_type { OPDOCK_TYPES(OPDOCK_TYPE_ID) } opdock_type;

#define OPDOCK_TYPE_CASE(NAME, name, id, block, bytes) case id: return #name;
static inline const char *opdock_type_name(int32_t type) {
    switch (type) { OPDOCK_TYPES(OPDOCK_TYPE_CASE) }
    return "an unknown type";
}

// A backend runs every primitive on f32, f16 and i32. A fused op is optional. Each definition is in
// NumPy's notation, and is followed by the step's operands in their order.
typedef enum opdock_op {
    // An op of another package, with a dotted `op_name` and `named_attrs`.
    OPDOCK_OP_OTHER = 0,

    // `out = x`, between any layouts.
    // Casts go from any float or block type to any float type, and from i32 to f32.
    // Primitive. Inputs: x; outputs: out.
    OPDOCK_OP_COPY = 1,

    // `out[i] = table[ids[i]]`, or zeros where the id is out of range.
    // table: any type [R, C] or [R, H, C]; ids: i32 [N]; out: f32, or i32 from an i32 table.
    // Primitive. Tables: table; inputs: ids; outputs: out.
    OPDOCK_OP_GATHER_ROWS = 2,

    // `table[ids[i]] = rows[i]`, in place. An id out of range writes nothing.
    // table: a float type, q8_0, q4_0 or i32, [R, C] or [R, H, C]; ids: i32 [N]; rows: f32, or i32
    // for an i32 table. Where ids repeat, that row's bytes come from any of their rows.
    // A q8_0 block's scale is its largest magnitude over 127, and a q4_0 block's is its value of
    // largest magnitude over -8. Each value takes the nearest quant. So rows that were gathered
    // from such a table are stored unchanged. A scale past the largest f16 gives any values in its
    // block.
    // Primitive. Tables: table; inputs: ids, rows.
    OPDOCK_OP_SCATTER_ROWS = 3,

    // `out = kind(x)` on f32. `gelu` is the tanh form.
    // Primitive. Inputs: x; outputs: out; attributes: kind. `kind` is one of NEG, ABS, RELU, SQRT,
    // RSQRT, EXP, LOG, TANH, SIGMOID, SILU, GELU, SOFTPLUS, ERF. `out` may be the same memory as
    // `x`.
    OPDOCK_OP_UNARY = 4,

    // `out = kind(a, b)` on two f32 or two i32 operands.
    // Comparisons give i32 zeros and ones, and are exact in any precision. Integers wrap around and
    // have no `div`.
    // Primitive. Inputs: a, b; outputs: out; attributes: kind. `kind` is one of ADD, SUB, MUL, DIV,
    // MAX, MIN, EQ, LT, LE. `out` may be the same memory as `a` or `b`.
    OPDOCK_OP_BINARY = 5,

    // `out = a` where the i32 `condition` is not zero, else `b`. The other value may be NaN.
    // Primitive. Inputs: condition, a, b; outputs: out. `out` may be the same memory as `condition`
    // or `a` or `b`.
    OPDOCK_OP_WHERE = 6,

    // The `sum` or `max` of each row: f32 [..., N] to [..., 1]. An empty row gives 0 or -inf.
    // Primitive. Inputs: x; outputs: out; attributes: kind. `kind` is one of SUM, MAX.
    OPDOCK_OP_REDUCE = 7,

    // `out = a @ b.mT`: f32 [..., M, K] by [..., N, K] of any float or block type, to [..., M, N].
    // The builder broadcasts the batch axes, so devices see equal ones, perhaps with zero strides.
    // Primitive. Inputs: a, b; outputs: out.
    OPDOCK_OP_MATMUL = 8,

    // The `k` largest of each row of f32 [..., N], in falling order, and their i32 indices.
    // Ties go to the lower index. NaN counts as -inf.
    // Primitive. Inputs: x; outputs: values, indices; attributes: k.
    OPDOCK_OP_TOP_K = 9,

    // `out = x / sqrt(mean(x^2) + eps) * weight` along the last axis of f32 [..., N].
    // weight: f32 [N]. Without one, devices see a broadcast 1.
    // Fused. Inputs: x, weight; outputs: out; attributes: eps. `out` may be the same memory as `x`.
    OPDOCK_OP_RMS_NORM = 10,

    // `out = rms_norm(x - mean(x), weight) + bias` along the last axis of f32 [..., N].
    // weight, bias: f32 [N]. Without them, devices see a broadcast 1 and 0.
    // The variance is of the centred values. `mean(x^2) - mean(x)^2` cancels, and is past the
    // bound.
    // Fused. Inputs: x, weight, bias; outputs: out; attributes: eps. `out` may be the same memory
    // as `x`.
    OPDOCK_OP_LAYER_NORM = 11,

    // Softmax along the last axis of f32 [..., N]. -inf masks; a wholly masked row gives zeros.
    // Subtract the maximum before scaling by log2(e). The other order cancels, and is past the
    // bound.
    // Fused. Inputs: x; outputs: out. `out` may be the same memory as `x`.
    OPDOCK_OP_SOFTMAX = 12,

    // `out = kind(gate) * up`, on f32 operands of one shape.
    // Fused. Inputs: gate, up; outputs: out; attributes: kind. `kind` is one of SILU, GELU,
    // SIGMOID, RELU. `out` may be the same memory as `gate` or `up`.
    OPDOCK_OP_GLU = 13,

    // Rotate pairs within each head: `(a, b)` becomes `(a cos - b sin, a sin + b cos)`.
    // x: f32 [T, H, D]; cos, sin: f32 [T, R] with 2R <= D. Pair i is `(2i, 2i + 1)` if `pairs` is
    // `adjacent`, and `(i, i + R)` if it is `halves`. Elements from 2R on are copied. The angles
    // are data, so every frequency scaling is this one op, and no kernel takes the sine of a large
    // number.
    // Fused. Inputs: x, cos, sin; outputs: out; attributes: pairs. `pairs` is one of ADJACENT,
    // HALVES. `out` may be the same memory as `x`.
    OPDOCK_OP_ROPE = 14,

    // `out[t, h] = softmax(scale * K q[t, h]) V`, over the positions that query `t` sees.
    // keys: table [cells, G, D]; values: table [cells, G, E], segmented alike, in whole pages, each
    // of a float type, q8_0 or q4_0
    // q: f32 [T, H, D], where head `h` reads KV head `h // (H / G)`; out: f32 [T, H, E]
    // pages: i32 [S, P]. Position `p` of sequence `s` is cell `p % page_size` of page `pages[s, p
    // // page_size]`, and page `n` starts at cell `n * page_size`.
    // spans: i32 [T, 3], as `(s, start, stop)`. The query sees positions `start <= p < stop` of
    // `s`.
    // sinks: f32 [H], which a step has only if the call gives it
    // Spans are the whole mask: causal attention stops after the query's own position, a sliding
    // window raises `start`, and a bidirectional run shares one `stop`. A sequence, position or
    // page out of range is masked, and a query that sees no cell gives zeros. A cell that is masked
    // for a query may hold anything, even if another query of the step sees it. So a zero weight
    // does not mask it, since zero times NaN is NaN.
    // With a `softcap` c other than 0, each scaled score x becomes `c * tanh(x / c)`.
    // A head's sink is one more score in the softmax of each of its queries. It is neither scaled
    // nor capped, and its value is zeros. A device that lacks sinks must decline a step with four
    // inputs.
    // Fused. Tables: keys, values; inputs: q, pages, spans, sinks; outputs: out; attributes:
    // page_size, scale, softcap.
    OPDOCK_OP_ATTENTION = 15,

    // `out[t, s] = experts[ids[t, s]] @ a[t, s]`, or zeros where the id is out of range.
    // experts: table [E, N, K] of any float or block type
    // a: f32 [T, S, K], or [T, 1, K] for one row that all of a token's experts read
    // ids: i32 [T, S], which may repeat within a token; out: f32 [T, S, N]
    // Fused. Tables: experts; inputs: a, ids; outputs: out.
    OPDOCK_OP_MATMUL_EXPERTS = 16,

    // `out[t, c]` is `weight[c]` dotted with channel c of the last W inputs, oldest first.
    // states: f32 table [slots, W - 1, C], each the W - 1 inputs before the next, oldest first
    // x, out: f32 [T, C]; weight: f32 [C, W]
    // slots: i32 [T, 2], as `(source, target)`. A source of -1 continues from the token before. Any
    // other starts a run of tokens, from that slot of the table or, out of range, from zeros. The
    // state after the token is stored in its target, if that is in range.
    // So a snapshot, or the dropping of a rejected draft, is a choice of slots. The targets in
    // range must differ, and none may be the source of another run than its own.
    // Fused. Tables: states; inputs: x, weight, slots; outputs: out.
    OPDOCK_OP_CAUSAL_CONV1D = 17,

    // The gated delta rule, token by token, with a state S [D, E] for each value head.
    // `S *= exp(decay)`, then `S += outer(k, beta * (v - k @ S))`, and `out = q @ S`. Value head
    // `h` reads key head `h // (H / G)` if `heads` is `grouped`, and `h % G` if it is
    // `interleaved`.
    // states: f32 table [slots, H * D, E]
    // q, k: f32 [T, G, D]; v, out: f32 [T, H, E]; decay, beta: f32 [T, H]
    // slots: i32 [T, 2], as `(source, target)`. A source of -1 continues from the token before. Any
    // other starts a run of tokens, from that slot of the table or, out of range, from zeros. The
    // state after the token is stored in its target, if that is in range.
    // So a snapshot, or the dropping of a rejected draft, is a choice of slots. The targets in
    // range must differ, and none may be the source of another run than its own.
    // Fused. Tables: states; inputs: q, k, v, decay, beta, slots; outputs: out; attributes: heads.
    // `heads` is one of GROUPED, INTERLEAVED.
    OPDOCK_OP_GATED_DELTA = 18,

    OPDOCK_OP_COUNT
} opdock_op;

// The values of the attributes that choose among named cases.
typedef enum opdock_kind {
    OPDOCK_KIND_NEG = 1,
    OPDOCK_KIND_ABS = 2,
    OPDOCK_KIND_RELU = 3,
    OPDOCK_KIND_SQRT = 4,
    OPDOCK_KIND_RSQRT = 5,
    OPDOCK_KIND_EXP = 6,
    OPDOCK_KIND_LOG = 7,
    OPDOCK_KIND_TANH = 8,
    OPDOCK_KIND_SIGMOID = 9,
    OPDOCK_KIND_SILU = 10,
    OPDOCK_KIND_GELU = 11,
    OPDOCK_KIND_SOFTPLUS = 12,
    OPDOCK_KIND_ADD = 13,
    OPDOCK_KIND_SUB = 14,
    OPDOCK_KIND_MUL = 15,
    OPDOCK_KIND_DIV = 16,
    OPDOCK_KIND_MAX = 17,
    OPDOCK_KIND_MIN = 18,
    OPDOCK_KIND_EQ = 19,
    OPDOCK_KIND_LT = 20,
    OPDOCK_KIND_LE = 21,
    OPDOCK_KIND_SUM = 22,
    OPDOCK_KIND_ADJACENT = 23,
    OPDOCK_KIND_HALVES = 24,
    OPDOCK_KIND_GROUPED = 25,
    OPDOCK_KIND_INTERLEAVED = 26,
    OPDOCK_KIND_ERF = 27,
} opdock_kind;

// A step has the attributes that opdock_op lists for it. The others are 0.
typedef struct opdock_attrs {
    size_t struct_size;
    int32_t kind; // An opdock_kind.
    int64_t k;
    float eps;
    int32_t pairs; // An opdock_kind.
    int64_t page_size;
    float scale;
    float softcap;
    int32_t heads; // An opdock_kind.
} opdock_attrs;

// The functions that a device may declare that it approximates.
typedef enum opdock_function {
    OPDOCK_FUNCTION_RECIPROCAL = 0,
    OPDOCK_FUNCTION_SQRT = 1,
    OPDOCK_FUNCTION_RSQRT = 2,
    OPDOCK_FUNCTION_EXP = 3,
    OPDOCK_FUNCTION_LOG = 4,
    OPDOCK_FUNCTION_TANH = 5,
    OPDOCK_FUNCTION_ERF = 6,
    OPDOCK_FUNCTION_SIGMOID = 7,
    OPDOCK_FUNCTION_SILU = 8,
    OPDOCK_FUNCTION_GELU = 9,
    OPDOCK_FUNCTION_SOFTPLUS = 10,
} opdock_function;

// The generated part ends here.
// clang-format on

// ---- Errors -------------------------------------------------------------------------------------

// Only a [backend] function may say that there is no device, or that the input is wrong.
typedef enum opdock_status {
    OPDOCK_OK,
    OPDOCK_DECLINED,      // The answer "no", from a function that says that it may give it.
    OPDOCK_UNAVAILABLE,   // There is no driver or no device. The message says what is missing.
    OPDOCK_INVALID_INPUT, // A name or an option from the user is wrong.
    OPDOCK_DEVICE_ERROR,  // The device failed to do what it had accepted.
    OPDOCK_OUT_OF_MEMORY,
    OPDOCK_DEVICE_LOST,    // The device is gone, and its buffers with it. They are still closed.
    OPDOCK_TIMEOUT,        // A wait ran out of time, and may be repeated.
    OPDOCK_NOT_CONFIGURED, // As OPDOCK_UNAVAILABLE, until the user sets it up. It draws no warning.
} opdock_status;

typedef struct opdock_error {
    size_t struct_size;
    char message[512]; // In UTF-8, as all text is. Users see it.
} opdock_error;

// Writes the message as printf does, and gives the status back:
//     return opdock_fail(error, OPDOCK_OUT_OF_MEMORY, "cannot allocate %zu bytes", size);
#ifdef __GNUC__
__attribute__((format(printf, 3, 4)))
#endif
static inline opdock_status opdock_fail(opdock_error *error, opdock_status status,
                                        const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return status;
}

// ---- Handles: define these structs as you need them ---------------------------------------------

typedef struct opdock_device opdock_device;   // An open handle on one piece of hardware.
typedef struct opdock_buffer opdock_buffer;   // Flat bytes on a device, undefined until written.
typedef struct opdock_program opdock_program; // Steps that are bound to their buffers.

// ---- What a backend is given --------------------------------------------------------------------

typedef struct opdock_options {
    size_t struct_size;
    int64_t threads; // From `--threads`, or 0 to leave the number to the device.
} opdock_options;

// A hint for where to put a buffer. The host writes inputs before each run, and reads outputs.
typedef enum opdock_purpose {
    OPDOCK_PURPOSE_WEIGHT,
    OPDOCK_PURPOSE_STATE,
    OPDOCK_PURPOSE_SCRATCH,
    OPDOCK_PURPOSE_INPUT,
    OPDOCK_PURPOSE_OUTPUT,
} opdock_purpose;

typedef struct opdock_value opdock_value;

// A strided array in a buffer. Its axes are in NumPy's order, so the last runs along a row.
// Element [i, j] of a view of rank 2 is at byte offset + i * byte_strides[0] + j * byte_strides[1].
//
// Do not assume that it is dense: a stride may be anything from 0, which broadcasts. An offset and
// a stride are multiples of the element's size. An input may have an axis of 0, and its offset and
// strides then mean nothing. In a block type, which has GGUF's layout, `shape` still counts values,
// a row is whole blocks with no gaps, and the last stride goes from one block to the next.
typedef struct opdock_view {
    size_t struct_size;
    // Before memory is planned there are no buffers: these two are null, `buffer_id` tells tensors
    // apart, and the offset is yet to move by a multiple of the alignment.
    opdock_buffer *buffer; // From `allocate`. Null if the backend leaves that to opdock.
    void *data;            // The address of its first element, only if the backend does.
    int64_t buffer_id;     // Within one call, equal for two views just when their buffer is.
    int64_t offset;        // In bytes.
    int64_t size;          // The bytes from `offset` to the end of its last element.
    int32_t type;          // An opdock_type.
    int32_t rank;          // From 1 to OPDOCK_MAX_RANK.
    int64_t shape[OPDOCK_MAX_RANK];
    int64_t byte_strides[OPDOCK_MAX_RANK];
    const char *packing;       // Null, or the name of your own layout, where strides mean nothing.
    const opdock_value *value; // Null, unless the backend sets `wants_values`.
} opdock_view;

// One tensor of a program, of which steps read and write views. It may take the bytes of a value
// that is dead by then. So read all that are `live_in` before storing any that is `live_out`, or
// else store in the order of the steps.
struct opdock_value {
    size_t struct_size;
    const opdock_view *whole; // All of it, as a dense array.
    bool live_in;             // Its memory holds data when a run starts.
    bool live_out;            // It outlives the program. Any other value need never be stored.
    bool constant;            // It is a weight, which is loaded already and never changes.
};

// Rows along the first axis, in segments that are equal but for a last one with fewer rows.
typedef struct opdock_table {
    size_t struct_size;
    const opdock_view *const *segments;
    size_t segment_count; // At least 1.
    bool is_read, is_written;
} opdock_table;

// An attribute of another package's op.
typedef struct opdock_named_attr {
    size_t struct_size;
    const char *name;
    const char *text; // Its value if it is a string, and else null.
    double number;
} opdock_named_attr;

// One call of an op. opdock_op lists each op's operands in order, and they are all always there.
// Inputs come broadcast to the shapes that the op needs. An output either is exactly one of the
// inputs that opdock_op allows it to be, or shares no element with any.
typedef struct opdock_step {
    size_t struct_size;
    int32_t op;     // An opdock_op.
    bool mandatory; // Every device but an accelerator must accept it.
    const char *op_name;
    const char *label; // The weights and state that it touches, by name, for messages.
    const opdock_table *const *tables;
    size_t table_count;
    const opdock_view *const *inputs;
    size_t input_count;
    const opdock_view *const *outputs;
    size_t output_count;
    const opdock_attrs *attrs;
    const opdock_named_attr *const *named_attrs; // Only for OPDOCK_OP_OTHER.
    size_t named_attr_count;
    // At least the bytes that `supports` asked for, undefined when the step starts. It is null if
    // that was 0, as it may be for an empty input.
    const opdock_view *workspace;
    int64_t group; // Equal for the steps of one group from `fuse`, and -1 outside any.
    // With `wants_values`, steps form graphs that run one after another and share no opdock_value.
    // This counts them from 0. A model's program is one graph.
    int64_t graph;
} opdock_step;

// Some bytes, never none, of a buffer of a device of this library.
typedef struct opdock_region {
    size_t struct_size;
    opdock_device *device;
    opdock_buffer *buffer;
    void *data; // As in opdock_view.
    int64_t offset, size;
} opdock_region;

// ---- What it answers with -----------------------------------------------------------------------

// The default device is the best GPU, else the best integrated one, else the best CPU.
typedef enum opdock_device_kind {
    OPDOCK_DEVICE_SOFTWARE,   // An emulator, or work in progress. It is used only when it is named.
    OPDOCK_DEVICE_GPU,        // Any accelerator with memory of its own.
    OPDOCK_DEVICE_INTEGRATED, // One that shares the host's, such as an NPU.
    OPDOCK_DEVICE_CPU,        // It has no driver, and so must still work in a forked child.
} opdock_device_kind;

// What a device says of itself. Sizes are in bytes, and the conformance suite tests its limits.
typedef struct opdock_device_info {
    size_t struct_size;
    char description[256]; // The hardware, as its maker names it.
    char driver[256];      // The software under it, with versions.
    char features[512];    // The optional paths and settings that choose its kernels.
    char hardware_id[64];  // Tells this card from others of the same model, as a PCI address does.
    int32_t kind;          // An opdock_device_kind.
    int32_t priority;      // Among devices of one kind, the highest is the default.
    // With `shares_host_memory`, leave both 0 for the host's figures.
    int64_t total_memory, free_memory;
    int64_t max_buffer; // The largest buffer, at least 64 KiB. 0 is `total_memory`.
    int64_t alignment;  // Required: a multiple of 4. Each tensor starts at such an offset.
    // Asks that a model's steps be padded to one of these numbers of tokens. Zeros are left out.
    int64_t batch_sizes[16];
    bool shares_host_memory;      // Its buffers take the host's memory.
    bool deterministic;           // A step gives the same bits each time.
    bool batch_invariant;         // A row's result has the same bits whatever other rows are there.
    bool accelerator;             // It may decline any step, and needs another device for the rest.
    bool fixed_pools;             // Asks for a model's state whole at load, in few segments.
    bool attention_follows_spans; // Attention costs what its spans hold, whatever its page table.
    bool fast_top_k;              // `top_k` of a row of logits costs less than reading the row.
} opdock_device_info;

typedef enum opdock_format {
    OPDOCK_FORMAT_F32,
    OPDOCK_FORMAT_TF32,
    OPDOCK_FORMAT_F16,
    OPDOCK_FORMAT_BF16,
    OPDOCK_FORMAT_INT8, // Only for the activations of a matmul, in blocks that share a scale.
} opdock_format;

// A step's numerics, from which its error bound is derived. The default is f32 throughout.
// opdock's docs/numerics.md says what each field allows, and gives the ceilings.
typedef struct opdock_precision {
    size_t struct_size;
    int32_t kind;          // The opdock_format that its float operands are rounded to.
    int32_t block;         // For int8, how many activations share a scale: 32, 64, 128 or 256.
    int32_t accumulator;   // That of its sums and other arithmetic: f32, or the same as `kind`.
    int32_t result;        // That which its results are rounded to before they are stored.
    int32_t scale;         // For int8, that of its scales, sums and scaled weights: f32 or f16.
    bool saturates;        // The largest f16 may stand for any larger operand or result.
    bool keeps_subnormals; // A subnormal f16 never becomes zero.
    // By opdock_function: it is off by up to absolute + relative * |value|, as from a table.
    double absolute_error[32], relative_error[32];
} opdock_precision;

typedef struct opdock_support {
    size_t struct_size;
    int64_t workspace;           // Bytes of scratch memory, which opdock allocates for the step.
    opdock_precision *precision; // Fill it in if the step does not compute in f32.
} opdock_support;

// A private layout for one weight. Steps that name the same one share one copy of the weight.
typedef struct opdock_packing {
    size_t struct_size;
    char name[64];
    int64_t size;
} opdock_packing;

// ---- The backend --------------------------------------------------------------------------------

typedef const opdock_step *const *opdock_steps;

// Leave an optional function null to go without it.
typedef struct opdock_backend {
    // Start the initializer with OPDOCK_BACKEND_HEADER, which sets these three.
    size_t struct_size;
    int32_t major, minor;
    // Whether the steps of compile, compile_timed, deserialize and program_memory come with their
    // values, which tell a graph compiler what it need not store.
    bool wants_values;

    // -- Finding devices. Load drivers here, and not when the library is loaded.

    // Optional [backend]. How many devices there are, which users call `name:0`, `name:1` and so
    // on. Give OPDOCK_UNAVAILABLE to say why there are none. Without it there is one, `name`.
    opdock_status (*device_count)(size_t *count, opdock_error *error);
    // Required [backend]. Describes a device, with the memory that is free now. It may be open.
    opdock_status (*describe)(size_t index, opdock_device_info *info, opdock_error *error);
    // Required [backend]. A new handle, which opdock owns until `close`. It may be null. If there
    // can be only one handle at a time, a second is OPDOCK_UNAVAILABLE.
    opdock_status (*open)(size_t index, const opdock_options *options, opdock_device **device,
                          opdock_error *error);
    // Optional [backend]; needs `device_info`. As `open`, for `name:address`, which is too costly
    // to list. A bare name is "". OPDOCK_DECLINED leaves the name to `device_count` and `open`.
    opdock_status (*connect)(const char *address, const opdock_options *options,
                             opdock_device **device, opdock_error *error);
    // Optional [device]. `describe` for an open device, if the handle knows more.
    opdock_status (*device_info)(opdock_device *device, opdock_device_info *info,
                                 opdock_error *error);
    // Optional [device]. Frees the handle.
    void (*close)(opdock_device *device);

    // -- Memory: give all four functions, or none. With none, opdock allocates the host's memory,
    // aligned to a page, and each view has its `data`. No size is 0. opdock waits for a run before
    // it writes, reads or closes what the run uses.

    // [device] A new buffer, which opdock owns until `buffer_close`, or OPDOCK_OUT_OF_MEMORY.
    opdock_status (*allocate)(opdock_device *device, size_t size, opdock_purpose purpose,
                              opdock_buffer **buffer, opdock_error *error);
    // [device] Stores any range of bytes. `data` may change or go as soon as this returns.
    opdock_status (*write)(opdock_device *device, opdock_buffer *buffer, size_t offset,
                           const void *data, size_t size, opdock_error *error);
    // [device] Copies any range of bytes to `data`, which has them when this returns.
    opdock_status (*read)(opdock_device *device, opdock_buffer *buffer, size_t offset, void *data,
                          size_t size, opdock_error *error);
    // [device] Gives its memory back.
    void (*buffer_close)(opdock_device *device, opdock_buffer *buffer);

    // -- Programs

    // Required [device]. OPDOCK_OK if it can run the step, or OPDOCK_DECLINED with the reason.
    // Decline each op, kind and type that you do not know. opdock then decomposes a fused op into
    // primitives, or converts a weight to f32. Memory is not planned yet.
    opdock_status (*supports)(opdock_device *device, const opdock_step *step,
                              opdock_support *support, opdock_error *error);
    // Required [device]. A program with the effect of these supported steps in order, which will
    // run many times. opdock owns it until `program_close`. Until then the steps, and all that they
    // point to, stay valid and unchanged, so there is no need to copy them. `count` may be 0.
    opdock_status (*compile)(opdock_device *device, opdock_steps steps, size_t count,
                             opdock_program **program, opdock_error *error);
    // Required [device]. Starts the program, after every earlier run on the device. It may change
    // no byte but the elements of the outputs, the tables that it updates and the workspaces.
    // Without `wait`, it returns when the run is over. With it, set `fence` to any number by which
    // `wait` will know this run, such as a count of runs. Nobody frees a fence.
    opdock_status (*run)(opdock_device *device, opdock_program *program, uint64_t *fence,
                         opdock_error *error);
    // Optional [device]. Returns once that run and all earlier ones are over, with that run's
    // error if it failed, or with OPDOCK_TIMEOUT after `seconds`, unless that is negative. A fence
    // may be waited for in any order, many times or never, and after its program is closed.
    opdock_status (*wait)(opdock_device *device, uint64_t fence, double seconds,
                          opdock_error *error);
    // Optional [device]. Frees the program.
    void (*program_close)(opdock_device *device, opdock_program *program);

    // -- Going faster. All are optional, and so is everything below.

    // [device]; needs `pack`. The layout in which the step would rather read `weight`, which is one
    // of its own views, or OPDOCK_DECLINED for the plain one. Memory is not planned yet.
    opdock_status (*packing)(opdock_device *device, const opdock_step *step,
                             const opdock_view *weight, opdock_packing *packing,
                             opdock_error *error);
    // [device] Stores a weight's plain, dense bytes at `target`, in the layout that it names.
    opdock_status (*pack)(opdock_device *device, const void *data, const opdock_view *target,
                          opdock_error *error);
    // [device] Sets `joined[i]` for each step that it will run as one with the step before. No
    // memory of such a group is reused until the group ends. Memory is not planned yet.
    opdock_status (*fuse)(opdock_device *device, opdock_steps steps, size_t count, bool *joined,
                          opdock_error *error);

    // -- Profiling. Without these two, opdock compiles each step alone, and times it to its fence.

    // [device] As `compile`, for a program that measures its steps, or OPDOCK_DECLINED.
    opdock_status (*compile_timed)(opdock_device *device, opdock_steps steps, size_t count,
                                   opdock_program **program, opdock_error *error);
    // [device] When each step of its last run, which is over, started and stopped: in seconds, on
    // any one clock. Each array has an entry for each step. Steps that ran as one get the same
    // times, and no others may overlap.
    opdock_status (*timings)(opdock_device *device, opdock_program *program, double *starts,
                             double *stops, opdock_error *error);

    // -- Graph compilers

    // [device] The most that `memory_used` will be for a program of these steps. Memory is planned
    // with the answer, so do not compile here.
    opdock_status (*program_memory)(opdock_device *device, opdock_steps steps, size_t count,
                                    int64_t *size, opdock_error *error);
    // [device]; needs `program_memory`. The bytes that it holds, beside opdock's buffers.
    opdock_status (*memory_used)(opdock_device *device, opdock_program *program, int64_t *size,
                                 opdock_error *error);
    // [device] Its compiled code, which opdock keeps on disk, or OPDOCK_DECLINED. It must not hold
    // a buffer's address or contents. You own `*data`: keep it until the next [device] call.
    opdock_status (*serialize)(opdock_device *device, opdock_program *program, const void **data,
                               size_t *size, opdock_error *error);
    // [device] As `compile`, given what `serialize` gave for the same steps on other buffers, with
    // the same library, driver and features. After OPDOCK_DEVICE_ERROR, opdock compiles them.
    opdock_status (*deserialize)(opdock_device *device, opdock_steps steps, size_t count,
                                 const void *data, size_t size, opdock_program **program,
                                 opdock_error *error);

    // -- Between devices. Each gives a joint program, or OPDOCK_DECLINED to leave the work to the
    // host. A run of it comes after the earlier runs and writes of each of its devices and before
    // their later ones, and its fence covers them. These calls, and `run` and `program_close` on
    // such a program, are [device] for all of its devices.

    // Copies `source`, on another device, to this device's `target`.
    opdock_status (*compile_copy)(opdock_device *device, const opdock_region *source,
                                  const opdock_region *target, opdock_program **program,
                                  opdock_error *error);
    // Replaces the f32 values of each region with their sums, the same bits on all. There are two
    // or more, of one size and on different devices, of which this is the first.
    opdock_status (*compile_all_reduce)(opdock_device *device, const opdock_region *const *regions,
                                        size_t count, opdock_program **program,
                                        opdock_error *error);
} opdock_backend;

// In C: static const opdock_backend backend = {OPDOCK_BACKEND_HEADER, .describe = describe, ...};
#define OPDOCK_BACKEND_HEADER sizeof(opdock_backend), OPDOCK_MAJOR, OPDOCK_MINOR

#ifdef __cplusplus
// In C++, start from this one, and assign your functions.
static inline opdock_backend opdock_empty_backend() {
    opdock_backend backend = opdock_backend();
    backend.struct_size = sizeof backend;
    backend.major = OPDOCK_MAJOR;
    backend.minor = OPDOCK_MINOR;
    return backend;
}
#endif

#ifdef _WIN32
#define OPDOCK_EXPORT __declspec(dllexport)
#else
#define OPDOCK_EXPORT __attribute__((visibility("default")))
#endif

// The one symbol that a library must export. The library owns the struct, which must stay valid
// and unchanged: opdock never unloads a library. It may be called at any time, and must be cheap.
OPDOCK_EXPORT const opdock_backend *opdock_get_backend(void);

#ifdef __cplusplus
}
#endif

#endif
