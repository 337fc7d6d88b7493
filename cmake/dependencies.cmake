# The libraries that a build needs. One message names all that are missing, since pip shows little else.
find_package(Threads REQUIRED)
find_package(PkgConfig)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(CJSON IMPORTED_TARGET libcjson)
  pkg_check_modules(EXIF IMPORTED_TARGET libexif)
endif()
find_path(XXHASH_INCLUDE_DIR xxhash.h)
find_path(STB_INCLUDE_DIR stb_image.h PATH_SUFFIXES stb)
find_package(ZLIB)

set(found PKG_CONFIG_FOUND CJSON_FOUND XXHASH_INCLUDE_DIR STB_INCLUDE_DIR EXIF_FOUND ZLIB_FOUND)
set(packages pkg-config libcjson-dev libxxhash-dev libstb-dev libexif-dev zlib1g-dev)
set(missing "")
foreach(variable package IN ZIP_LISTS found packages)
  if(NOT ${variable})
    string(APPEND missing " ${package}")
  endif()
endforeach()
if(missing)
  message(FATAL_ERROR "Ferrule's build needs more packages. Install them, or your system's equivalents, then try again:\n"
                      "  sudo apt-get install${missing}")
endif()

# pip builds a copy of the source that no Makefile has prepared.
if(SKBUILD AND NOT ONNXRUNTIME_INCLUDE_DIR)
  execute_process(COMMAND bash ${PROJECT_SOURCE_DIR}/scripts/onnxruntime-headers.sh)
endif()
