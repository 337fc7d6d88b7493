// The backend "mock", and its custom operators in the domain "test":
//     Repeat(x, times) gives the elements of x, `times` over, as a vector.
//     Count(x) gives the number of x's elements, as an int64 vector of one.
// The setting `mock.driver` may be "no_events", "typed" or "incomplete".
#include <stdlib.h>
#include <string.h>

#include "mock.h"

#define MOST_EDGES 32
#define MOST_BYTES ((size_t)1 << 20)

typedef struct engine {
    const ferrule_graph *graph;
    ferrule_value *weights[MOST_EDGES]; // on the device, by edge id
    ferrule_value *negated[MOST_EDGES]; // the same for Sub's second input, which lets it run as an Add
} engine;

static size_t count_of(const ferrule_shape *shape) {
    size_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++) count *= (size_t)shape->dims[axis];
    return count;
}

static size_t edge_count(const ferrule_edge *edge) {
    ferrule_shape shape = {ferrule_edge_rank(edge)};
    memcpy(shape.dims, ferrule_edge_dims(edge), (size_t)shape.rank * sizeof(int64_t));
    return count_of(&shape);
}

static bool is_op(const ferrule_node *node, const char *op) {
    return !strcmp(ferrule_node_op(node), op);
}

// ---- Custom operators ----

static ferrule_status *repeat_types(const ferrule_node *node, ferrule_dtype *outputs) {
    (void)outputs;
    if (ferrule_edge_dtype(ferrule_node_input(node, 1)) == FERRULE_INT64) return NULL;
    return ferrule_status_create(FERRULE_INVALID_MODEL, "`times` must be int64");
}

static ferrule_status *repeat_shapes(const ferrule_node *node, const ferrule_view *const *inputs,
                                     ferrule_view *outputs) {
    (void)node;
    if (count_of(&inputs[1]->shape) != 1)
        return ferrule_status_create(FERRULE_INVALID_ARGUMENT, "`times` is no scalar");
    outputs[0].shape = (ferrule_shape){1, {(int64_t)count_of(&inputs[0]->shape) * *(int64_t *)inputs[1]->data}};
    return NULL;
}

static ferrule_status *count_types(const ferrule_node *node, ferrule_dtype *outputs) {
    (void)node;
    outputs[0] = FERRULE_INT64;
    return NULL;
}

static ferrule_status *count_shapes(const ferrule_node *node, const ferrule_view *const *inputs,
                                    ferrule_view *outputs) {
    (void)node;
    if (inputs[1]) return ferrule_status_create(FERRULE_INVALID_ARGUMENT, "its optional input is reserved");
    outputs[0].shape = (ferrule_shape){1, {1}};
    return NULL;
}

static const ferrule_operator repeat_operator = {
    sizeof(ferrule_operator), "test", "Repeat", .inputs = 2, .shape_inputs = FERRULE_BIT(1), .types = repeat_types,
    .shapes = repeat_shapes};
static const ferrule_operator count_operator = {
    sizeof(ferrule_operator), "test", "Count", .inputs = 1, .optional_inputs = 1, .types = count_types,
    .shapes = count_shapes};

// ---- Kernels ----

static void negate(const mock_task *task) {
    for (size_t i = 0; i < task->count; i++) ((float *)task->result)[i] = -((const float *)task->a)[i];
}

static void add(const mock_task *task) {
    const float *a = task->a, *b = task->b;
    for (size_t i = 0; i < task->count; i++) ((float *)task->result)[i] = a[i] + b[i];
}

static void repeat(const mock_task *task) {
    for (size_t i = 0; i < task->count; i++) ((float *)task->result)[i] = ((const float *)task->a)[i % task->a_count];
}

static void count_elements(const mock_task *task) {
    *(int64_t *)task->result = (int64_t)task->a_count;
}

// ---- Compiling ----

static ferrule_status *fill_negated(const void *weight, void *bytes) {
    mock_state.fills++;
    size_t count = ferrule_weight_count(weight);
    FERRULE_TRY(ferrule_weight_read(weight, 0, (int64_t)count, bytes));
    negate(&(mock_task){.result = bytes, .a = bytes, .count = count});
    return NULL;
}

static ferrule_status *fill_from_host(const void *context, void *bytes) {
    const ferrule_string *prepared = context;
    memcpy(bytes, prepared->bytes, prepared->length);
    return NULL;
}

