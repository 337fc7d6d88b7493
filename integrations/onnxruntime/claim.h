// Which of the host's nodes Ferrule takes, and in what groups.
#ifndef EP_CLAIM_H
#define EP_CLAIM_H

#include "settings.h"

// Logs each group, and the reason for each node that is left to the host. It may set `host_computes`.
OrtStatus *ep_claim_groups(const OrtGraph *host, ep_settings *settings, OrtEpGraphSupportInfo *claims);

#endif
