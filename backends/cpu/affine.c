#include "cpu/affine.h"

#include <float.h>
#include <math.h>

#include "cpu/magnitudes.h"
#include "ops/op.h"
#include "ops/parameters.h"

#define MAX_LINKS 12
// Outside this range of scales, an intermediate value could overflow or underflow in the graph but not in the folded
// form.
#define LARGEST_SCALE 0x1p40
#define SMALLEST_SCALE 0x1p-40
// The limit on a scaled weight, which leaves room for Winograd's transforms to enlarge it.
#define LARGEST_WEIGHT 0x1p120
// A scaled weight may underflow if its channel's bias is at least this large. The error is at most 2^-150 times the
// input, which is below the bias's last place for inputs up to 1e25. Trained models have such weights in dead channels.
#define MASKING_BIAS 0x1p-40
// Added constants count as cancelling if the running bias was once this many times its final magnitude. The graph then
// rounds at the larger magnitude, which the folded form would not.
#define CANCELLATION 64
// Batch normalisation exists to remove an offset, so up to this many standard deviations do not count as cancellation.
#define USUAL_DEVIATIONS 1024
// How many nodes ahead to look for a step function, such as Floor.
#define LOOK_AHEAD 3

typedef enum link_kind { RESHAPE, ADD, SUBTRACT, MULTIPLY, DIVIDE, NORMALISE } link_kind;

typedef struct affine_link {
    link_kind kind;
    const fr_node *node;
    cpu_constant operands[4];
    float epsilon;
} affine_link;

typedef struct affine_chain {
    int count;
    affine_link links[MAX_LINKS];
} affine_chain;

// ---- Finding a chain ----

// Whether the edge is a constant of the model itself. One that was folded from the signature's values has no key, and
// scaling by it would pack and keep the weights again for each signature.
static bool is_fixed(const fr_edge *edge) {
    return edge->weight && !fr_key_equal(edge->weight->key, (fr_key){0});
}

static bool is_inference_batch_norm(const cpu_fusion *fusion, const fr_node *node) {
    for (int i = 1; i < 5; i++) {
        const fr_edge *edge = node->inputs[i];
        if (fr_node_output(node, i) || !is_fixed(edge) || edge->type.dtype != FERRULE_FLOAT32 || edge->shape.rank != 1)
            return false;
    }
    return fusion->axis == 1 && !fr_batch_norm_is_training(node);
}

// Whether the node, which reads the fusion's result, can be a link of a chain.
static bool kind_of(const cpu_fusion *fusion, const fr_node *node, link_kind *kind) {
    bool first = node->inputs[0] == fusion->result;
    *kind = fr_node_is(node, OP_Add)                  ? ADD
            : fr_node_is(node, OP_Sub)                ? SUBTRACT
            : fr_node_is(node, OP_Mul)                ? MULTIPLY
            : fr_node_is(node, OP_Div)                ? DIVIDE
            : fr_node_is(node, OP_BatchNormalization) ? NORMALISE
                                                      : RESHAPE;
    if (*kind == RESHAPE) return fr_cpu_keeps_rows(fusion, node);
    if (*kind == NORMALISE) return first && is_inference_batch_norm(fusion, node);
    const fr_edge *other = fr_cpu_other_operand(fusion, node);
    if (!other || !other->weight || !fr_cpu_is_per_channel(fusion, other)) return false;
    return (first || *kind == ADD || *kind == MULTIPLY) && (*kind < MULTIPLY || is_fixed(other));
}

static bool is_step_function(const fr_node *node) {
    static const fr_opcode names[] = {OP_Ceil, OP_Equal,       OP_Floor, OP_Greater, OP_GreaterOrEqual,
                                      OP_Less, OP_LessOrEqual, OP_Mod,   OP_Round};
    for (size_t i = 0; i < FR_COUNT_OF(names); i++)
        if (fr_node_is(node, names[i])) return true;
    return fr_node_is(node, OP_Cast) && fr_dtype_is_integer(node->outputs[0]->type.dtype);
}

