#include "ringloader/batch/regions.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "ringloader/batch/decoder.hpp"

namespace ringloader::engine {
namespace {

using Group = std::vector<std::size_t>;

// Views with wider gaps than this allows get narrower ones.
std::size_t most_spanned(std::size_t used) {
  return std::max(std::size_t{1} << 20, times(16, used));
}

// The same elements, in an order in which no stride is negative.
View ascending(View view) {
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    if (view.strides[dim] >= 0) continue;
    view.data += (view.shape[dim] - 1) * view.strides[dim];
    view.strides[dim] = -view.strides[dim];
  }
  return view;
}

// Strides in the same order, with each gap cut to one element. A view stays as contiguous as it
// was, or as far from it, so that operations on it take the same course.
Region narrowed(std::size_t number, const View& view) {
  Group order(view.shape.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::ranges::stable_sort(order, {}, [&](std::size_t dim) { return std::abs(view.strides[dim]); });
  const auto item_size = static_cast<std::int64_t>(view.item_size);
  Dims strides = view.strides;
  std::int64_t old_run = item_size;
  std::int64_t new_run = item_size;
  std::int64_t offset = 0;
  std::int64_t size = item_size;
  for (const std::size_t dim : order) {
    const std::int64_t length = view.shape[dim];
    const std::int64_t stride = view.strides[dim];
    if (length == 1 || stride == 0) continue;
    const std::int64_t step = std::abs(stride) == old_run ? new_run : new_run + item_size;
    strides[dim] = stride > 0 ? step : -step;
    offset += stride > 0 ? 0 : (length - 1) * step;
    size += (length - 1) * step;
    old_run = std::abs(stride) * length;
    new_run = step * length;
  }
  return {nullptr,
          static_cast<std::size_t>(size),
          {{number, static_cast<std::size_t>(offset), std::move(strides)}}};
}

void add_regions(std::span<const View> views, const Group& group, std::vector<Region>& regions) {
  std::vector<View> rising;
  const std::byte* end = nullptr;
  std::size_t used = 0;
  std::size_t alignment = 1;
  for (const std::size_t number : group) {
    const View& view = rising.emplace_back(ascending(views[number]));
    end = std::max(end, view.data + view.reach(), std::less());
    used += std::min(unrepeated(view).dense_size(), view.reach());
    alignment = std::max(alignment, std::gcd(view.item_size, std::size_t{16}));
  }
  const std::byte* start = rising.front().data;
  if (group.size() > 1) start -= reinterpret_cast<std::uintptr_t>(start) % alignment;
  const auto size = static_cast<std::size_t>(end - start);

  if (size <= most_spanned(used)) {
    Region& region = regions.emplace_back(Region{size <= (2 * used) + 256 ? start : nullptr, size});
    for (const std::size_t number : group) {
      const View& view = views[number];
      region.members.push_back({number, static_cast<std::size_t>(view.data - start), view.strides});
    }
  } else if (group.size() == 1) {
    regions.push_back(narrowed(group.front(), views[group.front()]));
  } else if (compact({start, size}, rising).size() == group.size()) {
    for (const std::size_t number : group) add_regions(views, {number}, regions);
  } else {
    throw std::invalid_argument(
        "it holds overlapping views that are spread over a far larger array; return copies of "
        "them");
  }
}

// The reverse of copy_dense().
const std::byte* spread(std::byte* target, const std::byte* source, const View& view,
                        std::size_t dim = 0) {
  const auto item_size = static_cast<std::int64_t>(view.item_size);
  const bool is_run = dim + 1 == view.shape.size() && view.strides[dim] == item_size;
  if (dim == view.shape.size() || is_run) {
    const auto size = static_cast<std::size_t>(item_size * (is_run ? view.shape[dim] : 1));
    std::memcpy(target, source, size);
    return source + size;
  }
  for (std::int64_t index = 0; index < view.shape[dim]; ++index) {
    source = spread(target + (index * view.strides[dim]), source, view, dim + 1);
  }
  return source;
}

// It follows the list of pixel storages.
ByteReader table_of_regions(ByteSpan body) {
  ByteReader table(body);
  table.take(table.get<std::uint64_t>(), sizeof(std::uint64_t));
  return table;
}

Storage rebuild_region(ByteReader& table, std::span<const Storage> stored) {
  constexpr std::size_t kMostDims = 64;
  const auto size = table.get<std::uint64_t>();
  std::vector<std::pair<Header, View>> members;
  std::size_t used = 0;
  for (auto left = table.get<std::uint64_t>(); left > 0; --left) {
    const auto header = table.get<Header>();
    View view{nullptr, header.item_size, table.get_counted<std::int64_t>(),
              table.get_counted<std::int64_t>()};
    if (header.storage >= stored.size() || view.shape.size() > kMostDims ||
        !lies_within(view, header.offset, size) || view.dense_size() == 0 ||
        view.dense_size() != stored[header.storage].size) {
      throw CorruptBatch("a view does not fit its region");
    }
    used += view.dense_size();
    members.emplace_back(header, std::move(view));
  }
  if (size > most_spanned(used)) throw CorruptBatch("a region is far larger than its views");
  Storage region = Storage::on_heap(size);
  std::fill_n(region.data, size, std::byte{0});
  for (const auto& [header, view] : members) {
    spread(region.data + header.offset, stored[header.storage].data, view);
  }
  return region;
}

}  // namespace

std::vector<Region> regions_of(std::span<const View> views) {
  std::vector<ByteSpan> spans;
  for (const View& view : views) {
    const View rising = ascending(view);
    spans.emplace_back(rising.data, rising.reach());
  }
  Group order(views.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::ranges::sort(order, std::less(), [&](std::size_t number) { return spans[number].data(); });

  std::vector<Group> groups;
  const std::byte* end = nullptr;
  for (const std::size_t number : order) {
    if (!std::less()(spans[number].data(), end)) groups.emplace_back();
    groups.back().push_back(number);
    end = std::max(end, spans[number].data() + spans[number].size(), std::less());
  }
  std::vector<Region> regions;
  for (const Group& group : groups) add_regions(views, group, regions);
  return regions;
}

View unrepeated(View view) {
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    if (view.strides[dim] == 0) view.shape[dim] = 1;
  }
  return view;
}

std::vector<std::uint64_t> pixel_storages(ByteSpan body) {
  return ByteReader(body).get_counted<std::uint64_t>();
}

bool has_regions_to_rebuild(ByteSpan body) {
  return table_of_regions(body).get<std::uint64_t>() > 0;
}

Payload rebuild_regions(Payload stored) {
  ByteReader table = table_of_regions(stored.body);
  const std::size_t count = stored.storages.size();
  for (auto left = table.get<std::uint64_t>(); left > 0; --left) {
    stored.storages.push_back(rebuild_region(table, {stored.storages.data(), count}));
  }
  stored.body.erase(stored.body.begin(),
                    stored.body.end() - static_cast<std::ptrdiff_t>(table.left()));
  return stored;
}

}  // namespace ringloader::engine
