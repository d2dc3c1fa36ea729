// rotary.cl for heads of over 256 values, with work-groups twice as large.
#define MAX_SIZE 512
#define WITHOUT_ANGLES  // those of rotary.cl serve any head
#include "rotary.cl"
