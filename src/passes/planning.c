#include "passes/planning.h"

#include <stdarg.h>
#include <stdio.h>

fr_status fr_note_finding(const fr_planning *planning, fr_finding_kind kind, const fr_node *node, double flops,
                          const char *format, ...) {
    fr_findings *findings = planning->findings;
    if (!findings) return NULL;
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fr_arena *arena = &findings->arena;
    fr_finding finding = {findings->stage, kind, .flops = flops};
    if (node) FR_NEED(finding.node = fr_arena_format(arena, "%s", node->name));
    if (node) FR_NEED(finding.op_type = fr_arena_format(arena, "%s", node->op_type));
    FR_NEED(finding.text = fr_arena_format(arena, "%s", text));
    FR_NEED(FR_PUSH(arena, findings->list, finding));
    return NULL;
}
