# The plug-in execution provider. It needs nothing of ONNX Runtime's to build.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(ferrule_ort MODULE ${sources})
target_link_libraries(ferrule_ort PRIVATE ferrule)
# The library's worker threads outlive the host's use of the plug-in, so its code must stay mapped.
target_link_options(ferrule_ort PRIVATE LINKER:-z,nodelete)
set_target_properties(ferrule_ort PROPERTIES INSTALL_RPATH $ORIGIN)

if(TARGET ferrule_python)
  add_dependencies(ferrule_python ferrule_ort)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/python/ferrule/lib)
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/libferrule_ort.so ${PROJECT_BINARY_DIR}/python/ferrule/lib/libferrule_ort.so
       SYMBOLIC)
endif()
