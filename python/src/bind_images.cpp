#include <pybind11/stl.h>

#include <utility>

#include "python.hpp"
#include "ringloader/image/transform.hpp"

namespace ringloader::python {
namespace {

using image::Shape;
using image::Step;

// An image for the steps to begin with, and what keeps its memory alive.
template <typename Image>
struct ImageSource {
  Image image;
  py::object owner;
};

using PixelsSource = ImageSource<image::Pixels>;
using JpegSource = ImageSource<image::Jpeg>;

Shape shape_of(const PixelsSource& source) {
  return source.image.shape;
}

Shape shape_of(const JpegSource& source) {
  return source.image.shape();
}

// A memoryview keeps its object from being resized or closed.
std::pair<py::object, const Py_buffer*> view_bytes(py::handle object) {
  py::object view = checked(PyMemoryView_FromObject(object.ptr()));
  const Py_buffer* buffer = PyMemoryView_GET_BUFFER(view.ptr());
  return {std::move(view), buffer};
}

image::Pixels packed_pixels(const void* data, std::int64_t size, Shape shape) {
  const std::int64_t count = std::int64_t{shape.height} * shape.width;
  if (size != count * shape.channels && (shape.channels != 3 || size != count * 4)) {
    throw py::value_error("the buffer's size does not fit the image's");
  }
  const auto pixel_bytes = static_cast<int>(size / count);
  return {static_cast<const std::uint8_t*>(data), shape, pixel_bytes,
          std::ptrdiff_t{shape.width} * pixel_bytes};
}

PixelsSource pixels_in_buffer(py::handle object, int width, int height, int channels) {
  const Shape shape = image::shape_after({channels, height, width}, {});
  auto [view, buffer] = view_bytes(object);
  image::Pixels pixels = packed_pixels(buffer->buf, buffer->len, shape);
  if (PyBuffer_IsContiguous(buffer, 'C') == 0) {
    const int last = buffer->ndim - 1;
    if (last < 1 || last > 2 || buffer->suboffsets != nullptr || buffer->itemsize != 1 ||
        buffer->shape[0] != height || buffer->shape[1] != width ||
        buffer->strides[1] != pixels.pixel_bytes || buffer->strides[last] != 1) {
      throw py::value_error("each row of the image must be in one piece");
    }
    pixels.row_bytes = buffer->strides[0];
  }
  return {pixels, std::move(view)};
}

// The layout is that of Arrow's C data interface.
struct ArrowArray {
  std::int64_t length, null_count, offset, buffer_count, child_count;
  const void** buffers;
  ArrowArray** children;
  ArrowArray* dictionary;
  void (*release)(ArrowArray*);
  void* private_data;
};

// Pillow gives a grey image as an array of bytes, and a coloured one as lists of four.
PixelsSource pixels_in_arrow(const py::object& capsule, int width, int height, int channels) {
  const Shape shape = image::shape_after({channels, height, width}, {});
  const auto* array = static_cast<ArrowArray*>(PyCapsule_GetPointer(capsule.ptr(), "arrow_array"));
  if (array == nullptr) throw py::error_already_set();
  const auto is_plain = [](const ArrowArray& part, int buffers, int children) {
    return part.release != nullptr && part.offset == 0 && part.buffer_count == buffers &&
           part.child_count == children;
  };
  if (channels == 3 && is_plain(*array, 1, 1)) array = array->children[0];
  if (!is_plain(*array, 2, 0) || array->buffers[1] == nullptr) {
    throw py::value_error("the Arrow array does not hold an image's bytes");
  }
  return {packed_pixels(array->buffers[1], array->length, shape), capsule};
}

PixelsSource pixels_in(const py::object& pixels, int width, int height, int channels) {
  return PyCapsule_CheckExact(pixels.ptr()) ? pixels_in_arrow(pixels, width, height, channels)
                                            : pixels_in_buffer(pixels, width, height, channels);
}

// Pillow's own copy of the library is best, since it is loaded and gives Pillow's pixels.
const std::optional<std::string>& jpeg_library() {
  static constinit const std::optional<std::string>* loaded = nullptr;
  if (loaded != nullptr) return *loaded;
  const py::object pillow = py::module_::import("sys").attr("modules").attr("get")("PIL._imaging");
  const py::object file = py::getattr(pillow, "__file__", py::str());
  loaded = &image::load_jpeg_library(py::bytes(checked(PyUnicode_EncodeFSDefault(file.ptr()))));
  return *loaded;
}

std::optional<JpegSource> open_jpeg(const py::bytes& file) {
  if (!jpeg_library()) return std::nullopt;
  const std::string_view bytes = file;
  auto jpeg =
      image::Jpeg::open({reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()});
  if (!jpeg) return std::nullopt;
  return JpegSource{std::move(*jpeg), file};
}

// A step's tuple begins with the place of its type in image::Step.
template <typename Kind>
constexpr int kStepCode = static_cast<int>(Step(Kind{}).index());

// The items of a step's tuple that follow its code.
template <typename... Items>
std::tuple<Items...> items_of(const py::tuple& step) {
  if (step.size() != 1 + sizeof...(Items)) {
    throw py::value_error("an image step has the wrong number of items");
  }
  return [&]<std::size_t... kAt>(std::index_sequence<kAt...>) {
    return std::tuple(step[1 + kAt].template cast<Items>()...);
  }(std::index_sequence_for<Items...>{});
}

Step step_from(const py::tuple& step) {
  using namespace image;
  using std::uint8_t;
  switch (step.empty() ? -1 : step[0].cast<int>()) {
    case kStepCode<Crop>: {
      const auto [left, top, width, height] = items_of<int, int, int, int>(step);
      return Crop{{left, top, width, height}};
    }
    case kStepCode<Pad>: {
      const auto [left, top, right, bottom, mode, red, green, blue] =
          items_of<int, int, int, int, int, uint8_t, uint8_t, uint8_t>(step);
      return Pad{left, top, right, bottom, static_cast<PadMode>(mode), {red, green, blue}};
    }
    case kStepCode<Resize>: {
      const auto [width, height, filter, vertical_first] = items_of<int, int, int, bool>(step);
      return Resize{width, height, static_cast<Filter>(filter), vertical_first};
    }
    case kStepCode<FlipLeftRight>:
      return FlipLeftRight{};
    case kStepCode<FlipTopBottom>:
      return FlipTopBottom{};
    case kStepCode<Brightness>:
      return Brightness{std::get<0>(items_of<float>(step))};
    case kStepCode<Contrast>:
      return Contrast{std::get<0>(items_of<float>(step))};
    case kStepCode<Saturation>:
      return Saturation{std::get<0>(items_of<float>(step))};
    case kStepCode<Hue>:
      return Hue{std::get<0>(items_of<uint8_t>(step))};
    case kStepCode<Grayscale>:
      return Grayscale{std::get<0>(items_of<int>(step))};
    default:
      throw py::value_error("there is no such image step");
  }
}

std::vector<Step> steps_from(const py::list& tuples) {
  std::vector<Step> steps;
  steps.reserve(tuples.size());
  try {
    for (const py::handle step : tuples) steps.push_back(step_from(step.cast<py::tuple>()));
  } catch (const py::cast_error&) {
    throw py::value_error("an item of an image step has the wrong type, or is out of range");
  }
  return steps;
}

bool run_steps(PixelsSource& source, std::span<const Step> steps, const image::Target& target) {
  // Below this the work takes a few microseconds, and winning the GIL back can take thousands.
  constexpr std::size_t kSmall = std::size_t{64} * 64;
  const Shape shape = source.image.shape;
  const auto work = [&] { image::transform(source.image, steps, target); };
  const bool is_small = static_cast<std::size_t>(shape.height) * shape.width <= kSmall &&
                        target.memory.size() <= kSmall * 3 * sizeof(float);
  is_small ? work() : without_gil(work);
  return true;
}

bool run_steps(JpegSource& source, std::span<const Step> steps, const image::Target& target) {
  bool decoded = false;
  without_gil([&] { decoded = image::transform(source.image, steps, target); });
  return decoded;
}

// Steps that many images of one size go through. Each call then has little left to convert.
class PreparedSteps {
 public:
  PreparedSteps(int width, int height, int channels, const py::list& steps, const py::object& table,
                bool channels_last, std::size_t size)
      : shape_{channels, height, width},
        steps_(steps_from(steps)),
        table_owner_(table),
        table_(&table.cast<const image::Table&>()),
        channels_last_(channels_last),
        size_(size) {}

