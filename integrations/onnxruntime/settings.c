#include "settings.h"

#include <stdlib.h>
#include <string.h>

// The host puts a provider's options among the session's entries, under its name in lower case.
#define OPTION_PREFIX "ep.ferruleexecutionprovider."

static OrtStatus *set_option(ep_settings *settings, const char *name, const char *value) {
    if (!strcmp(name, "placement") || !strcmp(name, "batch_axes") || !strcmp(name, "outputs")) {
        return ep_error(ORT_INVALID_ARGUMENT,
                        "the plug-in does not take the option %s, because ONNX Runtime renames and divides the model",
                        name);
    }
    if (!strcmp(name, "threads")) settings->may_borrow_threads = false;
    return ep_status(ferrule_options_set(settings->options, name, value));
}

static OrtStatus *read_entry(ep_settings *settings, const char *key, const char *value) {
    size_t prefix_length = strlen(OPTION_PREFIX);
    if (!strncmp(key, OPTION_PREFIX, prefix_length)) return set_option(settings, key + prefix_length, value);
    if (!strcmp(key, "session.model_external_initializers_file_folder_path")) settings->may_use_host_files = false;
    if (!strcmp(key, "session.intra_op.allow_spinning") && !strcmp(value, "0")) settings->may_borrow_threads = false;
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

// A wrong option must fail now. When the host asks for groups, it takes a failure to mean that Ferrule supports
// nothing.
static OrtStatus *check_options(const ep_settings *settings) {
    ferrule_host_graph *empty;
    ferrule_status *status = ferrule_host_graph_create(&empty);
    if (!status) status = ferrule_host_partition(empty, NULL, settings->options, 0);
    ferrule_host_graph_free(empty);
    return ep_status(status);
}

OrtStatus *ep_settings_read(const OrtSessionOptions *host, const OrtLogger *logger, ep_settings *settings) {
    const char *threads = getenv("FERRULE_THREADS");
    *settings =
        (ep_settings){.logger = logger, .may_use_host_files = true, .may_borrow_threads = !threads || !*threads};
    EP_TRY(ep_ort->CloneSessionOptions(host, &settings->host));
    EP_TRY(ep_status(ferrule_options_create(&settings->options)));
    // Naming the backends keeps Ferrule from falling back on ONNX Runtime itself.
    const char *backends = getenv("FERRULE_BACKENDS");
    EP_TRY(set_option(settings, "backends", backends && *backends ? backends : "cpu"));
    EP_TRY(follow_subnormals(host, settings));
    EP_TRY(read_entries(host, settings));
    return check_options(settings);
}

void ep_settings_free(ep_settings *settings) {
    ep_ort->ReleaseSessionOptions(settings->host);
    ferrule_options_free(settings->options);
}
