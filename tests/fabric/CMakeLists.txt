# What only the ib device promises, and the conformance suite in harder surroundings.
set(conformance ${PROJECT_SOURCE_DIR}/tests/conformance)

add_executable(fabric_reach reach.c)
target_link_libraries(fabric_reach PRIVATE harness)
add_device_test(fabric.reach ib=first,ib=second $<TARGET_FILE:fabric_reach>)

foreach(topic IN LISTS conformance_topics)
	add_device_test(fabric.no_process_vm.${topic} ib
		$<TARGET_FILE:forbid-process-vm> $<TARGET_FILE:conformance_${topic}>)
endforeach()

# Queue pairs that rdma_cm connected keep the same promises.
foreach(topic transfer faults progress peers process)
	add_device_test(fabric.through_cm.${topic} ib
		env CONFORMANCE_USE_CM=1 $<TARGET_FILE:conformance_${topic}>)
endforeach()

# Users check their own programs against our ordinary build.
if(SANITIZE)
	return()
endif()

# A sanitizer keeps the addresses of the landmark page, so nothing is written directly.
add_executable(fabric_direct direct.c)
target_link_libraries(fabric_direct PRIVATE harness)
add_device_test(fabric.direct ib $<TARGET_FILE:fabric_direct>)

add_test(NAME fabric.builds COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/builds ${PROJECT_BINARY_DIR})

foreach(topic transfer progress channel unmapped)
	add_executable(asan_${topic} ${conformance}/${topic}.c)
	target_compile_options(asan_${topic} PRIVATE -fsanitize=address)
	target_link_libraries(asan_${topic} PRIVATE harness -fsanitize=address)
	add_device_test(fabric.asan.${topic} ib $<TARGET_FILE:asan_${topic}>)
endforeach()

foreach(topic transfer progress process)
	add_device_test(fabric.valgrind.${topic} ib valgrind --quiet --error-exitcode=1
		--leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite
		$<TARGET_FILE:conformance_${topic}>)
endforeach()