  void write(const py::object& pixels, std::uintptr_t address) const {
    PixelsSource source = pixels_in(pixels, shape_.width, shape_.height, shape_.channels);
    run_steps(source, steps_,
              {{reinterpret_cast<std::byte*>(address), size_}, table_, channels_last_});
  }

 private:
  Shape shape_;
  std::vector<Step> steps_;
  py::object table_owner_;
  const image::Table* table_;
  bool channels_last_;
  std::size_t size_;
};

template <typename Source>
py::class_<Source> bind_source(py::module_& module, const char* name) {
  module.def("image_to_bytes", [](Source& source, const py::list& tuples) -> py::object {
    const std::vector<Step> steps = steps_from(tuples);
    const Shape shape = image::shape_after(shape_of(source), steps);
    const Py_ssize_t size = Py_ssize_t{shape.channels} * shape.height * shape.width;
    py::object bytes = checked(PyBytes_FromStringAndSize(nullptr, size));
    const std::span memory(reinterpret_cast<std::byte*>(PyBytes_AS_STRING(bytes.ptr())), size);
    if (!run_steps(source, steps, {memory, nullptr, true})) return py::none();
    return bytes;
  });
  module.def("image_into", [](Source& source, const py::list& steps, const py::object& table,
                              bool channels_last, std::uintptr_t address, std::size_t size) {
    return run_steps(source, steps_from(steps),
                     {{reinterpret_cast<std::byte*>(address), size},
                      table.is_none() ? nullptr : table.cast<const image::Table*>(),
                      channels_last});
  });
  return py::class_<Source>(module, name)
      .def_property_readonly("channels", [](const Source& self) { return shape_of(self).channels; })
      .def_property_readonly("height", [](const Source& self) { return shape_of(self).height; })
      .def_property_readonly("width", [](const Source& self) { return shape_of(self).width; });
}

void bind_step_codes(py::module_& module) {
  using namespace image;
  module.attr("CROP") = kStepCode<Crop>;
  module.attr("PAD") = kStepCode<Pad>;
  module.attr("RESIZE") = kStepCode<Resize>;
  module.attr("FLIP_LEFT_RIGHT") = kStepCode<FlipLeftRight>;
  module.attr("FLIP_TOP_BOTTOM") = kStepCode<FlipTopBottom>;
  module.attr("BRIGHTNESS") = kStepCode<Brightness>;
  module.attr("CONTRAST") = kStepCode<Contrast>;
  module.attr("SATURATION") = kStepCode<Saturation>;
  module.attr("HUE") = kStepCode<Hue>;
  module.attr("GRAYSCALE") = kStepCode<Grayscale>;
  module.attr("PAD_CONSTANT") = static_cast<int>(PadMode::kConstant);
  module.attr("PAD_EDGE") = static_cast<int>(PadMode::kEdge);
  module.attr("PAD_REFLECT") = static_cast<int>(PadMode::kReflect);
  module.attr("PAD_SYMMETRIC") = static_cast<int>(PadMode::kSymmetric);
}

}  // namespace

void bind_images(py::module_& module) {
  bind_step_codes(module);
  py::class_<image::Table>(module, "ImageTable")
      .def(py::init([](py::handle elements, int channels) {
        const auto [view, buffer] = view_bytes(elements);
        if (PyBuffer_IsContiguous(buffer, 'C') == 0)
          throw py::value_error("a table must be in one piece");
        return image::Table(
            {static_cast<const std::byte*>(buffer->buf), static_cast<std::size_t>(buffer->len)},
            channels);
      }));
  bind_source<PixelsSource>(module, "Pixels").def(py::init(&pixels_in));
  py::class_<PreparedSteps>(module, "PreparedSteps")
      .def(py::init<int, int, int, const py::list&, const py::object&, bool, std::size_t>())
      .def("write", &PreparedSteps::write);
  bind_source<JpegSource>(module, "Jpeg")
      .def_static("open", &open_jpeg)
      .def_property_readonly("has_metadata",
                             [](const JpegSource& self) { return self.image.has_metadata(); })
      .def("decode_only", [](JpegSource& self, int left, int top, int width, int height) {
        return self.image.decode({left, top, width, height}, [](const image::Pixels&) {});
      });
  module.def("jpeg_library", []() -> py::object {
    const auto& file = jpeg_library();
    return file ? checked(PyUnicode_DecodeFSDefault(file->c_str())) : py::none();
  });
  module.def("image_kernels", &image::kernels_name);
  module.def("use_portable_image_kernels", &image::use_portable_kernels);
}

}  // namespace ringloader::python
