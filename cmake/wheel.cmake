# The wheel's files. scripts/wheel.sh has auditwheel add the libraries that they link.
add_dependencies(ferrule_python ferrule_cli)
set_target_properties(ferrule PROPERTIES INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
set_target_properties(ferrule_cli PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
install(TARGETS ferrule_native LIBRARY DESTINATION ferrule COMPONENT wheel)
install(TARGETS ferrule_cli RUNTIME DESTINATION ferrule/bin COMPONENT wheel)
if(TARGET ferrule_ort)
  install(TARGETS ferrule_ort LIBRARY DESTINATION ferrule/lib COMPONENT wheel)
endif()
install(DIRECTORY include DESTINATION ferrule COMPONENT wheel)
install(FILES python/ferrule/_startup/ferrule-switch.pth python/ferrule/_startup/_ferrule_switch.py DESTINATION .
        COMPONENT wheel)

# A wheel cannot hold links, so the library goes in once, under the name that the loader looks for.
install(PROGRAMS $<TARGET_FILE:ferrule> DESTINATION ferrule/lib RENAME $<TARGET_SONAME_FILE_NAME:ferrule>
        COMPONENT wheel)
# auditwheel leaves zlib to the system, so it is copied here.
find_package(ZLIB REQUIRED)
file(REAL_PATH ${ZLIB_LIBRARIES} zlib)
install(PROGRAMS ${zlib} DESTINATION ferrule/lib RENAME libz.so.1 COMPONENT wheel)

# The notices of what is bundled or compiled in, where the system keeps them. libzip links bzip2 and OpenSSL.
foreach(package libcjson1 libpcre2-8-0 libxxhash-dev libzip-dev libpng-dev libjpeg-dev libexif-dev zlib1g libbz2-1.0
                libssl3 libssl3t64)
  file(REAL_PATH /usr/share/doc/${package}/copyright notice)
  install(FILES ${notice} DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME ${package}.txt COMPONENT wheel OPTIONAL)
endforeach()
install(FILES NOTICE /usr/share/common-licenses/LGPL-2.1 /usr/share/common-licenses/Apache-2.0
        DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT wheel OPTIONAL)
