// A runtime's backends and their converters: the built-in ones, and what plug-ins add. Any thread may use it.
#ifndef FR_BACKEND_REGISTRY_H
#define FR_BACKEND_REGISTRY_H

#include "ferrule/backend.h"

#include "base/memory.h"
#include "base/option.h"
#include "base/status.h"

typedef struct fr_registry fr_registry;

// A backend as it was registered when asked for. Its members are full-sized copies.
typedef struct fr_registered {
    ferrule_backend backend;
    const ferrule_converter *converters;
    size_t converter_count;
} fr_registered;

// The built-in backends, ending with NULL.
extern const ferrule_backend *const fr_builtin_backends[];
// The options that those backends declare, ending with NULL.
extern const fr_option *const fr_builtin_options[];

fr_status fr_registry_create(fr_registry **registry);
void fr_registry_free(fr_registry *registry);
// These refuse a declaration that overlaps another at its priority, and then add nothing.
fr_status fr_registry_add_backend(fr_registry *registry, const ferrule_backend *backend);
fr_status fr_registry_add_converter(fr_registry *registry, const char *backend, const ferrule_converter *converter);

// What these give lives as long as the registry, and is not changed by later additions.
// Returns false past the end.
bool fr_registry_at(fr_registry *registry, size_t index, fr_registered *found);
// The error lists the backends that there are.
fr_status fr_registry_find(fr_registry *registry, const char *name, fr_registered *found);

// Copies a struct that starts with its size, from a caller whose version of it may be shorter or longer.
void fr_copy_sized(void *copy, size_t size, const void *source);

#endif
