int __attribute__((overloadable)) intel_sub_group_i8_i8_matrix_mad_k32(short a, int8 b, int sum);

__attribute__((intel_reqd_sub_group_size(32)))
kernel void tile(global int *out, global const short *a, global const int8 *b) {
    size_t i = get_global_id(0);
    out[i] = intel_sub_group_i8_i8_matrix_mad_k32(a[i], b[i], 0);
}
