ringloader_add_library(torch
  src/images.cpp src/row_loan.cpp src/runtime.cpp src/state.cpp src/tensors.cpp)
target_link_libraries(ringloader_torch PUBLIC ringloader::loader torch)
