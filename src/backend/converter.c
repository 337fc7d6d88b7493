#include "backend/converter.h"

#include <ctype.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/map.h"
#include "base/text.h"
#include "ops/op.h"

// The converters that name one operator, in whatever domain, the highest priority first.
typedef struct bucket {
    fr_string op;
    FR_LIST(const ferrule_converter *) converters;
} bucket;

struct fr_converter_set {
    fr_arena arena;
    fr_map by_op;
    FR_LIST(bucket *) buckets;
    bucket wildcards;
};

// ---- Declarations ----

// Compares dotted numbers as far as both go, so that "2025.1.3" equals the bound "2025.1".
static int compare_versions(const char *a, const char *b) {
    while (isdigit((unsigned char)*a) && isdigit((unsigned char)*b)) {
        char *a_end, *b_end;
        long x = strtol(a, &a_end, 10), y = strtol(b, &b_end, 10);
        if (x != y) return x < y ? -1 : 1;
        if (*a_end != '.' || *b_end != '.') break;
        a = a_end + 1;
        b = b_end + 1;
    }
    return 0;
}

bool fr_converter_fits_version(const ferrule_converter *converter, const char *version) {
    if (!converter->min_version && !converter->max_version) return true;
    if (!isdigit((unsigned char)*version)) return false;
    return (!converter->min_version || compare_versions(version, converter->min_version) >= 0) &&
           (!converter->max_version || compare_versions(version, converter->max_version) <= 0);
}

static const char *domain_of(const ferrule_converter *converter) {
    return converter->domain ? converter->domain : "";
}

static bool serves_domain(const ferrule_converter *converter, const char *domain) {
    return !strcmp(domain_of(converter), domain) || !strcmp(domain_of(converter), "*");
}

static int last_opset(const ferrule_converter *converter) {
    return converter->max_opset ? converter->max_opset : INT_MAX;
}

// ---- The index ----

static fr_key op_key(fr_string op) {
    return fr_key_bytes((fr_key){0}, op.bytes, op.length);
}

static bucket *bucket_for(fr_converter_set *set, fr_string op) {
    if (op.length == 1 && op.bytes[0] == '*') return &set->wildcards;
    fr_key key = op_key(op);
    bucket *found = fr_map_get(&set->by_op, key);
    if (found) return found;
    found = fr_arena_alloc(&set->arena, 1, sizeof *found);
    if (!found || !fr_map_put(&set->by_op, key, found) || !FR_PUSH(&set->arena, set->buckets, found)) return NULL;
    found->op = op;
    return found;
}

static fr_status index_converter(fr_converter_set *set, const ferrule_converter *converter) {
    fr_string op;
    for (const char *cursor = converter->ops; fr_next_word(&cursor, &op);) {
        bucket *home = bucket_for(set, op);
        FR_NEED(home && FR_PUSH(&set->arena, home->converters, converter));
        const ferrule_converter **items = home->converters.items;
        size_t at = home->converters.count - 1;
        for (; at > 0 && items[at - 1]->priority < converter->priority; at--) items[at] = items[at - 1];
        items[at] = converter;
    }
    return NULL;
}

fr_status fr_converter_set_create(const fr_registered *registered, const char *version, fr_converter_set **set) {
    FR_NEED(*set = fr_alloc(1, sizeof **set));
    (*set)->wildcards.op = (fr_string){"*", 1};
    fr_status status = NULL;
    for (size_t i = 0; !status && i < registered->converter_count; i++) {
        const ferrule_converter *converter = &registered->converters[i];
        if (!version || fr_converter_fits_version(converter, version)) {
            status = index_converter(*set, converter);
        } else {
            fr_log(FERRULE_LOG_INFO, "%s: leaving out the converter for %s, which is for versions %s to %s, not '%s'",
                   registered->backend.name, converter->ops, converter->min_version ? converter->min_version : "any",
                   converter->max_version ? converter->max_version : "any", version);
        }
    }
    if (status) {
        fr_converter_set_free(*set);
        *set = NULL;
    }
    return status;
}

void fr_converter_set_free(fr_converter_set *set) {
    if (!set) return;
    fr_map_free(&set->by_op);
    fr_arena_free(&set->arena);
    fr_free(set);
}

// ---- Overlaps ----

static bool masks_meet(uint64_t a, uint64_t b) {
    return !a || !b || (a & b);
}

static bool ends_before(const ferrule_converter *a, const ferrule_converter *b) {
    return last_opset(a) < b->min_opset ||
           (a->max_version && b->min_version && compare_versions(a->max_version, b->min_version) < 0);
}

