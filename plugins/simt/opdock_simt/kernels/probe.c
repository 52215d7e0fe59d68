// Applies the prelude's operations that have several forms, so that a host can compare them. Each
// thread takes three words, and leaves three. No plan launches it.

KERNEL void probe(GLOBAL const u32 *given, GLOBAL i32 *out) {
    SHARED float scratch[THREADS + THREADS / WARP];
    const u32 at = 3 * (block_index() * THREADS + thread_index());
    // Sums of so few bits are exact in any order.
    const i32 small = (i32)(given[at + 2] & 0xffff) - 0x8000;
    out[at] = dot4(given[at], given[at + 1], small);
    out[at + 1] = (i32)warp_sum(scratch, (float)small);
    out[at + 2] = (i32)warp_max(scratch, (float)small);
}
