add_executable(libtorch_benchmark libtorch.cpp)
target_link_libraries(libtorch_benchmark PRIVATE ringloader::torch)

find_package(JPEG QUIET)
if(JPEG_FOUND)
  target_compile_definitions(libtorch_benchmark PRIVATE WITH_JPEG)
  target_link_libraries(libtorch_benchmark PRIVATE JPEG::JPEG)
endif()
