#include "ringloader/diagnosis/figures.hpp"

#include <algorithm>
#include <array>

#include "text.hpp"

namespace ringloader::engine {
namespace {

constexpr std::size_t kMostBadSamplesShown = 10;

double in_seconds(std::uint64_t nanoseconds) {
  return static_cast<double>(nanoseconds) / 1e9;
}

std::string spent(double seconds, const char* on) {
  return text::join(text::Fixed{seconds, 3}, " s ", on);
}

std::vector<std::string> lines_on_loop(const Figures& figures) {
  std::vector lines{
      spent(figures.wait_seconds, "waiting, ") + spent(figures.compute_seconds, "computing"),
      spent(figures.start_seconds, "of the waiting at the starts of epochs")};
  if (figures.device_busy_seconds > 0) {
    lines.push_back(spent(figures.device_busy_seconds, "of the waiting while the device was busy"));
  }
  return lines;
}

std::vector<std::string> lines_on_loading(const Figures& figures) {
  const std::string stages =
      spent(figures.fetch_seconds, "fetching, ") + spent(figures.collate_seconds, "collating, ");
  const std::string cores =
      spent(figures.cpu_seconds, "on a core, ") + spent(figures.starved_seconds, "waiting for one");
  if (!figures.has_workers) return {stages + spent(figures.sampler_seconds, "sampling"), cores};
  std::string counts;
  for (const auto count : figures.worker_batches) {
    counts += text::join(counts.empty() ? "" : ", ", count);
  }
  return {stages + spent(figures.send_seconds, "sending, ") + spent(figures.idle_seconds, "idle"),
          cores, (counts.empty() ? "0" : counts) + " batches each"};
}

std::vector<std::string> lines_on_slowest(const Figures& figures) {
  std::vector<std::string> lines;
  const auto add = [&](double seconds, const std::string& what) {
    lines.push_back(
        text::join(text::Fixed{seconds * 1e3, 2}, what.empty() ? " ms" : " ms  ", what));
  };
  for (const auto& [seconds, keys] : figures.slowest) add(seconds, keys);
  if (const auto& samples = figures.slowest_samples; !samples.empty()) {
    add(samples.front().seconds, "sample " + samples.front().keys);
  }
  return lines;
}

std::vector<std::string> lines_on_bad_samples(const Figures& figures) {
  std::vector<std::string> lines;
  for (const auto& [key, error] : figures.bad_samples) {
    if (lines.size() == kMostBadSamplesShown) {
      lines.push_back(text::join("and ", figures.bad_samples.size() - lines.size(), " more"));
      break;
    }
    lines.push_back(text::join("sample ", key, ": ", error));
  }
  return lines;
}

}  // namespace

Figures figures_of(const Stats& stats, const NameKeys& name) {
  constexpr std::array kRoutes{"", "staged", "direct"};
  Figures figures;
  figures.batches = stats.batches;
  figures.bytes = stats.bytes;
  figures.epochs = stats.epochs;
  figures.wait_seconds = in_seconds(stats.waited);
  figures.device_busy_seconds = in_seconds(stats.device_busy);
  figures.compute_seconds = in_seconds(stats.computed);
  figures.start_seconds = in_seconds(stats.starts);
  figures.first_start_seconds = in_seconds(stats.first_start);
  figures.fetch_seconds = in_seconds(stats.workers.fetch);
  figures.collate_seconds = in_seconds(stats.workers.collate);
  figures.send_seconds = in_seconds(stats.workers.send);
  figures.idle_seconds = in_seconds(stats.workers.idle);
  figures.sampler_seconds = in_seconds(stats.sampling);
  figures.cpu_seconds = in_seconds(stats.workers.cpu);
  figures.starved_seconds = in_seconds(stats.workers.starved);
  figures.restarts = stats.restarts;
  figures.prefetch_hits = stats.prefetch_hits;
  figures.prefetch_misses = stats.prefetch_misses;
  figures.pin_route = kRoutes.at(static_cast<std::size_t>(stats.pin_route));
  figures.ring_bytes = stats.memory.in_use + stats.memory.idle;
  figures.ring_bytes_in_use = stats.memory.in_use;
  figures.has_workers = stats.has_workers;
  for (const auto& worker : stats.by_worker) {
    if (stats.has_workers) figures.worker_batches.push_back(worker.batches);
    figures.first_fetch_seconds.push_back(in_seconds(worker.first_fetch));
  }
  for (const auto& [time, request] : stats.slowest) {
    figures.slowest.push_back({in_seconds(time), name(request, std::nullopt)});
  }
  for (const auto& sample : stats.slowest_samples) {
    figures.slowest_samples.push_back(
        {in_seconds(sample.time), name(sample.request, sample.place)});
  }
  return figures;
}

std::vector<TableRow> table_of(const Figures& figures) {
  std::vector<TableRow> table;
  const auto add = [&](std::string name, const std::vector<std::string>& lines) {
    for (const std::string& line : lines) table.push_back({std::exchange(name, {}), line});
  };
  const auto size = [](std::uint64_t bytes) { return format_size(static_cast<double>(bytes)); };
  const std::string amount = figures.has_workers ? size(figures.bytes) : "without workers";
  add("delivered", {text::join(figures.batches, " batches, ", amount)});
  add("loop", lines_on_loop(figures));
  add(figures.has_workers ? "workers" : "loading", lines_on_loading(figures));
  if (figures.has_workers) {
    add("ring", {size(figures.ring_bytes) + ", " + size(figures.ring_bytes_in_use) + " in use"});
  }
  if (!figures.pin_route.empty()) add("pinning", {figures.pin_route});
  if (figures.restarts > 0) add("restarts", {text::join(figures.restarts)});
  if (figures.prefetch_hits + figures.prefetch_misses > 0) {
    add("prefetch",
        {text::join(figures.prefetch_hits, " hits, ", figures.prefetch_misses, " misses")});
  }
  add("slowest", lines_on_slowest(figures));
  add("left out", lines_on_bad_samples(figures));
  return table;
}

std::string to_text(const std::vector<TableRow>& table) {
  std::size_t width = 0;
  for (const TableRow& row : table) width = std::max(width, row.name.size());
  std::string lines;
  for (const auto& [name, value] : table) {
    lines += text::join(name, std::string(width + 2 - name.size(), ' '), value, "\n");
  }
  return lines;
}

std::string format_size(double bytes) {
  for (const char* unit : {" B", " KiB", " MiB", " GiB"}) {
    if (bytes < 1024) return text::join(std::setprecision(4), bytes, unit);
    bytes /= 1024;
  }
  return text::join(std::setprecision(4), bytes, " TiB");
}

}  // namespace ringloader::engine
