#include "page/html.h"

#include <string.h>

#include "terminal.h"

static void write_text(FILE *out, const char *text) {
    for (const char *c = printable(text); *c; c++) {
        if (strchr("&<>\"'", *c))
            fprintf(out, "&#%d;", *c);
        else
            fputc(*c, out);
    }
}

void html_write(FILE *out, const char *format, ...) {
    va_list values;
    va_start(values, format);
    for (const char *c = format; *c; c++) {
        if (*c != '%' || *++c == '%')
            fputc(*c, out);
        else if (*c == 's')
            write_text(out, va_arg(values, const char *));
        else if (*c == 'z')
            fprintf(out, "%zu", va_arg(values, size_t));
        else
            fprintf(out, "%.1f", va_arg(values, double));
    }
    va_end(values);
}
