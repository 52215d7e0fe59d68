// A test bench for one kernel, matmul of f32, on a file from `opdock export`. It needs only libc.
// It exits with 0 if the kernel passes, 1 if it fails, and 2 if it cannot use the file.

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef DROPPED_TERMS
#define DROPPED_TERMS 0 // With 1, the kernel has a fault for the bench to find.
#endif

enum { ALSO_ZERO = 1, ALSO_NAN = 2, MAX_ENTRIES = 1024, MAX_NAME = 128 };
// Byte offsets in a zip member's header, and in an array's.
enum { ZIP_SIZE_AT = 18, ZIP_NAME_LENGTH_AT = 26, ZIP_HEADER = 30 };
enum { NPY_LENGTH_AT = 8, NPY_HEADER = 10 };

typedef struct {
    char name[MAX_NAME];
    void *data;
    size_t size;
} Entry;

typedef struct {
    float *data;
    int rank;
    const int64_t *shape, *strides;
} View;

static Entry entries[MAX_ENTRIES];
static int entry_count;

static void need(int condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "the bench needs %s\n", what);
        exit(2);
    }
}

static size_t u16(const uint8_t *bytes) { return bytes[0] | (size_t)bytes[1] << 8; }

// Members are stored with no compression and no extra fields, so this is the whole zip reader.
static void load(const char *path) {
    FILE *file = fopen(path, "rb");
    need(file != NULL, "a file that it can open");
    uint8_t zip[ZIP_HEADER], npy[NPY_HEADER];
    while (fread(zip, sizeof zip, 1, file) && !memcmp(zip, "PK\3\4", 4)) {
        size_t name_length = u16(zip + ZIP_NAME_LENGTH_AT);
        size_t size = u16(zip + ZIP_SIZE_AT) | u16(zip + ZIP_SIZE_AT + 2) << 16;
        need(entry_count < MAX_ENTRIES && name_length < MAX_NAME, "fewer or shorter names");
        Entry *entry = &entries[entry_count++];
        need(fread(entry->name, name_length, 1, file) && fread(npy, sizeof npy, 1, file), "more");
        fseek(file, (long)u16(npy + NPY_LENGTH_AT), SEEK_CUR);
        entry->size = size - sizeof npy - u16(npy + NPY_LENGTH_AT);
        entry->data = malloc(entry->size + 1);
        need(entry->data && fread(entry->data, 1, entry->size, file) == entry->size, "more");
    }
    fclose(file);
}

static const Entry *find(const char *folder, const char *key) {
    char name[MAX_NAME];
    snprintf(name, sizeof name, "%s%s.npy", folder, key);
    int at = 0;
    while (at < entry_count && strcmp(entries[at].name, name)) at++;
    need(at < entry_count, name);
    return &entries[at];
}

static int64_t integer(const char *folder, const char *key) {
    return *(int64_t *)find(folder, key)->data;
}

static View view(const char *folder) {
    need(!strcmp(find(folder, "type")->data, "f32"), "operands of f32");
    char number[24];
    snprintf(number, sizeof number, "%d", (int)integer(folder, "memory"));
    char *memory = find("memories/", number)->data;
    const Entry *shape = find(folder, "shape");
    return (View){(float *)(memory + integer(folder, "byte_offset")),
                  (int)(shape->size / sizeof(int64_t)), shape->data, find(folder, "strides")->data};
}

// The element at `index` in row-major order.
static float *element(View x, int64_t index) {
    float *at = x.data;
    for (int axis = x.rank - 1; axis >= 0; index /= x.shape[axis--])
        at += index % x.shape[axis] * x.strides[axis];
    return at;
}

// The kernel under test: out[..., m, n] is the sum over k of a[..., m, k] * b[..., n, k].
static void matmul(View a, View b, View out, int64_t count) {
    int64_t M = a.shape[a.rank - 2], N = b.shape[b.rank - 2], K = a.shape[a.rank - 1];
    for (int64_t at = 0; at < count; at++) {
        int64_t a_row = at / N, b_row = a_row / M * N + at % N;
        float sum = 0;
        for (int64_t k = 0; k < K - DROPPED_TERMS; k++)
            sum += *element(a, a_row * K + k) * *element(b, b_row * K + k);
        *element(out, at) = sum;
    }
}

int main(int argc, char **argv) {
    need(argc == 2, "one file");
    load(argv[1]);
    need(!strcmp(find("", "format")->data, "opdock-export"), "a file from `opdock export`");
    need(integer("", "version") == 1, "version 1");
    need(!strcmp(find("", "op")->data, "matmul"), "a case of matmul");

    const char *result = "results/out/";
    const double *low = find(result, "low")->data, *high = find(result, "high")->data;
    const uint8_t *also = find(result, "also")->data;
    int64_t count = (int64_t)find(result, "also")->size;
    View out = view("outputs/out/");
    matmul(view("inputs/a/"), view("inputs/b/"), out, count);

    for (int64_t i = 0; i < count; i++) {
        double got = *element(out, i);
        int right = (low[i] <= got && got <= high[i]) || (also[i] & ALSO_ZERO && got == 0) ||
                    (also[i] & ALSO_NAN && isnan(got));
        if (!right) {
            printf("out[%lld] is %.9g, not %.9g to %.9g\n", (long long)i, got, low[i], high[i]);
            return 1;
        }
    }
    return 0;
}
