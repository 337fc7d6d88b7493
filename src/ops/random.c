// Random operators, and Dropout.
//
// The generator is MT19937, drawn as NumPy's legacy interface draws it. A node with a `seed` gives the same sequence of
// results in every session, and the first has the uniform numbers that ONNX's reference implementation gives.
#include "ops/random.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "ops/loops.h"
#include "ops/nn/emit.h"
#include "ops/rules.h"

enum { UNIFORM, NORMAL, BERNOULLI };
enum { STATE_WORDS = 624, TWIST_DISTANCE = 397 };

// Each evaluation of a node takes the next number of its stream, and seeds a generator of its own with that. So runs on
// several threads need no lock, and never share a draw.
struct fr_random_stream {
    atomic_uint_least64_t evaluations;
    uint64_t entropy; // stands in for the `seed` of a node that has none
    bool is_seeded;   // the user chose `entropy`, so every process is to draw the same numbers
};

typedef struct generator {
    uint32_t state[STATE_WORDS];
    uint32_t words[STATE_WORDS]; // the state, tempered
    int next;                    // the first word that has not been drawn
} generator;

fr_status fr_start_random_streams(fr_graph *graph) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node *node = graph->nodes.items[index];
        for (int i = 0; i < node->attribute_count; i++) {
            if (node->attributes[i].kind == FERRULE_ATTRIBUTE_GRAPH)
                FR_TRY(fr_start_random_streams(node->attributes[i].graph));
        }
        const fr_op *op = fr_op_version(node->opcode, node->opset);
        if (!op || !(op->flags & FR_OP_RANDOM)) continue;
        FR_NEED(node->stream = fr_arena_alloc(&graph->arena, 1, sizeof *node->stream));
        if (getentropy(&node->stream->entropy, sizeof node->stream->entropy) != 0) {
            return fr_error(FERRULE_IO_ERROR, "the system gave no seed for random numbers: %m");
        }
    }
    return NULL;
}

void fr_seed_random_streams(const fr_graph *graph, fr_key *seed) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        for (int i = 0; i < node->attribute_count; i++) {
            if (node->attributes[i].kind == FERRULE_ATTRIBUTE_GRAPH)
                fr_seed_random_streams(node->attributes[i].graph, seed);
        }
        if (!node->stream) continue;
        *seed = fr_key_int(*seed, 0);
        node->stream->entropy = seed->low;
        node->stream->is_seeded = true;
        atomic_store(&node->stream->evaluations, 0);
    }
}

static void seed_as_numpy_does(generator *source, uint32_t word) {
    for (uint32_t i = 0; i < STATE_WORDS; i++) {
        source->state[i] = word;
        word = 1812433253U * (word ^ word >> 30) + i + 1;
    }
}

// The seed is wider than NumPy's 32 bits, with which a whole tensor of draws would repeat within about 2^16
// evaluations.
static void seed_from_key(generator *source, fr_key key) {
    for (int i = 0; i < STATE_WORDS; i += sizeof key / sizeof *source->state) {
        fr_key words = fr_key_int(key, i);
        memcpy(&source->state[i], &words, sizeof words);
    }
}

static void start_generator(generator *source, const fr_node *node) {
    uint64_t evaluation = atomic_fetch_add(&node->stream->evaluations, 1);
    const fr_attribute *given = ferrule_node_find_attribute(node, "seed", FERRULE_ATTRIBUTE_FLOAT);
    source->next = STATE_WORDS;
    if (!given) { // a forked child must not repeat its parent's numbers
        pid_t process = node->stream->is_seeded ? 0 : getpid();
        seed_from_key(source, fr_key_int((fr_key){node->stream->entropy, evaluation}, process));
        return;
    }
    int64_t seed = fr_get_int(&(fr_tensor){.dtype = FERRULE_FLOAT32, .data = (void *)given->floats}, 0);
    if (evaluation == 0) seed_as_numpy_does(source, (uint32_t)seed);
    if (evaluation > 0) seed_from_key(source, (fr_key){(uint64_t)seed, evaluation});
}

static uint32_t twisted(uint32_t word, uint32_t next, uint32_t distant) {
    uint32_t joined = (word & 0x80000000U) | (next & 0x7FFFFFFFU);
    return distant ^ joined >> 1 ^ (-(joined & 1) & 0x9908B0DFU);
}

