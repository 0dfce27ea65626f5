// The cache on disk, and the files that a load opens.
#include <fcntl.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <filesystem>
#include <string_view>

#include "decode.hpp"
#include "encode.hpp"
#include "python.hpp"
#include "ringloader/cache/disk_store.hpp"
#include "ringloader/cache/sources.hpp"

namespace ringloader::python {
namespace {

using engine::Directory;
using engine::DiskStore;
using engine::SourceWatch;

// An import lists folders that change for reasons of their own, and a warning reads source code.
bool is_opened_for_python_itself() {
  PyObject* const globals = PyEval_GetGlobals();
  PyObject* const name = globals != nullptr ? PyDict_GetItemString(globals, "__name__") : nullptr;
  if (name == nullptr || !PyUnicode_Check(name)) return false;
  const auto module = py::handle(name).cast<std::string_view>();
  return module.starts_with("importlib.") || module.starts_with("_frozen_importlib") ||
         module == "zipimport" || module == "tokenize";
}

// Null for what is no path, such as a descriptor.
py::object encoded_path(PyObject* path) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(path, static_cast<void*>(&encoded)) == 0) PyErr_Clear();
  return py::reinterpret_steal<py::object>(encoded);
}

void note_if_file(const std::string& name) {
  const bool is_there = ipc::stamp_of(name).value_or(ipc::FileStamp()).size >= 0;
  if (is_there ? !ipc::is_folder(name) : name.find_first_of("/\\") != std::string::npos) {
    SourceWatch::note(name.c_str(), ipc::FileUse::kUpdate);
  }
}

// A child, such as ffmpeg, opens the files that its arguments name. An argument may be an option
// with a value, or a command for a shell.
void note_files_among(PyObject* arguments) {
  if (PyList_Check(arguments) || PyTuple_Check(arguments)) {
    for (const py::handle argument : py::handle(arguments)) note_files_among(argument.ptr());
    return;
  }
  const py::object path = encoded_path(arguments);
  if (!path) return;
  const std::string text = PyBytes_AS_STRING(path.ptr());
  note_if_file(text);
  for (std::size_t at = 0; at < text.size();) {
    const bool is_quoted = text[at] == '"' || text[at] == '\'';
    const std::size_t end =
        is_quoted ? text.find(text[at], at + 1) : text.find_first_of(" \t\n=<>|;&()\"'", at);
    const std::size_t start = at + (is_quoted ? 1 : 0);
    if (end != start && (start > 0 || end != std::string::npos)) {
      note_if_file(text.substr(start, end - start));
    }
    if (end == std::string::npos) break;
    at = !is_quoted && (text[end] == '"' || text[end] == '\'') ? end : end + 1;
  }
}

int note_audited_open(const char* event, PyObject* arguments, void* /*unused*/) {
  if (!SourceWatch::is_any_active()) return 0;
  const std::string_view name = event;
  if (name == "subprocess.Popen" && PyTuple_GET_SIZE(arguments) > 1) {
    note_files_among(PyTuple_GET_ITEM(arguments, 1));
  }
  if (name == "os.system") note_files_among(arguments);
  const bool is_file = name == "open";
  if (!is_file && name != "os.listdir" && name != "os.scandir") return 0;
  if (PyTuple_GET_SIZE(arguments) < (is_file ? 3 : 1) || is_opened_for_python_itself()) return 0;
  const py::object path = encoded_path(PyTuple_GET_ITEM(arguments, 0));
  if (!path) return 0;
  const auto flags = is_file ? small_int(PyTuple_GET_ITEM(arguments, 2)).value_or(0) : 0;
  const bool replaces = (flags & (O_WRONLY | O_TRUNC | O_EXCL)) != 0;
  const ipc::FileUse use = (flags & O_RDWR) != 0 ? ipc::FileUse::kUpdate : ipc::FileUse::kRead;
  SourceWatch::note(PyBytes_AS_STRING(path.ptr()), replaces ? ipc::FileUse::kReplace : use);
  return 0;
}

// An import tests for each folder of sys.path, which may have a temporary one, as torch 2.6 adds.
void stop_watch(SourceWatch& watch) {
  watch.stop();
  PyObject* const folders = PySys_GetObject("path");
  if (folders == nullptr || !PyList_Check(folders)) return;
  for (const py::handle folder : py::handle(folders)) {
    if (const py::object path = encoded_path(folder.ptr())) {
      watch.forget_folder(PyBytes_AS_STRING(path.ptr()));
    }
  }
}

