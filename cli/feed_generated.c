// Inputs that no file gives: seeded random values, or one value throughout.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "feed.h"
#include "formats/elements.h"

// What the flags say about one input.
typedef struct input_spec {
    int rank; // -1 if no shape was given
    int64_t dims[MAX_RANK];
    const char *fill;
} input_spec;

typedef struct named_size {
    const char *name;
    int64_t size;
} named_size;

typedef struct generator {
    const feed *given;
    input_spec *specs; // one for each input
    named_size *sizes;
    size_t size_count;
} generator;

// ---- Shapes ----

static const named_size *find_size(const generator *state, const char *name) {
    for (size_t i = 0; name && i < state->size_count; i++)
        if (!strcmp(state->sizes[i].name, name)) return &state->sizes[i];
    return NULL;
}

// Records the sizes that this input has for its named dimensions, so that other inputs with the same names match it.
static void learn_sizes(generator *state, const ferrule_port *port, const int64_t *dims, int rank) {
    for (int axis = 0; rank == port->rank && axis < rank; axis++) {
        named_size learnt = {dim_name(port, axis), dims[axis]};
        if (learnt.name && !find_size(state, learnt.name)) APPEND(state->sizes, state->size_count, learnt);
    }
}

static void read_named_size(generator *state, const char *name, const input_spec *shape) {
    const char **names = NULL;
    size_t count = 0;
    bool known = false;
    for (size_t i = 0; i < state->given->input_count; i++) {
        const ferrule_port *port = state->given->inputs[i].port;
        APPEND(names, count, port->name);
        for (int axis = 0; axis < port->rank; axis++) {
            if (!dim_name(port, axis)) continue;
            APPEND(names, count, dim_name(port, axis));
            known |= !strcmp(dim_name(port, axis), name);
        }
    }
    if (!known)
        fail(EXIT_BAD_INPUT, "--shape: the model has no input or dynamic dimension '%s'%s", name,
             suggest(name, "", names, count));
    if (shape->rank != 1) fail(EXIT_USAGE, "--shape: '%s' is a dimension, so it takes one size", name);
    named_size stated = {name, shape->dims[0]};
    APPEND(state->sizes, state->size_count, stated);
}

// Splits NAME=VALUE. The name may be left out if the model has one input.
static const char *split_assignment(const feed *given, const char *flag_name, const char *text, const char **value) {
    const char *equals = strrchr(text, '=');
    *value = equals ? equals + 1 : text;
    if (equals) return text_of("%.*s", (int)(equals - text), text);
    if (given->input_count == 1 || (given->input_count > 1 && given->inputs[1].has_default))
        return given->input_names[0];
    fail(EXIT_USAGE, "--%s %s needs NAME= before it; the inputs are %s", flag_name, text,
         join_names(given->input_names, given->input_count));
}

static void read_specs(generator *state, const arguments *args) {
    const feed *given = state->given;
    size_t position = 0;
    for (const char *text, *value; (text = flag_next(args, "shape", &position));) {
        const char *name = split_assignment(given, "shape", text, &value);
        input_spec shape = {0};
        shape.rank = parse_sizes(value, shape.dims);
        if (shape.rank < 0) fail(EXIT_USAGE, "--shape takes sizes such as 1x3x224x224, not '%s'", value);
        const feed_input *input = feed_find(given, name);
        if (input)
            state->specs[input - given->inputs] = shape;
        else
            read_named_size(state, name, &shape);
    }
    position = 0;
    for (const char *text, *value; (text = flag_next(args, "fill", &position));) {
        const feed_input *input = feed_require(given, split_assignment(given, "fill", text, &value));
        state->specs[input - given->inputs].fill = value;
    }
}

static void resolve_shape(generator *state, const ferrule_port *port, input_spec *shape) {
    if (port->rank < 0 || port->rank > MAX_RANK)
        fail(EXIT_BAD_INPUT, "input '%s' declares no shape; give one with --shape %s=SIZES", port->name, port->name);
    shape->rank = port->rank;
    for (int axis = 0; axis < port->rank; axis++) {
        const char *name = dim_name(port, axis);
        const named_size *known = find_size(state, name);
        shape->dims[axis] = port->dims[axis] >= 0 ? port->dims[axis] : known ? known->size : 1;
        if (port->dims[axis] >= 0 || known) continue;
        if (name)
            note("dimension '%s' is taken to be 1; set it with --shape %s=N", name, name);
        else
            note("axis %d of input '%s' is taken to be 1; set it with --shape %s=SIZES", axis, port->name, port->name);
    }
    learn_sizes(state, port, shape->dims, shape->rank);
}

