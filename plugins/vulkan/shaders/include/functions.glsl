// The kinds of `unary`. Drivers' own tanh overflows, so all are built on exp of a negative number.
const uint NEG = 0, ABS = 1, RELU = 2, SQRT = 3, RSQRT = 4, EXP = 5, LOG = 6, TANH = 7, SIGMOID = 8,
           SILU = 9, GELU = 10, SOFTPLUS = 11, ERF = 12;

const float GELU_SLOPE = 1.5957691216057308; // sqrt(8 / pi)
const float GELU_CUBIC = 0.044715;

float sigmoid(float x) {
    float power = exp(-abs(x));
    return (x < 0 ? power : 1) / (1 + power);
}

float stable_tanh(float x) {
    float power = exp(-2 * abs(x));
    return sign(x) * (1 - power) / (1 + power);
}

// Abramowitz and Stegun's 7.1.26, since GLSL has no erf.
float erf(float x) {
    const float STRETCH = 0.3275911;
    const float TERMS[] = {1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592};
    float t = 1 / (1 + STRETCH * abs(x)), series = 0;
    for (int i = 0; i < TERMS.length(); i++) series = (series + TERMS[i]) * t;
    return sign(x) * (1 - series * exp(-x * x));
}

float apply(const uint kind, float x) {
    switch (kind) {
    case NEG: return -x;
    case ABS: return abs(x);
    case RELU: return max(x, 0);
    case SQRT: return sqrt(x);
    case RSQRT: return inversesqrt(x);
    case EXP: return exp(x);
    case LOG: return x == 0 ? MINUS_INFINITY : log(x);
    case TANH: return stable_tanh(x);
    case SIGMOID: return sigmoid(x);
    case SILU: return x * sigmoid(x);
    case GELU: return x * sigmoid(GELU_SLOPE * (x + GELU_CUBIC * x * x * x));
    case ERF: return erf(x);
    default: return max(x, 0) + log(1 + exp(-abs(x)));
    }
}
