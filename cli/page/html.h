// Writing HTML. Text from a model reaches a page only through here.
#ifndef FR_CLI_HTML_H
#define FR_CLI_HTML_H

#include <stdio.h>

// Like fprintf, with only these conversions: %s is text, escaped for an element or a quoted attribute; %z is a size_t;
// %f is a double, to one decimal place; %% is a percent sign.
void html_write(FILE *out, const char *format, ...);

#endif