// Renews the whole state at once, in loops that the compiler vectorises.
static void twist(generator *source) {
    enum { BACK = STATE_WORDS - TWIST_DISTANCE, LAST = STATE_WORDS - 1 };
    uint32_t *state = source->state;
    for (int i = 0; i < BACK; i++) state[i] = twisted(state[i], state[i + 1], state[i + TWIST_DISTANCE]);
    for (int i = BACK; i < LAST; i++) state[i] = twisted(state[i], state[i + 1], state[i - BACK]);
    state[LAST] = twisted(state[LAST], state[0], state[LAST - BACK]);
    for (int i = 0; i < STATE_WORDS; i++) {
        uint32_t word = state[i];
        word ^= word >> 11;
        word ^= word << 7 & 0x9D2C5680U;
        word ^= word << 15 & 0xEFC60000U;
        source->words[i] = word ^ word >> 18;
    }
    source->next = 0;
}

// Each lies in [0, 1), and takes two words.
static void draw_uniforms(generator *source, int64_t count, double *values) {
    for (int64_t done = 0, run; done < count; done += run) {
        if (source->next == STATE_WORDS) twist(source);
        const uint32_t *words = source->words + source->next;
        run = fr_min(count - done, (STATE_WORDS - source->next) / 2);
        for (int64_t i = 0; i < run; i++)
            values[done + i] = ((int32_t)(words[2 * i] >> 5) * 0x1p26 + (int32_t)(words[2 * i + 1] >> 6)) * 0x1p-53;
        source->next += 2 * (int)run;
    }
}

static double next_uniform(generator *source) {
    double value;
    draw_uniforms(source, 1, &value);
    return value;
}

// Marsaglia and Tsang's ziggurat covers one side of the normal density with layers of equal area. Layer i spans the
// heights from that at widths[i] to that at widths[i + 1]. The lowest also stands for the tail.
enum { LAYERS = 256 };
#define TAIL_START 3.6541528853610088
static double widths[LAYERS + 1];

static double density(double x) {
    return exp(-x * x / 2);
}

static void build_ziggurat(void) {
    double area = TAIL_START * density(TAIL_START) + sqrt(M_PI / 2) * erfc(TAIL_START / M_SQRT2);
    widths[0] = area / density(TAIL_START);
    widths[1] = TAIL_START;
    for (int i = 2; i < LAYERS; i++) widths[i] = sqrt(-2 * log(area / widths[i - 1] + density(widths[i - 1])));
}

// Splits a uniform number into a layer, and a place in it on either side of 0.
static double place_in_layer(double uniform, int *layer) {
    *layer = (int)(uniform * LAYERS);
    return (2 * (uniform * LAYERS - *layer) - 1) * widths[*layer];
}

// For about one place in 70, which may lie above the density.
static double settle_normal(generator *source, double x, int layer) {
    for (; fabs(x) >= widths[layer + 1]; x = place_in_layer(next_uniform(source), &layer)) {
        while (layer == 0) {
            double beyond = -log(1 - next_uniform(source)) / TAIL_START;
            if (-2 * log(1 - next_uniform(source)) > beyond * beyond) return copysign(TAIL_START + beyond, x);
        }
        double low = density(widths[layer]), high = density(widths[layer + 1]);
        if (low + next_uniform(source) * (high - low) < density(x)) break;
    }
    return x;
}

static void draw_normals(generator *source, int64_t count, double *values) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, build_ziggurat);
    draw_uniforms(source, count, values);
    for (int64_t i = 0; i < count; i++) {
        int layer;
        double x = place_in_layer(values[i], &layer);
        values[i] = fabs(x) < widths[layer + 1] ? x : settle_normal(source, x, layer);
    }
}

// ---- RandomUniform, RandomNormal, their Like forms, and Bernoulli ----

static fr_status draw_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    bool is_bernoulli = node->op->variant == BERNOULLI;
    ferrule_dtype dtype = fr_node_input(node, 0) ? fr_input_dtype(node, 0) : FERRULE_FLOAT32;
    FR_TRY(fr_dtype_attribute(node, "dtype", dtype, is_bernoulli ? FR_NUMBERS | FR_BOOLS : FR_FLOATS, &dtype));
    fr_set_output_dtype(node, 0, dtype);
    return fr_expect_dtype(node, 0, is_bernoulli ? FR_FLOATS : FR_ANY_DTYPE);
}

static fr_status draw_shapes(fr_call *call) {
    if (fr_call_input(call, 0)) return fr_shapes_like_input(call);
    fr_int_list dims;
    FR_TRY(fr_call_required_ints(call, "shape", -1, &dims));
    return fr_shape_make(dims.items, (size_t)dims.count, &call->out[0].shape);
}

