// libtorch's own loader is the oracle.
// It comes first, so that it has to include what it needs.
#include "guide_example.hpp"
// The rest.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/stateful.h>
#include <torch/data/datasets/tensor.h>
#include <torch/data/samplers.h>
#include <torch/data/transforms.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <sstream>
#include <thread>

#include "ringloader/torch.hpp"
#undef CHECK  // c10 has one too.
#include "support/support.hpp"

using namespace ringloader::test;
using ringloader::Options;
using torch::data::DataLoaderOptions;
using torch::data::Example;
using torch::data::samplers::SequentialSampler;
using torch::data::transforms::Stack;

namespace {

enum class Quirk { kNone, kTransposed, kThrowsAt5, kCrashesAt5, kRandom, kThreads };

struct Squares : torch::data::datasets::Dataset<Squares> {
  explicit Squares(Quirk quirk = Quirk::kNone) : quirk(quirk) {}

  Example<> get(std::size_t index) override {
    if (index == 5 && quirk == Quirk::kThrowsAt5) throw std::out_of_range("sample 5 is bad");
    if (index == 5 && quirk == Quirk::kCrashesAt5) crash();
    const auto label =
        static_cast<std::int64_t>(quirk == Quirk::kThreads ? at::get_num_threads() : index);
    const at::Tensor square = quirk == Quirk::kRandom
                                  ? at::rand({64, 64})
                                  : at::arange(4096.0F).add(label).reshape({64, 64});
    return {quirk == Quirk::kTransposed ? square.t() : square, at::full({}, label, at::kLong)};
  }
  std::optional<std::size_t> size() const override { return 23; }

  Quirk quirk;
};

// What a dataset may do with a tensor that has been given the memory of the batch's next row.
enum class Habit {
  kReturns,
  kKeeps,
  kEdits,
  kKeepsAnother,
  kTargets,
  kTransposes,
  kThrows,
  kRaces
};

struct Borrower : torch::data::datasets::Dataset<Borrower> {
  explicit Borrower(Habit habit) : habit(habit) {}

  Example<> get(std::size_t index) override {
    const at::Tensor row = at::arange(4096.0F).add_(static_cast<float>(index)).view({64, 64});
    const bool is_due = index % 4 == 2;
    if (habit == Habit::kRaces) {  // Another thread allocates just as the example is dropped.
      const auto race = [held = row](void* /*data*/) mutable {
        held.reset();
        std::thread([] { at::zeros({4096}); }).join();
      };
      return {at::from_blob(row.data_ptr(), {4096}, race), at::ones({})};
    }
    if (habit == Habit::kTargets) return {row.neg(), row};
    if (habit == Habit::kTransposes && is_due) return {row.t(), row[0][0].clone()};
    float sum = 0;
    for (const at::Tensor& tensor : kept) {
      sum += tensor[0][0].item<float>();
      if (habit == Habit::kEdits) tensor.zero_();
    }
    if (is_due && habit != Habit::kReturns) kept.push_back(row);
    if (is_due && habit == Habit::kThrows) throw std::out_of_range("no such file");
    return {habit == Habit::kKeepsAnother ? row.neg() : row, at::full({}, sum)};
  }
  std::optional<std::size_t> size() const override { return 12; }

  Habit habit;
  std::vector<at::Tensor> kept;
};

// The target is the address of the data.
struct Addresses : torch::data::datasets::Dataset<Addresses> {
  Example<> get(std::size_t /*index*/) override {
    const at::Tensor row = at::zeros({4096});
    return {row, at::full({}, reinterpret_cast<std::int64_t>(row.data_ptr()), at::kLong)};
  }
  std::optional<std::size_t> size() const override { return 4; }
};

struct Boxes {
  std::vector<at::Tensor> corners;
  std::string name;
  std::optional<double> weight;
  std::map<std::string, at::Tensor> extras;
};

struct Detections : torch::data::datasets::BatchDataset<Detections, Boxes> {
  Boxes get_batch(c10::ArrayRef<std::size_t> indices) override {
    Boxes boxes{{}, "from " + std::to_string(indices[0]), 0.5, {{"scale", at::ones({2})}}};
    for (const std::size_t index : indices) {
      boxes.corners.push_back(at::ones({static_cast<std::int64_t>(index), 4}, at::kHalf));
    }
    return boxes;
  }
  std::optional<std::size_t> size() const override { return 6; }
};

// The numbers below 10, of which each worker gives its share.
struct Counter : torch::data::datasets::StatefulDataset<Counter, std::vector<std::size_t>> {
  std::optional<std::vector<std::size_t>> get_batch(std::size_t /*size*/) override {
    if (next >= 10) return std::nullopt;
    return std::vector{std::exchange(next, next + ringloader::worker_info().num_workers)};
  }
  std::optional<std::size_t> size() const override { return std::nullopt; }
  void reset() override { next = ringloader::worker_info().id; }
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}

