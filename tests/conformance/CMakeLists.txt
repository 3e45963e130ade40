# One program a topic, linked against the system's libraries and run on every device.
set(devices ib iwarp roce)

file(GLOB sources CONFIGURE_DEPENDS harness/*.c)
add_library(harness STATIC ${sources})
target_include_directories(harness PUBLIC .)
target_link_libraries(harness PUBLIC ${CMOCKA} ibverbs rdmacm pthread)
# SETUP() overrides defaults, and the tables leave out what is zero.
target_compile_options(harness PUBLIC -Wno-override-init -Wno-missing-field-initializers)

# Runs a command under `verbena run`, on a fabric that no other test or build folder shares.
# A roce or link device gets a network of its own, through `mangler` if that is set.
function(add_device_test name device)
	string(MD5 fabric "${PROJECT_BINARY_DIR} ${name}")
	string(SUBSTRING ${fabric} 0 16 fabric)
	if(device MATCHES "^(roce$|link:)")
		set(network ${PROJECT_SOURCE_DIR}/tools/isolate ${mangler})
	endif()
	if(device MATCHES "^link:")
		set(fabric ${CMAKE_CURRENT_BINARY_DIR}/fabrics/${fabric})
		file(MAKE_DIRECTORY ${fabric})
	endif()
	if(CMAKE_CROSSCOMPILING)
		set(emulator ${PROJECT_SOURCE_DIR}/tests/cross/emulate ${CMAKE_CROSSCOMPILING_EMULATOR})
	endif()
	add_test(NAME ${name} COMMAND ${network} ${emulator}
		$<TARGET_FILE:verbena> run --device ${device} --fabric ${fabric} -- ${ARGN})
	set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
	# Forked children start threads. ASan's own stack checks do not survive pthread_cancel(),
	# unless it keeps the variables off the real stack.
	set_tests_properties(${name} PROPERTIES ENVIRONMENT
		"TSAN_OPTIONS=die_after_fork=0:atexit_sleep_ms=0;ASAN_OPTIONS=detect_stack_use_after_return=1")
	# The tests count the library's messages.
	set_tests_properties(${name} PROPERTIES ENVIRONMENT_MODIFICATION
		"VERBENA_QUIET=unset:;VERBENA_DEBUG=unset:")
endfunction()

file(GLOB topics CONFIGURE_DEPENDS *.c)
foreach(source IN LISTS topics)
	cmake_path(GET source STEM topic)
	add_executable(conformance_${topic} ${source})
	set_target_properties(conformance_${topic} PROPERTIES OUTPUT_NAME ${topic})
	target_link_libraries(conformance_${topic} PRIVATE harness)
	foreach(device IN LISTS devices)
		add_device_test(conformance.${device}.${topic} ${device} $<TARGET_FILE:conformance_${topic}>)
	endforeach()
endforeach()