static fr_status draw_evaluate(fr_call *call) {
    const fr_node *node = call->node;
    int kind = node->op->variant;
    double offset = ferrule_node_float(node, kind == NORMAL ? "mean" : "low", 0);
    double scale = kind == NORMAL ? ferrule_node_float(node, "scale", 1) : ferrule_node_float(node, "high", 1) - offset;
    generator source;
    start_generator(&source, node);
    for (int64_t first = 0, count = fr_shape_count(&call->out[0].shape); first < count; first += FR_RUN) {
        int64_t length = fr_min(FR_RUN, count - first);
        double drawn[FR_RUN], chances[FR_RUN];
        (kind == NORMAL ? draw_normals : draw_uniforms)(&source, length, drawn);
        if (kind == BERNOULLI) {
            fr_load_reals(call->in[0], first, 1, length, chances);
            for (int64_t i = 0; i < length; i++) drawn[i] = drawn[i] < chances[i] ? 1.0 : 0.0;
        } else {
            for (int64_t i = 0; i < length; i++) drawn[i] = offset + scale * drawn[i];
        }
        fr_store_reals(&call->out[0], first, length, drawn);
    }
    return NULL;
}

// ---- Multinomial ----

static fr_status multinomial_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    ferrule_dtype dtype;
    FR_TRY(fr_dtype_attribute(node, "dtype", FERRULE_INT32, FR_INDICES, &dtype));
    fr_set_output_dtype(node, 0, dtype);
    return fr_expect_dtype(node, 0, FR_FLOATS);
}

static fr_status multinomial_shapes(fr_call *call) {
    const fr_shape *input = &call->in[0]->shape;
    FR_CHECK_INPUT(input->rank == 2 && input->dims[1] > 0, "the input must be [batch, classes], not %s",
                   fr_shape_text(input).chars);
    call->out[0].shape = (fr_shape){2, {input->dims[0], ferrule_node_int(call->node, "sample_size", 1)}};
    return NULL;
}

// Turns log-probabilities into running totals of their probabilities, on any scale.
static void accumulate_odds(double *odds, int64_t classes) {
    double highest = -INFINITY, total = 0;
    for (int64_t i = 0; i < classes; i++) highest = odds[i] > highest ? odds[i] : highest;
    for (int64_t i = 0; i < classes; i++) {
        total += odds[i] == highest ? 1 : odds[i] < highest ? expf((float)(odds[i] - highest)) : 0;
        odds[i] = total;
    }
}

static fr_status multinomial_evaluate(fr_call *call) {
    const fr_tensor *output = &call->out[0];
    int64_t classes = call->in[0]->shape.dims[1], samples = output->shape.dims[1];
    double *totals = fr_arena_alloc(call->scratch, (size_t)classes, sizeof *totals);
    FR_NEED(totals);
    generator source;
    start_generator(&source, call->node);
    for (int64_t row = 0; row < output->shape.dims[0]; row++) {
        fr_load_reals(call->in[0], row * classes, 1, classes, totals);
        accumulate_odds(totals, classes);
        for (int64_t sample = 0; sample < samples; sample++) {
            double drawn = next_uniform(&source) * totals[classes - 1];
            int64_t low = 0, high = classes - 1;
            while (low < high) {
                int64_t middle = (low + high) / 2;
                if (totals[middle] > drawn)
                    high = middle;
                else
                    low = middle + 1;
            }
            fr_set_int(output, row * samples + sample, low);
        }
    }
    return NULL;
}

// ---- Dropout ----

static fr_status dropout_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, 0));
    fr_set_output_dtype(node, 1, node->opset < 10 ? fr_input_dtype(node, 0) : FERRULE_BOOL);
    FR_CHECK_SUPPORT(ferrule_node_int(node, "is_test", 1), "'is_test' is 0, which is for training");
    FR_TRY(fr_expect_dtype(node, 0, FR_FLOATS | FR_FLOAT8S));
    FR_TRY(fr_expect_dtype(node, 1, FR_FLOATS | FR_FLOAT8S));
    return fr_expect_dtype(node, 2, FR_BOOLS);
}

