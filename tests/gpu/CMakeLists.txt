if(TARGET torch_cuda)
  add_executable(torch_pinning torch_pinning.cpp)
  target_link_libraries(torch_pinning PRIVATE ringloader::torch)
endif()
