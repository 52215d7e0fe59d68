// What a norm scales a row by. Every thread of the workgroup gives its own sum of squares.
float norm_scale(float squares, uint width, float eps) {
    return inversesqrt(workgroup_sum(squares) / width + eps);
}
