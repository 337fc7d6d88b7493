find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
option(FERRULE_BUILD_PYTHON "Build the Python package" ${Python_FOUND})
if(NOT FERRULE_BUILD_PYTHON)
  return()
elseif(NOT Python_FOUND)
  message(FATAL_ERROR "FERRULE_BUILD_PYTHON needs Python 3.11 or later with its headers (python3-dev)")
endif()

# The package is staged here, so that PYTHONPATH=build/python finds it.
set(stage ${PROJECT_BINARY_DIR}/python/ferrule)

# It links the shared library, so that plug-ins resolve the same symbols.
file(GLOB native_sources CONFIGURE_DEPENDS native/*.c)
add_library(ferrule_native MODULE ${native_sources})
target_compile_definitions(ferrule_native PRIVATE Py_LIMITED_API=0x030b0000)
target_include_directories(ferrule_native PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(ferrule_native PRIVATE ferrule Python::Module)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(native/digest_avx2.c PROPERTIES COMPILE_OPTIONS -mavx2)
endif()
set_target_properties(ferrule_native PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so
                                                LIBRARY_OUTPUT_DIRECTORY ${stage} INSTALL_RPATH $ORIGIN/lib)

file(GLOB_RECURSE package_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/ferrule
     ferrule/*.py ferrule/*.pyi ferrule/py.typed)
file(MAKE_DIRECTORY ${stage}/bin)
foreach(name ${package_files})
  cmake_path(GET name PARENT_PATH folder)
  file(MAKE_DIRECTORY ${stage}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/ferrule/${name} ${stage}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/ferrule ${stage}/bin/ferrule SYMBOLIC)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include ${stage}/include SYMBOLIC)
# The entry point of pyproject.toml, under a name that pip does not take for an installed Ferrule.
file(WRITE ${stage}_staged-0.dist-info/METADATA "Metadata-Version: 2.1\nName: ferrule-staged\nVersion: 0\n")
file(WRITE ${stage}_staged-0.dist-info/entry_points.txt "[torch_dynamo_backends]\nferrule = ferrule.torch:backend\n")

add_custom_target(ferrule_python ALL)
add_dependencies(ferrule_python ferrule_native)
