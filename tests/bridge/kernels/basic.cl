uint __attribute__((overloadable)) __spirv_SpecConstant(int id, uint fallback);

kernel void scale(global float *out, global const float *in, float factor, int offset) {
    size_t i = get_global_id(0);
    out[i] = in[i] * factor + offset;
}

kernel void increment(global uint *counters) { counters[get_global_id(0)] += 1; }

kernel void constants(global uint *out) {
    out[0] = __spirv_SpecConstant(1, 11u);
    out[1] = __spirv_SpecConstant(2, 22u);
    out[2] = __spirv_SpecConstant(100, 99u);
}

kernel void is_null(global uint *out, global const uint *maybe) { out[0] = maybe == 0; }

kernel void grid(global uint *out) {
    size_t row = get_group_id(2) * get_num_groups(1) + get_group_id(1);
    out[row * get_global_size(0) + get_global_id(0)] = 100 * row + get_group_id(0);
}

kernel void gather(global uint *out, global const ulong *addresses) {
    size_t i = get_global_id(0);
    out[i] = *(global const uint *)addresses[i];
}

kernel void gather_pointers(global uint *out, global const uint *global const *pointers) {
    size_t i = get_global_id(0);
    out[i] = *pointers[i];
}
