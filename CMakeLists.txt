cmake_minimum_required(VERSION 3.20...3.31)
project(hotpass LANGUAGES CXX)

option(HOTPASS_PYTHON "Build the Python module hotpass._core" ON)
option(HOTPASS_TESTS "Build hotpass_tests, the core's GoogleTest program" OFF)
option(HOTPASS_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
# -O3 makes the compiler slower to build and no faster to run.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(HOTPASS_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

# With CMAKE_UNITY_BUILD, each folder is one translation unit.
function(group_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(ABSOLUTE_PATH folder)
    cmake_path(RELATIVE_PATH folder)
    string(MAKE_C_IDENTIFIER "${folder}" name)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name})
  endforeach()
endfunction()

# --- The core ---

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
list(REMOVE_ITEM core_sources ${binding_sources})

# `#include "cuda/codegen/prelude.cuh.inc"` is the text of src/cuda/codegen/prelude.cuh as a string literal.
file(GLOB_RECURSE device_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src src/*.cuh)
foreach(header IN LISTS device_headers)
  set(input ${PROJECT_SOURCE_DIR}/src/${header})
  set(output ${PROJECT_BINARY_DIR}/embedded/${header}.inc)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DINPUT=${input} -DOUTPUT=${output}
            -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${input} cmake/embed.cmake
    VERBATIM)
  list(APPEND embedded ${output})
endforeach()
add_custom_target(hotpass_embedded DEPENDS ${embedded})

find_package(Threads REQUIRED)
add_library(hotpass STATIC ${core_sources})
group_by_folder(hotpass)
add_dependencies(hotpass hotpass_embedded)
target_include_directories(hotpass PUBLIC src ${PROJECT_BINARY_DIR}/embedded)
target_link_libraries(hotpass PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Designated initializers leave fields out on purpose.
target_compile_options(hotpass PUBLIC -Wall -Wextra -Wno-missing-field-initializers)
target_precompile_headers(
  hotpass PRIVATE
  <algorithm> <array> <charconv> <cmath> <cstdint> <functional> <map> <memory> <mutex> <numeric>
  <optional> <ranges> <set> <span> <stdexcept> <string> <string_view> <unordered_map>
  <unordered_set> <variant> <vector>)

# --- The Python module ---

if(HOTPASS_PYTHON)
  if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.26)
    set(stable_abi OPTIONAL_COMPONENTS Development.SABIModule)
  endif()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${stable_abi})
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)

  nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${binding_sources})
  group_by_folder(_core)
  target_link_libraries(_core PRIVATE hotpass)
  target_link_options(_core PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
  install(TARGETS _core LIBRARY DESTINATION hotpass)
endif()

# --- The core's tests ---

if(HOTPASS_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(hotpass_tests ${test_sources})
  group_by_folder(hotpass_tests)
  target_link_libraries(hotpass_tests PRIVATE hotpass GTest::gtest_main)
  target_precompile_headers(hotpass_tests PRIVATE <gtest/gtest.h>)
endif()
