foreach(fuzzer decoder_fuzzer image_fuzzer)
  add_executable(${fuzzer} ${fuzzer}.cpp)
  target_include_directories(${fuzzer} PRIVATE ..)
  target_link_libraries(${fuzzer} PRIVATE ringloader::loader)
  target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
endforeach()

# Unoptimised, the kernels would get through only a few hundred inputs a second.
target_compile_options(ringloader_image PRIVATE -O2)
target_compile_options(image_fuzzer PRIVATE -O2)
