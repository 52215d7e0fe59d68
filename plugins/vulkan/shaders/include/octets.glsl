// An octet is eight f16 in a uvec4, which moves as one load or store.
const uint OCTET = 8;

uvec4 to_octet(vec4 low, vec4 high) {
    return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy),
                 packHalf2x16(high.zw));
}

// Not zero if one of them is NaN or may have overflowed. A driver may round an overflow down to the
// largest f16, so that counts too. These join with `|`, where `||` would branch.
uint spoiled_bits(uvec4 octet) {
    const uint SIGNS = 0x80008000u, LARGEST = 0x7BFF7BFFu;
    uvec4 carried = (octet & ~SIGNS) + (SIGNS - LARGEST);
    return (carried.x | carried.y | carried.z | carried.w) & SIGNS;
}
