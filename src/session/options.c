#include "session/options.h"

#include <ctype.h>
#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "backend/registry.h"
#include "base/log.h"
#include "base/pool.h"
#include "base/suggest.h"

#define ENVIRONMENT_PREFIX "FERRULE_"

typedef struct option option;

// Stores what `text` means in `field`, with any strings in the settings' arena.
typedef fr_status (*parse_fn)(const option *row, const char *text, fr_settings *settings, void *field);

struct option {
    ferrule_option_info info;
    parse_fn parse;
    size_t offset;       // of its field in fr_settings
    const char *initial; // NULL leaves the field zero
    bool portable;       // it says how to run the model, not where files are or what this machine has
};

struct ferrule_options {
    fr_arena arena;
    fr_setting_list set; // each name once
};

// ---- Values ----

static fr_status bad_value(const char *text, const char *expected) {
    return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' is not %s", text, expected);
}

static char *trimmed(fr_arena *arena, const char *begin, const char *end) {
    while (begin < end && isspace((unsigned char)*begin)) begin++;
    while (begin < end && isspace((unsigned char)end[-1])) end--;
    return fr_arena_string(arena, begin, (size_t)(end - begin));
}

static fr_status split(fr_arena *arena, const char *text, char separator, fr_name_list *list) {
    *list = (fr_name_list){0};
    while (*text) {
        const char *end = strchrnul(text, separator);
        const char *item = trimmed(arena, text, end);
        FR_NEED(item);
        if (*item) FR_NEED(FR_PUSH(arena, *list, item));
        text = *end ? end + 1 : end;
    }
    return NULL;
}

static bool read_count(const char *text, int64_t *count, char **rest) {
    if (!isdigit((unsigned char)*text)) return false;
    errno = 0;
    *count = strtoll(text, rest, 10);
    return errno == 0;
}

static fr_status parse_count(const option *row, const char *text, fr_settings *settings, void *field) {
    (void)row, (void)settings;
    char *rest;
    return read_count(text, field, &rest) && !*rest ? NULL : bad_value(text, "a whole number of 0 or more");
}

static fr_status parse_positive(const option *row, const char *text, fr_settings *settings, void *field) {
    (void)row, (void)settings;
    char *rest;
    int64_t *count = field;
    return read_count(text, count, &rest) && !*rest && *count ? NULL : bad_value(text, "a whole number of 1 or more");
}

static fr_status parse_threads(const option *row, const char *text, fr_settings *settings, void *field) {
    int64_t count = 0;
    FR_TRY(parse_count(row, text, settings, &count));
    if (count > FR_MAX_THREADS) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "%s is more than the limit of %d", text, FR_MAX_THREADS);
    }
    *(int *)field = (int)count;
    return NULL;
}

// Digits with an optional fraction and exponent, whatever the locale.
static fr_status parse_seconds(const option *row, const char *text, fr_settings *settings, void *field) {
    (void)row, (void)settings;
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    FR_NEED(plain);
    char *rest;
    double seconds = strtod_l(text, &rest, plain);
    freelocale(plain);
    if (rest == text || *rest || !(seconds >= 0)) return bad_value(text, "a number of seconds, such as 30 or 0.25");
    *(int64_t *)field = seconds < 1e9 ? (int64_t)ceil(seconds * 1e9) : 0;
    return NULL;
}

static fr_status parse_bytes(const option *row, const char *text, fr_settings *settings, void *field) {
    (void)row, (void)settings;
    static const char units[] = "KMGT";
    static const char expected[] = "a size such as 4096, 512K, 64MiB or 1.5G";
    int64_t whole;
    char *rest;
    if (!read_count(text, &whole, &rest)) return bad_value(text, expected);
    double fraction = 0;
    if (*rest == '.') {
        double place = 1;
        while (isdigit((unsigned char)*++rest)) fraction += (*rest - '0') * (place /= 10);
    }
    while (*rest == ' ') rest++;
    const char *unit = *rest ? strchr(units, toupper((unsigned char)*rest)) : NULL;
    int shift = unit ? 10 * (int)(unit - units + 1) : 0;
    if (unit) rest += tolower((unsigned char)rest[1]) == 'i' ? 2 : 1;
    if (toupper((unsigned char)*rest) == 'B') rest++;
    if (*rest || whole > INT64_MAX >> shift) return bad_value(text, expected);
    *(int64_t *)field = (whole << shift) + (int64_t)(fraction * (double)(INT64_C(1) << shift));
    return NULL;
}

