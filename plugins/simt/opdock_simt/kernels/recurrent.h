// A recurrence gets its table twice: as the window of the slots that this launch starts runs from,
// and as that of the slots that it stores to.

#include "tables.h"

#define CONTINUE (-1)
#define SOURCE(token) ENTRY(i32, slots, token, 0)
#define TARGET(token) ENTRY(i32, slots, token, 1)
