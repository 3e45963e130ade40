# add_soak_test(NAME QUICK argument... LONG argument... [DEVICES kind...] [THROUGH command...])
#
# Builds NAME.c on the conformance harness and runs it on each device: as soak.DEVICE.NAME in
# `make test`, and as soak.long.DEVICE.NAME in `make soak`.
function(add_soak_test name)
	cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "QUICK;LONG;DEVICES;THROUGH")
	if(NOT arg_DEVICES)
		set(arg_DEVICES ib iwarp roce)
	endif()
	add_executable(soak_${name} ${name}.c)
	target_link_libraries(soak_${name} PRIVATE soak)
	set(command ${arg_THROUGH} $<TARGET_FILE:soak_${name}>)
	foreach(device IN LISTS arg_DEVICES)
		add_device_test(soak.${device}.${name} ${device} ${command} ${arg_QUICK})
		add_device_test(soak.long.${device}.${name} ${device} ${command} ${arg_LONG})
		set_tests_properties(soak.long.${device}.${name} PROPERTIES
			LABELS "slow;soak" TIMEOUT 3600 RUN_SERIAL ON)
	endforeach()
endfunction()

add_library(soak STATIC soak.c)
target_link_libraries(soak PUBLIC harness)
