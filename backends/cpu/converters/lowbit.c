// MatMulNBits. Nodes that read one input, such as a decoder's query, key and value, become one step. Where two of their
// results are only multiplied together, as in a gated linear unit, the step does that too.
#include "cpu/converters/lowbit.h"

#include "cpu/converters/converters.h"
#include "cpu/live_rows.h"

#define MAX_SIBLINGS 4

typedef struct sibling {
    const fr_node *node;
    cpu_lowbit_matrix weights;
    cpu_fusion fusion;
    const struct sibling *gate; // the later sibling that its result is multiplied by, or NULL
    bool is_gate;
    fr_view output;
    int64_t output_stride;
} sibling;

typedef struct siblings {
    sibling members[MAX_SIBLINGS];
    int count;
} siblings;

static fr_status add_sibling(cpu_lowering *lowering, const fr_node *node, siblings *group) {
    sibling *added = &group->members[group->count++];
    const fr_edge *out = node->outputs[0], *bias = fr_node_input(node, FR_NBITS_BIAS);
    *added = (sibling){node, .fusion = fr_cpu_fusion_start(out, out->shape.rank - 1)};
    fr_cpu_absorb(lowering, node);
    FR_TRY(fr_cpu_pack_lowbit(lowering, node, &added->weights));
    if (bias) FR_TRY(fr_cpu_fuse_bias(lowering, &added->fusion, bias, 1));
    return fr_cpu_fuse_readers(lowering, &added->fusion, false);
}

// Whether the node is a MatMulNBits of `input` that has yet to be lowered. If so, gives its sizes.
static bool is_candidate(const cpu_lowering *lowering, const fr_node *node, const fr_edge *input, fr_nbits *sizes) {
    if (!fr_node_is(node, OP_MS_MatMulNBits) || node->inputs[FR_NBITS_A] != input || !node->outputs[0] ||
        fr_cpu_is_absorbed(lowering, node))
        return false;
    ferrule_status_free(fr_nbits_of(node, sizes)); // it passed when the model was loaded
    return true;
}

static bool can_share_input(const fr_nbits *a, const fr_nbits *b) {
    return a->bits == b->bits && a->block == b->block && a->rounds_input == b->rounds_input;
}

static fr_status find_siblings(cpu_lowering *lowering, const fr_node *first, siblings *group) {
    const fr_edge *input = first->inputs[FR_NBITS_A];
    FR_TRY(add_sibling(lowering, first, group));
    for (int i = 0; i < input->use_count && group->count < MAX_SIBLINGS; i++) {
        fr_nbits sizes;
        if (is_candidate(lowering, input->uses[i], input, &sizes) &&
            can_share_input(&sizes, &group->members[0].weights.sizes))
            FR_TRY(add_sibling(lowering, input->uses[i], group));
    }
    return NULL;
}

bool fr_cpu_is_only_rounded(const cpu_lowering *lowering, const fr_edge *edge) {
    fr_nbits first = {0}, other;
    if (edge->is_output || !edge->use_count || edge->use_count > MAX_SIBLINGS ||
        !is_candidate(lowering, edge->uses[0], edge, &first))
        return false;
    for (int i = 1; i < edge->use_count; i++)
        if (!is_candidate(lowering, edge->uses[i], edge, &other) || !can_share_input(&first, &other)) return false;
    return first.rounds_input;
}

// Absorbs a Mul that is the only reader of this member's result and of a later member's. Returns the edge that the
// member then writes.
static const fr_edge *absorb_gating(cpu_lowering *lowering, siblings *group, sibling *member) {
    const fr_edge *result = member->fusion.result;
    const fr_node *product = fr_cpu_sole_reader(lowering, result);
    const fr_edge *other = fr_node_is(product, OP_Mul) ? fr_cpu_other_operand(&member->fusion, product) : NULL;
    if (!other || fr_cpu_sole_reader(lowering, other) != product || !fr_shape_equal(&other->shape, &result->shape))
        return result;
    for (sibling *gate = member + 1; gate < group->members + group->count; gate++) {
        if (gate->fusion.result != other) continue;
        gate->is_gate = true;
        member->gate = gate;
        fr_cpu_absorb(lowering, product);
        return product->outputs[0];
    }
    return result;
}

