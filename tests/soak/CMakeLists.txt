# add_soak_test(NAME QUICK argument... LONG argument... [DEVICES kind...] [THROUGH command...]
#               [PROGRAM name])
#
# Builds NAME.c on the conformance harness and runs it on each device: as soak.DEVICE.NAME in
# `make test`, and as soak.long.DEVICE.NAME in `make soak`. PROGRAM names an earlier test,
# whose program is run instead.
function(add_soak_test name)
	cmake_parse_arguments(PARSE_ARGV 1 arg "" PROGRAM "QUICK;LONG;DEVICES;THROUGH")
	if(NOT arg_DEVICES)
		set(arg_DEVICES ib iwarp roce)
	endif()
	if(NOT arg_PROGRAM)
		set(arg_PROGRAM ${name})
		add_executable(soak_${name} ${name}.c)
		target_link_libraries(soak_${name} PRIVATE soak)
	endif()
	set(command ${arg_THROUGH} $<TARGET_FILE:soak_${arg_PROGRAM}>)
	foreach(device IN LISTS arg_DEVICES)
		add_device_test(soak.${device}.${name} ${device} ${command} ${arg_QUICK})
		add_device_test(soak.long.${device}.${name} ${device} ${command} ${arg_LONG})
		set_tests_properties(soak.long.${device}.${name} PROPERTIES
			LABELS "slow;soak" TIMEOUT 3600 RUN_SERIAL ON)
	endforeach()
endfunction()

add_library(soak STATIC soak.c conversation.c scale.c workers.c)
target_link_libraries(soak PUBLIC harness)

# Blocks in a thread's cache would count as heap in use.
set(exact env GLIBC_TUNABLES=glibc.malloc.tcache_count=0)
add_soak_test(cycles QUICK 4 LONG 10000 random THROUGH ${exact})
add_soak_test(signals QUICK 6 LONG 1000 random THROUGH ${exact})
add_soak_test(shortage QUICK 4 LONG 1000 random THROUGH ${exact})
# A sanitizer would also be loaded into the shell.
if(NOT SANITIZE)
	set(harder DEVICES ib
		THROUGH ${CMAKE_CURRENT_SOURCE_DIR}/in-folder $<TARGET_FILE:forbid-process-vm> ${exact})
	add_soak_test(cycles_in_folder PROGRAM cycles QUICK 4 LONG 10000 random ${harder})
	add_soak_test(signals_in_folder PROGRAM signals QUICK 6 LONG 1000 random ${harder})
	add_soak_test(shortage_in_folder PROGRAM shortage QUICK 3 LONG 1000 random ${harder})
	add_soak_test(full_disk PROGRAM cycles QUICK 1 LONG 30 random
		THROUGH ${CMAKE_CURRENT_SOURCE_DIR}/full-disk)
endif()

add_soak_test(scale_qps QUICK 500 LONG 10000 random)
add_soak_test(scale_regions QUICK 10000 LONG 100000 random)
add_soak_test(scale_mesh QUICK 6 LONG 64 random)
add_soak_test(scale_message QUICK 16 LONG 2048 random)
add_soak_test(scale_purge QUICK 100000 LONG 10000000 random DEVICES ib)

add_soak_test(walk QUICK 10000 LONG 1000000 random)
file(GLOB sources CONFIGURE_DEPENDS walk/*.c)
target_sources(soak_walk PRIVATE ${sources})
