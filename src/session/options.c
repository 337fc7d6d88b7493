#include "session/options.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/registry.h"
#include "base/log.h"
#include "base/option.h"
#include "base/pool.h"
#include "base/suggest.h"

#define ENVIRONMENT_PREFIX "FERRULE_"

struct ferrule_options {
    fr_arena arena;
    fr_setting_list set; // each name once
};

// ---- The table ----

#define FIELD(name) offsetof(fr_settings, name)

static const fr_option table[] = {
    {FR_OPTION("backends", FR_NOT_IN_CACHE_KEYS, "NAME,...", "cpu, reference, then onnxruntime if installed",
               "Backends or devices in order of preference; reference takes what those named refuse"),
     fr_parse_names, FIELD(backends), .portable = true},
    {FR_OPTION("BACKEND.NAME", FR_IN_CACHE_KEYS, "TEXT", "none", "A setting passed through to one backend")},
    {FR_OPTION("plugins", FR_NOT_IN_CACHE_KEYS, "PATH,...", "none", "Shared libraries that add backends or converters"),
     fr_parse_names, FIELD(plugins)},
    {FR_OPTION("device", FR_NOT_IN_CACHE_KEYS, "DEVICE", "cpu",
               "Where to run, such as openvino:CPU; puts that backend first"),
     fr_parse_device, FIELD(device), .portable = true},
    {FR_OPTION("placement", FR_NOT_IN_CACHE_KEYS, "GLOB=DEVICE,...", "none",
               "Puts the nodes whose names match on a device; the first match wins"),
     fr_parse_pairs, FIELD(placement), .portable = true},
    {FR_OPTION("threads", FR_NOT_IN_CACHE_KEYS, "N", "what affinity and the cgroup quota allow",
               "Threads that one run computes on; 0 is the default"),
     fr_parse_threads, FIELD(threads)},
    {FR_OPTION("precision", FR_IN_CACHE_KEYS, "f32|f16|bf16|tf32|int8", "f32",
               "The least precision for float32 arithmetic, where the device has it"),
     fr_parse_choice, FIELD(precision), "f32", true},
    {FR_OPTION("flush_subnormals", FR_IN_CACHE_KEYS, "BOOL", "false",
               "Lets products treat subnormal numbers as zero, which some processors do much faster"),
     fr_parse_bool, FIELD(flush_subnormals), .portable = true},
    {FR_OPTION("padding", FR_IN_CACHE_KEYS, "compute|zero", "compute",
               "With zero, outputs at masked positions may be zeros, and cpu skips those tokens"),
     fr_parse_enum, FIELD(padding), .portable = true},
    {FR_OPTION("outputs", FR_NOT_IN_CACHE_KEYS, "NAME,...", "all",
               "The session has only these outputs of the model, and nothing that only the others need"),
     fr_parse_names, FIELD(outputs), .portable = true},
    {FR_OPTION("min_segment_size", FR_NOT_IN_CACHE_KEYS, "N", "3, but 1 for cpu",
               "Segments of fewer nodes are left to a later backend, unless a node is heavy; 0 is the default"),
     fr_parse_count, FIELD(min_segment_size), .portable = true},
    {FR_OPTION("exclude_ops", FR_NOT_IN_CACHE_KEYS, "OP,...", "none",
               "Operators that the first backend leaves to a later one"),
     fr_parse_names, FIELD(exclude_ops), .portable = true},
    {FR_OPTION("require_full", FR_NOT_IN_CACHE_KEYS, "BOOL", "false",
               "It is an error if anything falls back from the first backend"),
     fr_parse_bool, FIELD(require_full), .portable = true},
    {FR_OPTION("allow_unsupported", FR_NOT_IN_CACHE_KEYS, "BOOL", "false",
               "Open a model with nodes that no backend can run. A run that needs one fails"),
     fr_parse_bool, FIELD(allow_unsupported)},
    {FR_OPTION("compile_mode", FR_NOT_IN_CACHE_KEYS, "background|strict|lazy|frozen", "background",
               "When a new signature gets its engine"),
     fr_parse_enum, FIELD(compile_mode), .portable = true},
    {FR_OPTION("compile_threshold", FR_NOT_IN_CACHE_KEYS, "N", "2", "Requests for a signature before it is compiled"),
     fr_parse_positive, FIELD(compile_threshold), "2", true},
    {FR_OPTION("cache_bytes", FR_NOT_IN_CACHE_KEYS, "BYTES", "1GiB", "Memory budget for engines and their scratch"),
     fr_parse_bytes, FIELD(cache_bytes), "1GiB"},
    {FR_OPTION("cache_dir", FR_NOT_IN_CACHE_KEYS, "PATH", "ferrule in the XDG cache folder, for a model in a file",
               "The disk tier's folder; an empty name turns it off"),
     fr_parse_folder, FIELD(cache_dir)},
    {FR_OPTION("cache_dir_bytes", FR_NOT_IN_CACHE_KEYS, "BYTES", "2GiB", "Size limit of the disk tier"), fr_parse_bytes,
     FIELD(cache_dir_bytes), "2GiB"},
    {FR_OPTION("run_bytes", FR_NOT_IN_CACHE_KEYS, "BYTES", "no limit",
               "The most host memory that one run's tensors and scratch may hold; 0 is no limit"),
     fr_parse_bytes, FIELD(run_bytes)},
    {FR_OPTION("run_seconds", FR_NOT_IN_CACHE_KEYS, "SECONDS", "no limit",
               "A run that has taken this long stops with an error; 0 is no limit"),
     fr_parse_seconds, FIELD(run_ns)},
    {FR_OPTION("batch_split", FR_NOT_IN_CACHE_KEYS, "N or DEVICE,...", "off",
               "Most requests that one batch is spread over, or the devices for them"),
     fr_parse_batch_split, FIELD(batch_split), .portable = true},
    {FR_OPTION("batch_axes", FR_NOT_IN_CACHE_KEYS, "NAME=AXIS,...", "found by analysis",
               "Your word that rows are independent along these axes of the inputs and outputs"),
     fr_parse_axes, FIELD(batch_axes), .portable = true},
};

