// Can this device run this node, and if not, why?
#ifndef FR_PARTITION_SUPPORT_H
#define FR_PARTITION_SUPPORT_H

#include "backend/device.h"

// Holds the node against the backend's flags and its converters. `is_derived` says that its outputs follow from
// shapes and constants. `reason` may be NULL.
bool fr_device_supports(const ferrule_device *device, const fr_node *node, bool is_derived,
                        char reason[FR_REASON_SIZE]);

// Whether `name` is the node's operator, with or without its domain.
bool fr_node_has_op_name(const fr_node *node, const char *name);

// If, Loop or Scan.
bool fr_node_is_control(const fr_node *node);

#endif
