// Any bytes as a .npy or a .npz file.
#include "formats/npy.h"
#include "formats/npz.h"
#include "fuzzing.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ferrule_dtype expected = size % 2 ? FERRULE_BFLOAT16 : FERRULE_UNDEFINED;
    ferrule_value *tensor;
    if (!npz_recognise(data, size)) {
        if (succeeds(npy_decode(data, size, expected, &tensor))) ferrule_value_release(tensor);
        return 0;
    }
    npz_archive archive;
    bool opened = succeeds(npz_open(data, size, &archive));
    for (size_t i = 0; opened && i < archive.count; i++)
        if (succeeds(npz_decode(&archive.members[i], expected, &tensor))) ferrule_value_release(tensor);
    npz_close(&archive);
    return 0;
}
