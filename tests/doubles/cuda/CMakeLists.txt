# One library, under the name of each that it stands for. The option cuda.library takes the folder.
set(folder ${PROJECT_BINARY_DIR}/cuda_double)
add_library(cuda_double MODULE blas.c dnn.c driver.c memory.c modules.c nvrtc.c state.c streams.c)
target_include_directories(cuda_double SYSTEM PRIVATE ${CUDA_INCLUDE_DIR} ${CUDNN_INCLUDE_DIR})
target_compile_definitions(cuda_double PRIVATE DOUBLE_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(cuda_double PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(cuda_double PRIVATE -fno-sanitize=all) # it switches stacks
# Its functions call each other, even in a process that has the real libraries too.
target_link_options(cuda_double PRIVATE LINKER:-Bsymbolic)
set_target_properties(cuda_double PROPERTIES C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${folder})
file(MAKE_DIRECTORY ${folder})
foreach(name libcuda.so.1 libnvrtc.so.12 libcublasLt.so.12 libcudnn.so.9)
  file(CREATE_LINK libcuda_double.so ${folder}/${name} SYMBOLIC)
endforeach()
