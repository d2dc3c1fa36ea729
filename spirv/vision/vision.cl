// The row-wise kernels of a vision tower, whose widths may be any number.
//
// A row is a patch. Patches are in the order in which the merger joins them: by squares of `merge` a side, and
// within a square line by line. A matmul's input is filled up with zeros to whole sub-blocks. Widths and strides
// count values. A row or a vector may be read to the end of its last Vec, and what lies there is not used.
#define GPU_WG_SIZE 128
#include "attention/cache.h"
#include "common/activations.h"
#include "common/interleaved.h"

#define MAX_SIZE 128    // of a head
#define GROUP_PATCHES 8  // that `split_heads` takes together
#define ROPE_BASE_LOG 9.21034037f  // ln 10,000

typedef struct {
    uint lines, columns;  // of patches
} PatchGrid;

// A patch's line and column.
INLINE uint2 patch_place(uint patch, PatchGrid grid, uint merge) {
    uint square = patch / (merge * merge), within = patch % (merge * merge), across = grid.columns / merge;
    return (uint2)(square / across * merge + within / merge, square % across * merge + within % merge);
}

// Vec `i` of a row of `width` values, with zeros past its end.
INLINE Vec padded(global const float *row, uint width, uint i) {
    Vec x = CONST_VECS(row)[SMALLER(i, (width - 1) / VEC)];
    return i * VEC + IOTA < width ? x : 0;
}

#define STORE_ROW(subblock, mine, y)                                                               \
    store_subblock(floats, rounded, halves, GRID(0) * subblocks + subblock, mine, y);              \
    store_interleaved(interleaved, GRID(0), subblocks, subblock, mine, y)

// Cuts 8-bit RGB pixels into patches of `side` a side, each as [channel][y][x], and normalises them: `scales`
// has each channel's factor, and then each one's offset. Grid: (patches).
WG_KERNEL void cut_patches(FORMS, global HalfVec *interleaved, global const uchar *pixels,
                           global const float *scales, global const PatchGrid *grid, global const uint *live,
                           uint side, uint merge) {
    if (GRID(0) >= *live) return;
    uint2 corner = side * patch_place(GRID(0), *grid, merge);
    uint area = side * side, subblocks = divide_up(3 * area, SUBBLOCK), pitch = side * grid->columns;
    EACH_SUBBLOCK(first, subblock, mine, subblocks, 0, 1) {
        Share y;
        EACH_PART(p) UNROLL for (uint lane = 0; lane < VEC; lane++) {
            uint at = vec_of(subblock, p) * VEC + lane, channel = SMALLER(at / area, 2);
            uint pixel = (corner.x + at % area / side) * pitch + corner.y + at % side;
            float value = fma((float)pixels[3 * pixel + channel], scales[channel], scales[3 + channel]);
            y.part[p][lane] = at < 3 * area ? value : 0;
        }
        STORE_ROW(subblock, mine, y);
    }
}

// The line or column of a table of `side` that lies before patch `at` of `count`, and the share of the next.
// The corners of the table and of the image meet.
INLINE uint table_place(uint at, uint count, uint side, float *share) {
    uint scaled = at * (side - 1), steps = LARGER(count - 1, 1);
    *share = (float)(scaled % steps) / steps;
    return scaled / steps;
}

// Starts the residual: the patch's embedding for each frame, of which `second` may be null, the bias, and the
// position table read bilinearly. It also writes what each layer's attention needs: `angles`, [patch][pairs] of
// (cosine, sine), if heads are rotated; and for the plain kernels, `rows` and `pages` by which all see all.
// Grid: (patches).
WG_KERNEL void embed_patches(global float *residual, global float2 *angles, global Row *rows, global uint *pages,
                             global const float *first, global const float *second, global const float *bias,
                             global const float *table, global const PatchGrid *grid, global const uint *live,
                             uint width, uint stride, uint residual_stride, uint table_side, uint merge,
                             uint pairs) {
    uint patch = GRID(0);
    if (patch >= *live) return;
    uint2 place = patch_place(patch, *grid, merge);
    float down, right;
    uint line = table_place(place.x, grid->lines, table_side, &down);
    uint column = table_place(place.y, grid->columns, table_side, &right);
    global const float *above = table + (line * table_side + column) * width;
    global const float *below = above + (line + 1 < table_side ? table_side * width : 0);
    uint next = column + 1 < table_side ? width : 0;
    ROLLED for (uint i = LOCAL_ID; i < width; i += WG_SIZE) {
        float upper = fma(above[i + next] - above[i], right, above[i]);
        float lower = fma(below[i + next] - below[i], right, below[i]);
        float embedded = first[patch * stride + i] + (second ? second[patch * stride + i] : 0);
        residual[patch * residual_stride + i] = embedded + bias[i] + fma(lower - upper, down, upper);
    }
    // The first half of the pairs turn by the line, and the others by the column.
    if (angles) ROLLED for (uint pair = LOCAL_ID; pair < pairs; pair += WG_SIZE) {
        uint per_axis = pairs / 2;
        float frequency = exp(-ROPE_BASE_LOG * (pair % per_axis) / per_axis);
        float turns = (pair < per_axis ? place.x : place.y) * frequency * (M_1_PI_F / 2);
        float half_turns = 2 * (turns - (int)(turns + 0.5f));
        angles[patch * pairs + pair] = (float2)(cospi(half_turns), sinpi(half_turns));
    }
    if (rows && LOCAL_ID == 0) {
        rows[patch] = (Row){.position = *live - 1};
        if (patch % PAGE == 0) pages[patch / PAGE] = patch / PAGE;
    }
}

