// A kernel with one thread for each element of its argument `shape`.
layout(local_size_x = 128) in;

void each(uvec4 index);

void run(uint group) {
    uvec4 index = unravel(group * THREADS + THREAD, shape);
    if (index.x < shape.x) each(index);
}
