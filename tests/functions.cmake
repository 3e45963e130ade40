# The ways in which the suites add a test.

# Runs a command in a network of its own, and is skipped where the user may not make one.
function(add_isolated_test name)
	add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/tools/isolate ${ARGN})
	set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# For a command that uses the device. A roce or link device gets a network of its own, and so does
# any other if `isolated` is set.
function(add_test_for_device name device)
	if(isolated OR device MATCHES "^(roce$|link:)")
		add_isolated_test(${name} ${ARGN})
	else()
		add_test(NAME ${name} COMMAND ${ARGN})
		set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
	endif()
endfunction()

# Runs a command under `verbena run`, on a fabric that no other test or build folder shares.
# It runs through `mangler` if that is set.
function(add_device_test name device)
	string(MD5 fabric "${PROJECT_BINARY_DIR} ${name}")
	string(SUBSTRING ${fabric} 0 16 fabric)
	if(device MATCHES "^link:")
		set(fabric ${CMAKE_CURRENT_BINARY_DIR}/fabrics/${fabric})
		file(MAKE_DIRECTORY ${fabric})
	endif()
	if(CMAKE_CROSSCOMPILING)
		set(emulator ${PROJECT_SOURCE_DIR}/tests/cross/emulate ${CMAKE_CROSSCOMPILING_EMULATOR})
	endif()
	add_test_for_device(${name} ${device} ${mangler} ${emulator}
		$<TARGET_FILE:verbena> run --device ${device} --fabric ${fabric} -- ${ARGN})
	# Forked children start threads. ASan's own stack checks do not survive pthread_cancel(),
	# unless it keeps the variables off the real stack.
	set_tests_properties(${name} PROPERTIES ENVIRONMENT
		"TSAN_OPTIONS=die_after_fork=0:atexit_sleep_ms=0;ASAN_OPTIONS=detect_stack_use_after_return=1")
	# The tests count the library's messages.
	set_tests_properties(${name} PROPERTIES ENVIRONMENT_MODIFICATION
		"VERBENA_QUIET=unset:;VERBENA_DEBUG=unset:")
endfunction()

# Takes NAME=VALUE pairs.
function(set_test_variables test)
	list(TRANSFORM ARGN REPLACE "^([^=]*)=(.*)$" "\\1=set:\\2")
	set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT_MODIFICATION ${ARGN})
endfunction()
