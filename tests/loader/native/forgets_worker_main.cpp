// A program that spawns workers and never calls worker_main(). It has to be told so.
#include <iostream>

#include "ringloader/loader.hpp"

const ringloader::SourceFactory<> kNothing("nothing", [] { return nullptr; });

int main() {
  try {
    const ringloader::Loader loader(kNothing(), {.start_method = ringloader::StartMethod::kSpawn});
  } catch (const std::exception& error) {
    std::cout << error.what() << '\n';
  }
}
