// A prompt's attention on matrix engines. It leaves sums and stats for `merge`, as attention.cl does.
// Queries, weights and quantised keys and values may be rounded to fp16, and sums are float32.
//
// attend_prompt: rows that see all before them. Grid: (KV heads * splits, all queries' tiles / SHARED_TILES).
// attend_rows: rows with a selection each. Grid: (KV heads * splits, tiles of a row's queries, rows).
#define GPU_WG_SIZE 128
#include "attention_fetch.h"
#include "common/budget_gpu.h"
#include "common/reductions.h"
#include "common/tile.h"

// strata/ops/attention.py sizes the launches by these two. `merge` reads split s of a row that sees more than
// s * STRETCH cells.
#define SHARED_TILES (PADDED <= 128 ? 4 : 512 / PADDED)
#define STRETCH (SIDE * SHARED_TILES)

// The largest weight is not 1 but this, which keeps small ones out of fp16's subnormals.
#define WEIGHT_GAIN (1 << WEIGHT_GAIN_BITS)
#define WEIGHT_GAIN_BITS 12

// In a sub-group of 8 or 16, a lane holds a whole column of the right operand, so it can decode its own.
#if SUB_GROUP <= 16
#include "xmx_in_registers.h"
#else
#include "xmx_in_local.h"
#endif

EXPORT(WEIGHT_GAIN)
