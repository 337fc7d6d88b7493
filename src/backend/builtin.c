// The backends that are built in: a declaration and a row for each.
#include "backend/registry.h"

const ferrule_backend *const fr_builtin_backends[] = {
    NULL,
};
