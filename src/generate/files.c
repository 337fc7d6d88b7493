#include "generate/files.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/suggest.h"

#define MOST_FILES_LISTED 12

// How optimum's names begin. Quantised forms go on, as in decoder_model_merged_q4.onnx.
#define MERGED "decoder_model_merged"
#define WITH_PAST "decoder_with_past_model"
#define WITHOUT_PAST "decoder_model"
#define ENCODER "encoder_model"

static bool is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

// Sets `path` to folder/{stem}{ending} if that exists, unless it is set already.
static fr_status look_for(fr_arena *arena, const char *folder, const char *stem, const char *ending,
                          const char **path) {
    if (*path) return NULL;
    struct stat status;
    const char *candidate = fr_arena_format(arena, "%s/%s%s", folder, stem, ending);
    FR_NEED(candidate);
    if (lstat(candidate, &status) == 0) *path = candidate;
    return NULL;
}

static const char *folder_of(fr_arena *arena, const char *file) {
    const char *slash = strrchr(file, '/');
    return slash ? fr_arena_string(arena, file, slash == file ? 1 : (size_t)(slash - file)) : ".";
}

// What follows `stem` in the name, or NULL if the name does not begin with it.
static const char *after(const char *name, const char *stem) {
    return strncmp(name, stem, strlen(stem)) == 0 ? name + strlen(stem) : NULL;
}

// ---- The folder of the configuration ----

// Hugging Face's repositories keep graphs in a subfolder named onnx, and the configuration above it.
static fr_status find_config_folder(fr_arena *arena, const char *start, const char **folder) {
    *folder = start;
    if (fr_folder_has_config(start)) return NULL;
    char real[PATH_MAX];
    bool is_inner = realpath(start, real) && strcmp(strrchr(real, '/'), "/onnx") == 0;
    const char *other = is_inner ? folder_of(arena, real) : fr_arena_format(arena, "%s/onnx", start);
    FR_NEED(other);
    if (fr_folder_has_config(other)) *folder = other;
    return NULL;
}

// ---- The decoder ----

static int is_decoder_name(const struct dirent *entry) {
    const char *ending = strrchr(entry->d_name, '.');
    return ending && entry->d_name[0] != '.' && !after(entry->d_name, ENCODER) &&
           (strcmp(ending, ".onnx") == 0 || strcmp(ending, ".ferrule") == 0);
}

static fr_status choose_among(fr_arena *arena, const char *folder, struct dirent **entries, int count,
                              const char **decoder) {
    if (count <= 1) return count ? look_for(arena, folder, entries[0]->d_name, "", decoder) : NULL;
    fr_text text = {0};
    fr_text_add(&text, "the folder '%s' has several models, so give the path of one of them:", folder);
    for (int i = 0; i < count && i < MOST_FILES_LISTED; i++) fr_text_add(&text, " '%s'", entries[i]->d_name);
    if (count > MOST_FILES_LISTED) fr_text_add(&text, " and %d more", count - MOST_FILES_LISTED);
    return fr_text_error(FERRULE_INVALID_ARGUMENT, &text);
}

static fr_status find_only_model(fr_arena *arena, const char *folder, const char **decoder) {
    if (*decoder || !is_folder(folder)) return NULL;
    struct dirent **entries;
    int count = scandir(folder, &entries, is_decoder_name, alphasort);
    if (count < 0) return fr_context(fr_system_error(), "cannot read the folder '%s'", folder);
    fr_status status = choose_among(arena, folder, entries, count, decoder);
    for (int i = 0; i < count; i++) free(entries[i]);
    free(entries);
    return status;
}

static fr_status find_decoder(fr_arena *arena, const char *folder, const char **decoder) {
    static const char *const stems[] = {MERGED, WITH_PAST, "model", WITHOUT_PAST};
    const char *folders[] = {folder, fr_arena_format(arena, "%s/onnx", folder)};
    FR_NEED(folders[1]);
    for (size_t place = 0; place < FR_COUNT_OF(folders); place++) {
        for (size_t i = 0; i < FR_COUNT_OF(stems); i++)
            FR_TRY(look_for(arena, folders[place], stems[i], ".onnx", decoder));
    }
    for (size_t place = 0; place < FR_COUNT_OF(folders); place++)
        FR_TRY(find_only_model(arena, folders[place], decoder));
    if (*decoder) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT,
                    "the folder '%s' has no .onnx or .ferrule file of a decoder; export the model to ONNX with "
                    "onnxruntime-genai's builder or with optimum",
                    folder);
}

// Finds the files that belong with one of optimum's decoders: those whose names end as its name does.
static fr_status find_companions(fr_arena *arena, fr_model_files *files) {
    const char *given = files->decoder, *slash = strrchr(given, '/'), *name = slash ? slash + 1 : given;
    const char *folder = folder_of(arena, given), *ending = after(name, MERGED), *with_past = NULL;
    FR_NEED(folder);
    if (!ending && (ending = after(name, WITH_PAST))) {
        FR_TRY(look_for(arena, folder, WITHOUT_PAST, ending, &files->starter));
    } else if (!ending && (ending = after(name, WITHOUT_PAST))) {
        FR_TRY(look_for(arena, folder, WITH_PAST, ending, &with_past));
        if (with_past) files->starter = given, files->decoder = with_past;
    }
    if (ending) FR_TRY(look_for(arena, folder, ENCODER, ending, &files->encoder));
    return look_for(arena, folder, ENCODER, ".onnx", &files->encoder);
}

fr_status fr_find_model_files(const char *path, fr_arena *arena, fr_model_files *files, fr_model_config *config) {
    *files = (fr_model_files){0};
    struct stat status;
    if (stat(path, &status) != 0) return fr_context(fr_system_error(), "cannot open '%s'", path);
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    const char *given = fr_arena_string(arena, path, length);
    FR_NEED(given);
    const char *start = S_ISDIR(status.st_mode) ? given : folder_of(arena, given);
    FR_NEED(start);
    FR_TRY(find_config_folder(arena, start, &files->folder));
    FR_TRY(fr_config_read(files->folder, arena, config));

    if (config->encoder_file)
        FR_NEED(files->encoder = fr_arena_format(arena, "%s/%s", files->folder, config->encoder_file));
    if (!S_ISDIR(status.st_mode)) {
        files->decoder = given;
    } else if (config->decoder_file) {
        FR_NEED(files->decoder = fr_arena_format(arena, "%s/%s", files->folder, config->decoder_file));
    } else {
        FR_TRY(find_decoder(arena, given, &files->decoder));
    }
    return find_companions(arena, files);
}