// A step function turns an error in the last place into a whole step. For example, Floor(sum / 7) needs a true
// division, and not weights that were scaled by 1 / 7.
static bool feeds_step_function(const fr_edge *edge, int depth) {
    for (int i = 0; i < edge->use_count; i++) {
        const fr_node *node = edge->uses[i];
        if (!node->outputs[0]) continue;
        bool passes = node->op->flags & (FR_OP_ELEMENTWISE | FR_OP_RESHAPE) || fr_node_is(node, OP_Transpose);
        if (is_step_function(node) || (passes && depth > 1 && feeds_step_function(node->outputs[0], depth - 1)))
            return true;
    }
    return false;
}

static fr_status find_chain(cpu_lowering *lowering, cpu_fusion ahead, bool can_scale, affine_chain *chain) {
    for (chain->count = 0; chain->count < MAX_LINKS; chain->count++) {
        affine_link *link = &chain->links[chain->count];
        const fr_node *node = link->node = fr_cpu_sole_reader(lowering, ahead.result);
        if (!node || !node->outputs[0] || !kind_of(&ahead, node, &link->kind)) break;
        if (link->kind >= MULTIPLY && (!can_scale || feeds_step_function(node->outputs[0], LOOK_AHEAD))) break;
        if (link->kind == NORMALISE) {
            link->epsilon = ferrule_node_float(node, "epsilon", 1e-5f);
            for (int i = 0; i < 4; i++) FR_TRY(fr_cpu_read_constant(lowering, node->inputs[i + 1], &link->operands[i]));
        } else if (link->kind != RESHAPE) {
            FR_TRY(fr_cpu_read_constant(lowering, fr_cpu_other_operand(&ahead, node), link->operands));
        }
        fr_cpu_fusion_advance(&ahead, node);
    }
    return NULL;
}

// ---- Folding it ----

// One channel's sum * scale + bias. `peak` is the largest that the bias has been, in the units of the present value.
typedef struct channel_terms {
    double scale, bias, peak;
} channel_terms;

static double operand(const affine_link *link, int index, int64_t channel) {
    return ((const float *)link->operands[index].elements)[channel * link->operands[index].step];
}

// These two functions return whether the terms are still in the safe range, which NaN is not.
static bool add_term(channel_terms *terms, double term) {
    terms->bias += term;
    if (fabs(terms->bias) > terms->peak) terms->peak = fabs(terms->bias);
    return fabs(terms->bias) <= CPU_LARGEST_BIAS;
}

static bool multiply_terms(channel_terms *terms, double factor) {
    bool undoes_underflow = fabs(terms->scale) < SMALLEST_SCALE && fabs(factor) > 1;
    *terms = (channel_terms){terms->scale * factor, terms->bias * factor, terms->peak * fabs(factor)};
    return !undoes_underflow && fabs(terms->scale) <= LARGEST_SCALE && fabs(terms->bias) <= CPU_LARGEST_BIAS;
}

static bool apply_link(const affine_link *link, int64_t channel, channel_terms *terms) {
    enum { SCALE, BIAS, MEAN, VARIANCE };
    if (link->kind == RESHAPE) return true;
    double value = operand(link, 0, channel);
    if (link->kind == ADD || link->kind == SUBTRACT) return add_term(terms, link->kind == ADD ? value : -value);
    if (link->kind != NORMALISE) return value != 0 && multiply_terms(terms, link->kind == DIVIDE ? 1 / value : value);
    double deviation = sqrt(operand(link, VARIANCE, channel) + link->epsilon);
    if (terms->peak <= USUAL_DEVIATIONS * deviation) terms->peak = 0;
    terms->bias -= operand(link, MEAN, channel);
    return multiply_terms(terms, operand(link, SCALE, channel) / deviation) &&
           add_term(terms, operand(link, BIAS, channel));
}

// Whether scaling a number of this magnitude takes it below the normal range, with no bias large enough to hide the
// error.
static bool underflows(double size, double scale, double bias) {
    return scale != 0 && fabs(scale) < 1 && size * fabs(scale) < FLT_MIN && fabs(bias) < MASKING_BIAS;
}

typedef enum verdict { SAFE, OUT_OF_RANGE, CANCELS } verdict;

