// Classifies a drawn digit through the C API.
//
//     cc classify.c $(pkg-config --cflags --libs ferrule) -o classify && ./classify digits.onnx
#include <stdio.h>

#include <ferrule/ferrule.h>

enum { SIDE = 8 };

// clang-format off
static const char drawing[SIDE][SIDE + 1] = {
    "  ####  ",
    " ##  #  ",
    "    ##  ",
    "   ##   ",
    "    ##  ",
    "     ## ",
    " ##  ## ",
    "  ####  ",
};
// clang-format on

static ferrule_status *classify(ferrule_session *session, ferrule_value **probabilities) {
    float pixels[SIDE][SIDE];
    for (int y = 0; y < SIDE; y++) {
        for (int x = 0; x < SIDE; x++) pixels[y][x] = drawing[y][x] == '#';
    }
    // The tensor uses our memory, without a copy.
    ferrule_value *image;
    const int64_t dims[] = {1, 1, SIDE, SIDE};
    ferrule_status *status = ferrule_tensor_wrap(FERRULE_FLOAT32, dims, 4, pixels, sizeof pixels, NULL, NULL, &image);
    if (status) return status;
    status = ferrule_session_run(session, (const char *[]){"image"}, &image, 1, (const char *[]){"probabilities"},
                                 probabilities, 1);
    ferrule_value_release(image);
    return status;
}

static void print_best(const ferrule_value *probabilities) {
    const float *p = ferrule_tensor_data(probabilities);
    size_t best = 0;
    for (size_t digit = 1; digit < ferrule_tensor_count(probabilities); digit++) {
        if (p[digit] > p[best]) best = digit;
    }
    printf("It is a %zu, with probability %.3f\n", best, p[best]);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s digits.onnx\n", argv[0]);
        return 2;
    }
    ferrule_session *session = NULL;
    ferrule_value *probabilities = NULL; // NULL asks the library to allocate the output
    ferrule_status *status = ferrule_session_open(NULL, argv[1], NULL, &session);
    if (!status) status = classify(session, &probabilities);
    if (status) {
        fprintf(stderr, "%s\n", ferrule_status_message(status));
    } else {
        print_best(probabilities);
    }
    int exit_code = status ? 1 : 0;
    ferrule_status_free(status);
    ferrule_value_release(probabilities);
    ferrule_session_release(session);
    return exit_code;
}
