// The runs of tokens in a recurrence's argument `Tensor slots`.
const int CONTINUE = -1;

int source_of(uint token) { return AT(slots, uvec2(token, 0)); }
int target_of(uint token) { return AT(slots, uvec2(token, 1)); }
bool starts_run(uint token) { return token == 0 || source_of(token) != CONTINUE; }
