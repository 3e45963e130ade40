cmake_minimum_required(VERSION 3.22)
project(Verbena VERSION 0.1.0 LANGUAGES C)

option(BUILD_TESTING "Build the tests, which need cmocka" OFF)
option(WERROR "Treat warnings as errors" OFF)
set(SANITIZE "" CACHE STRING "address (with undefined behaviour), thread, or empty")
set(PEERS "" CACHE PATH "A prefix with a newer rdma-core, for the tests to use if it exists")

set(CMAKE_C_STANDARD 17)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_INSTALL_ALL_DEPENDENCY ON)

add_compile_definitions(_GNU_SOURCE VB_VERSION="${PROJECT_VERSION}")
include_directories(src include)
add_compile_options(-O2 -g -Wall -Wextra -Wno-unused-parameter -Wshadow -Wformat=2 -Wundef
	-Wstrict-prototypes -Wmissing-prototypes -Wwrite-strings -Wvla)
if(WERROR)
	add_compile_options(-Werror)
endif()

# Before the sanitizers, which these do without.
add_subdirectory(tools)

if(SANITIZE STREQUAL "address")
	set(sanitizer_flags -fsanitize=address,undefined -fno-sanitize-recover=all)
	set(sanitizer_library libasan.so)
elseif(SANITIZE STREQUAL "thread")
	# GCC warns of every fence, because ThreadSanitizer does not model them.
	set(sanitizer_flags -fsanitize=thread -Wno-tsan)
	set(sanitizer_library libtsan.so)
elseif(SANITIZE STREQUAL "fuzzer")
	# For `make fuzz`, which builds one program, with clang. Only GCC defines the macro itself.
	set(sanitizer_flags -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all)
	set(sanitizer_library libasan.so)
	add_compile_definitions(__SANITIZE_ADDRESS__)
elseif(SANITIZE)
	message(FATAL_ERROR "SANITIZE is '${SANITIZE}'; the choices are address and thread")
endif()
if(SANITIZE)
	add_compile_options(${sanitizer_flags} -fno-omit-frame-pointer)
	add_link_options(${sanitizer_flags})
	execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=${sanitizer_library}
		OUTPUT_VARIABLE SANITIZER_RUNTIME OUTPUT_STRIP_TRAILING_WHITESPACE)
	file(REAL_PATH ${SANITIZER_RUNTIME} SANITIZER_RUNTIME)
endif()

add_subdirectory(src)
add_subdirectory(examples)
add_subdirectory(bench)
add_subdirectory(packaging)

if(BUILD_TESTING)
	enable_testing()
	add_subdirectory(tests)
endif()
