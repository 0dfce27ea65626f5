# A project of its own, which uses an installed ringloader.
cmake_minimum_required(VERSION 3.24)
project(ringloader_examples CXX)

if(NOT TARGET ringloader::torch)
  find_package(ringloader REQUIRED COMPONENTS torch)
endif()

foreach(example train_digits train_photos)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE ringloader::torch)
endforeach()