  std::size_t next = 0;
};

// Its share is settled when it is made.
struct Share : torch::data::datasets::StreamDataset<Share, std::vector<std::size_t>> {
  std::vector<std::size_t> get_batch(std::size_t /*size*/) override { return {id}; }
  std::optional<std::size_t> size() const override { return std::nullopt; }

  std::size_t id = ringloader::worker_info().id;
};

// Random samples. The first worker to come to the sixth leaves a mark, and crashes.
struct CrashesOnce : torch::data::datasets::Dataset<CrashesOnce> {
  explicit CrashesOnce(std::string mark) : mark(std::move(mark)) {}

  Example<> get(std::size_t index) override {
    if (index == 5 && !std::filesystem::exists(mark)) {
      std::ofstream(mark).close();
      crash();
    }
    return Squares(Quirk::kRandom).get(index);
  }
  std::optional<std::size_t> size() const override { return 12; }

  std::string mark;
};

auto stacked(Quirk quirk) {
  return Squares(quirk).map(Stack<>());
}
Squares unstacked() {
  return Squares();
}
auto rows() {
  return torch::data::datasets::TensorDataset(at::randperm(60).reshape({20, 3}))
      .map(Stack<torch::data::TensorExample>());
}

const ringloader::DatasetFactory kStacked("stacked", stacked);
const ringloader::DatasetFactory kUnstacked("unstacked", unstacked);
const ringloader::DatasetFactory kBorrower(
    "borrower", +[](Habit habit) { return Borrower(habit).map(Stack<>()); });
const ringloader::DatasetFactory kAddresses(
    "addresses", +[] { return Addresses().map(Stack<>()); });
const ringloader::DatasetFactory kRows("rows", rows);
const ringloader::DatasetFactory kDetections("detections", +[] { return Detections(); });
const ringloader::DatasetFactory kCounter("counter", +[] { return Counter(); });
const ringloader::DatasetFactory kShare("share", +[] { return Share(); });
const ringloader::DatasetFactory kCrashesOnce(
    "crashes once", +[](const std::string& mark) { return CrashesOnce(mark).map(Stack<>()); });

bool same(const at::Tensor& left, const at::Tensor& right) {
  return left.dtype() == right.dtype() && left.strides() == right.strides() && left.equal(right);
}
bool same(const Example<>& left, const Example<>& right) {
  return same(left.data, right.data) && same(left.target, right.target);
}
bool same(const torch::data::TensorExample& left, const torch::data::TensorExample& right) {
  return same(left.data, right.data);
}
template <typename T>
bool same(const std::vector<T>& left, const std::vector<T>& right) {
  return std::ranges::equal(left, right,
                            [](const T& one, const T& other) { return same(one, other); });
}

// Every batch of two epochs, from a fixed seed. They outlive the loader.
template <typename Make>
auto two_epochs(Make make) {
  at::manual_seed(7);
  auto loader = make();
  std::vector<std::decay_t<decltype(*loader->begin())>> batches;
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (auto& batch : *loader) batches.push_back(batch);
  }
  REQUIRE_FALSE(batches.empty());
  return batches;
}

auto batches_in(auto& loader) {
  return std::distance(loader.begin(), loader.end());
}

DataLoaderOptions with_workers(std::size_t batch_size, std::size_t workers = 2) {
  return DataLoaderOptions(batch_size).workers(workers).timeout(kPatience);
}

}  // namespace

template <>
struct ringloader::Fields<Boxes> {
  static auto of(Boxes& boxes) {
    return std::tie(boxes.corners, boxes.name, boxes.weight, boxes.extras);
  }
};

TEST_CASE("shuffled, stacked batches are libtorch's") {
  const Options ours = Options().start_method(GENERATE(from_range(start_methods())));
  const Quirk quirk = GENERATE(Quirk::kNone, Quirk::kTransposed);
  const auto options = with_workers(4).drop_last(quirk == Quirk::kNone);
  CHECK(same(
      two_epochs([&] { return torch::data::make_data_loader(stacked(quirk), options); }),
      two_epochs([&] { return ringloader::make_data_loader(kStacked(quirk), options, ours); })));
}

