#pragma OPENCL EXTENSION cl_khr_subgroups : enable

int __attribute__((overloadable)) dot(char4 a, char4 b);

// One dot product of 1,024 bytes per work-group, the way that the GPU kernels are shaped.
__attribute__((reqd_work_group_size(256, 1, 1), intel_reqd_sub_group_size(16)))
kernel void dot_rows(global int *out, global const char4 *rows, global const char4 *x) {
    local int partial[16];
    int sum = sub_group_reduce_add(dot(rows[get_global_id(0)], x[get_local_id(0)]));
    if (get_sub_group_local_id() == 0) partial[get_sub_group_id()] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == 0) {
        sum = 0;
        for (int i = 0; i < 16; i++) sum += partial[i];
        out[get_group_id(0)] = sum;
    }
}

#define THROUGH_LOCAL(name, kib)                  \
    kernel void name(global uint *data) {         \
        local uint tile[kib * 256];               \
        tile[data[0]] = data[1];                  \
        barrier(CLK_LOCAL_MEM_FENCE);             \
        data[3] = tile[data[2]];                  \
    }

THROUGH_LOCAL(local_64k, 64)
THROUGH_LOCAL(local_128k, 128)
THROUGH_LOCAL(local_129k, 129)