// The session's own options, then the built-in backends'. NULL just past the end.
static const fr_option *row_at(size_t index) {
    return index < FR_COUNT_OF(table) ? &table[index] : fr_builtin_options[index - FR_COUNT_OF(table)];
}

const ferrule_option_info *ferrule_option_at(size_t index) {
    const fr_option *row;
    for (size_t i = 0; (row = row_at(i)); i++) {
        if (i == index) return &row->info;
    }
    return NULL;
}

static const fr_option *find_row(const char *name) {
    const fr_option *row;
    for (size_t i = 0; (row = row_at(i)); i++) {
        if (row->parse && !strcmp(row->info.name, name)) break;
    }
    return row;
}

// `text` is NULL for an option that was not set and has no initial value.
static fr_status apply(const fr_option *row, const char *text, fr_settings *settings) {
    int number = 0;
    bool is_keyed = row->keying == FR_IN_CACHE_KEYS;
    if (text && (is_keyed || !row->offset)) FR_TRY(fr_option_number(row, text, &number));
    if (is_keyed) settings->key = fr_key_int(settings->key, number);
    if (row->offset) return text ? row->parse(row, text, settings, (char *)settings + row->offset) : NULL;
    FR_NEED(FR_PUSH(&settings->arena, settings->backend_options, ((fr_option_value){row, number})));
    return NULL;
}

static fr_status try_value(const fr_option *row, const char *text) {
    fr_settings scratch = {0};
    fr_status status = apply(row, text, &scratch);
    fr_settings_free(&scratch);
    return status;
}

// ---- Options ----

static fr_setting *find_setting(const fr_setting_list *list, const char *name) {
    for (size_t i = 0; list && i < list->count; i++) {
        if (!strcmp(list->items[i].name, name)) return &list->items[i];
    }
    return NULL;
}

static fr_status put_setting(fr_arena *arena, fr_setting_list *list, const char *name, const char *value) {
    fr_setting setting = {fr_arena_string(arena, name, strlen(name)), fr_arena_string(arena, value, strlen(value))};
    FR_NEED(setting.name && setting.value);
    fr_setting *earlier = find_setting(list, name);
    if (earlier) *earlier = setting;
    FR_NEED(earlier || FR_PUSH(arena, *list, setting));
    return NULL;
}

static bool is_backend_setting(const char *name) {
    const char *dot = strchr(name, '.');
    return dot && dot != name && dot[1];
}

ferrule_status *ferrule_options_create(ferrule_options **options) {
    if (!options) return fr_error(FERRULE_INVALID_ARGUMENT, "a place for the options is needed");
    FR_NEED(*options = fr_alloc(1, sizeof **options));
    return NULL;
}

ferrule_status *ferrule_options_set(ferrule_options *options, const char *name, const char *value) {
    if (!options || !name || !value) return fr_error(FERRULE_INVALID_ARGUMENT, "an option needs a name and a value");
    const fr_option *row = find_row(name);
    if (row) {
        FR_TRY(fr_context(try_value(row, value), "option %s", name));
    } else if (!is_backend_setting(name)) {
        fr_suggestion suggestion = {.wanted = name};
        for (size_t i = 0; (row = row_at(i)); i++) {
            if (row->parse) fr_suggest(&suggestion, row->info.name);
        }
        return fr_error(FERRULE_INVALID_ARGUMENT, "unknown option '%s' (did you mean '%s'?)", name, suggestion.nearest);
    }
    return put_setting(&options->arena, &options->set, name, value);
}

void ferrule_options_free(ferrule_options *options) {
    if (!options) return;
    fr_arena_free(&options->arena);
    fr_free(options);
}

// ---- Settings ----

typedef struct variable_name {
    char chars[64];
} variable_name;

