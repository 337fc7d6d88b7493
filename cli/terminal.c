#include "terminal.h"

#include <inttypes.h>
#include <langinfo.h>
#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

#include "base/utf8.h"

#define TEXT_WIDTH 100
#define ESCAPE_BYTES 8

static const char *const style_codes[] = {
    [STYLE_BOLD] = "1",  [STYLE_DIM] = "2",        [STYLE_NAME] = "36",
    [STYLE_GOOD] = "32", [STYLE_WARNING] = "1;33", [STYLE_BAD] = "1;31",
};

static bool colour_stdout, colour_stderr, unicode;

static bool is_capable_terminal(int descriptor) {
    const char *kind = getenv("TERM");
    return isatty(descriptor) && !(kind && !strcmp(kind, "dumb"));
}

void terminal_start(void) {
    const char *no_colour = getenv("NO_COLOR");
    bool allowed = !no_colour || !*no_colour;
    colour_stdout = allowed && is_capable_terminal(STDOUT_FILENO);
    colour_stderr = allowed && is_capable_terminal(STDERR_FILENO);
    unicode = setlocale(LC_CTYPE, "") && !strcmp(nl_langinfo(CODESET), "UTF-8");
}

void terminal_print_to_stderr(void) {
    fflush(stdout);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    colour_stdout = colour_stderr;
}

bool terminal_finish(void) {
    return fflush(stdout) == 0 && !ferror(stdout);
}

// ---- Escaping ----

// Consumes one character, and returns either it or an escape that is also valid in JSON. The control characters in
// `passed` are not escaped.
static const char *next_safe(const char **text, const char *passed, char piece[ESCAPE_BYTES]) {
    uint32_t character;
    size_t length = fr_utf8_decode(*text, strnlen(*text, 4), &character);
    bool is_safe = !fr_is_control_character(character) && character != FR_UTF8_REPLACEMENT;
    if (is_safe || strchr(passed, **text))
        snprintf(piece, ESCAPE_BYTES, "%.*s", (int)length, *text);
    else if (strchr("\n\r\t", **text))
        snprintf(piece, ESCAPE_BYTES, "\\%c", character == '\n' ? 'n' : character == '\r' ? 'r' : 't');
    else
        snprintf(piece, ESCAPE_BYTES, "\\u%04x", character & 0xFFFF);
    *text += length;
    return piece;
}

static void write_safely(FILE *stream, style look, const char *text) {
    bool coloured = look != STYLE_PLAIN && *text && (stream == stdout ? colour_stdout : colour_stderr);
    char piece[ESCAPE_BYTES];
    if (coloured) fprintf(stream, "\033[%sm", style_codes[look]);
    while (*text) fputs(next_safe(&text, "\n\t", piece), stream);
    if (coloured) fputs("\033[0m", stream);
}

const char *printable(const char *text) {
    char *result = keep(strlen(text) + 1, ESCAPE_BYTES), *end = result, piece[ESCAPE_BYTES];
    while (*text) end = stpcpy(end, next_safe(&text, "", piece));
    return result;
}

static size_t display_width(const char *text) {
    size_t width = 0;
    while (*text) {
        uint32_t character;
        text += fr_utf8_decode(text, strnlen(text, 4), &character);
        int columns = wcwidth((wchar_t)character);
        width += columns < 0 ? 1 : (size_t)columns;
    }
    return width;
}

const char *shortened(const char *text, size_t width) {
    text = printable(text);
    if (display_width(text) <= width) return text;
    size_t head = (width - 3) / 3, tail = strlen(text) - (width - 3 - head);
    while ((text[head] & 0xC0) == 0x80) head--;
    while ((text[tail] & 0xC0) == 0x80) tail++;
    return text_of("%.*s...%s", (int)head, text, text + tail);
}

// ---- Printing ----

void print(style look, const char *format, ...) {
    va_list values;
    va_start(values, format);
    write_safely(stdout, look, text_of_list(format, values));
    va_end(values);
}

void print_wrapped(style look, const char *text, size_t indent) {
    for (;;) {
        size_t length = strcspn(text, "\n");
        if (indent + length > TEXT_WIDTH) {
            const char *space = memrchr(text, ' ', TEXT_WIDTH - indent + 1);
            length = space ? (size_t)(space - text) : strcspn(text, " \n");
        }
        print(look, "%.*s", (int)length, text);
        putchar('\n');
        if (!text[length]) return;
        text += length + 1;
        printf("%*s", (int)indent, "");
    }
}

void print_heading(const char *text) {
    putchar('\n');
    print(STYLE_BOLD, "%s", text);
    putchar('\n');
}