static ferrule_status *upload_negated(ferrule_job *job, const ferrule_weight *weight, ferrule_value **tensor) {
    size_t bytes = ferrule_weight_count(weight) * sizeof(float);
    ferrule_recipe recipe = {sizeof recipe, &weight, 1, "negated", strlen("negated"), bytes, fill_negated, weight};
    const void *on_host;
    FERRULE_TRY(ferrule_job_prepare_weight(job, &recipe, &on_host));
    ferrule_string prepared = {on_host, bytes};
    recipe.fill = fill_from_host;
    recipe.context = &prepared;
    return ferrule_job_upload_weight(job, &recipe, tensor);
}

static ferrule_status *upload_weights(engine *self, ferrule_job *job) {
    for (size_t id = 0; id < ferrule_graph_edge_count(self->graph); id++) {
        const ferrule_edge *edge = ferrule_graph_edge(self->graph, id);
        const ferrule_weight *weight = ferrule_edge_weight(edge);
        if (!weight) continue;
        ferrule_recipe as_it_is = {sizeof as_it_is, &weight, 1};
        FERRULE_TRY(ferrule_job_upload_weight(job, &as_it_is, &self->weights[id]));
        const ferrule_node *reader;
        for (size_t i = 0; !self->negated[id] && (reader = ferrule_edge_reader(edge, i)); i++) {
            if (is_op(reader, "Sub")) FERRULE_TRY(upload_negated(job, weight, &self->negated[id]));
        }
    }
    return NULL;
}

static ferrule_status *refuse_broadcasts(void *builder, const ferrule_node *node) {
    (void)builder;
    if (edge_count(ferrule_node_input(node, 0)) == edge_count(ferrule_node_input(node, 1))) return NULL;
    return ferrule_status_create(FERRULE_UNSUPPORTED, "the mock does not broadcast");
}

static void release(void *handle) {
    engine *self = handle;
    for (size_t id = 0; id < MOST_EDGES; id++) {
        ferrule_value_release(self->weights[id]);
        ferrule_value_release(self->negated[id]);
    }
    free(self);
}

static ferrule_status *compile(const ferrule_device *device, ferrule_job *job, void **handle) {
    (void)device;
    FERRULE_TRY(ferrule_job_convert(job, NULL));
    engine *self = calloc(1, sizeof *self);
    if (!self || ferrule_graph_edge_count(ferrule_job_graph(job)) > MOST_EDGES) abort();
    self->graph = ferrule_job_graph(job);
    ferrule_status *status = upload_weights(self, job);
    if (status) release(self);
    *handle = status ? NULL : self;
    return status;
}

// ---- Running ----

static size_t room_for(const ferrule_edge *edge) {
    return edge_count(edge) * sizeof(int64_t);
}

// Each edge has a place in the scratch, which is used unless it is a weight or an input on the device.
static ferrule_status *place_edges(const engine *self, ferrule_run *run, ferrule_address *places) {
    const ferrule_graph *graph = self->graph;
    size_t bytes = 0;
    for (size_t id = 0; id < ferrule_graph_edge_count(graph); id++) {
        places[id].offset = bytes;
        bytes += room_for(ferrule_graph_edge(graph, id));
    }
    void *scratch;
    FERRULE_TRY(ferrule_run_device_scratch(run, bytes, &scratch));
    for (size_t id = 0; id < ferrule_graph_edge_count(graph); id++) {
        places[id].memory = scratch;
        if (self->weights[id]) places[id] = ferrule_tensor_address(self->weights[id]);
    }
    for (size_t i = 0; i < ferrule_graph_input_count(graph); i++) {
        ferrule_address *place = &places[ferrule_edge_id(ferrule_graph_input(graph, i))];
        ferrule_address given = ferrule_tensor_address(ferrule_run_input(run, i));
        if (given.memory) *place = given;
        if (!given.memory) FERRULE_TRY(ferrule_run_read_input(run, i, *place));
    }
    return NULL;
}

