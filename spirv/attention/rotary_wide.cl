// rotary.cl for heads of over 256 values, with work-groups twice as large.
#define MAX_SIZE 512
#include "rotary.cl"
