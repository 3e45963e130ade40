# What only the roce device promises: its packets, its shared port, and getting over loss.
find_library(ISAL isal REQUIRED)
find_library(PCAP pcap REQUIRED)

set(codecs wire/crc.c wire/ib.c wire/mad.c wire/roce.c cm/ib_mad.c)
list(TRANSFORM codecs PREPEND ${PROJECT_SOURCE_DIR}/src/)
add_library(roce_codecs STATIC ${codecs})
target_link_libraries(roce_codecs PUBLIC harness ${ISAL})

add_executable(roce_codec codec.c)
target_link_libraries(roce_codec PRIVATE roce_codecs ${PCAP})
add_test(NAME roce.codec COMMAND roce_codec WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/captures)

foreach(topic bad_input sharing transport)
	add_executable(roce_${topic} ${topic}.c mock.c)
	target_link_libraries(roce_${topic} PRIVATE roce_codecs)
	add_device_test(roce.${topic} roce $<TARGET_FILE:roce_${topic}>)
endforeach()

add_isolated_test(roce.networks ${CMAKE_CURRENT_SOURCE_DIR}/networks ${PROJECT_BINARY_DIR})

foreach(command "ibv_devinfo -v" "ibv_rc_pingpong -e" ibv_xsrq_pingpong "rping -P" ucmatose rdma_server udaddy
		"ib_send_bw -c UD -s 4096" ib_write_lat "ib_write_bw -R -b -q4" "ib_read_bw -b" ib_atomic_bw)
	string(REPLACE " " "" name ${command})
	separate_arguments(command)
	add_isolated_test(programs.roce.system.${name}
		${PROJECT_SOURCE_DIR}/tests/programs/run ${PROJECT_BINARY_DIR} roce system ${command})
endforeach()

# The conformance suite with 5% each of loss, duplication and reordering. `make lossy` runs it all.
set(mangler $<TARGET_FILE:mangle-roce> 5)
foreach(topic IN LISTS conformance_topics)
	add_device_test(roce.lossy.${topic} roce $<TARGET_FILE:conformance_${topic}>)
	if(NOT topic MATCHES "^(model|srq|cm_address)$")
		set_tests_properties(roce.lossy.${topic} PROPERTIES LABELS slow)
	endif()
endforeach()
