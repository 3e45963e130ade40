# The build folder is laid out as a prefix in which everything is found by relative paths, so
# installing is copying. Our libibverbs stays in lib/verbena, where the loader never looks.
include(CMakePackageConfigHelpers)
set(prefix ${PROJECT_BINARY_DIR})

configure_file(../man/verbena.1 ${prefix}/share/man/man1/verbena.1 COPYONLY)
configure_file(../include/verbena/link.h ${prefix}/include/verbena/link.h COPYONLY)
configure_file(completion.bash ${prefix}/share/bash-completion/completions/verbena COPYONLY)
configure_file(verbena.pc.in ${prefix}/lib/pkgconfig/verbena.pc @ONLY)
configure_file(VerbenaConfig.cmake ${prefix}/lib/cmake/Verbena/VerbenaConfig.cmake COPYONLY)
write_basic_package_version_file(${prefix}/lib/cmake/Verbena/VerbenaConfigVersion.cmake
	COMPATIBILITY SameMajorVersion)

# The manual and all that it links to, as they lie in the source. Findings name its pages.
file(GLOB_RECURSE manual CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
	../docs/*.md ../docs/*.svg ../examples/*.c ../include/*.h)
foreach(name IN LISTS manual ITEMS README.md CHANGELOG.md LICENSE tests/interop/README.md)
	configure_file(../${name} ${prefix}/share/doc/verbena/${name} COPYONLY)
endforeach()

install(PROGRAMS $<TARGET_FILE:verbena> DESTINATION bin)
install(DIRECTORY ${prefix}/lib ${prefix}/include ${prefix}/share DESTINATION .
	PATTERN verbena-check EXCLUDE PATTERN verbena-look EXCLUDE)
install(PROGRAMS $<TARGET_FILE:verbena-check> $<TARGET_FILE:verbena-look> DESTINATION lib/verbena)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_NAME verbena)
set(CPACK_PACKAGE_FILE_NAME verbena-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DIRECTORY ${prefix}/dist)
set(CPACK_PACKAGE_CONTACT "The Verbena authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "RDMA stack in user space")
set(CPACK_PACKAGE_DESCRIPTION
	"Runs libibverbs and librdmacm programs with no RDMA card, kernel module or root.")
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE
	GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# The network devices load it at run time, which dpkg-shlibdeps cannot see.
set(CPACK_DEBIAN_PACKAGE_DEPENDS libisal2)
include(CPack)
