// Kernels that Intel's compiler cannot keep in registers.

__attribute__((intel_reqd_sub_group_size(16)))
kernel void spills(global float *data, uint rounds) {
    float live[256];
#pragma unroll
    for (uint i = 0; i < 256; i++) live[i] = data[i * 16 + get_global_id(0)];
    for (uint round = 0; round < rounds; round++) {
#pragma unroll
        for (uint i = 0; i < 256; i++) live[i] = live[i] * live[(i + 1) % 256] + 1;
    }
#pragma unroll
    for (uint i = 0; i < 256; i++) data[i * 16 + get_global_id(0)] = live[i];
}

__attribute__((intel_reqd_sub_group_size(16)))
kernel void indexes(global uint *data) {
    uint table[1024];
    table[data[get_global_id(0)]] = data[1];
    data[get_global_id(0)] = table[data[2]];
}
