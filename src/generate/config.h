// What a model's configuration files say: genai_config.json, generation_config.json and config.json.
#ifndef FR_GENERATE_CONFIG_H
#define FR_GENERATE_CONFIG_H

#include "base/memory.h"
#include "base/status.h"

// A number that no file gives is 0, and a name is NULL.
typedef struct fr_model_config {
    int64_t context_length, vocabulary_size;
    int64_t kv_heads, head_size;
    int64_t start_token; // -1 if no file gives it
    FR_LIST(int64_t) stop_tokens;
    // Only onnxruntime-genai's file has these. The files' names are relative, and stay inside the folder.
    const char *decoder_file, *encoder_file;
    const char *tokens_name, *mask_name, *positions_name, *logits_name;
} fr_model_config;

// Whether the folder has any of the files.
bool fr_folder_has_config(const char *folder);
// A file that is missing is no error. Where files disagree, the earliest of the three above wins.
fr_status fr_config_read(const char *folder, fr_arena *arena, fr_model_config *config);

#endif
