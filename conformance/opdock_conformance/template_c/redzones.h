// One buffer holds many tensors, so AddressSanitizer cannot tell by itself that a kernel has left
// one. In a sanitized build, these make the bytes around a step's views off limits while it runs.
#pragma once

#include "rows.h"

#ifdef __SANITIZE_ADDRESS__

#include <sanitizer/asan_interface.h>

enum { REDZONE_BYTES = 4096 };

// Marks each of these views, and `margin` bytes on both sides of it.
static void mark(const opdock_view *const *views, size_t count, int64_t margin,
                 void as(const volatile void *, size_t)) {
    for (const opdock_view *const *each = views; each < views + count; each++) {
        const opdock_view *view = *each;
        if (!view || view->size == 0) continue;
        int64_t start = view->offset > margin ? view->offset - margin : 0;
        int64_t stop = view->offset + view->size + margin, room = (int64_t)view->buffer->size;
        as(view->buffer->bytes + start, (size_t)((stop < room ? stop : room) - start));
    }
}

static void mark_step(const opdock_step *step, int64_t margin,
                      void as(const volatile void *, size_t)) {
    for (size_t i = 0; i < step->table_count; i++) {
        mark(step->tables[i]->segments, step->tables[i]->segment_count, margin, as);
    }
    mark(step->inputs, step->input_count, margin, as);
    mark(step->outputs, step->output_count, margin, as);
    mark(&step->workspace, 1, margin, as);
}

static void add_redzones(const opdock_step *step) {
    mark_step(step, REDZONE_BYTES, __asan_poison_memory_region);
    mark_step(step, 0, __asan_unpoison_memory_region);
}

static void remove_redzones(const opdock_step *step) {
    mark_step(step, REDZONE_BYTES, __asan_unpoison_memory_region);
}

#else

static void add_redzones(const opdock_step *step) {}
static void remove_redzones(const opdock_step *step) {}

#endif
