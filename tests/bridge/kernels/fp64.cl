kernel void third(global double *x) { x[0] /= 3; }
