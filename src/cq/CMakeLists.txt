# libverbena-cq links against the system's libibverbs and librdmacm, and never against the stack.
file(GLOB sources CONFIGURE_DEPENDS *.c ../config/*.c)
add_library(verbena-cq SHARED ${sources} ../os/alarm.c ../os/process.c ../os/thread.c)
set(map ${CMAKE_CURRENT_SOURCE_DIR}/libverbena-cq.map)
target_include_directories(verbena-cq PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(verbena-cq PUBLIC rdmacm ibverbs)
target_link_options(verbena-cq PRIVATE LINKER:--version-script=${map},-z,defs,--gc-sections)
set_target_properties(verbena-cq PROPERTIES LINK_DEPENDS ${map} INSTALL_RPATH ""
	LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib VERSION ${PROJECT_VERSION} SOVERSION 0)

# The build folder is laid out as a prefix.
configure_file(verbena-cq.pc.in ${PROJECT_BINARY_DIR}/lib/pkgconfig/verbena-cq.pc @ONLY)
configure_file(${PROJECT_SOURCE_DIR}/include/verbena/cq.h
	${PROJECT_BINARY_DIR}/include/verbena/cq.h COPYONLY)

# A page goes by every name that it describes.
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/man/vbcq_*.3)
foreach(page IN LISTS pages)
	file(STRINGS ${page} names REGEX "^vbcq_.* \\\\- ")
	string(REGEX MATCHALL "vbcq_[a-z_]+" names "${names}")
	foreach(name IN LISTS names)
		configure_file(${page} ${PROJECT_BINARY_DIR}/share/man/man3/${name}.3 COPYONLY)
	endforeach()
endforeach()
configure_file(${PROJECT_SOURCE_DIR}/man/verbena-cq.7
	${PROJECT_BINARY_DIR}/share/man/man7/verbena-cq.7 COPYONLY)
