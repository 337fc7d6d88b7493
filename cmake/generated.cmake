# The header of operators' names, which all of the library includes. Targets depend on `opcode_list`.
set(generated_dir ${PROJECT_BINARY_DIR}/generated)
file(GLOB_RECURSE descriptor_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/ops/*.[ch])
add_custom_command(OUTPUT ${generated_dir}/opcode_list.h.new BYPRODUCTS ${generated_dir}/opcode_list.h
                   DEPENDS ${descriptor_sources} ${CMAKE_CURRENT_LIST_DIR}/opcodes.cmake
                   COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${generated_dir}/opcode_list.h
                           -P ${CMAKE_CURRENT_LIST_DIR}/opcodes.cmake)
add_custom_target(opcode_list DEPENDS ${generated_dir}/opcode_list.h.new)
include_directories(${generated_dir})