static bool overlap(const ferrule_converter *a, const ferrule_converter *b) {
    return a != b && a->priority == b->priority && !a->check && !b->check &&
           (serves_domain(a, domain_of(b)) || serves_domain(b, domain_of(a))) && !ends_before(a, b) &&
           !ends_before(b, a) && masks_meet(a->dtypes, b->dtypes) && masks_meet(a->ranks, b->ranks) &&
           masks_meet(a->dynamic_dims, b->dynamic_dims);
}

static fr_status check_buckets(const bucket *a, const bucket *b) {
    for (size_t i = 0; i < a->converters.count; i++) {
        for (size_t j = 0; j < b->converters.count; j++) {
            if (!overlap(a->converters.items[i], b->converters.items[j])) continue;
            return fr_error(FERRULE_INVALID_ARGUMENT,
                            "two converters for %.*s overlap at priority %d; narrow one, or raise its priority",
                            (int)a->op.length, a->op.bytes, a->converters.items[i]->priority);
        }
    }
    return NULL;
}

fr_status fr_converters_check(const fr_registered *registered) {
    fr_converter_set *set;
    FR_TRY(fr_converter_set_create(registered, NULL, &set));
    fr_status status = check_buckets(&set->wildcards, &set->wildcards);
    for (size_t i = 0; !status && i < set->buckets.count; i++) {
        status = check_buckets(set->buckets.items[i], set->buckets.items[i]);
        if (!status) status = check_buckets(set->buckets.items[i], &set->wildcards);
    }
    fr_converter_set_free(set);
    return fr_context(status, "backend '%s'", registered->backend.name);
}

// ---- Matching ----

// How far a node got through a declaration. Of several refusals, the one that got furthest is reported.
typedef enum stage { AT_DOMAIN, AT_OPSET, AT_DTYPE, AT_RANK, AT_DYNAMIC_DIMS, AT_CONSTANTS, AT_CHECK } stage;

typedef struct refusal {
    char *reason; // may be NULL
    stage furthest;
} refusal;

static bool FR_PRINTF(3, 4) refuse(refusal *best, stage reached, const char *format, ...) {
    if (!best->reason || reached <= best->furthest) return false;
    best->furthest = reached;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(best->reason, FR_REASON_SIZE, format, arguments);
    va_end(arguments);
    return false;
}

static bool allows(uint64_t mask, int bit) {
    return !mask || (bit < 64 && (mask & FERRULE_BIT(bit)));
}

static bool first_input_fits(const ferrule_converter *converter, const fr_edge *input, refusal *best) {
    const fr_type *type = &input->type;
    while (type->item) type = type->item;
    if (type->dtype && !allows(converter->dtypes, (int)type->dtype)) {
        return refuse(best, AT_DTYPE, "its input is %s, which the converter does not take",
                      ferrule_dtype_name(type->dtype));
    }
    if (input->type.kind != FERRULE_TENSOR || input->shape.rank < 0) return true;
    if (!allows(converter->ranks, input->shape.rank)) {
        return refuse(best, AT_RANK, "its input has rank %d, which the converter does not take", input->shape.rank);
    }
    int dynamic = 0;
    for (int axis = 0; axis < input->shape.rank; axis++) dynamic += input->shape.dims[axis] < 0;
    if (allows(converter->dynamic_dims, dynamic)) return true;
    return refuse(best, AT_DYNAMIC_DIMS, "its input has %d dynamic dimension%s, which the converter does not take",
                  dynamic, dynamic == 1 ? "" : "s");
}

// A generator inside an engine would start its sequence again each time that the engine was rebuilt.
static bool draws_from_seeded_stream(const fr_node *node) {
    if (!node->op || !(node->op->flags & FR_OP_RANDOM)) return false;
    if (fr_node_is(node, OP_Dropout))
        return fr_node_input(node, 2) && ferrule_node_find_attribute(node, "seed", FERRULE_ATTRIBUTE_INT);
    return ferrule_node_find_attribute(node, "seed", FERRULE_ATTRIBUTE_FLOAT);
}

// Whether the node's layer needs more precision than the option gives, on a device that knows only the option.
static bool needs_more_precision(const ferrule_device *device, const fr_node *node) {
    if (!node->choice.precision || (node->op && !(node->op->flags & FR_OP_HEAVY))) return false;
    return !fr_precision_meets(fr_precision_named(device->settings->precision), node->choice.precision) &&
           !fr_device_takes_choices(device) && !fr_device_is_reference(device);
}

