// A backend's converters, indexed by operator.
#ifndef FR_BACKEND_CONVERTER_H
#define FR_BACKEND_CONVERTER_H

#include "backend/device.h"
#include "backend/registry.h"
#include "passes/passes.h"

// Whether the converter works with this version of its backend's library.
bool fr_converter_fits_version(const ferrule_converter *converter, const char *version);

// Whether the device takes a node that has an expansion, or bodies, as it is. Its converter must name the operator.
fr_keeping fr_device_keeps(const ferrule_device *device, const fr_node *node);

// Indexes the converters that fit `version`, or all of them if that is NULL, and logs those left out.
fr_status fr_converter_set_create(const fr_registered *registered, const char *version, fr_converter_set **set);
void fr_converter_set_free(fr_converter_set *set);
// Refuses two converters of one priority that could both match a node.
fr_status fr_converters_check(const fr_registered *registered);

#endif
