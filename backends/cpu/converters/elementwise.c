// Element-wise operators: a group of them with one result shape becomes one step.
#include "cpu/converters/elementwise.h"

#include "cpu/converters/conv.h"
#include "cpu/converters/quantisers.h"
#include "cpu/layout.h"
#include "ops/op.h"

#define MAX_MEMBERS 24
#define GEMM_LOOK_BACK 3 // nodes; see awaits_gemm
#define HEAD_VIEWS ((int)(sizeof(cpu_standardising) / sizeof(fr_view)))

// The nodes of one step, in the graph's order. Any other node that reads a member's result comes after the last member.
typedef struct group {
    int count;
    const fr_node *members[MAX_MEMBERS];
    const cpu_standardising *head; // if not NULL, it gives the first member's result
} group;

static bool has_member(const group *g, const fr_node *node) {
    for (int i = 0; i < g->count; i++)
        if (g->members[i] == node) return true;
    return false;
}

static bool leaves_group(const group *g, const fr_edge *edge) {
    for (int i = 0; i < edge->use_count; i++)
        if (!has_member(g, edge->uses[i])) return true;
    return edge->is_output;
}

// Whether one program has room for the group's values and views.
static bool fits(const group *g) {
    const fr_edge *read[CPU_MAX_OPERANDS];
    int values = 0, reads = 0, others = 0;
    for (int m = 0; m < g->count; m++) {
        const fr_node *node = g->members[m];
        values += fr_cpu_emitted_values(node);
        others += leaves_group(g, node->outputs[0]);
        if (m == 0 && g->head) {
            others += HEAD_VIEWS;
            continue;
        }
        for (int i = 0; i < node->input_count; i++) {
            cpu_reading reading = fr_cpu_input_reading(node, i);
            bool is_inner = reading != CPU_READS_NO_VIEW && has_member(g, node->inputs[i]->producer);
            if (reading == CPU_READS_OWN_VIEW && is_inner) return false;
            others += reading == CPU_READS_OWN_VIEW;
            if (reading != CPU_READS_SHARED_VIEW || is_inner) continue;
            int seen = 0;
            while (seen < reads && read[seen] != node->inputs[i]) seen++;
            if (seen == CPU_MAX_OPERANDS) return false;
            if (seen == reads) read[reads++] = node->inputs[i];
        }
    }
    return values <= CPU_PROGRAM_VALUES && reads + others <= CPU_MAX_OPERANDS;
}

// Whether the edge will come from a GEMM or convolution that has not been lowered yet, whose epilogue may take its
// readers for free.
static bool awaits_gemm(const cpu_lowering *lowering, const group *g, const fr_edge *edge, int depth) {
    if (!edge || fr_cpu_is_ready(lowering, edge) || has_member(g, edge->producer)) return false;
    const fr_node *node = edge->producer;
    if (fr_node_is(node, OP_Conv) || fr_node_is(node, OP_MatMul) || fr_node_is(node, OP_Gemm)) return true;
    if (depth == 0 ||
        !(node->op->flags & (FR_OP_ELEMENTWISE | FR_OP_RESHAPE) || fr_node_is(node, OP_BatchNormalization)))
        return false;
    return awaits_gemm(lowering, g, node->inputs[0], depth - 1) ||
           awaits_gemm(lowering, g, fr_node_input(node, 1), depth - 1);
}

static bool try_to_add(const cpu_lowering *lowering, group *g, const fr_node *node) {
    if (g->count == MAX_MEMBERS || fr_cpu_is_absorbed(lowering, node)) return false;
    const ferrule_converter *converter = fr_device_converter(lowering->device, node, NULL);
    if (!converter || converter->convert != fr_cpu_convert_elementwise || !fr_cpu_can_emit(node)) return false;
    if (!fr_shape_equal(&node->outputs[0]->shape, &g->members[0]->outputs[0]->shape)) return false;
    for (int i = 0; i < node->input_count; i++)
        if (awaits_gemm(lowering, g, node->inputs[i], GEMM_LOOK_BACK)) return false;
    group larger = *g;
    int place = larger.count++;
    for (; larger.members[place - 1]->id > node->id; place--) larger.members[place] = larger.members[place - 1];
    larger.members[place] = node;
    if (!fits(&larger)) return false;
    *g = larger;
    return true;
}

// The earliest node outside the group that reads a member's result.
static const fr_node *next_reader(const group *g) {
    const fr_node *earliest = NULL;
    for (int m = 0; m < g->count; m++) {
        const fr_edge *edge = g->members[m]->outputs[0];
        int i = 0;
        while (i < edge->use_count && has_member(g, edge->uses[i])) i++;
        if (i < edge->use_count && (!earliest || edge->uses[i]->id < earliest->id)) earliest = edge->uses[i];
    }
    return earliest;
}