// Writes the layer norm of the residual. With `terms`, it first adds those and their bias to it. Grid: (patches).
WG_KERNEL void layer_norm(FORMS, global HalfVec *interleaved, global float *residual, global const float *terms,
                          global const float *term_bias, global const float *weights, global const float *biases,
                          global const uint *live, uint width, uint term_stride, float epsilon) {
    local ReductionSpace space;
    if (GRID(0) >= *live) return;
    uint subblocks = divide_up(width, SUBBLOCK), vecs = subblocks * (SUBBLOCK / VEC);
    global Vec *x = AS_VECS(residual) + GRID(0) * vecs;
    Vec sum = 0, squares = 0;
    for (uint i = LOCAL_ID; i < vecs; i += WG_SIZE) {
        Vec value = i * VEC + IOTA < width ? x[i] : 0;
        if (terms) value += padded(terms + GRID(0) * term_stride, width, i) + padded(term_bias, width, i);
        sum += x[i] = value;
    }
    float mean = wg_sum(sum_of(sum), space) / width;
    for (uint i = LOCAL_ID; i < vecs; i += WG_SIZE) {
        Vec centred = i * VEC + IOTA < width ? x[i] - mean : 0;
        squares = fma(centred, centred, squares);
    }
    float scale = rsqrt(wg_sum(sum_of(squares), space) / width + epsilon);
    EACH_SUBBLOCK(first, subblock, mine, subblocks, 0, 1) {
        Share y;
        EACH_PART(p) {
            uint i = vec_of(subblock, p);
            y.part[p] = fma((x[i] - mean) * scale, padded(weights, width, i), padded(biases, width, i));
        }
        STORE_ROW(subblock, mine, y);
    }
}

// A matmul's results, in whichever of the two forms it has left, and their bias.
typedef struct {
    global const float *floats;
    global const ushort *halves;
    global const float *bias;
} Results;

INLINE float result_at(Results results, uint row_start, uint column) {
    uint at = row_start + column;
    return (results.halves ? from_half(results.halves[at]) : results.floats[at]) + results.bias[column];
}

// Value `i` of the head that starts at column `head`, rotated with its partner half a head away.
INLINE float rotated(Results results, uint row_start, uint head, uint i, uint pairs, float2 angle) {
    float own = result_at(results, row_start, head + i);
    float partner = result_at(results, row_start, head + (i < pairs ? i + pairs : i - pairs));
    return fma(own, angle.x, partner * (i < pairs ? -angle.y : angle.y));
}

