// Finding a language model's files, as onnxruntime-genai, optimum and plain exports lay them out.
#ifndef FR_GENERATE_FILES_H
#define FR_GENERATE_FILES_H

#include "generate/config.h"

typedef struct fr_model_files {
    const char *folder;  // of the configuration files
    const char *decoder; // the graph that takes a past
    const char *starter; // NULL, or a second decoder for the first pass, which takes no past
    const char *encoder; // NULL if there is none
} fr_model_files;

// `path` is a folder or a decoder's file. This also reads the configuration, which may name the files.
fr_status fr_find_model_files(const char *path, fr_arena *arena, fr_model_files *files, fr_model_config *config);

#endif