// Adds the group's readers in the graph's order, until one cannot join. Then adds the nodes after the first member
// whose results only the group reads.
static void grow(const cpu_lowering *lowering, group *g) {
    for (const fr_node *reader = next_reader(g); reader && try_to_add(lowering, g, reader);) reader = next_reader(g);
    for (int m = g->count - 1; m > 0; m--) {
        const fr_node *node = g->members[m];
        for (int i = 0; i < node->input_count; i++) {
            const fr_edge *edge = node->inputs[i];
            const fr_node *feeder = edge ? edge->producer : NULL;
            if (!feeder || feeder->id < g->members[0]->id || has_member(g, feeder) || leaves_group(g, edge)) continue;
            m += try_to_add(lowering, g, feeder);
        }
    }
}

static fr_status lower_group(cpu_lowering *lowering, const fr_node *last, const void *members) {
    const group *g = members;
    cpu_emitter emitter;
    int values[MAX_MEMBERS];
    fr_cpu_emitter_start(&emitter, lowering, &last->outputs[0]->shape);
    if (g->head) values[0] = fr_cpu_emit_standardising(&emitter, g->members[0]->outputs[0], g->head);
    for (int m = g->head != NULL; m < g->count; m++) values[m] = fr_cpu_emit_node(&emitter, g->members[m]);
    FR_TRY(emitter.status);
    for (int m = 0; m < g->count; m++) {
        const fr_edge *edge = g->members[m]->outputs[0];
        if (g->members[m] != last && !leaves_group(g, edge)) continue;
        fr_view view;
        FR_TRY(fr_cpu_output_like(lowering, edge, &emitter.main, &view));
        fr_cpu_program_output(&emitter.program, values[m], &view);
    }
    return fr_cpu_program_add_step(lowering, last, "elementwise", &emitter.program);
}

static fr_status start_group(cpu_lowering *lowering, group g) {
    grow(lowering, &g);
    if (g.count == 1) return lower_group(lowering, g.members[0], &g);
    const group *kept = fr_arena_copy(&lowering->work, &g, 1, sizeof g);
    FR_NEED(kept);
    for (int m = 1; m < g.count - 1; m++) fr_cpu_absorb(lowering, g.members[m]);
    fr_cpu_defer(lowering, g.members[g.count - 1], lower_group, kept);
    return NULL;
}

fr_status fr_cpu_standardise(cpu_lowering *lowering, const fr_node *node, const cpu_standardising *terms) {
    FR_NEED(terms = fr_arena_copy(&lowering->work, terms, 1, sizeof *terms));
    return start_group(lowering, (group){1, {node}, terms});
}

// Sum, Mean, Max or Min of more inputs than one program can read. Each step folds several into the result so far.
static fr_status lower_long_fold(cpu_lowering *lowering, const fr_node *node) {
    const fr_edge *output = node->outputs[0];
    cpu_operation operation = fr_node_is(node, OP_Max)   ? CPU_OP_MAXIMUM
                              : fr_node_is(node, OP_Min) ? CPU_OP_MINIMUM
                                                         : CPU_OP_ADD;
    cpu_emitter emitter;
    cpu_program *program = &emitter.program;
    fr_view so_far;
    for (int next = 0; next < node->input_count;) {
        fr_cpu_emitter_start(&emitter, lowering, &output->shape);
        int value = next ? fr_cpu_program_input(program, &so_far) : fr_cpu_emit_input(&emitter, node, next++);
        for (int read = 1; read < CPU_MAX_OPERANDS - 1 && next < node->input_count; read++)
            value = cpu_program_binary(program, operation, value, fr_cpu_emit_input(&emitter, node, next++));
        FR_TRY(emitter.status);
        if (next < node->input_count) {
            fr_order order = fr_view_order(&emitter.main);
            FR_TRY(fr_cpu_new_view(lowering, program->values[value].dtype, &output->shape, &order, &so_far));
        } else {
            FR_TRY(fr_cpu_output_like(lowering, output, &emitter.main, &so_far));
            if (fr_node_is(node, OP_Mean))
                value = cpu_program_binary(program, CPU_OP_DIVIDE, value, fr_cpu_program_constant(program, next));
        }
        fr_cpu_program_output(program, value, &so_far);
        FR_TRY(fr_cpu_program_add_step(lowering, node, "elementwise", program));
    }
    return NULL;
}

fr_status fr_cpu_convert_elementwise(void *builder, const fr_node *node) {
    if (node->input_count >= CPU_MAX_OPERANDS) return lower_long_fold(builder, node);
    if (fr_cpu_is_blocked_quantiser(node)) return fr_cpu_lower_blocked_quantiser(builder, node);
    if (!fr_cpu_can_emit(node)) return fr_cpu_generic_step(builder, node);
    bool fused = false;
    if (fr_node_is(node, OP_DequantizeLinear)) FR_TRY(fr_cpu_fuse_byte_readers(builder, node, &fused));
    if (fused) return NULL;
    FR_TRY(fr_cpu_fuse_prologue(builder, node, &fused));
    return fused ? NULL : start_group(builder, (group){1, {node}});
}