void print_json(cJSON *json) {
    char *text = cJSON_Print(json);
    if (!text) check(out_of_memory());
    write_safely(stdout, STYLE_PLAIN, text);
    putchar('\n');
    cJSON_free(text);
    cJSON_Delete(json);
}

void print_diagnostic(style look, const char *label, const char *message) {
    fflush(stdout);
    flockfile(stderr);
    write_safely(stderr, look, label);
    fputs(": ", stderr);
    write_safely(stderr, STYLE_PLAIN, message);
    fputc('\n', stderr);
    fflush(stderr);
    funlockfile(stderr);
}

void note(const char *format, ...) {
    va_list values;
    va_start(values, format);
    print_diagnostic(STYLE_DIM, "note", printable(text_of_list(format, values)));
    va_end(values);
}

void print_progress(void *context, size_t done, size_t total, const char *what) {
    (void)context;
    fflush(stdout);
    const char *line = text_of("[%zu/%zu] %s", done, total, shortened(what ? what : "", 64));
    if (is_capable_terminal(STDERR_FILENO))
        fprintf(stderr, "\r\033[K%s", done < total ? line : "");
    else
        fprintf(stderr, "%s\n", line);
    fflush(stderr);
}

// ---- Quantities ----

static const char *three_digits(double value, const char *unit) {
    return text_of("%.*f %s", value < 9.995 ? 2 : value < 99.95 ? 1 : 0, value, unit);
}

const char *duration_text(double seconds) {
    if (seconds < 0.9995e-3) return three_digits(seconds * 1e6, "us");
    return seconds < 0.9995 ? three_digits(seconds * 1e3, "ms") : three_digits(seconds, "s");
}

const char *bytes_text(double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < FR_COUNT_OF(units); unit++) bytes /= 1024;
    return unit ? three_digits(bytes, units[unit]) : text_of("%.0f B", bytes);
}

const char *count_text(double count) {
    if (count < 1000) return text_of("%.0f", count);
    return text_of("%s,%03.0f", count_text(floor(count / 1000)), fmod(count, 1000));
}

const char *plural(double count, const char *noun) {
    return text_of("%s %s%s", count_text(count), noun, count == 1 ? "" : "s");
}

const char *shape_text(const int64_t *dims, const char *const *names, int rank) {
    if (rank < 0) return "[...]";
    const char *text = "";
    for (int axis = 0; axis < rank; axis++) {
        const char *name = names && names[axis] ? printable(names[axis]) : "?";
        text = text_of("%s%s%s", text, axis ? ", " : "", dims[axis] < 0 ? name : text_of("%" PRId64, dims[axis]));
    }
    return text_of("[%s]", text);
}

const char *tensor_shape_text(const ferrule_value *tensor) {
    return shape_text(ferrule_tensor_dims(tensor), NULL, (int)ferrule_tensor_rank(tensor));
}

const char *bar_text(double fraction, int width) {
    static const char *const eighths[] = {"", "▏", "▎", "▍", "▌", "▋", "▊", "▉", "█"};
    const char *bar = "";
    if (!unicode || !(fraction > 0)) return bar;
    for (long left = lround(fmin(fraction, 1) * width * 8); left > 0; left -= 8)
        bar = text_of("%s%s", bar, eighths[left < 8 ? left : 8]);
    return bar;
}

// ---- Tables ----

void table_add(table *rows, style look, const char *format, ...) {
    va_list values;
    va_start(values, format);
    cell added = {look, printable(text_of_list(format, values))};
    va_end(values);
    APPEND(rows->cells, rows->count, added);
}

void table_add_titles(table *rows, const char *titles) {
    for (size_t column = 0; rows->alignment[column]; column++) {
        size_t length = strcspn(titles, "|");
        table_add(rows, STYLE_DIM, "%.*s", (int)length, titles);
        titles += length + (titles[length] != 0);
    }
}

void table_print(const table *rows) {
    size_t columns = strlen(rows->alignment), *widths = keep(columns, sizeof *widths);
    for (size_t i = 0; i < rows->count; i++) {
        size_t width = display_width(rows->cells[i].text);
        if (width > widths[i % columns]) widths[i % columns] = width;
    }
    size_t spaces = 0; // written only before the next text, so that no line has trailing spaces
    for (size_t i = 0; i < rows->count; i++) {
        size_t column = i % columns, padding = widths[column] - display_width(rows->cells[i].text);
        bool right = rows->alignment[column] == 'r';
        spaces += (widths[column] ? 2 : 0) + (right ? padding : 0);
        if (*rows->cells[i].text) {
            printf("%*s", (int)spaces, "");
            write_safely(stdout, rows->cells[i].look, rows->cells[i].text);
            spaces = 0;
        }
        spaces += right ? 0 : padding;
        if (column + 1 < columns) continue;
        putchar('\n');
        spaces = 0;
    }
}
