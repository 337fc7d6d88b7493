#include "backend/registry.h"

#include <pthread.h>
#include <string.h>

#include "backend/converter.h"
#include "backend/custom_ops.h"
#include "base/suggest.h"
#include "pipeline/pipeline.h"

struct fr_registry {
    pthread_mutex_t lock;
    fr_arena arena;
    FR_LIST(fr_registered) backends;
};

void fr_copy_sized(void *copy, size_t size, const void *source) {
    size_t given = *(const size_t *)source;
    memset(copy, 0, size);
    memcpy(copy, source, given < size ? given : size);
}

static fr_status copy_converter(ferrule_converter *copy, const ferrule_converter *converter) {
    fr_copy_sized(copy, sizeof *copy, converter);
    if (!copy->ops || !*copy->ops) return fr_error(FERRULE_INVALID_ARGUMENT, "a converter needs its size and its ops");
    if (copy->max_opset && copy->max_opset < copy->min_opset) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "the converter for %s has an empty range of opsets", copy->ops);
    }
    return NULL;
}

static fr_registered *find(fr_registry *registry, const char *name) {
    for (size_t i = 0; i < registry->backends.count; i++) {
        if (!strcmp(registry->backends.items[i].backend.name, name)) return &registry->backends.items[i];
    }
    return NULL;
}

static fr_status unknown_backend(const fr_registry *registry, const char *name) {
    fr_suggestion suggestion = {.wanted = name};
    for (size_t i = 0; i < registry->backends.count; i++)
        fr_suggest(&suggestion, registry->backends.items[i].backend.name);
    fr_text text = {0};
    fr_text_add(&text, "unknown backend '%s'", name);
    fr_text_add_suggestion(&text, &suggestion);
    for (size_t i = 0; i < registry->backends.count; i++) {
        fr_text_add(&text, "%s%s", i ? ", " : "; the backends are ", registry->backends.items[i].backend.name);
    }
    return fr_text_error(FERRULE_UNAVAILABLE, &text);
}

static fr_status check_backend(const ferrule_backend *backend) {
    if (backend->abi != FERRULE_BACKEND_ABI) {
        return fr_error(FERRULE_UNSUPPORTED,
                        "the backend was built for version %d of backend.h, and this is version %d", backend->abi,
                        FERRULE_BACKEND_ABI);
    }
    if (!backend->name || !backend->converters || !backend->compile || !backend->run) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "a backend needs its size, name, converters, compile and run");
    }
    if (!*backend->name || backend->name[strcspn(backend->name, ":.,= ")]) {
        return fr_error(FERRULE_INVALID_ARGUMENT,
                        "'%s' cannot name a backend: it is empty, or has a space or one of :.,=", backend->name);
    }
    return fr_context(fr_rewrites_check(backend->rewrites), "backend '%s'", backend->name);
}

static fr_status add_backend(fr_registry *registry, const ferrule_backend *backend) {
    fr_registered entry = {0};
    fr_copy_sized(&entry.backend, sizeof entry.backend, backend);
    FR_TRY(check_backend(&entry.backend));
    FR_TRY(fr_custom_ops_check(&entry.backend));
    if (find(registry, entry.backend.name)) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "there is already a backend named '%s'", entry.backend.name);
    }
    while (entry.backend.converters[entry.converter_count]) entry.converter_count++;
    ferrule_converter *converters = fr_arena_alloc(&registry->arena, entry.converter_count, sizeof *converters);
    FR_NEED(converters);
    for (size_t i = 0; i < entry.converter_count; i++)
        FR_TRY(copy_converter(&converters[i], entry.backend.converters[i]));
    entry.converters = converters;
    FR_TRY(fr_converters_check(&entry));
    FR_NEED(FR_PUSH(&registry->arena, registry->backends, entry));
    return NULL;
}

// Sessions may be reading the present array, so the longer one is new.
static fr_status add_converter(fr_registry *registry, const char *backend, const ferrule_converter *converter) {
    fr_registered *entry = find(registry, backend);
    if (!entry) return unknown_backend(registry, backend);
    ferrule_converter *converters = fr_arena_alloc(&registry->arena, entry->converter_count + 1, sizeof *converters);
    FR_NEED(converters);
    memcpy(converters, entry->converters, entry->converter_count * sizeof *converters);
    FR_TRY(copy_converter(&converters[entry->converter_count], converter));
    fr_registered longer = {entry->backend, converters, entry->converter_count + 1};
    FR_TRY(fr_converters_check(&longer));
    *entry = longer;
    return NULL;
}

fr_status fr_registry_create(fr_registry **registry) {
    FR_NEED(*registry = fr_alloc(1, sizeof **registry));
    pthread_mutex_init(&(*registry)->lock, NULL);
    fr_status status = NULL;
    for (size_t i = 0; !status && fr_builtin_backends[i]; i++) status = add_backend(*registry, fr_builtin_backends[i]);
    if (status) {
        fr_registry_free(*registry);
        *registry = NULL;
    }
    return status;
}

void fr_registry_free(fr_registry *registry) {
    if (!registry) return;
    pthread_mutex_destroy(&registry->lock);
    fr_arena_free(&registry->arena);
    fr_free(registry);
}

fr_status fr_registry_add_backend(fr_registry *registry, const ferrule_backend *backend) {
    pthread_mutex_lock(&registry->lock);
    fr_status status = add_backend(registry, backend);
    pthread_mutex_unlock(&registry->lock);
    return status;
}

fr_status fr_registry_add_converter(fr_registry *registry, const char *backend, const ferrule_converter *converter) {
    pthread_mutex_lock(&registry->lock);
    fr_status status = add_converter(registry, backend, converter);
    pthread_mutex_unlock(&registry->lock);
    return status;
}

bool fr_registry_at(fr_registry *registry, size_t index, fr_registered *found) {
    pthread_mutex_lock(&registry->lock);
    bool present = index < registry->backends.count;
    if (present) *found = registry->backends.items[index];
    pthread_mutex_unlock(&registry->lock);
    return present;
}

fr_status fr_registry_find(fr_registry *registry, const char *name, fr_registered *found) {
    pthread_mutex_lock(&registry->lock);
    const fr_registered *entry = find(registry, name);
    if (entry) *found = *entry;
    fr_status status = entry ? NULL : unknown_backend(registry, name);
    pthread_mutex_unlock(&registry->lock);
    return status;
}
