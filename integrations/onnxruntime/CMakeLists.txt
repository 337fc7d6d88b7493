# The plug-in execution provider. It needs the headers of ONNX Runtime 1.23 or later, but not its library.
if(NOT EXISTS ${ONNXRUNTIME_INCLUDE_DIR}/onnxruntime_ep_c_api.h)
  message(STATUS "The headers of ONNX Runtime 1.23 or later were not found, so its plug-in is left out")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(ferrule_ort MODULE ${sources})
target_include_directories(ferrule_ort SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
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