static mock_task task_for(const engine *self, const ferrule_node *node, const ferrule_address *places) {
    const ferrule_edge *a = ferrule_node_input(node, 0), *b = ferrule_node_input(node, 1);
    const ferrule_edge *result = ferrule_node_output(node, 0);
    mock_task task = {add,
                      mock_pointer(places[ferrule_edge_id(result)]),
                      mock_pointer(places[ferrule_edge_id(a)]),
                      b ? mock_pointer(places[ferrule_edge_id(b)]) : NULL,
                      edge_count(result),
                      edge_count(a)};
    if (is_op(node, "Sub")) task.b = mock_pointer(ferrule_tensor_address(self->negated[ferrule_edge_id(b)]));
    if (is_op(node, "Neg")) task.run = negate;
    if (is_op(node, "Repeat")) task.run = repeat;
    if (is_op(node, "Count")) task.run = count_elements;
    return task;
}

// The first output is written in place if a node computes it. Any other is copied out.
static ferrule_status *run_engine(void *handle, ferrule_run *run) {
    const engine *self = handle;
    ferrule_address places[MOST_EDGES];
    FERRULE_TRY(place_edges(self, run, places));
    const ferrule_edge *output = ferrule_graph_output(self->graph, 0);
    bool is_in_place = ferrule_edge_producer(output);
    if (is_in_place) {
        FERRULE_TRY(ferrule_run_device_output(run, 0, ferrule_edge_dtype(output), ferrule_edge_dims(output),
                                              (size_t)ferrule_edge_rank(output), &places[ferrule_edge_id(output)]));
    }
    for (size_t i = 0; i < ferrule_graph_node_count(self->graph); i++) {
        const ferrule_node *node = ferrule_graph_node(self->graph, i);
        mock_task task = task_for(self, node, places);
        bool is_traced = ferrule_run_begin_step(run);
        FERRULE_TRY(mock_launch(ferrule_run_stream(run), task));
        if (is_traced) FERRULE_TRY(mock_driver.synchronize(ferrule_run_stream(run)));
        FERRULE_TRY(ferrule_run_end_step(run, ferrule_node_name(node), "mock kernel", (double)task.count, 0));
    }
    for (size_t i = is_in_place; i < ferrule_graph_output_count(self->graph); i++) {
        output = ferrule_graph_output(self->graph, i);
        FERRULE_TRY(ferrule_run_write_output(run, i, ferrule_edge_dtype(output), ferrule_edge_dims(output),
                                             (size_t)ferrule_edge_rank(output), places[ferrule_edge_id(output)]));
    }
    return NULL;
}

// ---- The backend ----

static ferrule_status *open_device(const ferrule_device *device, void **state) {
    (void)state;
    const char *name, *kind = "";
    ferrule_device_setting(device, 0, &name, &kind);
    ferrule_driver driver = mock_driver;
    if (strcmp(kind, "typed") != 0) driver.init_tensor = NULL;
    if (!strcmp(kind, "no_events")) driver.size = offsetof(ferrule_driver, record_event);
    if (!strcmp(kind, "incomplete")) driver.query_event = NULL;
    mock_state.live++;
    return ferrule_device_set_driver(device, &driver, NULL, &mock_state, MOST_BYTES);
}

ferrule_status *ferrule_plugin_init(ferrule_runtime *runtime) {
#define FLOATS .size = sizeof(ferrule_converter), .dtypes = FERRULE_BIT(FERRULE_FLOAT32)
    static const ferrule_converter neg = {FLOATS, .ops = "Neg"},
                                   sum = {FLOATS, .ops = "Add", .convert = refuse_broadcasts},
                                   sub = {FLOATS, .ops = "Sub", .constant_inputs = FERRULE_BIT(1),
                                          .convert = refuse_broadcasts},
                                   custom = {FLOATS, .ops = "Repeat Count", .domain = "test"};
    static const ferrule_converter *const converters[] = {&neg, &sum, &sub, &custom, NULL};
    static const ferrule_operator *const operators[] = {&repeat_operator, &count_operator, NULL};
    static const ferrule_backend backend = {.size = sizeof backend,
                                            .abi = FERRULE_BACKEND_ABI,
                                            .name = "mock",
                                            .converters = converters,
                                            .open = open_device,
                                            .compile = compile,
                                            .run = run_engine,
                                            .release = release,
                                            .operators = operators};
    FERRULE_TRY(ferrule_runtime_add_backend(runtime, &backend));
    return ferrule_runtime_add_backend(runtime, &mock_inspector);
}