static bool matches(const ferrule_device *device, const ferrule_converter *converter, const fr_node *node,
                    refusal *best) {
    if (!serves_domain(converter, node->domain)) return false;
    // Only a converter for their domain takes inner operators. So does `reference`, which expands them first. A model's
    // own operator that has the name of one is something else.
    bool is_for_inner = converter->domain && !strcmp(converter->domain, FR_INNER);
    if (fr_opcode_is_inner(node->opcode) ? !is_for_inner && !fr_device_is_reference(device)
                                         : is_for_inner && !strcmp(node->op_type, fr_opcode_name(OP_INNER_Attention)))
        return false;
    if (node->opset < converter->min_opset) {
        return refuse(best, AT_OPSET, "it is at opset %d, and the converter starts at %d", node->opset,
                      converter->min_opset);
    }
    if (node->opset > last_opset(converter)) {
        return refuse(best, AT_OPSET, "it is at opset %d, and the converter ends at %d", node->opset,
                      converter->max_opset);
    }
    const fr_edge *first = fr_node_input(node, 0);
    if (first && !first_input_fits(converter, first, best)) return false;
    for (int i = 0; converter->constant_inputs && i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (!input || input->weight || !allows(converter->constant_inputs, i)) continue;
        return refuse(best, AT_CONSTANTS, "its input %d ('%s') is not constant", i, input->name);
    }
    if (draws_from_seeded_stream(node) && !fr_device_has(device, FERRULE_BACKEND_QUICK_PLANS) &&
        !fr_device_is_reference(device)) {
        return refuse(best, AT_CHECK, "it draws from a seeded stream, which the session keeps");
    }
    if (needs_more_precision(device, node)) {
        return refuse(best, AT_CHECK, "%s was chosen for it, and the backend has only the session's precision, %s",
                      fr_precision_name(node->choice.precision), device->settings->precision);
    }
    if (!converter->check) return true;
    // Without a descriptor, nothing has counted the node's inputs. A backend for exact shapes never takes such a node,
    // so its checks need not expect one.
    if (!node->op && !fr_device_has(device, FERRULE_BACKEND_ANY_SHAPE)) {
        return refuse(best, AT_CHECK, FR_REASON_NO_SHAPE_RULE);
    }
    const char *objection = converter->check(device, node);
    return !objection || refuse(best, AT_CHECK, "%s", objection);
}

const ferrule_converter *fr_device_converter(const ferrule_device *device, const fr_node *node,
                                             char reason[FR_REASON_SIZE]) {
    static const bucket none;
    const bucket *named =
        fr_map_get(&device->converters->by_op, op_key((fr_string){node->op_type, strlen(node->op_type)}));
    const bucket *any = &device->converters->wildcards;
    // A converter that names an operator was written for the forms that Ferrule knows, and would pass over the rest.
    if (!named || node->unsupported) named = &none;
    refusal best = {reason, AT_DOMAIN};
    // Both lists by priority, with named converters ahead of wildcards on a tie.
    for (size_t i = 0, j = 0; i < named->converters.count || j < any->converters.count;) {
        bool take_named =
            j == any->converters.count ||
            (i < named->converters.count && named->converters.items[i]->priority >= any->converters.items[j]->priority);
        const ferrule_converter *converter = take_named ? named->converters.items[i++] : any->converters.items[j++];
        if (matches(device, converter, node, &best)) return converter;
    }
    if (reason && best.furthest == AT_DOMAIN && node->unsupported) {
        snprintf(reason, FR_REASON_SIZE, "%s", node->unsupported);
    } else if (reason && best.furthest == AT_DOMAIN) {
        snprintf(reason, FR_REASON_SIZE, "no converter for %s%s%s", node->domain, *node->domain ? "." : "",
                 node->op_type);
    }
    return NULL;
}

// A converter that also covers a plain version of the operator was written for that version. Gemm is the case in point:
// from opset 29 it is composite, and takes more than matrices.
static bool is_composite_throughout(const ferrule_converter *converter, const fr_node *node) {
    for (int opset = converter->min_opset; opset < node->opset && opset <= FR_NEWEST_OPSET; opset++) {
        const fr_op *op = fr_op_version(node->opcode, opset);
        if (op && !fr_op_is_composite(op)) return false;
    }
    return true;
}

fr_keeping fr_device_keeps(const ferrule_device *device, const fr_node *node) {
    bool serves_any_shape = fr_device_has(device, FERRULE_BACKEND_ANY_SHAPE);
    if (fr_device_is_reference(device) || !(serves_any_shape || fr_node_is_composite(node))) return FR_EXPAND;
    const ferrule_converter *converter = fr_device_converter(device, node, NULL);
    if (!converter || !fr_has_word(converter->ops, node->op_type)) return FR_EXPAND;
    if (serves_any_shape) return FR_KEEP;
    return is_composite_throughout(converter, node) ? FR_KEEP_IF_STATIC : FR_EXPAND;
}