static fr_status parse_bool(const option *row, const char *text, fr_settings *settings, void *field) {
    (void)row, (void)settings;
    static const char *const spellings[] = {"false", "true", "off", "on", "no", "yes", "0", "1"};
    for (size_t i = 0; i < FR_COUNT_OF(spellings); i++) {
        if (strcasecmp(text, spellings[i]) != 0) continue;
        *(bool *)field = i % 2;
        return NULL;
    }
    return bad_value(text, "true or false");
}

static fr_status parse_text(const option *row, const char *text, fr_settings *settings, void *field) {
    (void)row;
    FR_NEED(*(const char **)field = fr_arena_string(&settings->arena, text, strlen(text)));
    return NULL;
}

// No shell has expanded "~" in a program's argument or in a service's environment.
static fr_status parse_folder(const option *row, const char *text, fr_settings *settings, void *field) {
    const char *home = secure_getenv("HOME");
    if (text[0] != '~' || (text[1] && text[1] != '/') || !home || !*home) return parse_text(row, text, settings, field);
    FR_NEED(*(const char **)field = fr_arena_format(&settings->arena, "%s%s", home, text + 1));
    return NULL;
}

static fr_status parse_device(const option *row, const char *text, fr_settings *settings, void *field) {
    *(const char **)field = NULL;
    return *text ? parse_text(row, text, settings, field) : NULL;
}

static fr_status parse_names(const option *row, const char *text, fr_settings *settings, void *field) {
    (void)row;
    return split(&settings->arena, text, ',', field);
}

static fr_status parse_pairs(const option *row, const char *text, fr_settings *settings, void *field) {
    fr_arena *arena = &settings->arena;
    fr_setting_list *pairs = field;
    fr_name_list items;
    *pairs = (fr_setting_list){0};
    FR_TRY(split(arena, text, ',', &items));
    for (size_t i = 0; i < items.count; i++) {
        const char *item = items.items[i], *equals = strrchr(item, '=');
        if (!equals || equals == item || !equals[1]) {
            return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' does not have the form %s", item, row->info.syntax);
        }
        fr_setting pair = {trimmed(arena, item, equals), trimmed(arena, equals + 1, item + strlen(item))};
        FR_NEED(pair.name && pair.value && FR_PUSH(arena, *pairs, pair));
    }
    return NULL;
}

static fr_status parse_axes(const option *row, const char *text, fr_settings *settings, void *field) {
    FR_TRY(parse_pairs(row, text, settings, field));
    const fr_setting_list *pairs = field;
    for (size_t i = 0; i < pairs->count; i++) {
        int64_t axis;
        FR_TRY(parse_count(row, pairs->items[i].value, settings, &axis));
    }
    return NULL;
}

static fr_status parse_batch_split(const option *row, const char *text, fr_settings *settings, void *field) {
    settings->batch_devices = (fr_name_list){0};
    *(int64_t *)field = 0;
    if (!*text || !strcasecmp(text, "off") || !strcasecmp(text, "false")) return NULL;
    if (isalpha((unsigned char)*text)) {
        FR_TRY(split(&settings->arena, text, ',', &settings->batch_devices));
        *(int64_t *)field = (int64_t)settings->batch_devices.count;
    } else {
        FR_TRY(parse_count(row, text, settings, field));
    }
    if (*(int64_t *)field <= FR_MAX_THREADS) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "%s is more than the limit of %d", text, FR_MAX_THREADS);
}

// Finds `text` among the choices that the row's syntax lists.
static fr_status choose(const option *row, const char *text, fr_arena *arena, size_t *index, const char **choice) {
    fr_name_list choices;
    FR_TRY(split(arena, row->info.syntax, '|', &choices));
    fr_suggestion suggestion = {.wanted = text};
    for (*index = 0; *index < choices.count; ++*index) {
        *choice = choices.items[*index];
        if (!strcasecmp(text, *choice)) return NULL;
        fr_suggest(&suggestion, *choice);
    }
    return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' is not one of %s (did you mean '%s'?)", text, row->info.syntax,
                    suggestion.nearest);
}

