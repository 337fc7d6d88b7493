# The readers and writers of files. They never print or exit, so tests and fuzzers can link them.
file(GLOB format_sources CONFIGURE_DEPENDS formats/*.c)
# The shared library hides its inner functions, so the tool compiles the few files that it shares with it. These call
# nothing but each other, libc and the public API.
set(shared_sources base/atomic_file.c base/suggest.c base/utf8.c graph/dtype.c graph/element.c)
list(TRANSFORM shared_sources PREPEND ${PROJECT_SOURCE_DIR}/src/)
add_library(ferrule_formats STATIC ${format_sources} ${shared_sources})
target_include_directories(ferrule_formats PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include
                                                  ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(ferrule_formats PUBLIC PkgConfig::CJSON
                      PRIVATE PkgConfig::ZIP PkgConfig::PNG PkgConfig::JPEG PkgConfig::EXIF m)

# It links the shared library, so that plug-ins resolve the same symbols.
file(GLOB cli_sources CONFIGURE_DEPENDS *.c commands/*.c page/*.c)
add_executable(ferrule_cli ${cli_sources})

# The style sheet of `explain --html`, as a list of bytes.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/page.css)
file(READ page/page.css style_sheet HEX)
string(REGEX REPLACE "(..)" "0x\\1," style_sheet "${style_sheet}")
file(CONFIGURE OUTPUT page_css.inc CONTENT "${style_sheet}\n")
target_include_directories(ferrule_cli PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(ferrule_cli PRIVATE ferrule_formats ferrule m)
set_target_properties(ferrule_cli PROPERTIES OUTPUT_NAME ferrule)
