# One program a topic, linked against the system's libraries and run on every device.
file(GLOB sources CONFIGURE_DEPENDS harness/*.c)
add_library(harness STATIC ${sources})
target_include_directories(harness PUBLIC .)
target_link_libraries(harness PUBLIC ${CMOCKA} ibverbs rdmacm pthread)
# SETUP() overrides defaults, and the tables leave out what is zero.
target_compile_options(harness PUBLIC -Wno-override-init -Wno-missing-field-initializers)

foreach(topic IN LISTS conformance_topics)
	add_executable(conformance_${topic} ${topic}.c)
	set_target_properties(conformance_${topic} PROPERTIES OUTPUT_NAME ${topic})
	target_link_libraries(conformance_${topic} PRIVATE harness)
	foreach(device ib iwarp roce)
		add_device_test(conformance.${device}.${topic} ${device} $<TARGET_FILE:conformance_${topic}>)
	endforeach()
endforeach()
