if(NOT CMAKE_CROSSCOMPILING)
  set(interpreter Interpreter)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS ${interpreter} Development.Module)
find_package(pybind11 2.13 CONFIG REQUIRED)

pybind11_add_module(_core NO_EXTRAS
  src/batch_memory.cpp
  src/bind_batches.cpp
  src/bind_cache.cpp
  src/bind_clocks.cpp
  src/bind_diagnosis.cpp
  src/bind_disk.cpp
  src/bind_draws.cpp
  src/bind_edits.cpp
  src/bind_history.cpp
  src/bind_images.cpp
  src/bind_packed_job.cpp
  src/bind_segments.cpp
  src/bind_supervisor.cpp
  src/bind_walk.cpp
  src/bind_worker_loop.cpp
  src/bind_workers.cpp
  src/collate.cpp
  src/decode.cpp
  src/encode.cpp
  src/fetch.cpp
  src/module.cpp
  src/pinning.cpp
  src/torch_api.cpp)
target_link_libraries(_core PRIVATE ringloader::loader)
ringloader_warn(_core)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  ringloader_embed_runtime(_core)
endif()

if(SKBUILD)
  install(TARGETS _core DESTINATION ringloader)
else()
  # With python/ on the path, the package runs from the checkout.
  set_target_properties(_core PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY $<1:${CMAKE_CURRENT_SOURCE_DIR}/ringloader>)
endif()
