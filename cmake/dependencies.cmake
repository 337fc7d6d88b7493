# The libraries that a build needs. One message names all that are missing, since pip shows little else.
find_package(Threads REQUIRED)
find_package(PkgConfig)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(CJSON IMPORTED_TARGET libcjson)
  pkg_check_modules(PCRE2 IMPORTED_TARGET libpcre2-8)
  # Only the command-line tool links these.
  pkg_check_modules(ZIP IMPORTED_TARGET libzip>=1.7)
  pkg_check_modules(PNG IMPORTED_TARGET libpng)
  pkg_check_modules(JPEG IMPORTED_TARGET libjpeg)
  pkg_check_modules(EXIF IMPORTED_TARGET libexif)
endif()
find_path(XXHASH_INCLUDE_DIR xxhash.h)

set(found PKG_CONFIG_FOUND CJSON_FOUND PCRE2_FOUND XXHASH_INCLUDE_DIR ZIP_FOUND PNG_FOUND JPEG_FOUND EXIF_FOUND)
set(packages pkg-config libcjson-dev libpcre2-dev libxxhash-dev libzip-dev libpng-dev libjpeg-dev libexif-dev)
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
