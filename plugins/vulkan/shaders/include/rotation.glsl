// RoPE's pairs, of which a head has `pairs`.

uvec2 pair_of(bool adjacent, uint i, uint pairs) {
    return adjacent ? uvec2(2 * i, 2 * i + 1) : uvec2(i, i + pairs);
}

vec2 rotate(vec2 pair, float cosine, float sine) {
    return vec2(pair.x * cosine - pair.y * sine, pair.x * sine + pair.y * cosine);
}