// Evaluates the chain for each channel, and fills whichever of the scale and bias `folded` has. Among many channels one
// bias is often near 0 by chance, so a peak counts as cancellation only if it is also large beside the mean bias.
static verdict combine(const cpu_fusion *fusion, const affine_chain *chain, const cpu_fusion *folded) {
    double total = 0, cancelled = 0;
    for (int64_t i = 0; i < fusion->channels; i++) {
        double bias = fusion->bias ? fusion->bias[i] : 0;
        channel_terms terms = {fusion->scale ? fusion->scale[i] : 1, bias, fabs(bias)};
        for (int k = 0; k < chain->count; k++)
            if (!apply_link(&chain->links[k], i, &terms)) return OUT_OF_RANGE;
        if (underflows(1, terms.scale, terms.bias)) return OUT_OF_RANGE;
        if (terms.peak > CANCELLATION * fabs(terms.bias) && terms.peak > cancelled) cancelled = terms.peak;
        total += fabs(terms.bias);
        if (folded->scale) folded->scale[i] = (float)terms.scale;
        if (folded->bias) folded->bias[i] = (float)terms.bias;
    }
    return cancelled > CANCELLATION * total / (double)fusion->channels ? CANCELS : SAFE;
}

fr_status fr_cpu_weights_take_scale(cpu_lowering *lowering, const cpu_fusion *fusion, bool *safe) {
    *safe = !fusion->scale || fusion->weights->weight;
    if (!fusion->scale || !*safe) return NULL;
    cpu_magnitudes weights;
    FR_TRY(fr_cpu_weight_magnitudes(lowering, fusion->weights, &weights));
    for (int64_t i = 0; i < fusion->channels && *safe; i++) {
        double scale = fabsf(fusion->scale[i]);
        *safe = (scale <= 1 || weights.largest * scale <= LARGEST_WEIGHT) &&
                !underflows(weights.smallest, scale, fusion->bias ? fusion->bias[i] : 0);
    }
    return NULL;
}

// The index of the first link whose kind is in this set, or the chain's length.
static int first_of(const affine_chain *chain, unsigned kinds) {
    int place = 0;
    while (place < chain->count && !(kinds >> chain->links[place].kind & 1)) place++;
    return place;
}

// Shortens the chain until folding it is safe, and gives its scale and bias.
static fr_status fold_safe_part(cpu_lowering *lowering, const cpu_fusion *fusion, affine_chain *chain,
                                cpu_fusion *folded) {
    const unsigned terms = 1 << ADD | 1 << SUBTRACT | 1 << NORMALISE;
    const unsigned factors = 1 << MULTIPLY | 1 << DIVIDE | 1 << NORMALISE;
    float *scale = NULL, *bias = NULL;
    while (first_of(chain, terms | factors) < chain->count) {
        bool scales = first_of(chain, factors) < chain->count, safe = true;
        bool has_scale = scales || fusion->scale, has_bias = first_of(chain, terms) < chain->count || fusion->bias;
        if (has_scale && !scale) FR_NEED(scale = fr_cpu_channel_vector(lowering, fusion));
        if (has_bias && !bias) FR_NEED(bias = fr_cpu_channel_vector(lowering, fusion));
        folded->scale = has_scale ? scale : NULL;
        folded->bias = has_bias ? bias : NULL;
        verdict found = combine(fusion, chain, folded);
        if (found == SAFE && scales && !fusion->scales_sums) FR_TRY(fr_cpu_weights_take_scale(lowering, folded, &safe));
        if (found == SAFE && safe) return NULL;
        // After a cancellation no added constant is folded, so that each addition rounds as it does in the graph.
        chain->count = found == CANCELS ? first_of(chain, terms) : chain->count - 1;
    }
    *folded = *fusion;
    return NULL;
}

fr_status fr_cpu_fold_affine(cpu_lowering *lowering, cpu_fusion *fusion, bool can_scale) {
    affine_chain chain;
    cpu_fusion folded = *fusion;
    FR_TRY(find_chain(lowering, *fusion, can_scale, &chain));
    FR_TRY(fold_safe_part(lowering, fusion, &chain, &folded));
    *fusion = folded;
    for (int i = 0; i < chain.count; i++) {
        fr_cpu_absorb(lowering, chain.links[i].node);
        fr_cpu_fusion_advance(fusion, chain.links[i].node);
    }
    return NULL;
}
