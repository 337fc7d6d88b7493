// Linking parsed messages into a graph: names become edges, functions are inlined, and captures are made explicit.
#include <string.h>

#include "onnx/proto.h"

// Both count what inlining makes, so that a few nested calls cannot ask for billions.
#define MAX_NODES 1000000
#define MAX_LINKS 10000000 // inputs, outputs, attributes, captures and declarations

typedef struct linker {
    fr_model *model;
    fr_arena scratch;
    fr_map functions; // by domain, name and overload
    fr_map values;    // edges, by scope and name
    fr_map captures;  // a body's edges, by its frame and the outer edge's id
    fr_map imports;   // opsets, by the list that holds them and their domain
    fr_map node_names;
    const fr_opset_list *opsets; // the model's
    size_t node_count, link_count, serial;
    int depth;
} linker;

// A graph under construction.
typedef struct frame {
    size_t serial;
    fr_graph *graph;
    struct frame *outer;    // of a body
    fr_edge_list *captured; // the outer edges that this body and those beside it read; may repeat
} frame;

// A place where names have meaning: a graph, or one call of a function.
typedef struct scope {
    size_t serial;
    frame *frame;                      // where its nodes go
    const struct scope *enclosing;     // whose names it sees too
    const fr_function_proto *function; // that it is in, if any, with that function's call:
    const fr_node_proto *call;
    const struct scope *caller;
    const char *prefix; // of its nodes' names
} scope;

// An attribute with references followed, and the scope that its body's names belong to.
typedef struct bound_attribute {
    const fr_attribute_proto *proto;
    const scope *scope;
} bound_attribute;

// Stands for a function's input that its call left out.
static fr_edge left_out;

static fr_status link_graph(linker *state, const fr_graph_proto *proto, scope *here);
static fr_status link_nodes(linker *state, const fr_node_proto_list *nodes, const scope *here);

static fr_status spend(linker *state, size_t nodes, size_t links) {
    state->node_count += nodes;
    state->link_count += links;
    if (state->node_count <= MAX_NODES && state->link_count <= MAX_LINKS) return NULL;
    return fr_error(FERRULE_LIMIT_EXCEEDED,
                    "with its functions inlined, the model is past the limit of %d nodes or %d links", MAX_NODES,
                    MAX_LINKS);
}

static fr_status descend(linker *state) {
    if (++state->depth <= FR_MAX_NESTING) return NULL;
    return fr_error(FERRULE_LIMIT_EXCEEDED,
                    "functions and bodies nest deeper than the limit of %d, or a function calls itself",
                    FR_MAX_NESTING);
}

// ---- Names ----

static fr_key value_key(const scope *here, const char *name) {
    return fr_key_string((fr_key){here->serial}, name);
}

static fr_edge *own_value(const linker *state, const scope *here, const char *name) {
    return name[0] ? fr_map_get(&state->values, value_key(here, name)) : NULL;
}

static fr_status bind(linker *state, const scope *here, const char *name, fr_edge *edge) {
    size_t before = state->values.count;
    FR_NEED(edge && fr_map_put(&state->values, value_key(here, name), edge));
    return state->values.count > before ? NULL : fr_error(FERRULE_INVALID_MODEL, "'%s' is defined twice", name);
}

static fr_key capture_key(const frame *body, const fr_edge *outer) {
    return fr_key_int((fr_key){body->serial}, (int64_t)outer->id);
}

// Brings an edge of `owner` into a frame within it.
static fr_status capture(linker *state, const frame *owner, frame *inner, fr_edge **edge) {
    if (inner == owner) return NULL;
    FR_TRY(capture(state, owner, inner->outer, edge));
    fr_edge *outer = *edge;
    fr_key key = capture_key(inner, outer);
    *edge = fr_map_get(&state->captures, key);
    if (*edge) return NULL;
    FR_NEED((*edge = fr_graph_add_edge(inner->graph, outer->name)) && fr_map_put(&state->captures, key, *edge));
    FR_NEED(FR_PUSH(&state->scratch, *inner->captured, outer));
    return spend(state, 0, 1);
}

