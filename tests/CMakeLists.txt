set(RINGLOADER_CATCH_AMALGAMATED "" CACHE PATH
  "A folder with catch_amalgamated.cpp, for toolchains that have no Catch2 package")
if(RINGLOADER_CATCH_AMALGAMATED)
  add_library(catch2 STATIC ${RINGLOADER_CATCH_AMALGAMATED}/catch_amalgamated.cpp)
  target_include_directories(catch2 SYSTEM PUBLIC ${RINGLOADER_CATCH_AMALGAMATED})
  target_compile_definitions(catch2 PUBLIC CATCH_AMALGAMATED_CUSTOM_MAIN RINGLOADER_AMALGAMATED)
  target_compile_features(catch2 PUBLIC cxx_std_20)
  add_library(Catch2::Catch2 ALIAS catch2)
else()
  find_package(Catch2 3 REQUIRED)
endif()

if(WIN32)
  set(os windows)
else()
  set(os linux)
endif()

# It takes the real driver's name, so a test that loads it first has ringloader find it.
add_library(stand_in_driver SHARED support/cuda/devices.cpp support/cuda/driver.cpp)
target_link_libraries(stand_in_driver PRIVATE Threads::Threads)
target_compile_features(stand_in_driver PRIVATE cxx_std_20)
set_target_properties(stand_in_driver PROPERTIES WINDOWS_EXPORT_ALL_SYMBOLS ON)
if(WIN32)
  set_target_properties(stand_in_driver PROPERTIES PREFIX "" OUTPUT_NAME nvcuda)
else()
  set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
endif()

add_library(test_support OBJECT support/main.cpp support/${os}.cpp)
target_link_libraries(test_support PUBLIC ringloader::loader Catch2::Catch2)
target_include_directories(test_support PUBLIC .)
if(CMAKE_CROSSCOMPILING_EMULATOR MATCHES qemu)
  target_sources(test_support PRIVATE support/qemu.cpp)
  target_compile_definitions(test_support PUBLIC RINGLOADER_UNDER_QEMU)
  target_link_options(test_support PUBLIC LINKER:--wrap=posix_spawn)
endif()

# Optimising tests would only slow their build.
function(ringloader_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  target_compile_options(${name} PRIVATE $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)
  ringloader_warn(${name})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

ringloader_add_test(ipc_test ipc/memory_test.cpp ipc/process_test.cpp ipc/${os}_test.cpp)
ringloader_add_test(image_test loader/image/image_test.cpp)
target_compile_definitions(image_test PRIVATE JPEG_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/loader/image/jpegs")
ringloader_add_test(loader_test
  loader/batch/batch_test.cpp
  loader/cache/cache_test.cpp
  loader/cache/disk_test.cpp
  loader/diagnosis/diagnosis_test.cpp
  loader/memory/memory_test.cpp
  loader/native/example_cache_test.cpp
  loader/native/fault_test.cpp
  loader/native/folder_test.cpp
  loader/native/loader_test.cpp
  loader/native/resume_test.cpp
  loader/pinning/pinning_test.cpp
  loader/pipeline/scheduler_test.cpp
  loader/supervisor/supervisor_test.cpp
  loader/workers/lifecycle_test.cpp)
if(NOT WIN32 AND NOT CMAKE_CROSSCOMPILING)
  target_sources(loader_test PRIVATE
    loader/native/example_sources_test.cpp
    loader/native/input_log_test.cpp)
endif()
target_compile_definitions(loader_test PRIVATE
  JPEG_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/loader/image/jpegs"
  STAND_IN_DRIVER="$<TARGET_FILE_NAME:stand_in_driver>"
  STAND_IN_DRIVER_PATH="$<TARGET_FILE:stand_in_driver>")
target_include_directories(loader_test PRIVATE ../loader/src)
add_dependencies(loader_test stand_in_driver)

add_executable(forgets_worker_main loader/native/forgets_worker_main.cpp)
target_link_libraries(forgets_worker_main PRIVATE ringloader::loader)
add_test(NAME forgets_worker_main COMMAND forgets_worker_main)
set_tests_properties(forgets_worker_main PROPERTIES TIMEOUT 60
  PASS_REGULAR_EXPRESSION "call ringloader::worker_main\\(\\) first in main")

if(TARGET ringloader::torch)
  ringloader_add_test(torch_test torch/cached_test.cpp torch/data_loader_test.cpp
    torch/training_test.cpp)
  set_target_properties(torch_test PROPERTIES UNITY_BUILD OFF)  # Each file undefines c10's CHECK.
  target_link_libraries(torch_test PRIVATE ringloader::torch)
  target_compile_definitions(torch_test PRIVATE STORED_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/torch/stored")

  # The program that the C++ guide opens with, as a function that a test calls.
  set(guide ${PROJECT_SOURCE_DIR}/docs/cpp.md)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${guide})
  file(READ ${guide} example)
  string(REGEX MATCH "```cpp([^`]*)" example "${example}")
  string(REPLACE "int main()" "inline void run_guide_example()" example "${CMAKE_MATCH_1}")
  file(CONFIGURE OUTPUT guide/guide_example.hpp CONTENT "${example}" @ONLY)
  target_include_directories(torch_test PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/guide)

  add_executable(write_images torch/write_images.cpp)  # A Python test runs it.
  target_link_libraries(write_images PRIVATE ringloader::torch)
  target_compile_options(write_images PRIVATE $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)
endif()
