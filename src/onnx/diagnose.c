// Recognising the files that get mistaken for ONNX models.
#include <string.h>
#include <strings.h>

#include "base/numbers.h"
#include "onnx/source.h"

#define HEAD_BYTES 256

typedef struct file_kind {
    size_t offset;
    const char *magic, *diagnosis;
} file_kind;

static const char pickle[] = "a Python pickle, such as an old PyTorch checkpoint or a scikit-learn model; export the "
                             "model to ONNX first, with torch.onnx.export or skl2onnx";

static const file_kind kinds[] = {
    // This is tested first, because a safetensors file starts with a length, which could match any other signature.
    {8, "{\"",
     "a safetensors file, which has weights but no graph; load it in its framework and export the model to ONNX"},
    {0, "PK\3\4",
     "a zip archive, such as a PyTorch checkpoint or a Keras model; export the model to ONNX first, with "
     "torch.onnx.export or tf2onnx, or unpack the archive if it holds an .onnx file"},
    {0, "\x80\2", pickle},
    {0, "\x80\3", pickle},
    {0, "\x80\4", pickle},
    {0, "\x80\5", pickle},
    {0, "GGUF", "a GGUF file, which is for llama.cpp; get or make an ONNX export of the original model"},
    {0, "\x89HDF", "an HDF5 file, such as a Keras model; export the model to ONNX first, with tf2onnx"},
    {4, "TFL3", "a TensorFlow Lite model; convert it to ONNX first, with tf2onnx"},
    {4, "ORTM", "in ONNX Runtime's own .ort format; use the .onnx file that it was made from"},
    {0, "\x1f\x8b", "compressed with gzip; unpack it first"},
    {0, "\x93NUMPY", "a NumPy array; pass it as an input instead"},
    {0, "<?xml", "an XML file, such as an OpenVINO model or a server's error message; get the .onnx file instead"},
    {0, "{", "a JSON file, such as a configuration or a server's error message; get the .onnx file instead"},
    {0, "ir_version:", "in protobuf's text format; load it with the onnx package and save it as a binary .onnx file"},
};

// The first bytes, padded with NULs.
typedef struct head {
    char bytes[HEAD_BYTES + 1];
} head;

static head head_of(const fr_source *source) {
    head first = {0};
    ferrule_status_free(fr_source_read(source, 0, (size_t)fr_min(source->size, HEAD_BYTES), first.bytes));
    return first;
}

static bool starts_with(const char *text, const char *prefix) {
    return strncasecmp(text, prefix, strlen(prefix)) == 0;
}

const char *fr_source_diagnose_download(const fr_source *source) {
    head first = head_of(source);
    const char *text = first.bytes + strspn(first.bytes, " \t\r\n\xEF\xBB\xBF");
    if (starts_with(text, "version https://git-lfs.")) {
        return "a Git LFS pointer, which stands for the real file; fetch that with 'git lfs pull'";
    }
    if (starts_with(text, "<!doctype html") || starts_with(text, "<html")) {
        return "an HTML page; download the file itself (by its \"raw\" or \"resolve\" link), not the page about it";
    }
    return NULL;
}

const char *fr_source_diagnose(const fr_source *source) {
    if (source->size == 0) return "empty; download or export it again";
    const char *diagnosis = fr_source_diagnose_download(source);
    if (diagnosis) return diagnosis;
    head first = head_of(source);
    for (size_t i = 0; i < FR_COUNT_OF(kinds); i++) {
        const file_kind *kind = &kinds[i];
        if (memcmp(first.bytes + kind->offset, kind->magic, strlen(kind->magic)) == 0) return kind->diagnosis;
    }
    return NULL;
}