// Gives NULL for what is left out.
static fr_status look_up(linker *state, const scope *here, const char *name, fr_edge **edge) {
    *edge = NULL;
    if (!name[0]) return NULL;
    for (const scope *holder = here; holder; holder = holder->enclosing) {
        fr_edge *found = own_value(state, holder, name);
        if (!found) continue;
        if (found == &left_out) return NULL;
        *edge = found;
        return capture(state, holder->frame, here->frame, edge);
    }
    return fr_error(FERRULE_INVALID_MODEL, "'%s' is not an input, a weight or the output of any node", name);
}

// How many bytes of a name are kept if it is cut to `most`, between two characters.
static int kept_bytes(const char *name, size_t most) {
    size_t length = strnlen(name, most);
    while (length && ((unsigned char)name[length] & 0xC0) == 0x80) length--;
    return (int)length;
}

// Bundles keep these names, so the rules in docs/bundle-format.md must not change.
static fr_status name_node(linker *state, const scope *here, const fr_node_proto *proto, const char **name) {
    fr_arena *arena = &state->model->arena;
    const char *base = proto->name[0] ? proto->name : proto->op_type;
    if (here->prefix) {
        FR_NEED(base = fr_arena_format(arena, "%.*s/%.*s", kept_bytes(here->prefix, 200), here->prefix,
                                       kept_bytes(base, 200), base));
    }
    *name = proto->name[0] ? base : NULL;
    for (size_t suffix = state->node_count - 1; !*name || fr_map_get(&state->node_names, fr_name_key(*name));
         suffix++) {
        FR_NEED(*name = fr_arena_format(arena, "%.*s#%zu", kept_bytes(base, 400), base, suffix));
        FR_TRY(spend(state, 0, 1));
    }
    FR_NEED(fr_map_put(&state->node_names, fr_name_key(*name), state));
    return NULL;
}

// ---- Opsets and functions ----

static fr_key import_key(const fr_opset_list *opsets, const char *domain) {
    return fr_key_string((fr_key){(uintptr_t)opsets}, domain);
}

static fr_status index_imports(linker *state, const fr_opset_list *opsets) {
    for (size_t i = 0; i < opsets->count; i++) {
        FR_NEED(fr_map_put(&state->imports, import_key(opsets, opsets->items[i].domain), &opsets->items[i]));
    }
    return NULL;
}

// A domain that is not imported is at its first version.
static int opset_of(const linker *state, const scope *here, const char *domain) {
    const fr_opset_import *import = NULL;
    if (here->function) import = fr_map_get(&state->imports, import_key(&here->function->opsets, domain));
    if (!import) import = fr_map_get(&state->imports, import_key(state->opsets, domain));
    return import ? import->version : 1;
}

static fr_key function_key(const char *domain, const char *name, const char *overload) {
    return fr_key_string(fr_key_string(fr_name_key(domain), name), overload);
}

static const fr_function_proto *function_of(const linker *state, const fr_node_proto *node) {
    if (!state->functions.count) return NULL;
    return fr_map_get(&state->functions, function_key(node->domain, node->op_type, node->overload));
}

static const fr_attribute_proto *find_attribute(const fr_attribute_proto_list *attributes, const char *name) {
    for (size_t i = 0; i < attributes->count; i++) {
        if (strcmp(attributes->items[i].value.name, name) == 0) return &attributes->items[i];
    }
    return NULL;
}

// The result has no `proto` if the attribute refers to one that was not given and has no default.
static bound_attribute bind_attribute(const fr_attribute_proto *proto, const scope *here) {
    if (!proto || !proto->reference) return (bound_attribute){proto, here};
    if (!here->function) return (bound_attribute){0};
    bound_attribute given = bind_attribute(find_attribute(&here->call->attributes, proto->reference), here->caller);
    if (given.proto) return given;
    const fr_attribute_proto *fallback = find_attribute(&here->function->defaults, proto->reference);
    return (bound_attribute){fallback && !fallback->reference ? fallback : NULL, here};
}

