// The body of stb_image, with only the two decoders that the tool offers.
#include <stdlib.h>

// Zeroed, because a damaged JPEG can use tables that it never defined.
#define STBI_MALLOC(size) calloc(1, size)
#define STBI_REALLOC realloc
#define STBI_FREE free
#define STB_IMAGE_IMPLEMENTATION
#define STBI_ONLY_PNG
#define STBI_ONLY_JPEG
#define STBI_ASSERT(condition) ((void)0) // a damaged file must not abort the process
#define STBI_NO_STDIO
#define STBI_NO_LINEAR
#define STBI_FAILURE_USERMSG
#include <stb_image.h>