// ---- Values ----

// SplitMix64.
static uint64_t next_random(uint64_t *state) {
    uint64_t z = *state += UINT64_C(0x9E3779B97F4A7C15);
    z = (z ^ z >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    z = (z ^ z >> 27) * UINT64_C(0x94D049BB133111EB);
    return z ^ z >> 31;
}

static double next_uniform(uint64_t *state) {
    return ((double)(next_random(state) >> 12) + 0.5) * 0x1p-52;
}

// 8-bit integers take any value. Wider ones are mostly indices or masks, for which 0 and 1 are nearly always valid.
// Floats are unit normal, by the Box-Muller transform.
static double random_number(ferrule_dtype dtype, uint64_t *state) {
    if (dtype == FERRULE_UINT8) return (double)(next_random(state) >> 56);
    if (dtype == FERRULE_INT8) return (double)(next_random(state) >> 56) - 128;
    if (dtype_is_integer(dtype)) return (double)(next_random(state) >> 63);
    double radius = sqrt(-2 * log(next_uniform(state)));
    return radius * cos(2 * M_PI * next_uniform(state));
}

static long double fill_number(const char *text) {
    if (!strcasecmp(text, "true") || !strcasecmp(text, "false")) return !strcasecmp(text, "true");
    char *end;
    long double value = strtold(text, &end);
    if (end == text || *end) fail(EXIT_USAGE, "--fill takes a number, not '%s'", text);
    return value;
}

static void fill_strings(ferrule_value *tensor, const char *fill, uint64_t seed) {
    for (size_t i = 0; i < ferrule_tensor_count(tensor); i++) {
        char word[] = {(char)('a' + next_random(&seed) % 26), (char)('a' + next_random(&seed) % 26), 0};
        const char *text = fill ? fill : word;
        check(ferrule_tensor_set_string(tensor, i, text, strlen(text)));
    }
}

static void generate(feed_input *input, const input_spec *shape, uint64_t seed) {
    ferrule_dtype dtype = input->port->dtype ? input->port->dtype : FERRULE_FLOAT32;
    ferrule_value *tensor = NULL;
    check(fr_context(ferrule_tensor_create(dtype, shape->dims, (size_t)shape->rank, &tensor), "input '%s'",
                     input->port->name));
    if (dtype == FERRULE_STRING) {
        fill_strings(tensor, shape->fill, seed);
    } else {
        long double fill = shape->fill ? fill_number(shape->fill) : 0;
        size_t parts = dtype_is_complex(dtype) ? 2 : 1;
        for (size_t i = 0, count = ferrule_tensor_count(tensor) * parts; i < count; i++) {
            if (!shape->fill)
                element_set(tensor, i, random_number(dtype, &seed));
            else if (!element_set(tensor, i, i % parts ? 0 : fill))
                fail(EXIT_BAD_INPUT, "--fill: input '%s' takes %s, which has no %s", input->port->name,
                     ferrule_dtype_name(dtype), shape->fill);
        }
    }
    feed_assign(input, tensor, shape->fill ? text_of("all %s", shape->fill) : "random");
}

void feed_generate(const feed *given, const arguments *args, bool all) {
    generator state = {given, keep(given->input_count, sizeof *state.specs)};
    for (size_t i = 0; i < given->input_count; i++) state.specs[i].rank = -1;
    read_specs(&state, args);
    for (size_t i = 0; i < given->input_count; i++) {
        const feed_input *input = &given->inputs[i];
        if (input->value && ferrule_value_kind(input->value) == FERRULE_TENSOR)
            learn_sizes(&state, input->port, ferrule_tensor_dims(input->value), (int)ferrule_tensor_rank(input->value));
        else
            learn_sizes(&state, input->port, state.specs[i].dims, state.specs[i].rank);
    }
    uint64_t seeds = flag_count(args, "seed", 0, 0);
    for (size_t i = 0; i < given->input_count; i++) {
        feed_input *input = &given->inputs[i];
        input_spec *shape = &state.specs[i];
        uint64_t seed = next_random(&seeds);
        bool needed = all && !input->has_default && input->port->kind != FERRULE_OPTIONAL;
        if (!needed && shape->rank < 0 && !shape->fill) continue;
        if (shape->rank < 0) resolve_shape(&state, input->port, shape);
        generate(input, shape, seed);
    }
}