static fr_status return_output(linker *state, const scope *inside, const char *name, fr_edge *outside) {
    fr_edge *result;
    FR_TRY(look_up(state, inside, name, &result));
    result = fr_edge_resolve(result);
    if (!result || result == outside) return fr_error(FERRULE_INVALID_MODEL, "nothing computes '%s'", outside->name);
    if (result->producer) {
        result->name = outside->name;
        if (fr_type_is_known(&outside->type)) result->type = outside->type;
        if (outside->shape.rank != FR_UNKNOWN) result->shape = outside->shape;
    }
    fr_edge_replace(outside, result);
    return NULL;
}

static fr_status inline_call(linker *state, const fr_node_proto *call, const char *name, const scope *here) {
    const fr_function_proto *function = function_of(state, call);
    if (call->inputs.count > function->inputs.count || call->outputs.count > function->outputs.count) {
        return fr_error(FERRULE_INVALID_MODEL, "it has more inputs or outputs than its function");
    }
    FR_TRY(descend(state));
    FR_TRY(spend(state, 0, function->inputs.count));
    scope inside = {++state->serial, here->frame, .function = function, .call = call, .caller = here, .prefix = name};
    for (size_t i = 0; i < function->inputs.count; i++) {
        fr_edge *argument;
        FR_TRY(look_up(state, here, i < call->inputs.count ? call->inputs.items[i] : "", &argument));
        FR_TRY(bind(state, &inside, function->inputs.items[i], argument ? argument : &left_out));
    }
    FR_TRY(link_nodes(state, &function->nodes, &inside));
    for (size_t i = 0; i < call->outputs.count; i++) {
        fr_edge *output = own_value(state, here, call->outputs.items[i]);
        if (output) FR_TRY(return_output(state, &inside, function->outputs.items[i], output));
    }
    state->depth--;
    return NULL;
}

// ---- Bodies ----

typedef struct node_bodies {
    FR_LIST(frame *) frames;
    fr_edge_list captured;
} node_bodies;

static fr_status link_body(linker *state, bound_attribute bound, const scope *here, node_bodies *bodies,
                           fr_graph **body) {
    fr_graph *owner = here->frame->graph;
    FR_TRY(descend(state));
    FR_NEED(FR_PUSH(&owner->arena, owner->bodies, NULL));
    FR_NEED(*body = owner->bodies.items[owner->bodies.count - 1] =
                fr_graph_create(bound.proto->body->name, owner->opset));
    frame made = {++state->serial, *body, here->frame, &bodies->captured};
    scope inside = *bound.scope;
    inside.serial = made.serial;
    inside.enclosing = bound.scope;
    FR_NEED(inside.frame = fr_arena_copy(&state->scratch, &made, 1, sizeof made));
    FR_NEED(FR_PUSH(&state->scratch, bodies->frames, inside.frame));
    FR_TRY(link_graph(state, bound.proto->body, &inside));
    state->depth--;
    return NULL;
}

// Gives every body of a node the same captures, each once, as its last inputs.
static fr_status close_bodies(linker *state, node_bodies *bodies) {
    frame listed = {++state->serial};
    size_t count = 0;
    for (size_t i = 0; i < bodies->captured.count; i++) {
        fr_edge *outer = bodies->captured.items[i];
        if (fr_map_get(&state->captures, capture_key(&listed, outer))) continue;
        FR_NEED(fr_map_put(&state->captures, capture_key(&listed, outer), outer));
        bodies->captured.items[count++] = outer;
    }
    bodies->captured.count = count;
    for (size_t index = 0; index < bodies->frames.count; index++) {
        const frame *body = bodies->frames.items[index];
        FR_TRY(spend(state, 0, count));
        for (size_t i = 0; i < count; i++) {
            const fr_edge *outer = bodies->captured.items[i];
            fr_edge *inner = fr_map_get(&state->captures, capture_key(body, outer));
            if (!inner) FR_NEED(inner = fr_graph_add_edge(body->graph, outer->name));
            FR_NEED(FR_PUSH(&body->graph->arena, body->graph->inputs, inner));
        }
        FR_TRY(fr_graph_sort(body->graph));
    }
    return NULL;
}