// Adds the biases, rotates q and k if there are `angles`, and fills heads of `size` up with zeros to `padded_size`.
// Queries become [patch][head][padded_size], times `gain`. Keys and values are an fp16 cache whose cells are the
// patches, with zeros to the end of the last page. If `across`, each of its pages of values is transposed.
// Grid: (groups of patches in whole pages, work-groups sharing a row).
WG_KERNEL void split_heads(global float *restrict queries, global ushort *restrict keys,
                           global ushort *restrict values, global const float *q, global const float *k,
                           global const float *v, global const ushort *q_halves, global const ushort *k_halves,
                           global const ushort *v_halves, global const float *q_bias, global const float *k_bias,
                           global const float *v_bias, global const float2 *angles, global const uint *live,
                           uint stride, uint heads, uint size, uint padded_size, uint across, float gain) {
    uint first = GRID(0) * GROUP_PATCHES, count = *live, pairs = size / 2;
    if (first >= divide_up(count, PAGE) * PAGE) return;
    Results of_q = {q, q_halves, q_bias}, of_k = {k, k_halves, k_bias}, of_v = {v, v_halves, v_bias};
    ROLLED for (uint at = GRID(1) * WG_SIZE + LOCAL_ID; at < heads * padded_size; at += GRID_SIZE(1) * WG_SIZE) {
        uint head = at / padded_size, i = at % padded_size, read = SMALLER(i, size - 1);
        uint entry = entry_of(first, head, heads);
        ushort8 column;
        UNROLL for (uint n = 0; n < GROUP_PATCHES; n++) {
            uint patch = SMALLER(first + n, count - 1), start = patch * stride;
            float2 angle = angles ? angles[patch * pairs + (read < pairs ? read : read - pairs)] : (float2)(1, 0);
            float4 own = (float4)(rotated(of_q, start, head * size, read, pairs, angle),
                                  rotated(of_k, start, head * size, read, pairs, angle),
                                  result_at(of_v, start, head * size + read), 0);
            own = i < size && first + n < count ? own : 0;
            ushort4 stored = to_half(own > 65504 ? 65504 : own < -65504 ? -65504 : own);
            if (first + n < count) queries[(first + n) * heads * padded_size + at] = gain * own.x;
            keys[(entry + n) * padded_size + i] = stored.y;
            column[n] = stored.z;
            if (!across) values[(entry + n) * padded_size + i] = stored.z;
        }
        if (across) *(global ushort8 *)(values + (entry / PAGE * padded_size + i) * PAGE + entry % PAGE) = column;
    }
}

// Joins `runs` runs of `run` values, which lie `step` apart, into each row: a patch's heads, or a square's patches.
// Grid: (rows).
WG_KERNEL void join(FORMS, global HalfVec *interleaved, global const float *input, global const uint *live,
                    uint runs, uint run, uint step) {
    if (GRID(0) >= *live) return;
    uint width = runs * run, subblocks = divide_up(width, SUBBLOCK);
    input += GRID(0) * runs * step;
    EACH_SUBBLOCK(first, subblock, mine, subblocks, 0, 1) {
        Share y;
        EACH_PART(p) {
            uint at = vec_of(subblock, p) * VEC, which = at / run, i = at % run;
            UNROLL for (uint lane = 0; lane < VEC; lane++) {
                y.part[p][lane] = which < runs ? input[which * step + i] : 0;
                if (++i == run) i = 0, which++;
            }
        }
        STORE_ROW(subblock, mine, y);
    }
}

enum { IDENTITY, GELU_TANH, GELU_EXACT };

INLINE Vec gelu_tanh(Vec x) { return x * sigmoid(x * fma(x * x, (Vec)0.0713548163f, (Vec)1.59576912f)); }

// By formula 7.1.26 of Abramowitz and Stegun, whose erf is within 1.5e-7.
INLINE Vec gelu_exact(Vec x) {
    Vec z = fabs(x) * M_SQRT1_2_F, t = 1 / fma(z, (Vec)0.3275911f, (Vec)1);
    Vec sum = fma(fma(t, (Vec)1.061405429f, (Vec)-1.453152027f), t, (Vec)1.421413741f);
    Vec tail = 0.5f * t * fma(fma(sum, t, (Vec)-0.284496736f), t, (Vec)0.254829592f) * exp(-z * z);
    return x * (x < 0 ? tail : 1 - tail);
}

// Writes a `function` of a matmul's results, in either form, and their bias, if any. Grid: (rows).
WG_KERNEL void activate(FORMS, global HalfVec *interleaved, global const float *input,
                        global const ushort *input_halves, global const float *bias, global const uint *live,
                        uint width, uint stride, uint function) {
    if (GRID(0) >= *live) return;
    uint subblocks = divide_up(width, SUBBLOCK);
    EACH_SUBBLOCK(first, subblock, mine, subblocks, 0, 1) {
        Share y;
        EACH_PART(p) {
            uint i = vec_of(subblock, p), at = GRID(0) * (stride / VEC) + SMALLER(i, (width - 1) / VEC);
            Vec x = input_halves ? from_half(((global const HalfVec *)input_halves)[at]) : CONST_VECS(input)[at];
            x = (i * VEC + IOTA < width ? x : 0) + (bias ? padded(bias, width, i) : 0);
            y.part[p] = function == GELU_TANH ? gelu_tanh(x) : function == GELU_EXACT ? gelu_exact(x) : x;
        }
        STORE_ROW(subblock, mine, y);
    }
}

EXPORT(MAX_SIZE)
EXPORT(GROUP_PATCHES)
EXPORT(IDENTITY)
EXPORT(GELU_TANH)
EXPORT(GELU_EXACT)
