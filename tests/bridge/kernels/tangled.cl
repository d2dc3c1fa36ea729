uint __attribute__((overloadable, convergent)) intel_sub_group_shuffle_xor(uint value, uint mask);

// A loop with two entries, which the CPU runtime cannot vectorise.
__attribute__((intel_reqd_sub_group_size(16)))
kernel void tangled(volatile global uint *data) {
    uint i = get_global_id(0), x = data[i];
    if (x & 1) goto odd;
even:
    data[i] = x /= 2;
odd:
    data[i + 16] = x -= 1;
    if (x > data[32]) goto even;
    data[i] = intel_sub_group_shuffle_xor(x, 1);
}
