// attention.cl for heads of over 256 values. It is a source of its own because arrays have the size of the largest
// head, and would cost narrower ones their occupancy.
#define MAX_SIZE 512
#include "attention.cl"