// ---- Nodes ----

static bool is_constant(const linker *state, const fr_node_proto *node) {
    return !node->domain[0] && strcmp(node->op_type, "Constant") == 0 && !function_of(state, node);
}

static bool is_constant_value(const char *name, ferrule_attribute_kind kind) {
    static const char *const names[] = {
        [FERRULE_ATTRIBUTE_FLOAT] = "value_float",   [FERRULE_ATTRIBUTE_FLOATS] = "value_floats",
        [FERRULE_ATTRIBUTE_INT] = "value_int",       [FERRULE_ATTRIBUTE_INTS] = "value_ints",
        [FERRULE_ATTRIBUTE_STRING] = "value_string", [FERRULE_ATTRIBUTE_STRINGS] = "value_strings",
        [FERRULE_ATTRIBUTE_TENSOR] = "value",
    };
    if (kind == FERRULE_ATTRIBUTE_TENSOR && !strcmp(name, "sparse_value")) return true;
    return names[kind] && !strcmp(name, names[kind]);
}

// Leaves `value` NULL if the node has none. Names that start with two underscores are tools' notes.
static fr_status find_constant_value(const fr_node_proto *node, const scope *here, const fr_attribute **value) {
    for (size_t i = 0; i < node->inputs.count + node->outputs.count; i++) {
        bool is_input = i < node->inputs.count;
        const char *name = is_input ? node->inputs.items[i] : node->outputs.items[i - node->inputs.count];
        if (!name[0] || i == node->inputs.count) continue;
        return fr_error(FERRULE_UNSUPPORTED, "Ferrule does not know its %s '%s'", is_input ? "input" : "output", name);
    }
    for (size_t i = 0; i < node->attributes.count; i++) {
        const char *name = node->attributes.items[i].value.name;
        const fr_attribute_proto *given = bind_attribute(&node->attributes.items[i], here).proto;
        if (!given || !strncmp(name, "__", 2)) continue;
        if (!is_constant_value(name, given->value.kind))
            return fr_error(FERRULE_UNSUPPORTED, "Ferrule does not know its attribute '%s', or not with this type",
                            name);
        if (*value) return fr_error(FERRULE_INVALID_MODEL, "its attribute '%s' is a second value", name);
        *value = &given->value;
    }
    return NULL;
}

static fr_status constant_weight(linker *state, const fr_node_proto *node, const scope *here,
                                 const fr_weight **weight) {
    const fr_attribute *value = NULL;
    FR_TRY(fr_context(find_constant_value(node, here, &value), "node '%s' (Constant)", node->name));
    if (!value) return fr_error(FERRULE_INVALID_MODEL, "the Constant node '%s' has no value", node->name);
    fr_tensor tensor = {
        FERRULE_STRING, {value->kind >= FERRULE_ATTRIBUTE_FLOATS, {(int64_t)value->count}}, (void *)value->strings};
    if (value->kind == FERRULE_ATTRIBUTE_FLOAT || value->kind == FERRULE_ATTRIBUTE_FLOATS)
        tensor.dtype = FERRULE_FLOAT32;
    if (value->kind == FERRULE_ATTRIBUTE_INT || value->kind == FERRULE_ATTRIBUTE_INTS) tensor.dtype = FERRULE_INT64;
    FR_TRY(spend(state, 0, value->count));
    FR_NEED(*weight = value->kind == FERRULE_ATTRIBUTE_TENSOR ? value->tensor
                                                              : fr_weight_create(&state->model->arena, &tensor));
    return NULL;
}

