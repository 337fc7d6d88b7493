// Rewrites of a segment that depend on neither shapes nor devices. A backend lists those that it wants in
// ferrule_backend.rewrites, and the pipeline applies them in the order of the table in rewrites.c.
#ifndef FR_REWRITES_REWRITES_H
#define FR_REWRITES_REWRITES_H

#include "base/text.h"
#include "ops/builder.h"

// What a rewrite that lowers precision needs of the session.
typedef struct fr_rewrite_context {
    const ferrule_device *device;
    // Gives `size` bytes that follow from weights, and calls `fill` on zeros only if the device has none by this key.
    // It is fr_prepared_get, which a rewrite cannot see.
    fr_status (*remember)(const ferrule_device *device, fr_key key, size_t size,
                          fr_status (*fill)(const void *context, void *bytes), const void *context, const void **bytes);
    fr_precision option; // the value of `precision`
} fr_rewrite_context;

// A rewrite is either a pattern, which is shown each node in turn (see patterns.h), or a pass over the whole graph.
typedef struct fr_rewrite {
    const char *name;
    bool (*pattern)(fr_builder *builder, fr_node *node);
    fr_status (*pass)(fr_graph *graph);
    fr_status (*session_pass)(fr_graph *graph, const fr_rewrite_context *context);
    bool assumes_shapes; // what it leaves may refuse inputs that the segment would have broadcast
} fr_rewrite;

// In the order in which they run. Ends with a row that has no name.
extern const fr_rewrite fr_rewrites[];

// Applies the rewrite, and then folds any constants that it made.
fr_status fr_rewrite_apply(const fr_rewrite *rewrite, fr_graph *segment, const fr_rewrite_context *context);

// NULL if no rewrite has this name.
const fr_rewrite *fr_rewrite_find(fr_string name);
// Adds every rewrite's name, each after a space.
void fr_text_add_rewrites(fr_text *text);

#endif
