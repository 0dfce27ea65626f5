#include <cstdlib>
#include <map>

#include "support/support.hpp"

namespace ringloader::test {
namespace {

constexpr const char* kRoleVariable = "RINGLOADER_TEST_ROLE";

auto& roles() {
  static std::map<std::string, std::function<int(ipc::InheritedHandle)>> by_name;
  return by_name;
}

}  // namespace

Role::Role(std::string name, std::function<int(ipc::InheritedHandle)> body)
    : name_(std::move(name)) {
  roles().emplace(name_, std::move(body));
}

ipc::Child Role::start(const ipc::Handle& inherited) const {
  set_environment(kRoleVariable, name_);
  ipc::Child child = ipc::Child::rerun(inherited);
  set_environment(kRoleVariable, "");
  return child;
}

}  // namespace ringloader::test

int main(int argc, char** argv) {
  using namespace ringloader;
  if (const char* role = std::getenv(test::kRoleVariable)) {
    const auto body = test::roles().at(role);
    test::set_environment(test::kRoleVariable, "");
    auto inherited = ipc::take_inherited_handle().value();
    worker_main();  // With the inherited handle taken, this only notes the call.
    std::_Exit(body(std::move(inherited)));
  }
  worker_main();
  return Catch::Session().run(argc, argv);
}
