// JSON files as people write them.
#ifndef FR_CLI_JSON_FILE_H
#define FR_CLI_JSON_FILE_H

#include <cJSON.h>

#include "formats/file.h"

// Takes UTF-8 and UTF-16, with or without a byte order mark. An error gives the line and column.
ferrule_status *json_file_read(const char *path, cJSON **json);

#endif
