// The backends that are built in: a declaration and a row for each.
#include "backend/registry.h"

extern const ferrule_backend fr_reference_backend;

const ferrule_backend *const fr_builtin_backends[] = {
    &fr_reference_backend,
    NULL,
};
