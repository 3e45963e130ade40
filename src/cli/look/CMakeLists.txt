# `verbena ls` and `verbena top` are a program apart, so that `verbena run` needs only libc.
find_library(JANSSON jansson REQUIRED)
find_library(NCURSES ncursesw REQUIRED)
find_library(TINFO tinfo REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c ../../config/*.c)
add_executable(verbena-look ${sources} ../json/text.c ../options.c ../util.c
	../../chaos/rule.c ../../chaos/verbs.c ../../os/fd.c ../../os/local_socket.c)
target_include_directories(verbena-look PRIVATE ${PROJECT_BINARY_DIR}/src)
target_link_libraries(verbena-look PRIVATE ${JANSSON} ${NCURSES} ${TINFO})
set_target_properties(verbena-look PROPERTIES INSTALL_RPATH ""
	RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
add_dependencies(verbena-look vb_build_id)
add_dependencies(verbena verbena-look)
