// What the host's session options say to the plug-in.
#ifndef EP_SETTINGS_H
#define EP_SETTINGS_H

#include "host.h"

typedef struct ep_settings {
    const OrtLogger *logger;
    OrtSessionOptions *host; // a copy
    ferrule_options *options;
    ferrule_options *probe_options;    // the same without the disk cache
    cJSON *chosen_ops, *reference_ops; // from ferrule_runtime_operators
    size_t min_group_size;             // 0 unless `min_segment_size` is set
    bool may_use_host_files;           // whether data files are known to be beside the model
    bool may_use_disk;                 // for copies of weights: whether the user named `cache_dir`
} ep_settings;

// Fails if an option is wrong or a device is missing. Gives settings to free even then.
OrtStatus *ep_settings_read(const OrtSessionOptions *host, const OrtLogger *logger, ep_settings *settings);
void ep_settings_free(ep_settings *settings);

#endif
