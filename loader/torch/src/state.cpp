#include "ringloader/torch/state.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/serialize/archive.h>

namespace ringloader::detail {
namespace {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

constexpr std::int64_t kStateFormat = 1;

[[noreturn]] void refuse_state(const std::string& field, const std::string& problem) {
  throw std::invalid_argument("the loader cannot take this state: its " + field + " " + problem);
}

bool has_field(InputArchive& archive, const std::string& name) {
  c10::IValue value;
  return archive.try_read(name, value);
}

c10::IValue read_field(InputArchive& archive, const std::string& name,
                       bool (c10::IValue::*has_its_type)() const) {
  c10::IValue value;
  if (!archive.try_read(name, value)) refuse_state(name, "is missing");
  if (!(value.*has_its_type)()) refuse_state(name, "is of the wrong type");
  return value;
}

std::int64_t read_number(InputArchive& archive, const std::string& name) {
  return read_field(archive, name, &c10::IValue::isInt).toInt();
}

std::uint64_t read_count(InputArchive& archive, const std::string& name) {
  const std::int64_t count = read_number(archive, name);
  if (count < 0) refuse_state(name, "is negative");
  return static_cast<std::uint64_t>(count);
}

// An archive may have been loaded onto a device.
at::Tensor read_generator(InputArchive& archive, const std::string& name) {
  at::Tensor state = read_field(archive, name, &c10::IValue::isTensor).toTensor().cpu();
  try {
    at::detail::createCPUGenerator().set_state(state);
  } catch (const c10::Error&) {
    refuse_state(name, "is not the state of a CPU generator");
  }
  return state;
}

LoaderPosition read_position(InputArchive& archive) {
  LoaderPosition position{.seed = static_cast<std::uint64_t>(read_number(archive, "seed")),
                          .seed_per_batch = read_number(archive, "seed_per_batch") != 0,
                          .epochs = read_count(archive, "epochs"),
                          .in_epoch = read_number(archive, "in_epoch") != 0,
                          .requests = read_count(archive, "requests"),
                          .checksum = static_cast<std::uint64_t>(read_number(archive, "checksum"))};
  const auto numbers =
      read_field(archive, "pending_numbers", &c10::IValue::isIntList).toIntVector();
  const auto requests = read_field(archive, "pending", &c10::IValue::isTensorList).toTensorVector();
  if (numbers.size() != requests.size()) refuse_state("pending", "does not fit pending_numbers");
  for (std::size_t at = 0; at < numbers.size(); ++at) {
    const auto number = static_cast<std::uint64_t>(numbers[at]);
    if (number >= position.requests) refuse_state("pending_numbers", "lie beyond its requests");
    const at::Tensor bytes = requests[at].cpu().contiguous();
    const auto* data = static_cast<const std::byte*>(bytes.const_data_ptr());
    position.pending.emplace(number, engine::Bytes(data, data + bytes.nbytes()));
  }
  if (position.in_epoch && position.epochs == 0) refuse_state("epochs", "is 0 within an epoch");
  return position;
}

}  // namespace

void write_state(OutputArchive& archive, const Shape& shape, const State& state,
                 const SaveSampler& save_sampler) {
  OutputArchive ours(archive.compilation_unit());
  const auto write = [&](const std::string& name, auto number) {
    ours.write(name, c10::IValue(static_cast<std::int64_t>(number)));
  };
  write("format", kStateFormat);
  for (const auto& [name, value] : shape) write(name, value);

  const LoaderPosition& position = state.position;
  write("seed", position.seed);
  write("seed_per_batch", position.seed_per_batch);
  write("epochs", position.epochs);
  write("in_epoch", position.in_epoch);
  write("requests", position.requests);
  write("checksum", position.checksum);
  std::vector<std::int64_t> numbers;
  std::vector<at::Tensor> requests;
  for (const auto& [number, request] : position.pending) {
    numbers.push_back(static_cast<std::int64_t>(number));
    requests.push_back(at::empty({std::ssize(request)}, at::kByte));
    std::ranges::copy(request, static_cast<std::byte*>(requests.back().data_ptr()));
  }
  ours.write("pending_numbers", c10::IValue(numbers));
  ours.write("pending", c10::IValue(requests));

  write("shuffles_by_seed", state.shuffles_by_seed);
  if (state.has_drawn) write("has_drawn", true);
  if (state.max_jobs) write("max_jobs", *state.max_jobs);
  ours.write("generator", c10::IValue(state.generator));
  ours.write("epoch_generator", c10::IValue(state.epoch_generator));
  OutputArchive sampler(archive.compilation_unit());
  save_sampler(sampler);
  ours.write("sampler", sampler);
  archive.write("ringloader", ours);
}

State read_state(InputArchive& archive, const Shape& shape, const LoadSampler& load_sampler) {
  InputArchive ours;
  if (!archive.try_read("ringloader", ours)) refuse_state("key \"ringloader\"", "is missing");
  if (const std::int64_t format = read_number(ours, "format"); format != kStateFormat) {
    refuse_state("format", "is " + std::to_string(format) + ", which needs a later ringloader");
  }
  for (const auto& [name, value] : shape) {
    if ((name == "sampler_size" || name == "allow_duplicates") && !has_field(ours, name)) continue;
    if (const std::int64_t saved = read_number(ours, name); saved != value) {
      refuse_state(name,
                   "is " + std::to_string(saved) + ", and the loader's " + std::to_string(value));
    }
  }
  State state{read_position(ours), read_number(ours, "shuffles_by_seed") != 0,
              read_generator(ours, "generator"), read_generator(ours, "epoch_generator")};
  state.has_drawn = has_field(ours, "has_drawn");
  if (has_field(ours, "max_jobs")) state.max_jobs = read_count(ours, "max_jobs");
  InputArchive sampler;
  if (!ours.try_read("sampler", sampler)) refuse_state("sampler", "is missing");
  load_sampler(sampler.keys().empty() ? nullptr : &sampler, state);
  return state;
}

void check_draws(const State& state, bool seed_per_batch, std::size_t max_jobs) {
  if (state.has_drawn && seed_per_batch) {
    refuse_state(
        "seed_per_batch",
        "is 0, and its dataset drew from the loop's generator, which only a loader with no "
        "workers can go on with");
  }
  if (state.max_jobs && state.max_jobs != max_jobs) {
    refuse_state("max_jobs",
                 "is " + std::to_string(*state.max_jobs) + ", and the loader's " +
                     std::to_string(max_jobs) +
                     ". Its sampler's next() and the loop both draw from libtorch's generator, so "
                     "the indices depend on how far the sampler runs ahead");
  }
}

}  // namespace ringloader::detail
