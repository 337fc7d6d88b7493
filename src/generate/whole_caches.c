// onnxruntime-genai gives its sliding-window layers a cache of the window's size, from which GroupQueryAttention
// evicts. A sequence keeps every position, so that it can be rewound. The window still applies, so the logits are the
// same.
#include <string.h>

#include "generate/generator.h"

fr_status fr_keep_whole_caches(fr_graph *graph) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node *node = graph->nodes.items[index];
        if (!fr_node_is(node, OP_MS_GroupQueryAttention) || ferrule_node_int(node, "sliding_window_cache", 0) != 1)
            continue;
        fr_attribute *others = fr_arena_alloc(&graph->arena, (size_t)node->attribute_count, sizeof *others);
        FR_NEED(others);
        int count = 0;
        for (int i = 0; i < node->attribute_count; i++) {
            if (strcmp(node->attributes[i].name, "sliding_window_cache") != 0) others[count++] = node->attributes[i];
        }
        node->attributes = others;
        node->attribute_count = count;
    }
    for (size_t i = 0; i < graph->bodies.count; i++) FR_TRY(fr_keep_whole_caches(graph->bodies.items[i]));
    return NULL;
}
