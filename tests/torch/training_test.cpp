// What a long training run needs: resuming, bad samples, loading ahead and statistics.
#include <ATen/ATen.h>
#include <torch/data/samplers.h>
#include <torch/data/transforms.h>
#include <torch/serialize.h>

#include <sstream>

#include "ringloader/torch.hpp"
#undef CHECK  // c10 has one too.
#include "support/support.hpp"

using namespace ringloader::test;
using ringloader::Options;
using torch::data::DataLoaderOptions;
using torch::data::Example;
using torch::data::transforms::Stack;
namespace samplers = torch::data::samplers;

namespace {

// An example is a random number and its index. The one at `bad` throws.
struct Noise : torch::data::datasets::Dataset<Noise> {
  explicit Noise(std::size_t length = 22, std::size_t bad = 99) : length(length), bad(bad) {}

  Example<> get(std::size_t index) override {
    if (index == bad) throw std::out_of_range("no such file");
    const int other = draws_in_c ? std::rand() % 1000 : 0;
    return {at::rand({1}) + other, at::full({}, static_cast<std::int64_t>(index), at::kLong)};
  }
  std::optional<std::size_t> size() const override { return length; }

  std::size_t length;
  std::size_t bad;
  bool draws_in_c = false;
};

// It loads a batch by itself, and so does not say which index has failed.
struct NoiseInBatches : torch::data::datasets::BatchDataset<NoiseInBatches> {
  std::vector<Example<>> get_batch(c10::ArrayRef<std::size_t> indices) override {
    return Noise(22, 5).get_batch(indices);
  }
  std::optional<std::size_t> size() const override { return 22; }
};

auto make_noise(std::size_t length, std::size_t bad) {
  return Noise(length, bad).map(Stack<>());
}
auto make_noise_in_batches() {
  return NoiseInBatches().map(Stack<>());
}
auto make_rejected_noise() {
  const auto reject = [](Example<> example) {
    if (example.target.item<int>() == 5) throw std::out_of_range("no such file");
    return example;
  };
  return Noise().map(torch::data::transforms::Lambda<Example<>>(reject)).map(Stack<>());
}
auto make_noise_in_c() {
  Noise noise;
  noise.draws_in_c = true;
  return noise.map(Stack<>());
}

const ringloader::DatasetFactory kNoiseInC("noise in C", make_noise_in_c);
const ringloader::DatasetFactory kNoise("noise", make_noise);
const ringloader::DatasetFactory kNoiseInBatches("noise in batches", make_noise_in_batches);
const ringloader::DatasetFactory kRejectedNoise("rejected noise", make_rejected_noise);

struct SavesNothing : samplers::RandomSampler {
  using RandomSampler::RandomSampler;
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}
};

// It samples with replacement, and draws as it is asked.
struct DrawsLate : samplers::SequentialSampler {
  using SequentialSampler::SequentialSampler;
  std::optional<BatchRequestType> next(std::size_t count) override {
    auto indices = SequentialSampler::next(count);
    if (indices) std::ranges::generate(*indices, [] { return at::randint(22, {}).item<int>(); });
    return indices;
  }
};

struct SharedAmongCopies : samplers::Sampler<> {
  explicit SharedAmongCopies(std::size_t size)
      : inner(std::make_shared<samplers::SequentialSampler>(size)) {}

  void reset(std::optional<std::size_t> size = std::nullopt) override { inner->reset(size); }
  std::optional<BatchRequestType> next(std::size_t count) override { return inner->next(count); }
  void save(torch::serialize::OutputArchive& archive) const override { inner->save(archive); }
  void load(torch::serialize::InputArchive& archive) override { inner->load(archive); }

  std::shared_ptr<samplers::SequentialSampler> inner;
};

DataLoaderOptions fours(std::size_t workers) {
  return DataLoaderOptions(4).workers(workers).timeout(kPatience);
}

template <typename Sampler = samplers::RandomSampler>
auto noise_loader(std::size_t workers, const Options& ours = {}) {
  return ringloader::make_data_loader<Sampler>(kNoise(22, 99), fours(workers), ours);
}

using Values = std::vector<std::pair<int, float>>;

void append(Values& values, const Example<>& batch) {
  for (std::int64_t row = 0; row < batch.data.size(0); ++row) {
    values.emplace_back(batch.target[row].item<int>(), batch.data[row].item<float>());
  }
}

// Runs the epochs with a draw for each step, as dropout makes. `after_step` may save the loader.
Values train(auto& loader, int epochs, const std::function<void(Values&)>& after_step = {}) {
  Values values;
  for (int epoch = 0; epoch < epochs; ++epoch) {
    for (auto& batch : *loader) {
      append(values, batch);
      values.emplace_back(-1, at::rand({1}).item<float>());
      if (after_step) after_step(values);
    }
  }
  return values;
}

