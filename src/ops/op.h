// Operator descriptors: everything that Ferrule knows about an operator, apart from how to run it fast.
#ifndef FR_OPS_OP_H
#define FR_OPS_OP_H

#include "ops/schema.h"

#define FR_MICROSOFT "com.microsoft"
#define FR_ANY_COUNT (-1)

typedef struct fr_builder fr_builder;
typedef struct fr_row_case fr_row_case;

// One application of an operator to tensors whose shapes are exact.
typedef struct fr_call {
    const fr_node *node;
    const fr_tensor *const *in; // node->input_count of them, NULL where left out
    fr_tensor *out;             // node->output_count of them, with types set; no data where left out
    fr_arena *scratch;          // for temporaries and new strings; lasts until the call's results are taken
} fr_call;

enum fr_op_flags {
    FR_OP_ELEMENTWISE = 1 << 0, // each output element depends on the matching element of each broadcast input
    FR_OP_RESHAPE = 1 << 1,     // the output is the first input's elements, in order, under another shape
    FR_OP_MOVES_DATA = 1 << 2,  // copies elements to other places without computing, so their type does not matter
    FR_OP_SHAPE_ONLY = 1 << 3,  // reads its inputs' shapes but not their elements
    FR_OP_RANDOM = 1 << 4,      // gives other values each time
    FR_OP_CONTROL = 1 << 5,     // has bodies, and the runtime runs it
    FR_OP_HEAVY = 1 << 6,       // built on matmuls or convolutions, so worth a segment even if its shapes are unknown
    FR_OP_CUSTOM = 1 << 7,      // a user's own: it has no opcode and no evaluation, so only a backend can run it
    FR_OP_EXACT_TYPES = 1 << 8, // its inputs' types are part of its meaning, so they may not be widened
    FR_OP_INNER = 1 << 9,       // in FR_INNER: it has rules of its own, and `expand` for backends that do not take it
    FR_OP_NEVER_FOLDED = FR_OP_RANDOM | FR_OP_CUSTOM, // either keeps a node from being run early, merged or repeated
};

// An operator has `shapes` and `evaluate`; or `evaluate_values`; or `expand`; or is FR_OP_CONTROL or FR_OP_CUSTOM.
// Those of nn/packed_tokens.h have `shapes` alone.
// One that has both of the first two (Identity) uses `evaluate_values` for values that are not tensors.
struct fr_op {
    // These three cover all versions, and are only in the descriptor that fr_op_of gives. See ops/schema.h.
    int since;                            // the first opset that has the operator
    const fr_known_attribute *attributes; // set by FR_ATTRIBUTES
    const fr_change *history;             // set by FR_HISTORY

    int min_inputs;              // these must be present
    int max_inputs, max_outputs; // or FR_ANY_COUNT; a max_outputs of 0 means 1
    unsigned flags;
    uint32_t shape_inputs;   // FR_INPUT(i): the elements of input i decide the outputs' shapes
    uint32_t checked_inputs; // with a row rule: a bad element of input i is an error, so no row of it may be skipped
    int variant;             // tells apart operators, or versions, that share functions
    const struct fr_scalar_function *scalar; // what an operator of unary.c does to one element

    // Builds what follows from the attributes alone, such as a vocabulary or a compiled pattern, in `arena`. It runs
    // once for a node, before `types`, and the result is node->table. Runs on many threads read it, so it never
    // changes.
    fr_status (*tabulate)(const fr_node *node, fr_arena *arena, const void **table);
    // Checks attributes and input types, and sets the outputs' types. If NULL, they get the first input's.
    fr_status (*types)(fr_node *node, fr_arena *arena);
    // Checks the inputs' shapes and sets the outputs'. Only `shape_inputs` are sure to have data.
    fr_status (*shapes)(fr_call *call);
    // Fills the outputs with plain loops, once `shapes` has passed. Strings are copied by their pointers.
    fr_status (*evaluate)(fr_call *call);
    // For containers, and for outputs whose shapes depend on data. It makes the outputs that are not left out.
    fr_status (*evaluate_values)(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs);
    // Emits simpler nodes, and replaces the node's outputs with theirs. Shapes are not known. Needs `types`.
    fr_status (*expand)(fr_builder *builder, fr_node *node);
    // Arithmetic operations, after `shapes`. If NULL, one for each output element, or none for a reshape.
    double (*flops)(const fr_call *call);
    // The rank rule: what the hints on the inputs' edges tell of the outputs' shape, when `shapes` cannot be applied
    // at load. If NULL, an element-wise operator broadcasts the hints, and of any other nothing is known.
    fr_shape (*guess_shape)(const fr_node *node);

