if(NOT SANITIZE)
	foreach(way IN ITEMS tree tarball deb)
		add_test(NAME install.${way}
			COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR} ${way})
	endforeach()
endif()
