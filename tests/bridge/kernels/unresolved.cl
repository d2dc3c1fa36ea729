int nowhere_defined(int x);

kernel void broken(global int *out) { out[0] = nowhere_defined(out[1]); }
