# One program holds every target and the whole library. With SANITIZE=fuzzer it is libFuzzer's.
find_library(JANSSON jansson REQUIRED)

set(src ${PROJECT_SOURCE_DIR}/src)
file(GLOB targets CONFIGURE_DEPENDS targets/*.c)
file(GLOB sources CONFIGURE_DEPENDS *.c ${src}/abi/ibverbs/*.c ${src}/abi/rdmacm/*.c)
if(SANITIZE STREQUAL fuzzer)
	list(FILTER sources EXCLUDE REGEX /seeded.c$)
	set(engine -fsanitize=fuzzer)
else()
	list(FILTER sources EXCLUDE REGEX /libfuzzer.c$)
endif()

add_executable(fuzz ${sources} ${targets} $<TARGET_OBJECTS:vb_objects>
	${src}/cli/check/suppressions.c ${src}/cli/json/text.c ${src}/cli/util.c)
add_dependencies(fuzz vb_build_id)
target_include_directories(fuzz PRIVATE . ${PROJECT_BINARY_DIR}/src)
target_link_libraries(fuzz PRIVATE ${JANSSON})
target_link_options(fuzz PRIVATE ${engine} LINKER:--wrap=clock_gettime $<$<BOOL:${lto}>:-flto=auto>)

foreach(source IN LISTS targets)
	cmake_path(GET source STEM name)
	add_test(NAME fuzz.${name} COMMAND ${PROJECT_SOURCE_DIR}/tools/isolate
		env -u VERBENA_CHAOS FUZZ_TARGET=${name} $<TARGET_FILE:fuzz>)
	set_tests_properties(fuzz.${name} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
