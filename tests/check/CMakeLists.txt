set(sources harness.c lifetime.c buffers.c waits.c faults.c)
foreach(level 0 2)
	add_executable(bugs_O${level} ${sources})
	target_link_libraries(bugs_O${level} PRIVATE ibverbs rdmacm pthread)
	# A tail call would leave no frame for the line that the finding must name.
	target_compile_options(bugs_O${level} PRIVATE -O${level} -fno-optimize-sibling-calls
		-Wno-missing-field-initializers)
endforeach()

function(add_bugs_test device level)
	add_test_for_device(check.${device} ${device} ${CMAKE_CURRENT_SOURCE_DIR}/catch
		$<TARGET_FILE:verbena> $<TARGET_FILE:bugs_O${level}> ${device})
endfunction()

add_bugs_test(ib 2)
add_bugs_test(roce 0)
add_bugs_test(iwarp 0)

add_test(NAME check.command COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/command
	$<TARGET_FILE:verbena> $<TARGET_FILE:bugs_O2>)

# The topics in which the conformance suite commits no fault on purpose.
foreach(topic transfer model threads progress)
	add_device_test(check.conformance.${topic} ib $<TARGET_FILE:conformance_${topic}>)
	set_test_variables(check.conformance.${topic} VERBENA_CHECK=1)
endforeach()

# Not even a warning, however its connections end.
add_device_test(check.libverbena-cq ib $<TARGET_FILE:example_teardown> 127.0.0.1 50)
set_test_variables(check.libverbena-cq VERBENA_CHECK=1)
set_tests_properties(check.libverbena-cq PROPERTIES FAIL_REGULAR_EXPRESSION "verbena: warning")