// Outputs are declared before any node is linked, so that nodes may come in any order.
static fr_status declare_outputs(linker *state, const fr_node_proto_list *nodes, const scope *here) {
    fr_graph *graph = here->frame->graph;
    for (size_t index = 0; index < nodes->count; index++) {
        const fr_node_proto *node = nodes->items[index];
        FR_TRY(spend(state, 0, node->inputs.count + node->outputs.count + node->attributes.count));
        const fr_weight *weight = NULL;
        if (is_constant(state, node)) FR_TRY(constant_weight(state, node, here, &weight));
        for (size_t i = 0; i < node->outputs.count; i++) {
            const char *name = node->outputs.items[i];
            if (!name[0]) continue;
            FR_TRY(bind(state, here, name,
                        weight ? fr_graph_add_constant(graph, name, weight) : fr_graph_add_edge(graph, name)));
        }
    }
    return NULL;
}

static fr_status link_attributes(linker *state, const fr_node_proto *proto, const scope *here, fr_node *node,
                                 node_bodies *bodies) {
    if (!proto->attributes.count) return NULL;
    fr_attribute *attributes = fr_arena_alloc(&state->model->arena, proto->attributes.count, sizeof *attributes);
    FR_NEED(node->attributes = attributes);
    for (size_t i = 0; i < proto->attributes.count; i++) {
        bound_attribute bound = bind_attribute(&proto->attributes.items[i], here);
        if (!bound.proto) continue;
        fr_attribute *attribute = &attributes[node->attribute_count++];
        *attribute = bound.proto->value;
        attribute->name = proto->attributes.items[i].value.name;
        if (bound.proto->body) FR_TRY(link_body(state, bound, here, bodies, &attribute->graph));
    }
    return bodies->frames.count ? close_bodies(state, bodies) : NULL;
}

static fr_status add_node(linker *state, const fr_node_proto *proto, const char *name, const scope *here) {
    fr_node like = {.name = name, .domain = proto->domain, .op_type = proto->op_type};
    node_bodies bodies = {0};
    FR_TRY(link_attributes(state, proto, here, &like, &bodies));
    size_t explicit_count = proto->inputs.count;
    if (explicit_count < 2 && fr_node_is(&like, OP_Loop)) explicit_count = 2; // its optional inputs keep their places
    like.opset = opset_of(state, here, proto->domain);
    like.capture_count = (int)bodies.captured.count;
    like.input_count = (int)explicit_count + like.capture_count;
    like.output_count = (int)proto->outputs.count;

    fr_node *node = fr_graph_add_node(here->frame->graph, &like);
    FR_NEED(node);
    for (size_t i = 0; i < proto->inputs.count; i++)
        FR_TRY(look_up(state, here, proto->inputs.items[i], &node->inputs[i]));
    for (size_t i = 0; i < bodies.captured.count; i++) node->inputs[explicit_count + i] = bodies.captured.items[i];
    for (size_t i = 0; i < proto->outputs.count; i++) {
        node->outputs[i] = own_value(state, here, proto->outputs.items[i]);
        if (node->outputs[i]) node->outputs[i]->producer = node;
    }
    return NULL;
}

static fr_status add_nodes(linker *state, const fr_node_proto_list *nodes, const scope *here) {
    for (size_t index = 0; index < nodes->count; index++) {
        const fr_node_proto *node = nodes->items[index];
        if (!node->op_type[0]) return fr_error(FERRULE_INVALID_MODEL, "node '%s' has no operator", node->name);
        FR_TRY(spend(state, 1, 0));
        if (is_constant(state, node)) continue;
        const char *name;
        FR_TRY(name_node(state, here, node, &name));
        fr_status status =
            function_of(state, node) ? inline_call(state, node, name, here) : add_node(state, node, name, here);
        if (ferrule_status_code(status) == FERRULE_LIMIT_EXCEEDED) return status; // no one node is to blame
        if (status) return fr_context(status, "node '%s' (%s)", name, node->op_type);
    }
    return NULL;
}

static fr_status link_nodes(linker *state, const fr_node_proto_list *nodes, const scope *here) {
    FR_TRY(declare_outputs(state, nodes, here));
    return add_nodes(state, nodes, here);
}

