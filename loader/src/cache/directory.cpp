#include "ringloader/cache/directory.hpp"

#include <algorithm>
#include <chrono>
#include <string_view>
#include <system_error>

#include "ringloader/cache/checksum.hpp"
#include "ringloader/memory/range_set.hpp"

namespace ringloader::engine {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kDiskBlock = 4096;
constexpr std::uint64_t kRecordsInGroup = 4096;
constexpr std::string_view kRecordSuffix = ".record";

std::int64_t nanoseconds_now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

bool is_before(std::int64_t file_time, std::int64_t time) {
  return file_time + ipc::rounding_of(file_time) < time;
}

std::uint64_t room_of(const fs::path& file) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(file, error);
  return error ? 0 : round_up(size, kDiskBlock);
}

bool is_number_text(std::string_view name) {
  return !name.empty() && name.find_first_not_of("0123456789") == std::string_view::npos;
}

bool is_digest_text(std::string_view name) {
  return name.size() == 32 && name.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_record_name(std::string_view name) {
  return name.ends_with(kRecordSuffix) &&
         is_number_text(name.substr(0, name.size() - kRecordSuffix.size()));
}

// Links are not followed. Another process may be deleting the folder.
std::vector<fs::path> entries_of(const fs::path& folder, fs::file_type type,
                                 bool (*is_ours)(std::string_view)) {
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); !error && at != fs::directory_iterator();
       at.increment(error)) {
    std::error_code ignored;
    if (is_ours(ipc::name_of(at->path().filename())) &&
        at->symlink_status(ignored).type() == type) {
      found.push_back(at->path());
    }
  }
  return found;
}

void remove_if_possible(const fs::path& file_or_empty_folder) {
  std::error_code ignored;
  fs::remove(file_or_empty_folder, ignored);
}

void create_with_parents(const fs::path& folder) {
  if (fs::is_directory(folder)) return;
  if (folder.has_relative_path()) create_with_parents(folder.parent_path());
  ipc::create_private_folder(folder);
}

ipc::File open_usage_file(const Directory& directory, const fs::path& path) {
  if (!fs::exists(path)) directory.create();
  return ipc::File::open_to_write(path);
}

}  // namespace

void Directory::create() const {
  for (const fs::path& folder : {root_.parent_path(), root_}) {
    create_with_parents(folder);
    if (!fs::is_directory(folder)) {
      throw std::system_error(std::make_error_code(std::errc::not_a_directory),
                              "ringloader cannot keep a cache in " + ipc::name_of(folder));
    }
    if (ipc::others_can_write(folder)) {
      throw std::system_error(
          std::make_error_code(std::errc::permission_denied),
          "ringloader will not keep a cache in " + ipc::name_of(folder) +
              ", because other users can write to it, and reading a record can run code. Name a "
              "directory that does not exist yet, or make this one private (chmod go-w)");
    }
  }
}

fs::path Directory::record(const std::string& digest, std::uint64_t index) const {
  return root_ / digest / std::to_string(index / kRecordsInGroup) /
         std::to_string(index).append(kRecordSuffix);
}

std::vector<std::string> Directory::digests() const {
  std::vector<std::pair<std::int64_t, std::string>> found;
  for (const fs::path& folder : entries_of(root_, fs::file_type::directory, is_digest_text)) {
    const std::string digest = ipc::name_of(folder.filename());
    found.emplace_back(last_use(digest), digest);
  }
  std::ranges::sort(found);
  std::vector<std::string> digests;
  digests.reserve(found.size());
  for (auto& [time, digest] : found) digests.push_back(std::move(digest));
  return digests;
}

std::int64_t Directory::last_use(const std::string& digest) const {
  return ipc::stamp_of(ipc::name_of(about(digest))).value_or(ipc::FileStamp()).modified;
}

void Directory::each_file(const std::string& digest,
                          const std::function<bool(const fs::path&)>& visit) const {
  for (const fs::path& group :
       entries_of(root_ / digest, fs::file_type::directory, is_number_text)) {
    for (const fs::path& file : entries_of(group, fs::file_type::regular, is_record_name)) {
      if (!visit(file)) return;
    }
  }
  visit(about(digest));
}