// Outside training mode the ratio counts as zero, which keeps everything.
static void expand_training_dropout(fr_builder *builder, fr_node *node) {
    fr_edge *data = node->inputs[0];
    fr_edge *given = node->inputs[1] ? fr_emit_cast(builder, node->inputs[1], FERRULE_FLOAT64)
                                     : fr_emit_scalar(builder, FERRULE_FLOAT64, 0.5);
    fr_edge *ratio = FR_EMIT(builder, OP_Where, node->inputs[2], given, fr_emit_scalar(builder, FERRULE_FLOAT64, 0));
    const fr_attribute *seed = ferrule_node_find_attribute(node, "seed", FERRULE_ATTRIBUTE_INT);
    if (seed) fr_with_float(builder, "seed", (float)(seed->ints[0] % (1 << 24)));
    fr_with_int(builder, "dtype", FERRULE_FLOAT64);
    fr_edge *drawn = FR_EMIT(builder, OP_RandomUniformLike, data);
    if (drawn) drawn->producer->stream = node->stream;
    fr_edge *mask = FR_EMIT(builder, OP_GreaterOrEqual, drawn, ratio);
    fr_edge *kept = FR_EMIT(builder, OP_Mul, fr_emit_cast(builder, data, FERRULE_FLOAT64),
                            fr_emit_cast(builder, mask, FERRULE_FLOAT64));
    fr_edge *share = FR_EMIT(builder, OP_Sub, fr_emit_scalar(builder, FERRULE_FLOAT64, 1), ratio);
    fr_emit_result(builder, node, 0, fr_emit_cast(builder, FR_EMIT(builder, OP_Div, kept, share), data->type.dtype));
    fr_emit_result(builder, node, 1, mask);
}

static fr_status dropout_expand(fr_builder *builder, fr_node *node) {
    const fr_edge *training = fr_node_input(node, 2), *mask = fr_node_output(node, 1);
    const fr_tensor *fixed = fr_edge_tensor(training);
    if (training && !(fixed && fr_shape_count(&fixed->shape) == 1 && fr_get_int(fixed, 0) == 0)) {
        expand_training_dropout(builder, node);
        return NULL;
    }
    fr_emit_result(builder, node, 0, FR_EMIT(builder, OP_Identity, node->inputs[0]));
    if (mask) {
        fr_edge *shape = FR_EMIT(builder, OP_Shape, node->inputs[0]);
        fr_emit_result(builder, node, 1,
                       FR_EMIT(builder, OP_Expand, fr_emit_scalar(builder, mask->type.dtype, 1), shape));
    }
    return NULL;
}

#define DRAW(inputs, kind)                                                                                           \
    FR_INPUTS(inputs, inputs), .flags = FR_OP_RANDOM, .variant = (kind), .types = draw_types, .shapes = draw_shapes, \
                               .evaluate = draw_evaluate

FR_OPERATOR(RandomUniform, 1, DRAW(0, UNIFORM),
            FR_ATTRIBUTES({"dtype", ATTR_INT}, {"high", ATTR_FLOAT}, {"low", ATTR_FLOAT}, {"seed", ATTR_FLOAT},
                          {"shape", ATTR_INTS}));
FR_OPERATOR(RandomUniformLike, 1, DRAW(1, UNIFORM),
            FR_ATTRIBUTES({"dtype", ATTR_INT}, {"high", ATTR_FLOAT}, {"low", ATTR_FLOAT}, {"seed", ATTR_FLOAT}));
FR_OPERATOR(RandomNormal, 1, DRAW(0, NORMAL),
            FR_ATTRIBUTES({"dtype", ATTR_INT}, {"mean", ATTR_FLOAT}, {"scale", ATTR_FLOAT}, {"seed", ATTR_FLOAT},
                          {"shape", ATTR_INTS}));
FR_OPERATOR(RandomNormalLike, 1, DRAW(1, NORMAL),
            FR_ATTRIBUTES({"dtype", ATTR_INT}, {"mean", ATTR_FLOAT}, {"scale", ATTR_FLOAT}, {"seed", ATTR_FLOAT}));
FR_OPERATOR(Bernoulli, 15, DRAW(1, BERNOULLI), FR_ATTRIBUTES({"dtype", ATTR_INT}, {"seed", ATTR_FLOAT}));
FR_OPERATOR(Multinomial, 7, FR_INPUTS(1, 1), .flags = FR_OP_RANDOM, .types = multinomial_types,
            .shapes = multinomial_shapes, .evaluate = multinomial_evaluate,
            FR_ATTRIBUTES({"dtype", ATTR_INT}, {"sample_size", ATTR_INT}, {"seed", ATTR_FLOAT}));
FR_OPERATOR(Dropout, 1, FR_INPUTS(1, 3), .max_outputs = 2, .flags = FR_OP_RANDOM, .types = dropout_types,
            .expand = dropout_expand,
            FR_ATTRIBUTES({"is_test", ATTR_INT, .until = 7}, {"ratio", ATTR_FLOAT, .until = 12},
                          {"seed", ATTR_INT, .since = 12}),
            FR_HISTORY({7, FR_REDEFINED}, {10, FR_REDEFINED}, {12, FR_REDEFINED, .old_max_inputs = 1}));
