#include "ranges.h"

#include <string.h>

#include "terminal.h"

enum { BOUNDS = 3 };
static const char *const bound_names[BOUNDS] = {"min", "opt", "max"};

// The shapes of an input, or the sizes of a dimension as shapes of rank 1.
typedef struct range {
    const char *name;
    int ranks[BOUNDS];
    int64_t sizes[BOUNDS][MAX_RANK];
} range;

typedef struct range_list {
    range *items;
    size_t count;
} range_list;

static const range *find_range(const range_list *list, const char *name) {
    for (size_t i = 0; name && i < list->count; i++)
        if (!strcmp(list->items[i].name, name)) return &list->items[i];
    return NULL;
}

// `text` is NAME=MIN:OPT:MAX.
static range parse_range(const char *text) {
    const char *equals = strrchr(text, '='), *part = equals;
    range parsed = {0};
    for (int i = 0; i < BOUNDS; i++) {
        size_t length = part ? strcspn(++part, ":") : 0;
        parsed.ranks[i] = length ? parse_sizes(text_of("%.*s", (int)length, part), parsed.sizes[i]) : -1;
        if (parsed.ranks[i] < 0 || (part[length] == ':') != (i + 1 < BOUNDS))
            fail(EXIT_USAGE, "--range takes NAME=MIN:OPT:MAX, such as ids=1x4:1x64:8x256 or batch=1:8:64, not '%s'",
                 text);
        part += length;
    }
    parsed.name = text_of("%.*s", (int)(equals - text), text);
    return parsed;
}

// An input's name wins over a dimension's. It is an error if the name is neither.
static bool names_a_dimension(const ferrule_session *session, const char *name) {
    const char **names = NULL;
    size_t count = 0;
    bool found = false;
    for (size_t i = 0; i < ferrule_session_default_input_count(session); i++)
        if (!strcmp(ferrule_session_default_input(session, i)->name, name)) return false;
    for (size_t i = 0; i < ferrule_session_input_count(session); i++) {
        const ferrule_port *port = ferrule_session_input(session, i);
        if (!strcmp(port->name, name)) return false;
        APPEND(names, count, port->name);
        for (int axis = 0; axis < port->rank; axis++) {
            if (!dim_name(port, axis)) continue;
            APPEND(names, count, dim_name(port, axis));
            found |= !strcmp(dim_name(port, axis), name);
        }
    }
    if (!found)
        fail(EXIT_BAD_INPUT, "--range: the model has no input or dynamic dimension '%s'%s", name,
             suggest(name, "", names, count));
    return true;
}

// Adds the dimensions that a stated input has, unless they are stated themselves.
static void learn_dimensions(const ferrule_port *port, const range *stated, range_list *dimensions) {
    for (int axis = 0; axis < port->rank; axis++) {
        range learnt = {dim_name(port, axis)};
        if (!learnt.name || find_range(dimensions, learnt.name)) continue;
        for (int i = 0; i < BOUNDS; i++) learnt.sizes[i][0] = stated->sizes[i][axis];
        APPEND(dimensions->items, dimensions->count, learnt);
    }
}

static range range_from_dimensions(const ferrule_port *port, range_list *dimensions) {
    range made = {port->name, {port->rank, port->rank, port->rank}};
    for (int axis = 0; axis < port->rank; axis++) {
        const char *name = dim_name(port, axis);
        if (name && !find_range(dimensions, name)) {
            note("dimension '%s' is taken to be 1; set it with --range %s=MIN:OPT:MAX", name, name);
            range one = {name, .sizes = {{1}, {1}, {1}}};
            APPEND(dimensions->items, dimensions->count, one);
        } else if (!name && port->dims[axis] < 0) {
            note("axis %d of input '%s' is taken to be 1; set it with --range %s=MIN:OPT:MAX", axis, port->name,
                 port->name);
        }
        const range *known = find_range(dimensions, name);
        for (int i = 0; i < BOUNDS; i++)
            made.sizes[i][axis] = known ? known->sizes[i][0] : port->dims[axis] < 0 ? 1 : port->dims[axis];
    }
    return made;
}

static void add_other_inputs(const ferrule_session *session, range_list *inputs, range_list *dimensions) {
    size_t count = ferrule_session_input_count(session);
    for (size_t i = 0; i < count; i++) {
        const ferrule_port *port = ferrule_session_input(session, i);
        const range *stated = find_range(inputs, port->name);
        if (stated) learn_dimensions(port, stated, dimensions);
    }
    for (size_t i = 0; i < count; i++) {
        const ferrule_port *port = ferrule_session_input(session, i);
        if (port->kind != FERRULE_TENSOR || port->rank <= 0 || find_range(inputs, port->name)) continue;
        range made = range_from_dimensions(port, dimensions);
        APPEND(inputs->items, inputs->count, made);
    }
}

static void add_range(cJSON *inputs, const range *stated) {
    cJSON *bounds = cJSON_AddObjectToObject(inputs, stated->name);
    for (int i = 0; i < BOUNDS; i++) {
        cJSON *shape = cJSON_AddArrayToObject(bounds, bound_names[i]);
        for (int axis = 0; axis < stated->ranks[i]; axis++)
            cJSON_AddItemToArray(shape, cJSON_CreateNumber((double)stated->sizes[i][axis]));
    }
}

cJSON *ranges_from_flags(const ferrule_session *session, const arguments *args) {
    range_list inputs = {0}, dimensions = {0};
    size_t position = 0;
    for (const char *text; (text = flag_next(args, "range", &position));) {
        range stated = parse_range(text);
        if (!names_a_dimension(session, stated.name)) {
            APPEND(inputs.items, inputs.count, stated);
            continue;
        }
        if (stated.ranks[0] != 1 || stated.ranks[1] != 1 || stated.ranks[2] != 1)
            fail(EXIT_USAGE, "--range: '%s' is a dimension, so it takes three sizes, such as 1:8:64", stated.name);
        if (find_range(&dimensions, stated.name)) fail(EXIT_USAGE, "--range: '%s' is given twice", stated.name);
        APPEND(dimensions.items, dimensions.count, stated);
    }
    if (dimensions.count) add_other_inputs(session, &inputs, &dimensions);
    cJSON *profiles = cJSON_CreateObject(), *by_input = cJSON_AddObjectToObject(profiles, "inputs");
    for (size_t i = 0; i < inputs.count; i++) add_range(by_input, &inputs.items[i]);
    return profiles;
}