TEST_CASE("changing the namespace is enough") {
  const auto options = DataLoaderOptions(5).workers(GENERATE(0, 3));
  if (options.workers() > 0 && !ringloader::ipc::Child::can_fork()) return;
  CHECK(same(two_epochs([&] { return torch::data::make_data_loader(stacked({}), options); }),
             two_epochs([&] { return ringloader::make_data_loader(stacked({}), options); })));
}

TEST_CASE("the guide's opening example prints what it says") {
  if (!ringloader::ipc::Child::can_fork()) SKIP("it has no factory");
  std::ostringstream printed;
  auto* const console = std::cout.rdbuf(printed.rdbuf());
  run_guide_example();
  std::cout.rdbuf(console);
  CHECK(printed.str() == "[64, 8][36, 8]");
}

TEST_CASE("after a batch's first example, a worker makes each in its place") {
  auto loader = ringloader::make_data_loader(kAddresses(), with_workers(4, 1));
  const at::Tensor addresses = loader->begin()->target.slice(0, 1);
  CHECK(addresses.diff().eq(4096 * 4).all().item<bool>());
}

TEST_CASE("a batch is right whatever the dataset does with a tensor that lies in it") {
  const Habit habit = GENERATE(Habit::kReturns, Habit::kKeeps, Habit::kEdits, Habit::kKeepsAnother,
                               Habit::kTargets, Habit::kTransposes, Habit::kThrows, Habit::kRaces);
  const auto on = [&](std::size_t workers) {
    return two_epochs([&] {
      return ringloader::make_data_loader<SequentialSampler>(
          kBorrower(habit), with_workers(4, workers), Options().max_bad_samples(3));
    });
  };
  CHECK(same(on(1), on(0)));
}

TEST_CASE("vectors of examples and a given sampler work as in libtorch") {
  const Options ours = Options().start_method(GENERATE(from_range(start_methods())));
  const torch::data::samplers::DistributedRandomSampler sampler(23, 2, 1);
  const auto options = with_workers(4);
  CHECK(
      same(two_epochs([&] { return torch::data::make_data_loader(unstacked(), sampler, options); }),
           two_epochs([&] {
             return ringloader::make_data_loader(kUnstacked(), sampler, options, ours);
           })));
}

TEST_CASE("tensor examples are libtorch's, also where the factory draws them") {
  const Options ours = Options().start_method(GENERATE(from_range(start_methods())));
  const auto options = with_workers(8);
  CHECK(same(
      two_epochs([&] { return torch::data::make_data_loader<SequentialSampler>(rows(), options); }),
      two_epochs([&] {
        return ringloader::make_data_loader<SequentialSampler>(kRows(), options, ours);
      })));
}

TEST_CASE("a batch type of the user's own crosses through its fields") {
  const Options ours = Options().start_method(GENERATE(from_range(start_methods())));
  const auto batches = two_epochs([&] {
    return ringloader::make_data_loader<SequentialSampler>(kDetections(), with_workers(3), ours);
  });
  CHECK(same(batches.at(0).corners, Detections().get_batch({0, 1, 2}).corners));
  CHECK(batches.at(1).name == "from 3");
  CHECK(batches.at(1).weight == 0.5);
  CHECK(batches.at(1).extras.at("scale").equal(at::ones({2})));
}

TEST_CASE("a stateful dataset is sharded on request, and otherwise refused") {
  const Options ours = Options().start_method(GENERATE(from_range(start_methods())));
  CHECK_THROWS_WITH(ringloader::make_data_loader(kCounter(), with_workers(1, 3), ours),
                    ContainsSubstring("sharded(true)"));
  CHECK(two_epochs([&] { return torch::data::make_data_loader(Counter(), 1); }) == two_epochs([&] {
          return ringloader::make_data_loader(kCounter(), with_workers(1, 3),
                                              Options(ours).sharded(true));
        }));
}

TEST_CASE("a stream whose factory picks its share is made in each worker") {
  const Options ours = Options().start_method(GENERATE(from_range(start_methods()))).sharded(true);
  auto loader = ringloader::make_data_loader(kShare(), torch::data::samplers::StreamSampler(3),
                                             with_workers(1, 3), ours);
  std::vector<std::size_t> shares;
  for (auto& batch : *loader) shares.push_back(batch.at(0));
  CHECK(shares == std::vector<std::size_t>{0, 1, 2});
}

