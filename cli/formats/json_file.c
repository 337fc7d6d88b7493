#include "formats/json_file.h"

#include <stdlib.h>
#include <string.h>

#include "formats/utf8.h"

static uint32_t utf16_unit(const uint8_t *data, bool big_endian) {
    return big_endian ? (uint32_t)data[0] << 8 | data[1] : (uint32_t)data[1] << 8 | data[0];
}

// JSON starts with an ASCII character, so UTF-16 shows itself even without a mark.
static ferrule_status *recode_utf16(bytes *file) {
    if (file->size < 2) return NULL;
    bool big_endian = bytes_start_with(file->data, file->size, "\xFE\xFF") || !file->data[0];
    if (!big_endian && !bytes_start_with(file->data, file->size, "\xFF\xFE") && file->data[1]) return NULL;
    char *text = calloc(file->size, 2);
    if (!text) return out_of_memory();
    size_t length = 0, added = 1;
    for (size_t at = 0; added && at + 2 <= file->size; at += 2) {
        uint32_t character = utf16_unit(file->data + at, big_endian);
        if (character >> 10 == 0xD800 >> 10 && at + 4 <= file->size) {
            at += 2;
            character = 0x10000 + ((character & 0x3FF) << 10 | (utf16_unit(file->data + at, big_endian) & 0x3FF));
        }
        added = character ? utf8_encode(character, text + length) : 0;
        length += added;
    }
    free(file->data);
    *file = (bytes){(uint8_t *)text, length};
    return added ? NULL : bad_input("it is not text in UTF-8 or UTF-16");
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
    TRY(file_read(path, &file));
    ferrule_status *status = recode_utf16(&file);
    if (!status) status = parse((const char *)file.data, json);
    free(file.data);
    return error_context(status, "%s", path);
}
