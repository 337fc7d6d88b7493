// A whole backend as a plug-in: float32 arithmetic and matrix products, in plain loops.
//
//     ferrule run model.onnx --plugins ./libsimple.so --backends simple,cpu
//
// Ferrule hands `compile` a segment in which every shape is exact. The converters turn its nodes into steps, and
// `run` goes through them.
#include <stdlib.h>
#include <string.h>

#include <ferrule/backend.h>

typedef struct step step;

// `data` has a pointer for each edge, by its id.
typedef void (*kernel_fn)(const step *self, float *const *data);

struct step {
    kernel_fn kernel;
    float (*combine)(float a, float b);
    const ferrule_edge *a, *b, *result;
};

// Nothing in it changes after `compile`, so any number of threads can run it at once.
typedef struct engine {
    const ferrule_graph *graph;
    ferrule_value **constants; // by edge id
    step *steps;
    size_t step_count;
    size_t scratch_floats; // for the steps' results
} engine;

static size_t element_count(const ferrule_edge *edge) {
    size_t count = 1;
    for (int axis = 0; axis < ferrule_edge_rank(edge); axis++) count *= (size_t)ferrule_edge_dims(edge)[axis];
    return count;
}

static ferrule_status *out_of_memory(void) {
    return ferrule_status_create(FERRULE_OUT_OF_MEMORY, "out of memory");
}

// ---- Kernels ----

// Where an element of `result` comes from in an operand that is broadcast to it.
static size_t source_index(const ferrule_edge *operand, const ferrule_edge *result, size_t index) {
    size_t source = 0, stride = 1;
    int to = ferrule_edge_rank(result);
    for (int from = ferrule_edge_rank(operand); from-- > 0;) {
        size_t size = (size_t)ferrule_edge_dims(operand)[from], result_size = (size_t)ferrule_edge_dims(result)[--to];
        if (size > 1) source += index % result_size * stride;
        index /= result_size;
        stride *= size;
    }
    return source;
}

static void elementwise(const step *self, float *const *data) {
    const float *a = data[ferrule_edge_id(self->a)], *b = data[ferrule_edge_id(self->b)];
    float *result = data[ferrule_edge_id(self->result)];
    for (size_t i = 0, count = element_count(self->result); i < count; i++) {
        result[i] = self->combine(a[source_index(self->a, self->result, i)], b[source_index(self->b, self->result, i)]);
    }
}

static void matrix_product(const step *self, float *const *data) {
    const float *a = data[ferrule_edge_id(self->a)], *b = data[ferrule_edge_id(self->b)];
    float *result = data[ferrule_edge_id(self->result)];
    int64_t rows = ferrule_edge_dims(self->a)[0], depth = ferrule_edge_dims(self->a)[1];
    int64_t columns = ferrule_edge_dims(self->b)[1];
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = 0; column < columns; column++) {
            float sum = 0;
            for (int64_t k = 0; k < depth; k++) sum += a[row * depth + k] * b[k * columns + column];
            result[row * columns + column] = sum;
        }
    }
}

static float add(float a, float b) {
    return a + b;
}

static float subtract(float a, float b) {
    return a - b;
}

static float multiply(float a, float b) {
    return a * b;
}

static float rectify(float a, float unused) {
    (void)unused;
    return a < 0 ? 0 : a;
}

// ---- Converters ----

static ferrule_status *load_constant(engine *self, const ferrule_edge *edge) {
    ferrule_value **constant = &self->constants[ferrule_edge_id(edge)];
    return *constant || !ferrule_edge_is_constant(edge) ? NULL : ferrule_edge_constant(edge, constant);
}

static ferrule_status *add_step(engine *self, const ferrule_node *node, kernel_fn kernel,
                                float (*combine)(float, float)) {
    step *added = &self->steps[self->step_count++];
    *added = (step){kernel, combine, ferrule_node_input(node, 0),
                    ferrule_node_input(node, ferrule_node_input_count(node) - 1), ferrule_node_output(node, 0)};
    self->scratch_floats += element_count(added->result);
    ferrule_status *status = load_constant(self, added->a);
    return status ? status : load_constant(self, added->b);
}

static ferrule_status *convert_arithmetic(void *builder, const ferrule_node *node) {
    const char *op = ferrule_node_op(node);
    return add_step(builder, node, elementwise, !strcmp(op, "Add") ? add : !strcmp(op, "Sub") ? subtract : multiply);
}

static ferrule_status *convert_relu(void *builder, const ferrule_node *node) {
    return add_step(builder, node, elementwise, rectify);
}

static ferrule_status *convert_product(void *builder, const ferrule_node *node) {
    return add_step(builder, node, matrix_product, NULL);
}