// ---- Graphs ----

static void describe(linker *state, const fr_value_proto_list *values, const scope *here) {
    for (size_t i = 0; i < values->count; i++) {
        const fr_value_proto *value = values->items[i];
        fr_edge *edge = own_value(state, here, value->name);
        if (!edge || edge->weight) continue;
        if (fr_type_is_known(&value->type) || !fr_type_is_known(&edge->type)) edge->type = value->type;
        if (value->shape.rank != FR_UNKNOWN) edge->shape = value->shape;
    }
}

static fr_status declare_inputs(linker *state, const fr_graph_proto *proto, const scope *here) {
    fr_graph *graph = here->frame->graph;
    for (size_t i = 0; i < proto->initializers.count; i++) {
        const fr_tensor_proto *tensor = &proto->initializers.items[i];
        fr_edge *edge = fr_graph_add_constant(graph, tensor->name, tensor->weight);
        FR_NEED(edge && fr_map_put(&state->values, value_key(here, tensor->name), edge)); // of two, the last wins
    }
    for (size_t i = 0; i < proto->inputs.count; i++) {
        const char *name = proto->inputs.items[i]->name;
        if (!name[0]) return fr_error(FERRULE_INVALID_MODEL, "input %zu has no name", i);
        fr_edge *edge = own_value(state, here, name);
        if (edge && edge->weight) {
            if (!here->frame->outer) FR_NEED(FR_PUSH(&state->model->arena, state->model->default_edges, edge));
            continue;
        }
        edge = fr_graph_add_edge(graph, name);
        FR_TRY(bind(state, here, name, edge));
        FR_NEED(FR_PUSH(&graph->arena, graph->inputs, edge));
    }
    return NULL;
}

static fr_status link_graph(linker *state, const fr_graph_proto *proto, scope *here) {
    fr_graph *graph = here->frame->graph;
    FR_TRY(spend(state, 0,
                 proto->initializers.count + proto->inputs.count + proto->outputs.count + proto->inner_values.count));
    FR_TRY(declare_inputs(state, proto, here));
    FR_TRY(declare_outputs(state, &proto->nodes, here));
    describe(state, &proto->inner_values, here);
    describe(state, &proto->outputs, here);
    describe(state, &proto->inputs, here);
    FR_TRY(add_nodes(state, &proto->nodes, here));
    for (size_t i = 0; i < proto->outputs.count; i++) {
        fr_edge *output;
        FR_TRY(fr_context(look_up(state, here, proto->outputs.items[i]->name, &output), "output %zu", i));
        if (!output) return fr_error(FERRULE_INVALID_MODEL, "output %zu has no name", i);
        FR_NEED(FR_PUSH(&graph->arena, graph->outputs, output));
    }
    return NULL;
}

static fr_status link_model(linker *state, const fr_model_proto *proto) {
    FR_TRY(index_imports(state, &proto->opsets));
    for (size_t i = 0; i < proto->functions.count; i++) {
        fr_function_proto *function = proto->functions.items[i];
        FR_TRY(index_imports(state, &function->opsets));
        FR_NEED(fr_map_put(&state->functions, function_key(function->domain, function->name, function->overload),
                           function));
    }
    frame top = {0};
    scope here = {.frame = &top};
    FR_NEED(top.graph = state->model->graph = fr_graph_create(proto->graph->name, opset_of(state, &here, "")));
    FR_TRY(link_graph(state, proto->graph, &here));
    return fr_graph_sort(top.graph);
}

fr_status fr_link_model(const fr_model_proto *proto, fr_model *model) {
    linker state = {.model = model, .opsets = &proto->opsets};
    fr_status status = link_model(&state, proto);
    fr_map *maps[] = {&state.functions, &state.values, &state.captures, &state.imports, &state.node_names};
    for (size_t i = 0; i < FR_COUNT_OF(maps); i++) fr_map_free(maps[i]);
    fr_arena_free(&state.scratch);
    return status;
}
