// Causal convolution over positions, each channel with its own taps, and the n-gram gate that feeds one.
//
// Rows before the window lie in a ring, [sequence][position % length][width]. It is longer than the taps
// reach by a decode window, so rows that are taken back overwrite nothing, and it needs no reset.
#define GPU_TEAM 64
#include "team.h"
#include "window.h"

#define MAX_TAPS 4

// `entries` is the length of one sequence's page table.
INLINE ulong ring_index(Row row, uint distance, uint entries, uint length, uint width) {
    return (ulong)(row.table / entries * length + (row.position - distance) % length) * width;
}

// silu of the convolution, with weights [tap][width], in heads of `size`. The first `unit_heads` are scaled
// to length 1. With `adding`, it is added to the output instead. A decode window also enters the ring;
// a prompt chunk would overwrite what its first rows read, so `keep` follows it.
// Rows from `live` to the next multiple of `padding` become zeros. Grid: (rows, teams sharing the heads).
TEAM_KERNEL void convolve(global float *output, global float *ring, global const float *input,
                          global const float *weights, global const Row *rows, global const uint *live,
                          uint width, uint stride, uint entries, uint length, uint output_stride, uint size,
                          uint unit_heads, uint taps, uint dilation, uint padding, uint adding, uint prompt) {
    TEAM_SPACE(space);
    global Vec *y = AS_VECS(output + (ulong)GRID(0) * output_stride);
    if (GRID(0) >= *live) {
        if (GRID(0) < divide_up(*live, padding) * padding)
            for (uint i = GRID(1) * TEAM + MEMBER; i < width / VEC; i += GRID_SIZE(1) * TEAM) y[i] = 0;
        return;
    }
    Row row = rows[GRID(0)];
    global const Vec *earlier[MAX_TAPS];
    EACH(back, MAX_TAPS, taps) {
        uint distance = back * dilation;
        bool near = distance <= GRID(0) && rows[GRID(0) - distance].table == row.table;
        earlier[back] = CONST_VECS(near ? input + (ulong)(GRID(0) - distance) * stride
                                        : ring + ring_index(row, distance, entries, length, width));
    }
    global Vec *kept = AS_VECS(ring + ring_index(row, 0, entries, length, width));

    for (uint head = GRID(1); head < width / size; head += GRID_SIZE(1)) {
        uint first = head * (size / VEC) + MEMBER, end = (head + 1) * (size / VEC);
        Vec squares = 0;
        for (uint i = first; i < end; i += TEAM) {
            Vec sum = 0;
            EACH(back, MAX_TAPS, taps) if (back * dilation <= row.position)
                sum = fma(CONST_VECS(weights + (taps - 1 - back) * width)[i], earlier[back][i], sum);
            if (!prompt) kept[i] = earlier[0][i];
            sum = silu(sum);
            squares = fma(sum, sum, squares);
            y[i] = adding ? y[i] + sum : sum;
        }
        if (head < unit_heads) {
            float scale = rsqrt(team_sum(sum_of(squares), space) + 1e-6f);
            for (uint i = first; i < end; i += TEAM) y[i] *= scale;
        }
    }
}

// Enters a prompt chunk's last rows in the ring. Grid: (length, teams per row).
TEAM_KERNEL void keep(global float *ring, global const float *input, global const Row *rows,
                      global const uint *live, uint width, uint stride, uint entries, uint length) {
    if (GRID(0) >= *live) return;
    uint row = *live - 1 - GRID(0);
    global Vec *kept = AS_VECS(ring + ring_index(rows[row], 0, entries, length, width));
    for (uint i = GRID(1) * TEAM + MEMBER; i < width / VEC; i += GRID_SIZE(1) * TEAM)
        kept[i] = CONST_VECS(input + (ulong)row * stride)[i];
}

// Each stream takes as much of `value` as its agreement with its key allows. What it takes also goes to
// `normed`, through a norm. `stride` is that of key and value. Grid: (rows, streams).
TEAM_KERNEL void admit(global float *residual, global float *normed, global const float *key,
                       global const float *value, global const float *key_weights,
                       global const float *query_weights, global const float *output_weights,
                       global const uint *live, uint width, uint stride, float epsilon) {
    TEAM_SPACE(space);
    if (GRID(0) >= *live) return;
    uint stream = GRID(1) * width;
    ulong start = (ulong)GRID(0) * GRID_SIZE(1) * width + stream;
    global Vec *x = AS_VECS(residual + start);
    global const Vec *k = CONST_VECS(key + (ulong)GRID(0) * stride + stream);
    global const Vec *v = CONST_VECS(value + (ulong)GRID(0) * stride);
    Vec xx = 0, kk = 0, vv = 0, xk = 0;
    for (uint i = MEMBER; i < width / VEC; i += TEAM) {
        xx = fma(x[i], x[i], xx);
        kk = fma(k[i], k[i], kk);
        vv = fma(v[i], v[i], vv);
        xk = fma(x[i] * CONST_VECS(query_weights + stream)[i], k[i] * CONST_VECS(key_weights + stream)[i], xk);
    }
#define MEAN(v) (team_sum(sum_of(v), space) / width)
    float agreement = team_sum(sum_of(xk), space) * rsqrt((float)width);
    agreement *= rsqrt(MEAN(xx) + epsilon);
    agreement *= rsqrt(MEAN(kk) + epsilon);
    float size = LARGER(fabs(agreement), 1e-6f), root = size * rsqrt(size);
    float gate = sigmoid(agreement > 0 ? root : agreement < 0 ? -root : agreement);
    float scale = gate * rsqrt(gate * gate * MEAN(vv) + epsilon);
    for (uint i = MEMBER; i < width / VEC; i += TEAM) {
        x[i] = fma((Vec)gate, v[i], x[i]);
        AS_VECS(normed + start)[i] = v[i] * scale * CONST_VECS(output_weights + stream)[i];
    }
}
