// The functions of `unary` and `glu`.

enum { NEG, ABS, RELU, SQRT, RSQRT, EXP, LOG, TANH, SIGMOID, SILU, GELU, SOFTPLUS, ERF };

// Twice sqrt(2 / pi), since 1 + tanh(y) is 2 sigmoid(2 y).
#define GELU_SCALE 1.5957691216f
#define GELU_CUBIC 0.044715f

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + exp(-x)); }

DEVICE float unary(i32 kind, float x) {
    switch (kind) {
    case NEG: return -x;
    case ABS: return fabs(x);
    case RELU: return fmax(x, 0.0f);
    case SQRT: return sqrt(x);
    case RSQRT: return rsqrt(x);
    case EXP: return exp(x);
    case LOG: return log(x);
    case TANH: return tanh(x);
    case SIGMOID: return sigmoid(x);
    case SILU: return x * sigmoid(x);
    case GELU: return x * sigmoid(GELU_SCALE * (x + GELU_CUBIC * x * x * x));
    case ERF: return erf(x);
    default: return fmax(x, 0.0f) + log(1.0f + exp(-fabs(x)));
    }
}

DEVICE float gated(i32 kind, float gate, float up) { return unary(kind, gate) * up; }
