// What softmax and attention share.

// Stands in for the maximum of a wholly masked row, where -inf - -inf would be NaN.
const float LOWEST = -3.40282347e38;

// `exp(x - top)`. Drivers promise nothing of exp(-inf), and without `precise` one may spread exp's
// log2(e) over the two terms, which would then cancel.
vec4 power(vec4 x, vec4 top) {
    const float UNDERFLOW = -104;
    precise vec4 below = x - top;
    return mix(exp(below), vec4(0), lessThan(below, vec4(UNDERFLOW)));
}
float power(float x, float top) { return power(vec4(x), vec4(top)).x; }

// The largest weight is 1, so only a wholly masked row has a total below a half. It gives zeros.
float share_of(float x, float total) { return x / max(total, 0.5); }
