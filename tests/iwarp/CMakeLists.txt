# What only the iwarp device promises: its bytes on the wire, and how it differs from InfiniBand.
find_library(ISAL isal REQUIRED)
find_library(PCAP pcap REQUIRED)

set(wire ${PROJECT_SOURCE_DIR}/src/wire)
add_library(iwarp_codecs STATIC ${wire}/crc.c ${wire}/mpa.c ${wire}/rdmap.c)
target_link_libraries(iwarp_codecs PUBLIC harness ${ISAL})

add_executable(iwarp_codec codec.c)
target_link_libraries(iwarp_codec PRIVATE iwarp_codecs ${PCAP})
add_test(NAME iwarp.codec COMMAND iwarp_codec WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/captures)

foreach(topic bad_input behaviour handshake stream)
	add_executable(iwarp_${topic} ${topic}.c mock.c)
	target_link_libraries(iwarp_${topic} PRIVATE iwarp_codecs)
	add_device_test(iwarp.${topic} iwarp $<TARGET_FILE:iwarp_${topic}>)
endforeach()
add_device_test(iwarp.handshake_on_interface iwarp
	env VERBENA_DEVICE=iwarp:lo $<TARGET_FILE:iwarp_handshake> wildcard_*)

add_executable(iwarp_ports ports.c)
target_link_libraries(iwarp_ports PRIVATE iwarp_codecs)
set(isolated ON)
add_device_test(iwarp.ports iwarp $<TARGET_FILE:iwarp_ports>)
unset(isolated)

# With a CRC, payloads take another way into the socket.
foreach(topic transfer model unmapped)
	add_device_test(iwarp.crc.${topic} iwarp env VERBENA_MPA=crc $<TARGET_FILE:conformance_${topic}>)
endforeach()

add_test(NAME iwarp.namespaces COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/namespaces ${PROJECT_BINARY_DIR})
set_tests_properties(iwarp.namespaces PROPERTIES SKIP_RETURN_CODE 77)

# The programs that use rdma_cm, as perftest does with -R.
foreach(command ibv_devices rping "rping -P" ucmatose rdma_server
		"ib_send_lat -R -e" "ib_write_lat -R" "ib_read_lat -R"
		"ib_send_bw -R" "ib_write_bw -R -b -q4" "ib_read_bw -R -b" "ib_atomic_bw -R")
	string(REPLACE " " "" name ${command})
	separate_arguments(command)
	add_test(NAME programs.iwarp.system.${name} COMMAND
		${PROJECT_SOURCE_DIR}/tests/programs/run ${PROJECT_BINARY_DIR} iwarp system ${command})
endforeach()
