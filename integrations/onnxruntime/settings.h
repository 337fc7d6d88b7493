// What the host's session options say to the plug-in.
#ifndef EP_SETTINGS_H
#define EP_SETTINGS_H

#include "host.h"

typedef struct ep_settings {
    const OrtLogger *logger;
    OrtSessionOptions *host; // a copy
    ferrule_options *options;
    bool may_use_host_files; // whether data files are known to be beside the model
    bool
        may_borrow_threads; // the host's threads spin when idle, and the user has not given Ferrule a number of its own
    bool host_computes;     // a node has been left to the host; it is final once the host's session is made
} ep_settings;

// Fails if an option is wrong or a device is missing. Gives settings to free even then.
OrtStatus *ep_settings_read(const OrtSessionOptions *host, const OrtLogger *logger, ep_settings *settings);
void ep_settings_free(ep_settings *settings);

#endif
