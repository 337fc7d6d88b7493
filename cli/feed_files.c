// Inputs from files, which are told apart by their contents.
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "feed.h"
#include "formats/image.h"
#include "formats/npy.h"
#include "formats/npz.h"

// Takes "0.5" or "0.485,0.456,0.406", with or without brackets.
static int parse_channel_numbers(const arguments *args, const char *name, double values[IMAGE_MAX_CHANNELS]) {
    const char *text = flag_value(args, name);
    if (!text) return 0;
    int count = 0;
    const char *at = text + strspn(text, "[( ");
    for (char *end; count < IMAGE_MAX_CHANNELS; count++, at = end + strspn(end, ", ")) {
        values[count] = strtod(at, &end);
        if (end == at || !isfinite(values[count])) break;
    }
    if (!count || at[strspn(at, "]) ")])
        fail(EXIT_USAGE, "--%s takes one number, or one for each channel with commas between, not '%s'", name, text);
    return count;
}

static background read_background(const arguments *args) {
    const char *text = flag_value(args, "background");
    if (!text || !strcasecmp(text, "none")) return (background){text ? BACKGROUND_NONE : BACKGROUND_CONTRASTING};
    double values[IMAGE_MAX_CHANNELS] = {strcasecmp(text, "white") ? 0 : UINT8_MAX};
    int count = values[0] || !strcasecmp(text, "black") ? 1 : parse_channel_numbers(args, "background", values);
    background behind = {BACKGROUND_COLOUR};
    for (int c = 0; c < 3; c++) {
        behind.colour[c] = values[count == 1 ? 0 : c] / UINT8_MAX;
        if ((count != 1 && count != 3) || behind.colour[c] < 0 || behind.colour[c] > 1)
            fail(EXIT_USAGE, "--background takes one number or three, from 0 to 255, or none; not '%s'", text);
    }
    return behind;
}

static image_recipe read_recipe(const arguments *args) {
    image_recipe recipe = {.bgr = flag_value(args, "bgr"), .white = flag_number(args, "white", 0, 1e-30, 1e30)};
    recipe.behind = read_background(args);
    recipe.mean_count = parse_channel_numbers(args, "mean", recipe.mean);
    recipe.std_count = parse_channel_numbers(args, "std", recipe.std);
    for (int c = 0; c < recipe.std_count; c++)
        if (recipe.std[c] == 0) fail(EXIT_USAGE, "--std cannot be 0, since pixels are divided by it");
    const char *resize = flag_value(args, "resize");
    if (!resize) return recipe;
    int64_t sizes[MAX_RANK];
    int count = parse_sizes(resize, sizes);
    bool valid = count == 1 || count == 2;
    for (int i = 0; valid && i < count; i++) valid = sizes[i] > 0 && sizes[i] <= INT_MAX;
    if (!valid) fail(EXIT_USAGE, "--resize takes WIDTHxHEIGHT, or the length of the shorter side, not '%s'", resize);
    recipe.shorter_side = count == 1 ? (int)sizes[0] : 0;
    recipe.width = count == 2 ? (int)sizes[0] : 0;
    recipe.height = count == 2 ? (int)sizes[1] : 0;
    return recipe;
}

static feed_input *next_unfed(const feed *given, const char *path) {
    for (size_t i = 0; i < given->input_count; i++)
        if (!given->inputs[i].value && !given->inputs[i].has_default) return &given->inputs[i];
    fail(EXIT_BAD_INPUT, "%s: every input of the model already has a value", path);
}

static void assign_with_note(feed_input *input, ferrule_value *tensor, const char *path) {
    ferrule_dtype stored = ferrule_tensor_dtype(tensor), wanted = input->port->dtype;
    feed_assign(input, tensor, path);
    if (wanted && wanted != stored)
        note("input '%s' was converted from %s to %s", input->port->name, ferrule_dtype_name(stored),
             ferrule_dtype_name(wanted));
}

static void read_member(feed_input *input, const npz_member *member, const char *path) {
    ferrule_value *tensor = NULL;
    check(fr_context(npz_decode(member, input->port->dtype, &tensor), "%s", path));
    assign_with_note(input, tensor, path);
}

static const char **member_names(const npz_archive *archive) {
    const char **names = keep(archive->count, sizeof *names);
    for (size_t i = 0; i < archive->count; i++) names[i] = archive->members[i].name;
    return names;
}

// An array's name may be an input's as it stands, as numpy.savez writes it, or percent-encoded.
static feed_input *input_for(const feed *given, const npz_archive *archive, const npz_member *member) {
    feed_input *as_it_stands = feed_find(given, member->name), *decoded = feed_find(given, member->decoded_name);
    return decoded && (archive->encoded || !as_it_stands) ? decoded : as_it_stands;
}

// Returns the array that has the input's name, or the archive's only array.
static const npz_member *member_for(const feed *given, const npz_archive *archive, const feed_input *input,
                                    const char *path) {
    for (size_t i = 0; i < archive->count; i++)
        if (archive->count == 1 || input_for(given, archive, &archive->members[i]) == input)
            return &archive->members[i];
    fail(EXIT_BAD_INPUT, "%s has no array '%s'; it has %s", path, input->port->name,
         join_names(member_names(archive), archive->count));
}