Directory::Size Directory::size(const std::string& digest) const {
  Size size;
  each_file(digest, [&](const fs::path& file) {
    size.records += file.has_extension() ? 1 : 0;
    size.bytes += room_of(file);
    return true;
  });
  return size;
}

void Directory::clear() const {
  if (!fs::is_directory(root_)) return;
  {
    Usage usage(*this);
    for (const std::string& digest : digests()) usage.remove_digest(digest);
  }
  remove_if_possible(root_ / "usage");
  if (!fs::is_symlink(root_)) remove_if_possible(root_);
}

Directory::Usage::Usage(const Directory& directory)
    : directory_(directory), file_(open_usage_file(directory, directory.root_ / "usage")) {
  file_.lock();
  const bool is_whole = file_.read(0, std::as_writable_bytes(std::span(&fields_, 1)));
  if (!is_whole || fields_.checksum != checksum_of_fields(fields_)) count();
}

Directory::Usage::~Usage() {
  try {
    save();
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the count stays too high.
  }
  file_.unlock();
}

void Directory::Usage::save() {
  const std::uint64_t sum = checksum_of_fields(fields_);
  if (std::exchange(fields_.checksum, sum) != sum) {
    file_.write(0, std::as_bytes(std::span(&fields_, 1)));
  }
}

// Counting may take a thousandth of the time.
void Directory::Usage::count() {
  const std::int64_t start = nanoseconds_now();
  fields_.bytes = kDiskBlock;
  for (const std::string& digest : directory_.digests()) {
    fields_.bytes += directory_.size(digest).bytes;
  }
  fields_.next_count = start + (1000 * (nanoseconds_now() - start));
}

std::uint64_t Directory::Usage::default_limit() const {
  return (fs::space(directory_.root_).available + fields_.bytes) / 2;
}

bool Directory::Usage::make_room(std::uint64_t size, std::uint64_t limit, const std::string& kept,
                                 std::int64_t time) {
  size = round_up(size, kDiskBlock);
  if (size > limit) return false;
  const std::uint64_t target = limit - size;
  if (fields_.bytes > target && nanoseconds_now() >= fields_.next_count) count();
  if (fields_.bytes <= target) return true;
  for (const std::string& digest : directory_.digests()) {
    if (digest != kept && is_before(directory_.last_use(digest), time)) {
      remove_digest(digest, target);
    }
    if (fields_.bytes <= target) return true;
  }
  return false;
}

ipc::File Directory::Usage::create(const fs::path& path, std::uint64_t size) {
  remove(path);
  create_with_parents(path.parent_path());
  ipc::File file = ipc::File::open_to_write(path);
  try {
    resize(file, size);
  } catch (const std::system_error&) {
    remove_if_possible(path);
    throw;
  }
  return file;
}

void Directory::Usage::resize(const ipc::File& file, std::uint64_t size) {
  const std::uint64_t before = fields_.bytes;
  fields_.bytes += round_up(size, kDiskBlock);
  fields_.bytes -= std::min(fields_.bytes, round_up(file.size(), kDiskBlock));
  try {
    save();
    file.resize(size);
  } catch (const std::system_error&) {
    fields_.bytes = before;
    throw;
  }
}

void Directory::Usage::remove(const fs::path& path) {
  const std::uint64_t room = room_of(path);
  std::error_code ignored;
  if (fs::remove(path, ignored)) fields_.bytes -= std::min(fields_.bytes, room);
}

void Directory::Usage::remove_digest(const std::string& digest, std::uint64_t target) {
  directory_.each_file(digest, [&](const fs::path& file) {
    remove(file);
    return target == 0 || fields_.bytes > target;
  });
  const fs::path folder = directory_.root_ / digest;
  for (const fs::path& group : entries_of(folder, fs::file_type::directory, is_number_text)) {
    remove_if_possible(group);
  }
  if (!fs::is_symlink(folder)) remove_if_possible(folder);
}

}  // namespace ringloader::engine
