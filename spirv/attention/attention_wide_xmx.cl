// attention_xmx.cl for heads of over 256 values, as attention_wide.cl is for attention.cl.
#define MAX_SIZE 512
#include "attention_xmx.cl"