TEST_CASE("workers start while another thread draws random numbers") {
  const std::jthread drawing([](const std::stop_token& stop) {
    while (!stop.stop_requested()) at::randn({100'000});
  });
  auto loader = ringloader::make_data_loader(kStacked(Quirk::kRandom), with_workers(4, 4));
  CHECK(batches_in(*loader) == 6);
}

TEST_CASE("joined workers stay joined") {
  auto loader = ringloader::make_data_loader(kStacked({}), with_workers(4));
  loader->join();
  loader->join();
  CHECK_THROWS_WITH(loader->begin(), ContainsSubstring("joined"));
}

TEST_CASE("an early break is fine, and a worker has one thread") {
  auto loader = ringloader::make_data_loader(kStacked(Quirk::kThreads), with_workers(1));
  for (int epoch = 0; epoch < 20; ++epoch) CHECK(loader->begin()->target.item<int>() == 1);
  CHECK(batches_in(*loader) == 23);
}

TEST_CASE("an exception in get() arrives in its place, as a WorkerException") {
  const Options ours = Options().start_method(GENERATE(from_range(start_methods())));
  auto loader = ringloader::make_data_loader<SequentialSampler>(kStacked(Quirk::kThrowsAt5),
                                                                with_workers(4), ours);
  auto batch = loader->begin();
  CHECK(batch->target[0].item<int>() == 0);
  CHECK_THROWS_WITH(++batch, ContainsSubstring("sample 5 is bad"));
  CHECK((++batch)->target[0].item<int>() == 8);
  CHECK_THROWS_AS(batches_in(*loader), torch::data::WorkerException);
}

TEST_CASE("a crash in a worker is an exception in the loop") {
  const Options ours = Options().start_method(GENERATE(from_range(start_methods())));
  auto loader = ringloader::make_data_loader<SequentialSampler>(kStacked(Quirk::kCrashesAt5),
                                                                with_workers(4), ours);
  CHECK_THROWS_WITH(batches_in(*loader), ContainsSubstring("samples [4, 5, 6, 7]"));
}

TEST_CASE("with seed_per_batch, random batches are the same for any number of workers") {
  const auto with = [](std::size_t workers) {
    return two_epochs([&] {
      return ringloader::make_data_loader(kStacked(Quirk::kRandom), with_workers(4, workers),
                                          Options().seed_per_batch(true));
    });
  };
  const auto batches = with(0);
  CHECK(same(batches, with(3)));
  CHECK_FALSE(batches.at(0).data.equal(batches.at(6).data));
}

TEST_CASE("with a restart too, an epoch with a crash is the same as one without") {
  const std::string mark = "crashed-" + std::to_string(ringloader::ipc::this_process());
  const auto run = [&] {
    return ringloader::make_data_loader(kCrashesOnce(mark), with_workers(2),
                                        Options().seed_per_batch(true).max_worker_restarts(1));
  };
  const auto with_crash = two_epochs(run);
  CHECK(same(with_crash, two_epochs(run)));
  CHECK(std::filesystem::remove(mark));
}

TEST_CASE("without seed_per_batch, each worker draws its own random numbers") {
  auto loader = ringloader::make_data_loader(kStacked(Quirk::kRandom), with_workers(1));
  std::set<float> draws;
  for (auto& batch : *loader) draws.insert(batch.data[0][0][0].item<float>());
  CHECK(draws.size() == 23);
}

TEST_CASE("the workers' seeds can be chosen") {
  const auto first_with = [](std::uint64_t seed) {
    return ringloader::make_data_loader<SequentialSampler>(kStacked(Quirk::kRandom),
                                                           with_workers(1), Options().seed(seed))
        ->begin()
        ->data;
  };
  CHECK(first_with(1).equal(first_with(1)));
  CHECK_FALSE(first_with(1).equal(first_with(2)));
}

TEST_CASE("batches are moved to the device") {
  auto loader = ringloader::make_data_loader(kStacked({}), with_workers(4),
                                             Options().device(c10::Device(at::kMeta)));
  const Example<> batch = *loader->begin();
  CHECK((batch.data.is_meta() && batch.target.is_meta()));
}
