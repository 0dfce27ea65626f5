// Python values as the requests that go to workers, and back.
#pragma once

#include "decode.hpp"
#include "encode.hpp"
#include "ringloader/workers/parent/worker.hpp"

namespace ringloader::python {

inline engine::Request to_request(py::handle value) {
  return std::make_shared<const engine::Bytes>(
      engine::flatten(encode(value, Sharing::kCopy).draft));
}

inline py::object from_request(const engine::Request& request) {
  return request ? decode(engine::unflatten(*request)) : py::none();
}

}  // namespace ringloader::python
