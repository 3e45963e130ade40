# The command finds the libraries relative to itself, and they find each other through $ORIGIN.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/verbena)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH $ORIGIN)
if(NOT SANITIZE)
	set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)
endif()
add_compile_options(-fno-semantic-interposition)

# A library whose file name and soname are both `soname`. It is never unloaded, because a thread
# or a signal handler may still be running its code.
function(add_runtime_library target soname)
	add_library(${target} SHARED ${ARGN})
	set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME ${soname} SUFFIX "")
	target_link_options(${target} PRIVATE LINKER:-Bsymbolic,-z,nodelete,-z,defs)
endfunction()

# LD_PRELOAD cannot hold a path with a space. From such a folder the command preloads by these
# names instead, which no program's own search path can lead to another library.
function(add_preload_name target)
	add_custom_command(TARGET ${target} POST_BUILD VERBATIM
		WORKING_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
		COMMAND ${CMAKE_COMMAND} -E create_symlink
			$<TARGET_FILE_NAME:${target}> verbena-$<TARGET_FILE_NAME:${target}>)
endfunction()

# Our libNAME.so.1.
function(add_drop_in name)
	file(GLOB sources CONFIGURE_DEPENDS abi/${name}/*.c)
	set(map ${CMAKE_CURRENT_SOURCE_DIR}/abi/${name}/lib${name}.map)
	add_runtime_library(vb_${name} lib${name}.so.1 ${sources})
	target_link_libraries(vb_${name} PRIVATE vb_library ${ARGN})
	target_link_options(vb_${name} PRIVATE LINKER:--version-script=${map})
	set_target_properties(vb_${name} PROPERTIES LINK_DEPENDS ${map})
	add_preload_name(vb_${name})
endfunction()

# An empty libNAME.so that leads dlopen("libNAME.so") to that.
function(add_alias name)
	add_runtime_library(vb_${name}_alias lib${name}.so abi/alias.c)
	target_link_libraries(vb_${name}_alias PRIVATE -Wl,--no-as-needed vb_${name})
	add_preload_name(vb_${name}_alias)
endfunction()

file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS *.c *.h)
add_custom_command(OUTPUT build_id.h VERBATIM
	DEPENDS ${all_sources} ${PROJECT_SOURCE_DIR}/cmake/build_id.cmake
	COMMAND ${CMAKE_COMMAND} -DSOURCES=${CMAKE_CURRENT_SOURCE_DIR} -DOUTPUT=build_id.h
		-P ${PROJECT_SOURCE_DIR}/cmake/build_id.cmake)
add_custom_target(vb_build_id DEPENDS build_id.h)

# Everything with state. Unit tests link these objects too.
file(GLOB sources CONFIGURE_DEPENDS
	util/*.c os/*.c config/*.c wire/*.c core/*.c drivers/*.c
	drivers/*/*.c cm/*.c chaos/*.c check/*.c trace/*.c connectx/*.c observers.c)
add_library(vb_objects OBJECT ${sources})
add_dependencies(vb_objects vb_build_id)
target_include_directories(vb_objects PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
set_target_properties(vb_objects PROPERTIES C_VISIBILITY_PRESET hidden)
add_runtime_library(vb_library libverbena.so $<TARGET_OBJECTS:vb_objects>)
target_link_options(vb_library PRIVATE
	LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/abi/libverbena.map)

add_drop_in(ibverbs)
add_drop_in(rdmacm vb_ibverbs)
add_drop_in(mlx4 vb_ibverbs)
add_alias(ibverbs)
add_alias(rdmacm)
file(GLOB sources CONFIGURE_DEPENDS rsocket/*.c)
target_sources(vb_rdmacm PRIVATE ${sources})

file(GLOB sources CONFIGURE_DEPENDS abi/shim/*.c)
add_runtime_library(vb_shim libverbena-shim.so ${sources})
target_link_libraries(vb_shim PRIVATE vb_library)
# Its aliases are made in assembly, which must stay beside what they name.
set_target_properties(vb_shim PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)
add_preload_name(vb_shim)

file(GLOB sources CONFIGURE_DEPENDS cli/*.c config/*.c os/shared_file.c trace/formats.c
	chaos/rule.c chaos/verbs.c drivers/link/load.c)
add_executable(verbena ${sources})
set_target_properties(verbena PROPERTIES INSTALL_RPATH "")
if(SANITIZE)
	target_compile_definitions(verbena PRIVATE VB_SANITIZER_RUNTIME="${SANITIZER_RUNTIME}")
endif()

add_subdirectory(cli/check)
add_subdirectory(cli/look)
add_subdirectory(cq)
