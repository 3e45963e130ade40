# Loadable link drivers. `make link` runs the whole conformance suite on both of these.
set(example ${CMAKE_CURRENT_BINARY_DIR}/fifo_link.so)
add_test(NAME link.build COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/build ${PROJECT_BINARY_DIR} ${example})
set_tests_properties(link.build PROPERTIES FIXTURES_SETUP link_example)

add_library(link_plain MODULE plain.c)
add_library(link_full MODULE full.c)
set(plain $<TARGET_FILE:link_plain>)

foreach(topic IN LISTS conformance_topics)
	foreach(driver example plain)
		set(name link.${driver}.${topic})
		add_device_test(${name} link:${${driver}} $<TARGET_FILE:conformance_${topic}>)
		set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED link_${driver})
		if(NOT topic MATCHES "^(unreliable|multicast|process|cm_address|cm_connect|srq)$")
			set_tests_properties(${name} PROPERTIES LABELS slow)
		endif()
	endforeach()
endforeach()

add_executable(link_table table.c)
target_link_libraries(link_table PRIVATE harness)
add_device_test(link.table link:$<TARGET_FILE:link_full> $<TARGET_FILE:link_table>)
target_compile_definitions(link_table PRIVATE DRIVER="$<TARGET_FILE:link_full>")

# These start shells and other system programs, which not every sanitizer can be preloaded into.
if(NOT SANITIZE STREQUAL thread)
	add_test(NAME link.command COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/command ${PROJECT_BINARY_DIR})
	add_isolated_test(link.hosts
		${CMAKE_CURRENT_SOURCE_DIR}/hosts ${PROJECT_BINARY_DIR} ${plain})
endif()