    // Which axes keep rows apart; see ops/row_rules.h. Element-wise operators and reshapes need neither of these.
    // For an operator that keeps its first input's axes in place and whose other inputs are parameters: a bit for each
    // axis along which elements affect each other, or a parameter varies. Rows stay apart along every other axis.
    uint32_t (*mixed_axes)(const fr_call *call);
    // For any other operator: follows an axis from the inputs to the outputs. Returns NULL, or why it cannot.
    const char *(*rows)(fr_row_case *at);
};

// Defines an operator that ONNX has had since `opset`, from the fields above. It must start a line in a file of
// src/ops, where the build finds it and makes OP_code. `code` is its name, after MS_, ML_, PREVIEW_ or INNER_ in those
// domains.
//
//     FR_OPERATOR(Trilu, 14, FR_INPUTS(1, 2), .shapes = ..., .evaluate = ..., FR_ATTRIBUTES({"upper", ATTR_SWITCH}));
#define FR_OPERATOR(code, opset, ...) const fr_op fr_op_##code = {.since = (opset), __VA_ARGS__}
#define FR_INPUTS(least, most) .min_inputs = (least), .max_inputs = (most)
#define FR_INPUT(index) (1u << (index))

// The operator's descriptor; NULL for OP_UNKNOWN.
const fr_op *fr_op_of(fr_opcode opcode);
// The rules that serve at an opset: those of fr_op_of, or older ones from its history. NULL before the operator
// existed. Loading stores them in node->op. Only an operator's own file knows how its versions differ: passes and
// backends get one meaning from ops/parameters.h, and never compare opsets.
const fr_op *fr_op_version(fr_opcode opcode, int opset);
// The same by name. `domain` is "" for ONNX's own.
const fr_op *fr_op_find(const char *domain, const char *name, int opset);

static inline const fr_tensor *fr_call_input(const fr_call *call, int index) {
    return index < call->node->input_count ? call->in[index] : NULL;
}

// Whether the node's output shapes follow from its input shapes and `shape_inputs`, all being tensors of known types.
bool fr_node_is_static(const fr_node *node);
bool fr_input_types_are_known(const fr_node *node);

// The drivers below name the node in their errors.
// Checks the counts of inputs and outputs, builds the node's table, then applies the type rule. `node->op` is not NULL.
// Where an input's type is unknown, an output's may stay so, and fr_node_evaluate applies the rule again to the real
// values.
fr_status fr_node_infer_types(fr_node *node, fr_arena *arena);
// Sets the types and shapes of call->out, and checks them against the limits.
fr_status fr_call_shapes(fr_call *call);
// Evaluates, unless every output is empty.
fr_status fr_call_evaluate(fr_call *call);
double fr_call_flops(const fr_call *call);
// Evaluates any node that has `evaluate` or `evaluate_values`. On failure, no output is left set.
fr_status fr_node_evaluate(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs);

// The same with more control, for an interpreter.
typedef struct fr_evaluation {
    ferrule_value *const *inputs;
    ferrule_value **outputs;
    ferrule_value *const *destinations; // NULL, or for each output NULL or a tensor to fill if it fits
    fr_arena scratch;                   // the caller resets and frees it
    bool count_flops;
    double flops;
} fr_evaluation;

fr_status fr_evaluation_run(fr_evaluation *work, const fr_node *node);

// Brings an axis in [-rank, rank) into [0, rank).
fr_status fr_axis_resolve(int64_t axis, int rank, int *resolved);

#endif
