// get_batch() for a chain of .map() calls, taken apart so that each sample can fail by itself and
// Stack can write into the slot. The dataset's own functions run in libtorch's order.
#pragma once

#include <torch/data/datasets/map.h>
#include <torch/data/transforms/stack.h>

#include "ringloader/source.hpp"
#include "ringloader/torch/images.hpp"
#include "ringloader/torch/runtime.hpp"
#include "ringloader/torch/tensors.hpp"

namespace ringloader::detail {

using torch::data::datasets::MapDataset;

/// What a sampler hands to get_batch(), in a form that owns its memory.
template <typename Request>
struct Owned {
  using type = Request;
};
template <typename Index>
struct Owned<c10::ArrayRef<Index>> {
  using type = std::vector<Index>;
};
template <typename Dataset>
using RequestOf = typename Owned<typename Dataset::BatchRequestType>::type;

template <typename Dataset>
concept HasIndices =
    !Dataset::is_stateful && std::is_same_v<RequestOf<Dataset>, std::vector<std::size_t>>;

template <typename Dataset>
using DatasetBase =
    torch::data::datasets::Dataset<typename Dataset::SelfType, typename Dataset::ExampleType>;
template <typename Step>
using TransformBase =
    torch::data::transforms::Transform<typename Step::InputType, typename Step::OutputType>;

/// Its get_batch() is libtorch's own, which calls get() for each index.
template <typename Dataset>
concept GetsSingly =
    std::is_same_v<decltype(&Dataset::get_batch), decltype(&DatasetBase<Dataset>::get_batch)>;
/// Its apply_batch() is libtorch's own, which calls apply() for each example.
template <typename Step>
concept AppliesSingly =
    std::is_same_v<decltype(&Step::apply_batch), decltype(&TransformBase<Step>::apply_batch)>;

/// Whether the dataset at the bottom of the chain gets its examples singly.
template <typename Dataset>
inline constexpr bool loads_singly = GetsSingly<Dataset>;
template <typename Inner, typename Step>
inline constexpr bool loads_singly<MapDataset<Inner, Step>> = loads_singly<Inner>;

/// Whether no transform can have put the examples in another order than that of their indices.
template <typename Dataset>
inline constexpr bool keeps_order = HasIndices<Dataset>;
template <typename Inner, typename Step>
inline constexpr bool keeps_order<MapDataset<Inner, Step>> =
    AppliesSingly<Step> && keeps_order<Inner>;

template <typename Step>
concept IsStack = std::is_same_v<Step, torch::data::transforms::Stack<torch::data::Example<>>> ||
                  std::is_same_v<Step, torch::data::transforms::Stack<torch::data::TensorExample>>;

template <typename Example>
class ExampleStacker {
 public:
  ExampleStacker(Writer* slot, std::size_t count) : data(slot, count), targets_(slot, count) {}

  void add(Example example) {
    // The target goes first, since it may have been lent the row of `data`.
    if constexpr (kHasTargets) targets_.add(std::move(example.target));
    data.add(std::move(example.data));
  }

  Example finish() {
    if constexpr (kHasTargets) {
      return {data.finish(), targets_.finish()};
    } else {
      return {data.finish()};
    }
  }

  Stacker data;

 private:
  static constexpr bool kHasTargets = !std::is_void_v<typename Example::TargetType>;

  Stacker targets_;
};

/// Fetches one batch.
template <typename Request>
class Fetcher {
 public:
  /// `slot` is null outside a worker.
  Fetcher(Request& request, SampleLog& samples, Writer* slot)
      : request_(request), samples_(samples), slot_(slot) {}

  template <typename Dataset>
  auto fetch(Dataset& dataset) {
    if constexpr (GetsSingly<Dataset>) {
      return gather([&](std::size_t index) { return get(dataset, index); });
    } else if constexpr (HasIndices<Dataset>) {
      return fetch_together(dataset);
    } else {
      return dataset.get_batch(std::move(request_));
    }
  }

  template <typename Inner, typename Step>
  auto fetch(MapDataset<Inner, Step>& dataset) -> typename MapDataset<Inner, Step>::BatchType {
    // MapDataset only shows its own, non-const members as const.
    auto& inner = const_cast<Inner&>(dataset.dataset());
    auto& step = const_cast<Step&>(dataset.transform());
    if constexpr (IsStack<Step> && GetsSingly<Inner>) {
      return fetch_into_rows(inner);
    } else if constexpr (Inner::is_stateful) {
      auto examples = fetch(inner);
      if (!examples) return std::nullopt;
      return apply_to_batch(step, std::move(*examples));
    } else {
      auto examples = fetch(inner);
      if constexpr (keeps_order<MapDataset<Inner, Step>>) {
        if (examples.size() + samples_.left_out().size() == request_.size()) {
          return gather([&, next = examples.begin()](std::size_t /*index*/) mutable {
            return static_cast<TransformBase<Step>&>(step).apply(std::move(*next++));
          });
        }
      }
      return apply_to_batch(step, std::move(examples));
    }
  }

 private:
  template <typename Dataset>
  static auto get(Dataset& dataset, std::size_t index) {
    return static_cast<DatasetBase<Dataset>&>(dataset).get(index);  // Its own may be private.
  }

  template <typename Load>
  auto gather(Load load) {
    std::vector<std::invoke_result_t<Load&, std::size_t>> examples;
    examples.reserve(request_.size());
    samples_.each(request_, std::move(load),
                  [&](auto example) { examples.push_back(std::move(example)); });
    return examples;
  }

  template <typename Dataset>
  auto fetch_into_rows(Dataset& dataset) {
    ExampleStacker<typename Dataset::ExampleType> batch(slot_, request_.size());
    const auto load = [&](std::size_t index) {
      if constexpr (std::is_same_v<Dataset, ImageFolder>) {
        return dataset.load(index, &batch.data);
      } else {
        batch.data.lend_next_row();
        return get(dataset, index);
      }
    };
    samples_.each(request_, load, [&](auto example) { batch.add(std::move(example)); });
    samples_.end_fetch();
    return batch.finish();
  }

  // A get_batch() of the dataset's own does not say which index has failed, so each is tried alone.
  template <typename Dataset>
  auto fetch_together(Dataset& dataset) {
    const auto try_alone = [&](std::size_t index) {
      dataset.get_batch(Request{index});
      return index;
    };
    try {
      return dataset.get_batch(Request(request_));
    } catch (...) {
      if (samples_.skips()) return dataset.get_batch(gather(try_alone));
      if (slot_ != nullptr) gather(try_alone);
      throw;
    }
  }

  template <typename Step, typename Batch>
  auto apply_to_batch(Step& step, Batch examples) {
    if constexpr (!AppliesSingly<Step>) samples_.end_fetch();
    if constexpr (IsStack<Step>) {
      ExampleStacker<typename Batch::value_type> batch(slot_, examples.size());
      for (auto& example : examples) batch.add(std::move(example));
      return batch.finish();
    } else {
      return step.apply_batch(std::move(examples));
    }
  }

  Request& request_;
  SampleLog& samples_;
  Writer* slot_;
};

}  // namespace ringloader::detail
