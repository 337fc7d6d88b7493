# The C package: headers, libraries, the tool, a CMake package and a pkg-config file. It can be moved once installed.
include(CMakePackageConfigHelpers)

set_target_properties(ferrule_static PROPERTIES EXPORT_NAME static)
install(TARGETS ferrule ferrule_static EXPORT ferrule INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(ferrule_cli PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
install(TARGETS ferrule_cli)
if(TARGET ferrule_ort)
  install(TARGETS ferrule_ort LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
install(DIRECTORY include/ferrule TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ferrule)
install(EXPORT ferrule NAMESPACE ferrule:: FILE ferrule-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(ferrule-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/ferrule-config.cmake ${PROJECT_BINARY_DIR}/ferrule-config-version.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH pkgconfig_to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/ferrule.pc.in ferrule.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/ferrule.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
