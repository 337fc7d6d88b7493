# The mock plug-in sees only the public headers. The Python tests load it, and test_plugin has it built in.
set(sources accelerator.c driver.c inspector.c)
add_library(mock_plugin MODULE ${sources})
target_link_libraries(mock_plugin PRIVATE ferrule Threads::Threads)
set_target_properties(mock_plugin PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_sources(test_plugin PRIVATE ${sources})
target_include_directories(test_plugin PRIVATE .)
