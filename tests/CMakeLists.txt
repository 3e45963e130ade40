find_library(CMOCKA cmocka REQUIRED)
include(functions.cmake)

file(GLOB conformance_topics CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/conformance
	conformance/*.c)
list(TRANSFORM conformance_topics REPLACE "\\.c$" "")

# From an archive, each test links and optimises only the objects that it uses.
get_target_property(lto vb_objects INTERPROCEDURAL_OPTIMIZATION)
add_library(vb_archive STATIC $<TARGET_OBJECTS:vb_objects>)
set_target_properties(vb_archive PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${lto})

file(GLOB unit_tests CONFIGURE_DEPENDS unit/*.c)
foreach(source IN LISTS unit_tests)
	cmake_path(GET source STEM name)
	add_executable(unit_${name} ${source})
	target_link_libraries(unit_${name} PRIVATE vb_archive ${CMOCKA})
	set_target_properties(unit_${name} PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${lto})
	add_test(NAME unit.${name} COMMAND unit_${name})
endforeach()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
# The others use its harness.
list(PREPEND suites ${CMAKE_CURRENT_SOURCE_DIR}/conformance/CMakeLists.txt)
list(REMOVE_DUPLICATES suites)
foreach(suite IN LISTS suites)
	cmake_path(GET suite PARENT_PATH folder)
	add_subdirectory(${folder})
endforeach()