py::dict to_dict(const std::map<std::string, engine::Bytes>& by_name) {
  py::dict sources;
  for (const auto& [name, source] : by_name) sources[py::bytes(name)] = to_bytes(source);
  return sources;
}

void bind_sources(py::module_& module) {
  py::class_<SourceWatch>(module, "SourceWatch")
      .def(py::init([] {
        static constinit bool is_hooked = false;  // The GIL guards it.
        if (!std::exchange(is_hooked, true) &&
            PySys_AddAuditHook(note_audited_open, nullptr) != 0) {
          throw py::error_already_set();
        }
        return std::make_unique<SourceWatch>();
      }))
      .def("stop", &stop_watch)
      .def("sources", [](const SourceWatch& watch,
                         std::int64_t place) { return to_bytes(watch.sources(place)); })
      .def("held_sources", [](const SourceWatch& watch) { return to_dict(watch.held_sources()); })
      .def_static("note_held", &SourceWatch::note_held)
      .def_static("work_on", &SourceWatch::work_on)
      .def_static("observe_libraries", [] {
        // The audit hook sees what Python opens, and knows why it does.
        static const ipc::FileObserver observer{
            .by_name = SourceWatch::note,
            .by_descriptor = SourceWatch::note_read,
            .hides_opens = reinterpret_cast<const void*>(&PySys_AddAuditHook),
            .ignored = reinterpret_cast<const void*>(&note_audited_open)};
        bool is_any_new = false;
        without_gil([&] { is_any_new = ipc::observe_library_opens(observer); });
        return is_any_new;
      });
  module.def("files_among", [](const py::bytes& sources) {
    return to_dict(engine::files_among(bytes_in(sources)));
  });
  module.def("sources_are_unchanged", [](const py::bytes& sources) {
    return engine::sources_are_unchanged(bytes_in(sources));
  });
}

bool write_to_disk(DiskStore& store, std::uint64_t index, const Encoded& sample,
                   const py::bytes& sources, const std::vector<py::bytes>& kept) {
  std::vector<engine::ByteSpan> kept_sources;
  kept_sources.reserve(kept.size());
  for (const py::bytes& one : kept) kept_sources.push_back(bytes_in(one));
  const engine::ByteSpan own = bytes_in(sources);
  bool is_written = false;
  without_gil([&] { is_written = store.write(index, sample.draft, own, kept_sources); });
  return is_written;
}

// For each digest: its title, records, bytes and last use.
py::list list_directory(const std::filesystem::path& path) {
  const Directory directory(path);
  py::list rows;
  for (const std::string& digest : directory.digests()) {
    const Directory::Size size = directory.size(digest);
    const py::bytes title(DiskStore::title_of(directory, digest).value_or(""));
    rows.append(
        py::make_tuple(digest, title, size.records, size.bytes, directory.last_use(digest)));
  }
  return rows;
}

}  // namespace

void bind_disk(py::module_& module) {
  bind_sources(module);
  module.def("list_cache_directory", &list_directory);
  module.def("clear_cache_directory",
             [](const std::filesystem::path& path) { Directory(path).clear(); });
  module.def("prepare_cache_directory",
             [](const std::filesystem::path& path) { Directory(path).create(); });

  py::class_<engine::Payload>(module, "DiskRecord")
      .def("decode",
           [](const engine::Payload& sample, py::handle make_image, bool /*pixels_in_place*/) {
             return decode_sample(engine::SampleReader(sample), make_image);
           });
  py::class_<DiskStore>(module, "DiskStore")
      .def(py::init([](std::filesystem::path directory, std::string digest, std::string title,
                       std::optional<std::uint64_t> max_bytes, std::int64_t since) {
        return std::make_unique<DiskStore>(DiskStore::Options{
            std::move(directory), std::move(digest), std::move(title), max_bytes, since});
      }))
      .def("find",
           [](DiskStore& store, std::uint64_t index) {
             std::optional<engine::Payload> sample;
             without_gil([&] { sample = store.find(index); });
             return sample;
           })
      .def("write", &write_to_disk)
      .def("check_kept_sources",
           [](DiskStore& store) { without_gil([&] { store.check_kept_sources(); }); })
      .def("trim", [](const DiskStore& store) { without_gil([&] { store.trim(); }); })
      .def("clear", [](DiskStore& store) { without_gil([&] { store.clear(); }); })
      .def("info", [](const DiskStore& store) {
        Directory::Size size;
        std::uint64_t max_bytes = 0;
        without_gil([&] {
          size = store.size();
          max_bytes = store.max_bytes();
        });
        return py::make_tuple(size.records, size.bytes, max_bytes);
      });
}

}  // namespace ringloader::python
