// Large lookup tables, such as word embeddings or attention's rotations, of which a session reads from their data file
// only the rows that are asked for. Most are never used, so this saves both memory and time to the first answer.
#ifndef CPU_EMBEDDING_TABLES_H
#define CPU_EMBEDDING_TABLES_H

#include "graph/weight.h"

// A smaller table is simply held whole.
#define CPU_MIN_TABLE_BYTES (4 << 20)

typedef struct cpu_tables cpu_tables;
typedef struct cpu_table cpu_table;

fr_status fr_cpu_tables_create(cpu_tables **tables);
void fr_cpu_tables_free(cpu_tables *tables);

// Whether the weight should be read row by row, along its first axis. One inside the model's own file never is, because
// users overwrite that file while a session is open, and other runtimes allow it.
bool fr_cpu_is_table(const fr_weight *weight);
// The session's table for the weight, and the memory where its rows will lie. Any thread may call these two.
fr_status fr_cpu_table_of(cpu_tables *tables, const fr_weight *weight, cpu_table **table, void **elements);
// Makes sure that the rows at these byte offsets are there. `weight` is the one that the table was found by.
fr_status fr_cpu_table_fetch(cpu_table *table, const fr_weight *weight, const int64_t *offsets, int64_t count);

#endif
