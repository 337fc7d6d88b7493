// What lowering keeps for each edge and node. Converters go through lowering.h instead.
#ifndef CPU_LOWERING_STATE_H
#define CPU_LOWERING_STATE_H

#include "backend/planner.h"
#include "cpu/lowering.h"
#include "cpu/plan.h"

typedef struct cpu_edge_state {
    const fr_view *bound;  // NULL until the edge is ready
    const fr_view *copy;   // the most recent copy in another layout, for consumers to share
    const fr_view *placed; // of a Concat's result, before the Concat is lowered
    int inputs_in_place;   // of that Concat; see placement.h
    bool lost;             // there was no memory to bind it
    bool is_sized_by_step; // it is an output that its step asks the run for; see operand.h
} cpu_edge_state;

typedef struct cpu_node_state {
    bool absorbed;
    cpu_group_fn lower;
    const void *group;
} cpu_node_state;

fr_status fr_cpu_add_buffer(cpu_lowering *lowering, cpu_buffer buffer, int *index);
// Makes `target`, which has the edge's shape, a copy of the edge.
fr_status fr_cpu_copy_edge(cpu_lowering *lowering, const fr_edge *edge, const fr_view *target);

// Marks the view's buffer as packed, if `set` is not 0 and its tokens are the buffer's outermost axis.
void fr_cpu_mark_packed(cpu_lowering *lowering, int set, const fr_view *view);
// Decides which packed buffers are compact, and gives them the start of the arena. `lifetimes` is room for one for each
// buffer.
fr_status fr_cpu_lay_out_rows(cpu_lowering *lowering, fr_lifetime *lifetimes);

#endif
