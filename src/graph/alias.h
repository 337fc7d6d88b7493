// A tensor that has another's elements under a new shape.
#ifndef FR_GRAPH_ALIAS_H
#define FR_GRAPH_ALIAS_H

#include "graph/value.h"

// `base` is a dense tensor of numbers on the host, with as many elements. The alias holds a reference to it.
fr_status fr_value_alias(ferrule_value *base, const fr_shape *shape, ferrule_value **alias);
// NULL unless the value is an alias.
const ferrule_value *fr_alias_base(const ferrule_value *value);

#endif
