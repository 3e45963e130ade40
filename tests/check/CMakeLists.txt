set(sources harness.c lifetime.c buffers.c waits.c faults.c)
foreach(level 0 2)
	add_executable(bugs_O${level} ${sources})
	target_link_libraries(bugs_O${level} PRIVATE ibverbs rdmacm pthread)
	# A tail call would leave no frame for the line that the finding must name.
	target_compile_options(bugs_O${level} PRIVATE -O${level} -fno-optimize-sibling-calls
		-Wno-missing-field-initializers)
endforeach()

function(add_bugs_test device level)
	add_test(NAME check.${device} COMMAND ${ARGN} ${CMAKE_CURRENT_SOURCE_DIR}/catch
		$<TARGET_FILE:verbena> $<TARGET_FILE:bugs_O${level}> ${device})
	set_tests_properties(check.${device} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

add_bugs_test(ib 2)
add_bugs_test(roce 0 ${PROJECT_SOURCE_DIR}/tools/isolate)
add_bugs_test(iwarp 0)

add_test(NAME check.command COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/command
	$<TARGET_FILE:verbena> $<TARGET_FILE:bugs_O2>)

# The topics in which the conformance suite commits no fault on purpose.
foreach(topic transfer model threads progress)
	string(MD5 fabric "${PROJECT_BINARY_DIR} check ${topic}")
	string(SUBSTRING ${fabric} 0 16 fabric)
	add_test(NAME check.conformance.${topic} COMMAND verbena run --check --fabric ${fabric} --
		$<TARGET_FILE:conformance_${topic}>)
	set_tests_properties(check.conformance.${topic} PROPERTIES ENVIRONMENT
		"TSAN_OPTIONS=die_after_fork=0:atexit_sleep_ms=0;ASAN_OPTIONS=detect_stack_use_after_return=1")
endforeach()

# Not even a warning, however its connections end.
add_device_test(check.libverbena-cq ib $<TARGET_FILE:example_teardown> 127.0.0.1 50)
set_property(TEST check.libverbena-cq APPEND PROPERTY ENVIRONMENT VERBENA_CHECK=1)
set_tests_properties(check.libverbena-cq PROPERTIES FAIL_REGULAR_EXPRESSION "verbena: warning")