// Assigns each array to the input of the same name. Arrays that numpy.savez was given without names are called arr_0,
// arr_1 and so on, and go to the inputs in order.
static void read_every_member(const feed *given, const npz_archive *archive, const char *path) {
    size_t used = 0;
    const char **unused = NULL;
    size_t unused_count = 0;
    for (size_t i = 0; i < archive->count; i++) {
        const npz_member *member = &archive->members[i];
        feed_input *input = input_for(given, archive, member);
        if (!input && !strcmp(member->name, text_of("arr_%zu", i))) input = next_unfed(given, path);
        if (input)
            read_member(input, member, path);
        else
            APPEND(unused, unused_count, member->name);
        used += input != NULL;
    }
    if (!used)
        fail(EXIT_BAD_INPUT, "%s has %s, but the model's inputs are %s%s", path, join_names(unused, unused_count),
             join_names(given->input_names, given->input_count),
             archive->count == 1 ? "; say which it is for with -i NAME=FILE" : "");
    for (size_t i = 0; i < unused_count; i++)
        note("%s: array '%s' is left out, since no input has that name%s", path, unused[i],
             suggest(unused[i], "", given->input_names, given->input_count));
}

static void read_archive(const feed *given, feed_input *input, bytes file, const char *path) {
    npz_archive archive;
    check(fr_context(npz_open(file.data, file.size, &archive), "%s", path));
    if (input)
        read_member(input, member_for(given, &archive, input, path), path);
    else
        read_every_member(given, &archive, path);
    npz_close(&archive);
}

static void read_image(feed_input *input, const arguments *args, bytes file, const char *path) {
    const ferrule_port *port = input->port;
    image_recipe recipe = read_recipe(args);
    ferrule_value *tensor = NULL;
    image_findings found = {0};
    check(fr_context(image_decode(file.data, file.size, port, &recipe, &tensor, &found), "%s, for input '%s' %s", path,
                     port->name, shape_text(port->dims, port->dim_names, port->rank)));
    if (found.file.laid_on)
        note("%s is partly transparent, and was laid on %s; --background chooses another colour", path,
             found.file.laid_on);
    if (found.file.colour_dropped) note("%s was turned grey, since input '%s' has one channel", path, port->name);
    if (found.file.sixteen_bits && !recipe.white && found.white != UINT16_MAX)
        note("%s has 16 bits, and was scaled so that 65535 is %g; --white sets that", path, found.white);
    feed_assign(input, tensor, path);
}

static const char *name_other_format(bytes file) {
    static const char *const formats[][2] = {
        {"version https://git-lfs", "a Git LFS pointer; fetch the real file with 'git lfs pull'"},
        {"GIF8", "a GIF image; save it as PNG or JPEG"},
        {"RIFF", "a WebP, WAV or AVI file; save an image as PNG or JPEG, and anything else with numpy.save"},
        {"BM", "a BMP image; save it as PNG or JPEG"},
        {"II*", "a TIFF image; save it as PNG or JPEG"},
        {"MM", "a TIFF image; save it as PNG or JPEG"},
        {"\x1F\x8B", "compressed with gzip; unpack it first"},
        {"\x80", "a Python pickle; save the array with numpy.save"},
        {"<", "a web page or XML, perhaps from a failed download"},
    };
    for (size_t i = 0; i < FR_COUNT_OF(formats); i++)
        if (bytes_start_with(file.data, file.size, formats[i][0])) return formats[i][1];
    if (file.size > 4 && bytes_start_with(file.data + 4, file.size - 4, "ftyp"))
        return "a HEIC, AVIF or MP4 file; save an image as PNG or JPEG";
    return file.size ? NULL : "empty";
}

// A TensorProto has no signature, so any file that is not recognised is tried as one.
static void read_proto(const feed *given, feed_input *input, bytes file, const char *path) {
    const char *other = name_other_format(file);
    ferrule_value *tensor = NULL;
    char *name = NULL;
    ferrule_status *status = ferrule_tensor_from_onnx(file.data, file.size, &tensor, &name);
    if (status && other) fail(EXIT_BAD_INPUT, "%s is %s", path, other);
    if (status)
        fail(EXIT_BAD_INPUT, "%s is not .npy, .npz, PNG or JPEG, nor an ONNX tensor (%s)", path,
             ferrule_status_message(status));
    if (!input && name) input = feed_find(given, name);
    ferrule_string_free(name);
    assign_with_note(input ? input : next_unfed(given, path), tensor, path);
}

// Splits [NAME=]FILE, sets `input` if there is a name, and returns the path. Both parts may contain '='.
static const char *split_source(const feed *given, const char *source, feed_input **input) {
    *input = NULL;
    for (const char *equals = source; (equals = strchr(equals, '=')); equals++) {
        *input = feed_find(given, text_of("%.*s", (int)(equals - source), source));
        if (*input) return equals + 1;
    }
    size_t name_length = strcspn(source, "=");
    if (source[name_length] && access(source, F_OK) != 0)
        feed_require(given, text_of("%.*s", (int)name_length, source));
    return source;
}

void feed_from_file(const feed *given, const arguments *args, const char *source) {
    feed_input *input;
    const char *path = split_source(given, source, &input);
    const char *home = getenv("HOME"); // after "NAME=", some shells leave a tilde as it is
    if (home && !strncmp(path, "~/", 2)) path = text_of("%s%s", home, path + 1);
    bytes file;
    check(file_read(path, &file));
    ferrule_value *tensor = NULL;
    if (npz_recognise(file.data, file.size)) {
        read_archive(given, input, file, path);
    } else if (bytes_start_with(file.data, file.size, NPY_MAGIC)) {
        input = input ? input : next_unfed(given, path);
        check(fr_context(npy_decode(file.data, file.size, input->port->dtype, &tensor), "%s", path));
        assign_with_note(input, tensor, path);
    } else if (picture_recognise(file.data, file.size)) {
        read_image(input ? input : next_unfed(given, path), args, file, path);
    } else {
        read_proto(given, input, file, path);
    }
    free(file.data);
}
