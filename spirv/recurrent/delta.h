// The gated delta rule. For each value head, with S starting from zero at position 0:
//
//     S = exp(gamma) S;   S += k (beta (v - S^T k))^T;   output = S^T q / sqrt(SIZE)
//
// The columns of S never meet, so a state is [sequence][head][strip of 16 columns][key index][16]. A row of
// `qkv` is the query heads, the key heads, then the value heads.
#pragma once
#include "common/activations.h"
#include "common/window.h"

#define SIZE CONSTANT(0, 128)  // of every head
// Value heads take the key heads in turn, or if this is not 0, so many neighbours share one. Their logits of beta
// then lie together too, followed by theirs of gamma.
#define KEY_RUN CONSTANT(1, 0)
#define MAX_SIZE 256
#define STRIP 16

// `gates` has each row's logits of beta, and those of gamma from `gamma_start` on.
#define GATE_POINTERS global const float *gates, global const float *rates, global const float *biases
#define GATE_NUMBERS uint gate_stride, uint gamma_start

INLINE uint key_head_of(uint head, uint key_heads) { return KEY_RUN ? head / LARGER(KEY_RUN, 1) : head % key_heads; }

// Number `n` of the value heads that share a key head.
INLINE uint value_head_of(uint key_head, uint n, uint key_heads) {
    return KEY_RUN ? key_head * KEY_RUN + n : key_head + n * key_heads;
}

INLINE uint gate_column(uint head) { return head + head / LARGER(KEY_RUN, 1) * KEY_RUN; }

INLINE float softplus(float x) {
    float e = exp(x);
    // The slowest decays come from small values, whose digits 1 + e would lose.
    return x > 20 ? x : e < 0.01f ? e * (1 - e * (0.5f - e / 3)) : log(1 + e);
}

INLINE float beta_of(global const float *gates, uint gate_stride, uint row, uint head) {
    return sigmoid(gates[row * gate_stride + gate_column(head)]);
}

INLINE float gamma_of(GATE_POINTERS, GATE_NUMBERS, uint row, uint head) {
    return rates[head] * softplus(gates[row * gate_stride + gamma_start + gate_column(head)] + biases[head]);
}

INLINE global float *strip_of(global float *state, Row row, uint entries, uint strip) {
    return state + ((ulong)(row.table / entries * GRID_SIZE(0) + GRID(0)) * SIZE + strip * STRIP) * SIZE;
}

// Rows that are drafts leave the state alone. They go on in a copy, in `draft_state`, and note their steps in
// `journal` [sequence][position % JOB_ROWS][head], from which `settle` repeats those that were accepted.
// Bit i of `drafted` marks row i, and a sequence's first row is never one.
#define DRAFT_WRITES global float *draft_state, global float *journal

INLINE bool is_draft_row(global const uint *drafted, uint row) { return drafted && *drafted >> row & 1; }

// A step is S = decay S + k change^T. These are where its parts lie in a note, in floats.
#define NOTED_CHANGE SIZE
#define NOTED_DECAY (2 * SIZE)
#define NOTE_TAIL 16  // floats from the decay on, which keep the next note aligned

INLINE ulong note_start(uint sequence, uint position) {
    ulong note = (ulong)(sequence * JOB_ROWS + position % JOB_ROWS) * GRID_SIZE(0) + GRID(0);
    return note * (2 * SIZE + NOTE_TAIL);
}

// A sequence with drafts has two rows at least.
INLINE global float *draft_state_strip(global float *draft_state, uint first_row, uint strip) {
    return draft_state + ((ulong)(first_row / 2 * GRID_SIZE(0) + GRID(0)) * SIZE + strip * STRIP) * SIZE;
}

#define STEPS 16

// Prompts, STEPS rows at a time. With G the running sum of gamma, D_ij = exp(G_i - G_j) for j <= i, and
// A the part of diag(beta) (K K^T * D) below the diagonal:
//
//     U = solve (V - diag(kept) K S);   O = diag(kept) Q S + reach U;   S = kept_last S + K^T diag(left) U
//
// What does not depend on S is prepared for all steps at once.
typedef struct {
    float solve[STEPS * STEPS];  // (I + A)^-1 diag(beta)
    float reach[STEPS * STEPS];  // Q K^T * D
    float kept[STEPS];           // exp(G_i)
    float left[STEPS];           // exp(G_last - G_i)
} Steps;
#define STEPS_BYTES sizeof(Steps)

EXPORT(MAX_SIZE)
EXPORT(STRIP)
EXPORT(STEPS)
EXPORT(STEPS_BYTES)
EXPORT(NOTE_TAIL)