static fr_status parse_choice(const option *row, const char *text, fr_settings *settings, void *field) {
    size_t index;
    return choose(row, text, &settings->arena, &index, field);
}

// The choices are listed in the order of the enumeration.
static fr_status parse_enum(const option *row, const char *text, fr_settings *settings, void *field) {
    _Static_assert(sizeof(fr_isa) == sizeof(unsigned) && sizeof(fr_compile_mode) == sizeof(unsigned), "enum size");
    size_t index;
    const char *choice;
    FR_TRY(choose(row, text, &settings->arena, &index, &choice));
    *(unsigned *)field = (unsigned)index;
    return NULL;
}

// ---- The table ----

#define ROW(name, syntax, default_text, help) \
    { sizeof(ferrule_option_info), name, syntax, default_text, help }
#define FIELD(name) offsetof(fr_settings, name)

static const option table[] = {
    {ROW("backends", "NAME,...", "cpu, reference, then onnxruntime if installed",
         "Backends or devices in order of preference; reference takes what those named refuse"),
     parse_names, FIELD(backends), .portable = true},
    {ROW("BACKEND.NAME", "TEXT", "none", "A setting passed through to one backend")},
    {ROW("plugins", "PATH,...", "none", "Shared libraries that add backends or converters"), parse_names,
     FIELD(plugins)},
    {ROW("device", "DEVICE", "cpu", "Where to run, such as openvino:CPU; puts that backend first"), parse_device,
     FIELD(device), .portable = true},
    {ROW("placement", "GLOB=DEVICE,...", "none", "Puts the nodes whose names match on a device; the first match wins"),
     parse_pairs, FIELD(placement), .portable = true},
    {ROW("threads", "N", "what affinity and the cgroup quota allow",
         "Threads that one run computes on; 0 is the default"),
     parse_threads, FIELD(threads)},
    {ROW("cpu_isa", "best|portable|avx2|avx512|neon", "best", "The widest instruction set that cpu may use"),
     parse_enum, FIELD(cpu_isa)},
    {ROW("precision", "f32|f16|bf16|tf32", "f32",
         "The least precision for float32 arithmetic, where the device has it"),
     parse_choice, FIELD(precision), "f32", true},
    {ROW("winograd", "BOOL", "true", "Lets cpu use Winograd's method for convolutions, which rounds differently"),
     parse_bool, FIELD(winograd), "true", true},
    {ROW("flush_subnormals", "BOOL", "false",
         "Lets products treat subnormal numbers as zero, which some processors do much faster"),
     parse_bool, FIELD(flush_subnormals), .portable = true},
    {ROW("vnni", "BOOL", "true", "Lets cpu use VNNI instructions for 8-bit products, which give the same answers"),
     parse_bool, FIELD(vnni), "true"},
    {ROW("min_segment_size", "N", "3, but 1 for cpu",
         "Segments of fewer nodes are left to a later backend, unless a node is heavy; 0 is the default"),
     parse_count, FIELD(min_segment_size), .portable = true},
    {ROW("exclude_ops", "OP,...", "none", "Operators that the first backend leaves to a later one"), parse_names,
     FIELD(exclude_ops), .portable = true},
    {ROW("require_full", "BOOL", "false", "It is an error if anything falls back from the first backend"), parse_bool,
     FIELD(require_full), .portable = true},
    {ROW("compile_mode", "background|strict|lazy|frozen", "background", "When a new signature gets its engine"),
     parse_enum, FIELD(compile_mode), .portable = true},
    {ROW("compile_threshold", "N", "2", "Requests for a signature before it is compiled"), parse_positive,
     FIELD(compile_threshold), "2", true},
    {ROW("cache_bytes", "BYTES", "1GiB", "Memory budget for engines and their scratch"), parse_bytes,
     FIELD(cache_bytes), "1GiB"},
    {ROW("cache_dir", "PATH", "ferrule in the XDG cache folder, for a model in a file",
         "The disk tier's folder; an empty name turns it off"),
     parse_folder, FIELD(cache_dir)},
    {ROW("cache_dir_bytes", "BYTES", "2GiB", "Size limit of the disk tier"), parse_bytes, FIELD(cache_dir_bytes),
     "2GiB"},
    {ROW("run_bytes", "BYTES", "no limit",
         "The most host memory that one run's tensors and scratch may hold; 0 is no limit"),
     parse_bytes, FIELD(run_bytes)},
    {ROW("run_seconds", "SECONDS", "no limit", "A run that has taken this long stops with an error; 0 is no limit"),
     parse_seconds, FIELD(run_ns)},
    {ROW("batch_split", "N or DEVICE,...", "off",
         "Most requests that one batch is spread over, or the devices for them"),
     parse_batch_split, FIELD(batch_split), .portable = true},
    {ROW("batch_axes", "NAME=AXIS,...", "found by analysis",
         "Your word that rows are independent along these axes of the inputs and outputs"),
     parse_axes, FIELD(batch_axes), .portable = true},
};

