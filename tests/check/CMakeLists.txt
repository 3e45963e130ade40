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
