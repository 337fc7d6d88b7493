#include "feed.h"

#include <string.h>

#include "formats/elements.h"

const flag feed_flags[] = {
    {"input", 'i', "[NAME=]FILE",
     "Read an input from .npy, .npz, ONNX .pb, PNG or JPEG. Without NAME, a .npz gives every input that it holds, "
     "and other files go to the inputs in order. With no -i at all, every input is random"},
    {"shape", 0, "NAME=SIZES",
     "Random values of this shape, such as x=1x3x224x224. NAME may also be a dynamic dimension, as in batch=8"},
    {"fill", 0, "NAME=VALUE", "Give every element of an input this value, such as attention_mask=1"},
    {"seed", 0, "N", "Seed of the random values (0)"},
    {"resize", 0, "WxH|N",
     "Resize images to this, or their shorter side to N, then crop the middle to the model's size (stretch to the "
     "model's size)"},
    {"mean", 0, "M[,M,M]", "Subtract this from each channel of an image (0)"},
    {"std", 0, "S[,S,S]", "Then divide by this (1)"},
    {"white", 0, "VALUE",
     "The value of a white pixel, before --mean (1; for an input of integers 255, or 65535 from a 16-bit PNG)"},
    {"background", 0, "V|R,G,B|none",
     "Lay a transparent image on this colour, from 0 to 255, or ignore its alpha (white; black under a white drawing)"},
    {"bgr", 0, NULL, "Order an image's channels blue, green, red"},
    {0},
};

feed_input *feed_find(const feed *given, const char *name) {
    for (size_t i = 0; i < given->input_count; i++)
        if (!strcmp(given->input_names[i], name)) return &given->inputs[i];
    return NULL;
}

feed_input *feed_require(const feed *given, const char *name) {
    feed_input *input = feed_find(given, name);
    if (input) return input;
    fail(EXIT_BAD_INPUT, "the model has no input '%s'%s; its inputs are %s", name,
         suggest(name, "", given->input_names, given->input_count), join_names(given->input_names, given->input_count));
}

void feed_assign(feed_input *input, ferrule_value *tensor, const char *origin) {
    const ferrule_port *port = input->port;
    if (input->value) fail(EXIT_USAGE, "input '%s' is given twice: by %s and by %s", port->name, input->origin, origin);
    if (port->kind != FERRULE_TENSOR && strncmp(port->type, "optional(tensor", strlen("optional(tensor")) != 0)
        fail(EXIT_UNSUPPORTED, "input '%s' is a %s, and the command line gives only tensors; use Python or C",
             port->name, port->type);
    ferrule_dtype dtype = ferrule_tensor_dtype(tensor);
    ferrule_value *converted = NULL;
    check(fr_context(tensor_convert(tensor, port->dtype ? port->dtype : dtype, &converted),
                     "input '%s' takes %s, and %s has %s", port->name, ferrule_dtype_name(port->dtype), origin,
                     ferrule_dtype_name(dtype)));
    if (port->kind == FERRULE_OPTIONAL)
        check(ferrule_optional_create(converted, &input->value));
    else
        input->value = ferrule_value_retain(converted);
    input->origin = origin;
    ferrule_value_release(converted);
    ferrule_value_release(tensor);
}

static feed list_inputs(const ferrule_session *session) {
    size_t needed = ferrule_session_input_count(session);
    feed given = {.input_count = needed + ferrule_session_default_input_count(session)};
    given.inputs = keep(given.input_count, sizeof *given.inputs);
    given.input_names = keep(given.input_count, sizeof *given.input_names);
    for (size_t i = 0; i < given.input_count; i++) {
        const ferrule_port *port =
            i < needed ? ferrule_session_input(session, i) : ferrule_session_default_input(session, i - needed);
        given.inputs[i] = (feed_input){port, .has_default = i >= needed};
        given.input_names[i] = port->name;
    }
    return given;
}

static void finish_input(feed *given, feed_input *input) {
    const ferrule_port *port = input->port;
    if (!input->value && input->has_default) return;
    if (!input->value && port->kind == FERRULE_OPTIONAL) {
        check(ferrule_optional_create(NULL, &input->value));
        input->origin = "left out";
    }
    if (!input->value)
        fail(EXIT_BAD_INPUT, "input '%s' (%s %s) is missing; give it with -i %s=FILE, --fill or --shape", port->name,
             ferrule_dtype_name(port->dtype), shape_text(port->dims, port->dim_names, port->rank), port->name);
    given->names[given->count] = port->name;
    given->values[given->count++] = input->value;
}

feed feed_gather(ferrule_session *session, const arguments *args, const char *sample) {
    feed given = list_inputs(session);
    size_t position = 0;
    if (sample) feed_from_file(&given, args, sample);
    for (const char *source; !sample && (source = flag_next(args, "input", &position));)
        feed_from_file(&given, args, source);
    feed_generate(&given, args, !sample && !flag_value(args, "input"));
    given.names = keep(given.input_count, sizeof *given.names);
    given.values = keep(given.input_count, sizeof *given.values);
    for (size_t i = 0; i < given.input_count; i++) finish_input(&given, &given.inputs[i]);
    return given;
}

void feed_print(const feed *given) {
    table rows = {"llll"};
    for (size_t i = 0; i < given->input_count; i++) {
        const feed_input *input = &given->inputs[i];
        if (!input->value) continue;
        bool is_tensor = ferrule_value_kind(input->value) == FERRULE_TENSOR;
        const ferrule_value *tensor = is_tensor ? input->value : ferrule_value_item(input->value, 0);
        table_add(&rows, STYLE_NAME, "%s", input->port->name);
        table_add(&rows, STYLE_PLAIN, "%s", tensor ? ferrule_dtype_name(ferrule_tensor_dtype(tensor)) : "none");
        table_add(&rows, STYLE_PLAIN, "%s", tensor ? tensor_shape_text(tensor) : "");
        table_add(&rows, STYLE_DIM, "%s", input->origin);
    }
    if (rows.count) print_heading("Inputs");
    table_print(&rows);
}

void feed_release(feed *given) {
    for (size_t i = 0; i < given->count; i++) ferrule_value_release(given->values[i]);
    *given = (feed){0};
}