static void add_factor(cpu_lowering *lowering, const sibling *member, cpu_lowbit_output *output) {
    output->factors[output->factor_count++] =
        (cpu_lowbit_factor){member->weights, member->fusion.bias, fr_cpu_plan_epilogue(lowering, &member->fusion)};
}

// Adds the step for `node` and its siblings, which reads its rows from `a`.
static fr_status add_step(cpu_lowering *lowering, const fr_node *node, const fr_edge *a, cpu_lowbit_step **added) {
    fr_view input;
    int64_t input_stride;
    siblings group = {0};
    FR_TRY(fr_cpu_rows_view(lowering, a, a->shape.rank - 1, &input, &input_stride));
    FR_TRY(find_siblings(lowering, node, &group));

    const fr_nbits *sizes = &group.members[0].weights.sizes;
    cpu_step_info info = {node,
                          sizes->rounds_input ? "low-bit dense int8" : "low-bit dense",
                          fr_cpu_run_lowbit,
                          sizeof(cpu_lowbit_step),
                          .bytes = 4.0 * (double)fr_shape_count(&a->shape),
                          .is_float_gemm = true};
    fr_precision chosen = node->choice.precision;
    if (chosen == FR_PRECISION_WEIGHTS_INT8 || chosen == FR_PRECISION_WEIGHTS_INT4) info.precision = chosen;
    for (sibling *member = group.members; member < group.members + group.count; member++) {
        info.flops += member->node->flops;
        info.bytes += (double)(member->weights.panel_count * member->weights.panel_bytes);
        if (member->is_gate) continue;
        const fr_edge *result = absorb_gating(lowering, &group, member);
        FR_TRY(fr_cpu_rows_output(lowering, result, member->fusion.axis, &member->output, &member->output_stride));
        info.bytes += 4.0 * (double)fr_shape_count(&result->shape);
    }

    info.params_size += group.count * sizeof(cpu_lowbit_output);
    cpu_lowbit_step *step = *added = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    step->input = fr_cpu_use(lowering, &input);
    step->input_stride = input_stride;
    step->M = fr_shape_count(&a->shape) / sizes->k;
    // The results are all packed if the input is.
    if (a->token_set) fr_cpu_follow_rows(lowering, &group.members[0].output, &step->M);
    for (const sibling *member = group.members; member < group.members + group.count; member++) {
        if (member->is_gate) continue;
        cpu_lowbit_output *output = &step->outputs[step->output_count++];
        output->rows = fr_cpu_use(lowering, &member->output);
        output->stride = member->output_stride;
        add_factor(lowering, member, output);
        if (member->gate) add_factor(lowering, member->gate, output);
    }
    return NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowbit_step *step;
    FR_TRY(add_step(builder, node, node->inputs[FR_NBITS_A], &step));
    return fr_cpu_plan_lowbit(builder, step);
}

fr_status fr_cpu_lower_norm_into_lowbit(cpu_lowering *lowering, const fr_node *norm, const fr_view *scale,
                                        const fr_view *bias, const fr_edge *result) {
    cpu_lowbit_step *step;
    FR_TRY(add_step(lowering, result->uses[0], norm->inputs[0], &step));
    step->norm =
        (cpu_lowbit_norm){true, fr_node_is(norm, OP_LayerNormalization), ferrule_node_float(norm, "epsilon", 1e-5f)};
    if (scale) step->norm.scale = fr_cpu_use(lowering, scale);
    if (bias) step->norm.bias = fr_cpu_use(lowering, bias);
    return fr_cpu_plan_lowbit(lowering, step);
}

static const char *check(const ferrule_device *device, const fr_node *node) {
    (void)device;
    int64_t bits = ferrule_node_int(node, "bits", 4);
    if (fr_node_input(node, FR_NBITS_GROUPS)) return "its blocks are reordered";
    return bits == 4 || bits == 8 ? NULL : "its weights have neither 4 nor 8 bits";
}

CPU_CONVERTER(lowbit, FR_OPS(MS_MatMulNBits), CPU_FLOATS, convert, .domain = FR_MICROSOFT,
              .constant_inputs = FERRULE_BIT(FR_NBITS_B) | FERRULE_BIT(FR_NBITS_SCALES) |
                                 FERRULE_BIT(FR_NBITS_ZERO_POINTS) | FERRULE_BIT(FR_NBITS_BIAS),
              .check = check);
