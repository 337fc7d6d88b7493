#include "outputs.h"

#include <math.h>
#include <string.h>

#include "formats/elements.h"
#include "graph/tensor.h"

#define MAX_ITEMS_SHOWN 3
#define BAR_WIDTH 24
#define INDENT "    "

const char *output_item_name(const char *name, const ferrule_value *container, size_t index) {
    switch (ferrule_value_kind(container)) {
    case FERRULE_OPTIONAL: return name;
    case FERRULE_MAP: return text_of("%s.%s", name, index ? "values" : "keys");
    default: return text_of("%s.%zu", name, index);
    }
}

static const char *position_text(const ferrule_value *tensor, size_t index) {
    int64_t position[MAX_RANK];
    int rank = (int)ferrule_tensor_rank(tensor);
    for (int axis = rank; axis--;) {
        size_t size = (size_t)ferrule_tensor_dims(tensor)[axis];
        position[axis] = (int64_t)(index % size);
        index /= size;
    }
    return shape_text(position, NULL, rank);
}

static const char *element_text(const ferrule_value *tensor, size_t index) {
    ferrule_dtype dtype = ferrule_tensor_dtype(tensor);
    size_t length;
    if (dtype == FERRULE_STRING) return text_of("\"%s\"", shortened(ferrule_tensor_string(tensor, index, &length), 72));
    if (dtype_is_complex(dtype))
        return text_of("%.6Lg%+.6Lgi", element_get(tensor, 2 * index), element_get(tensor, 2 * index + 1));
    long double value = element_get(tensor, index);
    if (dtype == FERRULE_BOOL) return value ? "true" : "false";
    return dtype_is_integer(dtype) ? text_of("%.0Lf", value) : text_of("%.6Lg", value);
}

static void print_first_elements(const ferrule_value *tensor, size_t shown) {
    size_t count = ferrule_tensor_count(tensor);
    const char *text = "";
    for (size_t i = 0; i < shown && i < count; i++)
        text = text_of("%s%s%s", text, i ? ", " : "", element_text(tensor, i));
    print(STYLE_PLAIN, INDENT);
    print_wrapped(STYLE_PLAIN, count > shown ? text_of("%s, ...", text) : text, strlen(INDENT));
}

typedef struct ranking {
    size_t *indices; // of the largest elements, largest first
    size_t count, nan_count;
    long double min, sum;
} ranking;

static ranking rank_elements(const ferrule_value *tensor, size_t top) {
    ranking result = {keep(top + 1, sizeof(size_t)), .min = INFINITY};
    for (size_t i = 0, count = ferrule_tensor_count(tensor); i < count; i++) {
        long double value = element_get(tensor, i);
        result.nan_count += isnan(value) != 0;
        if (isnan(value)) continue;
        result.sum += value;
        if (value < result.min) result.min = value;
        size_t place = result.count;
        for (; place && element_get(tensor, result.indices[place - 1]) < value; place--)
            result.indices[place] = result.indices[place - 1];
        result.indices[place] = i;
        result.count += result.count < top;
    }
    return result;
}

static void print_largest_elements(const ferrule_value *tensor, size_t top) {
    size_t count = ferrule_tensor_count(tensor);
    ranking found = rank_elements(tensor, top < count ? top : count);
    long double max = found.count ? element_get(tensor, found.indices[0]) : NAN, base = fminl(found.min, 0);
    if (found.count)
        print(STYLE_DIM, "  min %.4Lg, mean %.4Lg, max %.4Lg", found.min, found.sum / (count - found.nan_count), max);
    if (found.nan_count) print(STYLE_BAD, "  %s", plural((double)found.nan_count, "NaN"));
    print(STYLE_PLAIN, "\n");
    table rows = {"lll"};
    for (size_t i = 0; i < found.count; i++) {
        size_t index = found.indices[i];
        table_add(&rows, i ? STYLE_PLAIN : STYLE_BOLD, "  %s", position_text(tensor, index));
        table_add(&rows, i ? STYLE_PLAIN : STYLE_BOLD, "%s", element_text(tensor, index));
        table_add(&rows, STYLE_GOOD, "%s",
                  bar_text((double)((element_get(tensor, index) - base) / (max - base)), BAR_WIDTH));
    }
    table_print(&rows);
}

// Scores are shown largest first. Integers and strings are mostly labels, so they are shown in order.
static void print_tensor(ferrule_value *tensor, size_t top) {
    ferrule_dtype dtype = ferrule_tensor_dtype(tensor);
    size_t count = ferrule_tensor_count(tensor);
    print(STYLE_PLAIN, "  %s  %s", ferrule_dtype_name(dtype), tensor_shape_text(tensor));
    if (top && count > 1 && fr_dtype_is_float(dtype)) {
        print_largest_elements(tensor, top);
    } else {
        print(STYLE_PLAIN, "\n");
        if (count && top) print_first_elements(tensor, top);
    }
}

// Scores by label are shown largest first, and other maps in order.
static void print_map(const ferrule_value *keys, const ferrule_value *values, size_t top) {
    size_t count = ferrule_tensor_count(keys), shown = top < count ? top : count;
    print(STYLE_PLAIN, "  map of %zu\n", count);
    ranking found = {.count = shown};
    if (shown && fr_dtype_is_float(ferrule_tensor_dtype(values))) found = rank_elements(values, shown);
    table rows = {"ll"};
    for (size_t i = 0; i < found.count; i++) {
        size_t index = found.indices ? found.indices[i] : i;
        table_add(&rows, STYLE_PLAIN, "  %s", element_text(keys, index));
        table_add(&rows, STYLE_PLAIN, "%s", element_text(values, index));
    }
    table_print(&rows);
}

void output_print(const char *name, ferrule_value *value, size_t top) {
    ferrule_kind kind = ferrule_value_kind(value);
    size_t count = ferrule_value_item_count(value);
    if (kind != FERRULE_OPTIONAL || !count) print(STYLE_NAME, "  %s", printable(name));
    switch (kind) {
    case FERRULE_TENSOR: print_tensor(value, top); return;
    case FERRULE_SEQUENCE: print(STYLE_PLAIN, "  sequence of %zu\n", count); break;
    case FERRULE_MAP: print_map(ferrule_value_item(value, 0), ferrule_value_item(value, 1), top); return;
    case FERRULE_OPTIONAL: print(STYLE_PLAIN, "%s", count ? "" : "  none\n"); break;
    }
    for (size_t i = 0; i < count && i < MAX_ITEMS_SHOWN; i++)
        output_print(output_item_name(name, value, i), ferrule_value_item(value, i), top);
    if (count > MAX_ITEMS_SHOWN) print(STYLE_DIM, "  and %zu more\n", count - MAX_ITEMS_SHOWN);
}
