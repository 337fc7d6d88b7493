#include "settings.h"

#include <stdlib.h>

// The host puts a provider's options among the session's entries, under its name in lower case.
#define OPTION_PREFIX "ep.ferruleexecutionprovider."

static OrtStatus *set_option(ep_settings *settings, const char *name, const char *value) {
    if (!strcmp(name, "placement") || !strcmp(name, "batch_axes")) {
        return ep_error(ORT_INVALID_ARGUMENT,
                        "the plug-in does not take the option %s, because ONNX Runtime renames and divides the model",
                        name);
    }
    EP_TRY(ep_status(ferrule_options_set(settings->options, name, value)));
    if (!strcmp(name, "min_segment_size")) settings->min_group_size = strtoul(value, NULL, 10);
    if (!strcmp(name, "cache_dir")) settings->may_use_disk = *value != 0;
    return ep_status(ferrule_options_set(settings->probe_options, name, value));
}

static OrtStatus *read_entry(ep_settings *settings, const char *key, const char *value) {
    size_t prefix_length = strlen(OPTION_PREFIX);
    if (!strncmp(key, OPTION_PREFIX, prefix_length)) return set_option(settings, key + prefix_length, value);
    if (!strcmp(key, "session.model_external_initializers_file_folder_path")) settings->may_use_host_files = false;
    if (!strcmp(key, "ep.context_enable") && !strcmp(value, "1")) {
        return ep_error(ORT_NOT_IMPLEMENTED, "the plug-in writes no EPContext model; name a cache_dir instead");
    }
    return NULL;
}

static OrtStatus *read_entries(const OrtSessionOptions *host, ep_settings *settings) {
    OrtKeyValuePairs *entries;
    const char *const *keys, *const *values;
    size_t count;
    EP_TRY(ep_ort->GetSessionOptionsConfigEntries(host, &entries));
    ep_ort->GetKeyValuePairs(entries, &keys, &values, &count);
    OrtStatus *status = NULL;
    for (size_t i = 0; i < count && !status; i++) status = read_entry(settings, keys[i], values[i]);
    ep_ort->ReleaseKeyValuePairs(entries);
    return status;
}

static OrtStatus *follow_subnormals(const OrtSessionOptions *host, ep_settings *settings) {
    char value[2] = "";
    size_t size = sizeof value;
    // This fails if the entry is missing, or is too long to be "1".
    ep_ort->ReleaseStatus(ep_ort->GetSessionConfigEntry(host, "session.set_denormal_as_zero", value, &size));
    return !strcmp(value, "1") ? set_option(settings, "flush_subnormals", "true") : NULL;
}

// Later on, the host would take a failure to mean that Ferrule supports nothing, and carry on without it.
static OrtStatus *try_options(const ep_settings *settings) {
    ferrule_session *session;
    EP_TRY(ep_status(ferrule_session_open_operator(NULL, "{\"op\": \"Identity\", \"inputs\": [\"float32\"]}",
                                                   settings->probe_options, &session)));
    ferrule_session_release(session);
    return NULL;
}

static OrtStatus *list_operators(const ferrule_options *options, cJSON **rows) {
    char *text;
    EP_TRY(ep_status(ferrule_runtime_operators(NULL, options, &text)));
    return ep_parse_json(text, rows);
}

// An operator that only `reference` lists may expand to those of another backend.
static OrtStatus *read_registry(ep_settings *settings) {
    ferrule_options *options;
    EP_TRY(list_operators(settings->probe_options, &settings->chosen_ops));
    EP_TRY(ep_status(ferrule_options_create(&options)));
    OrtStatus *status = ep_status(ferrule_options_set(options, "backends", "reference"));
    if (!status) status = list_operators(options, &settings->reference_ops);
    ferrule_options_free(options);
    return status;
}

OrtStatus *ep_settings_read(const OrtSessionOptions *host, const OrtLogger *logger, ep_settings *settings) {
    const char *cache_dir = getenv("FERRULE_CACHE_DIR");
    *settings = (ep_settings){.logger = logger, .may_use_host_files = true, .may_use_disk = cache_dir && *cache_dir};
    EP_TRY(ep_ort->CloneSessionOptions(host, &settings->host));
    EP_TRY(ep_status(ferrule_options_create(&settings->options)));
    EP_TRY(ep_status(ferrule_options_create(&settings->probe_options)));
    // Naming the backends keeps Ferrule from falling back on ONNX Runtime itself.
    const char *backends = getenv("FERRULE_BACKENDS"), *least = getenv("FERRULE_MIN_SEGMENT_SIZE");
    EP_TRY(set_option(settings, "backends", backends && *backends ? backends : "cpu"));
    if (least && *least) EP_TRY(set_option(settings, "min_segment_size", least));
    EP_TRY(follow_subnormals(host, settings));
    EP_TRY(read_entries(host, settings));
    EP_TRY(ep_status(ferrule_options_set(settings->probe_options, "cache_dir", "")));
    EP_TRY(try_options(settings));
    return read_registry(settings);
}

void ep_settings_free(ep_settings *settings) {
    ep_ort->ReleaseSessionOptions(settings->host);
    cJSON_Delete(settings->chosen_ops);
    cJSON_Delete(settings->reference_ops);
    ferrule_options_free(settings->options);
    ferrule_options_free(settings->probe_options);
}