const ferrule_option_info *ferrule_option_at(size_t index) {
    return index < FR_COUNT_OF(table) ? &table[index].info : NULL;
}

static const option *find_row(const char *name) {
    for (size_t i = 0; i < FR_COUNT_OF(table); i++) {
        if (table[i].parse && !strcmp(table[i].info.name, name)) return &table[i];
    }
    return NULL;
}

static fr_status apply(const option *row, const char *text, fr_settings *settings) {
    return row->parse(row, text, settings, (char *)settings + row->offset);
}

static fr_status try_value(const option *row, const char *text) {
    fr_settings trial = {0};
    fr_status status = apply(row, text, &trial);
    fr_settings_free(&trial);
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
    const option *row = find_row(name);
    if (row) {
        FR_TRY(fr_context(try_value(row, value), "option %s", name));
    } else if (!is_backend_setting(name)) {
        fr_suggestion suggestion = {.wanted = name};
        for (size_t i = 0; i < FR_COUNT_OF(table); i++) {
            if (table[i].parse) fr_suggest(&suggestion, table[i].info.name);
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

static fr_status resolve_row(const option *row, const ferrule_options *options, const fr_setting_list *stored,
                             fr_settings *settings) {
    const char *name = row->info.name;
    char variable[64] = ENVIRONMENT_PREFIX;
    for (size_t i = 0; name[i]; i++) variable[strlen(ENVIRONMENT_PREFIX) + i] = (char)toupper((unsigned char)name[i]);

    const fr_setting *given = find_setting(options ? &options->set : NULL, name);
    const char *text = given ? given->value : secure_getenv(variable);
    // Only a folder's name means something when it is empty.
    if (!given && text && !*text && row->parse != parse_folder) text = NULL;
    const fr_setting *kept = !text && row->portable ? find_setting(stored, name) : NULL;
    if (kept) {
        fr_status fault = try_value(row, kept->value);
        if (ferrule_status_code(fault) == FERRULE_OUT_OF_MEMORY) return fault;
        if (fault)
            fr_log(FERRULE_LOG_WARNING, "ignoring the stored option %s: %s", name, ferrule_status_message(fault));
        text = fault ? NULL : kept->value;
        ferrule_status_free(fault);
    }
    if (!text) return row->initial ? apply(row, row->initial, settings) : NULL;
    FR_TRY(fr_context(apply(row, text, settings), "%s", given ? name : variable));
    return row->portable ? put_setting(&settings->arena, &settings->portable, name, text) : NULL;
}

// FERRULE_OPENVINO_LIBRARY=x is "openvino.library", for each built-in backend.
static fr_status read_backend_variable(const char *entry, fr_settings *settings) {
    const char *equals = strchr(entry, '=');
    if (!equals || !equals[1]) return NULL;
    char *name = trimmed(&settings->arena, entry + strlen(ENVIRONMENT_PREFIX), equals);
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
    for (size_t i = 0; i < FR_COUNT_OF(table); i++) {
        if (table[i].parse) FR_TRY(resolve_row(&table[i], options, stored, settings));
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