static variable_name variable_of(const char *option) {
    variable_name variable = {ENVIRONMENT_PREFIX};
    for (size_t i = 0; option[i]; i++)
        variable.chars[strlen(ENVIRONMENT_PREFIX) + i] = (char)toupper((unsigned char)option[i]);
    return variable;
}

const char *fr_option_named(const ferrule_options *options, const char *name) {
    const fr_setting *given = find_setting(options ? &options->set : NULL, name);
    if (given) return given->value;
    const char *text = secure_getenv(variable_of(name).chars);
    // An empty environment variable counts as unset, except for a folder, where it means that there is none.
    return text && !*text && find_row(name)->parse != fr_parse_folder ? NULL : text;
}

static fr_status resolve_row(const fr_option *row, const ferrule_options *options, const fr_setting_list *stored,
                             fr_settings *settings) {
    const char *name = row->info.name;
    const char *text = fr_option_named(options, name);
    const fr_setting *kept = !text && row->portable ? find_setting(stored, name) : NULL;
    if (kept) {
        fr_status fault = try_value(row, kept->value);
        if (ferrule_status_code(fault) == FERRULE_OUT_OF_MEMORY) return fault;
        if (fault)
            fr_log(FERRULE_LOG_WARNING, "ignoring the stored option %s: %s", name, ferrule_status_message(fault));
        text = fault ? NULL : kept->value;
        ferrule_status_free(fault);
    }
    if (!text) return apply(row, row->initial, settings);
    bool is_given = find_setting(options ? &options->set : NULL, name);
    FR_TRY(fr_context(apply(row, text, settings), "%s", is_given ? name : variable_of(name).chars));
    return row->portable ? put_setting(&settings->arena, &settings->portable, name, text) : NULL;
}

// FERRULE_OPENVINO_LIBRARY=x is "openvino.library", for each built-in backend.
static fr_status read_backend_variable(const char *entry, fr_settings *settings) {
    const char *start = entry + strlen(ENVIRONMENT_PREFIX), *equals = strchr(entry, '=');
    if (!equals || !equals[1]) return NULL;
    char *name = fr_arena_string(&settings->arena, start, (size_t)(equals - start));
    FR_NEED(name);
    for (char *c = name; *c; c++) *c = (char)tolower((unsigned char)*c);
    if (find_row(name)) return NULL;
    for (const ferrule_backend *const *backend = fr_builtin_backends; *backend; backend++) {
        size_t length = strlen((*backend)->name);
        if (strncmp(name, (*backend)->name, length) != 0 || name[length] != '_' || !name[length + 1]) continue;
        name[length] = '.';
        return put_setting(&settings->arena, &settings->backend_settings, name, equals + 1);
    }
    return NULL;
}

static fr_status resolve_backend_settings(const ferrule_options *options, fr_settings *settings) {
    bool trusts_environment = getuid() == geteuid() && getgid() == getegid();
    for (char **entry = environ; trusts_environment && entry && *entry; entry++) {
        if (strncmp(*entry, ENVIRONMENT_PREFIX, strlen(ENVIRONMENT_PREFIX)) != 0) continue;
        FR_TRY(read_backend_variable(*entry, settings));
    }
    for (size_t i = 0; options && i < options->set.count; i++) {
        fr_setting setting = options->set.items[i];
        if (!is_backend_setting(setting.name)) continue;
        FR_TRY(put_setting(&settings->arena, &settings->backend_settings, setting.name, setting.value));
    }
    return NULL;
}

static const char *default_cache_dir(fr_arena *arena) {
    const char *cache = secure_getenv("XDG_CACHE_HOME"), *home = secure_getenv("HOME");
    if (cache && *cache == '/') return fr_arena_format(arena, "%s/ferrule", cache);
    return home && *home ? fr_arena_format(arena, "%s/.cache/ferrule", home) : "";
}

static fr_status resolve(const ferrule_options *options, const fr_setting_list *stored, fr_settings *settings) {
    const fr_option *row;
    for (size_t i = 0; (row = row_at(i)); i++) {
        if (row->parse) FR_TRY(resolve_row(row, options, stored, settings));
    }
    FR_TRY(resolve_backend_settings(options, settings));
    if (!settings->threads) settings->threads = fr_available_cpus();
    if (settings->threads > FR_MAX_THREADS) settings->threads = FR_MAX_THREADS;
    settings->cache_dir_is_named = settings->cache_dir != NULL;
    if (!settings->cache_dir) FR_NEED(settings->cache_dir = default_cache_dir(&settings->arena));
    return NULL;
}

fr_status fr_settings_resolve(const ferrule_options *options, const fr_setting_list *stored, fr_settings *settings) {
    *settings = (fr_settings){0};
    fr_status status = resolve(options, stored, settings);
    if (status) fr_settings_free(settings);
    return status;
}

void fr_settings_free(fr_settings *settings) {
    fr_arena_free(&settings->arena);
    *settings = (fr_settings){0};
}
