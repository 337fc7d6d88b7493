# The wheel's files. With them go the libraries that they link, so that using it needs only the C library.
add_dependencies(ferrule_python ferrule_cli)
set_target_properties(ferrule PROPERTIES INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
set_target_properties(ferrule_cli PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
install(TARGETS ferrule_native LIBRARY DESTINATION ferrule COMPONENT wheel)
install(TARGETS ferrule_cli RUNTIME DESTINATION ferrule/bin COMPONENT wheel)
if(TARGET ferrule_ort)
  install(TARGETS ferrule_ort LIBRARY DESTINATION ferrule/lib COMPONENT wheel)
endif()
install(DIRECTORY include DESTINATION ferrule COMPONENT wheel)

# A wheel cannot hold links, so each library goes in once, under the name that the loader looks for.
install(PROGRAMS $<TARGET_FILE:ferrule> DESTINATION ferrule/lib RENAME $<TARGET_SONAME_FILE_NAME:ferrule>
        COMPONENT wheel)
foreach(library ${CJSON_LINK_LIBRARIES} ${EXIF_LINK_LIBRARIES} ${ZLIB_LIBRARIES})
  file(REAL_PATH ${library} file)
  if(file MATCHES "/([^/]+\\.so\\.[0-9]+)[^/]*$")
    install(PROGRAMS ${file} DESTINATION ferrule/lib RENAME ${CMAKE_MATCH_1} COMPONENT wheel)
  endif()
endforeach()

# The notices of what is bundled or compiled in, where the system keeps them.
foreach(package libcjson-dev libxxhash-dev libstb-dev libexif-dev zlib1g-dev)
  file(REAL_PATH /usr/share/doc/${package}/copyright notice)
  string(REGEX REPLACE "(1g)?-dev$" ".txt" name ${package})
  install(FILES ${notice} DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME ${name} COMPONENT wheel OPTIONAL)
endforeach()
install(FILES NOTICE /usr/share/common-licenses/LGPL-2.1 DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT wheel OPTIONAL)