template <typename Sampler>
void check_resume(std::size_t workers, std::size_t workers_later, const Options& ours, int step) {
  std::stringstream file;
  auto first = noise_loader<Sampler>(workers, ours);
  const Values due = train(first, 3, [&, steps = 0](Values& values) mutable {
    if (++steps != step) return;
    torch::save(*first, file);
    values.clear();
  });
  auto second = noise_loader<Sampler>(workers_later);
  torch::load(*second, file);
  CHECK(train(second, 3 - ((step - 1) / 6)) == due);
}

// From every step of three epochs.
void sweep_resumes(const auto& make_sampler, const Options& ours) {
  const auto make = [&](std::size_t workers) {
    Options own = ours;
    own.prefetch_next_epoch(ours.prefetch_next_epoch() && workers > 0);
    return ringloader::make_data_loader(kNoise(22, ours.max_bad_samples() > 0 ? 5 : 99),
                                        make_sampler(), fours(workers), own);
  };
  auto first = make(2);
  std::vector<std::pair<std::string, std::ptrdiff_t>> states;
  const Values all = train(first, 3, [&](Values& values) {
    std::stringstream file;
    torch::save(*first, file);
    states.emplace_back(file.str(), std::ssize(values));
  });
  for (std::size_t step = 0; step < states.size(); ++step) {
    for (const std::size_t workers : {0, 1, 3}) {
      CAPTURE(step, workers);
      auto second = make(workers);
      std::stringstream file(states[step].first);
      torch::load(*second, file);
      const auto epochs = static_cast<int>(3 - (3 * step / states.size()));
      CHECK(train(second, epochs) == Values(all.begin() + states[step].second, all.end()));
    }
  }
}

}  // namespace

// It runs only if its tag is given.
TEST_CASE("a loop resumes from every step, with every sampler and option", "[.sweep]") {
  const Options ours = GENERATE(Options(), Options().prefetch_next_epoch(true).max_bad_samples(1),
                                Options().seed_per_batch(true).max_bad_samples(1));
  sweep_resumes([] { return samplers::RandomSampler(22); }, ours);
  sweep_resumes([] { return samplers::SequentialSampler(19); }, ours);
  sweep_resumes([] { return SavesNothing(22); }, ours);
  sweep_resumes([] { return samplers::DistributedRandomSampler(22, 3, 2); }, ours);
  sweep_resumes([] { return samplers::DistributedSequentialSampler(22, 3, 1, false); }, ours);
}

TEST_CASE("a sampler that draws by turns with the loop resumes only as far ahead", "[resume]") {
  check_resume<DrawsLate>(2, 2, {}, 1);
  CHECK_THROWS_WITH(check_resume<DrawsLate>(2, 1, {}, 1), ContainsSubstring("max_jobs is 4"));
}

TEST_CASE("with seed_per_batch, rand() is the same with and without workers") {
  const auto on = [](std::size_t workers) {
    at::manual_seed(1);
    auto loader =
        ringloader::make_data_loader(kNoiseInC(), fours(workers), Options().seed_per_batch(true));
    return train(loader, 1);
  };
  CHECK(on(0) == on(2));
}

TEST_CASE("a loop resumes with the batches and draws that were due", "[resume]") {
  using Workers = std::pair<std::size_t, std::size_t>;
  const auto [workers, later] = GENERATE(Workers{0, 0}, Workers{2, 0}, Workers{2, 1});
  const int step = GENERATE(1, 6, 8);
  check_resume<samplers::RandomSampler>(workers, later, {}, step);
  check_resume<SavesNothing>(workers, later, Options().prefetch_next_epoch(workers > 0), step);
}

TEST_CASE("a state from between epochs resumes with the next one", "[resume]") {
  std::stringstream file;
  auto first = noise_loader(2);
  train(first, GENERATE(0, 1));
  torch::save(*first, file);
  const Values due = train(first, 1);
  train(first, 1);
  torch::load(*first, file);
  CHECK(train(first, 1) == due);
}

TEST_CASE("a loader that loads ahead keeps the shuffles of a state that did not", "[resume]") {
  std::stringstream file;
  auto first = noise_loader(1);
  train(first, 1);
  torch::save(*first, file);
  const Values due = train(first, 2);
  auto second = noise_loader(1, Options().prefetch_next_epoch(true));
  torch::load(*second, file);
  CHECK(train(second, 2) == due);
}

TEST_CASE("workers refuse to go on from draws that came from the loop's generator", "[resume]") {
  std::stringstream file;
  auto first = noise_loader(0);
  train(first, 1);
  torch::save(*first, file);
  CHECK_THROWS_WITH(torch::load(*noise_loader(1), file), ContainsSubstring("seed_per_batch"));
}

TEST_CASE("loading ahead repeats no batch of a sampler whose copies share their state") {
  auto loader = noise_loader<SharedAmongCopies>(1, Options().prefetch_next_epoch(true));
  CHECK(train(loader, 2).size() == std::size_t{2} * (22 + 6));
}

