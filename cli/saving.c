#include "saving.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "formats/npy.h"
#include "formats/npz.h"
#include "formats/npz_names.h"
#include "outputs.h"

#define MAX_RENAMINGS_NOTED 4

// Returns the file name's extension, with its dot, or "" if it has none.
static const char *extension_of(const char *path) {
    const char *dot = strrchr(path, '.');
    return dot && !strchr(dot, '/') ? dot : "";
}

static bool is_npy(const char *path) {
    return !strcasecmp(extension_of(path), ".npy");
}

void saving_check(const char *path, const ferrule_session *session) {
    const char *extension = extension_of(path);
    if (!*extension || !strcasecmp(extension, ".npz")) return;
    if (!is_npy(path)) fail(EXIT_USAGE, "--output writes .npz or .npy files, and cannot write %s", path);
    size_t count = ferrule_session_output_count(session);
    if (count != 1)
        fail(EXIT_USAGE, "%s can hold one array, but the model has %zu outputs; save them as .npz", path, count);
    const ferrule_port *port = ferrule_session_output(session, 0);
    if (port->kind == FERRULE_SEQUENCE || port->kind == FERRULE_MAP)
        fail(EXIT_USAGE, "%s can hold one array, but output '%s' is a %s; save it as .npz", path, port->name,
             port->type);
}

typedef struct array {
    const char *name;
    ferrule_value *tensor;
    bool is_item; // of a sequence or a map
} array;

typedef struct array_list {
    array *items;
    size_t count;
} array_list;

static void collect_arrays(const char *name, ferrule_value *value, bool is_item, array_list *found) {
    ferrule_kind kind = ferrule_value_kind(value);
    if (kind != FERRULE_TENSOR) {
        if (!ferrule_value_item_count(value)) note("'%s' holds no tensor, so nothing is saved for it", name);
        for (size_t i = 0; i < ferrule_value_item_count(value); i++)
            collect_arrays(output_item_name(name, value, i), ferrule_value_item(value, i),
                           is_item || kind != FERRULE_OPTIONAL, found);
        return;
    }
    ferrule_dtype dtype = ferrule_tensor_dtype(value);
    if (dtype >= FERRULE_BFLOAT16)
        note("'%s' is saved as float32, since NumPy has no %s", name, ferrule_dtype_name(dtype));
    APPEND(found->items, found->count, ((array){name, value, is_item}));
}

static const char *key_for(const char *name) {
    char *encoded = npz_name_encode(name);
    check(encoded ? NULL : out_of_memory());
    const char *key = text_of("%s", encoded);
    free(encoded);
    return key;
}

// Enters the key in the process's hash table. Returns NULL if it was there already.
static const char *claim(const char *key) {
    ENTRY entry = {(char *)key};
    return hsearch(entry, FIND) || !hsearch(entry, ENTER) ? NULL : key;
}

// Chooses a distinct key for each array. The model's own output names have priority over those made up for the items of
// sequences and maps. An array whose name is taken becomes NAME~2, NAME~3 and so on.
static const char **choose_keys(const array_list *arrays) {
    const char **keys = keep(arrays->count, sizeof *keys);
    check(hcreate(2 * arrays->count + 1) ? NULL : out_of_memory());
    for (int items = 0; items < 2; items++) {
        for (size_t i = 0; i < arrays->count; i++)
            if (arrays->items[i].is_item == items) keys[i] = claim(key_for(arrays->items[i].name));
    }
    size_t renamed = 0;
    for (size_t i = 0; i < arrays->count; i++) {
        const char *name = arrays->items[i].name;
        for (size_t copy = 2; !keys[i]; copy++) keys[i] = claim(key_for(text_of("%s~%zu", name, copy)));
        if (strcmp(keys[i], name) != 0 && renamed++ < MAX_RENAMINGS_NOTED) note("'%s' is saved as '%s'", name, keys[i]);
    }
    if (renamed > MAX_RENAMINGS_NOTED) note("and %zu more are saved under other names", renamed - MAX_RENAMINGS_NOTED);
    hdestroy();
    return keys;
}

static ferrule_status *write_npy(FILE *stream, const void *tensor) {
    npy_file file;
    FR_TRY(npy_encode((ferrule_value *)tensor, &file));
    fwrite(file.start.data, 1, file.start.size, stream);
    if (file.rest.size) fwrite(file.rest.data, 1, file.rest.size, stream);
    free(file.start.data);
    return NULL;
}

void saving_write(const char *path, const char *const *names, ferrule_value *const *values, size_t count) {
    array_list arrays = {0};
    for (size_t i = 0; i < count; i++) collect_arrays(names[i], values[i], false, &arrays);
    if (is_npy(path)) {
        if (arrays.count != 1) fail(EXIT_BAD_INPUT, "%s can hold one array, but the run gave %zu", path, arrays.count);
        check(file_write(path, write_npy, arrays.items[0].tensor));
        return;
    }
    ferrule_value **tensors = keep(arrays.count, sizeof *tensors);
    for (size_t i = 0; i < arrays.count; i++) tensors[i] = arrays.items[i].tensor;
    check(npz_write(path, choose_keys(&arrays), tensors, arrays.count));
}