// A declaration speaks of the first input only. A rank that is not known yet is checked again before conversion.
static const char *check_product(const ferrule_device *device, const ferrule_node *node) {
    (void)device;
    int rank = ferrule_edge_rank(ferrule_node_input(node, 1));
    return rank == 2 || rank == -1 ? NULL : "its second input is not a matrix";
}

static const ferrule_converter arithmetic = {
    .size = sizeof(ferrule_converter),
    .ops = "Add Sub Mul",
    .min_opset = 7, // before it, they broadcast by other rules
    .dtypes = FERRULE_BIT(FERRULE_FLOAT32),
    .convert = convert_arithmetic,
};

static const ferrule_converter relu = {
    .size = sizeof(ferrule_converter),
    .ops = "Relu",
    .dtypes = FERRULE_BIT(FERRULE_FLOAT32),
    .convert = convert_relu,
};

static const ferrule_converter product = {
    .size = sizeof(ferrule_converter),
    .ops = "MatMul",
    .dtypes = FERRULE_BIT(FERRULE_FLOAT32),
    .ranks = FERRULE_BIT(2),
    .check = check_product,
    .convert = convert_product,
};

// ---- The backend ----

static void release(void *handle) {
    engine *self = handle;
    for (size_t id = 0; self->constants && id < ferrule_graph_edge_count(self->graph); id++) {
        ferrule_value_release(self->constants[id]);
    }
    free(self->constants);
    free(self->steps);
    free(self);
}

static ferrule_status *compile(const ferrule_device *device, ferrule_job *job, void **handle) {
    (void)device;
    engine *self = calloc(1, sizeof *self);
    if (!self) return out_of_memory();
    const ferrule_graph *graph = self->graph = ferrule_job_graph(job);
    self->constants = calloc(ferrule_graph_edge_count(graph) + 1, sizeof *self->constants);
    self->steps = calloc(ferrule_graph_node_count(graph) + 1, sizeof *self->steps);
    ferrule_status *status = self->constants && self->steps ? ferrule_job_convert(job, self) : out_of_memory();
    // An output may be a constant, once shapes are known.
    for (size_t i = 0; !status && i < ferrule_graph_output_count(graph); i++) {
        status = load_constant(self, ferrule_graph_output(graph, i));
    }
    if (status) {
        release(self);
        return status;
    }
    size_t bytes = sizeof *self + self->step_count * sizeof(step);
    for (size_t id = 0; id < ferrule_graph_edge_count(graph); id++) {
        if (self->constants[id]) bytes += ferrule_tensor_count(self->constants[id]) * sizeof(float);
    }
    ferrule_job_set_bytes(job, bytes);
    *handle = self;
    return NULL;
}

static ferrule_status *give_output(ferrule_run *run, size_t index, const ferrule_edge *edge, const float *elements) {
    void *output;
    ferrule_dtype dtype = ferrule_edge_dtype(edge);
    ferrule_status *status =
        ferrule_run_output(run, index, dtype, ferrule_edge_dims(edge), (size_t)ferrule_edge_rank(edge), &output);
    if (!status) memcpy(output, elements, element_count(edge) * ferrule_dtype_size(dtype));
    return status;
}

static ferrule_status *run_engine(void *handle, ferrule_run *run) {
    const engine *self = handle;
    const ferrule_graph *graph = self->graph;
    size_t edge_count = ferrule_graph_edge_count(graph);
    void *scratch;
    ferrule_status *status =
        ferrule_run_scratch(run, edge_count * sizeof(float *) + self->scratch_floats * sizeof(float), &scratch);
    if (status) return status;

    float **data = scratch, *unused = (float *)(data + edge_count);
    for (size_t id = 0; id < edge_count; id++) data[id] = ferrule_tensor_data(self->constants[id]);
    for (size_t i = 0; i < ferrule_graph_input_count(graph); i++) {
        data[ferrule_edge_id(ferrule_graph_input(graph, i))] = ferrule_tensor_data(ferrule_run_input(run, i));
    }
    for (size_t i = 0; !status && i < self->step_count; i++) {
        const step *next = &self->steps[i];
        data[ferrule_edge_id(next->result)] = unused;
        unused += element_count(next->result);
        next->kernel(next, data);
        status = ferrule_run_check(run);
    }
    for (size_t i = 0; !status && i < ferrule_graph_output_count(graph); i++) {
        const ferrule_edge *edge = ferrule_graph_output(graph, i);
        status = give_output(run, i, edge, data[ferrule_edge_id(edge)]);
    }
    return status;
}

ferrule_status *ferrule_plugin_init(ferrule_runtime *runtime) {
    static const ferrule_converter *const converters[] = {&arithmetic, &relu, &product, NULL};
    static const ferrule_backend backend = {
        .size = sizeof backend,
        .abi = FERRULE_BACKEND_ABI,
        .name = "simple",
        .converters = converters,
        .compile = compile,
        .run = run_engine,
        .release = release,
    };
    return ferrule_runtime_add_backend(runtime, &backend);
}