TEST_CASE("a state that does not fit is refused by the name of its field", "[resume]") {
  std::stringstream file;
  const auto refuses = [&](auto loader, const char* field) {
    std::stringstream copy(file.str());
    CHECK_THROWS_WITH(torch::load(*loader, copy), ContainsSubstring(field));
  };
  const auto of_rank = [](std::size_t rank, const DataLoaderOptions& options, std::size_t length) {
    return ringloader::make_data_loader(kNoise(length, 99),
                                        samplers::DistributedRandomSampler(22, 2, rank), options);
  };
  torch::save(*of_rank(0, fours(0), 22), file);
  refuses(of_rank(1, fours(0), 22), "rank is 0, and the loader's 1");
  refuses(of_rank(0, fours(0).batch_size(5), 22), "batch_size");
  refuses(of_rank(0, fours(0).drop_last(true), 22), "drop_last");
  refuses(of_rank(0, fours(0), 23), "dataset_size");
  refuses(noise_loader(0), "sampler_kind");
  const auto with = [](auto sampler) {
    return ringloader::make_data_loader(kNoise(22, 99), std::move(sampler), fours(0));
  };
  refuses(with(samplers::DistributedRandomSampler(22, 2, 0, false)), "allow_duplicates");
  const auto checks_size = [&](auto saved, auto other) {
    file.str("");
    torch::save(*with(std::move(saved)), file);
    refuses(with(std::move(other)), "sampler_size is 22, and the loader's 20");
  };
  checks_size(samplers::RandomSampler(22), samplers::RandomSampler(20));
  checks_size(samplers::SequentialSampler(22), samplers::SequentialSampler(20));

  torch::serialize::OutputArchive archive;
  torch::serialize::OutputArchive later(archive.compilation_unit());
  later.write("format", c10::IValue(2));
  archive.write("ringloader", later);
  file.str("");
  archive.save_to(file);
  refuses(noise_loader(0), "format is 2");
}

// It was saved in the second epoch, after two batches, with two workers.
TEST_CASE("a stored state of format 1 resumes as it did when it was saved", "[resume]") {
  auto loader = noise_loader(GENERATE(0, 1));
  torch::load(*loader, STORED_FOLDER "/loader_state_1.pt");
  Values values;
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (auto& batch : *loader) append(values, batch);
  }
  REQUIRE(values.size() == 14 + 22);
  const Values some{values[0], values[13], values[14], values[35]};
  CHECK(some ==
        Values{{16, 0.00185447931F}, {8, 0.506212056F}, {2, 0.378100216F}, {16, 0.532401443F}});
}

TEST_CASE("a dataset that is all but endless can be saved", "[resume]") {
  auto loader = ringloader::make_data_loader<samplers::SequentialSampler>(
      kNoise(std::size_t{1} << 50, 99), fours(0));
  std::stringstream file;
  torch::save(*loader, file);
  CHECK_NOTHROW(torch::load(*loader, file));
}

#ifdef __GLIBC__
TEST_CASE("seeding rand() for each batch leaves the loop's own draws alone") {
  auto loader = ringloader::make_data_loader(kNoiseInC(), fours(0), Options().seed_per_batch(true));
  std::srand(7);
  const int due = std::rand();
  std::srand(7);
  train(loader, 1);
  CHECK(std::rand() == due);
}
#endif

TEST_CASE("a bad sample is named or left out, wherever in the chain it throws") {
  const std::size_t workers = GENERATE(0, 2);
  const auto check = [&](auto make) {
    using Sampler = samplers::SequentialSampler;
    auto strict = ringloader::make_data_loader<Sampler>(make(), fours(workers));
    if (workers == 0) {
      CHECK_THROWS_AS(train(strict, 1), std::out_of_range);
    } else {
      CHECK_THROWS_WITH(train(strict, 1), ContainsSubstring("sample at index 5."));
    }
    auto loader =
        ringloader::make_data_loader<Sampler>(make(), fours(workers), Options().max_bad_samples(1));
    auto batch = loader->begin();
    CHECK((++batch)->target.equal(at::tensor({4, 6, 7}, at::kLong)));
    CHECK(loader->stats().bad_samples.at(0).error == "no such file");
  };
  check([] { return kNoise(22, 5); });
  check([] { return kNoiseInBatches(); });
  check([] { return kRejectedNoise(); });
}

TEST_CASE("a shuffled epoch is foreseen, whatever the loop draws") {
  CHECK_THROWS_WITH(noise_loader(0, Options().prefetch_next_epoch(true)),
                    ContainsSubstring("worker"));
  auto loader = noise_loader(2, Options().prefetch_next_epoch(true));
  const Values first = train(loader, 1);
  const Values second = train(loader, 1);
  using Value = Values::value_type;
  CHECK(std::ranges::is_permutation(first, second, {}, &Value::first, &Value::first));
  CHECK_FALSE(std::ranges::equal(first, second, {}, &Value::first, &Value::first));
  train(loader, 2);
  const ringloader::LoaderStats stats = loader->stats();
  CHECK((stats.prefetch_hits == 3 && stats.batches == 24 && stats.collate_seconds > 0));
}
