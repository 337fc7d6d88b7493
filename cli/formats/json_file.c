#include "formats/json_file.h"

#include <iconv.h>
#include <stdlib.h>
#include <string.h>

// Converts a file in UTF-16 to UTF-8, and leaves any other as it is. JSON starts with an ASCII character, so a zero
// among the first two bytes shows the byte order even where there is no byte order mark.
static ferrule_status *recode_utf16(bytes *file) {
    if (file->size < 2) return NULL;
    bool big_endian = bytes_start_with(file->data, file->size, "\xFE\xFF") || !file->data[0];
    if (!big_endian && !bytes_start_with(file->data, file->size, "\xFF\xFE") && file->data[1]) return NULL;
    iconv_t converter = iconv_open("UTF-8", big_endian ? "UTF-16BE" : "UTF-16LE");
    if ((intptr_t)converter == -1) return fr_context(fr_system_error(), "cannot convert it from UTF-16");
    size_t unread = file->size, room = 2 * file->size;
    char *from = (char *)file->data, *text = calloc(room, 1), *end = text;
    if (text) iconv(converter, &from, &unread, &end, &room);
    iconv_close(converter);
    if (!text) return out_of_memory();
    free(file->data);
    *file = (bytes){(uint8_t *)text, (size_t)(end - text)};
    return !unread && strlen(text) == file->size ? NULL : bad_input("it is not text in UTF-8 or UTF-16");
}

static ferrule_status *parse(const char *text, cJSON **json) {
    if (!strncmp(text, "\xEF\xBB\xBF", 3)) text += 3;
    if (!text[strspn(text, " \t\r\n")]) return bad_input("it is empty");
    const char *stop = text;
    *json = cJSON_ParseWithOpts(text, &stop, true);
    if (*json) return NULL;
    const char *line = text;
    size_t line_number = 1;
    for (const char *c = text; c < stop; c++) {
        if (*c != '\n') continue;
        line = c + 1;
        line_number++;
    }
    return bad_input("it is not valid JSON at line %zu, column %zu (JSON has double quotes, no comments and no comma "
                     "after a last item)",
                     line_number, (size_t)(stop - line) + 1);
}

ferrule_status *json_file_read(const char *path, cJSON **json) {
    bytes file;
    FR_TRY(file_read(path, &file));
    ferrule_status *status = recode_utf16(&file);
    if (!status) status = parse((const char *)file.data, json);
    free(file.data);
    return fr_context(status, "%s", path);
}
