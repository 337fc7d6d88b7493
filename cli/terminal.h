// Everything that the tool shows goes through here, so that no control character in a model reaches the terminal.
#ifndef FR_CLI_TERMINAL_H
#define FR_CLI_TERMINAL_H

#include "support.h"

typedef enum style { STYLE_PLAIN, STYLE_BOLD, STYLE_DIM, STYLE_NAME, STYLE_GOOD, STYLE_WARNING, STYLE_BAD } style;

// Turns colour on if the output is a terminal, unless NO_COLOR is set or TERM is "dumb".
void terminal_start(void);
// Redirects later printing to standard error, for when a file is being saved to standard output.
void terminal_print_to_stderr(void);
// Flushes standard output. Returns false if anything could not be written.
bool terminal_finish(void);

// Prints to standard output. Line breaks are not escaped, so pass names from a model through `printable` first.
void print(style look, const char *format, ...) FR_PRINTF(2, 3);
// Prints `text`, wrapped at spaces, and a final line break. The cursor is at column `indent`, where later lines start
// too.
void print_wrapped(style look, const char *text, size_t indent);
void print_heading(const char *text);
// Prints `json`, and deletes it.
void print_json(cJSON *json);
// Prints "label: message" to standard error. Any thread may call it.
void print_diagnostic(style look, const char *label, const char *message);
void note(const char *format, ...) FR_PRINTF(1, 2);
// On a terminal, one line that is rewritten; elsewhere a line for each call. A ferrule_progress_fn.
void print_progress(void *context, size_t done, size_t total, const char *what);

// Returns the text with every control character escaped, including line breaks.
const char *printable(const char *text);
// Like `printable`, but replaces the middle with "..." if the text is wider than `width` columns.
const char *shortened(const char *text, size_t width);

const char *duration_text(double seconds); // "1.23 ms"
const char *bytes_text(double bytes);      // "4.5 MiB"
const char *count_text(double count);      // "1,234,567"
const char *plural(double count, const char *noun);
// "[1, batch, ?]". `names` may be NULL, and a negative rank is unknown.
const char *shape_text(const int64_t *dims, const char *const *names, int rank);
const char *tensor_shape_text(const ferrule_value *tensor);
// A bar of up to `width` columns; empty unless the locale is UTF-8.
const char *bar_text(double fraction, int width);

// ---- Tables: cells are added row by row ----

typedef struct cell {
    style look;
    const char *text;
} cell;

typedef struct table {
    const char *alignment; // 'l' or 'r' for each column
    cell *cells;
    size_t count;
} table;

void table_add(table *rows, style look, const char *format, ...) FR_PRINTF(3, 4);
// A row of titles, separated by '|'.
void table_add_titles(table *rows, const char *titles);
void table_print(const table *rows);

#endif
