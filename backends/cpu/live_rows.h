// Steps whose number of rows is known only when the plan runs.
//
// A packed tensor (see ops/nn/packed_tokens.h) has a row for each of T tokens, and only the first n rows are live. Its
// converter plans a step for all T as usual, and then names the numbers in the step's parameters that are proportional
// to the rows, such as a GEMM's M. A run with fewer live rows gives the step a copy of its parameters in which those
// numbers are scaled by n / T. So the step's own code knows nothing of padding.
//
// A step that names no such number computes all T rows. Before it runs, the dead rows of what it reads are filled with
// copies of the first row, so it never meets stale data. This is correct for any step, but slow.
#ifndef CPU_LIVE_ROWS_H
#define CPU_LIVE_ROWS_H

#include "cpu/loop_nest.h"
#include "cpu/lowering.h"
#include "padding/bounds.h"

// ---- While lowering ----

// Says that the step that was added last writes `result` in row-major order, in `*count` equal pieces. `count` points
// into the step's parameters. It does nothing, and returns false, unless `result` is packed and each token has a whole
// number of pieces. A step may name up to CPU_MAX_ROW_COUNTS numbers.
bool fr_cpu_follow_rows(cpu_lowering *lowering, const fr_view *result, int64_t *count);
// The same for a step that walks a tiling. `results` has its operands' views, with NULL for those that it only reads.
bool fr_cpu_follow_tiles(cpu_lowering *lowering, cpu_tiling *tiling, const fr_view *const *results);
// Has `divide` called on the copy of the parameters once they are scaled, to work out what follows from them.
void fr_cpu_redivide(cpu_lowering *lowering, cpu_divide_fn divide);
// Says that a new buffer which belongs to no edge has the tokens of `like` along its first axis, if `like` is packed.
void fr_cpu_pack_like(cpu_lowering *lowering, const fr_view *like, const fr_view *view);

// Adds a token set to the plan. This comes before any edge of the set is lowered.
fr_status fr_cpu_add_token_set(cpu_lowering *lowering, int set, int64_t tokens);
// Says that the step that was added last reads the set's table itself, and touches no dead row.
void fr_cpu_knows_tokens(cpu_lowering *lowering, int set);

// ---- While running, on the thread that entered the step ----

typedef struct cpu_live_tokens {
    int64_t count, all; // n and T
    float gap;          // see fr_measured
} cpu_live_tokens;

// Whether this run may find any token dead.
bool fr_cpu_may_skip(const cpu_context *context);
// Gives the set its number of live tokens, which is at least 1. It may refuse a number below T, by setting `accepted`
// to false. The caller then makes every token live, and says so with a second call.
void fr_cpu_set_live_tokens(const cpu_context *context, int set, int64_t count, float gap, bool *accepted);
const cpu_live_tokens *fr_cpu_live_tokens(const cpu_context *context, int set);
// Where a step records what the proof needs to know of its node. It is NULL if all the set's tokens are live.
fr_measured *fr_cpu_measured(const cpu_context *context, int set, const fr_node *node);
// For the trace: the step has done this share of the arithmetic that it was planned with, and not n / T of it.
void fr_cpu_report_share(const cpu_context *context, double share);

#endif
